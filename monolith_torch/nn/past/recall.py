"""Converts what the tracks have read into a model's inputs."""

from collections.abc import Mapping

import numpy as np

from monolith_torch.features import Ragged, Statistic
from monolith_torch.features.batch import Batch
from monolith_torch.features.past.recalled import Events, Recalled
from monolith_torch.nn.past.tracks import HistoryTrack, Track

# For each track: the keys of a batch, what `Track.read` gave for them, and the entries that it read.
Found = Mapping[Track, tuple[Ragged, np.ndarray, np.ndarray]]


def recalled(batch: Batch, times: np.ndarray | None, found: Found) -> Recalled:
    priors = {track.spec.name: answers for track, (_, answers, _) in found.items() if not track.keys}
    histories, buckets = {}, {}
    for track, (keys, answers, entries) in found.items():
        spec = track.spec
        if isinstance(track, HistoryTrack):
            assert times is not None
            spans = np.zeros((len(batch), 2), np.int64)
            spans[keys.lengths > 0] = answers
            events = Events(track.layout, entries, spans, np.array(times))
            histories[spec.name] = events.unless(batch.given_histories.get(spec.name))
        elif track.keys and isinstance(spec, Statistic):
            examples, figures, since = answers.T
            if spec.kind == "rate":
                features = track.features
                even = features.label_specs[features.labels.index(str(spec.of))].is_binary
                all_examples, all_total, _ = priors[spec.name].repeat(keys.lengths, axis=0).T
                # For a binary label, the global rate is smoothed by one pseudo-example with the value 0.5.
                prior = (all_total + even / 2) / np.maximum(all_examples + even, 1e-9)
                weight = max(spec.smoothing, 1e-9)
                figures = (figures + weight * prior) / (examples + weight)
            numbers = np.searchsorted(
                spec.boundaries, since if spec.kind == "since" else figures, side="right"
            )
            buckets[spec.name] = Ragged(numbers, keys.offsets)
    return Recalled(histories, buckets)
