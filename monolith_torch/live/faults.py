"""Which process is killed, and when."""

import random
from collections import deque
from collections.abc import Sequence


def plan_faults(count: int, roles: Sequence[str], seconds: float, seed: int) -> deque[tuple[float, str]]:
    """Each role is killed before any is killed again. The last third has no faults, so that leaks show."""
    generator = random.Random(seed)
    victims = [role for _ in range(0, count, len(roles)) for role in generator.sample(roles, len(roles))]
    return deque(((n + generator.random()) / count * seconds * 2 / 3, victims[n]) for n in range(count))
