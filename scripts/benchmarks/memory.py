"""What a table costs in memory, as the operating system counts it. It needs Linux and 2 GB."""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import cast

import numpy as np
import torch

import monolith_torch as mt
from monolith_torch.data.sampling import scramble
from monolith_torch.table.local_store import LocalStore

DIM = 16
BATCH = 4000
ROW_BYTES = 2 * 4 * DIM  # the weights, and Adagrad's sums


def resident_bytes(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def train(table: mt.DynamicEmbedding, start: int, stop: int) -> None:
    """Every id of every step is new."""
    optimizer = mt.optim.Adagrad(table.parameters())
    for first in range(start, stop, BATCH):
        table(scramble(np.arange(first, min(first + BATCH, stop)), 0)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def start_measuring() -> int:
    """Load the kernels, forget the peak so far, and return what the process holds without a table."""
    torch.set_num_threads(1)
    train(mt.DynamicEmbedding(DIM, max_rows=BATCH), 0, 4 * BATCH)
    Path("/proc/self/clear_refs").write_text("5")
    return resident_bytes()


def growth(rows: int) -> str:
    before = start_measuring()
    train(table := mt.DynamicEmbedding(DIM), 0, rows)
    final, peak = resident_bytes() - before, resident_bytes("VmHWM") - before
    assert len(table) == rows
    overheads = [f"{size / rows - ROW_BYTES:.1f}" for size in (final, table.stats()["bytes"])]
    return f"| {rows:,} | {final / 2**20:,.0f} MiB | {' | '.join(overheads)} | {peak / final:.2f} |"


def churn(eviction: str, cap: int) -> str:
    before, tenth, sizes, rates = start_measuring(), 5 * cap, [], []
    table = mt.DynamicEmbedding(DIM, max_rows=cap, eviction=eviction)
    for start in range(0, 10 * tenth, tenth):
        started = time.perf_counter()
        train(table, start, start + tenth)
        rates.append(tenth / (time.perf_counter() - started) / 1e6)
        sizes.append((resident_bytes() - before) / 2**20)
    assert (len(table), table.stats()["evicted"]) == (cap, 10 * tenth - cap)
    cells = [f"{sizes[tenth]:,.0f} MiB, {rates[tenth]:.2f}M ids/s" for tenth in (1, 9)]
    return f"| {eviction} | {' | '.join(cells)} | {rates[9] / rates[1]:.2f} |"


def admission(min_count: int, recurring: int, visits: int, single: int) -> str:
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
    return f"| {min_count} | {' | '.join(cells)} | {most / 2**20:.0f} MiB |"


def in_a_new_process(measure: Callable[..., str], *arguments: object) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(pool.submit(measure, *arguments).result(), flush=True)


def print_header(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n|{' --- |' * len(names)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the cap, and the smallest table")
    rows = parser.parse_args().rows
    print_header("Rows", "Resident", "Extra bytes an id", "The same by `stats()`", "Peak over final")
    for multiple in (1, 3, 10):
        in_a_new_process(growth, multiple * rows)
    print_header("Eviction", "Second tenth", "Last tenth", "Speed, last over second")
    for eviction in ("lru", "lfu"):
        in_a_new_process(churn, eviction, rows)
    print_header("`min_count`", "Ids that recur", "With a row", "Ids that come once", "With a row", "Memory")
    for min_count in (2, 3, 5):
        in_a_new_process(admission, min_count, 4 * rows, 5, 4 * rows)
    in_a_new_process(admission, 20, rows // 2, 20, rows // 2)
    in_a_new_process(admission, 2, 0, 0, 70 * rows)


if __name__ == "__main__":
    main()
