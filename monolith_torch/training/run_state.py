"""The state of a run that a snapshot stores, and how it is saved and restored."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import torch

from monolith_torch.checkpoint import tensor_file
from monolith_torch.checkpoint.saved_model import ModelSpec, dense_to_bytes, load_dense, original
from monolith_torch.checkpoint.snapshots import Snapshot
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.preparation.quantiles import checkable, is_unfitted
from monolith_torch.data.preparation.side_tables import with_side_tables
from monolith_torch.errors import InputError
from monolith_torch.features import Features
from monolith_torch.metrics import Metric
from monolith_torch.metrics.figures import Figures, flattened
from monolith_torch.nn.devices import generator_state, restore_generator
from monolith_torch.nn.model_tables import rows_in, store_of, with_padding
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.store import Store
from monolith_torch.tasks import Tasks
from monolith_torch.tasks.evaluation import Evaluation, weighted_as
from monolith_torch.training.callbacks.callback import Callbacks
from monolith_torch.training.clock import EventClock
from monolith_torch.training.constant_labels import ConstantLabelCheck
from monolith_torch.training.progress.past_keeper import PastKeeper
from monolith_torch.training.progress.train_progress import TrainProgress
from monolith_torch.training.step import TrainStep
from monolith_torch.training.workers import WorkerGroup

logger = logging.getLogger(__name__)


class RunState:
    """What the loop and the callbacks share.

    `results` holds the entries of `metrics.json`, and `lag` is the number of unread records of a stream.
    """

    callbacks: Callbacks

    def __init__(self, train_step: TrainStep, workers: WorkerGroup, features: Features | None) -> None:
        self.train_step, self.model, self.workers = train_step, train_step.model, workers
        self._store = store_of(self.model)
        self.clock, self.label_check = EventClock(self.model), ConstantLabelCheck()
        self.progress = TrainProgress(workers=workers)
        self.past = PastKeeper(self.model, workers)
        self.metrics: list[Metric] = []  # in addition to the tasks' defaults
        self.results: dict[str, Any] = {}
        self.lag = 0
        self.excludes_seen, self._passed = False, dict[str, Dataset]()
        self._is_restored = False
        self.pinned_step: int | None = None  # whose snapshot is not to be pruned
        self.began = time.time()  # the run's first start
        self.saved_at = math.nan  # this process's last snapshot
        self.resumed_from: int | None = None  # the snapshot that a batch run is to be compared with
        self.figures: Callable[[], Figures] = dict  # the guard's metrics of the latest examples
        self.data_kind = "files"
        self.is_settled = False  # see `settle`
        self._features = None if features is None else with_padding(with_side_tables(features), self.model)
        if self._features is not None:
            train_step.set_features(self._features)
        self._are_borrowed = False  # from data that was only scored, until there is data to train on

    @property
    def store(self) -> Store:
        """Looked up each time, since the model may have moved to parameter servers or back."""
        if any(rows.store is not self._store for rows in rows_in(self.model)):
            self._store = store_of(self.model)
        return self._store

    @property
    def has_features(self) -> bool:
        return self._features is not None

    @property
    def features(self) -> Features:
        if self._features is None:
            raise InputError("the model has no `features`, and has seen no data: give the Trainer features=")
        return self._features

    @property
    def is_trained(self) -> bool:
        """A model that has rows before the first step has been trained elsewhere."""
        if self.progress.step or not (tables := list(self.store.configs)):
            return True
        return any(stats["rows"] for stats in self.store.stats(tables).values())

    @property
    def may_replace(self) -> bool:
        """Whether the model has been trained enough to replace another run's."""
        return self.is_settled if self.progress.step else self.is_trained

    @property
    def seen(self) -> list[Dataset]:
        """The data whose items a retrieval model's metrics leave out for each user."""
        return list(self._passed.values())

    def wants_mixing(self, shuffle: bool | None, is_shuffled: bool) -> bool:
        """Whether a retrieval model's data should be partly shuffled.

        Retrieval learns little about a user whose rows all fall in one step. But expiry and item statistics
        need time order.
        """
        is_grouped = getattr(original(self.model), "grouped_by", None) is not None
        is_open = shuffle is not False if is_grouped else shuffle is None and not is_shuffled
        return (
            is_open
            and bool(self.features.sides)
            and not (self.clock.lifetimes or self.features.item_statistics)
        )

    def seen_in(self, given: Dataset | Sequence[Dataset] | None) -> list[Dataset]:
        """The data sets whose items `evaluate` excludes for each user."""
        if given is not None:
            return list(map(self.viewed, [given] if isinstance(given, Dataset) else given))
        has_users = self.features.sides and self.features.sides.user
        if has_users and self.excludes_seen and self._is_restored and not self._passed:
            raise InputError(
                "a stored run does not know which items each user has had: give `evaluate` its training data "
                "as seen=, or seen=() to leave nothing out"
            )
        return self.seen

    def note_pass(self, data: Dataset) -> None:
        if self.excludes_seen and self.features.sides:
            self._passed[data.fingerprint] = data

    def settle(self) -> None:
        """Record that the run has finished a pass or, online, has trained up to a snapshot."""
        self.is_settled = self.progress.step > 0

    def viewed(self, data: Dataset) -> Dataset:
        """The data, read with the model's features. Nothing is fitted on it."""
        if not isinstance(data, Dataset):
            raise InputError(
                f"expected a data set from mt.data, such as mt.data.frame, not {type(data).__name__}"
            )
        own = None if self._are_borrowed else self._features
        features = own or with_padding(data.features, self.model)
        if features is not data.features and features.to_json() != data.features.to_json():
            data = data.with_features(features)
        if not (data.features.labels or data.features.sides):
            raise InputError(f"{data.name}: training needs a label, unless the model is a TwoTower")
        return data

    def adopt(self, data: Dataset) -> Dataset:
        """Prepare data for training. The first data set fits any quantiles that the features lack."""
        data = self.viewed(data).fitted()
        self.clock.check(data.features, data.batches())
        self.set_features(data.features)
        self.data_kind, self._are_borrowed = data.kind, False
        return data

    def for_scoring(self, data: Dataset) -> Dataset:
        """Prepare data for evaluation.

        Unfitted quantiles come from the data's own features, or else are a single bucket.
        """
        viewed = self.viewed(data)
        if self._features is None or self._are_borrowed:
            self._features, self._are_borrowed = viewed.features, True
            self.train_step.set_features(viewed.features)
        self.data_kind = self.data_kind if self.progress.step else data.kind
        given = {spec.name: spec for spec in data.features.ids}
        features = viewed.features.replacing(
            lambda spec: given.get(spec.name, spec) if is_unfitted(spec) else spec
        )
        return dataclasses.replace(viewed, features=weighted_as(data.features, checkable(features)))

    def evaluation(self) -> Evaluation:
        return Evaluation(Tasks(self.features), self.metrics)

    def check_trainable(self, *, is_shuffled: bool) -> None:
        self.evaluation()  # a metric that suits no label is refused before training, not after
        if self.features.past and not self.past:
            raise InputError(
                "the features have histories or statistics, which need a model built on mt.models.Model"
            )
        if is_shuffled and (names := self.features.item_statistics):
            raise InputError(
                f"a training step computes one embedding for each item, so the item statistic {names[0]!r} "
                "needs time order"
            )
        if self.workers.size > 1 and isinstance(self.store, LocalStore) and self.store.configs:
            raise InputError("several workers need their rows on parameter servers: see mt.ps.local_cluster")
        for table in self.clock.lifetimes:
            if self.features.timestamp is None:
                raise InputError(f"table {table!r} has expire_after, which needs data with a timestamp")
            if is_shuffled:
                raise InputError(
                    f"table {table!r} has expire_after, which needs time order, not a random one"
                )

    def recipe(self) -> ModelSpec:
        return ModelSpec.of(self.model, self.features)

    def prepare_to_store(self) -> None:
        """Every worker calls this, and waits for the others, before a snapshot or a delta is written."""
        self.train_step.check_before_saving()
        self.train_step.align()

    def gather(self) -> dict[str, Any]:
        """Collect the trainer's part of a snapshot. Every worker calls this at the same step boundary."""
        self.prepare_to_store()
        self.progress.share()
        own = torch.get_rng_state(), generator_state(self.train_step.device)
        generators, device_generators = zip(*self.workers.gather(own), strict=True)
        return {
            "ledger": self.progress.state_dict(),
            "clock": self.clock.state_dict(),
            "optimizer": self.train_step.state_dict(),
            "callbacks": self.callbacks.state_dict(),
            "generators": generators,
            "device_generators": device_generators,
        }

    def parts(self, gathered: dict[str, Any]) -> dict[str, bytes]:
        return {
            "recipe": self.recipe().to_bytes(),
            "dense": dense_to_bytes(self.model),
            "trainer": tensor_file.to_bytes(gathered),
        }

    @property
    def precisions(self) -> dict[str, str]:
        """The precision of each table that is not float32."""
        return {name: own.precision for name, own in self.store.configs.items() if own.precision != "float32"}

    def summary(self) -> dict[str, Any]:
        return {
            "model": self.recipe().target,
            "data": self.data_kind,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "step": self.progress.step,
            "began": self.began,
            "tables": self.store.stats(list(self.store.configs)),
            **({"precisions": self.precisions} if self.precisions else {}),
            **self.facts(),
            **{
                key: own for key in ("pinned_step", "resumed_from") if (own := getattr(self, key)) is not None
            },
        }

    def facts(self) -> dict[str, Any]:
        """The entries that the summaries of snapshots and deltas have in common."""
        return {
            "examples": self.progress.examples,
            "settled": self.may_replace,
            "figures": flattened(self.figures()),
        }

    def restore(self, snapshot: Snapshot) -> None:
        """Load a snapshot completely. Every worker calls this, and the leader loads the rows."""
        stored = ModelSpec.from_bytes(snapshot.read("recipe")).features
        self._check_features(stored)
        snapshot.check_tables(list(self.store.configs))
        load_dense(self.model, snapshot.read("dense"))
        self.workers.on_leader(lambda: self.store.restore(snapshot.folder, snapshot.rows))
        state = tensor_file.from_bytes(snapshot.read("trainer"))
        self.set_features(stored)
        self.data_kind, self._is_restored = snapshot.summary["data"], True
        self.began, self.resumed_from = snapshot.summary.get("began", snapshot.time), snapshot.number
        self.progress = TrainProgress(**state["ledger"], workers=self.workers)
        self.label_check.has_passed = self.progress.step > 0
        self.is_settled = snapshot.is_settled and snapshot.step > 0
        self.clock.load_state_dict(state["clock"])
        self.train_step.load_state_dict(state["optimizer"])
        self.callbacks.load_state_dict(state.get("callbacks", {}))
        if (worker := self.workers.share.index) < len(state["generators"]):
            torch.set_rng_state(state["generators"][worker])
            if "device_generators" in state:
                restore_generator(self.train_step.device, state["device_generators"][worker])

    def rewind(self, snapshot: Snapshot) -> None:
        """Load a snapshot's weights and optimizer state, but keep the position in the data."""
        dense, trainer = self.workers.on_leader(lambda: (snapshot.read("dense"), snapshot.read("trainer")))
        load_dense(self.model, dense)
        self.workers.on_leader(lambda: self.store.restore(snapshot.folder, snapshot.rows))
        self.train_step.load_state_dict(tensor_file.from_bytes(trainer)["optimizer"])

    def set_features(self, features: Features) -> None:
        self._features = features
        self.train_step.set_features(features)
        if isinstance(getattr(self.model, "features", None), Features):
            self.model.features = features  # type: ignore[assignment]

    def _check_features(self, stored: Features) -> None:
        given = self._features
        if given is None or given.agrees_with(stored):
            return
        if _outline(given) != _outline(stored):
            raise InputError(
                f"the run was trained on {_outline(stored)}, not on {_outline(given)}. To continue with "
                "other features, begin a new run from it: warm_start=THIS_RUN with another run_dir"
            )
        if not any(map(is_unfitted, given.ids)):
            logger.warning(
                "The features' settings differ from the saved ones, which stay in force. "
                "To change them, begin a new run with warm_start."
            )


def _outline(features: Features) -> str:
    names = [*features.id_names, *features.number_names, *(spec.name for spec in features.past.specs)]
    if sides := features.sides:
        item = ", ".join([sides.item, *sides.item_features])
        return f"{', '.join(names)} -> the item {item} of {sides.positives or 'every row'} by {sides.user}"
    return f"{', '.join(names)} -> {', '.join(features.labels)}"
