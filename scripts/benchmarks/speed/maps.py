"""The cuckoo map against the hash table behind a pandas index."""

import numpy as np
import pandas as pd

from monolith_torch.data.sampling import scramble
from monolith_torch.table import CuckooMap
from scripts.benchmarks.speed.timing import OURS, Result, in_turn, seconds_of

PANDAS = "pandas `Index.get_indexer`"


def find_and_insert(scale: float) -> list[Result]:
    places = np.arange(int(10_000_000 * scale))
    keys, built = scramble(places, 0), {}

    def build_ours() -> None:
        built[OURS] = CuckooMap()
        built[OURS].insert(keys, places)

    def build_pandas() -> None:
        built[PANDAS] = pd.Index(keys)
        built[PANDAS].get_indexer(keys[:1])  # an index hashes its keys when it is first asked

    def insert(name: str) -> float:
        built.pop(name, None)
        return seconds_of(build_ours if name == OURS else build_pandas)

    def find(name: str, wanted: np.ndarray) -> float:
        lookup, asked, found = built[name].find if name == OURS else built[name].get_indexer, keys[wanted], []
        seconds = seconds_of(lambda: found.append(lookup(asked)))
        np.testing.assert_array_equal(found[0], wanted)
        return seconds

    inserts = in_turn({name: lambda _, name=name: insert(name) for name in (OURS, PANDAS)}, range(6))
    rounds = np.random.default_rng(0).integers(len(keys), size=(8, len(keys) // 5))
    finds = in_turn({name: lambda wanted, name=name: find(name, wanted) for name in (OURS, PANDAS)}, rounds)
    return [
        Result("Find among 10M keys", finds[OURS], PANDAS, finds[PANDAS], rounds.shape[1], "keys"),
        Result("Insert 10M keys from empty", inserts[OURS], PANDAS, inserts[PANDAS], len(keys), "keys"),
    ]
