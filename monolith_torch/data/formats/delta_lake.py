"""The files that make the latest version of a Delta Lake table, by its transaction log."""

import json
import re
import tempfile
from pathlib import Path

from pyarrow.fs import LocalFileSystem

from monolith_torch.errors import InputError, first_line
from monolith_torch.extras import needs_extra
from monolith_torch.io import StoragePath

LOG = "_delta_log"


def live_files(table: StoragePath) -> list[str]:
    """Relative to the table's folder. A table whose rows are not just those of whole files is refused."""
    with needs_extra("delta", f"the Delta Lake table {table}"):
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError

    # The library reads a copy, since its own clients have neither our file systems nor our retries.
    with tempfile.TemporaryDirectory() as copy:
        try:
            _copy_log(table / LOG, Path(copy, LOG))
            files = DeltaTable(copy).to_pyarrow_dataset(filesystem=LocalFileSystem()).files
        except (DeltaError, json.JSONDecodeError) as error:
            cause = first_line(error).replace(copy, str(table)).partition(" but ")[0]
            raise _unreadable(table, cause) from error
    if any(re.match(r"/|\w+:/", name) for name in files):
        raise _unreadable(table, "it has files outside its folder")
    return files


def _copy_log(log: StoragePath, copy: Path) -> None:
    """From the last checkpoint on."""
    pointer = log / "_last_checkpoint"
    start = json.loads(pointer.read_bytes()).get("version", 0) if pointer.exists() else 0
    copy.mkdir()
    for name in log.entries():
        if name[:20].isdigit() and int(name[:20]) >= start:
            (copy / name).write_bytes((log / name).read_bytes())


def _unreadable(table: StoragePath, cause: str) -> InputError:
    return InputError(f"the Delta Lake table {table} cannot be read ({cause}): export it as plain Parquet")
