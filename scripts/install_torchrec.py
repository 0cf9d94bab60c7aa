"""Install the TorchRec and FBGEMM that fit the installed torch.

TorchRec requires `fbgemm-gpu`, which fails to import without an NVIDIA driver, even beside a CUDA build of
torch. So pip cannot be left to resolve it.
"""

import subprocess
import sys
from pathlib import Path

import torch

CONSTRAINTS = Path(__file__).parent.parent / "constraints.txt"


def install(*arguments: str) -> None:
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "-c", CONSTRAINTS, *arguments], check=True)


if __name__ == "__main__":
    # The three are released together: torch 2.13 goes with TorchRec and FBGEMM 1.8.
    release = f"1.{int(torch.__version__.split('.')[1]) - 5}.*"
    fbgemm = "fbgemm-gpu" if torch.cuda.is_available() else "fbgemm-gpu-cpu"
    install(f"{fbgemm}=={release}", "tensordict", "torchmetrics", "pyre-extensions")
    install("--no-deps", f"torchrec=={release}")
