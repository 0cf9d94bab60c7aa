"""The top-10 protocol on MovieLens 1M, beside `implicit`'s ALS. Both are scored by the same code here."""

import itertools
import time

import numpy as np
import pandas as pd
import torch
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import monolith_torch as mt

IDS = ["user_id", "movie_id"]


def split(path: str, seed: int) -> list[pd.DataFrame]:
    """Ratings of 3 and up, and each user's 8:1:1 at random."""
    ratings = mt.data.movielens(path, drop_ratings=[1, 2]).to_frame()[IDS].astype(int)
    ratings = ratings.sample(frac=1, random_state=seed)
    by_user = ratings.groupby("user_id").movie_id
    tenth = by_user.cumcount() // (by_user.transform("size") // 10).clip(lower=1)
    return [ratings[tenth > 1], ratings[tenth == 0], ratings[tenth == 1]]


def figures(top: np.ndarray, truth: csr_matrix) -> tuple[float, float]:
    """Recall@10 and NDCG@10 of [users, 10] movies."""
    counts, gains = np.diff(truth.indptr), 1 / np.log2(np.arange(2, 12))
    hits, has = np.take_along_axis(truth.toarray(), top, axis=1), counts > 0
    best = gains.cumsum()[counts.clip(1, 10) - 1]
    return (hits.sum(axis=1)[has] / counts[has]).mean(), (hits @ gains / best)[has].mean()


def main(path: str, seed: str = "0") -> None:
    started, parts = time.perf_counter(), split(path, int(seed))
    shape = tuple(pd.concat(parts).max() + 1)
    train, valid, test = (
        csr_matrix((np.ones(len(part), np.float32), (part.user_id, part.movie_id)), shape) for part in parts
    )
    users, rows = np.arange(shape[0]), {}

    torch.manual_seed(int(seed))
    data = [mt.data.frame(part, ids=IDS) for part in parts]
    trainer = mt.Trainer(mt.models.TwoTower(data[0].features))
    trainer.fit(data[0], epochs=10, validation=data[1], patience=1)
    top = trainer.recommend({"user_id": users}, exclude=mt.data.frame(pd.concat(parts[:2]), ids=IDS))
    rows["TwoTower"] = *figures(top.movie_id.to_numpy().reshape(-1, 10), test), time.perf_counter() - started
    print(f"Epoch {trainer.metrics['epoch']}. By evaluate: {trainer.evaluate(data[2], seen=data[:2])}")

    def als(**settings: float) -> tuple[float, tuple[float, float, float]]:
        started = time.perf_counter()
        model = AlternatingLeastSquares(64, random_state=int(seed), **settings)
        model.fit(train, show_progress=False)
        on_test = figures(model.recommend(users, train + valid)[0], test)
        seconds = time.perf_counter() - started
        return figures(model.recommend(users, train)[0], valid)[0], (*on_test, seconds)

    with threadpool_limits(1, "blas"):  # as implicit asks: it has threads of its own
        rows["ALS, its defaults"] = als()[1]
        tried = {
            f"ALS, regularization={weight}, alpha={alpha}": als(regularization=weight, alpha=alpha)
            for weight, alpha in itertools.product([10, 30, 60], [1, 3])
        }
    best = max(tried, key=tried.__getitem__)
    rows[best] = tried[best][1]
    popular = np.where((train + valid).toarray(), -1, np.asarray(train.sum(axis=0)))
    rows["Most popular"] = *figures(np.argsort(-popular, axis=1)[:, :10], test), 0
    print(pd.DataFrame(rows, ["recall@10", "ndcg@10", "seconds"]).T.round(4).to_string())
