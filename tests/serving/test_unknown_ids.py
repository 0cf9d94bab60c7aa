import json
import logging

import pandas as pd
import pytest

import monolith_torch as mt
from tests.cli.commands import run

ROWS = {
    "user": ["Bob's", "ann", "7", "8"],
    "movie": ["0012345", "0067890", "1234567", "0012345"],
    "click": [1, 0, 1, 0],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unknown")
    pd.DataFrame(ROWS).to_csv(folder / "log.csv", index=False)
    data = mt.data.files(folder / "log.csv", ids=["user", "movie"], labels=["click"])
    mt.Trainer(mt.models.DeepFM(data.features), progress=False).fit(data).save(folder / "run")
    pd.read_csv(folder / "log.csv").to_csv(folder / "resaved.csv", index=False)
    return folder


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"movie": [12345, 67890.0]}, "with leading zeros"),
        ({"user": ["07", "008"]}, "without their leading zeros"),
        ({"user": ["Ann", "7"]}, "in lower case"),
        ({"user": ['"ann"', "7"]}, "without the quotes"),
        ({"user": ["someone new", "7"]}, None),
        ({"user": [f"new {n}" for n in range(30)]}, "30 of 30 ids of 'user' (100%) are unknown"),
    ],
)
def test_a_predictor_names_the_spelling_once(folder, caplog, changed, cause):
    predictor = mt.load(folder / "run")
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            predictor.predict({"user": "ann", "movie": "0012345"} | changed)
    assert [cause in message for message in caplog.messages] == ([True] if cause else [])
    assert [name for name, share in predictor.unknown_ids.items() if share] == list(changed)


def test_the_commands_give_the_share_for_each_feature(folder, capsys):
    given = f"run_dir={folder / 'run'}", f"input={folder / 'resaved.csv'}"
    run("predict", *given, f"output={folder / 'scores.csv'}")
    run("evaluate", *given, f"output={folder / 'figures.json'}")
    printed = "".join(capsys.readouterr())
    assert printed.count("user 0%, movie 75%") == printed.count("known with leading zeros") == 2
    assert json.loads((folder / "figures.json").read_text())["unknown_ids"] == {
        str(folder / "run"): {"user": 0, "movie": 0.75}
    }
