"""Install, start or stop a local Kafka broker, HDFS and S3. Their files and logs stay under .services/."""

import argparse
import json
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from monolith_torch.live.service import Service
from monolith_torch.live.topics import create_topics
from scripts.services.hdfs import HdfsCluster
from scripts.services.install import HADOOP, KAFKA, install_jars
from scripts.services.kafka import Kafka
from scripts.services.s3 import S3Server, client_environment

STATE = Path(__file__).parents[2] / ".services"
TOPICS = ("features", "actions", "examples", "dead-letters")
BUCKET = "monolith"
SERVICES: dict[str, Service] = {
    "kafka": Kafka(STATE / "kafka", 9092),
    "hdfs": HdfsCluster(STATE / "hdfs", 8020, 9870),
    "s3": S3Server(STATE / "s3", 9900),
}
JARS = {"kafka": KAFKA, "hdfs": HADOOP}


def start(name: str) -> None:
    service = SERVICES[name]
    if not _running(name):
        if name in JARS:
            install_jars(JARS[name])
        service.start()
        alive = [process.pid for process in service.processes if process.poll() is None]
        started = [(pid, psutil.Process(pid).create_time()) for pid in alive]
        (STATE / name / "processes.json").write_text(json.dumps(started))
    if isinstance(service, Kafka):
        print(*create_topics(service.address, *TOPICS, partitions=4), sep="\n")
    elif isinstance(service, HdfsCluster):
        print(service.url, service.web_url, sep="\n")
    elif isinstance(service, S3Server):
        variables = (f"{key}={value}" for key, value in client_environment(service.port).items())
        print(f"{service.create_bucket(BUCKET)}, after: export", *variables)


def stop(name: str) -> None:
    processes = _running(name)
    for process in processes:
        process.terminate()
    psutil.wait_procs(processes, timeout=30)
    print(f"{name} stopped" if processes else f"{name} was not running")


def _running(name: str) -> list[psutil.Process]:
    record = STATE / name / "processes.json"
    processes = []
    for pid, started in json.loads(record.read_text()) if record.exists() else []:
        with suppress(psutil.NoSuchProcess):
            # The start time tells our process from a later one with the same id.
            if (process := psutil.Process(pid)).create_time() == started and process.status() != "zombie":
                processes.append(process)
    return processes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.services", description=__doc__)
    parser.add_argument("command", choices=["start", "stop"])
    parser.add_argument("name", nargs="?", choices=SERVICES, help="default: all")
    arguments = parser.parse_args()
    try:
        for name in [arguments.name] if arguments.name else SERVICES:
            start(name) if arguments.command == "start" else stop(name)
    except (ChildProcessError, RuntimeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
