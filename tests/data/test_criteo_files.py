import gzip
import math
import shutil

import pytest

from monolith_torch import data
from monolith_torch.data.datasets import criteo
from monolith_torch.errors import InputError
from tests.data.examples import examples
from tests.features.test_ids import id_of

ROWS = [[str(n % 2), *[str(n - 2)] * 12, "", *[f"{n:08x}"] * 25, ""] for n in range(60)]
TEXT = "".join("\t".join(row) + "\n" for row in ROWS)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(criteo, "_BLOCK_BYTES", 4000)


def by_hand(rows):
    def count(text):
        return math.copysign(math.log1p(abs(float(text or 0))), float(text or 0))

    expected = {f"C{n}": [[id_of(row[13 + n])] if row[13 + n] else [] for row in rows] for n in range(1, 27)}
    expected |= {f"I{n}": pytest.approx([count(row[n]) for row in rows]) for n in range(1, 14)}
    return expected | {"label": [int(row[0]) for row in rows], "negative_rate": [1] * len(rows)}


SAVED = {
    "train.txt": TEXT.encode(),
    "train.txt.gz": gzip.compress(TEXT[:999].encode()) + gzip.compress(TEXT[999:].encode()),
    "windows.txt": ("\ufeff" + TEXT.replace("\n", "\r\n\r\n").removesuffix("\r\n\r\n")).encode(),
    "spaces.csv": TEXT.replace("\t", ", ").replace("\n", "\n \n").encode(),
    "spark.csv": (",".join(f"_{n + 1}" for n in range(40)) + "\n" + TEXT.replace("\t", ",")).encode(),
    "spark.tsv": ("\t".join(f"_c{n}" for n in range(40)) + "\r\n" + TEXT).encode(),
    "pandas.tsv.gz": gzip.compress(("\t".join(map(str, range(40))) + "\n" + TEXT).encode()),
    "words.txt": TEXT.replace("\n1\t", "\ntrue\t").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_rows_are_whole_across_blocks(tmp_path, small_blocks, name):
    (tmp_path / name).write_bytes(SAVED[name])
    dataset = data.criteo(tmp_path / name)
    assert len(list(dataset.raw())) > 3
    assert examples(dataset).to_pydict() == by_hand(ROWS)
    assert examples(dataset.slices(3)[1]).to_pydict() == by_hand(ROWS[20:40])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT + "1\t2\t3", "row 61: expected 40 fields, found 3"),
        (TEXT + "7" + TEXT[1:], "row 61, column 'label'"),
        (TEXT + TEXT.replace("-1", "x", 1), "row 62, column 'I1': 'x' is not a number"),
        (TEXT + "x" * 2**21, "a line is longer than"),
        (TEXT[2:], "has no label column"),
        ("", "is empty"),
    ],
    ids=["cut", "label", "count", "endless", "unlabelled", "empty"],
)
def test_bad_rows_are_named(tmp_path, small_blocks, text, message):
    (tmp_path / "train.txt").write_text(text)
    with pytest.raises(InputError, match=f"train.txt.*{message}"):
        examples(data.criteo(tmp_path / "train.txt"))


def test_another_header_is_refused_until_it_is_skipped(tmp_path):
    (tmp_path / "train.tsv").write_text("\t".join(["y", *["feature"] * 39]) + "\n" + TEXT)
    with pytest.raises(InputError, match=r"line 1.*data\.skip_rows=1"):
        data.criteo(tmp_path / "train.tsv")
    assert examples(data.criteo(tmp_path / "train.tsv", skip_rows=1)).to_pydict() == by_hand(ROWS)


@pytest.mark.parametrize("packing", [None, "gztar", "tar", "zip"])
def test_the_download_gives_its_training_rows(tmp_path, packing):
    (path := tmp_path / "dac").mkdir()
    for name, text in {
        "readme.txt": "Criteo",
        "test.txt": TEXT[2:].partition("\n")[0],
        "train.txt": TEXT,
    }.items():
        (path / name).write_text(text)
    path = shutil.make_archive(tmp_path / "packed", packing, path) if packing else path
    assert examples(data.criteo(path)).to_pydict() == by_hand(ROWS)


def test_the_real_files_in_every_spelling(real_data):
    folder = real_data / "criteo"
    train = examples(data.criteo(folder / "train-10k.txt"))
    lines = (folder / "train-10k.txt").read_text().splitlines()
    assert len(train) == 10_000
    assert train.slice(9_500).to_pydict() == by_hand([line.split("\t") for line in lines[9_500:]])
    assert examples(data.criteo(folder / "kaggle-2k.csv")) == train.slice(0, 1_999)
    saved_by_pandas = [line.split(",") for line in (folder / "deepctr-200.txt").read_text().splitlines()[1:]]
    assert examples(data.criteo(folder / "deepctr-200.txt")).to_pydict() == by_hand(saved_by_pandas)
    assert len(data.criteo(folder / "mixed-25k.txt.gz")) == 24_749
