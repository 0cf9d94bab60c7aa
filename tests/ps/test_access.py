"""Whom a cluster with default settings lets in."""

import dataclasses
import pickle
import subprocess
import sys

import psutil
import pytest
import torch

import monolith_torch as mt
from monolith_torch.ps.config import ClusterConfig
from monolith_torch.ps.launch.plan import LaunchPlan
from monolith_torch.ps.transport.flight import Credentials
from tests.fault_drill import SETTINGS, TRAIN, Drill
from tests.ps.processes import listeners
from tests.ps.servers import calling

WORKER = """
import pickle, sys
from monolith_torch.ps.launch import roles
from monolith_torch.ps.transport import rendezvous
plan = pickle.load(sys.stdin.buffer)
with roles._process_group(plan, rendezvous.Group("workers", plan.attempt_store(), 1, 2, int(sys.argv[1]))):
    print("joined")
"""


def check_that_calls_are_refused(server, *wrong_tokens):
    ((host, port),) = listeners([psutil.Process(server)])
    assert host == "127.0.0.1"
    for token in (None, "wrong", *wrong_tokens):
        with (
            calling([f"{host}:{port}"], Credentials(token)) as caller,
            pytest.raises(mt.InputError, match="refused the token"),
        ):
            caller.call(0, "stats", [])


def test_a_local_cluster_answers_only_its_own_workers():
    table = mt.DynamicEmbedding(2)
    with mt.local_cluster(table, servers=2) as cluster:
        table.assign([1, 2], torch.eye(2))
        assert len(table) == 2
        for server in cluster.pids:
            # The cluster's token is never sent: each server has its own.
            check_that_calls_are_refused(server, cluster._plan.credentials.token)
        assert not listeners([psutil.Process(cluster.pids[0]).parent()])
        assert cluster._plan.folder.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_the_command_refuses_strangers_and_shows_its_token_nowhere(tmp_path):
    with Drill(tmp_path) as drill:
        launcher = psutil.Process(drill.start(*SETTINGS, "cluster=local", command=TRAIN).pid)
        drill.reach("commit")
        servers = [pid for name, pid in drill.pids.items() if name.startswith("server")]
        for server in servers:
            check_that_calls_are_refused(server)
        processes = [launcher, *launcher.children(recursive=True)]
        assert len(listeners(processes)) == len(servers) == 2
        (plan,) = drill.temporary.glob("monolith-torch-*/plan")
        assert plan.parent.stat().st_mode & 0o077 == 0
        token = pickle.loads(plan.read_bytes())[0].credentials.token
        assert token not in str([(each.cmdline(), each.environ()) for each in processes])
        assert drill.finish() == [0]
    assert (drill.run_dir / "settings.yaml").exists()
    assert not any(token.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.slow
def test_workers_refuse_one_with_another_token(tmp_path):
    ours = LaunchPlan.make(
        ClusterConfig(launcher="local", servers=1, workers=2, timeout="2m"), tmp_path, print
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    workers = [subprocess.Popen([sys.executable, "-c", WORKER, index], **pipes) for index in "01"]
    for worker, credentials in zip(workers, (ours.credentials, Credentials("wrong")), strict=True):
        worker.stdin.write(pickle.dumps(dataclasses.replace(ours, credentials=credentials)))
        worker.stdin.flush()
    (printed, error), _ = (worker.communicate() for worker in workers)
    assert b"lacks this cluster's token" in error and not printed
