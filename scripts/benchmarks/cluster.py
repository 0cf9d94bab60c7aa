"""What parameter servers cost: training speed, idle time, memory, and the pause for a snapshot.

GOMP_SPINCOUNT=3000 python -m scripts.benchmarks.cluster [speed] [idle] [sizing] [--scale 1.0]

The variable is what `cluster=local` gives its workers. tests/fault_drill.py measures recovery.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch

import monolith_torch as mt
from monolith_torch.table.archive import RowFile
from scripts.benchmarks.speed.timing import seconds_of
from tests.criteo_file import write_criteo_file

TRANSPORTS = ("rpc", "flight")
NETWORKS = {4096: (256, 128), 1024: (64, 32)}  # by batch size; the second is the default
ROUNDS = 5
SIZING_DIM = 32


def speed(folder: Path, scale: float) -> None:
    """One model in this process and one on a server train on the same slices, in turn."""
    write_criteo_file(path := folder / "train.txt", int(480_000 * scale))
    slices = mt.data.criteo(path).slices(1 + ROUNDS)
    print("| Batch, hidden layers | Transport | In process | On a server | Ratio (least to most) |")
    for batch_size, hidden in NETWORKS.items():
        for transport in TRANSPORTS:
            models = [mt.models.DeepFM(slices[0].features, 16, hidden=hidden) for _ in range(2)]
            with mt.local_cluster(models[1], transport=transport):
                trainers = [mt.Trainer(model, batch_size=batch_size, progress=False) for model in models]
                seconds = np.array([[seconds_of(each.fit, part) for each in trainers] for part in slices])[1:]
            here, there = np.median(len(slices[1]) / seconds, axis=0)
            ratios = seconds[:, 0] / seconds[:, 1]
            print(
                f"| {batch_size}, {hidden} | {transport} | {here:,.0f} | {there:,.0f} | "
                f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) |"
            )


def idle(_: Path, scale: float) -> None:
    for transport in TRANSPORTS:
        table = mt.DynamicEmbedding(16)
        with mt.local_cluster(table, transport=transport) as cluster:
            table(torch.arange(100_000))
            server = psutil.Process(cluster.pids[0])
            processes = server, server.parent()
            for process in processes:
                process.cpu_percent()
            time.sleep(20 * scale)
            own, supervisor = (process.cpu_percent() for process in processes)
        print(f"{transport}: an idle server uses {own:.1f}% of a core, and its supervisor {supervisor:.1f}%")


def sizing(folder: Path, scale: float) -> None:
    """One server with one large Adagrad table. Each step has 100,000 distinct ids."""
    rows, step, table = int(8_000_000 * scale), 100_000, mt.DynamicEmbedding(SIZING_DIM)
    optimizer = mt.optim.Adagrad(mt.sparse_parameters(table))
    random = np.random.default_rng(0)

    def train(ids: np.ndarray) -> None:
        for part in torch.from_numpy(ids).split(step):
            optimizer.zero_grad()
            table(part).sum().backward()
            optimizer.step()

    with mt.local_cluster(table) as cluster:
        server, store = psutil.Process(cluster.pids[0]), table.rows.store
        train(np.arange(rows))
        ids, busy = random.permutation(rows)[: rows // 2], sum(server.cpu_times()[:2])
        train(ids)
        busy = sum(server.cpu_times()[:2]) - busy
        size = table.stats()["bytes"]
        print(f"{rows:,} rows of {SIZING_DIM} floats: {size / rows:.0f} bytes each")
        print(f"the server holds {(server.memory_info().rss - size) / 1e6:,.0f} MB besides")
        print(f"pull and push: {len(ids) / busy:,.0f} ids for each second of the server's CPU time")

        files: list[RowFile] = []
        for name, changed in (("full", rows), ("incremental", rows // 20)):
            train(ids[: changed if files else 0])
            len(table)  # this waits for the last push
            held = server.memory_info().rss
            _forget_peak(server)
            pause = seconds_of(store.stage, "benchmark", name, not files, None)
            upload = seconds_of(lambda: files.extend(store.upload("benchmark", str(folder))))
            print(
                f"{name} snapshot of {changed:,} rows, {files[-1].size / 1e6:,.0f} MB: pause {pause:.3f} s, "
                f"writing and upload {upload:.2f} s, {(_peak(server) - held) / 1e6:,.0f} MB more memory"
            )
        table.remove(np.arange(rows))
        seconds = seconds_of(store.verify, str(folder), files) + seconds_of(store.restore, str(folder), files)
        print(f"checking and restoring both: {seconds:.2f} s")
        table.remove(np.arange(rows))  # or they would be copied back


def _forget_peak(process: psutil.Process) -> None:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")


def _peak(process: psutil.Process) -> int:
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def main() -> None:
    parts = {part.__name__: part for part in (speed, idle, sizing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--scale", type=float, default=1.0)
    options = parser.parse_args()
    for name in options.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), options.scale)


if __name__ == "__main__":
    main()
