"""Several workers on one set of servers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.devices import needs_gpus
from tests.fault_drill import TRAIN, Drill, Fault, saved_state
from tests.streaming.topics import send

pytestmark = pytest.mark.slow


# Like NCCL's, a group of "cuda:gloo" refuses CPU tensors.
@pytest.mark.parametrize(
    ("backend", "transport"),
    [
        ("gloo", "flight"),
        ("cuda:gloo", "rpc"),
        pytest.param("nccl", "flight", marks=[pytest.mark.gpu, needs_gpus(2)]),
    ],
)
def test_both_workers_gradients_count_and_dense_weights_stay_equal(tmp_path, backend, transport):
    command = [sys.executable, Path(__file__).with_name("own_loop.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, n, tmp_path, transport, backend], env=environment) for n in "01"]
    try:
        assert [rank.wait(500) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in "01")
    assert first == second
    assert first["rows"] == [-50, -500, -550]
    assert first["examples"] == 2016


def test_two_workers_learn_movielens_as_well_as_one_process(tmp_path, real_data):
    def auc(name, *cluster):
        data = "data=movielens", f"data.path={real_data / 'ml-1m.zip'}", "schedule.split=random"
        subprocess.run([*TRAIN, *data, f"run_dir={tmp_path / name}", *cluster], check=True)
        metrics = json.loads((tmp_path / name / "metrics.json").read_text())
        assert metrics["examples"] == 800_167
        return metrics["test"]["auc"]

    cluster = "cluster=local", "cluster.servers=2", "cluster.workers=2"
    assert auc("cluster", *cluster) == pytest.approx(auc("alone"), abs=0.005)


def test_a_topic_is_learned_exactly_once_through_a_death(tmp_path, new_topic):
    send(
        topic := new_topic(partitions=3), [{"request_id": n, "user": n, "click": n % 2} for n in range(6000)]
    )
    stream = "schedule=online", f"schedule.stream={topic}", "schedule.drain=true"
    features = "data.ids=[user]", "data.labels=[click]"
    with Drill(tmp_path) as drill:
        drill.start(
            *stream, *features, "batch_size=50", "snapshot_every=5", "cluster=local", "cluster.workers=2"
        )
        drill.inflict(Fault("worker 1", count=15))
        assert drill.finish() == [0], drill.log
        assert "Resumed at step" in drill.log
    state = saved_state(drill.run_dir)
    assert state["examples"] == len(state["rows"]) == 6000
