"""What `simulate`, `join`, `dump` and an online `train` say when they cannot work."""

import pytest

from monolith_torch.live.service import free_port
from tests.streaming.jobs import call
from tests.streaming.tally import tallying

COMMANDS = pytest.mark.parametrize("command", ["simulate", "join", "dump", "train"])


def error_of(command, broker, folder, capsys, more):
    logs = {"feature_log": f"kafka://{broker}/absent", "action_log": f"kafka://{broker}/absent-too"}
    settings = {
        "simulate": logs | {"data": "synthetic", "data.rows": 10},
        "join": logs | {"output": f"kafka://{broker}/absent-as-well"},
        "dump": {"input": logs["feature_log"], "output": folder},
        "train": tallying(folder) | {"schedule": "online", "schedule.stream": logs["feature_log"]},
    }
    with pytest.raises(SystemExit, match="1"):
        call(command, settings[command] | more)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: kafka://{broker}/absent")
    return line


@COMMANDS
def test_a_missing_topic(command, kafka_broker, tmp_path, capsys):
    assert "there is no such topic" in error_of(command, kafka_broker, tmp_path, capsys, {})


@COMMANDS
def test_an_unreachable_broker(command, tmp_path, capsys):
    broker, impatient = f"127.0.0.1:{free_port()}", {"kafka.bootstrap_timeout_ms": 100}
    assert "no broker answered" in error_of(command, broker, tmp_path, capsys, impatient)
