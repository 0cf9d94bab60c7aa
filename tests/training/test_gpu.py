"""What only CUDA can show: streams, fused Adam, loss scaling, and which GPU each worker takes."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import monolith_torch as mt
from tests.devices import needs_gpus
from tests.fault_drill import TRAIN
from tests.training.runs import deepfm, stream, trainer_of

pytestmark = [pytest.mark.gpu, needs_gpus(1)]


def test_the_defaults_learn_as_well_as_on_the_cpu():
    train, test = stream(20_000).split_randomly(0.8)
    on_cpu, on_gpu = (
        trainer_of(deepfm(train), device=device).fit(train).evaluate(test)["auc"]
        for device in ("cpu", "cuda")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=0.01)


def test_a_scaled_loss_moves_rows_by_the_true_gradient_and_an_overflow_does_not():
    table, head = mt.DynamicEmbedding(1, init="zeros"), nn.Linear(1, 1)
    nn.init.ones_(head.weight)
    model, scaler = nn.Sequential(table, head).cuda(), torch.amp.GradScaler()
    optimizer = mt.optim.Combined(
        mt.optim.SGD(table.parameters(), lr=1.0), torch.optim.SGD(head.parameters(), 0)
    )
    for factor in (2.0, torch.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale(factor * model(torch.tensor([7], device="cuda")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert table([7]).item() == -5


def telling_deepfm(features, folder):
    """Leaves a file named after the GPU that it is given batches on."""
    model = mt.models.DeepFM(features)
    model.register_forward_pre_hook(
        lambda _, given: Path(folder, f"gpu-{given[0].numbers.device.index}").touch()
    )
    return model


def test_the_workers_of_a_cluster_spread_over_the_gpus(tmp_path):
    model = "model._target_=tests.training.test_gpu.telling_deepfm", f"+model.folder={tmp_path}"
    cluster = "cluster=local", "cluster.workers=2", "device=cuda", f"run_dir={tmp_path / 'run'}"
    command = [*TRAIN, "data=synthetic", "data.rows=40000", *model, *cluster]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True)
    assert len(list(tmp_path.glob("gpu-*"))) == min(torch.cuda.device_count(), 2)
    assert json.loads((tmp_path / "run/metrics.json").read_text())["examples"] == 32_000
