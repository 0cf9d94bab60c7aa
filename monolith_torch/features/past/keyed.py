"""The base class of histories and statistics."""

from dataclasses import KW_ONLY, dataclass

from monolith_torch.features.specs import Spec


@dataclass(frozen=True)
class KeyedSpec(Spec):
    """A feature with state for each id of the feature `key`, or each combination of a list of features.

    With `given`, a binary label, only the events in which it is 1 count.
    """

    _: KW_ONLY
    key: str | tuple[str, ...]
    given: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        keys = self._names(self.key, "`key` must name an id feature, or list several")
        self._set("key", keys if len(keys) > 1 else keys[0])

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else self.key

    @property
    def is_timed(self) -> bool:
        """Whether its value can change as time passes, without any new event."""
        return True

    def _names(self, given: object, rule: str) -> tuple[str, ...]:
        names = tuple(given) if isinstance(given, list | tuple) else (given,)
        self._require(
            all(isinstance(name, str) for name in names) and 0 < len(set(names)) == len(names), rule
        )
        return names
