import gzip
import json
import tracemalloc

import pytest

import monolith_torch as mt
from monolith_torch.streaming import join
from tests.streaming.cases import read_lines, request, write_lines

MEGABYTE = 1 << 20


def packed(path, start, megabytes):
    """Gzip allows many members, so a long line costs the test nothing."""
    path.write_bytes(gzip.compress(start) + gzip.compress(b"a" * MEGABYTE) * megabytes)
    return path


def test_a_join_refuses_a_long_line_without_holding_it(tmp_path):
    log = packed(tmp_path / "f.jsonl.gz", b'{"request_id": "', 300)
    tracemalloc.start()
    try:
        with pytest.raises(mt.InputError, match=r"f\.jsonl\.gz has a line of more than 16 MB"):
            join(
                feature_log=log, action_log=write_lines(tmp_path / "a.jsonl", []), output=tmp_path / "o.jsonl"
            )
        assert tracemalloc.get_traced_memory()[1] < 100 * MEGABYTE
    finally:
        tracemalloc.stop()


def test_a_record_past_a_megabyte_is_a_dead_letter(tmp_path):
    logs = {
        "feature_log": write_lines(tmp_path / "f.jsonl", [request("a", text="a" * MEGABYTE), request("b")]),
        "action_log": write_lines(tmp_path / "a.jsonl", []),
    }
    assert join(**logs, output=tmp_path / "o.jsonl", dead_letter=tmp_path / "dead.jsonl").examples == 1
    assert [letter["detail"] for letter in read_lines(tmp_path / "dead.jsonl")] == [
        "it is longer than 1,000,000 bytes"
    ]


@pytest.mark.parametrize(
    ("name", "start"), [("log.csv.gz", b"user,click\n"), ("log.jsonl.gz", b'{"user": "')]
)
def test_a_data_set_refuses_a_long_line(tmp_path, name, start):
    with pytest.raises(mt.InputError, match="has a line of more than 16 MB"):
        mt.data.files(packed(tmp_path / name, start, 100), ids=["user"], labels=["click"])


def test_an_array_of_records_may_be_one_longer_line(tmp_path):
    (tmp_path / "log.json").write_text(json.dumps([{"user": 1, "click": 0, "text": "a" * 100_000}] * 200))
    assert len(mt.data.files(tmp_path / "log.json", ids=["user"], labels=["click"])) == 200
