"""`train cluster=local`, as a user runs it."""

import json
import os
import signal

import psutil
import pytest

from monolith_torch.checkpoint.snapshots import require_snapshot
from tests.fault_drill import SETTINGS, Drill, Fault
from tests.ps.processes import has_ended, listening_addresses
from tests.waiting import wait_until

EXAMPLES = 32_000
CLUSTER = ("cluster=local", *SETTINGS)


@pytest.fixture
def drill(tmp_path):
    with Drill(tmp_path) as drill:
        yield drill


def started(drill, *settings):
    """The launcher and all its processes, once training is under way."""
    launcher = drill.start(*CLUSTER, *settings)
    drill.reach("step", 3)
    return launcher, psutil.Process(launcher.pid).children(recursive=True)


def metrics(drill):
    return json.loads((drill.run_dir / "metrics.json").read_text())


@pytest.mark.slow
def test_ctrl_c_saves_and_another_cluster_finishes_the_run_through_a_death(drill):
    launcher, processes = started(drill, "cluster.workers=2", "snapshot_every=null")
    assert len(processes) == 5
    assert listening_addresses(processes) == {"127.0.0.1"}
    os.killpg(launcher.pid, signal.SIGINT)
    assert drill.finish() == [130]
    assert all(map(has_ended, processes))
    assert 3 * 512 <= require_snapshot(drill.run_dir).summary["examples"] < EXAMPLES
    assert "Traceback" not in drill.log

    # Three workers get parts of unequal length.
    drill.start(*CLUSTER, "cluster.workers=3", "cluster.servers=1", "cluster.transport=rpc", "resume=true")
    drill.inflict(Fault("worker 2", count=8))
    assert drill.finish() == [130, 0]
    assert metrics(drill)["examples"] == EXAMPLES
    assert "Returning to the last snapshot: worker 2" in drill.log


@pytest.mark.slow
def test_sigterm_saves_a_snapshot(drill):
    launcher, processes = started(drill, "snapshot_every=null", "data.rows=400000")
    launcher.terminate()
    assert drill.finish() == [130]
    assert all(map(has_ended, processes))
    assert 3 <= require_snapshot(drill.run_dir).step < 1250


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["launcher", "supervisor"])
def test_a_killed_launcher_or_supervisor_leaves_nothing_behind(drill, victim):
    launcher, processes = started(drill)
    (launcher if victim == "launcher" else processes[0]).kill()
    wait_until(lambda: all(map(has_ended, processes)) and launcher.poll() is not None)
    assert not list(drill.temporary.glob("monolith-torch-*"))
    assert ("supervisor was killed by signal 9" in drill.log) == (victim == "supervisor")


@pytest.mark.slow
def test_bad_input_is_one_line_and_is_not_tried_again(drill):
    drill.start(*CLUSTER, "cluster.workers=2", "table.max_rows=1")
    assert drill.finish() == [1]
    assert drill.log.count("Started worker 0") == 1
    assert drill.log.splitlines()[-1].startswith(
        "error: table 'user_id': max_rows=1 is less than one for each"
    )


@pytest.mark.slow
def test_overwrite_survives_a_restart_and_restarts_have_a_limit(drill):
    drill.start(*CLUSTER, "overwrite=true", "cluster.max_restarts=1")
    drill.inflict(Fault("server 0", "stage", count=2))
    assert "Resumed at step" in drill.log
    os.kill(drill.pids["server 1"], signal.SIGKILL)
    assert drill.finish() == [1]
    assert "was killed by signal 9, after cluster.max_restarts=1" in drill.log
