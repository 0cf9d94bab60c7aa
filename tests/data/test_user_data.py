import gzip
import io
import json
import zipfile

import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monolith_torch import data
from monolith_torch.data.kafka_dump import Manifests
from monolith_torch.errors import InputError
from tests.data.examples import examples, values
from tests.features.test_ids import id_of

COLUMNS = {"ids": ["user", "item"], "numbers": ["price"], "labels": ["click"], "timestamp": "ts"}
CLEAN = """\
user,item,price,ts,click
196,'tis,260,1700000000,1
0196,#68e10000,,1700000060,0
18446744073709551615,映画,-2,1700000120,1
,NA,4,1700000180,0
"""
EXPECTED = {
    "user": [[196], [id_of("0196")], [-1], []],
    "item": [[id_of(text)] for text in ("'tis", "#68e10000", "映画", "NA")],
    "price": [260, 0, -2, 4],
    "click": [1, 0, 1, 0],
    "ts": [1700000000 + 60 * minute for minute in range(4)],
    "negative_rate": [1] * 4,
}
HEADER, *LINES = CLEAN.splitlines()
FRAME = pd.read_csv(
    io.StringIO(CLEAN), dtype={"user": str, "item": str}, keep_default_na=False, na_values=[""]
)
RECORDS = json.loads(FRAME.to_json(orient="records"))
RECORDS[0]["user"], RECORDS[2]["user"] = 196, 2**64 - 1
del RECORDS[3]["user"]


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.csv", text)
        archive.writestr("__MACOSX/._log.csv", "")
    return buffer.getvalue()


SAVED = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "semicolons.csv": CLEAN.replace(",", ";"),
    "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "mixed line ends.csv": CLEAN.replace("\n", "\r\n", 2).rstrip(),
    "header.csv": CLEAN.replace(HEADER, " User,ITEM ,Price,TS, Click"),
    "spaces.csv": CLEAN.replace(",", ", "),
    "blank lines.csv": CLEAN.replace("\n", "\n\n", 2) + "  \n,,,,\n\n",
    "title.csv": "Clicks in November\n\n" + CLEAN,
    "it's [1].csv": CLEAN,
    "index.csv": FRAME.to_csv(),
    "quoted.csv": "\n".join('"' + line.replace(",", '","') + '"' for line in [HEADER, *LINES]),
    "spelled.csv": CLEAN.replace("\n196", "\n196.0").replace(",1\n", ",TRUE\n").replace(",0\n", ",false\n"),
    "milliseconds.csv": FRAME.assign(ts=FRAME.ts * 1000).to_csv(index=False),
    "iso.csv": FRAME.assign(ts=pd.to_datetime(FRAME.ts, unit="s", utc=True)).to_csv(index=False),
    "log.csv.gz": gzip.compress(CLEAN.encode()),
    "log.csv.zip": zipped(CLEAN),
    "log.jsonl": "\ufeff" + "\r\n\r\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1),
    "log.parquet": FRAME.to_parquet(),
    "part-00000": FRAME.rename(columns=str.upper).to_parquet(),
}


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_examples(tmp_path, name):
    assert examples(data.files(save(tmp_path / name, SAVED[name]), **COLUMNS)).to_pydict() == EXPECTED


@pytest.mark.parametrize(
    ("content", "option", "message"),
    [
        ("Clicks,,,,\n" + CLEAN, {"skip_rows": 1}, r"found 'Clicks'.*data\.skip_rows"),
        (CLEAN.replace(",", "::"), {"delimiter": "::"}, r"data\.delimiter"),
        (CLEAN.encode("utf-16"), {"encoding": "utf-16"}, r"data\.encoding"),
        (
            CLEAN.replace(",", ";").replace("260", "260,0"),
            {"decimal": ","},
            r"row 1, column 'price': '260,0'.*data\.decimal",
        ),
    ],
    ids=["padded title", "delimiter", "encoding", "decimal comma"],
)
def test_what_cannot_be_guessed_is_refused_until_it_is_said(tmp_path, content, option, message):
    path = save(tmp_path / "log.csv", content)
    with pytest.raises(InputError, match=message):
        data.files(path, **COLUMNS)
    assert examples(data.files(path, **COLUMNS, **option)).to_pydict() == EXPECTED


