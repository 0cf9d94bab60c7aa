"""The names under which tables and weights are stored."""


def uncompiled(path: str) -> str:
    """Without the steps that `torch.compile`'s wrapper adds. Files of format 1 may have them."""
    return ".".join(step for step in path.split(".") if step != "_orig_mod")
