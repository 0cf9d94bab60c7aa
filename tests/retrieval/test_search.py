"""The indexes and the blobs, against a dict and a sort."""

import numpy as np
import pytest

from monolith_torch.retrieval import search, vectors
from monolith_torch.retrieval.excluded import Excluded
from monolith_torch.retrieval.vectors import VectorIndex
from monolith_torch.table.memory.blobs import BlobHeap, Blobs


@pytest.mark.parametrize("seed", range(4))
def test_exact_search_is_a_sort_of_what_a_dict_holds(seed, monkeypatch):
    monkeypatch.setattr(search, "_SCORES_A_THREAD", 300)
    monkeypatch.setattr(search, "_QUERIES_AT_ONCE", 2 + seed // 2)
    monkeypatch.setattr(search.torch, "get_num_threads", lambda: 1 + seed % 2)
    random, index, held = np.random.default_rng(seed), VectorIndex(4), {}
    for _ in range(15):
        put, gone = (random.choice(400, random.integers(150), replace=False) - 200 for _ in range(2))
        new = random.integers(-2, 3, (len(put), 4)).astype(np.float32)  # whole numbers, for many ties
        index.put(put, new)
        index.remove(gone)
        held = {id_: own for id_, own in (held | dict(zip(put, new, strict=True))).items() if id_ not in gone}
        queries, k = random.integers(-2, 3, (7, 4)).astype(np.float32), int(random.choice([1, 10, 300]))
        owners, barred = random.integers(7, size=200), random.integers(-200, 200, 200)
        allowed = random.choice(400, 90, replace=False) - 200 if random.random() < 0.4 else None
        top = index.search(queries, k, Excluded.of(owners, barred, 7), allowed)
        for number, query in enumerate(queries):
            ids = held.keys() - set(barred[owners == number]) & set(held if allowed is None else allowed)
            expected = sorted((-held[id_] @ query, id_) for id_ in ids)[:k]
            found = top.found[number]
            assert list(zip(-top.scores[number][found], top.ids[number][found], strict=True)) == expected


def test_the_approximate_index_follows_changes_also_while_it_is_rebuilt(monkeypatch):
    monkeypatch.setattr(vectors, "LEAST_ITEMS", 1000)
    random, count = np.random.default_rng(0), 30_000
    pair = exact, coded = VectorIndex(9), VectorIndex(9, is_approximate=True)
    queries = random.normal(size=(50, 9)).astype(np.float32)

    def put(ids, scale=1.0):
        new = scale * random.normal(size=(len(ids), 9)).astype(np.float32)
        for index in pair:
            index.put(ids, new)

    def share_found():
        best, found = (index.search(queries, 10, Excluded.nothing(50)) for index in pair)
        np.testing.assert_allclose(
            found.scores,
            np.einsum("qkd,qd->qk", exact.vectors[exact.places.find(found.ids)], queries),
            atol=1e-4,
        )
        assert (exact.places.find(found.ids) >= 0).all() and (np.diff(np.sort(found.ids)) > 0).all()
        return np.mean([len(set(a) & set(b)) / 10 for a, b in zip(best.ids, found.ids, strict=True)])

    put(np.arange(count))
    coded.upkeep(wait=True)
    first = coded._codes
    assert first is not None and share_found() > 0.95
    for _ in range(2):
        gone = np.unique(exact.search(queries, 10, Excluded.nothing(50)).ids)
        for index in pair:
            index.remove(gone)
        put(np.arange(count - 5000, count + 100), scale=1.1)
        assert share_found() > 0.95
    coded.upkeep()
    put(np.arange(count + 100, count + 2000), scale=1.2)
    coded.upkeep(wait=True)
    assert coded._codes is not first and share_found() > 0.95


def test_blobs_are_kept_as_in_a_dict_and_garbage_is_collected():
    random, heap, held = np.random.default_rng(0), BlobHeap(), {}
    for _ in range(300):
        ids = random.choice(50, 10, replace=False)
        texts = [random.bytes(random.integers(1, 20))[1:] for _ in ids]
        offsets = np.cumsum([0, *map(len, texts)])
        heap.put(ids, Blobs(np.frombuffer(bytearray(b"".join(texts)), np.uint8), offsets))
        heap.erase(gone := random.choice(50, 2))
        held = held | dict(zip(ids, texts, strict=True)) | dict.fromkeys(gone, b"")
        found = heap.get(np.arange(50))
        parts = np.split(found.data, found.offsets[1:-1])
        assert [part.tobytes() for part in parts] == [held.get(id_, b"") for id_ in range(50)]
    assert len(heap._heap) < 4000


def test_the_approximate_index_loses_no_popular_item():
    random, index = np.random.default_rng(0), VectorIndex(9, is_approximate=True)
    items = (0.01 * random.normal(size=(40_000, 9))).astype(np.float32)
    items[:, -1] = -np.log(random.permutation(40_000) + 100)
    index.put(np.arange(40_000), items)
    index.upkeep(wait=True)
    items[7, -1] = 0
    index.put(np.array([7]), items[7:8])
    queries = np.column_stack([random.normal(size=(20, 8)), np.ones(20)]).astype(np.float32)
    assert index._codes is not None
    found = index.search(queries, 10, Excluded.nothing(20)).ids
    assert found.tolist() == np.argsort(-queries @ items.T)[:, :10].tolist()
