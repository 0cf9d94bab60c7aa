"""`Trainer.fit_online`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import monolith_torch as mt
from monolith_torch.data.kafka.source import KafkaSource
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.serving.predictor import Predictor
from monolith_torch.training import constant_labels
from tests.streaming.tally import examples, saved_examples
from tests.streaming.topics import committed, send
from tests.waiting import wait_until

FEATURES = Features(ids=["request_id"], labels=["click"], timestamp="timestamp")


def test_the_running_figures_are_those_of_the_traffic_before_sampling(new_topic):
    history, stream = mt.data.synthetic(6000).split_by_time(0.7)
    model = mt.models.LogisticRegression(history.features)
    mt.Trainer(model, batch_size=100).fit(history)
    # The rate changes in mid-stream.
    parts = [part.sample_negatives(rate) for part, rate in zip(stream.slices(2), [0.5, 0.2], strict=True)]
    raw, url = pa.concat_tables(block for part in parts for block in part.raw()), new_topic(partitions=2)
    send(url, raw.to_pylist())
    frozen = mt.Trainer(model, optimizer={"linear": {"name": "sgd", "lr": 0}, "dense": {"lr": 0}})
    online = frozen.fit_online(url, drain=True).metrics["online"]

    clicks = raw["click"].to_numpy()
    weights = np.where(clicks, 1, 1 / raw["negative_rate"].to_numpy())
    chances = Predictor(model.eval(), history.features, "files").predict(raw)
    assert online["auc"] == pytest.approx(roc_auc_score(clicks, chances, sample_weight=weights), abs=0.005)
    assert online["logloss"] == pytest.approx(log_loss(clicks, chances, sample_weight=weights), abs=0.005)


def test_a_slow_topic_is_trained_on_and_saved_as_it_comes(new_topic, tmp_path):
    url, stop = new_topic(), threading.Event()
    model = mt.models.LogisticRegression(FEATURES)
    trainer = mt.Trainer(model, run_dir=tmp_path, snapshot_every="0.1s", stop=stop)
    with ThreadPoolExecutor() as pool:
        training = pool.submit(trainer.fit_online, url)
        try:
            for count, numbers in (2, [2, 3]), (3, [4]):
                send(url, examples(numbers))
                wait_until(lambda count=count: training.done() or committed(url, "monolith-train") == count)
                assert saved_examples(tmp_path) == count
        finally:
            stop.set()
    assert training.result().stopped


def test_a_stream_is_not_saved_or_published_until_it_has_had_both_classes(new_topic, tmp_path):
    def run(**options):
        model = mt.models.LogisticRegression(FEATURES)
        often = {"batch_size": 2, "snapshot_every": 1, "sync_every": 1, "resume": True}
        return mt.Trainer(model, run_dir=tmp_path, **often).fit_online(url, **options)

    send(url := new_topic(), examples(range(1, 30, 3)))
    with pytest.raises(InputError, match="'click' is 0 in all 10 training examples"):
        run(drain=True)
    with (
        mock.patch.object(constant_labels, "STREAM_PATIENCE", 6),
        pytest.raises(InputError, match="constant"),
    ):
        run()
    assert not [*tmp_path.glob("snapshots/*"), *tmp_path.glob("sync/*/*")]
    for numbers in [0], [2, 5]:
        send(url, examples(numbers))
        run(drain=True)
    assert saved_examples(tmp_path) == 13


def test_a_run_that_resumes_with_nothing_to_read_still_shows_its_offsets(new_topic, tmp_path):
    send(url := new_topic(), examples(range(3)))
    for group in "first", "second":
        trainer = mt.Trainer(mt.models.LogisticRegression(FEATURES), run_dir=tmp_path, resume=True)
        trainer.fit_online(KafkaSource(url, trainer.features, group=group), drain=True)
        assert committed(url, group) == 3


def test_passes_go_on_from_each_other_and_rows_expire_in_the_streams_time(new_topic):
    url = new_topic()
    model = mt.models.LogisticRegression(FEATURES, table={"expire_after": 50_000})
    trainer = mt.Trainer(model, batch_size=10)
    send(url, examples(range(30)))
    trainer.fit_online(url, drain=True)
    started = time.monotonic()
    trainer.fit_online(url, duration=0.3)
    assert time.monotonic() - started > 0.3
    send(url, examples(range(1000, 1040)))
    trainer.fit_online(url, drain=True)
    assert trainer.metrics["examples"] == 70
    assert 30 <= trainer.metrics["tables"]["request_id"]["rows"] <= 40


def test_only_a_stream_of_the_trainers_features_is_taken(new_topic):
    trainer = mt.Trainer(mt.models.LogisticRegression(FEATURES))
    with pytest.raises(InputError, match="trainer's own features"):
        trainer.fit_online(KafkaSource(new_topic(), Features(ids=["user"], labels=["click"])))
    with pytest.raises(InputError, match="takes a stream"):
        trainer.fit_online(mt.data.synthetic(10))
