"""Runs with a user's own feature specs, compiled modules and batch normalization."""

import importlib
import subprocess
import sys
from dataclasses import dataclass

import pandas as pd
import pytest
import torch
from torch import nn

import monolith_torch as mt
from monolith_torch.features import Bag, Number
from tests.cli.commands import run
from tests.models.own import Plain
from tests.training.runs import trainer_of

ROWS = pd.DataFrame({"user": range(9), "item": ["1;2", "3", "4"] * 3, "price": 2.0, "y": [0, 1, 1] * 3})

CAPPED = """
from dataclasses import dataclass
from monolith_torch.features import Number

@dataclass(frozen=True)
class Capped(Number):
    limits: tuple = (0, 1)

    def encode(self, cells):
        return super().encode(cells).clip(*self.limits)
"""


def data_with(item="item", price="price"):
    return mt.data.frame(ROWS.assign(price=range(9)), ids=["user", item], numbers=[price], labels=["y"])


def test_a_spec_that_only_presets_settings_loads_as_its_parent(tmp_path):
    class Tags(Bag):
        def __init__(self, name):
            super().__init__(name, delimiter=";")

    data = data_with(item=Tags("item"))
    trainer_of(mt.models.DeepFM(data.features), run_dir=tmp_path).fit(data)
    assert mt.load(tmp_path).features.ids[1] == Bag("item", delimiter=";")


@pytest.mark.slow
def test_a_spec_with_code_of_its_own_needs_its_class_or_trust(tmp_path, monkeypatch, capsys):
    (tmp_path / "own_specs.py").write_text(CAPPED)
    monkeypatch.syspath_prepend(tmp_path)
    spec = importlib.import_module("own_specs").Capped("price", limits=(3, 5))
    data, folder = data_with(price=spec), tmp_path / "run"
    trainer_of(mt.models.DeepFM(data.features), run_dir=folder).fit(data)
    assert mt.load(folder).features.numbers == (spec,)
    run("inspect", f"run_dir={folder}")
    assert "price" in capsys.readouterr().out

    program = """
import sys, monolith_torch as mt
try:
    mt.load("run")
except mt.InputError as error:
    print(error, "own_specs" in sys.modules)
print(mt.load("run", trust=True).predict({"user": 1, "item": "3", "price": 0}).item())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    refusal, prediction = done.stdout.splitlines()
    assert "own_specs.Capped" in refusal and refusal.endswith("trust=true False")
    assert float(prediction) == mt.load(folder).predict({"user": 1, "item": "3", "price": 3}).item()


def test_a_spec_that_cannot_be_saved_is_refused_before_training(tmp_path):
    @dataclass(frozen=True)
    class Mapped(Number):
        function: object = abs

        def encode(self, cells):
            return self.function(super().encode(cells))

    data = data_with(price=Mapped("price"))
    assert trainer_of(mt.models.DeepFM(data.features)).fit(data).metrics["examples"] == 9
    trainer = trainer_of(mt.models.DeepFM(data.features), run_dir=tmp_path)
    with pytest.raises(mt.InputError, match="'price' cannot be saved"):
        trainer.fit(data)
    assert trainer.metrics["examples"] == 0


def compiled(model, part):
    if part is None:
        return torch.compile(model, backend="aot_eager")
    setattr(model, part, torch.compile(getattr(model, part), backend="aot_eager"))
    return model


@pytest.mark.parametrize(("kind", "part"), [(Plain, None), (Plain, "top"), (mt.models.DeepFM, None)])
@pytest.mark.slow
def test_a_run_does_not_depend_on_what_was_compiled(kind, part, tmp_path):
    data = data_with()
    model = compiled(kind(data.features), part)
    trainer_of(model, run_dir=tmp_path).fit(data)
    expected = model.eval()(next(iter(data.batches(9)))).sigmoid().flatten().tolist()
    for fresh in (kind(data.features), compiled(kind(data.features), part)):
        assert mt.load(tmp_path, model=fresh).predict(data) == pytest.approx(expected, abs=1e-6)
    resumed = trainer_of(kind(data.features), run_dir=tmp_path, resume=True)
    assert resumed.evaluate(data) == pytest.approx(trainer_of(model).evaluate(data))


def test_batch_normalization_takes_a_last_batch_of_one():
    data = data_with()
    model = Plain(data.features)
    model.top.insert(0, norm := nn.BatchNorm1d(8))
    assert trainer_of(model, batch_size=4).fit(data).metrics["examples"] == 9
    assert norm.training and norm.num_batches_tracked == 2 and len(model.user) == 9
