import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monolith_torch import data
from monolith_torch.data import sorting
from monolith_torch.data.sampling import sample_mask
from monolith_torch.data.source import Share
from monolith_torch.errors import InputError
from monolith_torch.features import Features, QuantileBuckets
from tests.data.examples import examples, values

ROWS = 3000
RANDOM = np.random.default_rng(0)
LOG = pa.table({"row": np.arange(ROWS), "ts": RANDOM.integers(0, 40, ROWS), "y": RANDOM.random(ROWS) < 0.2})


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    path = tmp_path_factory.mktemp("log") / "log.parquet"
    pq.write_table(LOG, path, row_group_size=700)
    return data.files(path, ids=["row"], labels=["y"], timestamp="ts")


def rows(dataset):
    return values(examples(dataset), "row")


@given(st.integers(20, 900), st.integers(1, 3), st.integers(0, 6))
def test_reading_on_from_a_position_gives_the_remaining_chunks(log, batch_size, workers, done):
    share = Share(workers - 1, workers)
    chunks = list(log.read(batch_size, {}, share))
    assert {len(chunk.examples) for chunk in chunks[:-1]} <= {batch_size}
    position = {key: count for chunk in chunks[:done] for key, count in chunk.position.items()}
    assert list(log.read(batch_size, position, share)) == chunks[done:]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), max_size=3), st.integers(1, 5))
def test_every_example_comes_once_however_the_workers_change(log, rounds, last_workers):
    position, seen = {}, []
    for workers, steps in [*rounds, (last_workers, None)]:
        for reader in [log.read(100, position, Share(index, workers)) for index in range(workers)]:
            for chunk in itertools.islice(reader, steps):
                seen += values(chunk.examples, "row")
                position |= chunk.position
    assert sorted(seen) == list(range(ROWS))


def test_batches_have_a_length_and_come_again_in_each_epoch(log):
    batches = log.batches(700)
    assert [len(next(batches)), len(batches)] == [700, 5]
    for _ in range(2):
        assert [row for batch in batches for row in batch.ids["row"].ids.tolist()] == list(range(ROWS))


def test_a_small_data_set_is_spread_evenly_over_workers(log):
    sizes = [sum(len(chunk.examples) for chunk in log.read(64, {}, Share(index, 4))) for index in range(4)]
    assert min(sizes) > 0.8 * max(sizes)


@pytest.mark.parametrize("memory", [sorting.MEMORY_BYTES, 1])
def test_a_split_by_time_is_a_stable_sort(log, memory, monkeypatch):
    monkeypatch.setattr(sorting, "MEMORY_BYTES", memory)
    first, rest = log.split_by_time(5 / 7)
    assert len(first) == ROWS * 5 // 7
    assert rows(first) + rows(rest) == np.argsort(LOG["ts"].to_numpy(), kind="stable").tolist()
    assert rest.in_time_order() is rest
    assert not rest.is_shuffled


@given(st.lists(st.lists(st.integers(0, 3) | st.integers(0, 99), min_size=1, max_size=30), max_size=9))
def test_sorting_from_disk_agrees_with_sorted(runs):
    numbers = itertools.count()
    keyed = [(pa.table({"n": [next(numbers) for _ in run]}), np.array(run, float)) for run in runs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sorting, "MEMORY_BYTES", 1)
        patch.setattr(sorting, "_PIECES_A_RUN", 4)
        order = [n for table in sorting.sort(keyed) for n in table["n"].to_pylist()]
    assert order == np.argsort([key for run in runs for key in run], kind="stable").tolist()


def test_without_a_timestamp_the_files_order_is_the_time(log):
    first, rest = log.with_features(Features(ids=["row"], labels=["y"])).split_by_time(0.29)
    assert (rows(first), rows(rest)) == (list(range(870)), list(range(870, ROWS)))


def test_a_random_split_is_a_seeded_partition(log):
    first, rest = log.split_randomly(0.8, seed=1)
    assert (len(first), first.is_shuffled, rest.is_shuffled) == (2400, True, True)
    assert sorted(rows(first) + rows(rest)) == list(range(ROWS))
    assert abs(np.corrcoef(rows(first), np.arange(2400))[0, 1]) < 0.08
    again, other = log.split_randomly(0.8, seed=1)[0], log.split_randomly(0.8, seed=2)[0]
    assert rows(first) == rows(again) != rows(other)
    assert first.fingerprint == again.fingerprint
    assert len({log.fingerprint, first.fingerprint, rest.fingerprint, other.fingerprint}) == 4


def test_slices_are_consecutive_and_equal(log):
    slices = log.slices(7)
    assert {len(part) for part in slices} == {428, 429}
    assert [row for part in slices for row in rows(part)] == list(range(ROWS))
    assert pa.concat_tables(slices[1].raw())["row"].to_pylist() == list(range(428, 857))


