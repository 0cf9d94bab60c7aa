"""Run the whole loop on this machine, with synthetic users, and compare what is served with a frozen model.

python -m scripts.live [--duration 20m] [--faults 15]
"""

import argparse
import math
import signal
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

import monolith_torch as mt
from monolith_torch.data.kafka.sink import open_sink
from monolith_torch.durations import to_seconds
from monolith_torch.live.faults import plan_faults
from monolith_torch.live.loop import LiveLoop
from monolith_torch.live.session import Session
from monolith_torch.live.users import Users, begin_world


def parse_arguments() -> argparse.Namespace:
    def duration(text: str) -> float:
        return to_seconds(text, "it")

    parser = argparse.ArgumentParser("python -m scripts.live", description=__doc__.splitlines()[0])
    parser.add_argument("--duration", type=duration, default=math.inf, help="such as 20m; or until Ctrl-C")
    parser.add_argument("--rate", type=int, default=400, help="impressions a second")
    parser.add_argument("--faults", type=int, default=0, help="how many processes get kill -9; needs Java")
    parser.add_argument("--seed", type=int, default=0, help="of the users, the model and the faults")
    parser.add_argument("--report-every", type=duration, default=10.0)
    parser.add_argument("--usage", type=Path, help="a CSV file for each sample of memory, files and disk")
    parser.add_argument("--keep", type=Path, help="a new folder to work in, and to leave the logs in")
    arguments = parser.parse_args()
    if arguments.faults and math.isinf(arguments.duration):
        parser.error("--faults needs a --duration to spread them over")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists already")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(1)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        _on_signals(_interrupt_once)
        folder = (arguments.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        print(f"Training on synthetic history. Logs are in {folder}", flush=True)
        world, training = begin_world(folder, arguments.seed)
        # After a killed joiner, noida-db hides all that the next one commits.
        loop = stack.enter_context(LiveLoop.running(folder, training, apache_kafka=bool(arguments.faults)))
        client = stack.enter_context(closing(loop.connect()))
        users = Users(world, client, stack.enter_context(open_sink(loop.action_log)), mt.load(loop.run_dir))
        session = Session(loop, client, users, folder)
        print(f"Serving at {loop.url}/docs until Ctrl-C. The frozen model has seen only history.\n")
        try:
            faults = plan_faults(arguments.faults, arguments.duration, arguments.seed)
            session.run(arguments.duration, arguments.rate, faults, arguments.report_every)
            session.check_served_model()
            print("The server gives the predictions of the trainer's last snapshot.")
        finally:
            _on_signals(signal.SIG_IGN)
            print(f"\n{session.summary()}", flush=True)
            if arguments.usage:
                session.usage.to_frame().to_csv(arguments.usage, index=False)
        sys.exit(1 if session.failed or loop.alarms else 0)


def _interrupt_once(*_: Any) -> None:
    _on_signals(signal.SIG_IGN)  # a second Ctrl-C would leave processes behind
    raise KeyboardInterrupt


def _on_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handler)


if __name__ == "__main__":
    main()
