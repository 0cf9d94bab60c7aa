"""Searching 1M items of dimension 64 beside faiss's flat index, and what a delta costs a replica."""

import tempfile
from functools import partial

import faiss
import numpy as np
import pyarrow as pa
import torch

import monolith_torch as mt
from monolith_torch.nn.retrieval.catalogue import Sightings
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.serving.predictor import Recommending
from monolith_torch.serving.replica.follower import Follower
from monolith_torch.serving.replica.replica import Replica
from monolith_torch.table.change import Shard
from scripts.benchmarks.speed.timing import in_turn, seconds_of

ITEMS, USERS, TASTES, QUERIES = 1_000_000, 20_000, 100, 500
RANDOM = np.random.default_rng(0)


def log_of(items: np.ndarray) -> mt.data.Dataset:
    """Each is bought by a user who has the taste for it."""
    users = items % TASTES + TASTES * RANDOM.integers(USERS // TASTES, size=len(items))
    return mt.data.frame({"user": users, "item": items}, ids=["user", "item"])


def trained(run_dir: str) -> mt.Trainer:
    """On each item once, and twice as many purchases by Zipf's law."""
    popular = (np.exp(RANDOM.random(2 * ITEMS) * np.log(ITEMS / TASTES + 1)) - 1) * TASTES
    data = log_of(np.concatenate([np.arange(ITEMS), popular.astype(int)]))
    return mt.Trainer(mt.models.TwoTower(data.features), run_dir=run_dir, progress=False).fit(data)


def drawn(run_dir: str, items: int = ITEMS) -> mt.Trainer:
    """Normal vectors, all as popular: the hardest case for an index, since nothing stands out."""
    model, ids = mt.models.TwoTower(mt.Features(["user", "item"])), np.arange(items)
    for table, count in (("user", USERS), ("item", items)):
        model.tables[table].assign(np.arange(count), torch.randn(count, 64))
    kept = {"item": pa.array(ids).cast(pa.large_string()).cast(pa.large_binary())}
    model.take_in(Sightings(items, ids, ids >= 0, np.zeros(items), kept))
    trainer = mt.Trainer(model, run_dir=run_dir, progress=False)
    trainer.save()
    return trainer


def measure_search(run_dir: str) -> None:
    exact, approximate = mt.load(run_dir), mt.load(run_dir, index="approximate")
    index, users = exact.recommender.index._items, {"user": np.arange(QUERIES)}
    flat = faiss.IndexFlatIP(64)
    flat.add(np.ascontiguousarray(index.vectors[:, :64]))  # ours has the popularity too
    for threads in (1, 2):
        torch.set_num_threads(threads)
        faiss.omp_set_num_threads(threads)
        for count, rounds in ((1, 30), (2048, 4)):
            seconds = in_turn(
                {
                    "ours": lambda asked: seconds_of(index.search, asked, 10, Excluded.nothing(len(asked))),
                    "faiss": lambda asked: seconds_of(flat.search, np.ascontiguousarray(asked[:, :64]), 10),
                },
                RANDOM.standard_normal((rounds, count, 65), np.float32),
            )
            ours, theirs = (1000 * np.median(each) / count for each in seconds.values())
            print(
                f"  exact, {threads} threads, {count} at once: {ours:.2f} ms,",
                f"faiss {theirs:.2f}: {theirs / ours:.2f}x",
            )
    torch.set_num_threads(1)
    share = (
        len(exact.recommend(users).merge(approximate.recommend(users), on=["query", "item"])) / 10 / QUERIES
    )
    times = [1000 * seconds_of(approximate.recommend, {"user": user}) for user in range(QUERIES)]
    median, slow = np.percentile(times, [50, 99])
    print(f"  approximate: {share:.1%} of the top 10; one `recommend` takes {median:.2f} ms, p99 {slow:.2f}")


def measure_deltas(trainer: mt.Trainer, run_dir: str, items: int) -> None:
    trainer.sync()
    indexes = ("exact", "approximate")
    followers = [
        Follower(run_dir, Replica(run_dir, None, False, Recommending(each)), Shard()) for each in indexes
    ]
    for follower in followers:
        follower.refresh()
    for size in (1000, 10_000):
        rounds = []
        for _ in range(4):  # few, since every tenth delta brings a new base
            ids = RANDOM.choice(items, size, replace=False)
            trainer.model.tables["item"].assign(ids, torch.randn(size, 64))
            trainer.sync()
            rounds.append([1000 * seconds_of(follower.refresh) for follower in followers])
        print(
            f"  a delta of {size:,} among {items:,} items, ms:",
            dict(zip(indexes, np.median(rounds, 0).round(1).tolist(), strict=True)),
        )


def main() -> None:
    for name, make, items in (
        ("Trained", trained, ITEMS),
        ("Normal", drawn, ITEMS),
        ("Normal, a tenth", partial(drawn, items=ITEMS // 10), ITEMS // 10),
    ):
        with tempfile.TemporaryDirectory() as run_dir:
            print(name, flush=True)
            trainer = make(run_dir)
            if items == ITEMS:
                measure_search(run_dir)
            if make is not trained:
                measure_deltas(trainer, run_dir, items)
