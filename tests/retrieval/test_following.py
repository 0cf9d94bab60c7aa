"""A replica's catalogue, while the trainer goes on."""

import json
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.retrieval import item_index
from tests.retrieval.runs import aisles_of, assert_same_top, data_of, purchases, trainer_of, two_tower
from tests.serving.runs import following
from tests.streaming.topics import send
from tests.waiting import wait_until

USERS = {"user": [*range(10), "new"]}


@pytest.mark.parametrize(
    ("sides", "options"),
    [
        ([], {}),
        (["aisle"], {}),
        (["aisle"], {"sync_every": None}),
        ([], {"table": {"hashing": "qr", "buckets": 7}}),
    ],
)
def test_a_replica_that_has_caught_up_gives_the_trainers_top(tmp_path, sides, options):
    replica, trainer = following(tmp_path), None
    for day in range(4):
        log = purchases(1000, seed=day, start=1000 * day)
        log.loc[::3, "item"] += f" of day {day}"
        data = data_of(log, ids=["user", "item", *sides])
        if trainer is None:
            model = two_tower(
                data, item_features=sides, table={"expire_after": 900} | options.get("table", {})
            )
            trainer = trainer_of(model, run_dir=tmp_path, sync_every=options.get("sync_every", 2))
        trainer.fit(data)
        replica.refresh()
        assert_same_top(top := replica.recommend(USERS, k=1000), trainer.recommend(USERS, k=1000))
        days = set(top["item"].str.extract(r"day (\d)")[0].dropna().astype(int))
        assert day in days and days <= {day, day - 1}


def test_a_delta_embeds_its_own_items_and_the_rest_follow_in_the_background(tmp_path, monkeypatch):
    data = data_of(purchases(8000, items=2000), ids=["user", "item", "aisle"])
    model = two_tower(data, item_features=["aisle"], negatives=10)
    trainer = trainer_of(model, run_dir=tmp_path, sync_every="1h").fit(data)
    replica = following(tmp_path)
    index, embedded = replica._replica.loaded.predictor.recommender.index, []
    served, embed = replica.model, item_index.embed_items

    def counted(model, ids, *rest):
        embedded.append(len(ids) if model is served else 0)
        return embed(model, ids, *rest)

    monkeypatch.setattr(item_index, "embed_items", counted)
    monkeypatch.setattr(item_index, "_ITEMS_AT_ONCE", 100)
    with monkeypatch.context() as patch:
        patch.setattr(index, "upkeep", lambda: False)
        trainer.fit(data_of(purchases(20, items=2000, seed=1), ids=["user", "item", "aisle"]))
        replica.refresh()
        assert 0 < sum(embedded) <= 30 and index.is_stale
        assert_same_top(replica.recommend(USERS), trainer.recommend(USERS))
    replica.refresh()
    assert not index.is_stale
    assert_same_top(replica.recommend(USERS, k=500), trainer.recommend(USERS, k=500))


def test_on_kafka_a_new_item_comes_and_an_expired_one_goes(tmp_path, new_topic):
    topic, history = new_topic(partitions=2), data_of(purchases(start=0))
    model = two_tower(history, table={"per_feature": {"item": {"expire_after": 2000}}})
    trainer = trainer_of(model, run_dir=tmp_path, sync_every="0.1s").fit(history)
    stream = mt.data.kafka.KafkaSource(topic, history.features)
    training = threading.Thread(target=trainer.fit_online, args=[stream])
    log = purchases(4000, seed=1, start=6000).replace("sku-0", "sku-100")

    with mt.load(tmp_path, follow=True, poll_every=0.02) as replica:

        def items(k):
            return list(replica.recommend({"user": 5}, k=k)["item"])

        assert items(1) == ["sku-0"]
        training.start()
        try:
            send(topic, log.to_dict("records"))
            wait_until(lambda: trainer.metrics["examples"] == 10_000)
            wait_until(lambda: items(1) == ["sku-100"] and "sku-0" not in items(1000))
        finally:
            trainer.stop.set()
            training.join()
        replica.refresh()
        assert_same_top(replica.recommend(USERS), trainer.recommend(USERS))
    assert 0 < trainer.metrics["online"]["softmax_loss"] < np.log(60)


@pytest.mark.slow
def test_two_workers_count_every_row_and_learn(tmp_path):
    (log := purchases(10_000)).to_csv(tmp_path / "log.csv", index=False)
    data = f"data.path={tmp_path / 'log.csv'}", "data.ids=user,item,aisle", "data.timestamp=ts"
    cluster = "cluster=local", "cluster.servers=2", "cluster.workers=2"
    model = "model=two_tower", "model.item_features=[aisle]", "exclude_seen=false"
    command = [sys.executable, "-m", "monolith_torch", "train", f"run_dir={tmp_path / 'run'}"]
    subprocess.run([*command, *data, *cluster, *model], check=True)
    run, counts = mt.load(tmp_path / "run"), log["item"][:8000].value_counts()
    seen, _ = run.model.catalogue.frequencies(mt.features.to_ids(counts.index).ids)
    assert seen.positives.tolist() == counts.tolist() and run.model.catalogue.examples == 8000
    top = run.recommend({"user": range(100)})
    assert (aisles_of(top["item"]) == top["query"] % 5).mean() > 0.95
    alone = run.evaluate(mt.data.frame(pd.DataFrame(log[8000:]), features=run.features))
    assert json.loads((tmp_path / "run/metrics.json").read_text())["test"] == pytest.approx(alone)
