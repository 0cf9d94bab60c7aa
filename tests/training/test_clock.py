"""Wrong dates must not empty a table, and a real gap must still age its rows."""

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from tests.training.runs import assert_same_weights, deepfm, stopping_after, trainer_of

DAY, START = 86_400, 1.6e9


def visits(times):
    """Each by a new user."""
    rows = pd.DataFrame({"user": np.arange(len(times)), "ts": times, "click": np.arange(len(times)) % 2})
    return mt.data.frame(rows, ids=["user"], labels=["click"], timestamp="ts")


def users_kept(data, batch_size=50):
    trainer_of(model := deepfm(data, expire_after="7d"), batch_size=batch_size).fit(data)
    return set(model.tables["user"].ids().tolist())


@pytest.mark.parametrize("ahead", [30 * DAY, 365 * DAY, 2.5e9])
def test_wrong_dates_that_a_sort_gathers_at_the_end_expire_nothing(ahead):
    times = START + np.arange(2000.0)
    times[::20] += ahead
    assert len(users_kept(visits(times).in_time_order())) == 2000


def test_nor_do_they_in_a_replay():
    times = START + np.arange(1000.0)
    times[::20] += 365 * DAY
    history, rest = visits(times).split_by_time(0.5)
    trainer_of(model := deepfm(history, expire_after="7d"), batch_size=50).fit(history).replay(rest, slices=5)
    assert len(model.tables["user"]) == 1000


def test_a_burst_of_wrong_dates_expires_nothing_and_its_own_rows_still_age():
    times = START + np.arange(3000) * DAY / 250
    times[1500:1600] += 365 * DAY
    assert users_kept(visits(times[:1700])) == set(range(1700))
    assert min(users_kept(visits(np.append(times, times[-1] + np.arange(500) * DAY / 250)))) > 1600


def test_any_number_of_dates_from_years_ahead_expire_nothing():
    assert len(users_kept(visits([START] * 500 + [9e9] * 500))) == 1000


def resumed_after_a_month(rows):
    return visits(START + np.append(np.arange(2000), 30 * DAY + np.arange(rows) * DAY / 100))


def test_a_real_gap_expires_the_rows_before_it_and_none_after():
    assert users_kept(resumed_after_a_month(400)) == set(range(2000, 2400))
    assert min(users_kept(resumed_after_a_month(1200))) == pytest.approx(2500, abs=50)


def test_a_log_of_months_expires_month_by_month():
    assert users_kept(visits(START + 30 * DAY * np.repeat(np.arange(30), 50))) == set(range(1450, 1500))


@pytest.mark.parametrize("steps", [42, 46])
def test_a_run_that_stops_around_a_leap_ends_as_one_that_did_not(tmp_path, steps):
    data = resumed_after_a_month(400)
    trainer_of(whole := deepfm(data, expire_after="7d"), batch_size=50).fit(data)
    for stop in steps, None:
        model = deepfm(data, expire_after="7d")
        stop = stop and stopping_after(model, stop)
        trainer_of(model, batch_size=50, run_dir=tmp_path, resume=True, stop=stop).fit(data)
    assert_same_weights(model, whole)
