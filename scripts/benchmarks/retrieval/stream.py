"""Online against frozen recall on the synthetic stream, and against the items that were popular of late."""

import numpy as np
import pandas as pd
import torch

import monolith_torch as mt

HOURS = (1, 6, 24, 48, 96)


def recently_popular(clicks: pd.DataFrame, slices: list[mt.data.Dataset], hours: int) -> float:
    recalls = []
    for part in slices:
        rows = part.to_frame()
        start, wanted = rows.timestamp.min(), rows[rows.click == 1].drop_duplicates(["user_id", "item_id"])
        recent = clicks.item_id[clicks.timestamp.between(start - 3600 * hours, start, "left")]
        recalls.append(
            wanted.item_id.isin(recent.value_counts().index[:10]).groupby(wanted.user_id).mean().mean()
        )
    return float(np.mean(recalls))


def main(rows: str = "500000", seeds: str = "5") -> None:
    results = []
    for seed in range(int(seeds)):
        data = mt.data.synthetic(int(rows), seed=seed)
        (history, stream), clicks = data.split_by_time(5 / 7), data.to_frame().query("click == 1")
        torch.manual_seed(seed)
        model = mt.models.TwoTower(data.features, item_features=["price"])
        figures = mt.Trainer(model, exclude_seen=False, progress=False).fit(history).replay(stream).metrics
        own = {name: figures[name] for name in ("recall@10", "frozen_recall@10", "popular_recall@10")}
        results.append(
            own | {f"last {each} h": recently_popular(clicks, stream.slices(100), each) for each in HOURS}
        )
    table = pd.DataFrame(results)
    print(pd.concat([table, table.agg(["mean"])]).round(4).to_string())
