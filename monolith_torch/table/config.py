"""The settings of a table: the shape of its rows, and the rules for admitting and removing them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral, Real

from monolith_torch.durations import Duration, to_seconds
from monolith_torch.errors import InputError
from monolith_torch.kernels.counts import MAX_THRESHOLD
from monolith_torch.kernels.layout import MAX_SEGMENTS, MEAN, SQRTN, SUM
from monolith_torch.table.codec import record
from monolith_torch.table.ids import as_ids
from monolith_torch.table.memory.precision import TRAINABLE

MAX_DIM = 2**16
EXACT = "statistics"  # the group of tables that hold counts, which half precision would spoil
RETENTION = ("expire_after", "max_rows", "eviction")  # the settings by which a table loses rows
MODES = {"sum": SUM, "mean": MEAN, "sqrtn": SQRTN}
_INITIALIZERS = ("normal", "uniform", "constant", "zeros")


@record("Segment")
@dataclass(frozen=True)
class Segment:
    """A named part of a table's rows, with its own initializer and optimizer.

    Args:
        name: The name by which optimizers and reads select this part, such as "vector" or "linear".
        dim: The number of values, from 1 to 65,536.
        init: The initializer: "normal", "uniform", "constant" or "zeros".
        init_scale: The standard deviation for "normal", the bound for "uniform", or the value for "constant".

    Raises:
        InputError: An argument is out of range.
    """

    name: str
    dim: int
    _: KW_ONLY
    init: str = "normal"
    init_scale: float = 0.01

    def __post_init__(self) -> None:
        _check_whole("dim", self.dim, 1, MAX_DIM)
        _check_choice("init", self.init, _INITIALIZERS)
        if not isinstance(self.init_scale, Real) or not math.isfinite(self.init_scale):
            raise InputError(f"init_scale={self.init_scale!r} must be a finite number")


@record("TableConfig")
@dataclass(frozen=True)
class TableConfig:
    """The settings of one embedding table.

    A table has a row for each id: its embedding and its optimizer state. By default every id gets a row when
    it is first trained, and rows are never removed.

    Args:
        name: The table's name. Together with `seed` and the id, it determines a row's initial values.
        dim: The embedding dimension. Leave it out if you give `segments`.
        features: The names of the inputs that look up ids in this table. The default is the table's own name.
        segments: The parts of an embedding, in order, and at most 8. The default is one, named "vector".
        init: How embeddings are initialized: "normal", "uniform", "constant" or "zeros". It is ignored if you
            give `segments`.
        init_scale: The standard deviation, bound or constant value that `init` uses.
        seed: The seed of the initial values. By default it is drawn from torch's generator. It is saved with
            the table.
        precision: The type that embeddings are stored in: "float32", "float16" or "bfloat16". The 16-bit
            types use stochastic rounding.
        mode: How the embeddings of a bag of ids are pooled: "sum", "mean" or "sqrtn". "sqrtn" divides the sum
            by the square root of the bag's length.
        padding_idx: An id that reads as zeros, never gets a row, and does not count in a mean.
        group: A name under which tables can be given their own optimizer settings.
        min_count: The number of times that an id must occur in training before it gets a row.
        admit_probability: The probability that an occurrence gives an id its row, once it has reached
            `min_count`.
        sketch_bytes: The memory limit, in bytes, for counting ids that have no row yet. Memory is allocated
            only as it is needed.
        expire_after: How long a row may go untrained before it is removed, in event time, such as "30d".
            Seconds or a `timedelta` work too.
        max_rows: The maximum number of rows, beyond which rows are evicted.
        eviction: Which rows to evict at `max_rows`: least recently ("lru") or least frequently ("lfu")
            trained.
        hashing: Makes ids share rows, as a baseline for comparison: "hash" or "qr". "hash" is the hashing
            trick, and "qr" sums the rows of an id's quotient and remainder. Lookups hash the ids, but
            `read`, `assign`, `remove`, `ids` and `in` work on bucket numbers.
        buckets: The number of hash buckets with `hashing="hash"`, or the divisor with `hashing="qr"`.

    Raises:
        InputError: An argument is out of range, or contradicts another.
    """

    name: str
    dim: int = 0
    features: Sequence[str] = ()
    _: KW_ONLY
    segments: Sequence[Segment] = ()
    init: str = "normal"
    init_scale: float = 0.01
    seed: int | None = None
    precision: str = "float32"
    mode: str = "sum"
    padding_idx: int | None = None
    group: str = "default"
    min_count: int = 1
    admit_probability: float = 1.0
    sketch_bytes: int = 256 << 20
    expire_after: Duration | None = None
    max_rows: int | None = None
    eviction: str = "lru"
    hashing: str | None = None
    buckets: int | None = None

    def __post_init__(self) -> None:
        try:
            self._normalise()
            self._check()
        except InputError as error:
            raise InputError(f"table {self.name!r}: {error}") from None

    def _normalise(self) -> None:
        segments = self.segments or [Segment("vector", self.dim, init=self.init, init_scale=self.init_scale)]
        features = [self.features] if isinstance(self.features, str) else self.features
        settled = {
            "segments": tuple(segments),
            "features": tuple(features or [self.name]),
            "dim": self.dim or sum(segment.dim for segment in segments),
        }
        if self.expire_after is not None:
            settled["expire_after"] = to_seconds(self.expire_after, "expire_after")
        if self.padding_idx is not None:
            settled["padding_idx"] = as_ids(self.padding_idx).item()
        for name, value in settled.items():
            object.__setattr__(self, name, value)

    def _check(self) -> None:
        if self.dim != sum(segment.dim for segment in self.segments):
            raise InputError(f"dim={self.dim} is not the sum of its segments' dimensions")
        if not len(self.segments) == len({segment.name for segment in self.segments}) <= MAX_SEGMENTS:
            raise InputError(f"a row has at most {MAX_SEGMENTS} segments, each with a name of its own")
        if not isinstance(self.admit_probability, Real) or not 0 < float(self.admit_probability) <= 1:
            raise InputError(f"admit_probability={self.admit_probability!r} must be above 0 and at most 1")
        _check_whole("min_count", self.min_count, 1, MAX_THRESHOLD)
        _check_whole("sketch_bytes", self.sketch_bytes, 64, 2**36)
        _check_choice("precision", self.precision, TRAINABLE)
        _check_choice("mode", self.mode, MODES)
        _check_choice("eviction", self.eviction, ("lru", "lfu"))
        _check_choice("hashing", self.hashing, (None, "hash", "qr"))
        if self.seed is not None:
            _check_whole("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_rows is not None:
            _check_whole("max_rows", self.max_rows, 1, 2**62)
        if self.hashing is not None:
            _check_whole("buckets", self.buckets, 1, 2**61)
        elif self.buckets is not None:
            raise InputError("buckets has a meaning only with hashing='hash' or 'qr'")


def _check_whole(name: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        raise InputError(f"{name}={value!r} must be a whole number from {least:,} to {most:,}")


def _check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise InputError(f"{name}={value!r} must be one of {', '.join(map(repr, choices))}")
