"""`python -m tests.saved.make NAME run retrieval histories held narrow encoded dump` stores those for good.

Add a part whenever its format changes, and never remake an old one.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch

import monolith_torch as mt
from monolith_torch.encoding import encode
from monolith_torch.features import Bag, Cross, History, QuantileBuckets, Statistic
from monolith_torch.live.noida import Noida
from monolith_torch.live.topics import create_topics
from monolith_torch.streaming import dump, join, simulate
from tests.streaming.topics import send

FEATURES = mt.Features(
    ids=[
        "user_id",
        "name",
        Bag("tags"),
        QuantileBuckets("band", "price", count=4),
        Cross("x", ["band", "tags"]),
    ],
    numbers=["price"],
    labels=["click"],
    timestamp="timestamp",
)


def make(folder: Path, parts: list[str]) -> None:
    rows = mt.data.synthetic(300, world=mt.data.World(users=30, items=20, new_items_a_day=1)).to_frame()
    rows["name"] = "ítem " + rows.item_id.astype(str)
    rows["tags"] = (rows.item_id % 3).astype(str) + "|all"
    folder.mkdir(exist_ok=True)
    rows.to_csv(folder / "rows.csv", index=False)
    for part in parts:
        makers = {"run": make_run, "retrieval": make_retrieval, "encoded": make_encoded, "dump": make_dump}
        makers |= {"histories": make_histories, "held": make_held, "narrow": make_narrow}
        makers[part](folder, rows)


def make_encoded(folder: Path, rows: pd.DataFrame) -> None:
    encode(mt.data.frame(rows, features=FEATURES), folder / "encoded")


def make_run(folder: Path, rows: pd.DataFrame) -> None:
    data = mt.data.frame(rows, features=FEATURES.plus(statistics=[Statistic("rate", key="name")]))
    torch.manual_seed(0)
    table = {"min_count": 2, "sketch_bytes": 256, "expire_after": "5d", "max_rows": 20}
    model = mt.models.DeepFM(data.features, dim=2, hidden=[4], table=table)
    trainer = mt.Trainer(model, batch_size=20, run_dir=folder / "run", sync_every=1000, progress=False)
    for part in data.slices(2):
        trainer.fit(part)
    shutil.rmtree(folder / "run/tensorboard")
    predictions = mt.load(folder / "run").predict(rows).tolist()
    further = trained_further(shutil.copytree(folder / "run", folder / "copy"), rows)
    expected = {"predictions": predictions, "after_more": mt.load(further).predict(rows).tolist()}
    shutil.rmtree(further)
    (folder / "expected.json").write_text(json.dumps(expected))


def make_retrieval(folder: Path, rows: pd.DataFrame) -> None:
    data, run = mt.data.frame(rows, features=FEATURES), folder / "retrieval"
    torch.manual_seed(0)
    model = mt.models.TwoTower(data.features, 2, item="name", item_features=["tags", "price"], negatives=5)
    trainer = mt.Trainer(model, batch_size=20, run_dir=run, sync_every=1000, progress=False)
    for part in data.slices(2):
        trainer.fit(part)
    shutil.rmtree(run / "tensorboard")
    further = trained_further(shutil.copytree(run, folder / "copy"), rows)
    expected = {"top": top_of(mt.load(run)), "after_more": top_of(mt.load(further))}
    shutil.rmtree(further)
    (folder / "retrieval.json").write_text(json.dumps(expected))


def make_histories(folder: Path, rows: pd.DataFrame) -> None:
    recent = History(
        "recent", key="user_id", of=["name", "tags", "price", "click"], length=4, ids_per_event=2
    )
    statistics = [
        Statistic("rate", key="name", half_life="1d"),
        Statistic("due", key=["user_id", "name"], kind="since"),
    ]
    features, run = FEATURES.plus(ids=[recent], statistics=statistics, delay="1h"), folder / "histories"
    torch.manual_seed(0)
    trainer = mt.Trainer(
        mt.models.DIN(features, 2, hidden=[4]), batch_size=20, run_dir=run, sync_every=1000, progress=False
    )
    for part in (rows[:120], rows[120:240]):
        trainer.fit(mt.data.frame(part, features=features))
    shutil.rmtree(run / "tensorboard")
    further = trained_further(shutil.copytree(run, folder / "copy"), rows)
    expected = {
        name: mt.load(each).predict(rows).tolist() for name, each in (("now", run), ("after_more", further))
    }
    shutil.rmtree(further)
    (folder / "histories.json").write_text(json.dumps(expected))


def make_held(folder: Path, rows: pd.DataFrame) -> None:
    """Examples that left early, and a run on them that waits for its trainer to go back."""
    run, path = folder / "held", folder / "early.jsonl"
    with tempfile.TemporaryDirectory() as scratch:
        logs = {name: f"{scratch}/{name}.jsonl" for name in ("feature_log", "action_log")}
        simulate(
            data=mt.data.frame(rows[:100], ids=["user_id"], labels=["click"], timestamp="timestamp"), **logs
        )
        join(**logs, output=path, emit="early", negative_rate=0.5)
    data = mt.data.files(path, ids=["user_id"], labels=["click"])
    torch.manual_seed(0)
    trainer = mt.Trainer(mt.models.DeepFM(data.features, dim=2, hidden=[4]), batch_size=20, run_dir=run)
    expected = {"test": trainer.fit(data).evaluate(data), "predictions": mt.load(run).predict(rows).tolist()}
    trainer.fit(data)
    mt.rollback(run, int(mt.versions(run).version[0]))
    shutil.rmtree(run / "tensorboard")
    (folder / "held.json").write_text(json.dumps(expected))


def make_narrow(folder: Path, rows: pd.DataFrame) -> None:
    """Tables in both precisions of 16 bits, and deltas in int8."""
    data, run = mt.data.frame(rows, features=FEATURES), folder / "narrow"
    torch.manual_seed(0)
    table = {"precision": "float16", "init_scale": 0.3, "per_feature": {"name": {"precision": "bfloat16"}}}
    model = mt.models.DeepFM(data.features, dim=5, hidden=[4], table=table)
    options = {"sync_every": 1000, "sync_precision": "int8", "snapshots_kept": 1, "progress": False}
    mt.Trainer(model, batch_size=20, run_dir=run, **options).fit(data)
    shutil.rmtree(run / "tensorboard")
    further = trained_further(shutil.copytree(run, folder / "copy"), rows)
    with mt.load(run, follow=True) as follower:
        models = {"now": mt.load(run), "deltas": follower, "after_more": mt.load(further)}
        expected = {name: each.predict(rows).tolist() for name, each in models.items()}
    shutil.rmtree(further)
    (folder / "narrow.json").write_text(json.dumps(expected))


def top_of(run) -> dict[str, float]:
    top = run.recommend({"user_id": 1}, k=100)
    return dict(zip(top["name"], top["score"].tolist(), strict=True))


def make_dump(folder: Path, rows: pd.DataFrame) -> None:
    with tempfile.TemporaryDirectory() as scratch, Noida(Path(scratch)) as broker:
        [url] = create_topics(broker.address, "saved")
        send(url, pd.read_csv(folder / "rows.csv").to_dict("records"))
        dump(input=url, output=folder / "dump", partition_by="year", max_records=100, drain=True)


def trained_further(run: Path, rows) -> Path:
    """Resuming needs the optimizers' state, the admission counts and the clock, which predicting does not."""
    saved = mt.load(run).model
    more = mt.data.frame(rows.tail(100), features=saved.features)
    mt.Trainer(saved, batch_size=20, run_dir=run, resume="model", progress=False).fit(more)
    return run


if __name__ == "__main__":
    make(Path(__file__).with_name(sys.argv[1]), sys.argv[2:])
