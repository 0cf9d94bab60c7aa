"""A live run from start to end: history, the loop, traffic, faults and the summary."""

import math
import signal
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError, check_count
from monolith_torch.live.faults import plan_faults
from monolith_torch.live.loop import ROLES, LiveLoop
from monolith_torch.live.traffic import Traffic
from monolith_torch.live.users import Users, begin_world
from monolith_torch.serving.load import load


def run_live(
    *,
    duration: Duration | None = None,
    rate: int = 400,
    faults: int = 0,
    seed: int = 0,
    broker: str | None = None,
    report_every: Duration = "10s",
    usage_file: str | None = None,
    work_dir: str | None = None,
) -> bool:
    """Run the loop and print its reports. This takes over the process's signals for good.

    Args:
        duration: How long the users keep coming, such as `20m`, or null to run until Ctrl-C.
        rate: The number of impressions per second, which is rounded to a multiple of 40.
        faults: How many times a process gets `kill -9`, in the first two thirds of `duration`.
        seed: The random seed of the users, the model and the faults.
        broker: The `host:port` of a Kafka broker that you run, or null to start a small built-in one.
        report_every: The time between two lines of the report.
        usage_file: A local CSV file that gets every sample of memory, open files and disk use.
        work_dir: A new local folder that keeps the run and the logs, or null for a temporary one.

    Returns:
        Whether no request failed while the model server was up, and the guard raised no alarm.

    Raises:
        ChildProcessError: A process of the loop ended although no fault had killed it.
    """
    seconds = math.inf if duration is None else to_seconds(duration, "duration")
    report_seconds = to_seconds(report_every, "report_every")
    _check(seconds, rate, faults, seed, usage_file, work_dir)
    # After a joiner is killed, noida-db hides everything that the next one commits.
    victims = [role for role in ROLES if broker or role != "joiner"]
    if faults and not broker:
        print("The faults spare the joiner. To kill it too, name an Apache Kafka with broker=host:port.")
    torch.set_num_threads(1)
    is_sound = True
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        _on_signals(_interrupt_once)
        folder = Path(work_dir or stack.enter_context(tempfile.TemporaryDirectory())).expanduser().resolve()
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Training on synthetic history. Logs are in {folder}", flush=True)
        world, training = begin_world(folder, seed)
        loop = stack.enter_context(LiveLoop.running(folder, training, broker=broker))
        client = stack.enter_context(closing(loop.connect()))
        users = Users(world, client, stack.enter_context(open_sink(loop.action_log)), load(loop.run_dir))
        traffic = Traffic(loop, client, users)
        print(f"Serving at {loop.url}/docs. Ctrl-C ends the run. The frozen model has seen only history.\n")
        try:
            traffic.run(seconds, rate, plan_faults(faults, victims, seconds, seed), report_seconds)
            traffic.check_served_model()
            print("The server gives the predictions of the trainer's last snapshot.")
        finally:
            _on_signals(signal.SIG_IGN)
            print(f"\n{traffic.summary()}", flush=True)
            if usage_file:
                traffic.usage.to_frame().to_csv(usage_file, index=False)
            is_sound = not (traffic.failed or loop.alarms)
    return is_sound


def _check(
    seconds: float, rate: int, faults: int, seed: int, usage_file: str | None, work_dir: str | None
) -> None:
    check_count("rate", rate)
    for name, value in ("faults", faults), ("seed", seed):
        if value < 0:
            raise InputError(f"{name}={value} must not be negative")
    if faults and math.isinf(seconds):
        raise InputError(f"faults={faults} needs a duration to spread them over, such as duration=20m")
    if usage_file and not Path(usage_file).expanduser().parent.is_dir():
        raise InputError(f"usage_file={usage_file} must be in a local folder that exists")
    if work_dir and ("://" in work_dir or Path(work_dir).expanduser().exists()):
        raise InputError(f"work_dir={work_dir} must be a local folder that does not exist yet")


def _interrupt_once(*_: Any) -> None:
    _on_signals(signal.SIG_IGN)  # a second Ctrl-C would leave processes behind
    raise KeyboardInterrupt


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)
