"""The names under which tables and weights are stored."""


def uncompiled(path: str) -> str:
    """Removes the `_orig_mod` that `torch.compile` adds to a path. Files of format 1 may have it."""
    return ".".join(step for step in path.split(".") if step != "_orig_mod")
