from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.features.columns.times import refuse_dates_as_seconds
from monolith_torch.streaming import join, simulate
from tests.cli import commands
from tests.streaming.cases import read_lines, write_lines
from tests.training.runs import deepfm, trainer_of

DAYS = [datetime(2024, 1, 20, tzinfo=UTC) + timedelta(days=day) for day in range(40)]
PATTERNS = ["%Y%m%d", "%y%m%d", "%y%m%d%H", "%Y%m%d%H", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "%d%m%Y"]


def written(moment, time_format):
    if time_format == "spreadsheet":
        return (moment - datetime(1899, 12, 30, tzinfo=UTC)) / timedelta(days=1)
    text = moment.strftime(time_format)
    return int(text) if text.isdigit() else text


def seconds(values, time_format):
    features = mt.Features(["user"], labels=["click"], timestamp="ts", time_format=time_format)
    return features.encode(features.tabulate({"user": 1, "click": 0, "ts": values}))["ts"].to_pylist()


def visits(path, times, **settings):
    users = np.arange(len(times))
    pd.DataFrame({"user": users, "click": users % 2, "ts": times}).to_csv(path, index=False)
    return mt.data.files(path, ids=["user"], labels=["click"], timestamp="ts", **settings)


def users_kept(data):
    trainer_of(model := deepfm(data, expire_after="7d"), batch_size=4).fit(data)
    return sorted(model.tables["user"].ids().tolist())


@pytest.mark.parametrize("time_format", [*PATTERNS, "spreadsheet", "%m/%d/%Y %I:%M %p"])
def test_a_format_is_read_from_numbers_and_text_and_beside_what_servers_write(time_format):
    values, expected = [written(day, time_format) for day in DAYS], [day.timestamp() for day in DAYS]
    assert seconds(values, time_format) == seconds(list(map(str, values)), time_format) == expected
    mixed = [values[0], 1_700_000_000.5, "2023-11-14T22:13:20Z"]
    assert seconds(mixed, time_format) == [expected[0], 1_700_000_000.5, 1_700_000_000]


@pytest.mark.parametrize("value", [2024023109, 2024013125, 20240131, "now", "2024-01-31", None, 2024013109.5])
def test_what_does_not_fit_the_format_is_refused(value):
    with pytest.raises(mt.InputError, match=r"row 2, column 'ts': a time is in time_format=%Y%m%d%H"):
        seconds([2024013109, value], "%Y%m%d%H")


@pytest.mark.parametrize("time_format", ["yymmddhh", "%Q%Y", "%H:%M", 5])
def test_a_bad_format_is_refused(time_format):
    with pytest.raises(mt.InputError, match="must be seconds, spreadsheet or a pattern"):
        seconds([1], time_format)


@pytest.mark.parametrize("time_format", [*PATTERNS, "spreadsheet"])
def test_expiry_refuses_dates_as_seconds_and_is_right_with_their_format(tmp_path, time_format):
    values = [written(day, time_format) for day in DAYS]
    with pytest.raises(mt.InputError, match=f"'ts' seem to be .* expire_after .*time_format=.*{time_format}"):
        users_kept(visits(tmp_path / "a.csv", values))
    expected = users_kept(visits(tmp_path / "b.csv", [day.timestamp() for day in DAYS]))
    assert users_kept(visits(tmp_path / "a.csv", values, time_format=time_format)) == expected
    assert len(expected) < 20


@pytest.mark.parametrize("start", [0, 200_000_000, 1_701_011_200, 2_024_012_009])
@pytest.mark.parametrize("step", [1, 60, 3600, 86_400])
def test_real_seconds_are_not_refused(start, step):
    refuse_dates_as_seconds(start + step * np.arange(1000.0), "times", "expiry")


def test_real_times_of_2034_and_declared_seconds_expire(tmp_path):
    days = 86_400 * np.arange(40)
    expected = users_kept(visits(tmp_path / "a.csv", 1_700_000_000 + days))
    assert users_kept(visits(tmp_path / "b.csv", 2_024_012_009 + days)) == expected
    assert len(users_kept(visits(tmp_path / "c.csv", 45_000 + np.arange(40), time_format="seconds"))) == 40


def test_order_needs_no_format_unless_the_format_decides_it(tmp_path):
    for time_format, settings in ("%y%m%d%H", {}), ("%d%m%Y", {"time_format": "%d%m%Y"}):
        values = sorted(written(day, time_format) for day in DAYS)
        first, _ = visits(tmp_path / "a.csv", values, **settings).split_by_time(0.25)
        assert list(map(int, first.to_frame().ts)) == [written(day, time_format) for day in DAYS[:10]]


def test_the_format_is_a_setting_and_is_saved_with_the_model(tmp_path):
    rows = [f"{n};{n % 2};{day:%d.%m.%Y}" for n, day in enumerate(DAYS)]
    (tmp_path / "log.csv").write_text("\n".join(["user;click;ts", *rows]))
    settings = ["data.ids=[user]", "data.labels=[click]", "data.timestamp=ts", "data.time_format=%d.%m.%Y"]
    commands.run(
        "train", f"data.path={tmp_path}/log.csv", *settings, "data.decimal=,", f"run_dir={tmp_path}/r"
    )
    assert mt.load(tmp_path / "r").features.time_format == "%d.%m.%Y"


@pytest.mark.parametrize("time_format", ["%Y%m%d", "%y%m%d%H", "%Y%m%d%H", "spreadsheet"])
def test_a_click_a_month_late_never_counts(tmp_path, time_format):
    first, late = written(DAYS[0], time_format), written(DAYS[30], time_format)
    clicks = [
        {"request_id": id, "timestamp": at, "action": "click"} for id, at in (("a", first), ("b", late))
    ]
    logs = {
        "feature_log": write_lines(
            tmp_path / "f.jsonl", [{"request_id": id, "timestamp": first} for id in "ab"]
        ),
        "action_log": write_lines(tmp_path / "a.jsonl", clicks),
        "output": tmp_path / "examples.jsonl",
    }
    with pytest.raises(mt.InputError, match=f"f.jsonl seem to be .* the window .*time_format={time_format}"):
        join(**logs, window="1d")
    assert not logs["output"].exists()
    join(**logs, window="1d", time_format=time_format)
    assert [example["click"] for example in read_lines(logs["output"])] == [1, 0]


def test_simulated_traffic_joins_into_examples_for_the_same_features(tmp_path):
    values = [written(day, "%y%m%d%H") for day in DAYS]
    logs = {"feature_log": tmp_path / "f.jsonl", "action_log": tmp_path / "a.jsonl"}
    with pytest.raises(mt.InputError, match="simulate would take them for seconds"):
        simulate(data=visits(tmp_path / "a.csv", values), **logs)
    simulate(data=(data := visits(tmp_path / "a.csv", values, time_format="%y%m%d%H")), **logs)
    join(**logs, output=tmp_path / "examples.jsonl")
    joined = mt.data.files(tmp_path / "examples.jsonl", features=data.features)
    assert next(joined.read(99)).examples == next(data.read(99)).examples
