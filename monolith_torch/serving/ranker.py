"""The second stage: a ranking model scores what a retrieval model has found."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from monolith_torch.errors import InputError
from monolith_torch.features import BadValueError, Features, IdSpec
from monolith_torch.metrics.top_k import check_k
from monolith_torch.models.retrieval.base import RetrievalModel

if TYPE_CHECKING:
    from monolith_torch.serving.predictor import Predictor


def _passing_on(queries: Features, ranker: Features) -> Features:
    """`queries`, extended to keep the ranker's optional columns: the time, and any history."""
    optional = [name for name in ranker.readable_columns(labelled=False) if name not in ranker.columns]

    class PassingFeatures(Features):
        def readable_columns(self, labelled: bool = True) -> tuple[str, ...]:
            return tuple(dict.fromkeys([*super().readable_columns(labelled), *optional]))

        id_columns = queries.id_columns | (ranker.id_columns & set(optional))
        delimiters = {
            name: own for name, own in ranker.delimiters.items() if name in optional
        } | queries.delimiters

    return (
        PassingFeatures(**{field.name: getattr(queries, field.name) for field in dataclasses.fields(queries)})
        if optional
        else queries
    )


class Ranker:
    """Scores candidates, reading item columns from the catalogue and all others from the query.

    `holding` is a context manager that yields the ranking model and keeps it unchanged meanwhile.
    """

    def __init__(
        self, holding: Callable[[], AbstractContextManager["Predictor"]], label: str | None, candidates: int
    ) -> None:
        check_k(candidates, "candidates")
        self._holding, self._label, self.candidates = holding, label, candidates
        self._known: tuple[Features, Features, Features] | None = None

    def query_features(self, model: RetrievalModel) -> Features:
        """The retrieval model's query features, plus one for each other column that the ranker reads."""
        with self._holding() as predictor:
            own, first = predictor.features, model.features
            self._column(predictor)
        if not (self._known and self._known[0] is own and self._known[1] is first):
            if set(first.item_side.columns).isdisjoint(own.columns):
                raise InputError(
                    f"the ranker reads {', '.join(own.columns)}, and none of the item's columns: "
                    f"{', '.join(first.item_side.columns)}"
                )
            reads: dict[str, Any] = {s.column: s for s in own.column_specs if s.column not in first.columns}
            more = [dataclasses.replace(spec, name=f"ranker:{column}") for column, spec in reads.items()]
            ids = [dataclasses.replace(spec, table=None) for spec in more if isinstance(spec, IdSpec)]
            numbers = [spec for spec in more if not isinstance(spec, IdSpec)]
            self._known = own, first, _passing_on(first.query_side.plus(ids=ids, numbers=numbers), own)
        return self._known[2]

    def score(self, pairs: pa.Table) -> np.ndarray:
        with self._holding() as predictor:
            try:
                encoded = predictor.features.encode(pairs, labelled=False)
            except BadValueError as error:
                raise InputError(f"the ranker cannot read {error.column!r}: {error.reason}") from None
            return predictor.predict_encoded(encoded)[:, self._column(predictor)]

    def _column(self, predictor: "Predictor") -> int:
        """The column of the ranker's predictions to sort by."""
        single = {each.label: each.columns.start for each in predictor.outputs if not each.classes}
        if (label := self._label or (next(iter(single)) if len(single) == 1 else None)) not in single:
            raise InputError(
                "ranker_label must name the ranker's label to order by, one that has a single prediction: "
                f"{', '.join(single) or 'it has none'}"
            )
        return single[str(label)]
