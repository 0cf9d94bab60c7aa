"""Synthetic users. Their tastes drift, and they click only on what they are shown."""

import time
import uuid
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from monolith_torch.data.datasets.synthetic import World, synthetic
from monolith_torch.data.kafka.sink import Sink
from monolith_torch.live.client import Client
from monolith_torch.serving.predictor import Predictor

_DAY = 86_400
_DRIFT_SECONDS = 900  # for tastes to come full circle
_HISTORY_SECONDS, _HISTORY_ROWS = 30, 100_000
_CANDIDATES, _BEST, _RANDOM = 20, 2, 2  # of each visit: ranked, shown for their score, and shown to explore
SHOWN = _BEST + _RANDOM


def begin_world(folder: Path, seed: int) -> tuple[World, list[str]]:
    """A world whose history ends now, and the trainer's settings to learn it."""
    world = World(
        seed=seed,
        users=1000,
        items=200,
        new_items_a_day=_DAY / 5,
        drift_days=_DRIFT_SECONDS / _DAY,
        start=time.time() - _HISTORY_SECONDS,
    )
    history = synthetic(_HISTORY_ROWS, days=_HISTORY_SECONDS / _DAY, world=world)
    path = folder / "history.parquet"
    pq.write_table(pa.concat_tables(history.raw()), path)
    return world, [
        *(f"data.path={path}", "data.ids=[user_id,item_id]", "data.numbers=[price]", "data.labels=[click]"),
        *("data.timestamp=timestamp", "table.expire_after=5m", "snapshot_every=15s", f"seed={seed}"),
    ]


class Impressions(NamedTuple):
    clicks: np.ndarray
    served: np.ndarray
    frozen: np.ndarray


class Users:
    """They see what the server ranks. `frozen` only scores the same impressions, for comparison."""

    def __init__(self, world: World, client: Client, actions: Sink, frozen: Predictor) -> None:
        self._world, self._client, self._actions, self._frozen = world, client, actions, frozen
        self._random = np.random.default_rng(world.seed)

    def visit(self, count: int) -> Impressions:
        """One request ranks the candidates of `count` users. A second, with request ids, logs those shown."""
        world, random, now = self._world, self._random, time.time()
        users = world.sample_users(random, count).repeat(_CANDIDATES)
        items = world.sample_items(random, np.full(len(users), now))
        candidates = {"user_id": users, "item_id": items, "price": world.price(items)}
        ranked = np.argsort(-self._client.predict(candidates).reshape(count, _CANDIDATES))
        places = np.hstack([ranked[:, :_BEST], random.permuted(ranked[:, _BEST:], axis=1)[:, :_RANDOM]])
        rows = (places + _CANDIDATES * np.arange(count)[:, None]).ravel()

        shown = {name: column[rows] for name, column in candidates.items()}
        ids = [uuid.uuid4().hex for _ in rows]
        served = self._client.predict(shown | {"request_id": ids})
        clicks = random.random(len(rows)) < world.click_probability(users[rows], items[rows], now)
        for row in np.flatnonzero(clicks):
            click(self._actions, ids[row])
        return Impressions(clicks, served, self._frozen.predict(shown))


def click(actions: Sink, request_id: str) -> None:
    record = {"request_id": request_id, "timestamp": time.time(), "action": "click"}
    actions.write(orjson.dumps(record), request_id)
