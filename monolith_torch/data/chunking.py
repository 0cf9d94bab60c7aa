"""Dividing a data set among workers in full batches, and resuming from a position."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from monolith_torch.cores import map_heavy_ahead
from monolith_torch.data.blocks import Window
from monolith_torch.data.source import BatchSize, Chunk, Position, Share, size_after
from monolith_torch.errors import InputError

# A split is what one worker reads and one entry of a position counts. Splits depend on the data alone.
# There are at least this many, unless they would be tiny.
_SPLITS = 64
_SMALLEST_SPLIT = 32


def check_batch_size(batch_size: BatchSize) -> None:
    if size_after(batch_size, 0) < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}")


def unread_splits(
    windows: Iterable[Window],
    rows: int,
    position: Position,
    share: Share,
    encode: Callable[[Window], pa.Table],
) -> Iterator[tuple[str, int, pa.Table]]:
    """Yield the name, the count of rows already read and the remaining examples of each split of `share`."""
    unread = defaultdict(list)
    for name, window, part in itertools.islice(_splits(windows, rows), share.index, None, share.count):
        if (done := position.get(name, 0)) < len(part):
            unread[window].append((name, done, part[done:]))
    encoded = map_heavy_ahead(encode, unread, lambda window: window.is_light)
    for examples, splits in zip(encoded, unread.values(), strict=True):
        for name, done, rest in splits:
            yield name, done, examples.slice(rest.start, len(rest))


def read_spans(windows: Iterable[Window], rows: int, position: Position, before: Position) -> Iterator[range]:
    """The rows of the blocks that lie between two positions."""
    for name, window, part in _splits(windows, rows):
        if read := part[before.get(name, 0) : position.get(name, 0)]:
            yield window.rows[read.start : read.stop]


def _splits(windows: Iterable[Window], rows: int) -> Iterator[tuple[str, Window, range]]:
    size, numbers = max(_SMALLEST_SPLIT, -(-rows // _SPLITS)), itertools.count()
    for window in windows:
        for start in range(0, len(window), size):
            yield f"split {next(numbers)}", window, range(len(window))[start : start + size]


def full_chunks(splits: Iterable[tuple[str, int, pa.Table]], batch_size: BatchSize) -> Iterator[Chunk]:
    """Regroup the splits into chunks of `batch_size`, each with the position that it reaches."""
    parts: list[pa.Table] = []
    position: dict[str, int] = {}
    given, room = 0, size_after(batch_size, 0)
    for name, done, examples in splits:
        taken = 0
        while taken < len(examples):
            parts.append(examples.slice(taken, room))
            taken, room = taken + len(parts[-1]), room - len(parts[-1])
            position[name] = done + taken
            if room == 0:
                yield Chunk(joined := end_to_end(parts), position)
                given += len(joined)
                parts, position, room = [], {}, size_after(batch_size, given)
    if parts:
        yield Chunk(end_to_end(parts), position)


def end_to_end(parts: list[pa.Table]) -> pa.Table:
    """Concatenate tables of encoded examples. Only some of them may have the column of revisions."""
    return (
        parts[0] if len(parts) == 1 else pa.concat_tables(parts, promote_options="default").combine_chunks()
    )
