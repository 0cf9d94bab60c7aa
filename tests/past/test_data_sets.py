"""Over files, a row sees the strictly earlier ones, however the rows are cut, ordered and repeated."""

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import History, Statistic
from monolith_torch.nn.past import scratch, spill
from tests.past.reference import (
    START,
    STATISTICS,
    Witness,
    assert_all_see,
    features_of,
    random_log,
    witnessed,
)
from tests.training.runs import assert_same_weights, stopping_after, weights_of

FEATURES = features_of()


def two_days(seed):
    first, second = random_log(seed, 120), random_log(seed + 100, 120)
    return first, second.assign(at=second["at"] + 60, row=second.row + 120)


@pytest.mark.parametrize("seed", range(4))
def test_any_split_order_batch_size_and_number_of_epochs_gives_the_same_past(seed, monkeypatch):
    monkeypatch.setattr(spill, "ROWS_A_PILE", [1000, 30][seed % 2])
    monkeypatch.setattr(scratch, "_MOST_IN_MEMORY", [1 << 20, 1000][seed % 2])
    log, features = random_log(seed), features_of(delay=[None, 1, 7, None][seed])
    log = log.assign(label_delay=log.row % 3 * 4) if seed > 1 else log
    data = mt.data.frame(log, features=features)
    train, test = data.split_randomly(0.7, seed) if seed % 2 else data.split_by_time(0.7)
    trainer = witnessed(features, batch_size=[200, 7, 33, 16][seed])
    trainer.fit(train, 2, shuffle=seed < 3, validation=test).evaluate(test)
    assert len(dict(trainer.model.seen)) == len(log)
    assert_all_see(features, trainer.model.seen, log)


def test_sampled_out_rows_still_happened():
    log = random_log(0)
    trainer = witnessed(FEATURES).fit(mt.data.frame(log, features=FEATURES).sample_negatives(0.3))
    assert len(dict(trainer.model.seen)) < 170
    assert_all_see(FEATURES, trainer.model.seen, log)


@pytest.mark.parametrize("delay", [None, 5])
def test_later_files_and_held_out_rows_go_on_from_the_model_which_evaluation_leaves_as_it_was(
    tmp_path, delay
):
    days, features = two_days(0), features_of(delay=delay)
    first, second = (mt.data.frame(day, features=features) for day in days)
    trainer = witnessed(features).fit(first)
    before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
    figures = trainer.evaluate(second)
    torch.testing.assert_close(dict(trainer.model.state_dict()), before, rtol=0, atol=0)
    trainer.save(tmp_path)
    assert mt.load(tmp_path, model=Witness).evaluate(second) == pytest.approx(figures)
    trainer.fit(second.shuffled()).fit(second)
    assert_all_see(features, trainer.model.seen, pd.concat(days))


@pytest.mark.parametrize("steps", [2, 5, 8, 11])
def test_a_stopped_run_resumes_to_the_same_past_and_the_same_model(tmp_path, steps):
    days = two_days(1)

    def run(trainer):
        first, second = (mt.data.frame(day, features=FEATURES) for day in days)
        train, test = second.split_randomly(0.8)
        if not trainer.fit(first).stopped and not trainer.fit(train, 2).stopped:
            trainer.fit(train).stopped or trainer.fit(test)
        return trainer.model

    whole = run(witnessed(FEATURES))
    stopped = witnessed(FEATURES, run_dir=tmp_path)
    stopped.stop = stopped._loop.stop = stopping_after(stopped.model, steps)
    run(stopped)
    assert stopped.stopped
    resumed = run(witnessed(FEATURES, run_dir=tmp_path, resume=True))
    assert_all_see(FEATURES, resumed.seen, pd.concat(days))
    assert_same_weights(resumed, whole)


