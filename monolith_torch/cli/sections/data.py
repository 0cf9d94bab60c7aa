"""The `data` section, which train, simulate and encode share."""

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from monolith_torch.cli.settings import Section, checked, given
from monolith_torch.errors import InputError

if TYPE_CHECKING:
    from monolith_torch.data import Dataset
    from monolith_torch.features import Features

_KINDS = ("files", "movielens", "criteo", "synthetic")
_READERS = [
    "data/user_data.py:files",
    "data/datasets/movielens.py:movielens",
    "data/datasets/synthetic.py:synthetic",
]
_FEATURE_KEYS = ("ids", "numbers", "statistics", "delay")


def _given(section: Any, *, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """Here null is a value too: it says that a file has no quoting."""
    return given(section, but=(*but, "quote")) | ({} if section.quote == "auto" else {"quote": section.quote})


@dataclass
class DialectConfig(Section, of="data/formats/dialect.py:Dialect", but=["is_fixed"], unset=True):
    """How a file is written."""

    quote: str | None = "auto"

    def options(self) -> dict[str, Any]:
        return _given(self)


@dataclass
class DataConfig(Section, of=_READERS, but=["features", "world"], unset=True):
    """The arguments of the reader in `mt.data` that `kind` names. Features add to a ready-made set's.

    Attributes:
        kind: The reader, which `data=NAME` sets: `files`, `movielens`, `criteo` or `synthetic`.
        seed: The random seed of the synthetic stream.
        negative_rate: The fraction of the negative examples to keep. The loss corrects for the sampling.
        imports: Modules to import first, which define feature kinds or tasks of your own.
    """

    kind: str = "files"
    quote: str | None = "auto"
    negative_rate: float = 1.0
    imports: list[str] | None = None

    def __post_init__(self) -> None:
        for module in self.imports or ():
            try:
                importlib.import_module(module)
            except (ImportError, TypeError, ValueError) as error:
                raise InputError(f"data.imports: {module!r} cannot be imported: {error}") from error

    @property
    def has_rows(self) -> bool:
        return self.path is not None or self.kind != "files"

    def load(self, path: Any = None) -> "Dataset":
        """All the rows, before any sampling. `path` stands in for the configured one."""
        from monolith_torch import data

        if self.kind not in _KINDS:
            raise InputError(f"data.kind={self.kind} must be one of {', '.join(_KINDS)}")
        settings = _given(self, but=("kind", "negative_rate", "imports")) | ({"path": path} if path else {})
        if self.kind != "synthetic" and "path" not in settings:
            raise InputError(f"data={self.kind} needs data.path=...; data=synthetic needs no file")
        more = (
            {}
            if self.kind == "files"
            else {key: settings.pop(key) for key in _FEATURE_KEYS if key in settings}
        )
        reader = getattr(data, self.kind)
        dataset = reader(**checked(reader, settings, "data", f"data={self.kind}"))
        return dataset.with_features(dataset.features.plus(**more)) if more else dataset

    def declared_features(self) -> "Features | None":
        """The features that the keys name, if they name them all, with no file read."""
        from monolith_torch.features import Features

        if self.kind != "files" or not (self.ids or self.numbers):
            return None
        named = (self.ids or (), self.numbers or (), self.labels or (), self.timestamp, self.statistics or ())
        return Features(*named, self.time_format, self.weight, self.group, self.delay)
