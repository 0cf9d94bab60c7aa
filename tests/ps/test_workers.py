"""Several workers on one set of servers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts.fault_drill import TRAIN

pytestmark = pytest.mark.slow


def test_both_workers_gradients_count_and_dense_weights_stay_equal(tmp_path):
    command = [sys.executable, Path(__file__).with_name("own_loop.py")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([*command, rank, tmp_path, "rpc"], env=environment) for rank in "01"]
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

    team = "cluster=local", "cluster.servers=2", "cluster.workers=2"
    assert auc("team", *team) == pytest.approx(auc("alone"), abs=0.005)
