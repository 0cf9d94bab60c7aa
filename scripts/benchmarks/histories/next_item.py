"""The next-item protocol on MovieLens 1M. The figures are worked out here, from what `recommend` gives."""

import time

import numpy as np
import pandas as pd
import torch

import monolith_torch as mt

IDS, LENGTH = ["user_id", "movie_id"], 200
PUBLISHED = {"SASRec, published": (0.2853, 0.1603), "HSTU, published": (0.3097, 0.1720)}


def main(path: str, epochs: str = "15", seed: str = "0") -> None:
    started = time.perf_counter()
    ratings = mt.data.movielens(path).in_time_order().to_frame()[[*IDS, "timestamp"]].astype(int)
    # The protocol takes the ratings of one second in the file's order, so their places stand in for times.
    data = mt.data.frame(ratings.assign(place=ratings.index), ids=IDS, timestamp="place")
    rest, test = data.split_last("user_id")
    train, validation = rest.split_last("user_id")
    torch.manual_seed(int(seed))
    trainer = mt.Trainer(mt.models.SASRec(data.features, length=LENGTH), seed=int(seed))
    trainer.fit(train, int(epochs), validation=validation, patience=3, monitor="ndcg@10")
    print(f"Epoch {trainer.metrics['epoch']}. By evaluate: {trainer.evaluate(test, seen=rest)}")

    last = ratings.groupby("user_id").tail(1).set_index("user_id").sort_index()
    earlier = ratings[ratings.duplicated("user_id", keep="last")]

    def figures(known: pd.DataFrame) -> tuple[float, float]:
        histories = known.groupby("user_id").movie_id.agg(list).to_dict()
        queries = {"user_id": last.index, "recent.movie_id": [histories.get(user, []) for user in last.index]}
        top = trainer.recommend(queries, exclude=earlier.groupby("user_id").movie_id.agg(list).tolist())
        hits = top.movie_id.to_numpy().reshape(-1, 10) == last.movie_id.to_numpy()[:, None]
        return hits.any(axis=1).mean(), (hits / np.log2(np.arange(2, 12))).sum(axis=1).mean()

    rows = {"SASRec": figures(earlier), **PUBLISHED}
    rows["SASRec, from earlier seconds alone"] = figures(
        earlier[earlier.timestamp < earlier.user_id.map(last.timestamp)]
    )
    print(pd.DataFrame(rows, ["HR@10", "NDCG@10"]).T.round(4).to_string())
    print(f"{(time.perf_counter() - started) / 60:.1f} minutes")
