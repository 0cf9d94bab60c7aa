"""Where first values come from, and that they stay with a table."""

import copy
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import monolith_torch as mt
from monolith_torch.cli.sections.model import TableOptions, build_model
from tests.nn.twins import RAW, step, trained
from tests.training.runs import stream, trainer_of

UNSEEN = torch.tensor([10**12, -5])


def collection(**options):
    return mt.DynamicEmbeddingCollection([mt.TableConfig("user_id", 4, **options)])


def unseen(module):
    """What the store gives, which the module's own `init_rows` must agree with."""
    tables = getattr(module, "tables", module)
    if isinstance(tables, mt.DynamicEmbedding):
        vectors, drawn = tables(UNSEEN), tables.init_rows(UNSEEN)
    else:
        vectors = tables.train()(dict.fromkeys(tables, UNSEEN))["user_id"]
        drawn = tables.init_rows("user_id", UNSEEN)
    assert torch.equal(vectors, drawn)
    return vectors.tolist()


def deepfm(**table):
    return mt.models.DeepFM(stream().features, dim=4, hidden=[4], table=table)


@pytest.mark.parametrize("build", [lambda **options: mt.DynamicEmbedding(4, **options), collection, deepfm])
def test_a_table_draws_its_seed_from_torch_unless_it_is_given_one(build):
    def pair(manual_seed, **options):
        torch.manual_seed(manual_seed)
        return unseen(build(**options)), unseen(build(**options))

    (first, second), (other, _) = pair(0), pair(1)
    assert first != second and first != other and pair(0) == (first, second)
    assert len({str(each) for seed in (0, 1) for each in pair(seed, seed=0)}) == 1


def test_a_product_of_two_default_tables_learns_to_be_negative():
    torch.manual_seed(0)
    user, item = tables = nn.ModuleList([mt.DynamicEmbedding(4), mt.DynamicEmbedding(4)])
    optimizer = mt.optim.Adagrad(tables.parameters(), lr=0.2)
    for _ in range(60):
        scores = (user(RAW) * item(RAW)).sum(dim=1)
        step(optimizer, (scores + 1).square().sum())
    assert (scores < -0.9).all()


def two_tables(features, table):
    return nn.ModuleList([mt.DynamicEmbedding(4, **table), mt.DynamicEmbedding(4, **table)])


def test_the_command_line_starts_no_two_tables_identical_and_gives_format_1_the_runs_seed():
    model = build_model({"_target_": f"{__name__}.two_tables"}, TableOptions(), stream().features, seed=3)
    assert unseen(model[0]) != unseen(model[1])
    model.load_state_dict({key: value for key, value in model.state_dict().items() if "seed" not in key})
    assert unseen(model[0]) == unseen(mt.DynamicEmbedding(4, seed=3))


def through_a_state_dict(table):
    (loaded := mt.DynamicEmbedding(4, seed=7)).load_state_dict(table.state_dict())
    return loaded


@pytest.mark.parametrize("seed", [None, -1, 2**64 - 1])
@pytest.mark.parametrize(
    "way", [through_a_state_dict, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))]
)
def test_a_copy_keeps_the_seed(way, seed):
    table = trained(mt.DynamicEmbedding(4, seed=seed))
    other = way(way(table))
    assert (unseen(other), other.config) == (unseen(table), table.config)


def test_hashed_ids_find_their_rows_again_after_loading():
    table, loaded = (mt.DynamicEmbedding(4, hashing="hash", buckets=1000) for _ in range(2))
    loaded.load_state_dict(trained(table).state_dict())
    assert torch.equal(loaded.eval()(RAW), table.eval()(RAW))


@pytest.mark.parametrize(("given", "meant"), [(None, 0), (5, 5)])
def test_a_state_dict_of_format_1_has_the_seed_that_the_program_gives_or_zero(given, meant):
    state = trained(mt.DynamicEmbedding(4, seed=meant)).state_dict()
    del state["rows.table.seed"], state["rows.table.counts"]
    table = mt.DynamicEmbedding(4, seed=given)
    before = unseen(table)
    table.load_state_dict({}, strict=False)
    assert unseen(table) == before
    table.load_state_dict(state)
    assert unseen(table) == unseen(mt.DynamicEmbedding(4, seed=meant))


def test_a_run_of_format_1_keeps_its_seed_of_zero(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "saved/format_1/run", tmp_path / "run")
    tables = mt.load(run).model.tables
    assert {tables[name].config.seed for name in tables} == {0}


def test_a_run_keeps_its_seeds_when_loaded_followed_and_resumed(tmp_path):
    model, resumed = deepfm(), deepfm()
    trainer_of(model, run_dir=tmp_path, sync_every=2).fit(stream(500))
    assert unseen(mt.load(tmp_path).model) == unseen(model) != unseen(resumed)
    with mt.load(tmp_path, follow=True) as follower:
        assert follower.model.tables["user_id"].config == model.tables["user_id"].config
    trainer_of(resumed, run_dir=tmp_path, resume=True)
    assert unseen(resumed) == unseen(model)


def test_servers_take_the_seed_of_their_table_and_of_a_state_dict_loaded_into_it():
    table, other = mt.DynamicEmbedding(4), mt.DynamicEmbedding(4)
    before = unseen(table)
    with mt.local_cluster(table, servers=2):
        assert unseen(table) == before
        table.load_state_dict(other.state_dict())
        assert unseen(table) == unseen(other) != before
    assert unseen(table) == unseen(other)
