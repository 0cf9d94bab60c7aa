"""The models that read histories."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.features import History, Sequence, Statistic
from monolith_torch.models.fast.attention import PulledRows
from monolith_torch.models.retrieval import causal
from monolith_torch.nn.model_tables import dense_parameters
from tests.models.own import MODELS
from tests.past.reference import START, Replayed, features_of, random_log
from tests.serving.client import PREDICT, serving
from tests.serving.runs import following
from tests.training.runs import assert_same_weights, stopping_after, weights_of
from tests.training.test_devices import STEADY, device  # noqa: F401

FEATURES, LOG = features_of(), random_log(0)


def trained(kind, data, *arguments, **options):
    torch.manual_seed(0)
    return mt.Trainer(kind(data.features, *arguments, **options), progress=False, batch_size=64).fit(data)


def walks(rows=3000, users=60, items=30, step=1, seed=0, start=START):
    """Each user's next item is `step` further round a circle, which only the last one tells."""
    random = np.random.default_rng(seed)
    log = pd.DataFrame({"user": random.integers(users, size=rows), "at": start + np.arange(rows)})
    return log.assign(item=(log.user * 7 + step * log.groupby("user").cumcount()) % items)


def positives(log):
    return mt.data.frame(log, ids=["user", "item"], timestamp="at")


