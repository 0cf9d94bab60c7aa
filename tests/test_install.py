"""The package as pip installs it, run from a folder outside the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow  # an install compiles its own kernels


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments, "--no-deps"], check=True)


def wheel(folder):
    """Built from a source archive, as a release is."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, folder / "clone"], check=True)
    (built,) = folder.glob("*.whl")
    with zipfile.ZipFile(built) as archive:
        assert all(name.startswith("monolith_torch") for name in archive.namelist())
    return built


def package_files(site):
    files = filter(Path.is_file, (site / "monolith_torch").rglob("*"))
    return {file.relative_to(site): file.read_bytes() for file in files}


def test_a_wheel_and_git_install_the_same_package_and_it_trains(tmp_path):
    site, from_git = tmp_path / "site", tmp_path / "from_git"
    pip("install", "--no-compile", "--target", site, wheel(tmp_path))
    pip("install", "--no-compile", "--target", from_git, f"git+{ROOT.as_uri()}")
    assert package_files(site) == package_files(from_git)
    # With -S no editable install is found, and the dependencies come from the path.
    path = [site, *(entry for entry in sys.path if entry.endswith("site-packages"))]
    command = [sys.executable, "-S", site / "bin/monolith-torch", "train", "data=synthetic", "data.rows=5000"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path))}
    subprocess.run([*command, "run_dir=run"], cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["examples"] == 4000
