"""Synthetic files under the names that the manual and the notebooks read."""

import zipfile

import numpy as np
import pandas as pd

import monolith_torch as mt
from tests.criteo_file import write_criteo_file


def write_stand_ins(folder):
    _write_movielens(folder / "ml-1m.zip")
    write_criteo_file(folder / "train.txt", 2000)
    _write_log(folder)
    (folder / "behaviors.tsv").write_text(
        "1\tU7\t11/15/2019 8:55:22 AM\tN5 N6\tN8-1 N9-0\n2\tU8\t11/15/2019 1:02:03 PM\t\tN5-0 N6-0 N9-1\n"
    )


def _write_movielens(path):
    rows = mt.data.synthetic(10_000, world=mt.data.World(users=300, items=200)).to_frame()
    files = {
        "ratings": [
            (row.user_id, row.item_id, 1 + 4 * row.click, int(row.timestamp)) for row in rows.itertuples()
        ],
        "users": [(user, "FM"[user % 2], 25, user % 20, "00000") for user in rows.user_id.unique()],
        "movies": [(item, f"Film {item} (1999)", "Comedy|Drama") for item in rows.item_id.unique()],
    }
    with zipfile.ZipFile(path, "w") as archive:
        for name, lines in files.items():
            archive.writestr(f"ml-1m/{name}.dat", "".join("::".join(map(str, line)) + "\n" for line in lines))


def _write_log(folder):
    random = np.random.default_rng(0)
    columns = {name: random.integers(50, size=500) for name in ("user", "item", "movie", "price")}
    log = pd.DataFrame({**columns, "ts": 1_700_000_000 + np.arange(500), "click": columns["user"] % 2})
    log.to_csv(folder / "log.csv", index=False)
    log.drop(columns="click").to_csv(folder / "new.csv", index=False)
    pd.DataFrame({"movieId": range(50), "genres": "Comedy|Drama"}).to_csv(folder / "movies.csv", index=False)
