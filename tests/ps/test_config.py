import pytest

from monolith_torch.errors import InputError
from monolith_torch.ps.config import ClusterConfig
from monolith_torch.ps.plan import Plan
from tests.cli.commands import run


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"launcher": "none"}, "need cluster=local"),
        ({"servers": 0}, "cluster.servers=1 or more"),
        ({"workers": 0}, "at least 1"),
        ({"servers": 1.5}, "whole number"),
        ({"transport": "mpi"}, "one of rpc, flight"),
        ({"recovery": "none"}, "one of replay, shard"),
        ({"timeout": "soon"}, "cluster.timeout"),
        ({"role": "server"}, "need cluster=torchrun"),
        ({"launcher": "torchrun", "workers": 2}, "drop cluster.workers"),
        ({"token_file": "token"}, "RPC takes no token"),
        ({"transport": "flight", "tls_key": "key"}, "needs both"),
    ],
)
def test_a_bad_setting_is_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        ClusterConfig(**{"launcher": "local", "servers": 1} | settings)


def test_a_local_cluster_has_a_token_of_its_own(tmp_path):
    config = ClusterConfig(launcher="local", servers=1, transport="flight")
    first, second = (Plan.make(config, tmp_path, print).credentials.token for _ in range(2))
    assert len(first) >= 32
    assert first != second


def test_torchrun_must_be_the_launcher(tmp_path):
    with pytest.raises(InputError, match="must be started by torchrun"):
        Plan.make(ClusterConfig(launcher="torchrun", servers=1), tmp_path, print)


@pytest.mark.parametrize("start", ["resume=false", "resume=model", "overwrite=true"])
def test_a_job_that_torchrun_restarts_afresh_must_resume(tmp_path, monkeypatch, capsys, start):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "False")
    monkeypatch.setenv("TORCHELASTIC_MAX_RESTARTS", "3")
    with pytest.raises(SystemExit):
        run("train", "data=synthetic", "cluster=torchrun", f"run_dir={tmp_path}", start)
    assert "needs resume=true" in capsys.readouterr().err
