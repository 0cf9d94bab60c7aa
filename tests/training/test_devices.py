"""The dense network away from the CPU. Each test runs on a simulated device, and on a GPU if there is one."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import monolith_torch as mt
from monolith_torch.nn.devices import take_gpu
from tests.devices import needs_gpus, simulated_device
from tests.models.test_models import EVERY_KIND, MODELS, shop
from tests.training.runs import deepfm, stopping_after, stream, trainer_of, weights_of

# The simulated device has no fused Adam. Plain steps also keep the rounding of two devices from growing.
_SGD = {"name": "sgd", "lr": 0.05}
STEADY = {"rows": _SGD, "linear": _SGD, "dense": _SGD | {"fused": False}}


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpus(1)])])
def device(request):
    if request.param == "cuda":
        yield torch.device("cuda", 0)
    else:
        with simulated_device() as simulated:
            yield simulated


def assert_like(*models, within=1e-4):
    weights = ({name: value.cpu() for name, value in weights_of(model).items()} for model in models)
    assert_close(*weights, rtol=0, atol=within)


@pytest.mark.parametrize("kind", [*MODELS, mt.models.DIN])
def test_every_model_trains_scores_and_predicts_as_on_the_cpu(kind, device, tmp_path):
    data, results = mt.data.frame(shop(300), features=EVERY_KIND).fitted(), []
    for place in ("cpu", device):
        torch.manual_seed(0)
        model = kind(data.features)
        trainer = trainer_of(model, optimizer=STEADY, device=place, overlap=False, clip_norm=0.5).fit(data)
        results.append((model, trainer.evaluate(data)["click"]["logloss"]))
    (on_cpu, expected), (moved, logloss) = results
    assert {parameter.device for parameter in mt.dense_parameters(moved)} == {device}
    assert_like(moved, on_cpu)
    assert logloss == pytest.approx(expected, abs=1e-4)

    trainer.save(tmp_path)
    predictor = mt.load(tmp_path)
    expected = predictor.predict(data)
    predictor.model.to(device)
    np.testing.assert_allclose(predictor.predict(data), expected, atol=1e-4)
    given = mt.load(tmp_path, model=kind(data.features).to(device))
    np.testing.assert_allclose(given.predict(data), expected, atol=1e-4)


def test_an_optimizers_state_moves_with_the_model(device):
    data, models = stream(300), []
    for place in ("cpu", device):
        models.append(model := deepfm(data))
        # Adagrad makes its state as it is built.
        dense = torch.optim.Adagrad(mt.dense_parameters(model), initial_accumulator_value=0.1)
        optimizer = mt.optim.Combined(mt.optim.SGD(mt.sparse_parameters(model), lr=0.1), dense)
        trainer_of(model, optimizer=optimizer, device=place, overlap=False).fit(data)
    assert_like(*models)
    optimizer.param_groups[-1]["lr"] = 0.5  # as a scheduler does
    assert dense.param_groups[-1]["lr"] == 0.5


class Dropping(mt.models.Model):
    def __init__(self, features):
        super().__init__(features, 4)
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(4 * self.vector_count, 1))

    def forward(self, batch):
        return self.head(self.embed(batch)[0].stack("vector"))


def dropping(data, device, stop_after=None, **options):
    torch.manual_seed(0)
    torch.get_device_module(device).manual_seed(0)
    model = Dropping(data.features)
    stop = stopping_after(model, stop_after)
    trainer_of(model, optimizer=STEADY, device=device, overlap=False, stop=stop, **options).fit(data)
    return model


def test_a_resumed_run_draws_what_the_whole_one_would_have(device, tmp_path):
    data = stream(600)
    dropping(data, device, stop_after=2, run_dir=tmp_path)
    assert_like(dropping(data, device, run_dir=tmp_path, resume=True), dropping(data, device), within=1e-6)


@pytest.mark.parametrize("begins_on_cpu", [True, False])
def test_a_run_resumes_on_another_kind_of_device(device, begins_on_cpu, tmp_path):
    data, places = stream(600), ("cpu", device) if begins_on_cpu else (device, "cpu")
    options = {
        "optimizer": {"dense": {"fused": False}},
        "run_dir": tmp_path,
        "resume": True,
        "overlap": False,
    }
    first = deepfm(data)
    trainer_of(first, device=places[0], stop=stopping_after(first, 2), **options).fit(data)
    assert trainer_of(deepfm(data), device=places[1], **options).fit(data).metrics["examples"] == 600


def test_a_model_with_no_dense_weights_gets_its_batch_where_its_vectors_arrive(device, tmp_path):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = mt.DynamicEmbedding(1)

        def forward(self, batch):
            return self.items(batch.ids["item_id"]) * batch.numbers[:, :1].tanh()

    data = stream(200)
    trainer_of(Sum().to(device), run_dir=tmp_path).fit(data)
    expected = mt.load(tmp_path, model=Sum()).predict(data)
    np.testing.assert_allclose(mt.load(tmp_path, model=Sum().to(device)).predict(data), expected, atol=1e-5)


def test_features_may_come_from_several_devices(device):
    ids, offsets, weights = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3]), torch.tensor([0.5, 2.0, 3.0])
    hashed = mt.TableConfig("b", 2, hashing="qr", buckets=4, mode="mean")  # which makes weights of its own
    for configs, inputs in (
        ([mt.TableConfig("a", 2), mt.TableConfig("b", 2)], lambda to: {"a": ids.to(to), "b": ids}),
        (
            [mt.TableConfig("a", 2, mode="sum"), hashed],
            lambda to: {"a": mt.Bags(ids, offsets, weights.to(to)), "b": mt.Bags(ids, offsets)},
        ),
    ):
        tables = mt.DynamicEmbeddingCollection(configs)
        expected = tables(inputs("cpu")).stack()
        assert_close(tables.to(device)(inputs(device)).stack().cpu(), expected)


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_tables_work_under_a_default_device(device, mode):
    ids, offsets, rows = torch.tensor([1, 2, 0, 3]), torch.tensor([0, 1]), []
    for place in ("cpu", device):
        with torch.device(place):
            table = mt.DynamicEmbeddingBag(2, mode=mode, padding_idx=0, seed=0)
            optimizer = mt.optim.SGD(table.parameters(), lr=1.0)
            (vectors := table(ids.to(place), offsets.to(place))).sum().backward()
            optimizer.step()
        assert vectors.device == torch.device(place)
        rows.append(table.state_dict()["rows.table.weights"])
    assert_close(*rows)


def test_tables_work_if_they_are_first_imported_under_a_default_device():
    program = """
import torch, monolith_torch as mt
with torch.device("meta"):
    table = mt.DynamicEmbedding(2)
assert [parameter.device.type for parameter in table.parameters()] == ["cpu"]
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("given", "gpus", "taken"),
    [("cuda", 2, [0, 1, 0]), ("cuda", 1, [0, 0, 0]), ("cuda", 0, []), ("cpu", 2, [])],
)
def test_a_hosts_workers_take_its_gpus_in_turn(monkeypatch, given, gpus, taken):
    current = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    for local_rank in range(3):
        take_gpu(given, local_rank)
    assert current == taken
