"""The package as pip installs it and as Spark ships it, run from a folder outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TRAIN = ("train", "data=synthetic", "data.rows=5000", "run_dir=run")
ONE_KERNEL = """
import numpy as np
from monolith_torch.kernels.lines import count_lines
assert count_lines(np.frombuffer(b"a\\n\\nb", np.uint8)) == 2
"""
NO_HOME = "/dev/null/home"  # not even root can make this folder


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


def zipped(folder):
    """With no entries for folders, as in a wheel."""
    with zipfile.ZipFile(folder / "package.zip", "w") as archive:
        for place, _, names in os.walk(ROOT / "monolith_torch", followlinks=True):
            for name in names if "__pycache__" not in place else ():
                archive.write(Path(place, name), Path(place, name).relative_to(ROOT))
    return folder / "package.zip"


def unwritable(folder):
    """Root ignores permissions, so a file stands where the cache would go."""
    shutil.unpack_archive(zipped(folder), folder / "site")
    (folder / "site/monolith_torch/kernels/__pycache__").touch()
    return folder / "site"


def run_python(package, folder, home, *arguments):
    """Returns what it said on stderr. With -S no editable install is found."""
    path = [package, *(entry for entry in sys.path if entry.endswith("site-packages"))]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path)), "HOME": str(home), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-S", *arguments]
    ended = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stderr


@pytest.mark.slow
def test_from_a_zip_kernels_are_cached_in_the_users_own_folder(tmp_path):
    package = zipped(tmp_path)
    said = [run_python(package, tmp_path, tmp_path / "home", "-c", ONE_KERNEL) for _ in range(2)]
    assert said == ["Compiling kernels; later runs load them from a cache.\n", ""]
    assert list(tmp_path.glob("home/.cache/numba/*/lines.*"))


# Python leaves "~" as it is for a user who has neither HOME nor an account.
@pytest.mark.parametrize("home", [NO_HOME, "~"])
def test_with_no_folder_for_a_cache_kernels_are_compiled_and_kept_nowhere(tmp_path, home):
    assert "as every run will" in run_python(unwritable(tmp_path), tmp_path, home, "-c", ONE_KERNEL)
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.fixture
def installed(tmp_path):
    """A wheel, and the folder that it is installed in."""
    pip("install", "--no-compile", "--target", tmp_path / "site", built := wheel(tmp_path))
    return built, tmp_path / "site"


@pytest.mark.slow  # it compiles its own kernels
def test_a_wheel_and_git_install_the_same_package_and_it_trains_even_zipped_with_no_cache(
    installed, tmp_path
):
    (built, site), from_git = installed, tmp_path / "from_git"
    pip("install", "--no-compile", "--target", from_git, f"git+{ROOT.as_uri()}")
    assert package_files(site) == package_files(from_git)
    command = site / "bin/monolith-torch", *TRAIN
    run_python(site, tmp_path, NO_HOME, *command, "--help")
    assert "as every run will" in run_python(
        built.rename(tmp_path / "package.zip"), tmp_path, NO_HOME, *command
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text())["examples"] == 4000


@pytest.mark.slow  # so does this
def test_a_wheel_has_the_experiments_the_live_loop_and_the_flink_job(installed, tmp_path):
    _, site = installed

    def run(*arguments):
        run_python(site, tmp_path, tmp_path / "home", site / "bin/monolith-torch", *arguments)

    run("flink")
    assert (tmp_path / "flink_join.py").read_bytes() == next(site.rglob("flink_join.py")).read_bytes()
    small = "data=synthetic", "data.rows=3000", "schedule.slices=2", "seeds=[0]"
    run("experiment", "experiment=stale_dense", *small, "run_dir=results")
    assert "| dense never | 0." in (tmp_path / "results/table.md").read_text(encoding="utf-8")
    # Its status is 0 only if the server ends up with the trainer's predictions.
    run("live", "duration=2s", "rate=100", "work_dir=loop")
    assert list(tmp_path.glob("loop/run/sync/deltas/*.json"))
