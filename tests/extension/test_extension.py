import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance

import monolith_torch as mt
from tests.cli.commands import train
from tests.serving.client import PREDICT, command, connect
from tests.training.runs import assert_same_weights

UNITS = {"AA": 0.5, "AB": 2.0, "BA": 5.0}
SETTINGS = [
    "data.imports=[tests.extension.shop]",
    "data.ids=[{kind: shop_department, name: department, column: code, letters: 2}]",
    "data.labels=[click, {name: units, kind: shop_count}]",
    "batch_size=100",
    "schedule.epochs=4",
    "schedule.validation=0.1",
    "schedule.patience=4",
    "schedule.monitor=shop_deviance",
    "resume=true",
]


def test_the_extension_uses_no_private_name():
    source = Path(__file__).with_name("shop.py").read_text()
    assert "import monolith_torch as mt\n" in source and source.count("monolith_torch") == 1
    assert not re.search(r"\._[a-z]|def _[a-z]", source)
    for module, name in re.findall(r"\bmt\.(\w+)\.(\w+)", source):
        assert name in getattr(mt, module).__all__


def test_own_parts_train_resume_and_serve(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    departments = random.choice(list(UNITS), 3000)
    log = pd.DataFrame({"code": [f"{each}-{n}" for n, each in enumerate(departments)]})
    log["click"], log["units"] = random.integers(0, 2, 3000), random.poisson([UNITS[d] for d in departments])
    log.to_csv(tmp_path / "log.csv", index=False)
    monkeypatch.chdir(Path(__file__).parents[2])

    def settings(name, dies_at="null"):
        till = f"{{_target_: tests.extension.shop.Till, report: '{tmp_path / name}.txt', dies_at: {dies_at}}}"
        return [*SETTINGS, f"data.path={tmp_path / 'log.csv'}", f"callbacks=[{till}]"]

    run_dir = tmp_path / "killed"
    line = [sys.executable, "-m", "monolith_torch", "train", f"run_dir={run_dir}", *settings("killed", 50)]
    assert subprocess.run(line).returncode == -signal.SIGKILL
    assert any(run_dir.glob("snapshots/*.json"))
    metrics = train(run_dir, *settings("killed"))
    assert metrics["test"] == train(tmp_path / "whole", *settings("whole"))["test"]
    assert_same_weights(mt.load(run_dir).model, mt.load(tmp_path / "whole").model)
    assert int((tmp_path / "killed.txt").read_text()) == 4 * log["units"][:2100].sum()

    with command(f"run_dir={run_dir}", "port=0", "trust=true") as (_, url), connect(url) as client:
        codes = [*log["code"][2400:], *(f"{each}-new" for each in UNITS)]
        answer = client.post(PREDICT, json={"instances": [{"code": code} for code in codes]}).json()
    served = [each["prediction_units"] for each in answer["predictions"]]
    assert served[600:] == pytest.approx(list(UNITS.values()), rel=0.2)
    expected = mean_poisson_deviance(log["units"][2400:], served[:600])
    assert metrics["test"]["units"]["shop_deviance"] == pytest.approx(expected, rel=1e-5)
