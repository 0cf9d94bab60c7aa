"""BLAKE2b, as in RFC 7693."""

import numpy as np

from monolith_torch.kernels.compiler import kernel, subroutine

_BLOCK = 128
_IV = np.frombuffer(
    bytes.fromhex(
        "6a09e667f3bcc908 bb67ae8584caa73b 3c6ef372fe94f82b a54ff53a5f1d36f1"
        "510e527fade682d1 9b05688c2b3e6c1f 1f83d9abfb41bd6b 5be0cd19137e2179"
    ),
    ">u8",
).astype(np.uint64)
# No key, no tree, and a digest of 8 bytes.
_PARAMETERS = np.uint64(0x01010008)
_ORDERS = """0123456789abcdef ea489fd61c02b753 b8c052fdae367194 7931dcbe265a40f8 905724afe1bc683d
2c6a0b834d75fe19 c51fed4a0763928b db7ec13950f4862a 6fe9b308c2d714a5 a2847615fb9e3cd0"""
_SIGMA = np.array([[int(digit, 16) for digit in order] for order in _ORDERS.split()], np.uint8)


@subroutine
def _mix(v: np.ndarray, a: int, b: int, c: int, d: int, word: np.uint64, first: int, second: int) -> None:
    """Half of the function G."""
    v[a] += v[b] + word
    bits = v[d] ^ v[a]
    v[d] = bits >> np.uint64(first) | bits << np.uint64(64 - first)
    v[c] += v[d]
    bits = v[b] ^ v[c]
    v[b] = bits >> np.uint64(second) | bits << np.uint64(64 - second)


@kernel
def blake2b(text: np.ndarray, bounds: np.ndarray, digests: np.ndarray, scratch: np.ndarray) -> None:
    """The 8-byte digest of each `text[bounds[i] : bounds[i + 1]]`. `scratch` is uint64 [3, 16]."""
    state, v, words = scratch[0], scratch[1], scratch[2]
    for row in range(len(digests)):
        start, end = bounds[row], bounds[row + 1]
        for n in range(8):
            state[n] = _IV[n]
        state[0] ^= _PARAMETERS
        for block in range(start, max(end, start + 1), _BLOCK):
            stop = min(block + _BLOCK, end)
            for n in range(8):
                v[n], v[n + 8], words[n], words[n + 8] = state[n], _IV[n], 0, 0
            for n in range(stop - block):
                words[n >> 3] |= np.uint64(text[block + n]) << np.uint64(8 * (n & 7))
            v[12] ^= np.uint64(stop - start)
            v[14] = ~v[14] if stop == end else v[14]
            for turn in range(12):
                order = _SIGMA[turn % 10]
                for n in range(8):
                    # Four columns, and then four diagonals.
                    a, slant = n & 3, n >> 2
                    b, c, d = 4 + (a + slant) % 4, 8 + (a + 2 * slant) % 4, 12 + (a + 3 * slant) % 4
                    _mix(v, a, b, c, d, words[order[2 * n]], 32, 24)
                    _mix(v, a, b, c, d, words[order[2 * n + 1]], 16, 63)
            for n in range(8):
                state[n] ^= v[n] ^ v[n + 8]
        digests[row] = state[0]
