import pytest

from monolith_torch.errors import InputError
from monolith_torch.ps.config import ClusterConfig
from monolith_torch.ps.launch.plan import LaunchPlan
from tests.cli.commands import run


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"launcher": "none"}, "need cluster=local"),
        ({"servers": 0}, "cluster.servers=1 or more"),
        ({"workers": 0}, "at least 1"),
        ({"servers": 1.5}, "whole number"),
        ({"transport": "mpi"}, "one of flight, rpc"),
        ({"recovery": "none"}, "one of replay, shard"),
        ({"timeout": "soon"}, "cluster.timeout"),
        ({"role": "server"}, "need cluster=torchrun"),
        ({"launcher": "torchrun", "workers": 2}, "drop cluster.workers"),
        ({"transport": "rpc", "token_file": "token"}, "RPC takes no token"),
        ({"tls_key": "key"}, "needs both"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        ClusterConfig(**{"launcher": "local", "servers": 1} | settings)


def test_a_local_cluster_has_a_token_of_its_own(tmp_path):
    config = ClusterConfig(launcher="local", servers=1)
    first, second = (LaunchPlan.make(config, tmp_path, print).credentials.token for _ in range(2))
    assert len(first) >= 32
    assert first != second
    assert config.transport == "flight"


@pytest.fixture
def torchrun_plan(tmp_path, monkeypatch):
    """Makes the plan of one of two ranks. A plan opens no socket that listens."""

    def make(rank=0, hosts=1, job="job", **settings):
        (tmp_path / job / str(rank)).mkdir(parents=True, exist_ok=True)
        for name, value in {
            "RANK": rank,
            "WORLD_SIZE": 2,
            "LOCAL_WORLD_SIZE": 2 // hosts,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": 1,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_USE_AGENT_STORE": True,
            "TORCHELASTIC_ERROR_FILE": tmp_path / job / str(rank) / "error.json",
        }.items():
            monkeypatch.setenv(name, str(value))
        return LaunchPlan.make(ClusterConfig(launcher="torchrun", servers=1, **settings), tmp_path, print)

    return make


def test_the_ranks_of_one_host_share_a_fresh_token_that_no_other_user_can_read(torchrun_plan, tmp_path):
    first, second = (torchrun_plan(rank).credentials.token for rank in range(2))
    assert len(first) >= 32 and first == second != torchrun_plan(job="next").credentials.token
    assert [path.stat().st_mode & 0o077 for path in tmp_path.rglob("*") if path.is_file()] == [0, 0]


@pytest.mark.parametrize(
    "settings",
    [{"hosts": 2}, {"hosts": 2, "address": "10.0.0.1"}, {"transport": "rpc", "address": "10.0.0.1"}],
)
def test_torchrun_opens_no_server_to_strangers_unless_told_to(torchrun_plan, settings):
    with pytest.raises(InputError, match=r"cluster\.token_file=FILE .* cluster\.insecure=true"):
        torchrun_plan(**settings)
    assert torchrun_plan(**settings, insecure=True).credentials.insecure


def test_rpc_on_loopback_is_one_key_away(torchrun_plan, caplog):
    assert torchrun_plan(transport="rpc").host == "127.0.0.1"
    assert "any user of this host can run code" in caplog.text


def test_torchrun_must_be_the_launcher(tmp_path):
    with pytest.raises(InputError, match="must be started by torchrun"):
        LaunchPlan.make(ClusterConfig(launcher="torchrun", servers=1), tmp_path, print)


@pytest.mark.parametrize("start", ["resume=false", "resume=model", "overwrite=true"])
def test_a_job_that_torchrun_restarts_afresh_must_resume(tmp_path, monkeypatch, capsys, start):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "False")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(SystemExit):
        run("train", "data=synthetic", "cluster=torchrun", f"run_dir={tmp_path}", start)
    assert "needs resume=true" in capsys.readouterr().err
