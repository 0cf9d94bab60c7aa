"""SIGTERM while a command reads, waits, or handles another."""

import itertools
import os
import signal
import subprocess
import sys
import threading

import pandas as pd
import pytest

from monolith_torch.data.dataset import Dataset
from monolith_torch.data.formats import duck
from monolith_torch.signals import stop_on_signals
from monolith_torch.streaming.simulator import _Pacer
from tests.cli.commands import run, train
from tests.training.runs import deepfm, stream, trainer_of

DATA = ("data.path=log.csv", "data.ids=[user]", "data.labels=[click]", "data.timestamp=timestamp")
TRAIN = ("train", *DATA, "run_dir=run", "overwrite=true")

# A command whose reading says that it has begun, and then stays in one native call for ever.
STUCK = """
import sys
from monolith_torch.cli.main import main
from monolith_torch.data.formats import duck
from monolith_torch.signals import stop_on_signals
from monolith_torch.streaming.simulator import _Pacer

def query(connection, *_):
    print("reading", flush=True)
    {call}

duck.query = query
main()
"""


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A folder with data, a run and an earlier output."""
    monkeypatch.chdir(tmp_path)
    rows = {"request_id": range(20), "user": range(20), "click": [0, 1] * 10, "action": "click"}
    pd.DataFrame(rows | {"timestamp": range(1_700_000_020, 1_700_000_000, -1)}).to_csv("log.csv")
    (tmp_path / "actions.csv").write_text((tmp_path / "log.csv").read_text())
    (tmp_path / "out.jsonl").write_text("{}\n")
    train(tmp_path / "run", *DATA)
    return files_in(tmp_path)


@pytest.mark.parametrize(
    ("command", "owner", "name"),
    [
        (TRAIN, duck, "query"),
        (TRAIN, Dataset, "in_time_order"),
        (("predict", "run_dir=run", "input=log.csv", "output=out.jsonl"), duck, "query"),
        (("encode", *DATA, "output=encoded"), Dataset, "fitted"),
        (("join", "feature_log=log.csv", "action_log=actions.csv", "output=out.jsonl"), duck, "query"),
        (("simulate", *DATA, "feature_log=out.jsonl", "action_log=a.jsonl"), Dataset, "in_time_order"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_it_ends_there_and_changes_no_file(stored, tmp_path, monkeypatch, command, owner, name):
    def terminate(*_):
        assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
        pytest.fail("it read on")

    monkeypatch.setattr(owner, name, terminate)
    with pytest.raises(SystemExit, match="130"):
        run(*command)
    assert files_in(tmp_path) == stored


def test_a_pass_whose_source_stalls_can_be_stopped(tmp_path, monkeypatch):
    data, stop, released = stream(300), threading.Event(), threading.Event()

    def stall(*_):
        stop.set()
        released.wait(60)
        yield from ()

    monkeypatch.setattr(Dataset, "read", stall)
    monkeypatch.setattr("monolith_torch.training.pace.prefetcher._SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr("monolith_torch.training.pace.prefetcher.Prefetcher.close", lambda _: None)
    trainer = trainer_of(deepfm(data), run_dir=tmp_path, stop=stop)
    assert trainer.fit(data).stopped and trainer.evaluate(data) == {}
    released.set()
    assert not (tmp_path / "snapshots").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        "connection.sql('SELECT sum(hash(range)) FROM range(1e15::BIGINT)').fetchall()",
        "__import__('hashlib').pbkdf2_hmac('sha256', b'', b'', 2**31 - 1)",
    ],
    ids=["DuckDB", "deaf to signals"],
)
def test_a_long_native_call_does_not_hold_it_up(stored, tmp_path, call):
    command = [sys.executable, "-c", STUCK.format(call=call), *TRAIN]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "reading\n"
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            process.terminate()
            assert (process.wait(60), process.stderr.read()) == (130, "")
        finally:
            process.kill()
    assert files_in(tmp_path) == stored


@pytest.mark.slow
def test_the_workers_of_a_cluster_end_too(stored, tmp_path, tmp_path_factory):
    (modules := tmp_path_factory.mktemp("modules")).joinpath("stuck.py").write_text(
        "import time\ndef model(features, **_):\n    print('reading', flush=True)\n    time.sleep(600)\n"
    )
    settings = ["cluster=local", "cluster.workers=2", "cluster.servers=1", "model._target_=stuck.model"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(modules), *sys.path])}
    command = [sys.executable, "-m", "monolith_torch", *TRAIN, *settings]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            assert "reading" in process.stdout.readline()
            process.terminate()
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert files_in(tmp_path) == stored


def pause(stop):
    pacer = _Pacer(1, stop)
    pacer.wait_for(0)
    pacer.wait_for(0.001)


def handle_a_signal(_):
    signal.getsignal(signal.SIGTERM)()


@pytest.mark.timeout(60)
@pytest.mark.parametrize("work", [pause, handle_a_signal])
def test_a_signal_sets_the_stop_at_whichever_line_it_comes(work):
    def trace(*_):
        if next(left) == 0:
            signal.raise_signal(signal.SIGTERM)
        return trace

    earlier = sys.gettrace()
    for lines in itertools.count():
        left = itertools.count(lines, -1)
        with stop_on_signals() as stop:
            sys.settrace(trace)
            try:
                work(stop)
            finally:
                sys.settrace(earlier)
        if next(left) >= 0:
            break
        assert stop.is_set()
    assert lines > 5
