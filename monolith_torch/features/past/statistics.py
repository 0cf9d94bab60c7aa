"""The `Statistic` feature, which summarises the examples before the current one."""

from dataclasses import KW_ONLY, dataclass

from monolith_torch.durations import Duration, to_seconds
from monolith_torch.features.labels import Label
from monolith_torch.features.past.keyed import KeyedSpec
from monolith_torch.features.specs import is_finite

# Even steps of log-odds, from 0.1% to 99.9%: fine at both ends, where click rates live.
_RATES = tuple(round(1 / (1 + 1.25**-step), 5) for step in range(-31, 32))
_POWERS_OF_TWO = tuple(2.0**power for power in range(31))
_DECAYED = tuple(2.0 ** (step / 2) for step in range(-12, 61))
# From a second to a year, in steps fine enough to tell five days from a week. -1 (never) is below all.
_SECONDS = (0.0, *(round(2.0 ** (step / 3), 2) for step in range(76)))
BOUNDARIES = {"rate": _RATES, "count": _POWERS_OF_TWO, "sum": _POWERS_OF_TWO, "since": _SECONDS}


@dataclass(frozen=True)
class Statistic(KeyedSpec):
    """A running statistic for each key, such as an item's click rate, which the model stores itself.

    List it in `statistics`. The value is bucketized, and the model learns an embedding for each bucket.

    Args:
        name: The name of the feature.
        key: An id feature, or a list of them for a statistic of each combination.
        given: A binary label. Only the events in which it is 1 are counted.
        kind: What to compute. `rate` is the mean of a label, `count` is the number of examples, `sum` is the
            total of a column, and `since` is the seconds since the key last occurred, or -1 if it has not.
        of: The label of a `rate`, by default the first, or the column of a `sum`.
        smoothing: The strength of a rate's prior, in examples. The prior is the rate over all examples.
        boundaries: The bucket boundaries in increasing order. Each kind has a default, but the rate of a
            regression label needs boundaries in that label's units.
        half_life: The time after which an example counts half as much, in seconds or as text such as `7d`.
            By default nothing decays.

    Raises:
        InputError: If an argument is invalid.
    """

    _: KW_ONLY
    kind: str = "rate"
    of: str | None = None
    smoothing: float = 20.0
    boundaries: tuple[float, ...] = ()
    half_life: Duration | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.kind in list(BOUNDARIES), f"kind is one of {', '.join(BOUNDARIES)}")
        self._require(self.kind != "sum" or isinstance(self.of, str), "`of` must name the column to sum")
        self._require(self.kind in ("rate", "sum") or self.of is None, f"a {self.kind} takes no `of`")
        self._require(is_finite(self.smoothing) and self.smoothing >= 0, "smoothing must be at least 0")
        usual = BOUNDARIES[self.kind]
        if self.half_life is not None:
            self._set("half_life", to_seconds(self.half_life, f"feature {self.name!r}: half_life"))
            self._require(self.half_life != 0, "half_life must be above 0")
            self._require(self.kind != "since", "the time since an event has no half_life")
            usual = usual if self.kind == "rate" else _DECAYED
        self._set("boundaries", self._rising(self.boundaries) or usual)

    @property
    def is_timed(self) -> bool:
        return self.kind == "since" or self.half_life is not None

    def check_label(self, label: Label) -> None:
        self._require(
            label.classes is None, f"{label.name!r} has classes, and a rate is of a binary label or a number"
        )
        self._require(
            label.is_binary or self.boundaries != _RATES,
            f"the mean of {label.name!r} needs `boundaries` in that label's units",
        )


def amount_name(column: str) -> str:
    """Name a summed column in encoded examples. The prefix keeps it apart from features of that column."""
    return f"amount:{column}"
