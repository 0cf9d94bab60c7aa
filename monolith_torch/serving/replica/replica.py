"""A model whose weights change between predictions, and never during one."""

import dataclasses
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import NamedTuple

from monolith_torch.checkpoint.saved_model import ModelOrFactory, ModelSpec, load_dense
from monolith_torch.errors import InputError
from monolith_torch.nn.model_tables import attach
from monolith_torch.serving.predictor import Predictor, Recommending
from monolith_torch.serving.replica.version import Version
from monolith_torch.table.change import Change
from monolith_torch.table.store import Store


class NoModelError(InputError):
    """There is nothing to serve yet."""


class LoadedModel(NamedTuple):
    version: Version
    predictor: Predictor
    store: Store


class Replica:
    def __init__(
        self, source: str, model: ModelOrFactory | None, trust: bool, recommending: Recommending | None = None
    ) -> None:
        self.source, self._model, self._trust = source, model, trust
        self._recommending = recommending or Recommending()
        self._loaded: LoadedModel | None = None
        self._queue, self._lock = threading.Lock(), threading.Lock()
        self._offset = 0

    @property
    def version(self) -> Version | None:
        return self._loaded and self._loaded.version

    @property
    def loaded(self) -> LoadedModel:
        """The model being served. Raises `NoModelError` until there is one."""
        if self._loaded is None:
            raise NoModelError(f"{self.source} holds no model yet")
        return self._loaded

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lock the model. The queue adds fairness, or a loop of predictions could starve the deltas."""
        with self._queue:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    @contextmanager
    def locked(self) -> Iterator[Predictor]:
        """Lock the model, and yield its predictor."""
        with self.turn():
            yield self.loaded.predictor

    def replace(self, version: Version, store: Store) -> None:
        """Serve other rows, and perhaps another model. If they do not fit it, nothing changes."""
        # A new catalogue is indexed by a model of its own, while the old one goes on answering.
        old, has_rows = self._loaded, hasattr(store, "tables")
        if old and old.version.recipe == version.recipe and not (old.predictor.features.sides and has_rows):
            model, features = old.predictor.model, old.predictor.features
        else:
            recipe = ModelSpec.from_bytes(version.recipe, trust=self._trust)
            model, features = recipe.build(self._model, trust=self._trust).eval(), recipe.features
        is_serving = old is not None and old.predictor.model is model
        with ExitStack() as stack:
            stack.enter_context(self.turn() if is_serving else nullcontext())
            try:
                attach(model, store, move_rows=False)
                if not (old and is_serving and old.version.dense == version.dense):
                    load_dense(model, version.dense)
            except InputError:
                if old and is_serving:
                    attach(model, old.store, move_rows=False)
                    load_dense(model, old.version.dense)
                raise
            predictor = Predictor(
                model, features, version.data_kind, self._recommending if has_rows else None
            )
            predictor.prepare_to_recommend()
            stack.enter_context(nullcontext() if is_serving else self.turn())
            if (
                old
                and version.time > old.version.time
                and version.number + self._offset <= old.version.number
            ):
                # The folder has been made anew, and counts from the start.
                self._offset = old.version.number + 1 - version.number
            self._loaded = LoadedModel(self._numbered(version), predictor, store)

    def advance(self, version: Version, changes: Sequence[Change]) -> None:
        before, predictor, store = self.loaded
        with self.turn():
            store.load(changes)
            if version.dense is not before.dense:
                load_dense(predictor.model, version.dense)
            if predictor.features.sides:
                predictor.recommender.index.apply(changes)
            self._loaded = LoadedModel(self._numbered(version), predictor, store)

    def upkeep(self, seconds: float) -> None:
        """Embed stale catalogue items again for about `seconds`, letting requests run in between."""
        deadline, is_due = (
            time.monotonic() + seconds,
            bool(self._loaded and self._loaded.predictor.features.sides),
        )
        while is_due:
            with self.locked() as predictor:
                is_due = bool(predictor.features.sides) and predictor.recommender.index.upkeep()
            is_due &= time.monotonic() < deadline

    def _numbered(self, version: Version) -> Version:
        return dataclasses.replace(version, number=version.number + self._offset)
