import csv
import json

import pyarrow as pa
import pytest

from monolith_torch import data
from monolith_torch.data.formats.outputs import write_tables
from monolith_torch.data.formats.text import json_lines
from monolith_torch.data.inputs import read_inputs
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from tests.features.test_ids import id_of

FEATURES = Features(ids=["user"], labels=["click"], timestamp="ts")
IDS = [
    "0196",
    "196.0",
    "68e10000",
    "18446744073709551616",
    "NA",
    "-5",
    "映画",
    'a "b", c',
    "two\nlines",
    " x ",
]


def read(path, features=FEATURES, kind="files"):
    written, _, encoded = zip(*read_inputs(path, features, kind=kind), strict=True)
    return pa.concat_tables(written), pa.concat_tables(encoded)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".csv.gz", ".jsonl", ".parquet"])
def test_a_text_id_comes_out_as_it_went_in(tmp_path, suffix):
    with (tmp_path / "in.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["row's", "User "], *enumerate(IDS)])
    written, encoded = read(tmp_path / "in.csv")
    assert encoded["user"].to_pylist() == [[id_of(text.strip())] for text in IDS]
    assert write_tables(tmp_path / f"out{suffix}", [written[:3], written[3:]]) == len(IDS)
    expected = {"row's": [str(row) for row in range(len(IDS))], "User ": IDS}
    assert read(tmp_path / f"out{suffix}")[0].to_pydict() == expected


def test_outputs_are_plain(tmp_path):
    table = pa.table(
        {"": ["a", None], "tags": [[1, 2], None], "p": pa.array([0.1, float("nan")], pa.float32())}
    )
    write_tables(tmp_path / "new" / "out.tsv", [table])
    assert (tmp_path / "new" / "out.tsv").read_text() == "\ttags\tp\na\t[1,2]\t0.1\n\t\tnan\n"
    write_tables(tmp_path / "out.jsonl", [table])
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert records == [{"": "a", "tags": [1, 2], "p": 0.1}, {"": None, "tags": None, "p": None}]


def test_late_columns_and_types_of_json_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_RECORDS_A_CHUNK", 2)
    records = [{"user": 1}, {"user": 2}, {"user": "007", "more": {"a": [1]}}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    written, encoded = read(tmp_path / "in.jsonl")
    assert written.to_pydict() == {"user": ["1", "2", "007"], "more": [None, None, '{"a": [1]}']}
    assert encoded["user"].to_pylist() == [[1], [2], [id_of("007")]]


def test_files_without_a_header_are_read_as_the_kind_says(tmp_path, real_data):
    features = data.criteo(real_data / "criteo" / "train-10k.txt").features
    for name, rows, first in (("unlabelled-1k.txt", 1_000, "I1"), ("train-10k.txt", 10_000, "label")):
        written, encoded = read(real_data / "criteo" / name, features, "criteo")
        assert (len(written), len(encoded), written.column_names[0]) == (rows, rows, first)
    assert encoded["C1"][0].as_py() == [id_of("68fd1e64")]
    (tmp_path / "ratings.dat").write_text("1::10::4::900000000\n")
    _, encoded = read(tmp_path / "ratings.dat", Features(ids=["movie_id"]), "movielens")
    assert encoded.to_pydict() == {"movie_id": [[10]]}


@pytest.mark.parametrize(("text", "message"), [("user\n", "is empty"), ("item\n1\n", "no column 'user'")])
def test_a_failure_leaves_the_earlier_output_alone(tmp_path, text, message):
    (tmp_path / "in.csv").write_text(text)
    (tmp_path / "out.csv").write_text("earlier")

    def tables():
        yield pa.table({"user": [1]})
        yield read(tmp_path / "in.csv")[0]

    with pytest.raises(InputError, match=message):
        write_tables(tmp_path / "out.csv", tables())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_an_unknown_suffix_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"must end in \.csv"):
        write_tables(tmp_path / "out.xlsx", [])
