"""Who is killed, and when."""

import random
from collections import deque

from monolith_torch.live.loop import ROLES


def plan_faults(count: int, seconds: float, seed: int) -> deque[tuple[float, str]]:
    """Each role is killed before any is killed again. The last third is left alone, for leaks to show."""
    chance = random.Random(seed)
    victims = [role for _ in range(0, count, len(ROLES)) for role in chance.sample(ROLES, len(ROLES))]
    return deque(((n + chance.random()) / count * seconds * 2 / 3, victims[n]) for n in range(count))
