"""ONNX Runtime against our own predictions."""

import json
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import monolith_torch as mt
from monolith_torch.errors import MissingExtraError
from monolith_torch.export import onnx_inputs, write_onnx
from monolith_torch.export.onnx.tables import write_table
from monolith_torch.features import Bag, Buckets, Cross, History, Label, Lookup, Sequence, Statistic, Vector
from tests.cli.commands import run

NO_ID = -(2**63)
RANKING_MODELS = [
    kind
    for kind in (getattr(mt.models, name) for name in mt.models.__all__)
    if kind is not mt.models.Model and not kind.is_retrieval
]


def log(rows, seed=0, items=40):
    random = np.random.default_rng(seed)

    def lists(most):
        return [
            "|".join(map(str, random.integers(items, size=size))) for size in random.integers(most, size=rows)
        ]

    user, item = random.integers(60, size=rows), random.integers(items, size=rows)
    return pd.DataFrame(
        {
            "user": [None if each == 7 else f"u{each}" for each in user],
            "item": item,
            "tags": lists(4),
            "seen": [each.replace("|3|", "||") for each in lists(9)],
            "price": np.where(user == 9, np.nan, random.lognormal(3, 2, rows)),
            "text": list(random.normal(size=(rows, 3))),
            "ts": 1_700_000_000 + 10**6 * seed + np.arange(rows),
            "click": (user + item) % 2,
            "watch": item / 10 + random.random(rows),
            "stars": user % 3,
        }
    )


def everything():
    genres = {"item": range(30), "genres": [f"g{item % 3}|g{item % 7}" for item in range(30)]}
    return {
        "ids": [
            *(
                "user",
                "item",
                Bag("tags"),
                Sequence("seen", length=5, table="item"),
                Cross("pair", ["user", "tags"]),
            ),
            Buckets("band", "price", boundaries=[10, 100]),
            Lookup("genres", key="item", value=Bag("genres")).filled(genres),
            History("recent", key="user", of=["item", "genres", "click"], length=6),
        ],
        "numbers": ["price", Vector("text", size=3)],
        "statistics": [Statistic("item_rate", key="item")],
        "labels": [
            "click",
            Label("watch", kind="regression"),
            Label("stars", kind="multiclass", classes=[0, 1, 2]),
        ],
        "timestamp": "ts",
    }


def trained(folder, kind, features, **arguments):
    data = mt.data.frame(log(1500), **features)
    torch.manual_seed(0)
    mt.Trainer(kind(data.features, **arguments), progress=False).fit(data, epochs=2).save(folder / "run")
    return mt.load(folder / "run", model=kind)


