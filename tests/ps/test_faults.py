"""Seeded kills. `python -m tests.fault_drill` makes any number more."""

import re
import signal

import pytest

from monolith_torch.checkpoint.snapshots import require_snapshot
from tests.fault_drill import Fault, run_with, saved_state, seeded_faults

pytestmark = pytest.mark.slow

VICTIMS = ("server 0", "server 1", "worker 0")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    run_with([], folder := tmp_path_factory.mktemp("calm"))
    for table in require_snapshot(folder / "run").summary["tables"].values():
        assert table["refused"] and table["evicted"] + table["expired"]
    return saved_state(folder / "run")


@pytest.mark.parametrize(("transport", "seed"), [("rpc", 0), ("flight", 1)])
def test_replay_ends_exactly_as_an_undisturbed_run(tmp_path, undisturbed, transport, seed):
    faults = [*seeded_faults(seed, 10, VICTIMS), Fault("server 1", signal=signal.SIGSTOP)]
    log = run_with(faults, tmp_path, f"cluster.transport={transport}")
    assert log.count("Returning to the last snapshot") == 11
    assert "no snapshot yet" in log
    assert "was stopped, and has been killed" in log
    assert saved_state(tmp_path / "run") == undisturbed


@pytest.mark.parametrize(("transport", "seed"), [("rpc", 2), ("flight", 3)])
def test_shard_recovery_replaces_servers_while_the_workers_carry_on(tmp_path, transport, seed):
    faults = [*seeded_faults(seed, 3, VICTIMS[:2]), Fault("server 0", signal=signal.SIGSTOP)]
    settings = (
        "cluster.recovery=shard",
        "cluster.workers=2",
        "batch_size=128",
        f"cluster.transport={transport}",
    )
    log = run_with(faults, tmp_path, *settings)
    assert log.count("Started worker 0") == 1
    assert len(re.findall(r"Server \d .*: \d+ updates from \d+ pushes were lost", log)) == 4
    assert saved_state(tmp_path / "run")["examples"] == 32_000
