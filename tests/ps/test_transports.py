"""Tables on three server processes, over each transport."""

import copy
import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import monolith_torch as mt
from monolith_torch.nn.model_tables import attach
from tests.ps.processes import has_ended, listening_addresses

_names = itertools.count()


@pytest.fixture(scope="module", params=["rpc", "flight"])
def cluster(request):
    host = mt.DynamicEmbedding(2)
    host.assign([1, 2], torch.eye(2))
    with mt.local_cluster(host, servers=3, transport=request.param) as cluster:
        servers = [psutil.Process(pid) for pid in cluster.pids]
        yield host, servers
        host.assign([3], torch.ones(1, 2))
    assert all(map(has_ended, servers))
    assert host(torch.tensor([1, 2, 3])).tolist() == [[1, 0], [0, 1], [1, 1]]


@pytest.fixture
def on_servers(cluster):
    def move(table):
        attach(torch.nn.ModuleDict({f"table{next(_names)}": table}), cluster[0].rows.store)
        return table

    return move


def step(table, ids, optimizer=None):
    optimizer = optimizer or mt.optim.SGD(mt.sparse_parameters(table), lr=1.0)
    optimizer.zero_grad()
    table(torch.as_tensor(ids)).sum().backward()
    optimizer.step()


def test_rows_move_to_the_servers_which_listen_on_loopback_only(cluster):
    host, servers = cluster
    assert host(torch.tensor([1, 2])).tolist() == [[1, 0], [0, 1]]
    assert listening_addresses([*servers, servers[0].parent(), psutil.Process(os.getpid())]) == {"127.0.0.1"}
    with pytest.raises(mt.InputError, match="on parameter servers already"), mt.local_cluster(host):
        pass


def test_training_matches_a_dense_embedding(on_servers):
    table, reference = mt.DynamicEmbedding(4), torch.nn.Embedding(50, 4)
    table.assign(torch.arange(50), reference.weight)
    on_servers(table)
    optimizers = mt.optim.Adagrad(table.parameters(), 0.01), torch.optim.Adagrad(reference.parameters(), 0.01)
    for ids in torch.randint(50, (20, 30), generator=torch.Generator().manual_seed(0)):
        for module, optimizer in zip((table, reference), optimizers, strict=True):
            optimizer.zero_grad()
            module(ids).sin().sum().backward()
            optimizer.step()
    torch.testing.assert_close(table(torch.arange(50)), reference.weight)


def test_admission_counts_occurrences(on_servers):
    table = on_servers(mt.DynamicEmbedding(2, min_count=3))
    step(table, [*range(20), *range(10), *range(5)])
    assert table.ids().tolist() == [*range(5)]
    step(table, range(20))
    assert table.ids().tolist() == [*range(10)]


def test_rows_expire(on_servers):
    table = on_servers(mt.DynamicEmbedding(2, expire_after="1h"))
    for now, ids in ((0, range(20)), (4000, range(15, 25))):
        mt.set_clock(table, now)
        step(table, ids)
    assert table.expire() == 15
    assert table.ids().tolist() == [*range(15, 25)]


def test_a_cap_holds_and_spares_the_latest_rows(on_servers):
    table = on_servers(mt.DynamicEmbedding(2, max_rows=90))
    for start in range(0, 600, 20):
        step(table, range(start, start + 20))
    assert (len(table), table.stats()["evicted"]) == (90, 510)
    assert table.lookup(torch.arange(580, 600))[1].all()


def test_a_subclass_gives_the_first_values(on_servers):
    class Numbered(mt.DynamicEmbedding):
        def init_rows(self, ids):
            return ids[:, None].float().expand(-1, 2)

    table = on_servers(Numbered(2))
    step(table, range(30))
    assert table.eval()(torch.arange(30))[:, 0].tolist() == [id_ - 1 for id_ in range(30)]


def test_rows_can_be_removed_saved_and_copied(on_servers):
    table = on_servers(mt.DynamicEmbedding(2))
    step(table, range(30))
    assert table.remove([0, 1, 99]) == 2
    loaded, copied = on_servers(mt.DynamicEmbedding(2)), copy.deepcopy(table)
    loaded.load_state_dict(table.state_dict())
    expected = table.eval()(torch.arange(30))
    table.remove(torch.arange(30))
    for other in (loaded, copied):
        assert len(other) == 28
        assert torch.equal(other.eval()(torch.arange(30)), expected)


def test_large_calls_from_many_threads_get_their_own_answers(on_servers):
    table, ids = on_servers(mt.DynamicEmbedding(64)).eval(), torch.arange(120_000)
    table.assign(ids, ids[:, None].float().expand(-1, 64))
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda part: table(part)[:, -1], ids.chunk(4))
    assert torch.equal(torch.cat(list(answers)), ids.float())
