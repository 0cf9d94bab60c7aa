"""The losses against PyTorch's and scikit-learn's, and losses and outputs of the user's own."""

import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, mean_squared_error
from torch import nn
from torch.nn import functional

import monolith_torch as mt
from monolith_torch.features import Label
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.objective import Objective
from tests.models.own import Towers
from tests.tasks.logs import MIX, dataset, log, predictions, trained


def scored(labels=MIX, **options):
    frame = log(300).assign(watch=lambda frame: frame.taste)
    frame.loc[::7, "size"] = None
    data = dataset(frame, labels, **options)
    tasks = Tasks(data.features)
    return (
        tasks,
        torch.randn(300, tasks.width, generator=torch.Generator().manual_seed(0)),
        next(data.batches()),
    )


def test_the_loss_is_scikit_learns_on_the_rows_that_have_each_label():
    tasks, outputs, batch = scored(
        [*MIX[:3], Label("size", kind="multiclass", classes=["S", "M", "L"], weight=3)], weight="w"
    )
    expected = 0
    references = [log_loss, log_loss, mean_squared_error, log_loss]
    for task, reference, targets in zip(tasks, references, batch.labels.T, strict=True):
        has, predicted = ~targets.isnan(), tasks.predict(outputs.double())[task.name]
        mean = reference(targets[has], predicted[has], sample_weight=batch.weights[has])
        expected += task.label.weight * mean * batch.weights[has].sum().item()
    assert Objective(tasks)(outputs, batch).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "losses",
    [
        {
            "click": nn.BCEWithLogitsLoss(),
            "watch": nn.MSELoss(),
            "size": nn.CrossEntropyLoss(reduction="sum"),
        },
        {"liked": functional.binary_cross_entropy_with_logits, "size": functional.cross_entropy},
        {"watch": lambda outputs, targets: (outputs - targets) ** 2},
    ],
)
def test_pytorchs_losses_get_the_masks_weights_and_units_of_ours(losses):
    tasks, outputs, batch = scored(weight="w")
    units = {"watch": (3.0, 50.0)}
    assert Objective(tasks, losses)(outputs, batch, units) == pytest.approx(
        Objective(tasks)(outputs, batch, units)
    )


def test_a_mean_will_do_unless_examples_have_weights():
    def mean(outputs, targets):
        return functional.binary_cross_entropy_with_logits(outputs, targets)

    tasks, outputs, batch = scored(["click"])
    assert Objective(tasks, mean)(outputs, batch) == pytest.approx(Objective(tasks)(outputs, batch))
    tasks, outputs, batch = scored(["click"], weight="w")
    with pytest.raises(mt.InputError, match='as reduction="none" does, since these examples have weights'):
        Objective(tasks, mean)(outputs, batch)
    with pytest.raises(mt.InputError, match=r"returned the shape \[300, 300\]"):
        Objective(tasks, lambda outputs, targets: outputs[:, None] - targets)(outputs, batch)


def pinball(outputs, targets):
    return torch.maximum(0.9 * (targets - outputs), 0.1 * (outputs - targets))


class Upper(mt.tasks.Regression):
    kind = "upper_decile"

    def loss(self, outputs, targets):
        return pinball(outputs[:, 0], targets)


@pytest.mark.parametrize(("kind", "loss"), [("regression", pinball), ("upper_decile", None)])
@pytest.mark.parametrize("model", [mt.models.DeepFM, Towers])
def test_a_quantile_is_not_pulled_back_to_the_mean_or_upset_by_an_outlier(model, kind, loss):
    frame = log(8000)
    frame.loc[500, "watch"] = 1e12
    data = dataset(frame, [Label("watch", kind=kind)])
    predicted = predictions(trained(data, model, loss=loss, optimizer={"dense": {"lr": 0.01}}), data)["watch"]
    assert (frame.watch < predicted).mean() == pytest.approx(0.9, abs=0.07)
    assert np.median(np.abs(frame.watch - predicted)) < 8000


def test_pos_weight_multiplies_the_odds():
    data = dataset(log(8000).assign(user=0, item=0), ["click"])
    loss = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(4.0))
    chance, rate = predictions(trained(data, loss=loss), data)["click"][0], log(8000).click.mean()
    assert chance / (1 - chance) == pytest.approx(4 * rate / (1 - rate), rel=0.2)
    assert loss.reduction == "mean"


class Named(mt.models.Model):
    def __init__(self, features):
        super().__init__(features, 4)
        self.heads = nn.ModuleList(nn.Linear(8, task.width) for task in self.tasks)
        self.spare = nn.Parameter(torch.tensor(0.0))

    def forward(self, batch):
        vectors = self.embed(batch)[0].stack("vector").flatten(1)
        outputs = {
            task.name: head(vectors).squeeze(1) for task, head in zip(self.tasks, self.heads, strict=True)
        }
        return {"vectors": vectors, "loss": (self.spare - 2) ** 2, **dict(reversed(outputs.items()))}


def test_named_outputs_and_an_extra_loss():
    data = dataset(log(), MIX)
    trainer = trained(data, Named, optimizer={"dense": {"name": "sgd", "lr": 0.01}})
    assert trainer.model.spare.item() == pytest.approx(2 - 2 * 0.98**40, rel=1e-4)
    returned = trainer.model.eval()(next(data.batches()))
    assert returned["watch"].mean().item() == pytest.approx(log().query("click").watch.mean(), rel=0.05)
    assert returned["vectors"].shape == (1024, 8)
    assert trainer.evaluate(data)["liked"]["auc"] > 0.7


def test_a_named_output_that_is_absent_is_named():
    class Forgetful(Towers):
        def forward(self, batch):
            return {"clik": super().forward(batch)}

    with pytest.raises(mt.InputError, match=r"an output for the label 'click', and has \['clik'\]"):
        trained(dataset(log(100), ["click"]), Forgetful)


def test_a_built_in_kind_cannot_be_taken():
    with pytest.raises(mt.InputError, match="the kind 'binary' is taken"):
        type("Binary", (mt.tasks.Binary,), {"kind": "binary"})
