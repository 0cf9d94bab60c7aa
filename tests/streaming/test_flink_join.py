import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from monolith_torch.streaming import join
from scripts.services.install import FLINK, FLINK_KAFKA
from tests.streaming import cases
from tests.streaming.cases import action, read_lines, request, write_lines
from tests.streaming.topics import committed, end_offset, read, read_messages, send
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "scripts" / "flink_join.py"


@contextmanager
def flink_job(folder, urls, *options):
    assert FLINK.exists(), "run python -m scripts.services.install"
    command = [FLINK / "bin" / "python", SCRIPT, "--window", str(cases.WINDOW), "--labels", *cases.LABELS]
    command += [word for name, url in urls.items() for word in (f"--{name.replace('_', '-')}", url)]
    command += ["--flink", "parallelism.default=2", "--flink", f"io.tmp.dirs={folder}", *options]
    environment = {
        **os.environ,
        "PATH": f"{FLINK / 'bin'}:{os.environ['PATH']}",
        "FLINK_LOG_DIR": str(folder),
    }
    environment.pop("PYTHONPATH", None)
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            # With its JVM.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_over_files_it_samples_the_very_requests_that_the_joiner_does(tmp_path):
    logs = {
        "feature_log": write_lines(
            tmp_path / "f.jsonl", cases.records("features") + [request(f"é{n}") for n in range(500)]
        ),
        "action_log": write_lines(tmp_path / "a.jsonl", cases.records("actions")),
    }
    join(
        **logs,
        output=tmp_path / "ours.jsonl",
        window=cases.WINDOW,
        labels=cases.LABELS,
        negative_rate=0.3,
        seed=7,
    )
    with flink_job(
        tmp_path, logs | {"output": tmp_path / "flink"}, "--negative-rate", "0.3", "--seed", "7"
    ) as job:
        assert job.wait() == 0
    ours, theirs = read_lines(tmp_path / "ours.jsonl"), read_lines(*(tmp_path / "flink").glob("part-*"))
    assert sorted(theirs, key=json.dumps) == sorted(ours, key=json.dumps)
    assert 120 < len(ours) < 200


def test_the_shared_cases_over_topics_and_then_a_late_request(new_topic, tmp_path):
    urls = {name: new_topic(name, 2) for name in ("feature_log", "action_log", "output", "dead_letter")}
    send(urls["feature_log"], cases.records("features"))
    send(urls["action_log"], cases.records("actions"))
    group = urls["output"].rpartition("/")[2]
    options = ["--grace", "100", "--idle-timeout", "2", "--flink", "execution.checkpointing.interval=1s"]
    options += ["--group", group]
    options += [word for jar in FLINK_KAFKA.glob("*.jar") for word in ("--jar", jar)]

    with flink_job(tmp_path, urls, *options) as job:

        def has_read(name):
            assert job.poll() is None
            return sum(committed(urls[name], group, number) or 0 for number in (0, 1)) == end_offset(
                urls[name]
            )

        def has_written(name, count):
            assert job.poll() is None
            return len(read_messages(urls[name])) >= count

        # Flink takes a slow first fetch for idleness, so time may pass only once all has been read.
        wait_until(lambda: has_read("feature_log") and has_read("action_log"), every=1)
        # It passes in one partition of each topic. The others must not hold it back.
        for name in "feature_log", "action_log":
            send(urls[name], [action(name, 10_000, "scroll")], partition=0)
        examples, dead = len(cases.records("examples")), len(cases.records("dead"))
        wait_until(lambda: has_written("output", examples) and has_written("dead_letter", dead), every=0.5)
        cases.check(read(urls["output"]), read(urls["dead_letter"]))
        assert {message.key for message in read_messages(urls["output"])} >= {b"a", b"17"}
        send(urls["feature_log"], [request("tardy")])
        wait_until(lambda: has_written("dead_letter", dead + 1))
    assert [letter["reason"] for letter in read(urls["dead_letter"]) if "tardy" in letter["record"]] == [
        "late"
    ]
