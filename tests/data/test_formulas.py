import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from monolith_torch import data
from monolith_torch.checkpoint.run_folder import RunFolder
from monolith_torch.data.formats.outputs import write_tables
from monolith_torch.training.replay import Replay
from tests.data.examples import examples

FORMULAS = ["=1+1", "@SUM(1)", "+A1", "-2+3", "-x7Yq", "\t=1", " @a", '="a,b"', "-1\n+A1", "\uff1d1+1"]
HARMLESS = ["-5", "+3", "-1e-3", "-.5", "-1,5", "-1,234.50", "-7%", "-inf", "-", "a=1", "'tis", "'-5"]
TEXTS = FORMULAS + HARMLESS


def rows_of(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t" if ".tsv" in path.suffixes else ","))


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz"])
@pytest.mark.parametrize("kind", ["string", "large_string", "string_view", "binary", "dictionary"])
def test_formulas_stay_text_and_are_counted_and_numbers_stay_exact(tmp_path, caplog, name, kind):
    texts = pa.array([*TEXTS, None])
    texts = texts.dictionary_encode() if kind == "dictionary" else texts.cast(kind)
    table = pa.table({"=A1": texts, "-1": [-2.5] * len(texts)})
    write_tables(tmp_path / name, [table[:3], table[3:]])
    expected = [*(f"'{text}" for text in FORMULAS), *HARMLESS, ""]
    assert rows_of(tmp_path / name) == [["'=A1", "-1"], *([text, "-2.5"] for text in expected)]
    assert f"{name}: {len(FORMULAS) + 1} cells were changed" in caplog.text


def test_other_formats_and_harmless_text_are_exact_and_not_spoken_of(tmp_path, caplog):
    table = pa.table({"=A1": TEXTS})
    write_tables(tmp_path / "out.parquet", [table])
    write_tables(tmp_path / "out.jsonl", [table])
    write_tables(tmp_path / "out.csv", [pa.table({"a": HARMLESS})])
    assert pq.read_table(tmp_path / "out.parquet") == table
    assert [json.loads(line)["=A1"] for line in (tmp_path / "out.jsonl").read_bytes().splitlines()] == TEXTS
    assert not caplog.text


def test_a_written_csv_trains_on_the_ids_that_went_into_it(tmp_path):
    table = pa.table({"user": [text.strip() for text in TEXTS], "y": [n % 2 for n in range(len(TEXTS))]})
    write_tables(tmp_path / "examples.csv", [table])
    columns = {"ids": ["user"], "labels": ["y"]}
    assert examples(data.files(tmp_path / "examples.csv", **columns)) == examples(
        data.frame(table, **columns)
    )


def test_the_label_in_a_replays_table_stays_text(tmp_path):
    figures = {"auc": 0.75, "frozen_auc": 0.5, "logloss": None, "frozen_logloss": 0.25}
    Replay(title="a replay", labels=["=1+1"], slices=[{"=1+1": figures}]).save(RunFolder(tmp_path))
    assert rows_of(tmp_path / "replay.csv")[1] == ["1", "'=1+1", "0.75", "0.5", "", "0.25"]


@pytest.mark.parametrize("written", ["'@alice", " @alice", "@alice\t", "\u00a0@alice", "@alice\u3000"])
def test_one_marked_or_padded_value_among_plain_ones_is_cleaned(written, tmp_path):
    (tmp_path / "log.csv").write_text("user,click\n" + "bob,0\n" * 50 + f"{written},1\n", encoding="utf-8")
    log = data.files(tmp_path / "log.csv", ids=["user"], labels=["click"])
    assert set(log.to_frame()["user"]) == {"bob", "@alice"}
