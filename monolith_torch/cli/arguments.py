"""Making arguments mean what was typed. Hydra would read `log (1).csv` as a call, and `2024_01` as 202401."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

_OVERRIDE = re.compile(r"(?P<prefix>\+{0,2})(?P<key>[\w./@-]+)=(?P<value>.*)", re.DOTALL)
_FLAT_LIST = re.compile(r"\[[^\[\]{}'\"]*\]")
_QUOTED = re.compile(r"'.*'|\".*\"", re.DOTALL)
_WORDS = re.compile(r"""('(?:\\.|[^'])*'|"(?:\\.|[^"])*")|[^\[\]{},:'"]+""")  # quoted, or bare
_FLAGS_WITH_PATHS = ("--config-dir", "-cd", "--config-path", "-cp")

# By the last part of their keys: values that are text, and values that are lists of text.
_TEXTS = re.compile(
    r"path|\w+_dir|\w+_log|\w+_file|input|output|stream|dead_letter|tls_\w+|timestamp|delimiter|decimal|master"
    r"|host|token|shards|bootstrap_servers|\w+_(username|password|cafile|certfile|keyfile)|(group|client)\w*_id"
    r"|time_format|model_name|warm_start|metrics_host"
)
_LISTS = re.compile(r"ids|numbers|labels|imports|actions")
# By their whole keys, since a user's model may have a `weight` or `units` too.
_OWN_TEXTS = re.compile(
    r"by|exclude|allowed|items|seen|ranker(_label)?|(data\.)?(weight|group)|data\.(quote|escape|thousands)"
)
_OWN_LISTS = re.compile(r"data\.(names|units|missing)")
# Sections whose keys are checked by what receives them, and so need no "+".
_OPEN = re.compile(
    r"(kafka|model|loss|optimizer\.\w+|table\.per_feature)\.|(optimizer\.linear|loss)$|(combine|no_action)\b"
)


def for_hydra(arguments: Sequence[str], settings: Mapping[str, str]) -> list[str]:
    """`settings`, then the user's overrides, then the flags, which Hydra does not accept among overrides."""
    is_sweep = bool({"-m", "--multirun"} & set(arguments))
    overrides = [f"{key}={text if '/' in key else _quote(text)}" for key, text in settings.items()]
    flags: list[str] = []
    for earlier, argument in zip(["", *arguments], arguments, strict=False):
        found = (
            None
            if argument.startswith("-") or earlier in _FLAGS_WITH_PATHS
            else _OVERRIDE.fullmatch(argument)
        )
        if found:
            prefix = "++" if _OPEN.match(found["key"]) else found["prefix"]
            overrides.append(f"{prefix}{found['key']}={_value(found['key'], found['value'], is_sweep)}")
        else:
            (flags if argument.startswith("-") or earlier.startswith("-") else overrides).append(argument)
    return overrides + flags


def as_typed(key: str, value: Any) -> str:
    """What to put after `key=` for it to have this value."""
    if isinstance(value, Mapping):
        return f"{{{','.join(f'{name}:{as_typed(str(), each)}' for name, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(as_typed('', each) for each in value)}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_plain = re.fullmatch(r"(?!(null|true|false|inf|nan)$)[A-Za-z][\w.]*", value, re.ASCII | re.IGNORECASE)
    if is_plain or (_TEXTS.fullmatch(key) and re.fullmatch(r"[^'\"\[{$][^$]*", value) and value != "null"):
        return value
    # A shell then needs only single quotes around it.
    return QuotedString(value.replace("${", "\\${"), Quote.double).with_quotes()


def _value(key: str, value: str, is_sweep: bool) -> str:
    name = key.rpartition(".")[2]
    is_list = _LISTS.fullmatch(name) or _OWN_LISTS.fullmatch(key)
    is_text = is_list or _TEXTS.fullmatch(name) or _OWN_TEXTS.fullmatch(key)
    if value == "null" or _QUOTED.fullmatch(value) or (is_sweep and value.startswith("choice(")):
        return value
    if not is_text:
        return _with_accents_quoted(value)
    if _FLAT_LIST.fullmatch(value):
        return f"[{_quote_each(value[1:-1])}]"
    if value.startswith(("[", "{")) and value.endswith(("]", "}")):
        return _with_accents_quoted(value)
    if is_list:
        return f"[{_quote_each(value)}]"
    is_swept = is_sweep and len(value) > 1 and not value.startswith("kafka://")
    return _quote_each(value) if is_swept else _quote(value)


def _with_accents_quoted(value: str) -> str:
    """Hydra's grammar takes letters beyond ASCII only within quotes."""
    return _WORDS.sub(
        lambda word: word[0] if word[1] or word[0].isascii() else _quote(word[0].strip()), value
    )


def _quote_each(items: str) -> str:
    return ",".join(_quote(item.strip()) for item in items.split(",") if item.strip())


def _quote(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
