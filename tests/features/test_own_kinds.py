import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.features import BadValueError, Features, Id, Lookup, Number
from tests.cli.commands import train
from tests.features.own_kinds import Cycle, Host, Square
from tests.features.test_ids import id_of
from tests.serving.client import PREDICT, serving

IDS = [
    {"kind": "host", "name": "site", "column": "url"},
    {"kind": "square", "name": "at", "x": "x", "y": "y"},
]
ROW = {"url": "https://a.org/1", "x": 2.5, "y": 1, "hour": 3}


def test_they_are_named_in_dicts_and_survive_json():
    pages = {"page": [1, 2], "url": ["https://b.org", None]}
    home = Lookup("home", key="page", value=Host("url"), table="site").filled(pages)
    features = Features([*IDS, home], [{"kind": "cycle", "name": "hour", "period": 12}])
    assert features.ids[:2] == (Host("site", "url"), Square("at", "x", "y"))
    restored = Features.from_json(json.loads(json.dumps(features.to_json())), features.arrays())
    assert restored == features and restored.to_json() == features.to_json()
    raw = restored.tabulate([ROW | {"page": 1}, {"x": 3, "page": 2}])
    batch = mt.Batch.from_arrow(restored, encoded := restored.encode(raw, labelled=False))
    assert encoded.select(["site", "at", "home"]).to_pydict() == {
        "site": [[id_of("a.org")], []],
        "at": [[2001], []],
        "home": [[id_of("b.org")], []],
    }
    np.testing.assert_allclose(batch.numbers, [[1, 0], [0, 0]], atol=1e-6)


def test_what_their_code_gives_is_checked():
    @dataclass(frozen=True)
    class Giving(Number):
        values: tuple = ()

        def encode(self, columns):
            return self.values

    class Short(Id):
        def encode(self, columns):
            return mt.features.to_ids([1])

    def encode(**specs):
        features = Features(**specs)
        return features.encode(features.tabulate({"x": [1, 2]}), labelled=False)

    with pytest.raises(BadValueError, match=r"row 2, column 'x': inf is not a finite"):
        encode(numbers=Giving("x", values=(1, 1e300)))
    with pytest.raises(mt.InputError, match=r"numbers as \[2, 1\], not \[3\]"):
        encode(numbers=Giving("x", values=(1, 2, 3)))
    with pytest.raises(mt.InputError, match="each of 2 rows"):
        encode(ids=Short("x"))


@pytest.mark.parametrize("taken", ["bag", "host"])
def test_a_kind_has_one_class(taken):
    with pytest.raises(mt.InputError, match=f"the kind '{taken}' is taken"):
        type("Another", (Id,), {"kind": taken})


def write_log(folder):
    hours = np.arange(300) % 24
    pd.DataFrame(ROW | {"hour": hours, "click": hours < 12}).to_csv(folder / "log.csv", index=False)
    return [
        f"data.path={folder / 'log.csv'}",
        "data.labels=click",
        "data.ids=[{kind: host, name: site, column: url}, {kind: square, name: at, x: x, y: y}]",
        "data.numbers=[{kind: cycle, name: hour}]",
    ]


def test_they_are_trained_saved_and_served(tmp_path):
    assert train(tmp_path / "run", *write_log(tmp_path), "model=lr")["test"]["auc"] > 0.9
    predictor = mt.load(tmp_path / "run")
    assert predictor.features.numbers == (Cycle("hour"),)
    with serving(tmp_path / "run") as client:
        answer = client.post(PREDICT, json={"instances": [ROW]}).json()
    assert answer["predictions"] == pytest.approx(predictor.predict([ROW]))


def test_a_command_imports_the_modules_that_it_is_given(tmp_path, monkeypatch, capsys):
    source = "import monolith_torch as mt\nclass Quiet(mt.features.Number):\n    kind = 'quiet'\n"
    (tmp_path / "quiet_kinds.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    keys = [*write_log(tmp_path)[:2], "data.numbers=[{kind: quiet, name: hour}]", "model=lr"]
    for more, message in [
        ([], "data.imports=MODULE"),
        (["data.imports=absent"], "'absent' cannot be imported"),
    ]:
        with pytest.raises(SystemExit):
            train(tmp_path / "run", *keys, *more)
        assert message in capsys.readouterr().err
    assert train(tmp_path / "run", *keys, "data.imports=quiet_kinds")["examples"] > 0