BAD = {
    "empty.csv": ("", "is empty"),
    "header.csv": (HEADER, "is empty"),
    "empty.jsonl": ("\n", "is empty"),
    "no rows.parquet": (FRAME[:0].to_parquet(), "is empty"),
    "column.csv": (CLEAN.replace("item", "thing"), r"no column 'item' \(found 'user', 'thing'"),
    "column.jsonl": ('{"user": 1, "click": 1, "ts": 1}', "no column 'item'"),
    "column.parquet": (FRAME.drop(columns="ts").to_parquet(), "no column 'ts'"),
    "twice.csv": (CLEAN.replace("price", "user"), "'user' could be any of"),
    "label.csv": (
        CLEAN + ",,,,\n1,a,1,1,5\n",
        "row 6, column 'click': a label is 0, 1, true or false, not '5'",
    ),
    "late.csv": (CLEAN + "1,a,1,1,1\n" * 70_000 + "1,a,x,1,1", "row 70005, column 'price'"),
    "label.parquet": (FRAME.assign(click=[0, 1, 1, 2]).to_parquet(row_group_size=2), "row 4, column 'click'"),
    "short.csv": (CLEAN + "1,a\n" + LINES[0], "line 6: expected 5 fields, found 2"),
    "long.csv": (CLEAN + "1,a,1,1,1,1\n" + LINES[0], "line 6: expected 5 fields, found 6"),
    "quote.csv": (CLEAN + '1,"a,1,1,1\n' + LINES[0], "quote"),
    "floats.csv": (FRAME.assign(user=[1, 2.5, 3, 4]).to_csv(), "row 2, column 'user': '2.5' is a float"),
    "excel.csv": (FRAME.assign(user=[1, 2, "1.23457E+18", 4]).to_csv(), "row 3, column 'user'.* is a float"),
    "floats.parquet": (
        FRAME.assign(user=[1, 2.5, 3, 4]).to_parquet(),
        "row 2, column 'user': 2.5 is a float",
    ),
    "floats.jsonl": (json.dumps([RECORDS[1], RECORDS[0] | {"user": 1e17}]), "row 2, column 'user'"),
    "broken.jsonl": (json.dumps(RECORDS[0]) + '\n{"user": \n', "not valid JSON Lines"),
    "scalar.jsonl": (json.dumps(RECORDS[0]) + "\n5\n", "line 2: 5 is not an object"),
    "deep.jsonl": ('{"user": ' + "[" * 5000 + "]" * 5000 + "}", "not valid JSON Lines"),
    "names.jsonl": ("\n".join(f'{{"name{n}": 1}}' for n in range(1001)), "more than 1000 different names"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
    "cut.parquet": (FRAME.to_parquet()[:-12], "cannot be read"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_gets_one_line_that_names_the_file_and_the_cause(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=message) as caught:
        data.files(save(tmp_path / name, content), **COLUMNS).split_randomly(0.5)
    assert str(caught.value).startswith(str(tmp_path / name))
    assert "\n" not in str(caught.value)


def test_a_path_with_nothing_to_read_is_named(tmp_path):
    for path, message in [("log.csv", "no such file"), ("*.csv", "no such file"), ("", "no data files")]:
        with pytest.raises(InputError, match=message):
            data.files(tmp_path / path, **COLUMNS)


def test_decimals_are_ids_among_other_text_or_when_declared(tmp_path):
    path = save(tmp_path / "log.csv", "version,code,y\n1.1,1.5,0\n1.10,x,1\n")
    table = examples(data.files(path, ids=[{"name": "version", "decimals": True}, "code"], labels=["y"]))
    assert values(table, "version") == [id_of("1.1"), id_of("1.10")]
    assert values(table, "code") == [id_of("1.5"), id_of("x")]


def test_folders_globs_and_lists_are_read_in_natural_order(tmp_path):
    for day in (10, 2, 1):
        save(tmp_path / f"day={day}" / "log.csv", f"user,y\n{day},1\n")
    for name in ("_SUCCESS", ".log.csv.partial", "_temporary/log.csv", "README.txt", "day=1/notes.md"):
        save(tmp_path / name, "not data")
    listed = [tmp_path / f"day={day}" for day in (1, 2, 10)]
    for path in (tmp_path, tmp_path / "day=*", tmp_path / "d*" / "*.csv", listed):
        assert values(examples(data.files(path, ids=["user"], labels=["y"])), "user") == [1, 2, 10]


@pytest.mark.parametrize("name", ["log.csv.gz", "log.jsonl", "log.parquet"])
def test_a_url_reads_as_a_path_does(tmp_path, name):
    url = f"memory://{tmp_path.name}"
    with fsspec.open(f"{url}/{name}", "wb") as file:
        file.write(save(tmp_path / name, SAVED[name]).read_bytes())
    assert examples(data.files(url, **COLUMNS)).to_pydict() == EXPECTED


def test_files_whose_types_differ_keep_their_ids_through_a_sort(tmp_path):
    columns = [pa.array([2**64 - 1], pa.uint64()), ["007"], [1e15], [float("nan")], pa.nulls(1), [-3]]
    for number, users in enumerate(columns):
        time = pa.array([1_700_000_000 - number], pa.timestamp("s") if number % 2 else pa.int64())
        pq.write_table(pa.table({"user": users, "y": [True], "ts": time}), tmp_path / f"{number}.parquet")
    ordered = data.files(tmp_path, ids=["user"], labels=["y"], timestamp="ts").in_time_order()
    assert examples(ordered)["user"].to_pylist() == [[-3], [], [], [10**15], [id_of("007")], [-1]]


def test_a_column_of_lists_is_a_bag(tmp_path):
    frame = pd.DataFrame({"tags": [[1, 2], [], [3]], "y": [0, 1, 0]})
    frame.to_parquet(tmp_path / "log.parquet")
    frame.to_json(tmp_path / "log.jsonl", orient="records", lines=True)
    datasets = [data.files(path, ids=["tags"], labels=["y"]) for path in tmp_path.iterdir()]
    for dataset in [*datasets, data.frame(frame, ids=["tags"], labels=["y"])]:
        assert examples(dataset)["tags"].to_pylist() == [[1, 2], [], [3]]


def test_frames_give_what_files_give():
    for frame in (FRAME, pa.Table.from_pandas(FRAME), FRAME.to_dict("list")):
        assert examples(data.frame(frame, **COLUMNS)).to_pydict() == EXPECTED
    with pytest.raises(InputError, match="row 3, column 'click'"):
        data.frame(FRAME.assign(click=[0, 1, None, 1]), **COLUMNS)


def test_a_side_table_is_read_from_its_path_and_saved_with_the_features(tmp_path):
    side = save(tmp_path / "users.csv", 'UserId;Likes\n0196;"1|2"\n196;3\n')
    likes = {"kind": "lookup", "name": "likes", "key": "user", "table_key": "user_id", "path": side}
    features = {"ids": [likes | {"value": {"kind": "bag"}}], "labels": ["click"]}
    dataset = data.files(save(tmp_path / "log.csv", CLEAN), features=features)
    side.unlink()
    saved = dataset.features.from_json(
        json.loads(json.dumps(dataset.features.to_json())), dataset.features.arrays()
    )
    assert examples(dataset.with_features(saved))["likes"].to_pylist() == [[3], [1, 2], [], []]


def test_the_fingerprint_follows_the_examples_and_not_the_name(tmp_path):
    contents = {"a.csv": CLEAN, "b.csv": CLEAN, "c.csv": CLEAN.replace("260", "261")}
    a, b, c = (data.files(save(tmp_path / n, text), **COLUMNS).fingerprint for n, text in contents.items())
    assert a == b != c


def test_a_dump_is_read_by_its_manifests(tmp_path):
    committed, orphan = (f"date=2023-11-14/part-{number}-ab.parquet" for number in (1, 2))
    for name in (committed, orphan):
        save(tmp_path / name, SAVED["log.parquet"])
    (tmp_path / "_manifests").mkdir()
    Manifests(tmp_path).commit(1, "examples", {"0": 4}, [committed])
    assert examples(data.files(tmp_path, **COLUMNS)).to_pydict() == EXPECTED
