"""From a function's arguments to a section of a config, and back."""

import ast
import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.resources import files
from typing import TYPE_CHECKING, Any, ClassVar

from omegaconf import MISSING

from monolith_torch.errors import InputError

LOAD = "serving/load.py:load"

# The annotations that Hydra checks. Any other value is left to what receives it.
_TYPES: dict[str, Any] = {"bool": bool, "int": int, "float": float, "str": str, "Location": str}
_TYPES |= {
    "Sequence[str]": list[str],
    "Sequence[float]": list[float],
    "Labels": list[Any],
    "Entries": list[Any],
}


class Section:
    """A base for a dataclass that has a key for each argument of a function or class, with its default.

        @dataclass
        class DumpConfig(Section, of="streaming/dumper/job.py:dump", but=["stop"]):
            ...  # keys of its own, and any whose type or default differs on the command line

    The signature is read from the source, since importing it could bring in torch or Numba, and `--help`
    would take seconds. So its defaults must be literals. With `unset`, every key is None until it is given.
    `of` may list several, and the first that has an argument declares it. The arguments in `but` are left
    out, and with `only`, all others are.
    """

    argument_places: ClassVar[list[str]]
    _argument_names: ClassVar[list[str]]

    def __init_subclass__(
        cls,
        *,
        of: str | list[str],
        but: Collection[str] = (),
        only: Collection[str] = (),
        unset: bool = False,
    ) -> None:
        own, types = inspect.get_annotations(cls), {}
        places = cls.argument_places = [of] if isinstance(of, str) else of
        for name, annotation, default in (each for place in places for each in declared_arguments(place)):
            if name in but or name in types or (only and name not in only):
                continue
            plain = annotation.removesuffix(" | None")
            kind: Any = _TYPES.get(plain, Any)
            types[name] = kind | None if kind is not Any and (unset or plain != annotation) else kind
            if name not in own:
                setattr(cls, name, None if unset else _default(default))
        cls._argument_names, cls.__annotations__ = list(types), types | own

    def arguments(self) -> dict[str, Any]:
        """The keys that are arguments of what this section is of."""
        return {name: getattr(self, name) for name in self._argument_names}

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def definition(place: str) -> Any:
    """The syntax tree of a function or a class, such as `serving/load.py:load`."""
    path, name = place.split(":")
    return _last_named(ast.parse((files("monolith_torch") / path).read_bytes()).body, name)


def _last_named(body: list[ast.stmt], name: str) -> Any:
    """The last comes after any overloads."""
    return next((node for node in reversed(body) if getattr(node, "name", None) == name), None)


def declared_arguments(place: str) -> Iterator[tuple[str, str, ast.expr | None]]:
    """The name, annotation and default of each argument of a function or a class, or field of a dataclass."""
    node = definition(place)
    if function := _last_named(node.body, "__init__") if isinstance(node, ast.ClassDef) else node:
        spec = function.args
        defaults = [*[None] * (len(spec.args) - len(spec.defaults)), *spec.defaults, *spec.kw_defaults]
        found = [(a.arg, a.annotation, d) for a, d in zip(spec.args + spec.kwonlyargs, defaults, strict=True)]
    else:
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        found = [(ast.unparse(each.target), each.annotation, each.value) for each in fields]
    return ((key, ast.unparse(kind), default) for key, kind, default in found if key not in ("self", "_"))


def _default(written: ast.expr | None) -> Any:
    value = MISSING if written is None else ast.literal_eval(written)
    return dataclasses.field(default_factory=lambda: list(value)) if isinstance(value, tuple) else value


def given(section: Any, *, but: tuple[str, ...] = ()) -> dict[str, Any]:
    """The keys of a dataclass that have a value. The rest are left to the defaults of what receives them."""
    values = {field.name: getattr(section, field.name) for field in dataclasses.fields(section)}
    return {key: value for key, value in values.items() if value is not None and key not in but}


def checked(function: Callable[..., Any], settings: Mapping[str, Any], section: str, choice: str) -> Any:
    """`settings`, once it is sure that `function` takes them all."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if not takes_any and (unknown := settings.keys() - parameters.keys()):
        raise InputError(f"{section}.{min(unknown)} is not a setting of {choice}")
    return settings
