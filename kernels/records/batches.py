"""Finding the values in Kafka's record batches: kafka.apache.org/documentation/#record."""

import numpy as np

from monolith_torch.kernels.compiler import inlined, kernel


@inlined
def _varint(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """A zigzag number, and where it ends: past `end` if it is cut short."""
    number = shift = 0
    while at < end and shift < 64:
        byte = np.int64(data[at])
        number |= (byte & 127) << shift  # type: ignore[assignment]
        at, shift = at + 1, shift + 7
        if byte < 128:
            return (number >> 1) ^ -(number & 1), at
    return 0, end + 1


@inlined
def _sized(data: np.ndarray, at: int, end: int) -> tuple[int, int]:
    """The bounds of bytes that follow their length. Null is empty."""
    size, at = _varint(data, at, end)
    return at, at + min(max(size, 0), end + 1)


@kernel
def find_values(
    data: np.ndarray, batches: np.ndarray, offsets: np.ndarray, bounds: np.ndarray
) -> tuple[bool, bool]:
    """Write each record's offset and the bounds of its value. Are the batches sound, and any with headers?

    `data` is their records, end to end. `batches` has each one's bytes, records and base offset.
    """
    at, row, has_headers = 0, 0, False
    for batch in range(len(batches)):
        batch_end = at + batches[batch, 0]
        for _ in range(batches[batch, 1]):
            at, end = _sized(data, at, batch_end)
            if end > batch_end or row == len(offsets):
                return False, False
            _, at = _varint(data, at + 1, end)  # the attributes, and the timestamp
            delta, at = _varint(data, at, end)
            _, at = _sized(data, at, end)  # the key
            start, stop = _sized(data, at, end)
            headers, at = _varint(data, stop, end)
            for _ in range(2 * min(headers, end - at)):  # a name and a value each
                _, at = _sized(data, at, end)
            if at != end:
                return False, False
            offsets[row], bounds[row, 0], bounds[row, 1] = batches[batch, 2] + delta, start, stop
            row, has_headers = row + 1, has_headers or headers > 0
        if at != batch_end:
            return False, False
    return True, has_headers
