import gzip
import subprocess
import sys
import threading
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import monolith_torch as mt
from monolith_torch.errors import InputError
from monolith_torch.streaming import join
from tests.streaming import cases
from tests.streaming.cases import T, action, example, read_lines, request, write_lines
from tests.streaming.topics import read


@pytest.fixture
def logs(tmp_path):
    def write(features, actions=()):
        return {
            "feature_log": write_lines(tmp_path / "features.jsonl", features),
            "action_log": write_lines(tmp_path / "actions.jsonl", actions),
            "output": tmp_path / "examples.jsonl",
            "dead_letter": tmp_path / "dead.jsonl",
            "window": cases.WINDOW,
            "labels": cases.LABELS,
        }

    return write


@pytest.mark.parametrize("memory_mb", [256, 0.001])
def test_the_shared_cases(logs, memory_mb):
    settings = logs(cases.records("features"), cases.records("actions"))
    join(**settings, memory_mb=memory_mb)
    cases.check(read_lines(settings["output"]), read_lines(settings["dead_letter"]))


def test_a_backfill_is_parquet_in_time_order_that_trains(logs, tmp_path):
    features = [request("a", 9000, user=2**63 + 5), request("b", 5, user="0196"), request("c", 0, user=[1])]
    settings = logs(features, [action("a", 9001)]) | {"output": tmp_path / "examples"}
    counts = join(**settings)
    assert pq.read_table(tmp_path / "examples")["request_id"].to_pylist() == ["b", "a"]
    data = mt.data.files(tmp_path / "examples", ids=["user"], labels=["click"], timestamp="timestamp")
    assert next(data.read(10)).examples == data.features.encode(
        data.features.tabulate({"user": ["0196", 2**63 + 5], "click": [0, 1], "timestamp": [T + 5, T + 9000]})
    )
    assert (counts.requests, counts.examples, counts.malformed) == (3, 2, 1)
    assert "is a list" in read_lines(settings["dead_letter"])[0]["detail"]


def test_files_may_be_joined_into_a_topic(logs, new_topic):
    url = new_topic()
    join(**logs([request("a")], [action("a", 1)]) | {"output": url})
    assert read(url) == [example("a", click=1)]


def test_logs_may_be_folders_of_any_format_with_times_in_any_unit(logs, tmp_path):
    (folder := tmp_path / "log").mkdir()
    lines = b"\xef\xbb\xbf" + cases.to_line({"request_id": "a", "timestamp": 1000 * T}) + b"\r\n\r\n"
    (folder / "1.jsonl.gz").write_bytes(gzip.compress(lines))
    pd.DataFrame({"request_id": ["b"], "timestamp": pd.to_datetime([T], unit="s")}).to_parquet(
        folder / "2.parquet"
    )
    (folder / "3.csv").write_text(f"Request ID;Timestamp;user\nc;{T};0196\nd;2023-11-14T22:13:00Z;7\n")
    settings = logs([], [action(id, 1) for id in "abcd"]) | {"feature_log": folder}
    join(**settings)
    examples = [(r["request_id"], r["click"], r.get("user")) for r in read_lines(settings["output"])]
    assert examples == [("d", 0, "7"), ("a", 1, None), ("b", 1, None), ("c", 1, "0196")]