@pytest.mark.parametrize("again", [{"resume": True}, {"resume": "model"}, {"warm_start": True}])
@pytest.mark.parametrize("timestamp", ["at", None])
def test_rows_that_come_again_count_once_and_never_see_themselves(tmp_path, again, timestamp):
    days = [day.sort_values("at") for day in two_days(2)]
    features = FEATURES if timestamp else features_of([], STATISTICS[:3], timestamp=None)
    days = days if timestamp else [day.assign(at=np.arange(120) + 120 * n) for n, day in enumerate(days)]
    for number, day in enumerate(days):
        day.to_json(tmp_path / f"{number}.jsonl", orient="records", lines=True)
    witnessed(features, run_dir=tmp_path / "run").fit(mt.data.files(tmp_path / "0.jsonl", features=features))
    options = (
        {"run_dir": tmp_path / "run", **again} if "resume" in again else {"warm_start": tmp_path / "run"}
    )
    trainer = witnessed(features, **options)
    trainer.model.seen.clear()  # a warm start tries the model out
    trainer.fit(mt.data.files(f"{tmp_path}/*.jsonl", features=features), 2)
    assert_all_see(features, trainer.model.seen, pd.concat(days))
    whole = witnessed(features).fit(mt.data.frame(pd.concat(days), features=features))
    for table in ("count.totals rows", "sales.totals rows", "rate.prior rows"):
        assert torch.equal(weights_of(trainer.model)[table], weights_of(whole.model)[table])


def test_files_of_one_period_are_all_counted():
    log, trainer = random_log(3).drop_duplicates(["user", "item", "at"]), witnessed(FEATURES)
    for part in (log[::2], log[1::2]):
        trainer.fit(mt.data.frame(part, features=FEATURES))
    later = random_log(4, 30).assign(at=START + 70, row=range(200, 230))
    trainer.model.seen.clear()
    trainer.evaluate(mt.data.frame(later, features=FEATURES))
    assert_all_see(FEATURES, trainer.model.seen, pd.concat([log[::2], log[1::2], later]))


def test_frames_that_overlap_give_a_history_each_event_once():
    log, features = random_log(3).sort_values("at"), features_of(statistics=[])
    trainer = witnessed(features)
    for part in (log[:120], log[80:170]):
        trainer.fit(mt.data.frame(part, features=features))
    later = random_log(4, 30).assign(at=START + 70, row=range(200, 230))
    trainer.model.seen.clear()
    trainer.evaluate(mt.data.frame(later, features=features))
    clicked = [
        (number, {k: v for k, v in seen.items() if k.startswith("clicked")})
        for number, seen in trainer.model.seen
    ]
    assert_all_see(features_of(features.histories[1:], []), clicked, pd.concat([log[:170], later]))


def test_a_key_that_has_expired_begins_afresh_and_its_row_goes():
    days, table = two_days(5), {"per_feature": {s.name: {"expire_after": 9} for s in FEATURES.past.specs}}
    trainer = witnessed(FEATURES, table, batch_size=8)
    for day in days:
        trainer.fit(mt.data.frame(day, features=FEATURES).in_time_order())
    assert_all_see(FEATURES, trainer.model.seen, pd.concat(days), lifetime=9)
    pairs = days[1].dropna(subset=["user", "item"]).groupby(["user", "item"])["at"].max()
    rows = trainer.metrics["tables"]["due.totals"]["rows"]
    assert (pairs > START + 110).sum() <= rows <= (pairs > START + 100).sum() < len(pairs)


@pytest.mark.parametrize(("eviction", "kept"), [("lru", [297, 298, 299]), ("lfu", [3, 4, 5])])
def test_a_cap_keeps_the_latest_or_the_busiest_keys(eviction, kept, monkeypatch):
    monkeypatch.setattr(spill, "ROWS_A_PILE", 50)
    users = [*[3, 4, 5] * 5, *range(300)]
    log = pd.DataFrame({"user": users, "at": range(len(users)), "click": np.arange(len(users)) % 2})
    ids = ["user", History("recent", key="user", of=["click"])]
    data = mt.data.frame(log.sample(frac=1, random_state=0), ids=ids, labels=["click"], timestamp="at")
    model = mt.models.DeepFM(
        data.features, table={"per_feature": {"recent": {"max_rows": 3, "eviction": eviction}}}
    )
    mt.Trainer(model, progress=False).fit(data)
    assert weights_of(model)["recent.events ids"].tolist() == kept


