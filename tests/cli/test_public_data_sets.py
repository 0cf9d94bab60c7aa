"""The manual's command for each public data set, on made-up rows in its layout."""

import gzip
import json
import re
import shlex
from pathlib import Path

import pytest

import monolith_torch as mt
from tests.cli.commands import run, train

MANUAL = (Path(__file__).parents[2] / "docs" / "data.md").read_text()
COMMANDS = dict(re.findall(r"^\| ([\w.]+)[^|]*\| `(monolith-torch .*)` \|$", MANUAL, re.MULTILINE))
ROWS, START = range(50), 1_500_000_000


def lines(*rows):
    return "".join(f"{row}\n" for row in rows)


def amazon(n):
    review = {
        "overall": 1.0 + n % 5,
        "reviewerID": f"A{n % 7}X",
        "asin": f"000{n % 4}",
        "unixReviewTime": START + n,
    }
    return json.dumps(
        review
        | {"reviewText": 'A "fine"\nbook'}
        | ({"style": {"Format:": f" Kind {n % 3}"}} if n % 2 else {})
    )


# Each has its files, the rows of some tables, and its label's mean.
LAYOUTS = {
    "Avazu": (
        {
            "train.gz": lines(
                "id,click,hour,C1,banner_pos,site_id,app_id,device_id,device_model,C14",
                *(
                    f"{10**19 + n},{int(n % 5 == 0)},141021{n // 3:02},1005,0,{n % 7}e12,e{n % 4},a,4,1"
                    for n in ROWS
                ),
            )
        },
        {"site_id": 7, "app_id": 4},
        0.2,
    ),
    "Taobao": (
        {
            "UserBehavior.csv": lines(
                *(f"{n % 7},{n % 4},9,{['buy', 'cart', 'pv', 'pv', 'pv'][n % 5]},{START + n}" for n in ROWS)
            )
        },
        {"user": 7, "item": 4},
        0.4,
    ),
    "Amazon": (
        {"Books_5.json.gz": lines(*map(amazon, ROWS))},
        {"reviewerID": 7, "asin": 4, "style.Format:": 3},
        0.4,
    ),
    "Retailrocket": (
        {
            "events.csv": lines(
                "timestamp,visitorid,event,itemid,transactionid",
                *(
                    f"{START + n}123,{n % 7},{'view' if n % 5 else 'transaction'},{n % 4},{n % 5 or ''}"
                    for n in ROWS
                ),
            )
        },
        {"visitorid": 7, "itemid": 4},
        0.2,
    ),
    "Last.fm": (
        {
            "usersha1-artmbid-artname-plays.tsv": lines(
                *(
                    "\t".join(
                        [f"00c{n % 7}", "", ['"weird', 'mix 12"', "[unknown]", "ü"][n % 4], str(50 * (n % 5))]
                    )
                    for n in ROWS
                )
            )
        },
        {"user": 7, "artist": 4},
        0.6,
    ),
    "RecBole": (
        {
            "ml-100k.inter": lines(
                "user_id:token\titem_id:token\trating:float\ttimestamp:float",
                *(f"{n % 7}\t{n % 4}\t{1 + n % 5}\t{START + n}" for n in ROWS),
            ),
            "ml-100k.item": lines(
                "item_id:token\tmovie_title:token_seq\tclass:token_seq",
                *(f"{n}\tA Film\tDrama Kind{n}" for n in range(4)),
            ),
        },
        {"user_id:token": 7, "genres": 5},
        0.4,
    ),
}


def test_the_manual_has_a_command_for_each():
    assert COMMANDS.keys() == {*LAYOUTS, "Yoochoose"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_trains_as_published(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    files, rows, mean = LAYOUTS[name]
    for file, text in files.items():
        Path(file).write_bytes(gzip.compress(text.encode()) if file.endswith(".gz") else text.encode())
    metrics = train(tmp_path / "run", *shlex.split(COMMANDS[name])[2:])
    assert metrics["examples"] == 40
    assert {table: metrics["tables"][table]["rows"] for table in rows} == rows
    options = [word for word in shlex.split(COMMANDS[name]) if word.startswith(("data.names", "data.quote"))]
    run("predict", "run_dir=run", f"input={next(iter(files))}", "output=scores.parquet", *options)
    label = mt.load("run").features.label_specs
    names = next((word[11:].split(",") for word in options if "names" in word), None)
    data = mt.data.files(next(iter(files)), ids=mt.load("run").features.ids[:1], labels=label, names=names)
    assert next(iter(data.batches())).labels.mean() == pytest.approx(mean)


def test_yoochoose_is_read_as_published(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("yoochoose-clicks.dat").write_text(
        lines(*(f"{n % 7},2014-04-07T10:51:{n:02}.277Z,2145{n % 4},{'0S'[n % 2]}" for n in ROWS))
    )
    assert train(tmp_path / "run", *shlex.split(COMMANDS["Yoochoose"])[2:])["examples"] == 40
    assert sorted(mt.load("run").recommend({"session": 1})["item"]) == [21450, 21451, 21452, 21453]
    run("inspect", "input=yoochoose-clicks.dat", "data.names=session,time,item,category")
    suggested = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert {"data.ids=[session,item]", "data.timestamp=time", "model=two_tower"} <= set(suggested)
