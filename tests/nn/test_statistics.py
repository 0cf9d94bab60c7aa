from bisect import bisect_right
from collections import Counter

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.features import Bag, Statistic
from monolith_torch.nn.statistics import RunningStatistics
from tests.training.runs import assert_same_weights, stopping_after, trainer_of

FEATURES = mt.Features(
    ids=[Bag("tags")],
    labels=["click"],
    statistics=[
        Statistic("rate", key="tags", smoothing=5),
        Statistic("count", key="tags", kind="count"),
        Statistic("sales", key="tags", kind="sum", of="paid"),
    ],
)


def log(rows=600):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "tags": [random.choice(9, random.integers(3), replace=False).tolist() for _ in range(rows)],
            "click": random.random(rows) < 0.3,
            "paid": random.integers(20, size=rows),
            "negative_rate": random.choice([1, 0.25], rows),
        }
    )


def test_each_batch_reads_the_weighted_figures_of_the_batches_before_it():
    rows, statistics = log(), RunningStatistics(FEATURES)
    seen, clicks, sales = Counter(), Counter(), Counter()
    for number, batch in enumerate(mt.data.frame(rows, features=FEATURES).batches(50)):
        part = rows[50 * number : 50 * (number + 1)]
        prior = (clicks["all"] + 0.5) / (seen["all"] + 1)
        rates = {tag: (clicks[tag] + 5 * prior) / (seen[tag] + 5) for tag in range(9)}
        buckets = statistics(batch)
        for spec, figures in zip(FEATURES.statistics, [rates, seen, sales], strict=True):
            expected = [bisect_right(spec.boundaries, figures[tag]) for tags in part.tags for tag in tags]
            assert buckets[spec.name].ids.tolist() == expected
        statistics.update(batch)
        for row in part.itertuples():
            weight = 1 if row.click else 1 / row.negative_rate
            for key in [*row.tags, "all"]:
                seen[key] += weight
                clicks[key] += row.click
                sales[key] += weight * row.paid


def test_an_example_never_sees_its_own_label():
    rows = pd.DataFrame({"id": np.arange(4000), "click": np.random.default_rng(0).random(4000) < 0.5})
    data = mt.data.frame(
        rows, ids=["id"], labels=["click"], statistics=[Statistic("rate", key="id", smoothing=1)]
    )
    model = mt.models.LogisticRegression(data.features)
    read = []

    def note(module, _, buckets):
        if module.training:
            read.append(buckets["rate"].ids.unique())

    model.statistics.register_forward_hook(note)
    trainer_of(model).fit(data)
    assert [len(buckets) for buckets in read] == [1] * 40


@pytest.mark.parametrize(
    "leak",
    [
        lambda trainer, data: trainer.fit(data, epochs=2),
        lambda trainer, data: trainer.fit(data).fit(data),
        lambda trainer, data: trainer.fit(data, shuffle=True),
        lambda trainer, data: data.split_randomly(0.5),
    ],
)
def test_orders_that_would_leak_labels_are_refused(leak):
    with pytest.raises(mt.InputError, match="the statistic 'rate' cannot be used"):
        leak(trainer_of(mt.models.DeepFM(FEATURES)), mt.data.frame(log(), features=FEATURES))


def test_statistics_are_capped_saved_and_resumed_as_other_rows(tmp_path):
    data = mt.data.frame(log(), features=FEATURES)
    table = {"max_rows": 7, "seed": 0}
    whole, first, second = (mt.models.LogisticRegression(FEATURES, table=table) for _ in range(3))
    assert trainer_of(whole).fit(data).metrics["tables"]["rate.totals"]["rows"] == 7
    trainer_of(first, run_dir=tmp_path, stop=stopping_after(first, 3)).fit(data)
    trainer_of(second, run_dir=tmp_path, resume=True).fit(data)
    assert_same_weights(second, whole)


def test_a_hot_key_goes_on_counting_past_the_integers_of_float32():
    rows = pd.DataFrame({"tags": [[7]] * 200, "click": np.arange(200) % 4 == 0, "paid": 1})
    statistics = RunningStatistics(FEATURES)
    store, key = statistics.rows.store, np.array([7])
    for table in ("rate.totals", "sales.totals"):
        store.assign(table, key, np.array([[2**24, 2**22 if table == "rate.totals" else 2**26]], "f4"), 0)
    for number, batch in enumerate(mt.data.frame(rows, features=FEATURES).batches(1)):
        if number == 101:
            state, statistics = statistics.state_dict(), RunningStatistics(FEATURES)
            statistics.load_state_dict(state)
        statistics.update(batch)
    state = statistics.state_dict()
    assert state["rows.rate.totals.weights"].tolist() == [[2**24 + 200, 2**22 + 50]]
    assert state["rows.sales.totals.weights"].tolist() == [[2**24 + 200, 2**26 + 200]]