def test_sampling_keeps_every_positive_and_the_same_negatives_each_time(logs):
    actions = [action(n, 1, cases.LABELS[n % 2]) for n in range(0, 5000, 5)]
    settings = logs([request(n) for n in range(5000)], actions)

    def kept(**sampling):
        join(**settings, **sampling)
        examples = read_lines(settings["output"])
        assert {record["negative_rate"] for record in examples} == {sampling["negative_rate"]}
        assert sum(record["click"] + record["buy"] for record in examples) == 1000
        return {record["request_id"] for record in examples if record["request_id"] % 5}

    tenth = kept(negative_rate=0.1)
    assert 340 < len(tenth) < 460
    assert tenth < kept(negative_rate=0.5)
    assert len(tenth & kept(negative_rate=0.1, seed=1)) < 80


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"window": "soon"}, "window='soon' is not a length of time"),
        ({"window": 0}, "longer than 0"),
        ({"labels": []}, "name each action"),
        ({"labels": ["click", "timestamp"]}, "name each action"),
        ({"negative_rate": 0}, "above 0 and at most 1"),
        ({"action_log": "kafka://127.0.0.1:1/actions"}, "two topics or two files"),
        ({"action_log": "nowhere.jsonl"}, "nowhere.jsonl: no such file"),
        ({"output": "examples.xlsx"}, "must end in"),
        ({"output": "features.jsonl"}, "must all differ"),
        ({"state_dir": "actions.jsonl"}, "state_dir=actions.jsonl cannot be written"),
        ({"dead_letter": "actions.jsonl"}, "must all differ"),
    ],
)
def test_wrong_settings_are_named_and_harm_nothing(logs, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    settings = logs([request("a")], [action("a", 1)])
    with pytest.raises(InputError, match=message):
        join(**settings | change)
    assert read_lines(settings["feature_log"], settings["action_log"]) == [request("a"), action("a", 1)]
    assert not settings["output"].exists()


@pytest.mark.parametrize(
    ("text", "advice"),
    [(b"id,timestamp\na,1\n", "header on the first line"), (b"request_id,timestamp\n\xe9,1\n", "as UTF-8")],
)
def test_a_table_that_cannot_be_read_gets_advice_that_a_join_can_follow(logs, tmp_path, text, advice):
    (path := tmp_path / "features.csv").write_bytes(text)
    with pytest.raises(InputError, match=advice) as error:
        join(**logs([]) | {"feature_log": path})
    assert "set data." not in str(error.value)


def test_a_log_with_no_usable_record_is_an_error(logs):
    with pytest.raises(InputError, match=r"actions\.jsonl has no record .* no action"):
        join(**logs([request("a")], [request("a")]))


def test_a_bad_record_is_named_by_its_own_file_and_line(logs, tmp_path, caplog):
    (folder := tmp_path / "actions").mkdir()
    long = cases.to_line(action("a", 1, note="x" * 1_000_000))
    first = write_lines(folder / "1.jsonl", [b"", action("b", 1), long])
    second = write_lines(folder / "2.jsonl", [action("a", 99), *[action("a", 1, "scroll")] * 5])
    settings = logs([request("a")]) | {"action_log": folder}
    join(**settings)
    letters = {each["reason"]: each for each in read_lines(settings["dead_letter"])}
    assert {reason: (each["source"], each["offset"]) for reason, each in letters.items()} == {
        "orphaned": (str(first), 2),
        "malformed": (str(first), 3),
        "late": (str(second), 1),
    }
    assert letters["malformed"]["detail"] == "it is longer than 1,000,000 bytes"
    ignored = [line.split()[1] for line in caplog.messages if "'scroll' is not one of" in line]
    assert ignored == ["2", "3", "5"]


def test_memory_follows_the_setting_even_where_all_share_a_time_or_an_id(logs, tmp_path, monkeypatch):
    monkeypatch.setattr("monolith_torch.streaming.joiner.files.logs.BLOCK_BYTES", 100_000)
    monkeypatch.setattr("monolith_torch.data.sorting._PIECES_A_RUN", 8)
    features = [request(n if n % 2 else "unknown", note="x" * 1000) for n in range(10_000)]
    settings = logs(features, [action("unknown", 1, note="x" * 1000)] * 5000)
    # The job asks after each table whether to stop.
    held = [pa.total_allocated_bytes()]
    watcher = SimpleNamespace(is_set=lambda: held.append(pa.total_allocated_bytes()))
    counts = join(**settings, memory_mb=2, state_dir=tmp_path / "state", stop=watcher)
    assert (counts.examples, counts.positives, counts.duplicates) == (5001, 1, 2 * 4999)
    assert 0 < max(held) - held[0] < 3 << 20
    assert list((tmp_path / "state").iterdir()) == []


def test_no_example_gives_a_table_with_no_rows(logs, tmp_path):
    join(**logs([], [action("a", 1)]) | {"output": tmp_path / "none.parquet"})
    table = pq.read_table(tmp_path / "none.parquet")
    assert (len(table), table.column_names) == (0, list(example("a")))


def test_a_stopped_backfill_leaves_no_output(logs):
    settings, stop = logs([request("a")]), threading.Event()
    stop.set()
    with pytest.raises(InputError, match="stopped"):
        join(**settings, stop=stop)
    assert not settings["output"].exists()


def test_the_jobs_do_not_import_torch(tmp_path):
    code = """
import sys
import monolith_torch as mt
data = mt.data.synthetic(100)
assert "kafka" not in sys.modules
from monolith_torch.streaming import dump, join, simulate
simulate(data=data, feature_log="f.jsonl", action_log="a.jsonl")
assert join(feature_log="f.jsonl", action_log="a.jsonl", output="e.parquet", negative_rate=0.5).examples
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
