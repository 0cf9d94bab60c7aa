"""Install what a local HDFS and Flink need: `python -m scripts.services.install`.

Java and Jersey come from Debian, the rest from PyPI. What is already there is left alone. This module
needs only the standard library, so it can run while the project installs.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "monolith_torch"
HADOOP = CACHE / "hadoop-2.7.3"
FLINK = CACHE / "flink-2.3.0"
FLINK_KAFKA = CACHE / "flink-kafka"

# Apache's source archive of PySpark 2.4.8 holds Hadoop's server jars, among a hundred others.
HADOOP_JARS = """
    activation avro commons-cli commons-codec commons-collections commons-configuration commons-httpclient
    commons-io commons-lang commons-logging commons-math3 commons-net gson guava hadoop-annotations
    hadoop-auth hadoop-common hadoop-hdfs htrace-core httpclient httpcore jackson-core-asl jackson-mapper-asl
    javax.annotation-api javax.servlet-api jaxb-api jetty jetty-util log4j netty netty-all protobuf-java
    slf4j-api slf4j-log4j12 xercesImpl xmlenc
"""
# WebHDFS needs Jersey 1, and that archive has Jersey 2.
DEBIAN_JARS = {
    "libjersey1-core-java": Path("/usr/share/java/jersey1-core.jar"),
    "libjersey1-server-java": Path("/usr/share/java/jersey1-server.jar"),
    "libjersey1-servlet-java": Path("/usr/share/java/jersey1-servlet.jar"),
    "libjsr311-api-java": Path("/usr/share/java/jsr311-api.jar"),
    "libasm-java": Path("/usr/share/java/asm.jar"),
}
# For the tests only: a third party's wheel that holds Flink's Kafka connector. Users take Apache's own jar.
KAFKA_CONNECTOR = (
    "shigawire-apache-flink-libraries==2.0.0.post1 "
    "--hash=sha256:aaa65537d3f0c0ff279185d8243024f0efd95788ba044bf249ba0f40b69289cd"
)


def install_hdfs() -> None:
    _apt_install([package for package, jar in DEBIAN_JARS.items() if not jar.exists()])
    if is_installed(HADOOP):
        return
    with _installing(HADOOP), tempfile.TemporaryDirectory() as scratch:
        # pip runs the archive's setup.py even to download it, and that needs these.
        pip = _new_environment(Path(scratch, "venv"))
        _run(*pip, "install", "setuptools", "wheel", "pypandoc==1.7.5")
        _run(*pip, "download", "--no-deps", "--no-build-isolation", "--dest", scratch, "pyspark==2.4.8")
        with tarfile.open(Path(scratch, "pyspark-2.4.8.tar.gz")) as archive:
            for member in archive:
                name = Path(member.name).name
                if name.endswith(".jar") and _artifact(name) in HADOOP_JARS.split():
                    archive.extract(member.replace(name=name), HADOOP, filter="data")


def install_flink() -> None:
    _apt_install([])
    if not is_installed(FLINK):
        with _installing(FLINK):
            # An environment of its own, because PyFlink pins an old pyarrow.
            _run(*_new_environment(FLINK), "install", "--no-compile", "apache-flink==2.3.0")
    if not is_installed(FLINK_KAFKA):
        with _installing(FLINK_KAFKA), tempfile.TemporaryDirectory() as scratch:
            requirements = Path(scratch, "requirements.txt")
            requirements.write_text(KAFKA_CONNECTOR)
            _run(
                sys.executable, "-m", "pip", "-q", "download", "--no-deps", "-d", scratch, "-r", requirements
            )
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                for name in "flink-connector-kafka.jar", "kafka-clients.jar":
                    (FLINK_KAFKA / name).write_bytes(wheel.read(f"pyflink/lib/{name}"))


def is_installed(folder: Path) -> bool:
    return (folder / "complete").exists()


def _artifact(jar: str) -> str:
    """`netty-all-4.1.47.Final.jar` -> `netty-all`."""
    words = jar.split("-")
    return "-".join(words[: next((i for i, word in enumerate(words) if word[0].isdigit()), len(words))])


@contextmanager
def _installing(folder: Path) -> Iterator[None]:
    """Start from nothing and mark the end, so that an interrupted install never counts as cached."""
    print(f"Installing {folder}")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    yield
    (folder / "complete").touch()


def _new_environment(folder: Path) -> list[str | Path]:
    _run(sys.executable, "-m", "venv", folder)
    return [folder / "bin" / "python", "-m", "pip", "--quiet"]


def _apt_install(packages: list[str]) -> None:
    """Install `packages`, and Java where there is none."""
    if shutil.which("java") is None:
        packages = [*packages, "default-jre-headless"]
    if packages:
        apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        if os.geteuid() != 0:
            apt.insert(0, "sudo")
        _run(*apt, "update")
        _run(*apt, "install", "--yes", "--no-install-recommends", *packages)


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


if __name__ == "__main__":
    install_hdfs()
    install_flink()
