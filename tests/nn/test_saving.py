import copy
import io
import pickle

import pytest
import torch
from torch import nn

import monolith_torch as mt
from tests.nn.twins import (
    RAW,
    assert_same_state,
    dynamic_model,
    numbers,
    step,
    trained,
)


def test_a_state_dict_is_all_that_training_needs_to_go_on():
    options = {"min_count": 2, "max_rows": 12, "expire_after": 2}
    original, loaded, file = (
        dynamic_model(**options),
        trained(dynamic_model(**options), numbers(50)),
        io.BytesIO(),
    )
    for seed in range(8):
        for model in (original, loaded) if seed > 3 else (original,):
            trained(model, numbers(9, seed=seed))
            mt.set_clock(model, seed)
            model.table.expire()
        if seed == 3:
            assert {type(value) for value in original.state_dict().values()} == {torch.Tensor}
            torch.save(original.state_dict(), file)
            loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_state(loaded, original.state_dict())


@pytest.mark.parametrize(("cap", "kept"), [(None, [1, 2, 3, 4]), (100, [1, 2, 3, 4]), (2, [1, 3])])
def test_a_state_dict_loads_whatever_the_cap(cap, kept):
    source, target = (
        trained(mt.DynamicEmbedding(2, max_rows=4), [1, 2, 3, 4]),
        mt.DynamicEmbedding(2, max_rows=cap),
    )
    target.load_state_dict(trained(source, [1, 3]).state_dict())
    assert target.ids().tolist() == kept
    assert torch.equal(target(kept), source(kept))


def test_a_state_dict_that_does_not_fit_is_reported_as_torch_reports_it():
    table = trained(mt.DynamicEmbedding(2))
    state = table.state_dict()
    for wrong, message in [
        (trained(mt.DynamicEmbedding(3)).state_dict(), "do not fit"),
        ({**state, "rows.table.counters": RAW}, "counters"),
        ({**state, "rows.table.ids": torch.zeros_like(RAW)}, "twice"),
        ({**state, "rows.table.ids": RAW.float()}, "must be integers"),
        ({**state, "rows.more": RAW}, "Unexpected"),
        (nn.Embedding(2, 2).state_dict(), "Missing"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            table.load_state_dict(wrong)
        assert_same_state(table, state)


class Gated(mt.DynamicEmbedding):
    def __init__(self, gate):
        super().__init__(2, min_count=2)
        self.gate = nn.Parameter(torch.tensor(gate))

    def forward(self, ids):
        return self.gate * super().forward(ids)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_subclass_and_its_optimizer_is_independent(duplicate):
    table = trained(Gated(3.0), [1, 1, 2])
    optimizer = mt.optim.Combined(mt.optim.Adagrad(mt.sparse_parameters(table), lr=0.1))
    before, (other, its_optimizer) = copy.deepcopy(table.state_dict()), duplicate((table, optimizer))
    step(its_optimizer, other([1, 2]).sum())
    assert_same_state(table, before)
    step(optimizer, table([1, 2]).sum())
    assert_same_state(other, table.state_dict())
    assert (type(other), len(other)) == (Gated, 2)
