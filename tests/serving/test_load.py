"""What `mt.load` holds, and what may be done with its model."""

import copy
import subprocess
import sys

import pytest

import monolith_torch as mt
from tests.training.runs import assert_same_weights, deepfm, stream, trainer_of

POLICIES = {"min_count": 2, "expire_after": "1d", "max_rows": 200}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("saved"), stream(1500)
    return folder, trainer_of(deepfm(data, **POLICIES), run_dir=folder).fit(data).model


def test_it_holds_the_rows_with_their_settings_and_no_optimizer_state(saved):
    folder, trained = saved
    model = mt.load(folder).model
    assert_same_weights(model, trained)
    own, whole = model.state_dict(), trained.state_dict()
    for name in model.tables:
        key, stats, expected = f"tables.rows.{name}", model.tables[name].stats(), trained.tables[name].stats()
        assert own[f"{key}.state"].numel() == own[f"{key}.counts"].numel() == 0
        assert stats["bytes"] <= expected["bytes"] - whole[f"{key}.state"].nbytes < expected["bytes"]
        assert (stats["admitted"], stats["refused"]) == (expected["admitted"], expected["refused"])
        assert model.tables.rows.store.configs[name] == trained.tables[name].config


@pytest.mark.parametrize("passed_on", [lambda model: model, copy.deepcopy])
def test_its_model_can_be_scored_but_not_trained(saved, passed_on):
    folder, trained = saved
    trainer = trainer_of(passed_on(mt.load(folder).model))
    assert trainer.evaluate(stream(500)) == trainer_of(trained).evaluate(stream(500))
    with pytest.raises(mt.InputError, match=r"come from mt\.load.*warm_start="):
        trainer.fit(stream(500))


def test_serving_imports_neither_training_nor_the_launch_of_servers(saved):
    program = f"""
import sys, monolith_torch as mt, monolith_torch.serving.http.server, monolith_torch.serving.shards.shard
mt.load({str(saved[0])!r}).predict({{"user_id": 1, "item_id": 2, "price": 3}})
print(*sys.modules)
"""
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"monolith_torch.training", "monolith_torch.ps.launch"} & set(imported)
