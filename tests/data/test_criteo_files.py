import gzip
import math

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
