"""Scores a request that arrives as several revisions only once: by its first score and its last labels."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from monolith_torch.data.sampling import draws
from monolith_torch.metrics.metric import Scored

_SEED = 0x5E71


@dataclass(frozen=True)
class RequestScores:
    """The examples of one label. If a request's first example `replaces` another, its start was not seen."""

    scored: Scored
    segments: np.ndarray
    requests: np.ndarray
    firsts: np.ndarray  # the numbers of the revisions that the score and the label are from
    lasts: np.ndarray
    times: np.ndarray
    replaces: np.ndarray

    def __len__(self) -> int:
        return len(self.requests)

    def __getitem__(self, rows: np.ndarray) -> "RequestScores":
        return RequestScores(**{name: each[rows] for name, each in vars(self).items()})

    def plus(self, other: "RequestScores") -> "RequestScores":
        """Combines two of these, with one row for each request."""
        own, theirs = vars(self), vars(other)
        scored = Scored(**_joined(vars(self.scored), vars(other.scored)))
        whole = RequestScores(scored, **_joined({k: own[k] for k in own if k != "scored"}, theirs))
        first, last = (np.lexsort([each, whole.requests]) for each in (whole.firsts, -whole.lasts))
        is_start = np.diff(whole.requests[first], prepend=-1) != 0
        first, last = first[is_start], last[is_start]
        scored = replace(scored[first], targets=scored.targets[last], weights=scored.weights[last])
        return replace(whole[first], scored=scored, lasts=whole.lasts[last])

    def draws(self) -> np.ndarray:
        """Returns a pseudo-random number from 0 to 1 for each request, the same on every worker."""
        return draws(self.requests, _SEED) / 2**53


class OpenRequests:
    """The requests that may still be revised. Beyond `most`, a uniform sample of them stands for the rest.

    With `forgets`, only the requests of the last two join windows are kept.
    """

    def __init__(self, most: int, *, forgets: bool = False) -> None:
        self._most, self._rate, self._forgets, self.window = most, 1.0, forgets, 0.0
        self._by_label: dict[str, RequestScores] = {}

    def __bool__(self) -> bool:
        return bool(self._by_label)

    def add(self, label: str, more: RequestScores) -> None:
        whole = more.plus(self._by_label.get(label, more[np.empty(0, np.int64)]))
        if self._forgets and len(more):
            whole = whole[whole.times >= np.median(more.times) - 2 * self.window - 1]
        if len(whole) > self._most or self._rate < 1:
            drawn = whole.draws()
            if np.count_nonzero(drawn < self._rate) > self._most:
                self._rate = np.partition(drawn, self._most)[self._most]
            whole = whole[drawn < self._rate]
        self._by_label[label] = whole

    def merge(self, other: "OpenRequests") -> None:
        self._rate = min(self._rate, other._rate)
        for label, scores in other._by_label.items():
            self.add(label, scores)

    def as_they_stand(self) -> Iterator[tuple[str, Scored, np.ndarray]]:
        """Each label's examples, and their segments."""
        for label, scores in self._by_label.items():
            whole = scores[~scores.replaces & (scores.draws() < self._rate)]
            yield label, replace(whole.scored, weights=whole.scored.weights / self._rate), whole.segments


def _joined(own: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([each, other[name]]) for name, each in own.items() if each is not None}
