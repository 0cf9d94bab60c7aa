"""The comparisons of a training step."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch

from scripts.benchmarks.speed.contestants import Fbgemm, GatherAndScatter, ManagedCollisions, SparseEmbedding
from scripts.benchmarks.speed.timing import OURS, Result, in_turn
from scripts.benchmarks.speed.workload import ADAGRAD, Contestant, Ours, Workload, raw_ids

ROWS = 10_000_000
ROUNDS = 9
FBGEMM = "FBGEMM"
SKEWS = {"skewed": True, "uniform": False}


def race(
    work: str,
    ours: Ours,
    peers: Mapping[str, Contestant],
    steps: int,
    rounds: int = ROUNDS,
    tolerance: float = 1e-3,
) -> list[Result]:
    """Train all on the same batches, and check that they end with the same rows."""
    workload = ours.workload
    contestants = {OURS: ours, **peers}
    batches = list(workload.rounds(rounds + 1, steps))
    seconds = in_turn(contestants, batches)
    trained = ours.vectors(batches[0][0])
    for peer in peers.values():
        if not isinstance(peer, GatherAndScatter):
            torch.testing.assert_close(peer.vectors(batches[0][0]), trained, rtol=0, atol=tolerance)
    return [Result(work, seconds[OURS], name, seconds[name], workload.ids) for name in peers]


def _standard(scale: float, **shape: int) -> dict[str, Workload]:
    return {name: Workload(int(ROWS * scale), skewed, **shape) for name, skewed in SKEWS.items()}


def step(scale: float) -> list[Result]:
    results = []
    for skew, workload in _standard(scale).items():
        peers = {
            FBGEMM: Fbgemm(workload),
            "sparse `nn.Embedding`": SparseEmbedding(workload),
            "a bare gather and scatter": GatherAndScatter(workload),
        }
        results += race(f"Step, {skew} ids", Ours(workload), peers, steps=10)
    return results


def by_feature(scale: float) -> list[Result]:
    return _against_fbgemm("Feature by feature", 10, _standard(scale, by_feature=True))


def half_precision(scale: float) -> list[Result]:
    results = []
    for skew, workload in _standard(scale).items():
        ours, peers = Ours(workload, precision="float16"), {"float32": Ours(workload)}
        results += race(f"float16, {skew}", ours, peers, steps=10, tolerance=0.1)
    return results


def managed_collisions(scale: float) -> list[Result]:
    results = []
    for skew, workload in _standard(scale).items():
        ours = Ours(workload)
        peers = {
            "TorchRec MCH, admitting at every step": ManagedCollisions(workload, 1),
            "TorchRec MCH, admitting at every fifth": ManagedCollisions(workload, 5),
        }
        results += race(f"Step, {skew} ids", ours, peers, steps=5, rounds=3)
    return results


def _against_fbgemm(title: str, steps: int, workloads: dict[str, Workload]) -> list[Result]:
    return [
        result
        for skew, workload in workloads.items()
        for result in race(f"{title}, {skew}", Ours(workload), {FBGEMM: Fbgemm(workload)}, steps)
    ]


def wide_rows(scale: float) -> list[Result]:
    return _against_fbgemm("Dimension 64", 10, _standard(scale, dim=64))


def bags(scale: float) -> list[Result]:
    return _against_fbgemm("Bags of 20", 2, _standard(scale, bag=20))


def small_batch(scale: float) -> list[Result]:
    return _against_fbgemm("Batch 128", 200, _standard(scale, batch=128))


def threads(scale: float) -> list[Result]:
    return [
        result
        for skew, workload in _standard(scale).items()
        for result in race(f"Two threads, {skew}", Ours(workload, 2), {"one thread": Ours(workload)}, 20)
    ]


def shared_table(scale: float) -> list[Result]:
    return [
        result
        for skew, workload in _standard(scale, tables=1, batch=26 * 4096).items()
        for result in race(
            f"One table on two threads, {skew}", Ours(workload, 2), {"one thread": Ours(workload)}, 20
        )
    ]


def _at_two_sizes(work: str, against: str, ours: Ours, peer: Ours) -> Result:
    """The two cannot share batches, so each is checked against FBGEMM's rows for its own first table."""
    contestants = {OURS: ours, against: peer}
    batches = {name: list(each.workload.rounds(ROUNDS + 1, 10)) for name, each in contestants.items()}
    turns = {name: lambda turn, name=name: contestants[name](batches[name][turn]) for name in contestants}
    seconds = in_turn(turns, range(ROUNDS + 1))
    for name, each in contestants.items():
        _check_first_table(each, np.concatenate(batches[name])[:, :1])
    own, theirs = [list(np.divide(seconds[name], each.workload.ids)) for name, each in contestants.items()]
    return Result(work, own, against, theirs, amount=1)


def _check_first_table(ours: Ours, batches: np.ndarray) -> None:
    workload = ours.workload
    reference = Fbgemm(replace(workload, rows=workload.table_rows, tables=1))
    for numbers in batches:
        reference.look_up(reference.input(numbers)).backward(
            workload.gradient[:, : workload.dim].contiguous()
        )
    trained = ours.vectors(batches[0].repeat(workload.tables, axis=0))[:, : workload.dim]
    torch.testing.assert_close(trained, reference.vectors(batches[0]), rtol=0, atol=1e-3)


def many_tables(scale: float) -> list[Result]:
    return [
        _at_two_sizes(
            f"1,000 tables, {skew}", "26 tables", Ours(replace(few, tables=1000, batch=106)), Ours(few)
        )
        for skew, few in _standard(scale).items()
    ]


def many_rows(scale: float) -> list[Result]:
    return [
        _at_two_sizes(f"50M rows, {skew}", "5M rows", Ours(replace(few, rows=10 * few.rows)), Ours(few))
        for skew, few in _standard(scale / 2).items()
    ]


def growth(scale: float) -> list[Result]:
    """Every id of every step is new."""
    workload, slowest, medians = Workload(int(5 * ROWS * scale), skewed=False), [], []
    first = np.tile(np.arange(workload.batch), (1, workload.tables, 1))
    Ours(workload, filled=False)(first)  # loads the kernels
    for _ in range(3):
        ours, starts = Ours(workload, filled=False), range(0, workload.table_rows, workload.batch)
        seconds = [ours(first + start) for start in starts]
        slowest.append(max(seconds))
        medians.append(float(np.median(seconds)))
        assert sum(each["rows"] for each in ours.tables.stats().values()) == len(starts) * workload.ids
        gradient = workload.gradient[:, : workload.dim]
        moved = ours.tables.init_rows("f0", raw_ids(first[0, 0])) - ours.vectors(first[0])[:, : workload.dim]
        torch.testing.assert_close(moved, ADAGRAD["lr"] * gradient / (gradient.abs() + ADAGRAD["eps"]))
    work = "Slowest step while growing to 50M rows"
    return [Result(work, slowest, "the median step", medians)]
