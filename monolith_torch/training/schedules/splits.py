"""The `batch` and `replay` schedules, which split one data set into training and test rows."""

from contextlib import closing
from typing import Any

import numpy as np

from monolith_torch.data.dataset import Dataset, fraction_of
from monolith_torch.data.late_labels import JoinTiming, LateLabels
from monolith_torch.durations import Duration
from monolith_torch.errors import InputError
from monolith_torch.training.progress.coverage import Coverage
from monolith_torch.training.schedules.run_rows import catch_up, holdout_of, register_rows
from monolith_torch.training.trainer import Trainer


def batch(
    trainer: Trainer,
    data: Dataset,
    negative_rate: float,
    seed: int,
    *,
    split: str = "time",
    holdout: float = 0.2,
    epochs: int = 1,
    shuffle: bool | None = None,
    validation: float | Dataset = 0,
    patience: int | None = None,
    monitor: str | None = None,
) -> None:
    """Hold out a fraction of the newest rows, train on the others, and evaluate on the holdout.

    A fraction for `validation` is held out too, just before the test rows.
    """
    if split not in ("time", "random", "none"):
        raise InputError(f"schedule.split={split} must be time, random or none")
    if not 0 <= holdout < 1:
        raise InputError(f"schedule.holdout={holdout} must be at least 0 and below 1")
    share = 0 if isinstance(validation, Dataset) else validation
    if not 0 <= share < 1 - holdout or (share and split == "none"):
        raise InputError(
            f"schedule.validation={share} must be a path, or a fraction of a split that leaves rows to "
            "train on"
        )
    state, store = trainer._state, holdout_of(trainer)
    settings = [split, holdout, seed, *[share] * bool(share)]
    data, coverage = register_rows(trainer, data), state.progress.coverage
    ordered = data.shuffled(seed) if split == "random" else data.in_time_order()
    # With nothing new, the same rows stay held out, whichever of the old files are named.
    kept = store.held(settings) if len(coverage) == coverage.known else None
    if kept:
        numbers = np.sort(np.concatenate([each.ids for each in coverage.numbers(kept)]))
        is_test = coverage.mask(
            ordered, lambda each: numbers.take(numbers.searchsorted(each), mode="clip") == each
        )
    elif split == "none" or not holdout + share:
        is_test = np.zeros(len(ordered), bool)
    else:
        is_test = _newest_after(coverage, ordered, 1 - holdout - share)
        is_test &= coverage.mask(ordered, lambda each: coverage.times(each) == 0)
        if coverage.inherited:
            is_test[is_test] = ~coverage.inherited(ordered._where(is_test))
    train = state.adopt(ordered._where(~is_test).sample_negatives(negative_rate, seed))
    state.label_check.require_in(train)
    # Histories need the rows around them, if those are all there.
    is_whole = bool(kept and state.past) and np.count_nonzero(is_test) == len(kept or ())
    test = kept if kept and not is_whole else state.adopt(ordered._where(is_test))
    with closing(store):
        if not kept:
            store.hold(test, settings)
        if share:
            validation, test = test._cut(round(len(test) * share / (share + holdout)))
            if coverage.known and not validation:
                patience = monitor = None  # no row is new
        options: dict[str, Any] = {
            "shuffle": shuffle,
            "validation": validation or None,
            "patience": patience,
            "monitor": monitor,
        }
        if not catch_up(trainer, store, negative_rate, seed, epochs, data, **options):
            return
        if not trainer.fit(train, epochs, **options).stopped:
            store.tidy()
            if test:
                trainer.evaluate(store.as_stored(test))


def replay(
    trainer: Trainer,
    data: Dataset,
    negative_rate: float,
    seed: int,
    *,
    history: float = 5 / 7,
    slices: int = 100,
    epochs: int = 1,
    shuffle: bool | None = None,
    label_delay: Duration | None = None,
    window: Duration | None = None,
    emit: str | None = None,
) -> None:
    """Train on older rows and on the first fraction, `history`, of the newest. Then replay the rest."""
    if timing := JoinTiming.of(label_delay, window, emit):
        LateLabels(data.features, timing, seed)  # what does not fit is refused before any training
    data, store, coverage = (
        register_rows(trainer, data),
        holdout_of(trainer),
        trainer._state.progress.coverage,
    )
    ordered = data.sample_negatives(negative_rate, seed).in_time_order()
    is_stream = _newest_after(coverage, ordered, history)
    stream = ordered._where(is_stream)
    if not coverage.known:
        stream.slices(slices)  # too many are refused before any training
    store.hold(None)
    if not catch_up(trainer, store, negative_rate, seed, epochs, data, shuffle=shuffle):
        return
    if not trainer.fit(ordered._where(~is_stream), epochs, shuffle=shuffle).stopped:
        store.tidy()
        if stream:
            trainer.replay(
                stream, min(slices, len(stream)), label_delay=label_delay, window=window, emit=emit
            )


def _newest_after(coverage: Coverage, data: Dataset, fraction: float) -> np.ndarray:
    """A mask of the rows that the run met most recently, without the first `fraction` of them."""
    if not (coverage.known and 0 < fraction < 1):
        data._first_size(fraction)  # a first run has rows on both sides
    mask = coverage.mask(data, lambda numbers: numbers >= coverage.newest)
    skipped = fraction_of(int(np.count_nonzero(mask)), fraction)
    mask[: skipped if mask.all() else np.searchsorted(mask.cumsum(), skipped, side="right")] = False
    return mask