def session_of(file):
    onnx.checker.check_model(file, full_check=True)
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def assert_same_predictions(predictor, folder):
    """On rows with missing values, empty bags and items that are new."""
    session = session_of(folder / "model.onnx")
    assert [each.name for each in session.get_outputs()] == [
        f"prediction_{n}" for n in predictor.features.labels
    ]
    for size in (1, 2, 11, 3000):
        rows = log(size, seed=size, items=45)
        expected = predictor.predict_by_label(rows).values()
        for found, own in zip(session.run(None, onnx_inputs(predictor, rows)), expected, strict=True):
            assert found.shape == own.shape and (size < 3000 or own.std() > 1e-3)
            np.testing.assert_allclose(found, own, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", RANKING_MODELS)
def test_every_ranking_model_predicts_the_same_with_every_kind_of_feature_and_label(tmp_path, kind):
    per_feature = {"tags": {"mode": "mean", "padding_idx": 0, "dim": 4}, "user": {"precision": "float16"}}
    predictor = trained(tmp_path, kind, everything(), table={"min_count": 2, "per_feature": per_feature})
    write_onnx(predictor, tmp_path / "out")
    assert_same_predictions(predictor, tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("kind", RANKING_MODELS)
def test_so_it_does_with_ids_alone_or_numbers_alone(tmp_path, kind):
    for name, features in {
        "ids": {"ids": ["user", "item"]},
        "numbers": {"numbers": ["price", "watch"]},
    }.items():
        if kind is not mt.models.DIN or name == "ids":
            predictor = trained(tmp_path / name, kind, features | {"labels": ["click"], "timestamp": "ts"})
            write_onnx(predictor, tmp_path / name / "out")
            assert_same_predictions(predictor, tmp_path / name / "out")


def test_a_client_needs_only_the_folder_and_may_do_the_lookups_itself(tmp_path):
    from xxhash import xxh64_intdigest

    features = {"ids": ["user", Bag("tags")], "numbers": ["price"], "labels": ["click"]}
    predictor, out = trained(tmp_path, mt.models.DeepFM, features), tmp_path / "out"
    run("export", f"run_dir={tmp_path}/run", "format=onnx", f"output={out}")
    assert_same_predictions(predictor, out)
    expected = predictor.predict({"user": ["u3", "nobody"], "tags": ["1|2", "5"], "price": [20, 0]})
    users = np.array([[xxh64_intdigest(b"u3")], [xxh64_intdigest(b"nobody")]], np.uint64).view(np.int64)
    fed = {"user": users, "tags": np.array([[1, 2], [NO_ID, 5]]), "price": np.float32([[20], [0]])}
    np.testing.assert_allclose(session_of(out / "model.onnx").run(None, fed)[0], expected, atol=1e-5)

    for name, table in json.loads((out / "model.json").read_text())["tables"].items():
        ids = np.fromfile(out / table["ids"], "<i8", table["count"])
        rows = dict(zip(ids, np.fromfile(out / table["rows"], "<f4").reshape(-1, table["dim"]), strict=False))
        assert sorted(rows) == predictor.model.tables[name].ids().tolist()
        fed[name] = np.float32(
            [sum(rows.get(each, np.zeros(table["dim"])) for each in bag) for bag in fed[name]]
        )
    np.testing.assert_allclose(session_of(out / "dense.onnx").run(None, fed)[0], expected, atol=1e-5)
    assert not any(sys.prefix.encode() in file.read_bytes() for file in out.glob("*.*"))

    with pytest.raises(mt.InputError, match="overwrite=true"):
        write_onnx(predictor, out)


@pytest.mark.slow
def test_so_it_does_with_numbers_that_hardly_vary(tmp_path):
    random, rows = np.random.default_rng(0), log(1500)
    flat = {f"constant_{value}": float(value) for value in (-10, 3, 10, 2050, *range(100, 140))}
    rows = rows.assign(
        **flat, latitude=random.normal(52.5, 0.05, 1500), time=1.7e9 + 2e6 * random.random(1500)
    )
    data = mt.data.frame(rows, ids=["user"], numbers=[*flat, "latitude", "time"], labels=["click"])
    mt.Trainer(mt.models.DeepFM(data.features), progress=False).fit(data, epochs=2).save(tmp_path / "run")
    write_onnx(predictor := mt.load(tmp_path / "run"), tmp_path / "out")
    [found] = session_of(tmp_path / "out/model.onnx").run(None, onnx_inputs(predictor, rows))
    np.testing.assert_allclose(found, predictor.predict(rows), atol=1e-5, rtol=0)


class DotProduct(mt.models.Model):
    def forward(self, batch):
        rows, _ = self.embed(batch)
        return {"click": (rows["user"] * rows["item"]).sum(dim=1)}


class ByBatchSize(mt.models.Model):
    def forward(self, batch):
        return self.embed(batch)[0].concat().sum(dim=1) + len(batch) / 100


class ByIds(mt.models.Model):
    def forward(self, batch):
        return self.tables(batch.ids).concat().sum(dim=1)


@pytest.mark.slow
def test_a_model_of_ones_own_is_exported_or_refused_and_never_wrong(tmp_path):
    features, out = {"ids": ["user", "item"], "labels": ["click"]}, tmp_path / "out"
    write_onnx(trained(tmp_path / "old", mt.models.DLRM, features | {"ids": ["item", "tags", "user"]}), out)
    write_onnx(predictor := trained(tmp_path, DotProduct, features), out, overwrite=True)
    assert len(list(out.glob("tables/*"))) == 6
    for kind, cause in ((ByBatchSize, "differs from the model"), (ByIds, "through `embed`")):
        with pytest.raises(mt.InputError, match=cause):
            write_onnx(trained(tmp_path / kind.__name__, kind, features), out, overwrite=True)
    assert_same_predictions(predictor, out)


@pytest.mark.parametrize("step", [1, 3, 1001, 2**32, 3 * 5 * 7 * 11 * 13 * 17 * 19 * 1001 * 1003])
def test_ids_in_even_steps_spread_over_the_buckets(tmp_path, step):
    table, ids = mt.DynamicEmbedding(2), step * np.arange(-500, 501)
    table.assign(ids, np.ones((len(ids), 2)))
    files = write_table(table.rows, table.config.name, tmp_path, "0")
    stored, starts = (np.fromfile(tmp_path / files.path(name), "<i8") for name in ("ids", "starts"))
    windows = stored[starts[ids % files.buckets, None] + np.arange(files.window)]
    assert files.window <= 16 and (windows == ids[:, None]).any(axis=1).all()


def test_what_cannot_be_exported_says_why_and_writes_nothing(tmp_path, monkeypatch):
    features = {"ids": ["user", "item"], "labels": ["click"]}
    hashed = trained(tmp_path / "a", mt.models.DeepFM, features, table={"hashing": "hash", "buckets": 9})
    with pytest.raises(mt.InputError, match="hashing=hash"):
        write_onnx(hashed, tmp_path / "out")
    with pytest.raises(mt.InputError, match="tower=item"):
        write_onnx(trained(tmp_path / "b", mt.models.TwoTower, features), tmp_path / "out")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(MissingExtraError, match="'onnx' extra"):
        write_onnx(hashed, tmp_path / "out")
    assert not (tmp_path / "out").exists()
