import itertools
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext

import numpy as np
import psutil
import pytest

import monolith_torch as mt
from monolith_torch.cli.commands import serve
from monolith_torch.ps.transport.flight import Credentials
from tests.serving.client import PREDICT, command, connect, step_of
from tests.serving.runs import PROBE, clicks, new_trainer, predictions_of
from tests.waiting import wait_until


def test_a_shard_and_its_server_follow_a_run_on_loopback_until_they_are_stopped(tmp_path):
    trainer = new_trainer(tmp_path).fit(clicks(0))
    with (
        command(f"run_dir={tmp_path}", "shard=0/1", "port=0") as (shard, address),
        command(f"shards=[{address}]", "port=0", "token=007", "model_name=1.10") as (server, url),
        connect(url) as client,
    ):
        trainer.fit(clicks(1))
        wait_until(lambda: step_of(client) == 4)
        client.headers["Authorization"] = "Bearer 007"
        answer = client.post("/v1/models/1.10:predict", json={"inputs": PROBE}).json()
        np.testing.assert_array_equal(np.float32(answer["outputs"]), predictions_of(trainer))
        assert not any("libtorch" in each.path for each in psutil.Process(shard.pid).memory_maps())
        for process, number in ((server, signal.SIGINT), (shard, signal.SIGTERM)):
            sockets = psutil.Process(process.pid).net_connections()
            assert sockets and all(each.laddr.ip.endswith("127.0.0.1") for each in sockets)
            process.send_signal(number)
            assert process.wait() == 0


@pytest.mark.timeout(60)
def test_a_signal_stops_the_server_at_whichever_line_it_comes(monkeypatch):
    def signal_after(lines):
        def trace(*_):
            if next(left) == 0:
                signal.raise_signal(signal.SIGTERM)
            return trace

        left = itertools.count(lines, -1)
        sys._getframe(2).f_trace = trace
        sys.settrace(trace)

    monkeypatch.setattr(serve, "_server", lambda _: nullcontext("here"))
    monkeypatch.setattr("time.sleep", lambda _: None)
    earlier = sys.gettrace()
    for lines in range(20):
        monkeypatch.setattr(serve, "print", lambda *_, lines=lines, **__: signal_after(lines), raising=False)
        try:
            assert serve.run(serve.ServeConfig("run")) is None
        finally:
            sys.settrace(earlier)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"run_dir": None}, "serve needs run_dir"),
        ({"shards": ["127.0.0.1:1"]}, "not both"),
        ({"run_dir": None, "shards": ["9000"]}, "not host:port"),
        ({"shard": "2/2"}, "INDEX/COUNT"),
        ({"shard": "0/2", "token": "t"}, "does not serve HTTP"),
        ({"flight": serve.FlightConfig(token_file="t")}, "set token="),
        ({"shard": "0/2", "model_name": "ranker"}, "does not serve HTTP"),
        *(({"model_name": name}, "model_name=") for name in ("", "a/b", "a:b", "{x}", "<b>", "..", "a\n")),
        ({"token": ""}, "not empty"),
        ({"port": 65536}, "up to 65535"),
        ({"poll_every": 0}, "poll_every"),
        ({"max_batch": 0}, "max_batch"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, keys, cause):
    with pytest.raises(mt.InputError, match=cause):
        serve.run(serve.ServeConfig(**{"run_dir": str(tmp_path), "port": 0, **keys}))


def test_a_shard_beyond_loopback_needs_a_token_or_leave_to_do_without(tmp_path, monkeypatch):
    monkeypatch.setattr(Credentials, "url", lambda *_: "grpc+tcp://127.0.0.1:0")  # whatever it is asked for
    config = serve.ServeConfig(str(tmp_path), "0.0.0.0", 0, shard="0/1")
    with pytest.raises(mt.InputError, match=r"flight\.insecure=true"), serve._server(config):
        pass
    config.flight.insecure = True
    with serve._server(config) as address:
        assert address.startswith("0.0.0.0:")


@pytest.mark.slow
def test_no_request_fails_while_the_trainer_is_killed_and_resumed(tmp_path):
    training = [sys.executable, "-m", "monolith_torch", "train", "data=synthetic", "data.rows=1000000"]
    training += [
        "schedule.split=none",
        f"run_dir={tmp_path}",
        "resume=true",
        "sync_every=1",
        "batch_size=16",
        "snapshot_every=20",
    ]
    answers, done = [], threading.Event()

    def ask():
        while not done.wait(0.005):
            answers.append(
                client.post(PREDICT, json={"inputs": {"user_id": 1, "item_id": [1, 2], "price": 9}})
            )

    def versions():
        return [answer.raise_for_status().json()["version"] for answer in list(answers)]

    with command(f"run_dir={tmp_path}", "port=0") as (_, url), connect(url) as client:
        asker = threading.Thread(target=ask, daemon=True)
        for life in (1, 2):
            with subprocess.Popen(training) as trainer:
                try:
                    if life == 1:
                        wait_until(lambda: step_of(client) is not None)
                        asker.start()
                    # More versions than catching up with a dead trainer gives.
                    enough = len(set(versions())) + 6
                    wait_until(lambda enough=enough: len(set(versions())) >= enough, every=0.5)
                finally:
                    trainer.kill()
        assert asker.is_alive()
        done.set()
        asker.join()
    assert versions() == sorted(versions())
