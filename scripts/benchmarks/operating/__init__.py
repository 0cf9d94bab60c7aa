"""Online learning that is left alone: the guard, and examples that leave early."""
