"""End a hold: serve the run's newest model, and take the data as it is now for normal.

monolith-torch promote run_dir=runs/a
"""

from dataclasses import dataclass

from monolith_torch.cli.settings import Section


@dataclass
class PromoteConfig(Section, of="checkpoint/versions/orders.py:promote"):
    pass


def run(config: PromoteConfig) -> None:
    from monolith_torch.checkpoint.versions.orders import promote

    promote(**config.arguments())
    print("The hold has ended, and the servers follow the run again.")
