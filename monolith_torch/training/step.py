"""One training step: the forward pass, the loss, the backward pass and the optimizers."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from monolith_torch.checkpoint.saved_model import original
from monolith_torch.data.dataset import Dataset
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.features.bags import Bags
from monolith_torch.features.batch import Batch
from monolith_torch.models.base import Model
from monolith_torch.models.base_rate import BaseRate, held
from monolith_torch.models.fast.precision import allowing_bfloat16
from monolith_torch.models.scoring import extra_loss, joined, logits_of
from monolith_torch.nn.collection import DynamicEmbeddingCollection
from monolith_torch.nn.devices import device_of, usable
from monolith_torch.nn.model_tables import dense_parameters, sparse_parameters
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.evaluation import Evaluation
from monolith_torch.tasks.objective import Losses, Objective
from monolith_torch.training.base_rate_tracker import BaseRateTracker
from monolith_torch.training.divergence import Divergence, diverged
from monolith_torch.training.optimizers import (
    Optimizers,
    combine,
    load_state,
    parameter_names,
    use_plain_rates,
)
from monolith_torch.training.pace.batch_sizes import BASE_SIZE, BatchSizes, suits_any_size
from monolith_torch.training.workers import WorkerGroup

logger = logging.getLogger(__name__)


class TrainStep:
    """A model and its optimizer, kept identical on all workers."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        workers: WorkerGroup,
        *,
        loss: Losses,
        batch_size: int | None,
        clip_norm: float | None,
        device: str | torch.device | None,
        mixed_precision: bool,
    ) -> None:
        if clip_norm is not None and not clip_norm > 0:
            raise InputError(f"clip_norm={clip_norm} must be above 0")
        self.model = model if device is None else model.to(usable(device))
        self._dense, self._rows = dense_parameters(model), sparse_parameters(model)
        self.device = device_of(model)
        # A constant scale and not the batch mean, or a stream's small batches would weigh as full ones.
        self._scale = 1 / ((batch_size or BASE_SIZE) * workers.size)
        self.optimizer = combine(model, optimizer, self._scale)
        self.batch_sizes = BatchSizes(batch_size, workers.size)
        if clip_norm is not None or not suits_any_size(self.optimizer):
            self.batch_sizes.freeze()
        self._given_optimizer, self._has_model_rates = optimizer, True
        for each in self.optimizer.optimizers:
            if each.state:  # it may have been created before the model moved to its device
                load_state(each, each.state_dict()["state"])
        self._collections = [each for each in model.modules() if isinstance(each, DynamicEmbeddingCollection)]
        self._models_with_past = {
            each.tables: each for each in model.modules() if isinstance(each, Model) and each.past
        }
        self._base_rates = [module for module in model.modules() if isinstance(module, BaseRate)]
        self._batch_norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        self._base_rate_tracker, self._divergence = BaseRateTracker(model, workers), Divergence()
        self._workers, self._clip_norm, self._losses = workers, clip_norm, loss
        self._mixed_precision = mixed_precision
        self._last_batch: Batch | None = None
        self._own_examples = 0
        workers.copy_from(0, [*self._dense, *model.buffers()])

    def set_features(self, features: Features) -> None:
        """Build the tasks and the loss. A plain module's labels are known only once there is data."""
        self.tasks = Tasks(features)
        self._objective = Objective(self.tasks, self._losses, self.device)
        self._base_rate_tracker.set_tasks(self.tasks, self._objective.own)

    def step(self, batch: Batch | None) -> torch.Tensor | None:
        """Train on the batch, and return the logits from before the update.

        A worker with no batch still takes part in the others' step.
        """
        for group in self.optimizer.param_groups:  # `zero_grad` spends most of its time on torch's profiler
            for parameter in group["params"]:
                parameter.grad = None
        if batch is not None:
            self._last_batch = batch = batch.to(self.device)
            self._own_examples += len(batch)
        logits = self._backward(batch)
        self._workers.sum_gradients([parameter for parameter in self._dense if parameter.requires_grad])
        with self._base_rate_tracker.standardized():
            if self._clip_norm is not None:
                self._clip(self._clip_norm)
            try:
                self.optimizer.step()
            except FloatingPointError as error:
                diverged(str(error))
        return None if logits is None else logits.detach()

    def mixed(self, data: Dataset, seed: int) -> Dataset:
        """The data in a partly shuffled order, for a model that learns badly in time order."""
        return data.loosely_shuffled(seed)

    def after_reordering(self, data: Dataset) -> None:
        """Called after a pass that did not read `data` in its own order."""

    def check_before_saving(self) -> None:
        """Raise if the last update made the model diverge, which no later step has checked yet."""
        if (batch := self._last_batch) is not None:
            with torch.no_grad(), evaluating([self.model]):
                # This is no step, so the user's hooks do not see it, and nothing is compiled for it.
                logits = joined(original(self.model).forward(batch), len(batch), self.tasks, self.model)
            self._divergence.check(self._base_rate_tracker.base_rate.errors(logits, batch))

    def scorer(
        self, model: nn.Module, evaluation: Evaluation, seen: Sequence[Dataset]
    ) -> Callable[[Batch], torch.Tensor]:
        """A function from a batch to its outputs for `evaluation`. Retrieval excludes the `seen` items."""
        return lambda batch: logits_of(model, batch.to(self.device), self.tasks)

    @torch.no_grad()
    def outputs_of(self, model: nn.Module, batch: Batch) -> torch.Tensor:
        """What `step` would have returned for another model of this kind."""
        return logits_of(model, batch.to(self.device), self.tasks)

    def prepare(self, batch: Batch) -> None:
        """Deduplicate the ids of an upcoming batch. Any thread may call this."""
        for collection in self._collections:
            collection._prepare(self._ids_for(collection, batch))

    def prefetch(self, batch: Batch, submit: Callable[..., Future]) -> None:
        """Start pulling the rows of an upcoming batch, which will then be one step stale."""
        for collection in self._collections:
            collection._prefetch(self._ids_for(collection, batch), submit)

    def align(self) -> None:
        """Copy buffers, such as running means, from the worker that has seen the most examples."""
        examples = [own for (own,) in self._workers.gather_numbers([self._own_examples])]
        self._workers.copy_from(examples.index(max(examples)), self.model.buffers())

    def state_dict(self) -> dict[str, Any]:
        """The optimizers' state without their settings, so a resumed run may change the learning rate."""
        states = [each.state_dict()["state"] for each in self.optimizer.optimizers]
        name_of, calibration = parameter_names(self.model), self._base_rate_tracker.state_dict()
        names = [
            [name_of.get(parameter) for group in each.param_groups for parameter in group["params"]]
            for each in self.optimizer.optimizers
        ]
        return {
            "kinds": self._kinds(),
            "states": states,
            "names": names,
            "calibration": calibration,
            "model_rates": self._has_model_rates,
            "inherited_examples": None if self.batch_sizes.fixed else self.batch_sizes.inherited,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._base_rate_tracker.load_state_dict(state.get("calibration"))
        if self._has_model_rates and not state.get("model_rates"):  # a run saved in format 1
            use_plain_rates(self.optimizer, self.model, self._given_optimizer)
            self._has_model_rates = False
        if (inherited := state.get("inherited_examples")) is None:
            self.batch_sizes.freeze()
        self.batch_sizes.inherited = inherited or 0
        if state["kinds"] != self._kinds():
            logger.warning("The optimizers are not those of the snapshot, so their state is reset.")
            return
        for optimizer, stored in zip(self.optimizer.optimizers, state["states"], strict=True):
            load_state(optimizer, stored)

    def _ids_for(self, collection: DynamicEmbeddingCollection, batch: Batch) -> Mapping[str, Bags]:
        model = self._models_with_past.get(collection)
        return model.ids_of(batch) if model is not None and batch.past else batch.ids

    def _backward(self, batch: Batch | None) -> torch.Tensor | None:
        logits = extra = None
        if batch is not None:
            # One example has no variance of its own, so it is normalized by the running one.
            alone = self._batch_norms if len(batch) == 1 else ()
            with held(self._base_rates), evaluating(alone), allowing_bfloat16(self._mixed_precision):
                returned = self.model(batch)
            logits = joined(returned, len(batch), self.tasks, self.model)
            extra = extra_loss(returned, self.tasks, self.model)
            self._divergence.watch(self._base_rate_tracker.base_rate.errors(logits, batch))
        for_loss = self._base_rate_tracker.learn(logits, batch)
        if batch is not None and for_loss is not None:
            loss = self._objective(for_loss, batch, self._base_rate_tracker.base_rate.units())
            with allowing_bfloat16(self._mixed_precision):  # for layers that `checkpoint` runs again
                ((loss if extra is None else loss + len(batch) * extra) * self._scale).backward()
        return logits

    def _kinds(self) -> list[list[Any]]:
        return [
            [type(optimizer).__name__, *(len(group["params"]) for group in optimizer.param_groups)]
            for optimizer in self.optimizer.optimizers
        ]

    def _clip(self, limit: float) -> None:
        def squared_norm(parameters: list[nn.Parameter]) -> torch.Tensor:
            return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]).cpu() ** 2

        # Dense gradients are averaged already, and row gradients each worker's own.
        norm = (squared_norm(self._dense) + self._workers.sum(squared_norm(self._rows))).sqrt()
        nn.utils.clip_grads_with_norm_([*self._dense, *self._rows], limit, norm)


@contextmanager
def evaluating(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Put the modules in evaluation mode for the duration of the block."""
    training = [each for module in modules for each in module.modules() if each.training]
    for each in training:
        each.training = False
    try:
        yield
    finally:
        for each in training:
            each.training = True
