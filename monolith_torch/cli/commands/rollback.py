"""Take a run's servers, and its trainer, back to an earlier version.

monolith-torch rollback run_dir=runs/a to=41 skip=true
"""

from dataclasses import dataclass

from monolith_torch.cli.settings import Section


@dataclass
class RollbackConfig(Section, of="checkpoint/versions/orders.py:rollback"):
    pass


def run(config: RollbackConfig) -> None:
    from monolith_torch.checkpoint.versions.orders import rollback

    number = rollback(**config.arguments())
    print(f"The servers go back to version {number}. So does the trainer, now or when it is resumed.")