@pytest.mark.parametrize("dim", [3, 16, 21])
def test_the_attention_kernels_give_what_plain_pytorch_does(dim, monkeypatch):
    features = FEATURES.plus(ids=[Sequence("shown", column="tags", length=2, table="item")])
    data, calls = mt.data.frame(LOG, features=features), []
    model = trained(mt.models.DIN, data, dim, heads=3, table={"init_scale": 0.5}).model
    plain = copy.deepcopy(model)
    plain.attention[0].register_forward_hook(lambda *_: None)
    attended = PulledRows.attended
    monkeypatch.setattr(PulledRows, "attended", lambda *given: calls.append(1) or attended(*given))
    batch, found = next(model.batches_of(data, 200)), []
    for each in (model, plain):
        each.zero_grad()
        (outputs := each(batch)).square().sum().backward()
        found.append(
            [outputs, *(parameter.grad for parameter in each.parameters() if parameter.requires_grad)]
        )
    assert len(calls) == 3
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", [*MODELS[:2], mt.models.LogisticRegression, mt.models.DIN])
def test_a_mood_that_only_the_last_labels_tell_is_learned(kind):
    random, rows = np.random.default_rng(0), np.arange(12_000)
    moods = random.random((50, 12)) < 0.5
    log = pd.DataFrame({"user": rows % 50, "item": random.integers(9, size=len(rows)), "at": START + rows})
    log["click"] = moods[rows % 50, rows // 1000] ^ (random.random(len(rows)) < 0.1)
    recent = (
        [] if kind is mt.models.DIN else [History("recent", key="user", of=["click"], length=4, since=False)]
    )
    train, test = mt.data.frame(
        log, ids=["user", "item", *recent], labels=["click"], timestamp="at"
    ).split_by_time(0.75)
    assert trained(kind, train).evaluate(test)["auc"] > 0.8


@pytest.mark.parametrize("unpooled", [[], ["recent"]])
def test_a_subclass_has_a_historys_vectors_and_mask_in_one_line(unpooled):
    class Own(mt.models.Model):
        def __init__(self, features):
            super().__init__(
                features, 4, linear=True, unpooled=unpooled, table={"per_feature": {"item": {"dim": 6}}}
            )
            self.output = torch.nn.Linear(self.width_of("recent"), 1)

        def forward(self, batch):
            events, mask = self.embed_history(batch, "recent")
            return self.output((events * mask[:, :, None]).sum(dim=1)) + self.embed(batch)[0]["item"][:, :1]

    log = {"user": [1, 1, 2, 1], "item": [5, 6, 5, 7], "click": [1, 0, 1, 0], "at": [0, 10, 11, 12]}
    ids = ["user", "item", History("recent", key="user", of=["item", "click"], length=3)]
    data = mt.data.frame(log, ids=ids, labels=["click"], timestamp="at")
    model = trained(Own, data).model.eval()
    batch = next(model.batches_of(data))
    events, mask = model.embed_history(batch, "recent")
    assert mask.tolist() == [[False] * 3, [False, False, True], [False] * 3, [False, True, True]]
    parts = (("item", [5, 6]), ("recent.click", [1, 0]), ("recent.since", [3, 1]))
    wanted = torch.cat([model.tables[name].read(ids)[:, :-1] for name, ids in parts], dim=1)
    assert wanted.abs().min() > 0 and torch.equal(events[3, 1:], wanted) and not events[~mask].any()
    assert batch.past.histories["recent"].seconds[3, 1:].tolist() == [12, 2]
    if unpooled:
        torch.testing.assert_close(model.dense_inputs(batch)["sequences"]["recent"], (events, mask))


def test_an_item_in_many_histories_has_still_occurred_once():
    log = {"user": 1 + np.zeros(30, int), "item": [7] + [8] * 29, "click": [0, 1] * 15, "at": range(30)}
    data = mt.data.frame(log, ids=["user", "item"], labels=["click"], timestamp="at")
    assert trained(mt.models.DIN, data, table={"min_count": 2}).model.tables["item"].ids().tolist() == [8]


def test_a_warm_start_keeps_a_history_that_is_defined_as_before(tmp_path):
    trained(mt.models.DIN, mt.data.frame(LOG, features=FEATURES), 4).save(tmp_path)
    asked, old = LOG.assign(at=START + 99), mt.load(tmp_path)
    more = FEATURES.plus(
        ids=[History("bought", key="item", of=["user"])], statistics=[Statistic("n", key="item")]
    )
    mt.Trainer(mt.models.DIN(more, 4), warm_start=tmp_path, progress=False).save(tmp_path / "new")
    np.testing.assert_allclose(mt.load(tmp_path / "new").predict(asked), old.predict(asked), atol=1e-6)
    other = features_of([History("recent", key="user", of=["click"], length=5), FEATURES.histories[1]])
    tables = mt.Trainer(mt.models.DIN(other, 4), warm_start=tmp_path, progress=False).metrics["tables"]
    assert tables["recent.events"]["rows"] == 0 < tables["clicked.events"]["rows"]


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    train, test = positives(walks()).split_last("user")
    torch.manual_seed(0)
    model, folder = mt.models.SASRec(train.features, 16, length=8), tmp_path_factory.mktemp("walker")
    return mt.Trainer(model, run_dir=folder, progress=False, exclude_seen=False).fit(train, 12), test, folder


def test_sasrec_tells_the_next_item_from_a_key_or_from_a_history(walker):
    trainer, test, folder = walker
    assert trainer.evaluate(test)["ndcg@10"] > 0.9
    loaded, last = mt.load(folder), test.to_frame()
    assert (loaded.recommend({"user": last.user}, k=1)["item"].to_numpy() == last["item"]).mean() > 0.9
    assert loaded.unknown_ids == {"user": 0}
    queries = [{"user": None, "recent.item": [3, 4, 5]}, {"user": 1, "recent.item": [20, 21]}]
    assert loaded.recommend(queries, k=1)["item"].tolist() == [6, 22]
    with serving(folder) as client:
        answer = client.post(PREDICT.replace("predict", "recommend"), json={"instances": queries, "k": 1})
    assert answer.json()["items"] == [[6], [22]]
    top = loaded.recommend({"user": [1, 12345]}, k=3)
    scores = loaded.predict({"user": 1, "item": top["item"][:3]})
    assert len(top) == 6 and scores == pytest.approx(top.score[:3], abs=1e-4)


def test_rows_that_share_a_window_get_what_each_would_alone_and_never_a_later_event(walker, monkeypatch):
    model = copy.deepcopy(walker[0].model).eval()
    log = walks(200, users=5, seed=1, start=START + 1e4).assign(user=lambda own: own.user + 100)
    data = positives(log.assign(at=log["at"] // 7)).with_features(model.features)
    batch = next(model.batches_of(data, 200))
    alone = torch.cat([model.query_vectors(batch.take(np.array([row])))[0] for row in range(200)])
    torch.testing.assert_close(model.query_vectors(batch)[0], alone, atol=1e-5, rtol=0)

    # In training a window is cut, and each of its positions is scored as a history that begins there.
    sizes, gradients, events = [], [], batch.past.histories["recent"]
    model.encoder.register_forward_pre_hook(lambda _, given: sizes.append(given[0].shape[0]))
    model.training = True
    for kept in (10**6, 0):
        monkeypatch.setattr(causal, "_EVENTS_KEPT", kept)
        model.zero_grad()
        (shared := model.query_vectors(batch)[0]).square()[:, 0].sum().backward()
        gradients.append([each.grad for each in dense_parameters(model.encoder)])
    torch.testing.assert_close(*gradients)
    assert sizes[0] <= 200 / 8 + 5
    model.training, matches = False, torch.zeros(200, dtype=torch.bool)
    for _ in range(8):
        matches |= torch.isclose(model.query_vectors(batch.take(np.arange(200)))[0], shared, atol=1e-5).all(
            dim=1
        )
        events.spans[:, 0] = np.minimum(events.spans[:, 0] + 1, events.spans[:, 1])
    assert matches.all()


def test_sasrec_goes_on_learning_online_and_its_server_follows(walker, tmp_path):
    features, later = walker[0].features, walks(12_000, step=-1, seed=2, start=START + 1e4)
    model = mt.models.SASRec(features, 16)
    trainer = mt.Trainer(
        model, warm_start=walker[2], run_dir=tmp_path, sync_every="1h", batch_size=100, progress=False
    )
    trainer.fit_online(Replayed(later, features), drain=True)
    last = later.groupby("user")["item"].last()
    with following(tmp_path) as server:
        assert (
            server.recommend({"user": last.index}, k=1)["item"].to_numpy() == (last - 1) % 30
        ).mean() > 0.9


def test_sasrec_resumes_exactly(tmp_path):
    data = positives(walks(600))

    def run(stop_after=None, **options):
        torch.manual_seed(0)
        model = mt.models.SASRec(data.features, 8, length=4)
        stop = stop_after and stopping_after(model.item_tower, stop_after)
        return mt.Trainer(model, batch_size=100, progress=False, stop=stop, **options).fit(data, 2)

    assert run(8, run_dir=tmp_path).stopped
    assert_same_weights(run(run_dir=tmp_path, resume=True).model, run().model)


def test_two_towers_take_a_history_of_the_query_and_refuse_one_of_the_item():
    data = positives(walks())
    last = data.with_features(data.features.plus(ids=[History("last", key="user", of=["item"], length=1)]))
    train, test = last.split_by_time(0.9)
    trainer = mt.Trainer(mt.models.TwoTower(last.features, 16), progress=False, exclude_seen=False)
    assert trainer.fit(train, 5).evaluate(test)["recall@10"] > 0.9
    assert len(weights_of(trainer.model)["last.events ids"]) == 60
    with pytest.raises(mt.InputError, match="'buyers' would make an item's embedding depend"):
        mt.models.TwoTower(data.features.plus(ids=[History("buyers", key="item", of=["user"])]))


def test_a_model_that_cannot_tell_what_to_keep_says_so():
    with pytest.raises(mt.InputError, match="add a history to the ids"):
        mt.models.DIN(mt.Features(["a", "b"], labels=["click"], timestamp="at"))
    with pytest.raises(mt.InputError, match="needs the time of each event"):
        mt.models.SASRec(mt.Features(["user", "item"]))


def test_sasrec_trains_and_recommends_on_another_device(device):  # noqa: F811
    data, scores = positives(walks(300)), []
    for place in ("cpu", device):
        torch.manual_seed(0)
        model = mt.models.SASRec(data.features, 8, length=4, dropout=0)
        trainer = mt.Trainer(model, optimizer=STEADY, device=place, progress=False).fit(data)
        scores.append(trainer.recommend({"user": 1}).score)
    np.testing.assert_allclose(*scores, atol=1e-4)
