import json
import re
import shlex

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.data.inspection.survey import survey
from tests.cli.commands import run

ROWS = 200
FRAME = pd.DataFrame(
    {
        "row": range(ROWS),
        "user": [f"u{n % 17}" for n in range(ROWS)],
        "item": [None if n % 10 == 0 else n % 23 for n in range(ROWS)],
        "price": np.arange(ROWS) / 4,
        "tags": [[n % 3, 7] for n in range(ROWS)],
        "when": pd.date_range("2024-01-30 09:00", periods=ROWS, freq="h").strftime("%m/%d/%Y %I:%M %p"),
        "click": np.arange(ROWS) % 2,
    }
)


def inspected(capsys, *arguments):
    """What is printed, once the command at its end has trained."""
    run("inspect", *arguments)
    printed = capsys.readouterr().out
    run(*shlex.split(printed.splitlines()[-1])[1:], "progress=false")
    return printed


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_it_shows_what_was_understood_and_a_command_that_trains(tmp_path, monkeypatch, capsys, suffix):
    monkeypatch.chdir(tmp_path)
    options = {"orient": "records", "lines": True} if suffix == "json" else {"index": False}
    getattr(FRAME, f"to_{suffix}")(f"my log (1).{suffix}", **options)
    printed = inspected(capsys, f"input=my log (1).{suffix}")
    for row in (
        "user text 17 0",
        "item integer 23 20 0 to 22",
        "price number 200 0 0 to 49.75",
        "tags list 4 0",
        "click 0 or 1 2 0",
    ):
        assert re.search(row.replace(" ", " +"), printed)
    assert "from 2024-01-30 09:00:00 to 2024-02-07 16:00:00" in printed
    features = mt.load("runs/first").features
    assert (features.id_names, features.number_names) == (("user", "item", "tags"), ("price",))
    assert (features.labels, features.timestamp) == (("click",), "when")


def test_a_file_with_no_header_gets_names(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    FRAME[["user", "price", "click"]].to_csv("log.csv", header=False, index=False)
    printed = inspected(capsys, "input=log.csv")
    assert printed.startswith("200 rows")
    assert "data.names=[c1,c2,c3]" in printed


def test_a_files_text_stays_text_in_the_command_and_on_the_terminal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ["$(touch x)", "it's, [a]", "${oc.env:HOME}", "true", "映画"]
    records = [
        dict.fromkeys(names, f"\x1b[2J{n % 5}") | {"geo": {"city": n % 3}, "event": "vb"[n % 4 == 0]}
        for n in range(20)
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert "\x1b" not in inspected(capsys, "input=log.jsonl", "data.quote=null")
    features = mt.load("runs/first").features
    assert features.id_names == (*names, "geo.city")
    assert features.label_specs[0].one_of == ("b",)


def test_many_distinct_values_are_estimated(tmp_path):
    pd.DataFrame({"id": np.arange(400_000) // 2}).to_parquet(tmp_path / "log.parquet")
    [column] = survey(tmp_path / "log.parquet").columns
    assert (column.is_exact, column.distinct) == (False, pytest.approx(200_000, rel=0.02))


def test_padded_ids_are_text_and_numbers_with_commas_are_no_ids(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    frame = FRAME[["price", "click"]].assign(**{"N° abonné": [f"{n % 9:05}" for n in range(ROWS)]})
    frame.to_csv("log.csv", sep=";", decimal=",", index=False)
    printed = inspected(capsys, "input=log.csv")
    assert "N° abonné text 9" in " ".join(printed.split()) and "set data.decimal=," in printed
    assert """'data.ids=["N° abonné"]' run_dir""" in printed
    run("inspect", "input=log.csv", "data.decimal=,")
    assert "data.numbers=[price]" in capsys.readouterr().out


@pytest.mark.parametrize("no, yes", [("no", "yes"), ("N", "Y"), ("f", "t")])
def test_yes_and_no_are_a_label_and_another_outcome_is_no_feature(tmp_path, monkeypatch, capsys, no, yes):
    monkeypatch.chdir(tmp_path)
    said = FRAME["click"].map({0: no, 1: yes})
    frame = FRAME[["user"]].assign(mobile=np.arange(ROWS) // 7 % 2, clicked=said, bought=said)
    frame.to_csv("log.csv", index=False)
    inspected(capsys, "input=log.csv")
    features = mt.load("runs/first").features
    assert (features.labels, features.label_specs[0].one_of) == (("clicked",), (yes,))
    assert features.id_names == ("user", "mobile")
