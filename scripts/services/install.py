"""Install what the local Kafka, HDFS and Flink need: `python -m scripts.services.install`.

Java and Maven come from Debian, the jars from Maven Central as `pom.xml` lists them, and PyFlink from PyPI.
This module needs only the standard library, so it can run while the project installs.
"""

import os
import shutil
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

POM = Path(__file__).with_name("pom.xml")
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "monolith_torch"
_JARS = CACHE / f"jars-{zlib.crc32(POM.read_bytes()):08x}"
KAFKA, HADOOP, FLINK_KAFKA = _JARS / "kafka", _JARS / "hdfs", _JARS / "flink-kafka"
# The release that the connector in pom.xml is built for.
FLINK_VERSION = "2.2.1"
FLINK = CACHE / f"flink-{FLINK_VERSION}"
JAVA = ["java", "-Xmx512m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


def install_jars(folder: Path) -> None:
    """Fetch the jars of the profile that `folder` is named after, unless they are there."""
    _apt_install("java", "default-jre-headless")
    if not is_installed(folder):
        _apt_install("mvn", "maven")
        with _installing(folder):
            goal = ["dependency:copy-dependencies", "-DincludeScope=runtime", f"-DoutputDirectory={folder}"]
            _run("mvn", "--batch-mode", "--quiet", "--file", POM, "--activate-profiles", folder.name, *goal)


def install_flink() -> None:
    install_jars(FLINK_KAFKA)
    if not is_installed(FLINK):
        with _installing(FLINK):
            # An environment of its own, because PyFlink pins an old pyarrow.
            _run(sys.executable, "-m", "venv", FLINK)
            _run(FLINK / "bin" / "pip", "install", "-q", "--no-compile", f"apache-flink=={FLINK_VERSION}")


def is_installed(folder: Path) -> bool:
    return (folder / "complete").exists()


def class_path(folder: Path) -> str:
    if not is_installed(folder):
        raise RuntimeError(f"the jars of {folder.name} are missing: run python -m scripts.services.install")
    return str(folder / "*")


@contextmanager
def _installing(folder: Path) -> Iterator[None]:
    """Start from nothing and mark the end, so that an interrupted install never counts as cached."""
    print(f"Installing {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    yield
    (folder / "complete").touch()


def _apt_install(command: str, package: str) -> None:
    if shutil.which(command) is None:
        apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        if os.geteuid() != 0:
            apt.insert(0, "sudo")
        _run(*apt, "update")
        _run(*apt, "install", "--yes", "--no-install-recommends", package)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":
    install_jars(KAFKA)
    install_jars(HADOOP)
    install_flink()
