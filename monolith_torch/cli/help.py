"""What `COMMAND --help` says of each key. The meanings are the `Args` of docstrings, read from the source."""

import ast
import dataclasses
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from importlib.resources import files
from typing import Any, NamedTuple

import docstring_parser
from omegaconf import MISSING, DictConfig, OmegaConf

from monolith_torch.cli.arguments import as_typed
from monolith_torch.cli.settings import declared_arguments, definition

_MODELS = "monolith_torch.models."
_NAME_WIDTH, _LONGEST_LINE = 32, 110


class Key(NamedTuple):
    name: str
    value: Any
    meaning: str


def described(config: DictConfig, kind: type) -> str:
    """Each key with its value in `config`, and its meaning."""
    width, lines = min(shutil.get_terminal_size((_LONGEST_LINE, 0)).columns, _LONGEST_LINE), []
    for key in keys_of(OmegaConf.to_container(config), kind):
        value = "(required)" if key.value == MISSING else as_typed(key.name.rpartition(".")[2], key.value)
        typed, indent = f"  {key.name}={value}", " " * _NAME_WIDTH
        wrapped = textwrap.wrap(key.meaning, max(width, 80), initial_indent=indent, subsequent_indent=indent)
        if wrapped and len(typed) < _NAME_WIDTH - 1:
            lines += [typed + wrapped[0][len(typed) :], *wrapped[1:]]
        else:
            lines += [typed, *wrapped]
    return "\n".join(lines)


def keys_of(values: Any, kind: Any, prefix: str = "") -> Iterator[Key]:
    """Required keys come first, and sections last."""
    meanings, defaults = _meanings_in(kind), kind()
    fields = sorted(dataclasses.fields(kind), key=lambda field: field.default != MISSING)
    names = [field.name for field in fields]
    sections = [name for name in names if dataclasses.is_dataclass(getattr(defaults, name))]
    for name in (name for name in names if name not in sections):
        if name == "model" and isinstance(model := values[name], Mapping):
            yield from _model_keys(model)
        else:
            yield Key(prefix + name, values[name], meanings.get(name, ""))
    for name in sections:
        yield from keys_of(values[name], type(getattr(defaults, name)), f"{prefix}{name}.")


def _model_keys(model: Mapping[str, Any]) -> Iterator[Key]:
    """Those of the chosen model, if it is a built-in one."""
    target = str(model.get("_target_"))
    yield Key("model._target_", target, "The model's class. `model=NAME --help` lists a built-in one's keys.")
    imports = ast.parse((files("monolith_torch") / "models" / "__init__.py").read_bytes()).body
    places = {
        _MODELS + name.name: f"{str(node.module).partition('.')[2].replace('.', '/')}.py:{name.name}"
        for node in imports
        if isinstance(node, ast.ImportFrom)
        for name in node.names
    }
    defaults, meanings = {}, {}
    if place := places.get(target):
        defaults = {name: ast.literal_eval(own) for name, _, own in declared_arguments(place) if own}
        meanings = _meanings(ast.get_docstring(definition(place)))
    for name, value in (defaults | dict(model)).items():
        if name not in ("_target_", "table"):  # the `table` section fills that argument
            yield Key(
                f"model.{name}", list(value) if isinstance(value, tuple) else value, meanings.get(name, "")
            )


def _meanings_in(kind: type) -> dict[str, str]:
    """A section's own docstring wins over those of the functions that it is of."""
    texts = [ast.get_docstring(definition(place)) for place in reversed(getattr(kind, "argument_places", ()))]
    texts += [vars(base).get("__doc__") for base in reversed(kind.__mro__)]
    return {name: meaning for text in texts for name, meaning in _meanings(text).items()}


def _meanings(docstring: str | None) -> dict[str, str]:
    parsed = docstring_parser.parse(docstring or "", docstring_parser.Style.GOOGLE)
    return {each.arg_name: " ".join((each.description or "").split()) for each in parsed.params}
