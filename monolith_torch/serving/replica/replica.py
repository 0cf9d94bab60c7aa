"""A model whose weights change between predictions, and never during one."""

import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from monolith_torch.checkpoint.saved_model import ModelOrFactory, ModelSpec, load_dense
from monolith_torch.errors import InputError
from monolith_torch.nn.model_tables import attach
from monolith_torch.serving.predictor import Predictor
from monolith_torch.serving.replica.version import Version
from monolith_torch.table.change import Change
from monolith_torch.table.store import Store


class NoModelError(InputError):
    """There is nothing to serve yet."""


class Replica:
    def __init__(self, source: str, model: ModelOrFactory | None, trust: bool) -> None:
        self._source, self._model, self._trust = source, model, trust
        self._held: tuple[Version, Predictor, Store] | None = None
        self._queue, self._lock = threading.Lock(), threading.Lock()
        self._offset = 0

    @property
    def version(self) -> Version | None:
        return self._held and self._held[0]

    @property
    def held(self) -> tuple[Version, Predictor, Store]:
        if self._held is None:
            raise NoModelError(f"{self._source} holds no model yet")
        return self._held

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Python's locks are not fair. Without the queue, a loop of predictions could keep deltas out."""
        with self._queue:
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def replace(self, version: Version, store: Store) -> None:
        """Serve other rows, and perhaps another model. If they do not fit it, nothing changes."""
        old = self._held
        if old and old[0].recipe == version.recipe:
            model, features = old[1].model, old[1].features
        else:
            recipe = ModelSpec.from_bytes(version.recipe, trust=self._trust)
            model, features = recipe.build(self._model, trust=self._trust).eval(), recipe.features
        is_serving = old is not None and old[1].model is model
        with self.turn():
            try:
                attach(model, store, move_rows=False)
                if not (old and is_serving and old[0].dense == version.dense):
                    load_dense(model, version.dense)
            except InputError:
                if old and is_serving:
                    attach(model, old[2], move_rows=False)
                    load_dense(model, old[0].dense)
                raise
            if old and version.time > old[0].time and version.number + self._offset <= old[0].number:
                # The folder has been made anew, and counts from the start.
                self._offset = old[0].number + 1 - version.number
            self._held = self._numbered(version), Predictor(model, features, version.data_kind), store

    def advance(self, version: Version, changes: Sequence[Change]) -> None:
        before, predictor, store = self.held
        with self.turn():
            store.load(changes)
            if version.dense is not before.dense:
                load_dense(predictor.model, version.dense)
            self._held = self._numbered(version), predictor, store

    def _numbered(self, version: Version) -> Version:
        return dataclasses.replace(version, number=version.number + self._offset)
