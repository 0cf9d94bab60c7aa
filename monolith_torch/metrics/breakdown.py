"""Metrics for each of several keys, beside those of the whole."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    import pandas as pd


class Breakdown(dict[Any, dict[str, Any]]):
    """A dict of metrics for each key, such as a segment or a feature. `overall` has the plain metrics."""

    _key_name: ClassVar[str]

    def __init__(self, by_key: Mapping[Any, Any], overall: dict[str, Any]) -> None:
        super().__init__(by_key)
        self.overall = overall

    def to_frame(self) -> "pd.DataFrame":
        """Convert the metrics to a DataFrame.

        Returns:
            A row for each key. With several labels, the columns have names such as `click.auc`.
        """
        import pandas as pd

        keys = pd.Index(list(self), object, name=self._key_name)
        return pd.json_normalize(list(self.values())).set_axis(keys)
