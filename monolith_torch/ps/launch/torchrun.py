"""What torchrun tells each of its processes, and the store in which they meet."""

import functools
import os
import secrets
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from monolith_torch.errors import InputError, first_line
from monolith_torch.io import StoragePath
from monolith_torch.ps.transport.interface import PeerLostError

if TYPE_CHECKING:
    from torch.distributed import Store


def variable(name: str) -> str:
    if name not in os.environ:
        raise InputError("cluster=torchrun must be started by torchrun")
    return os.environ[name]


def store_address() -> tuple[str, int]:
    return variable("MASTER_ADDR"), int(variable("MASTER_PORT"))


def shares_its_store() -> bool:
    """Whether ranks use torchrun's own store. If so, a later host cannot join: it is never told where."""
    return variable("TORCHELASTIC_USE_AGENT_STORE") == "True"


def restarts_afresh() -> bool:
    """Whether it may start this job again with a new store, and so with no sign that the run has begun."""
    return not shares_its_store() and int(variable("TORCHELASTIC_MAX_RESTARTS")) > 0


def host_token() -> str | None:
    """A fresh token, the same for all ranks of this host. Anyone can read the store, so a file holds it."""
    if not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return None
    # torchrun makes a private folder for each start, with one in it for each rank.
    path = StoragePath(Path(error_file).parents[1] / "monolith-torch.token")
    return path.claim(secrets.token_hex().encode(), private=True).decode()  # the first rank's stands


@functools.cache  # it stays open for all jobs of a multirun
def open_store(timeout: float) -> "Store":
    """Opens a store in place of torchrun's. Rank 0 hosts it, and the others wait until it does."""
    import torch.distributed as dist

    (host, port), is_first = store_address(), variable("RANK") == "0"
    try:
        return dist.TCPStore(
            host, port, is_master=is_first, timeout=timedelta(seconds=timeout), wait_for_workers=False
        )
    except dist.DistError as error:
        raise store_lost(error) from None


def store_lost(error: Exception) -> PeerLostError:
    host, port = store_address()
    return PeerLostError(
        f"rank 0's store at {host}:{port} does not answer, so its host is lost or its job has ended "
        f"({first_line(error)}). The run's snapshots are intact, and resume=true continues from the last"
    )