@pytest.mark.parametrize("split", ["split_by_time", "split_randomly"])
def test_random_labels_that_are_logged_twice_in_a_second_cannot_be_predicted(split):
    random = np.random.default_rng(0)
    log = pd.DataFrame({"user": random.integers(200, size=6000), "click": random.integers(2, size=6000)})
    log = log.assign(at=log.index + START).loc[log.index.repeat(2)]

    def auc(log):
        ids = ["user", History("recent", key="user", of=["click"], length=2, since=False)]
        rate = Statistic("rate", key="user", half_life=5, smoothing=0.1, boundaries=[0.2, 0.8])
        data = mt.data.frame(log, ids=ids, labels=["click"], timestamp="at", statistics=[rate])
        train, test = getattr(data, split)(0.7)
        torch.manual_seed(0)
        # With no row for a user, a twin in the training rows cannot be learned by heart.
        model = mt.models.DIN(data.features, table={"per_feature": {"user": {"min_count": 1000}}})
        return mt.Trainer(model, progress=False).fit(train, 2).evaluate(test)["auc"]

    assert auc(log) == pytest.approx(0.5, abs=0.035)
    assert auc(log.assign(at=log["at"] + np.arange(len(log)) % 2 / 2)) > 0.7  # half a second later, it can


def test_a_loop_of_your_own_takes_its_batches_from_the_model():
    days, model = [day.assign(at=day["at"] + day.row / 256) for day in two_days(6)], Witness(FEATURES)
    first, second = (mt.data.frame(day, features=FEATURES) for day in days)
    with pytest.raises(mt.InputError, match=r"model\.batches_of"):
        model(next(first.batches()))
    for data in (*first.split_randomly(0.5), first, second):
        for batch in model.train(data is not second).batches_of(data, 50):
            model(batch)
    assert_all_see(FEATURES, model.seen, pd.concat(days))
    assert weights_of(model)["rate.prior rows"][0, 1] == days[0].click.sum()


def test_a_hot_key_goes_on_counting_past_the_integers_of_float32():
    count = Statistic("count", key="user", kind="count")
    trainer = mt.Trainer(
        mt.models.DeepFM(mt.Features(["user"], labels=["click"], statistics=[count])), progress=False
    )
    trainer.fit(
        mt.data.frame(
            {"user": [7, 7], "click": [0, 1], "negative_rate": [2**-24, 1]}, features=trainer.features
        )
    )
    for user in range(3):
        trainer.fit(mt.data.frame({"user": [7, user], "click": [1, 0]}, features=trainer.features))
    assert weights_of(trainer.model)["count.totals rows"][-1].tolist() == [2**24 + 4] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"histories": [{"kind": "history", "name": "h", "key": "who", "of": ["item"]}]}, "its key 'who'"),
        ({"histories": [History("h", key="tags", of=["item"])]}, "one id in a row"),
        ({"histories": [History("h", key="user", of=["colour"])]}, "`of` names 'colour'"),
        ({"histories": [History("h", key="user", of=["item"], given="price")]}, "must name a binary label"),
        ({"histories": [History("item", key="user", of=["item"])]}, "'item' is taken twice"),
        (
            {"histories": [{"kind": "history", "name": "h", "key": "user", "of": []}]},
            "must list the features",
        ),
        (
            {"histories": [{"kind": "history", "name": "h", "key": "user", "of": "item", "length": 10**6}]},
            "to 4,096",
        ),
        ({"timestamp": None}, "needs the time of each event"),
        ({"timestamp": None, "delay": "1h"}, "delay needs the time"),
        ({"delay": "soon"}, "not a length of time"),
        ({"statistics": [{"name": "s", "key": "user", "kind": "since", "half_life": 5}]}, "has no half_life"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(mt.InputError, match=message):
        features_of(**options)
