"""`recommend`, from Python, the command line and HTTP."""

import json

import numpy as np
import pandas as pd
import pytest

import monolith_torch as mt
from monolith_torch.features import Buckets
from tests.cli.commands import run, train
from tests.retrieval.runs import aisles_of, assert_same_top, data_of, purchases, trainer_of, two_tower
from tests.serving.client import PREDICT, serving, step_of
from tests.waiting import wait_until

RECOMMEND = "/v1/models/monolith:recommend"
LOG = purchases()
ITEMS = LOG.drop_duplicates("item")[["item", "aisle", "price"]]


@pytest.fixture(scope="module")
def model(shop):
    return mt.load(shop)


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    """Phones like what is dear. It reads the price in a way that the first stage does not."""
    log = LOG.assign(device=np.where(LOG.index % 2, "phone", "desk"))
    log["click"] = ((log.price > 30) == (log.device == "phone")).astype(int)
    ids = ["item", "device", Buckets("band", column="price", boundaries=[30.5])]
    data, folder = data_of(log, ids=ids, labels=["click"]), tmp_path_factory.mktemp("ranker")
    trainer_of(mt.models.DeepFM(data.features, 4), run_dir=folder).fit(data)
    return folder


@pytest.fixture(scope="module")
def client(shop):
    with serving(shop, max_batch=20) as client:
        wait_until(lambda: step_of(client))
        yield client


def by_predict(model, user, but=()):
    scored = ITEMS.assign(score=model.predict(ITEMS.assign(user=user)))
    return scored[~scored["item"].isin(but)].sort_values("score", ascending=False)


def test_the_top_is_that_of_predict_less_the_excluded(model):
    exclude = [["sku-2", "sku-7", "unheard of"], []]
    top = model.recommend({"user": [7, 9]}, k=10, exclude=exclude)
    assert list(top.columns) == ["query", "rank", "item", "score"]
    for number, user in enumerate([7, 9]):
        own, expected = top[top["query"] == number], by_predict(model, user, exclude[number])[:10]
        assert list(own["item"]) == list(expected["item"]) and list(own["rank"]) == list(range(1, 11))
        np.testing.assert_allclose(own.score, expected.score, atol=1e-5)
    for queries in ([{"user": 7}, {"user": "9"}], pd.DataFrame({"user": [7.0, 9.0]})):
        for listed in (pd.Series([set(exclude[0]), np.nan]), [np.array(exclude[0]), None]):
            assert_same_top(model.recommend(queries, exclude=listed), top)
    assert_same_top(model.recommend({"user": 7}, exclude=exclude[0]), top[:10])


def test_a_log_can_be_excluded_and_a_set_allowed(model):
    top = model.recommend({"user": [7, 8]}, k=1000, exclude=data_of(LOG))
    assert set(top["item"][top["query"] == 0]) == set(ITEMS["item"]) - set(LOG["item"][LOG.user == 7])
    by_user = LOG.groupby("user")["item"].agg(list)
    for log in (LOG, by_user, by_user.to_dict(), by_user[[8, 7]]):
        assert_same_top(model.recommend({"user": [7, 8]}, k=1000, exclude=log), top)
    with pytest.raises(mt.InputError, match="another index than the queries"):
        model.recommend({"user": [7, 8]}, exclude=by_user[[8, 7]].rename_axis(None))
    allowed = ["sku-3", "sku-2", "sku-2", "sold out", "sku-4"]
    top = model.recommend({"user": [7, 8, "new"]}, allowed=allowed, exclude=[[], ["sku-4"], ["sku-3"]])
    assert top.groupby("query")["item"].agg(set).tolist() == [
        {f"sku-{n}" for n in e} for e in ("234", "23", "24")
    ]
    assert len(model.recommend({"user": 7}, allowed=[])) == len(model.recommend({"user": []})) == 0


def test_an_unknown_user_gets_the_popular(model):
    top = model.recommend({"user": ["new", None]}, k=5)
    assert set(top["item"]) == set(LOG["item"].value_counts().index[:5])


