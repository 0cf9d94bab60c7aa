"""Features that summarise the examples before this one."""

from dataclasses import KW_ONLY, dataclass

from monolith_torch.features.labels import Label
from monolith_torch.features.specs import Spec, is_finite

# Even steps of log-odds, from 0.1% to 99.9%: fine at both ends, where click rates live.
_RATES = tuple(round(1 / (1 + 1.25**-step), 5) for step in range(-31, 32))
_POWERS_OF_TWO = tuple(2.0**power for power in range(31))
_BOUNDARIES = {"rate": _RATES, "count": _POWERS_OF_TWO, "sum": _POWERS_OF_TWO}


@dataclass(frozen=True)
class Statistic(Spec):
    """A running figure for each id of the feature `key`, cut into buckets at `boundaries`.

    kind="rate"    how often the label `of` (by default the first) was 1, or the mean of a regression, which
                   needs `boundaries`; `smoothing` is the examples' worth of prior that an id starts with
    kind="count"   how many examples had the id
    kind="sum"     the total of the column `of`, such as sales

    The figures are rows of the model's store, so the pipeline only passes on what they are made of.
    """

    _: KW_ONLY
    key: str
    kind: str = "rate"
    of: str | None = None
    smoothing: float = 20.0
    boundaries: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require(self.kind in list(_BOUNDARIES), f"kind is one of {', '.join(_BOUNDARIES)}")
        self._require(self.kind != "sum" or isinstance(self.of, str), "`of` must name the column to sum")
        self._require(self.kind != "count" or self.of is None, "a count takes no `of`")
        self._require(is_finite(self.smoothing) and self.smoothing >= 0, "smoothing must be at least 0")
        self._set("boundaries", self._rising(self.boundaries) or _BOUNDARIES[self.kind])

    def check_label(self, label: Label) -> None:
        self._require(
            label.classes is None, f"{label.name!r} has classes, and a rate is of a binary label or a number"
        )
        self._require(
            label.is_binary or self.boundaries != _RATES,
            f"the mean of {label.name!r} needs `boundaries` in that label's units",
        )


def amount_name(column: str) -> str:
    """What encoded examples call a summed column. The prefix keeps it apart from features of that column."""
    return f"amount:{column}"
