import json
import os
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

import monolith_torch as mt
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of, weights_of

DAY = 86_400


class Dot(nn.Module):
    """A model of the user's own, with no base class and no features."""

    def __init__(self):
        super().__init__()
        self.users, self.items = mt.DynamicEmbeddingBag(4, mode="sum"), mt.DynamicEmbeddingBag(4, mode="sum")
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, batch):
        users, items = batch.ids["user_id"], batch.ids["item_id"]
        vectors = self.users(users.ids, users.offsets[:-1]) * self.items(items.ids, items.offsets[:-1])
        return vectors.sum(dim=1) + self.bias


def test_fit_makes_the_steps_of_a_plain_loop():
    data = stream(1000)
    model, twin = deepfm(data), deepfm(data)
    trainer_of(model).fit(data)
    vectors = {"params": mt.sparse_parameters(twin, segment="vector"), "lr": 0.1}
    linear = {"params": mt.sparse_parameters(twin, segment="linear"), "lr": 0.05}
    sparse = mt.optim.Adagrad([vectors | {"initial_accumulator_value": 0.1 / 100**2}, linear])
    dense = torch.optim.Adam(mt.dense_parameters(twin), lr=0.003)
    for batch in data.batches(100):
        mt.set_clock(twin, np.sort(batch.timestamps)[49])
        twin.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(twin(batch), batch.labels).backward()
        sparse.step()
        dense.step()
    torch.testing.assert_close(weights_of(model), weights_of(twin), atol=1e-4, rtol=1e-3)


def test_rows_are_those_of_the_training_ids_and_scores_match_scikit_learn(tmp_path):
    train, test = stream().split_by_time(0.5)
    trainer = trainer_of(deepfm(train), run_dir=tmp_path).fit(train, epochs=2)
    metrics = trainer.evaluate(test)
    for name in ("user_id", "item_id"):
        assert trainer.model.tables[name].ids().tolist() == sorted(set(train.to_frame()[name]))
    rows = test.to_frame()
    predictions = mt.load(tmp_path).predict(test)
    expected = {"auc": roc_auc_score(rows.click, predictions), "logloss": log_loss(rows.click, predictions)}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    written = json.loads((tmp_path / "metrics.json").read_text())
    assert (written["examples"], written["test"]) == (4000, metrics)
    assert written["tables"]["item_id"]["rows"] == train.to_frame().item_id.nunique()
    assert any(b"test/auc" in file.read_bytes() for file in (tmp_path / "tensorboard").iterdir())


def test_replay_scores_each_slice_before_it_trains_on_it(tmp_path):
    history, rest = stream().split_by_time(0.5)
    replay = trainer_of(deepfm(history), run_dir=tmp_path).fit(history).replay(rest, slices=4)
    frozen, online = (trainer_of(deepfm(history)).fit(history) for _ in range(2))
    for row, part in zip(replay.to_frame().itertuples(), rest.slices(4), strict=True):
        assert (row.auc, row.frozen_auc) == (online.evaluate(part)["auc"], frozen.evaluate(part)["auc"])
        online.fit(part)
    assert replay.metrics["auc"] == pytest.approx(pd.read_csv(tmp_path / "replay.csv").auc.mean())
    assert (tmp_path / "replay.png").read_bytes().startswith(b"\x89PNG")
    replay.save(str(tmp_path / "report"))
    assert {path.name for path in (tmp_path / "report").iterdir()} == {"replay.csv", "replay.png"}
    assert (tmp_path / "report/replay.csv").read_bytes() == (tmp_path / "replay.csv").read_bytes()


def test_a_model_of_ones_own_trains_saves_and_loads(tmp_path):
    data, model = stream(), Dot()
    optimizers = [mt.optim.Adam(mt.sparse_parameters(model)), torch.optim.SGD([model.bias], lr=0.1)]
    trainer_of(model, optimizer=optimizers, clip_norm=1.0).fit(data).save(tmp_path)
    assert model.bias < 0
    assert_same_weights(mt.load(tmp_path, model=Dot()).model, model)
    with pytest.raises(mt.InputError, match="pass it as model="):
        mt.load(tmp_path, trust=True)


def test_a_parameter_that_no_optimizer_has_is_named():
    model = Dot()
    with pytest.raises(mt.InputError, match="no optimizer has the parameter bias"):
        mt.Trainer(model, optimizer=mt.optim.SGD(mt.sparse_parameters(model)))


def visits(times):
    rows = pd.DataFrame({"user": np.arange(len(times)), "ts": times, "click": np.arange(len(times)) % 2})
    return rows, mt.data.frame(rows, ids=["user"], labels=["click"], timestamp="ts")


def test_rows_expire_as_the_trainer_runs():
    rows, data = visits(1.7e9 + np.arange(1000) * DAY / 100)
    model = deepfm(data, expire_after="2d")
    trainer_of(model, batch_size=10).fit(data)
    kept = model.tables["user"].ids()
    assert kept.max() == 999 and abs(kept.min() - rows.user[rows.ts >= rows.ts.max() - 2 * DAY].min()) <= 10


@pytest.mark.parametrize("batch_size", [1, 10])
@pytest.mark.parametrize("place", [0, 50, 100])
def test_a_record_from_the_far_future_does_not_empty_the_table(place, batch_size):
    times = 1.7e9 + np.arange(101.0)
    times[place] = 4e9
    _, data = visits(times)
    model = deepfm(data, expire_after="1d")
    trainer_of(model, batch_size=batch_size).fit(data)
    assert len(model.tables["user"]) == 101


def test_an_interval_in_steps_is_exact(tmp_path):
    data = stream(700)
    trainer_of(deepfm(data), run_dir=tmp_path, snapshot_every=6).fit(data)
    manifests = sorted(tmp_path.glob("snapshots/*.json"))
    assert [json.loads(path.read_text())["summary"]["step"] for path in manifests] == [6, 7]


def test_expiry_is_refused_without_time_order():
    rows, data = visits(np.arange(10.0))
    timeless = mt.data.frame(rows, ids=["user"], labels=["click"])
    with pytest.raises(mt.InputError, match="needs data with a timestamp"):
        trainer_of(deepfm(timeless, expire_after="1d")).fit(timeless)
    with pytest.raises(mt.InputError, match="needs time order"):
        trainer_of(deepfm(data, expire_after="1d")).fit(data.shuffled())


def test_ctrl_c_ends_at_a_step_boundary_with_a_snapshot(tmp_path):
    data = stream()
    model = deepfm(data)
    hook = model.register_forward_pre_hook(lambda *_: hook.remove() or os.kill(os.getpid(), signal.SIGINT))
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            trainer_of(model, run_dir=tmp_path).fit(data)
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert trainer_of(deepfm(data), run_dir=tmp_path, resume=True).metrics["examples"] == 200


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"resume": True}, "resume needs a run_dir"),
        ({"clip_norm": -1}, "clip_norm=-1"),
        ({"device": "abacus"}, "device=abacus"),
        ({"optimizer": {"row": {}}}, "not 'row'"),
        ({"optimizer": {"rows": {"name": "lion"}}}, "optimizer.rows.name=lion"),
        ({"optimizer": {"dense": {"rate": 1}}}, "no setting 'rate'"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(mt.InputError, match=message):
        mt.Trainer(deepfm(stream(10)), **options)