def test_users_who_are_spelled_otherwise_are_told_of(shop, caplog):
    (model := mt.load(shop)).recommend({"user": [f"{user:04}" for user in range(50)]})
    assert model.unknown_ids == {"user": 1} and "50 of 50 ids of 'user'" in caplog.text


def test_similar_items_are_of_one_aisle_and_never_the_item(model):
    top = model.recommend(similar_to=["sku-1", "sku-13"], k=11)
    assert list(aisles_of(top["item"])) == [1] * 11 + [3] * 11 and not {"sku-1", "sku-13"} & set(top["item"])


BAD = [
    ({"k": 1001}, "k=1001 must be a whole number from 1 to 1,000"),
    ({"k": 2.5}, "k=2.5 must be a whole number"),
    ({"exclude": [[]]}, "exclude has 1 entries, and needs a list for each of 2 queries"),
    ({"exclude": ["sku-1", "sku-2"]}, r"exclude\[0\] must be a list of items, not 'sku-1'"),
    ({"exclude": [[1.5], []]}, "exclude: 1.5 is a float"),
    ({"allowed": [["sku-1"]]}, "allowed: .* is not one id"),
]


@pytest.mark.parametrize(("options", "message"), BAD)
def test_bad_options_are_refused(model, client, options, message):
    with pytest.raises(mt.InputError, match=message) as refusal:
        model.recommend({"user": [7, 9]}, **options)
    answer = client.post(RECOMMEND, json={"inputs": {"user": [7, 9]}, **options})
    assert (answer.status_code, answer.json()) == (400, {"error": str(refusal.value)})


def test_http_gives_the_same_and_has_limits(model, client):
    options = {"k": 3, "exclude": [["sku-2"], []], "allowed": list(ITEMS["item"][:30])}
    for body, asked in [
        ({"instances": [{"user": 7}, {"user": None}]}, {"queries": {"user": [7, None]}}),
        ({"inputs": {"user": [7, 9]}}, {"queries": {"user": [7, 9]}}),
        ({"similar_to": ["sku-7", "sku-9"]}, {"similar_to": ["sku-7", "sku-9"]}),
    ]:
        answer, top = client.post(RECOMMEND, json=body | options).json(), model.recommend(**asked, **options)
        assert answer["items"] == top.groupby("query")["item"].agg(list).tolist()
        np.testing.assert_allclose(np.ravel(answer["scores"]), top.score, atol=1e-5)
    assert client.post(RECOMMEND, json={"instances": [7], "allowed": []}).json()["items"] == [[]]
    assert client.post(RECOMMEND, json={"instances": []}).json()["items"] == []
    for body, status, message in [
        ({"instances": [7] * 21}, 413, "max_batch"),
        ({"similar_to": [7] * 3, "k": 1000}, 413, "3 queries of k=1000"),
        ({"instances": [{"uesr": 7}]}, 400, "instances[0].user is absent"),
        ({"instances": [{"user": 7}, {"user": 0.5}]}, 400, "instances[1].user"),
        ({"instances": [7], "top_k": 3}, 400, "'top_k'"),
        ({"similar_to": [None]}, 400, "similar_to[0] is missing"),
        ([], 400, "must be an object"),
    ]:
        answer = client.post(RECOMMEND, json=body)
        assert answer.status_code == status and message in answer.json()["error"]
    pair = {"user": 7, "item": "sku-2", "aisle": "aisle 2", "price": 3}
    assert client.post(PREDICT, json={"instances": [pair]}).json()["predictions"] == pytest.approx(
        model.predict(pair)
    )


def test_large_integers_are_text_in_json(tmp_path):
    data = mt.data.frame({"user": [1, 1], "item": [5, 2**62 + 1]}, ids=["user", "item"])
    trainer_of(two_tower(data)).fit(data).save(tmp_path)
    with serving(tmp_path) as client:
        wait_until(lambda: step_of(client))
        assert set(client.post(RECOMMEND, json={"instances": [1]}).json()["items"][0]) == {
            "5",
            str(2**62 + 1),
        }


