"""What it costs to let ids share rows: the held-out AUC after each epoch."""

import dataclasses
import hashlib
import logging
from collections.abc import Sequence

import numpy as np

from monolith_torch.cli.experiments.trial import ExperimentTrial, TrialResult, size_of
from monolith_torch.data import Dataset
from monolith_torch.data.preparation import side_tables
from monolith_torch.errors import InputError
from monolith_torch.features import Id, Lookup


def collisions(
    trial: ExperimentTrial,
    *,
    table: str = "collisionless",
    rows_per_id: float | None = None,
    merged: Sequence[float] | None = None,
) -> TrialResult:
    """`table` is "collisionless", "md5" or "qr", and has room for `rows_per_id` rows for each distinct id.

    For "md5", `merged` can instead give the fraction of each feature's ids that are lost to collisions.
    The result's AUC is that of the best epoch.
    """
    data, schedule = trial.data, trial.config.schedule
    plain = [spec for spec in data.features.ids if type(spec) is Id]
    if schedule.holdout is None or schedule.epochs is None:
        raise InputError("the collisions protocol needs schedule=batch")
    if len(plain) < len(data.features.ids) or (merged and len(merged) != len(plain)):
        raise InputError("the collisions experiment takes plain ids, and one protocol.merged for each")
    if table not in ("collisionless", "md5", "qr"):
        raise InputError(f"protocol.table={table} must be collisionless, md5 or qr")
    if table != "collisionless" and rows_per_id is None and not (table == "md5" and merged):
        raise InputError(f"protocol.table={table} needs a size: protocol.rows_per_id")
    specs, options, key_counts = [], {}, {}
    for place, (spec, ids) in enumerate(zip(plain, _distinct_ids(data), strict=True)):
        room = 0 if rows_per_id is None else max(2, round(rows_per_id * len(ids)))
        if table == "collisionless":
            keys, own = ids, {"max_rows": room or None, "eviction": "lfu"}
        elif table == "qr":
            # Hashed first: ids that count up from 1 would each have a remainder of their own.
            keys, own = md5(ids, trial.seed) % (room // 2) ** 2, {"hashing": "qr", "buckets": room // 2}
        else:
            hashes = md5(ids, trial.seed)
            buckets = buckets_that_merge(hashes, merged[place]) if merged and not room else room
            keys, own = hashes % buckets, {}
        lookup = Lookup(f"{spec.name}_key", key=spec.column, table_key="id", value="key")
        specs.append(lookup.filled({"id": ids, "key": keys}))
        options[lookup.name], key_counts[f"{spec.name} keys"] = own, len(np.unique(keys))

    train, test = data.split_randomly(1 - schedule.holdout, trial.seed)
    trainer = trial.trainer(dataclasses.replace(data.features, ids=tuple(specs)), per_feature=options)
    train = trial.sampled(train)
    # The lookups stand for hash functions, so a report of how many keys they find would only confuse.
    level = side_tables.logger.level
    side_tables.logger.setLevel(logging.WARNING)
    try:
        curve = [
            trainer.fit(train, shuffle=schedule.shuffle).evaluate(test)["auc"] for _ in range(schedule.epochs)
        ]
    finally:
        side_tables.logger.setLevel(level)
    return TrialResult(
        max(curve), {"first epoch": curve[0], **key_counts, **size_of(trainer)}, curve, "epoch"
    )


def md5(ids: np.ndarray, seed: int) -> np.ndarray:
    """56 bits of each id's MD5. The seed decides which ids collide."""
    digests = (hashlib.md5(f"{seed} {id_}".encode()).digest() for id_ in ids.tolist())
    return np.array([int.from_bytes(digest[:7]) for digest in digests])


def buckets_that_merge(hashes: np.ndarray, fraction: float) -> int:
    """The size of table that comes closest to losing this fraction of the ids."""
    if not 0 < fraction < 0.5:
        raise InputError(f"protocol.merged={fraction} must be above 0 and below 0.5")
    # n ids in m buckets lose about n / 2m of their number, and fewer as the table fills.
    candidates = np.linspace(0.55, 1.1, 200) * len(hashes) / (2 * fraction)
    wanted = len(hashes) * (1 - fraction)
    return min(candidates.astype(int).tolist(), key=lambda size: abs(len(np.unique(hashes % size)) - wanted))


def _distinct_ids(data: Dataset) -> list[np.ndarray]:
    found = dict.fromkeys(data.features.id_names, np.empty(0, np.int64))
    for batch in data.batches(1 << 20):
        for name, bags in batch.ids.items():
            found[name] = np.union1d(found[name], bags.ids)
    return list(found.values())
