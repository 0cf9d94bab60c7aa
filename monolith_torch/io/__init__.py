"""Local and remote files: atomic writes, retries, and the translation of each back end's errors to ours."""

from monolith_torch.io.backends import is_hidden
from monolith_torch.io.failures import retrying_until
from monolith_torch.io.path import Location, StoragePath, final_name, is_draft, temporary_file
from monolith_torch.io.streams import Reader

__all__ = [
    "Location",
    "Reader",
    "StoragePath",
    "final_name",
    "is_draft",
    "is_hidden",
    "retrying_until",
    "temporary_file",
]