def test_a_ranker_orders_the_candidates(shop, model, ranker, tmp_path):
    queries = pd.DataFrame({"user": [7, 7], "device": ["phone", "desk"]})
    pairs = model.recommend(queries, k=12).merge(ITEMS).merge(queries, left_on="query", right_index=True)
    pairs["score"] = mt.load(ranker).predict(pairs)
    expected = pairs.sort_values(["query", "score"], ascending=[True, False]).groupby("query").head(3)
    assert list(expected.price > 30) == [True] * 3 + [False] * 3
    both = mt.load(shop, ranker=ranker, candidates=12)
    top = both.recommend(queries, k=3)
    assert list(top["item"]) == list(expected["item"]) and top.score.tolist() == pytest.approx(expected.score)
    with serving(shop, ranker=str(ranker), candidates=12) as client:
        wait_until(lambda: step_of(client))
        answer = client.post(RECOMMEND, json={"instances": queries.to_dict("records"), "k": 3}).json()
        assert np.ravel(answer["items"]).tolist() == list(expected["item"])
    queries.to_csv(tmp_path / "users.csv", index=False)
    files = f"input={tmp_path / 'users.csv'}", f"output={tmp_path / 'top.csv'}"
    run("recommend", f"run_dir={shop}", f"ranker={ranker}", "candidates=12", "k=3", *files)
    assert list(pd.read_csv(tmp_path / "top.csv")["item"]) == list(expected["item"])
    with pytest.raises(mt.InputError, match="the ranker reads 'device', which the queries lack"):
        both.recommend({"user": 7})
    with pytest.raises(mt.InputError, match="a DeepFM ranks items that it is given"):
        mt.load(ranker).recommend({"user": 7})


def test_the_commands_go_from_a_log_to_a_top(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG[:2000].to_csv("log.csv", index=False)
    purchases(500, seed=1).to_csv("new.csv", index=False)
    pd.DataFrame({"item": ["sku-1", "=new"], "aisle": "aisle 1"}).to_csv("items.csv", index=False)
    pd.DataFrame({"user": [6, 7]}).to_csv("users.csv", index=False)
    data = "data.path=log.csv", "data.ids=user,item,aisle", "data.timestamp=ts"
    metrics = train(
        tmp_path / "run", *data, "model=two_tower", "model.item_features=[aisle]", "items=items.csv"
    )
    assert metrics["test"]["recall@10"] > 0.9 > 0.5 > metrics["test"]["popular_recall@10"]
    loaded, common = mt.load("run"), ("recommend", "run_dir=run", "output=top.csv")

    run(*common, "input=users.csv", "k=4", "exclude=log.csv")
    top = pd.read_csv("top.csv")
    assert list(top.pop("user")) == [6] * 4 + [7] * 4
    expected = loaded.recommend({"user": [6, 7]}, k=4, exclude=data_of(LOG[:2000]))
    pd.testing.assert_frame_equal(top, expected.replace("=new", "'=new"), check_dtype=False)
    run(*common, "input=items.csv", "similar=true", "allowed=items.csv")
    assert pd.read_csv("top.csv")[["similar_to", "item"]].values.tolist() == [
        ["sku-1", "'=new"],
        ["'=new", "sku-1"],
    ]

    run("evaluate", "run_dir=run", "input=new.csv", "seen=log.csv", "output=figures.json", "by=aisle")
    new, seen = (mt.data.files(name, features=loaded.features) for name in ("new.csv", "log.csv"))
    assert json.loads((tmp_path / "figures.json").read_text())["runs"]["run"] == loaded.evaluate(
        new, seen=seen
    )


def test_a_list_of_items_outlasts_the_log_and_reaches_a_resumed_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG[:600].to_csv("log.csv", index=False, sep=";", decimal=",")
    data = (
        "data.path=log.csv",
        "data.ids=user,item",
        "data.numbers=price",
        "data.decimal=,",
        "data.thousands=.",
    )
    model = "model=two_tower", "model.item_features=[price]", "resume=true", "items=items.csv"
    for name in ("sku-1", "new"):
        (tmp_path / "items.csv").write_text(f"item;price\n{name};2.500\n")
        train(tmp_path / "run", *data, *model)
        catalogue = mt.load("run").model.catalogue
        assert float(catalogue.raw(mt.features.to_ids([name]).ids)["price"][0].as_py()) == 2500
