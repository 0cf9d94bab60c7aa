"""A user's subclass of a feature spec, in the plain form: its class by name, and its own settings."""

import ast
import dataclasses
import importlib
import pprint
from collections.abc import Iterator, Mapping
from typing import Any

from monolith_torch.errors import InputError
from monolith_torch.features.specs import Spec

KEY = "subclass"


def describe(spec: Spec, base: type[Spec]) -> dict[str, dict[str, str]]:
    """Describe what `spec` adds to `base`. With no methods it adds nothing, and so loads without its code."""
    cls = type(spec)
    own = {
        name: value for each in cls.__mro__ if each not in base.__mro__ for name, value in vars(each).items()
    }
    if not any(hasattr(own[name], "__get__") for name in own if not name.startswith("__")):
        return {}
    fields, inherited = ({field.name for field in dataclasses.fields(each)} for each in (cls, base))
    settings = {
        name: value
        for name, value in vars(spec).items()
        if name not in inherited and (name in fields or name not in own)  # not what a property has cached
    }
    # Only when it breaks lines does pprint sort a set.
    text = pprint.pformat(settings, width=1)
    return {KEY: {"module": cls.__module__, "class": cls.__qualname__, "settings": text}}


def rebuild(spec: Spec, described: Mapping[str, str]) -> Spec:
    """Restore a user's subclass. The class must be imported already, because loading never imports code."""
    module, name = described["module"], described["class"]
    named = [cls for cls in _descendants(Spec) if cls.__qualname__ == name]
    # A script's module has another name once it is imported.
    found = [cls for cls in named if cls.__module__ == module] or [
        cls for cls in named if "__main__" in (module, cls.__module__)
    ]
    if not found:
        raise InputError(
            f"feature {spec.name!r} is a {module}.{name}: import that class first or, if you trust this "
            "run, set trust=true"
        )
    own = object.__new__(found[-1])
    inherited = {field.name for field in dataclasses.fields(own)} & vars(spec).keys()
    vars(own).update({name: vars(spec)[name] for name in inherited} | _settings(spec.name, described))
    return own


def check_storable(features: Mapping[str, Any]) -> None:
    """Raise if a custom feature's settings cannot be saved. `features` is from `Features.to_json`."""
    for entry in _entries(features):
        _settings(entry["name"], entry[KEY])


def import_classes(features: Mapping[str, Any]) -> None:
    """Import the module of each custom feature in the result of `Features.to_json`."""
    for entry in _entries(features):
        try:
            importlib.import_module(entry[KEY]["module"])
        except ImportError as error:
            raise InputError(f"the class of feature {entry['name']!r} cannot be imported: {error}") from error


def drop_classes(features: Mapping[str, Any]) -> None:
    """Remove the custom classes, in place. The specs that remain have valid names but must not be run."""
    for entry in _entries(features):
        del entry[KEY]


def _entries(features: Mapping[str, Any]) -> list[dict[str, Any]]:
    entries = [
        *features["ids"],
        *features["numbers"],
        *features["statistics"],
        *features.get("histories", ()),
    ]
    values = [entry["value"] for entry in entries if isinstance(entry.get("value"), dict)]
    return [entry for entry in (*entries, *values) if KEY in entry]


def _settings(name: str, described: Mapping[str, str]) -> dict[str, Any]:
    try:
        return ast.literal_eval(described["settings"])
    except (SyntaxError, ValueError):
        raise InputError(
            f"feature {name!r} cannot be saved: the settings of a {described['class']} must be text, "
            "numbers, or lists, tuples, sets and dicts of those"
        ) from None


def _descendants(cls: type[Spec]) -> Iterator[type[Spec]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
