"""Install the TorchRec and FBGEMM that fit the installed torch. Arguments go to `pip install`.

TorchRec requires `fbgemm-gpu`, which fails to import without an NVIDIA driver, even beside a CUDA build of
torch. Neither says which torch it was built for. So pip cannot be left to resolve them.
"""

import subprocess
import sys
from importlib import invalidate_caches, metadata

import torch


def install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *sys.argv[1:], *arguments], check=True)


def main() -> None:
    version = metadata.version("torch")
    # The three are released together: torch 2.13 goes with TorchRec and FBGEMM 1.8.
    release = f"1.{int(version.split('.')[1]) - 5}"
    fbgemm = f"{'fbgemm-gpu' if torch.cuda.is_available() else 'fbgemm-gpu-cpu'}=={release}.*"
    try:
        install("--no-deps", f"torchrec=={release}.*", fbgemm)
    except subprocess.CalledProcessError:
        sys.exit(
            f"torch {version} needs TorchRec and FBGEMM {release}, and pip could not install them. They come "
            "out some time after torch: until then, monolith_torch.nn.torchrec needs an earlier torch."
        )
    invalidate_caches()
    others = [each for each in metadata.requires("torchrec") or () if not each.startswith("fbgemm")]
    # pip would print as an error that `fbgemm-gpu` is missing.
    install("--no-warn-conflicts", f"torch=={version}", fbgemm, *others)


if __name__ == "__main__":
    main()
