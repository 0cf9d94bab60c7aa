"""A model that shows any mix of two versions, and a run in which all its weights change together."""

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.checkpoint.publishing import Publisher
from monolith_torch.checkpoint.saved_model import ModelSpec, dense_to_bytes
from monolith_torch.checkpoint.tickets import Tickets
from monolith_torch.nn.model_tables import store_of

IDS = np.arange(2000)
FEATURES = mt.Features(["a", "b"], labels=["whole"])


class Telltale(mt.models.Model):
    """It predicts 1 where every weight of both rows equals the dense one, and else 0."""

    def __init__(self, features):
        super().__init__(features, dim=8)
        self.stamp = torch.nn.Parameter(torch.zeros(()))

    def forward(self, batch):
        vectors = self.embed(batch)[0].stack("vector").flatten(1)
        return torch.where((vectors == self.stamp).all(dim=1), 1000.0, -1000.0)


class TelltaleRun:
    def __init__(self, run_dir):
        self._run_dir, self._model, self.step = str(run_dir), Telltale(FEATURES), 0
        self._store = store_of(self._model)
        self.restart()

    def restart(self):
        recipe = ModelSpec.of(self._model, FEATURES).to_bytes()
        self._publisher = Publisher(
            self._store, self._run_dir, recipe, "files", "float32", Tickets(self._run_dir)
        )
        self.advance()

    def advance(self):
        self.step += 1
        self._model.stamp.data.fill_(self.step)
        for table in FEATURES.id_names:
            self._store.assign(table, IDS, np.full((len(IDS), 8), self.step, np.float32), 0)
        self._publisher.publish(dense_to_bytes(self._model), self.step)
        self._publisher.finish()
