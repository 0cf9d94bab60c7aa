"""Two hosts, which are network namespaces joined by a cable and to nothing else. This needs root."""

import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest

from scripts.fault_drill import SETTINGS, Drill, Fault, saved_state

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts():
    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    names = [f"monolith-{uuid.uuid4().hex[:8]}" for _ in range(2)]
    with ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.0.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def torchrun(hosts, number, processes):
    options = f"--nnodes 2 --node-rank {number} --nproc-per-node {processes} --master-addr 10.0.0.1"
    launcher = [sys.executable, "-m", "torch.distributed.run", *options.split()]
    return ["ip", "netns", "exec", hosts[number], *launcher, "-m", "monolith_torch", "train"]


@pytest.mark.parametrize(("transport", "recovery"), [("rpc", "replay"), ("flight", "shard")])
def test_a_run_on_two_hosts_outlives_a_server_and_a_worker(tmp_path, hosts, transport, recovery):
    cluster = "cluster=torchrun", f"cluster.transport={transport}", f"cluster.recovery={recovery}"
    with Drill(tmp_path) as drill:
        # The first host has a worker, and the second has a worker and the server.
        for number in range(2):
            drill.start(*SETTINGS, *cluster, "cluster.servers=1", command=torchrun(hosts, number, 1 + number))
        drill.inflict(Fault("the server of rank 2", count=15))
        assert drill.log.count("Started the worker of rank 0") == (2 if recovery == "replay" else 1)
        drill.inflict(Fault("the worker of rank 1", count=10))
        assert drill.finish() == [0, 0]
    assert saved_state(drill.run_dir)["examples"] == 32_000
