"""Stored models keep the formulas that they were trained with."""

import json
from pathlib import Path

import pytest

import monolith_torch as mt
from tests.saved.models import BUILDERS, FEATURES, ROWS

FOLDER = Path(__file__).with_name("format_1") / "models"


@pytest.mark.parametrize("name", BUILDERS)
def test_it_predicts_as_it_did_also_when_copied_and_saved_again(name, tmp_path):
    expected = pytest.approx(json.loads((FOLDER / "expected.json").read_text())[name], abs=1e-6)
    predictor, copy = mt.load(FOLDER / name, model=BUILDERS[name]()), BUILDERS[name]()
    assert predictor.predict(ROWS[:6]) == expected
    copy.load_state_dict(predictor.model.state_dict())
    mt.Trainer(copy, features=FEATURES).save(tmp_path)
    assert mt.load(tmp_path, model=BUILDERS[name]()).predict(ROWS[:6]) == expected
