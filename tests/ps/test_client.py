import threading

import numpy as np
import pytest
import torch

import monolith_torch as mt
from monolith_torch.errors import InputError
from monolith_torch.nn.model_tables import attach
from monolith_torch.table.config import TableConfig
from tests.ps.servers import new_shards, sharded
from tests.table.stores import contents, push_for, train

CONFIGS = {"t": TableConfig("t", 3)}


@pytest.mark.parametrize("stride", [1, 3, 4, 2**16, 2**32, 3 * 2**48])
@pytest.mark.parametrize("count", [3, 4])
def test_strided_ids_spread_evenly(stride, count):
    with sharded(shards := new_shards(count)) as store:
        store.create(CONFIGS)
        train(store, np.arange(6000) * stride)
    assert [len(shard.tables["t"]) for shard in shards] == pytest.approx([6000 / count] * count, rel=0.1)


def test_a_step_is_one_pull_and_one_push_for_each_shard_with_distinct_ids():
    calls = []

    def record(shard, method, batch_in):
        original = getattr(shard, method)

        def recorded(items, *others):
            calls.append((method, shard.shard.index, [batch_in(item) for item in items]))
            return original(items, *others)

        setattr(shard, method, recorded)

    for shard in (shards := new_shards(2)):
        record(shard, "pull", lambda batch: batch)
        record(shard, "push", lambda push: push.batch)
    tables = mt.DynamicEmbeddingCollection([TableConfig("a", 4), TableConfig("b", 4), TableConfig("c", 2)])
    with sharded(shards) as store:
        attach(tables, store)
        vectors = tables({name: torch.arange(100) % 10 for name in "abc"})
        sum(vectors[name].sum() for name in "abc").backward()
        mt.optim.SGD(mt.sparse_parameters(tables)).step()
    assert sorted(call[:2] for call in calls) == [("pull", 0), ("pull", 1), ("push", 0), ("push", 1)]
    for method in ("pull", "push"):
        sent = [
            (batch.tables[table], id_)
            for call in calls
            for batch in call[2] * (call[0] == method)
            for table, id_ in zip(batch.table_numbers(), batch.ids, strict=True)
        ]
        assert sorted(sent) == [(name, id_) for name in "abc" for id_ in range(10)]


def test_the_only_client_does_not_wait_for_a_push_and_still_reads_its_own_writes():
    (shard,), gate = new_shards(1), threading.Event()
    apply = shard.push
    shard.push = lambda pushes: gate.wait(60) and apply(pushes)
    with sharded([shard], only_client=True) as store:
        store.create(CONFIGS)
        store.push([push := push_for(store, [1, 2])])
        push.updates[0].gradients[:] = 0
        assert not contents(shard)
        threading.Timer(0.05, gate.set).start()
        assert [state for _, state, _ in contents(store).values()] == [[1, 1, 1]] * 2


def test_a_push_that_was_not_waited_for_raises_in_the_next_call():
    with sharded(2, only_client=True) as store:
        store.create(CONFIGS)
        push = push_for(store, [1, 2])
        push.updates[0].gradients.shape = (2, 3, 1)
        store.push([push])
        with pytest.raises(InputError, match="expected float32"):
            store.ids("t")
        assert len(store.ids("t")) == 0
