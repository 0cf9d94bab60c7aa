"""What a table costs in memory, as it grows, under a cap, and in counting ids."""

import time
from typing import cast

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.data.sampling import scramble
from monolith_torch.table.local_store import LocalStore
from scripts.benchmarks.memory.resident import peak_bytes, resident_bytes, start_measuring

DIM = 16
BATCH = 4000
# The table's options, its optimizer, and the bytes of a row's weights and state.
KINDS = {
    "Adagrad": ({}, mt.optim.Adagrad, 8 * DIM),
    "With `expire_after`": ({"expire_after": "30d"}, mt.optim.Adagrad, 8 * DIM),
    "float16, row-wise Adagrad": ({"precision": "float16"}, mt.optim.RowWiseAdagrad, 2 * DIM + 4),
}


def train(table: mt.DynamicEmbedding, start: int, stop: int, rule: type = mt.optim.Adagrad) -> None:
    """Every id of every step is new."""
    optimizer = rule(table.parameters())
    for first in range(start, stop, BATCH):
        table(scramble(np.arange(first, min(first + BATCH, stop)), 0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def _without_a_table(kind: str = "Adagrad") -> int:
    """What the process holds once it has loaded the kernels."""
    torch.set_num_threads(1)
    options, rule, _ = KINDS[kind]
    train(mt.DynamicEmbedding(DIM, max_rows=BATCH, **options), 0, 4 * BATCH, rule)
    return start_measuring()


def growth(kind: str, rows: int) -> list[str]:
    before, (options, rule, row_bytes) = _without_a_table(kind), KINDS[kind]
    train(table := mt.DynamicEmbedding(DIM, **options), 0, rows, rule)
    final, peak = resident_bytes() - before, peak_bytes() - before
    assert len(table) == rows
    sizes = final / rows, final / rows - row_bytes, table.stats()["bytes"] / rows - row_bytes
    return [kind, f"{rows:,}", *(f"{size:.1f}" for size in sizes), f"{peak / final:.2f}"]


def churn(eviction: str, cap: int) -> list[str]:
    before, tenth, sizes, rates = _without_a_table(), 5 * cap, [], []
    table = mt.DynamicEmbedding(DIM, max_rows=cap, eviction=eviction)
    for start in range(0, 10 * tenth, tenth):
        started = time.perf_counter()
        train(table, start, start + tenth)
        rates.append(tenth / (time.perf_counter() - started) / 1e6)
        sizes.append((resident_bytes() - before) / 2**20)
    assert (len(table), table.stats()["evicted"]) == (cap, 10 * tenth - cap)
    cells = [f"{sizes[tenth]:,.0f} MiB, {rates[tenth]:.2f}M ids/s" for tenth in (1, 9)]
    return [eviction, *cells, f"{rates[9] / rates[1]:.2f}"]


def admission(min_count: int, recurring: int, visits: int, single: int) -> list[str]:
    """Ids from zero up recur, and the negative ones come once."""
    stream = np.concatenate([np.arange(recurring).repeat(visits), -1 - np.arange(single)])
    np.random.default_rng(0).shuffle(stream)
    table, most = mt.DynamicEmbedding(1, min_count=min_count), 0
    optimizer, counts = (
        mt.optim.SGD(table.parameters()),
        cast(LocalStore, table.rows.store).tables["table"].counts,
    )
    for ids in np.array_split(stream, max(len(stream) // 20_000, 1)):
        table(ids).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        most = max(most, counts.nbytes)
    early = int((table.ids() < 0).sum())
    cells = [f"{recurring:,} x {visits}", f"{len(table) - early:,}", f"{single:,}", f"{early / single:.4%}"]
    return [str(min_count), *cells, f"{most / 2**20:.0f} MiB"]
