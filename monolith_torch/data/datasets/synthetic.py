"""A synthetic click stream with known structure: long-tailed ids, new items and drifting tastes."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from monolith_torch.data.blocks import BLOCK_ROWS, Block, Blocks, digest
from monolith_torch.data.dataset import Dataset
from monolith_torch.data.sampling import scramble
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Number
from monolith_torch.features.columns.tabulation import select

_DAY = 86_400.0
_TRAITS = 4


@dataclass(frozen=True, kw_only=True)
class World:
    """The simulated users and items behind `synthetic`, with their true click probabilities.

    Everything is a function of the seed, the ids and the time, so it is defined for any time after `start`.

    Args:
        seed: The random seed.
        users: The number of users. Their ids count from 0, with the most active first.
        items: The number of items at `start`. Their ids count from 0, in order of appearance.
        new_items_a_day: The number of items that appear each day.
        drift_days: The period, in days, of the drift in users' tastes and items' appeal.
        start: The unix time at which the world begins.

    Raises:
        InputError: If `users`, `items` or `drift_days` is not positive, or `new_items_a_day` is negative.
    """

    seed: int = 0
    users: int = 20_000
    items: int = 2_000
    new_items_a_day: float = 200.0
    drift_days: float = 35.0
    start: float = 1_700_000_000.0

    def __post_init__(self) -> None:
        if not (self.users >= 1 and self.items >= 1 and self.new_items_a_day >= 0 and self.drift_days > 0):
            raise InputError(f"a world needs users, items and drift_days above 0, not {self}")

    def item_count(self, times: ArrayLike) -> np.ndarray:
        """Return the number of items that exist at each time."""
        return self.items + (self._days(times).clip(0) * self.new_items_a_day).astype(np.int64)

    def sample_users(self, random: np.random.Generator, count: int) -> np.ndarray:
        return _long_tail(random, np.full(count, self.users))

    def sample_items(self, random: np.random.Generator, times: ArrayLike) -> np.ndarray:
        """Draw an item for each time. Half the draws favour the oldest items, and half the newest."""
        counts = self.item_count(times)
        ranks = _long_tail(random, counts)
        return np.where(random.random(len(counts)) < 0.5, ranks, counts - 1 - ranks)

    def price(self, items: ArrayLike) -> np.ndarray:
        return np.round(np.exp(2.5 + 0.8 * self._normals("price", items, 1)[..., 0]), 2)

    def click_probability(self, users: ArrayLike, items: ArrayLike, times: ArrayLike) -> np.ndarray:
        """Compute the true probability of a click, which is the best prediction that a model could make.

        Args:
            users: Integer user ids.
            items: Integer item ids.
            times: Unix times in seconds.

        Returns:
            A float64 array with the shape to which the three arguments broadcast.
        """
        angle = (2 * np.pi / self.drift_days * self._days(times))[..., None]

        def drifting(aspect: str, ids: ArrayLike, count: int) -> np.ndarray:
            first, second = np.split(self._normals(aspect, ids, 2 * count), 2, axis=-1)
            return np.cos(angle) * first + np.sin(angle) * second

        keenness = self._normals("keenness", users, 1)[..., 0]
        appeal = (self._normals("quality", items, 1) + 0.8 * drifting("fashion", items, 1))[..., 0]
        match = (drifting("taste", users, _TRAITS) * self._normals("traits", items, _TRAITS)).sum(axis=-1)
        logit = -0.6 + 0.9 * keenness + appeal + 0.4 * match - 0.4 * np.log1p(self.price(items))
        return 1 / (1 + np.exp(-logit))

    def _days(self, times: ArrayLike) -> np.ndarray:
        return (np.asarray(times, np.float64) - self.start) / _DAY

    def _normals(self, aspect: str, ids: ArrayLike, count: int) -> np.ndarray:
        """Return `count` fixed standard normal values for each id, by Box-Muller on the halves of a hash."""
        distinct, places = np.unique(np.asarray(ids, np.int64), return_inverse=True)
        keys = (distinct[:, None] * count + np.arange(count)).ravel()
        halves = (scramble(keys, int(digest(self.seed, aspect), 16)).view(np.uint32) + 0.5) / 2**32
        normals = np.sqrt(-2 * np.log(halves[::2])) * np.cos(2 * np.pi * halves[1::2])
        return normals.reshape(-1, count)[places.reshape(np.shape(ids))]  # flat before NumPy 2


def _long_tail(random: np.random.Generator, counts: np.ndarray) -> np.ndarray:
    """Draw a rank below each count, with a probability proportional to 1 / (rank + 20)."""
    ranks = 20 * np.expm1(random.random(len(counts)) * np.log1p(counts / 20))
    return np.minimum(ranks.astype(np.int64), counts - 1)


@dataclass(frozen=True, eq=False)
class _Impressions(Block):
    world: World
    seconds_apart: float

    def read(self, columns: Sequence[str]) -> pa.Table:
        world, first = self.world, int(self.row_numbers[0])
        random = np.random.default_rng([world.seed % 2**64, first])
        times = np.round(world.start + (first + np.arange(len(self))) * self.seconds_apart, 3)
        if list(columns) == ["timestamp"]:
            return pa.table({"timestamp": times})
        users, items = world.sample_users(random, len(self)), world.sample_items(random, times)
        clicks = (random.random(len(self)) < world.click_probability(users, items, times)).astype(np.int8)
        rows = {"user_id": users, "item_id": items, "price": world.price(items), "timestamp": times}
        return select(pa.table({**rows, "click": clicks}), columns)


def synthetic(
    rows: int = 500_000, *, seed: int = 0, days: float = 14.0, world: World | None = None
) -> Dataset:
    """Generate a synthetic click stream. Rows are generated as they are read, so no file is needed.

    The features are `user_id`, `item_id` and `price`, the label is `click`, and the timestamp is `timestamp`.

    Args:
        rows: The number of synthetic impressions to generate.
        seed: The random seed of the synthetic stream. It is ignored if `world` is given.
        days: The number of days over which the synthetic impressions are spread.
        world: The simulated users and items, by default `World(seed=seed)`.

    Returns:
        The impressions, evenly spaced and in time order.

    Raises:
        InputError: If `rows` is not a positive integer, or `days` is not positive.
    """
    if not isinstance(rows, Integral):
        raise InputError(f"rows={rows!r} must be an integer, such as 1_000_000")
    if rows < 1 or not days > 0:
        raise InputError(f"a synthetic stream needs rows and days above 0, not {rows} and {days}")
    name, world = "synthetic click stream", world or World(seed=seed)
    blocks = [
        _Impressions(name, range(start, min(start + BLOCK_ROWS, rows)), world, days * _DAY / rows)
        for start in range(0, rows, BLOCK_ROWS)
    ]
    price = Number("price", transform="log1p", center=2.5)
    features = Features(ids=["user_id", "item_id"], numbers=[price], labels=["click"], timestamp="timestamp")
    return Dataset.of(name, "synthetic", features, Blocks(blocks, digest(world, rows, float(days))))
