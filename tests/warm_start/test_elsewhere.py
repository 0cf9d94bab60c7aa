"""Warm starts on the command line, on servers, from a URL and on a topic."""

import logging
import os
import signal
from functools import partial

import pytest
import torch

import monolith_torch as mt
from tests.cli.commands import train
from tests.streaming.topics import send
from tests.training.runs import assert_same_weights, trainer_of
from tests.waiting import wait_until
from tests.warm_start.runs import ROWS, assert_same_outputs, data_of, features, trained, warmed

DEEPFM = partial(mt.models.DeepFM, dim=4, hidden=[8], table={"min_count": 70, "seed": 1})
WIDER = features(ids=["city", "user", "item"], numbers=["age", "price"], labels=["buy", "click"])


def test_the_command_holds_out_no_row_that_the_old_run_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.drop(columns="text").to_csv("log.csv")
    shared = "data.path=log.csv", "data.labels=[click]", "schedule.split=random"
    old = train(tmp_path / "2024_01", *shared, "data.ids=[user,item]")
    new = train(tmp_path / "new", *shared, "data.ids=[city,user,item]", "seed=1", "warm_start=2024_01")
    # A fifth of the old run's 240 held-out rows are among the new ones.
    assert old["examples"] == 960 and 25 < 1200 - new["examples"] < 75
    assert new["test"]["auc"] > 0.5


@pytest.mark.slow
def test_on_servers_it_begins_as_in_one_process_and_a_lost_one_returns_to_that(tmp_path):
    trained(tmp_path / "old", DEEPFM, features())
    local, data = warmed(tmp_path / "old", DEEPFM, WIDER), data_of(WIDER, ROWS[600:])
    torch.manual_seed(1)
    with mt.local_cluster(model := DEEPFM(WIDER), servers=2, recovery="shard") as cluster:
        trainer = trainer_of(model, warm_start=tmp_path / "old", run_dir=tmp_path / "new")
        assert_same_weights(model, local.model)

        def lose_a_server(*_):
            hook.remove()
            os.kill(pid := cluster.pids[1], signal.SIGKILL)
            wait_until(lambda: cluster.pids[1] != pid)

        hook = model.register_forward_pre_hook(lose_a_server)
        trainer.fit(data)
    assert_same_outputs(trainer, local.fit(data))
    assert_same_outputs(warmed(tmp_path / "new", DEEPFM, WIDER.plus(ids=["seen"])), trainer)


def test_it_begins_from_a_url(bucket):
    old = trained(url := f"{bucket}/old", DEEPFM, features())
    assert_same_outputs(warmed(url, DEEPFM, WIDER), old)


def test_a_topic_is_read_from_where_the_old_run_stopped_unless_a_start_is_given(new_topic, tmp_path, caplog):
    url, records = new_topic(partitions=2), ROWS.drop(columns="text").to_dict("records")
    send(url, records[:300])
    trainer_of(DEEPFM(features()), run_dir=tmp_path / "a").fit_online(url, drain=True)
    send(url, records[300:400])
    warmed(tmp_path / "a", DEEPFM, WIDER).save(tmp_path / "b")
    with caplog.at_level(logging.INFO, "monolith_torch"):
        new = warmed(tmp_path / "b", DEEPFM, WIDER).fit_online(url, drain=True)
    assert new.metrics["examples"] == 100 and "is read from where" in caplog.text
    assert (
        warmed(tmp_path / "a", DEEPFM, WIDER).fit_online(url, start={}, drain=True).metrics["examples"] == 400
    )
    new.evaluate(data_of(WIDER))
    assert f"unknown whether {tmp_path / 'a'} trained on the rows" in caplog.text
