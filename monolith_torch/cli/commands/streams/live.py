"""Run the whole loop on this machine with simulated users, and compare the served model with a frozen one.

monolith-torch live
monolith-torch live duration=20m faults=15 rate=200 broker=127.0.0.1:9092
"""

import sys
from dataclasses import dataclass
from importlib import import_module

from monolith_torch.cli.settings import Section
from monolith_torch.extras import needs_extra

# Most are used only by the loop's other processes, which would fail much later and name another extra.
_NEEDED = ("noida_db", "kafka", "rocksdict", "orjson", "prometheus_client", "fastapi", "httptools", "uvicorn")


@dataclass
class LiveConfig(Section, of="live/run.py:run_live"):
    """The length, the traffic and the faults of a live run."""


def run(config: LiveConfig) -> None:
    with needs_extra("live", "the live loop"):
        for name in _NEEDED:
            import_module(name)
    from monolith_torch.live.run import run_live

    if not run_live(**config.arguments()):
        sys.exit(1)
