"""Reloading without two copies in memory: the rows being served move to the disk, and answer from there."""

import logging

from monolith_torch.checkpoint.versions.rows import ReplicaStore

logger = logging.getLogger(__name__)

LEAST_BYTES = 32 << 20  # smaller models are simply kept in memory twice


class DiskSpill:
    """For one reload. Nothing moves until new rows arrive, so a damaged file costs the old rows nothing."""

    def __init__(self, served: ReplicaStore | None) -> None:
        self._served, self._has_moved = served, False

    def make_room(self) -> None:
        """Call it as each piece of the new rows arrives."""
        if self._served and not self._has_moved and self._served.nbytes < LEAST_BYTES:
            self._served = None
        if self._served is None:
            return
        if not self._has_moved:
            self._has_moved = True
            try:
                self._served.move_rows(to_disk=True)
            except OSError as error:
                logger.warning("This reload needs memory for two copies of the rows: %s.", error)
        self._served.unmap_pages()

    def undo(self) -> None:
        """Move the served rows back to memory, after a reload that failed or found nothing."""
        if self._served and self._has_moved:
            self._served.move_rows(to_disk=False)
