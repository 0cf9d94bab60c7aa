"""The fraction of each feature's ids that a model has no row for, and the likely cause."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
from torch import nn

from monolith_torch.features import Bag, Features, Id, Ragged, RawColumns
from monolith_torch.features.columns.matches import Matches
from monolith_torch.features.specs import spelled_ids
from monolith_torch.models import SASRec
from monolith_torch.nn.model_tables import have_rows, rows_in

# Fewer may well be a new user or two.
_TELLING_IDS = 20


class UnknownIds:
    """Counts every occurrence, for the features that a table names. A hashed table knows all ids."""

    def __init__(self, model: nn.Module, features: Features) -> None:
        self._features = features
        has: dict[str, Callable[[np.ndarray], np.ndarray]] = {
            name: partial(have_rows, rows, table)
            for rows in rows_in(model)
            for table, config in rows.configs.items()
            for name in config.features or [table]
            if not config.hashing
        }
        for owner in (each for each in model.modules() if isinstance(each, SASRec)):
            has |= owner.known_by()
        self._matches = [(spec, Matches(has[spec.name])) for spec in features.ids if spec.name in has]

    @property
    def has_tables(self) -> bool:
        return bool(self._matches)

    def add(self, raw: pa.Table, encoded: pa.Table) -> None:
        columns = RawColumns(raw, self._features.id_rules)
        for spec, matches in self._matches:
            matches.add(Ragged.from_arrow(encoded[spec.name]), partial(spelled_ids, spec, columns))

    def shares(self) -> dict[str, float]:
        return {spec.name: each.fraction_unknown for spec, each in self._matches if each.count}

    def warnings(self) -> dict[str, str]:
        """For each column whose ids are spelled otherwise than in training, or are mostly unknown."""
        found = {}
        for spec, each in self._matches:
            spelling = each.likely_spelling()
            is_mostly = (
                each.count >= _TELLING_IDS and each.fraction_unknown > 0.5 and isinstance(spec, Id | Bag)
            )
            if spelling or is_mostly:
                found[spec.name] = (
                    f"{each.unknown:,} of {each.count:,} ids of {spec.name!r} ({each.fraction_unknown:.0%}) "
                    f"are unknown to the model{each.example}."
                    + (f" Most of those would be known {spelling}." if spelling else "")
                )
        return found


def in_words(shares: dict[str, float]) -> str:
    """
    >>> in_words({"user": 0.125, "item": 0.0, "shop": 0.00001})
    'user 12.5%, item 0%, shop <0.1%'
    """
    return ", ".join(
        f"{name} {'<0.1' if 0 < share < 0.001 else format(round(100 * share, 1), 'g')}%"
        for name, share in shares.items()
    )
