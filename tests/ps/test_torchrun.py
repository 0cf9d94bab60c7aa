"""Hosts, which are network namespaces joined to each other and to nothing else. This needs root."""

import signal
import subprocess
import sys
import uuid
from contextlib import ExitStack, suppress

import psutil
import pytest

from monolith_torch.checkpoint.snapshots import require_snapshot
from tests.fault_drill import SETTINGS, Drill, Fault, saved_state
from tests.ps.processes import has_ended
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

RENDEZVOUS = """
import signal, torch.distributed as dist
store = dist.TCPStore("10.0.0.1", 29400, is_master=True, wait_for_workers=False)
signal.pause()
"""


@pytest.fixture
def hosts():
    """The commands that run a program on the hosts 10.0.0.1 to 10.0.0.4."""

    def ip(arguments):
        subprocess.run(["ip", *arguments.split()], check=True)

    switch, *names = [f"monolith-{uuid.uuid4().hex[:8]}" for _ in range(5)]
    with ExitStack() as stack:
        for name in (switch, *names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add switch up type bridge")
        for number, name in enumerate(names, 1):
            ip(f"-n {name} link add cable type veth peer name port{number} netns {switch}")
            ip(f"-n {switch} link set port{number} master switch up")
            ip(f"-n {name} address add 10.0.0.{number}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names]


@pytest.fixture
def drill(tmp_path, hosts):
    with Drill(tmp_path) as drill:
        yield drill


def torchrun(host, options):
    return [
        *host,
        sys.executable,
        "-m",
        "torch.distributed.run",
        *options.split(),
        "-m",
        "monolith_torch",
        "train",
    ]


def token_for(drill):
    if not (path := drill.folder / "token").exists():
        path.touch(0o600)
        path.write_text("a-secret")
    return f"cluster.token_file={path}"


def start_fixed(drill, hosts, number, processes, *settings, options=""):
    options += f" --nnodes 2 --node-rank {number} --nproc-per-node {processes} --master-addr 10.0.0.1"
    access = "cluster.insecure=true" if "cluster.transport=rpc" in settings else token_for(drill)
    cluster = "cluster=torchrun", "cluster.servers=1", access
    return drill.start(*SETTINGS, *cluster, *settings, command=torchrun(hosts[number], options))


def start_elastic(drill, hosts, number, role):
    options = (
        "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint 10.0.0.1 --rdzv-conf is_host=0,read_timeout=300 "
        f"--local-addr 10.0.0.{number + 1} --max-restarts 3"
    )
    command = torchrun([*hosts[number], "env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"], options)
    cluster = "cluster=torchrun", f"cluster.role={role}", token_for(drill)
    return drill.start(*SETTINGS, *cluster, "resume=true", command=command)


def lose(launcher):
    for process in [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(("transport", "recovery"), [("rpc", "replay"), ("flight", "shard")])
def test_a_run_on_two_hosts_outlives_a_server_and_a_worker(drill, hosts, transport, recovery):
    # The first host has a worker, and the second has a worker and the server.
    for number in range(2):
        start_fixed(
            drill, hosts, number, 1 + number, f"cluster.transport={transport}", f"cluster.recovery={recovery}"
        )
    drill.inflict(Fault("the server of rank 2", count=15))
    assert drill.log.count("Started the worker of rank 0") == (2 if recovery == "replay" else 1)
    drill.inflict(Fault("the worker of rank 1", count=10))
    assert drill.finish() == [0, 0]
    assert saved_state(drill.run_dir)["examples"] == 32_000


@pytest.mark.parametrize("how", ["lost", "told to stop"])
def test_with_the_rendezvous_elsewhere_even_rank_0s_host_is_replaced(drill, hosts, how):
    with subprocess.Popen([*hosts[0], sys.executable, "-c", RENDEZVOUS]) as rendezvous:
        try:
            first = start_elastic(drill, hosts, 1, "worker")
            start_elastic(drill, hosts, 2, "server")
            drill.reach("commit", 2)
            assert "Started the worker of rank 0" in drill.log
            if how == "lost":
                lose(first)
            else:
                first.terminate()
            start_elastic(drill, hosts, 3, "worker")
            assert drill.finish()[1:] == [0, 0], drill.log
        finally:
            rendezvous.kill()
    assert "Resumed at step" in drill.log
    assert saved_state(drill.run_dir)["examples"] == 32_000


def test_a_job_ends_with_the_host_of_its_rendezvous_and_says_so(drill, hosts):
    first = start_fixed(drill, hosts, 0, 1)
    start_fixed(drill, hosts, 1, 1)
    drill.reach("commit", 2)
    lose(first)
    assert drill.finish() == [-signal.SIGKILL, 1]
    assert "error: rank 0's store at 10.0.0.1:29500 does not answer" in drill.log
    assert require_snapshot(drill.run_dir).step >= 6


def test_a_snapshot_that_outlasts_torchruns_patience_costs_only_itself(drill, hosts):
    options = "--nnodes 1 --nproc-per-node 2 --master-addr 10.0.0.1 --shutdown-timeout 1"
    launcher = drill.start(
        *SETTINGS, "cluster=torchrun", "cluster.servers=1", command=torchrun(hosts[0], options)
    )
    drill.reach("upload", 2)  # and the drill holds that snapshot's commit
    processes = psutil.Process(launcher.pid).children(recursive=True)
    launcher.terminate()
    wait_until(lambda: launcher.poll() is not None and all(map(has_ended, processes)))
    assert "forcefully exiting" in drill.log
    assert saved_state(drill.run_dir)["examples"] == 6 * 256
