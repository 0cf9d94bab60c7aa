"""The cases of actions with values, for the joiner over files and over topics, and for the Flink job."""

import json

from tests.streaming.cases import WINDOW, Case, action, example, request

LABELS = [
    "click",
    {"name": "buy", "given": "click"},
    {"name": "watch", "kind": "regression"},
    {"name": "long", "column": "watch", "at_least": 30},
    {"name": "depth", "kind": "regression"},
    {"name": "bid", "kind": "regression"},
    {"name": "stars", "kind": "multiclass", "classes": [1, 2, 3]},
    {"name": "carted", "column": "step", "one_of": ["cart", "pay"]},
]
SETTINGS = {
    "window": WINDOW,
    "labels": LABELS,
    "combine": {"depth": "max", "bid": "last"},
    "no_action": {"bid": None},
}
FLINK = ["--labels", "click", *map(json.dumps, LABELS[1:]), "--no-action", "bid=null"]
FLINK += ["--combine", "depth=max", "--combine", "bid=last"]
NOTHING = {"watch": 0, "depth": 0, "bid": None, "stars": None, "step": 0}


def said(name, *values, **fields):
    """An action for each value, a second apart."""
    return [(time, name, {"value": value, **fields}) for time, value in enumerate(values)]


def case(id, actions=(), bad=(), late=(), **labels):
    sound, bad, late = (
        [action(id, at, name, **rest) for at, name, rest in part] for part in (actions, bad, late)
    )
    dead = [("malformed", each) for each in bad] + [("late", each) for each in late]
    return id, Case([request(id)], sound + bad + late, [example(id, **NOTHING | labels)], dead)


CASES = dict(
    [
        case("no action"),
        case("numbers are summed", said("watch", 10, "2.5", 20.0), watch=32.5),
        case("a sum is exact", said("watch", 1e16, 1, -1e16), watch=1),
        case("a repeat counts once", said("watch", 7, 7) * 2 + said("watch", 7.0), watch=14),
        case(
            "ids tell twins apart",
            said("watch", 7, action_id=1) * 2 + said("watch", 7, action_id=2),
            watch=14,
        ),
        case("at a threshold", said("watch", 30), watch=30),
        case("a late value", said("watch", 5), late=[(WINDOW + 1, "watch", {"value": 50})], watch=5),
        case("the largest", said("depth", -3, -1, -2), depth=-1),
        case("the last by event time", said("bid", 3, 9, 4)[::-1], bid=4),
        case("a tie has one winner", said("stars", 3) + said("stars", 2), stars=3),
        case("the last class", said("stars", 3, 1), stars=1),
        case("a class in other spelling", said("stars", "2.0"), stars="2.0"),
        case("a listed value outlasts others", said("step", "view", "cart", "pay", "view"), step="pay"),
        case("no listed value", said("step", "view", "scroll"), step="scroll"),
        case("a flag has no value", said("click", 0) + said("buy", None), click=1, buy=1),
        case("a label whose given does not hold", said("buy", None), buy=1),
        case(
            "missing", said("buy", None, missing=True) + said("watch", 3, missing=True), buy=None, watch=None
        ),
        case("known after all", said("watch", None, missing=True) + said("watch", 4), watch=4),
        case("a plain name is never missing", bad=said("click", None, missing=True)),
        case("bad numbers", said("watch", 2), said("watch", None, "", "long", "NaN", [1], {}, 1e31), watch=2),
        case("no value", bad=[(0, "watch", {}), (0, "stars", {}), (0, "step", {})]),
        case("bad classes", bad=said("stars", 4, "many", 1.5, [1]) + said("step", "", "x" * 257, {"a": 1})),
    ]
)
