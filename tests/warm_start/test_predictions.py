"""A warm start predicts as the old run did, and then learns what was added."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import monolith_torch as mt
from monolith_torch.features import Cross, Id, Label, Statistic, Vector
from tests.models.own import MODELS, Dot, Plain
from tests.training.runs import assert_same_weights, trainer_of
from tests.warm_start.runs import ROWS, assert_same_outputs, data_of, features, outputs, trained, warmed

STARS, SPENT = Label("stars", kind="multiclass", classes=[0, 1, 2]), Label("spent", kind="regression")
RATE = Statistic("rate", key="item", of="click")
CHANGES = {
    "nothing": {},
    "added last": {"ids": ["user", "item", "city"], "numbers": ["price", "age"]},
    "added first": {"ids": ["city", "user", "item"], "numbers": ["age", "price"]},
    "reordered": {"ids": ["item", "user"]},
    "of other kinds": {
        "ids": [Id("seen", table="item"), "user", "item", Cross("pair", ["user", "item"])],
        "numbers": [Vector("text", size=3), "price"],
        "statistics": [RATE],
    },
    "labels": {"labels": [STARS, "buy", "click", SPENT], "weight": "age"},
}


@pytest.fixture(scope="module", params=MODELS)
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    return folder, request.param, trained(folder, request.param, features())


@pytest.mark.parametrize("change", CHANGES)
def test_before_any_step_it_predicts_as_the_old_run(run, change):
    folder, build, old = run
    new = warmed(folder, build, features(**CHANGES[change]))
    assert (new.step, new.metrics["examples"]) == (0, 0)
    assert_same_outputs(new, old)


def test_what_is_added_is_learned(run):
    folder, build, _ = run
    given = features(ids=["city", "user", "item", Id("seen", table="item")], numbers=["age", "price"])
    new = warmed(folder, build, given, optimizer={"dense": {"lr": 0.02}})
    new.fit(data_of(given, ROWS[:1000]), epochs=4)
    for column, low, high in [("city", 2, 3), ("age", 450, 550)]:
        below, above = (outputs(new, ROWS[-50:].assign(**{column: each}))["click"] for each in (low, high))
        assert (above - below).mean() > 0.3, column
    below, above = (outputs(new, ROWS[-50:].assign(seen=each))["click"] for each in (2, 3))
    assert (above - below).abs().mean() > 0.001


@pytest.mark.parametrize("build", MODELS)
def test_without_a_feature_it_predicts_as_if_that_were_missing(build, tmp_path):
    before = features(
        ids=["city", "user", "item"], numbers=["age", "price"], labels=["buy", STARS, SPENT, "click"]
    )
    old = trained(tmp_path, build, before.plus(statistics=[RATE]))
    new = warmed(
        tmp_path, build, features(ids=["item", "user"], labels=[SPENT, "click", STARS], statistics=[RATE])
    )
    assert_same_outputs(
        new, old, ROWS[-50:].assign(city=None, age=old.model.standardize.mean[0].sinh().item())
    )


WIDE, OWN_DIMS = CHANGES["added first"], {"per_feature": {"item": {"dim": 3}}}
FORMS = {
    "a cross layer becomes factored": (partial(mt.models.DCNv2, dim=4, rank=5), {}, WIDE),
    "with a rank to spare": (partial(mt.models.DCNv2, dim=4, rank=6), {"ids": ["user"]}, WIDE),
    "a cross layer stays factored": (partial(mt.models.DCNv2, dim=4, rank=2, hidden=[]), {}, WIDE),
    "a first number": (mt.models.DLRM, {"numbers": []}, WIDE),
    "a first id": (mt.models.DeepFM, {"ids": []}, WIDE),
    "dot products of projections": (partial(mt.models.DLRM, table=OWN_DIMS), {}, WIDE),
    "one layer": (partial(mt.models.DeepFM, hidden=[], table=OWN_DIMS), {}, WIDE | CHANGES["labels"]),
    "towers on the inputs": (partial(mt.models.MultiTower, hidden=[]), {}, WIDE | CHANGES["labels"]),
    "experts that are the inputs": (partial(mt.models.MMoE, hidden=[]), {}, WIDE | CHANGES["labels"]),
    "hashing": (partial(mt.models.DeepFM, table={"hashing": "hash", "buckets": 5}), {}, WIDE),
    "compiled": (lambda given: torch.compile(mt.models.DeepFM(given), backend="eager"), {}, WIDE),
}


@pytest.mark.parametrize("form", FORMS)
def test_so_do_layers_whose_form_depends_on_the_features_also_when_loaded_and_resumed(form, tmp_path):
    build, before, after = FORMS[form]
    with torch.compiler.set_stance("force_eager"):
        old = trained(tmp_path / "old", build, features(**before))
        new = warmed(tmp_path / "old", build, given := features(**after), run_dir=tmp_path / "new")
        assert_same_outputs(new, old)
        new.fit(data_of(given, ROWS[600:800]))
        assert_same_outputs(trainer_of(mt.load(tmp_path / "new").model), new)
        assert_same_weights(trainer_of(build(given), run_dir=tmp_path / "new", resume=True).model, new.model)


def test_a_factored_cross_layer_becomes_whole(tmp_path):
    build = partial(mt.models.DCNv2, dim=4, rank=5)
    old = trained(tmp_path, build, features(ids=["user", "city", "item"]))
    assert_same_outputs(warmed(tmp_path, build, features()), old, ROWS[-50:].assign(city=None))


class Usual(mt.models.Model):
    def __init__(self, features, dim=4):
        super().__init__(features, dim)
        width = self.input_width
        self.top = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 5), nn.Linear(5, self.tasks.width))

    def forward_dense(self, vectors, numbers):
        return self.top(torch.cat([vectors, numbers], dim=1))


class NumbersFirst(Usual):
    def forward_dense(self, vectors, numbers):
        return self.top(torch.cat([numbers, vectors], dim=1))


class Stated(NumbersFirst):
    def weight_layout(self):
        inputs = [self.features.number_places, self.vector_dims]
        norm = {f"top.0.{name}": (inputs,) for name in ("weight", "bias", "running_mean", "running_var")}
        return {"top": (self.output_layout, inputs), **norm}


class Heir(mt.models.DeepFM):
    def __init__(self, features):
        super().__init__(features, dim=4)
        self.more = nn.Linear(features.number_width, self.tasks.width)

    def forward_dense(self, vectors, numbers, linear):
        return super().forward_dense(vectors, numbers, linear) + self.more(numbers)


@pytest.mark.parametrize("build", [Usual, Stated, Heir])
def test_a_model_of_the_users_own_works_if_its_layout_is_usual_or_stated(build, tmp_path):
    old = trained(tmp_path, build, features(statistics=[RATE]))
    for change in ("reordered", "added first", "of other kinds", "labels"):
        assert_same_outputs(
            warmed(tmp_path, build, features(**{"statistics": [RATE]} | CHANGES[change])), old
        )
    new = warmed(tmp_path, build, given := features(**WIDE, statistics=[RATE]))
    before = copy.deepcopy(new.model.state_dict())
    new.fit(data_of(given, ROWS[:300]))
    name = "more.weight" if build is Heir else "top.1.weight"
    assert (new.model.get_parameter(name) != before[name]).all()


def test_a_guessed_layout_holds_for_a_feature_that_replaces_another(tmp_path):
    old = trained(tmp_path, Heir, features())
    new = warmed(tmp_path, Heir, features(ids=["city", "item"], numbers=["age"]))
    assert new.model.training
    assert_same_outputs(
        new, old, ROWS[-50:].assign(user=None, price=old.model.standardize.mean.sinh().item())
    )


@pytest.mark.parametrize("change", ["reordered", "added first"])
def test_a_layout_that_cannot_be_told_is_refused(change, tmp_path):
    trained(tmp_path, NumbersFirst, features())
    with pytest.raises(mt.InputError, match=r"cannot be matched to its features.*weight_layout"):
        warmed(tmp_path, NumbersFirst, features(**CHANGES[change]))


def test_a_model_without_dense_weights_needs_no_layout(tmp_path):
    old = trained(tmp_path, Dot, features())
    assert_same_outputs(warmed(tmp_path, Dot, features(**WIDE)), old)


def test_a_plain_module_begins_only_from_the_same_features(tmp_path):
    old = trained(tmp_path, Plain, features())
    assert_same_outputs(warmed(tmp_path, Plain, features()), old)
    with pytest.raises(mt.InputError, match=r"only a subclass of mt\.models\.Model"):
        warmed(tmp_path, Plain, features(), features=features(ids=[Id("user", "city"), "item"]))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (mt.models.DeepFM, "its model is a DCNv2, and this one is a DeepFM"),
        (partial(mt.models.DCNv2, hidden=[64, 8]), "same sizes of layers"),
        (partial(mt.models.DCNv2, cross_layers=1), "same layers"),
        (partial(mt.models.DCNv2, dim=8), "no feature has the name, the definition and the dimension"),
    ],
)
def test_another_model_is_refused(build, message, tmp_path):
    trained(tmp_path, mt.models.DCNv2, features(numbers=[]), ROWS[:100])
    with pytest.raises(mt.InputError, match=f"warm_start={tmp_path}: .*{message}"):
        warmed(tmp_path, build, features(numbers=[]))
