"""Imports of optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager

from monolith_torch.errors import MissingExtraError


@contextmanager
def needs_extra(extra: str, subject: str = "this") -> Iterator[None]:
    """Turn a failed import in the block into an error that names the extra to install."""
    try:
        yield
    except MissingExtraError:
        raise
    except ImportError as error:
        raise missing_extra(extra, subject, str(error)) from error


def missing_extra(extra: str, subject: str, cause: str) -> MissingExtraError:
    return MissingExtraError(
        f"{subject} needs the '{extra}' extra ({cause}): run pip install '.[{extra}]' in a clone of "
        "monolith_torch, or add the extra to the wheel's name in the same way"
    )