def test_sampling_keeps_every_positive_and_records_its_rate(log):
    sampled = log.sample_negatives(0.5).sample_negatives(0.5)
    table, positives = examples(sampled), int(np.sum(LOG["y"]))
    assert np.sum(table["y"].to_numpy()) == positives
    assert len(sampled) - positives == pytest.approx((ROWS - positives) / 4, rel=0.12)
    assert set(table["negative_rate"].to_pylist()) == {0.25}
    assert rows(sampled) == sorted(rows(sampled))


def test_a_negative_is_kept_by_its_hash_and_the_seed():
    hashes = np.arange(100_000)
    kept = sample_mask(hashes, 0.1)
    assert kept.mean() == pytest.approx(0.1, rel=0.05)
    assert np.array_equal(sample_mask(hashes[::-1], 0.1), kept[::-1])
    assert (kept & sample_mask(hashes, 0.1, seed=1)).mean() == pytest.approx(0.01, rel=0.15)
    assert sample_mask(hashes, 1).all()


def test_quantiles_are_fitted_on_the_rows_that_are_asked(log):
    assert log.fitted() is log
    banded = log.with_features(Features(ids=[QuantileBuckets("band", "row", count=2)], labels=["y"]))
    first, rest = banded.split_by_time(0.5)
    features = first.fitted().features
    assert features.ids[0].boundaries == (750,)
    assert set(values(examples(rest.with_features(features)), "band")) == {1}
    assert banded.shuffled().fitted().features.ids[0].boundaries == (1500,)


def test_the_last_row_of_each_key_is_split_off_and_a_keys_rows_are_shuffled_together():
    rows = {"user": [1, 2, None, 1, 3, 1, 2], "at": [5, 1, 9, 7, 2, 6, 1], "row": range(7)}
    log = data.frame(rows, ids=["user", "row"], timestamp="at")
    assert [part.to_frame().row.tolist() for part in log.split_last("user")] == [[1, 0, 5, 2], [6, 4, 3]]
    orders = {" ".join(map(str, log.shuffled_by("user", seed).to_frame().row)) for seed in range(5)}
    assert len(orders) > 1
    assert all("0 5 3" in order and "1 6" in order and len(order) == 13 for order in orders)


def test_a_part_with_no_rows_is_an_empty_frame_and_can_be_split_again():
    log = data.frame({"user": [1, 2], "at": [2, 1], "y": [0, 1]}, ids=["user"], labels=["y"], timestamp="at")
    empty, last = log.split_last("user")
    assert empty.to_frame().shape == (0, 3)
    assert set(empty.to_frame().columns) == set(last.to_frame().columns)
    assert [len(part) for part in empty.split_last("user")] == [0, 0]


@pytest.mark.parametrize("value", ["ann", b"ann", 7])
def test_a_single_value_in_a_frame_is_not_taken_for_a_column(value):
    with pytest.raises(InputError, match="'user' is a single value"):
        data.frame({"user": value, "y": [0, 1, 0]}, ids=["user"], labels=["y"])


def test_a_data_set_can_be_sent_to_another_process(log):
    for dataset in (log, log.shuffled(0).slices(3)[1], data.synthetic(100)):
        copy = pickle.loads(pickle.dumps(dataset))
        assert (examples(copy), copy.fingerprint) == (examples(dataset), dataset.fingerprint)


@pytest.mark.parametrize(
    ("method", "argument", "message"),
    [
        ("split_by_time", 1.0, "between 0 and 1"),
        ("split_randomly", 1e-6, "too few"),
        ("slices", ROWS + 1, "cannot be cut"),
        ("slices", 1.5, "number of slices must be an integer, not 1.5"),
        ("sample_negatives", 0, "above 0"),
        ("read", 0, "batch_size"),
        ("batches", 0, "batch_size"),
        ("with_features", Features(ids=["other"], labels=["y"]), "no column 'other'"),
    ],
)
def test_impossible_requests_are_refused(log, method, argument, message):
    with pytest.raises(InputError, match=message):
        getattr(log, method)(argument)


def test_the_head_as_a_frame_keeps_ids_whole_and_has_labels_as_numbers():
    rows = pa.table({"id": [2**62 + 1, None, 3], "y": ["true", "0", "1"], "unused": [1, 2, 3]})
    dataset = data.frame(rows, ids=["id"], labels=["y"])
    assert dataset.head(2).to_frame().to_dict("list") == {"id": [2**62 + 1, None], "y": [1, 0]}
    assert repr(dataset.features) == "Features(ids=['id'], labels=['y'])"
