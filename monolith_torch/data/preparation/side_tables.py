"""Loading side tables, and logging how many rows find their key in them."""

import dataclasses
import logging
import re
from collections.abc import Collection
from functools import partial

import numpy as np

from monolith_torch.data.blocks import Blocks, naming, with_columns
from monolith_torch.data.formats.dialect import Dialect
from monolith_torch.data.formats.listing import list_files
from monolith_torch.data.formats.parsed import ColumnSelection
from monolith_torch.data.formats.reading import FileReader, with_progress
from monolith_torch.data.formats.schemas import concatenate
from monolith_torch.data.formats.text.plain_copy import EncodingError
from monolith_torch.data.preparation.list_columns import as_list
from monolith_torch.data.preparation.quantiles import checkable
from monolith_torch.errors import InputError
from monolith_torch.features import Features, Id, Lookup, RawColumns, read_ids
from monolith_torch.features.columns.matches import Matches
from monolith_torch.features.derived import READING_OPTIONS, gives_numbers
from monolith_torch.features.encoded import encode_features
from monolith_torch.features.specs import delimiters, id_columns, spelled_ids

logger = logging.getLogger(__name__)

_PLAIN = Dialect()
_SAMPLE_ROWS, _SAMPLE_BLOCKS = 200_000, 64
_WARN_BELOW = 0.9


def with_side_tables(features: Features, main: Dialect = _PLAIN) -> Features:
    """Load every lookup's side table that is not loaded yet. `main` is the dialect of the main data."""

    def filled(spec: Lookup) -> Lookup:
        errors: list[InputError] = []
        for dialect in _dialects(spec, main):
            try:
                return _filled(spec, dialect, features.id_rules)
            except InputError as error:
                errors.append(error)
        cause = next((error for error in errors if not isinstance(error, EncodingError)), errors[-1])
        options = "|".join(READING_OPTIONS)
        raise type(cause)(re.sub(rf"(?<= )data\.({options})\b", r"the lookup's \1", str(cause))) from None

    return features.replacing(lambda s: filled(s) if isinstance(s, Lookup) and not s.contents else s)


def _dialects(spec: Lookup, main: Dialect) -> list[Dialect]:
    """List the dialects to try for a side table, in order. The lookup's own options apply in each.

    The main data's number format is tried first, because 1.234 parses under either format. Its encoding is
    tried after UTF-8, because most encodings would decode UTF-8 wrongly without an error.
    """
    numbers = Dialect(decimal=main.decimal, thousands=main.thousands, units=main.units, missing=main.missing)
    encoded = dataclasses.replace(numbers, encoding=main.encoding)
    marked = dataclasses.replace(encoded, delimiter=main.delimiter, quote=main.quote, escape=main.escape)
    skipping = dataclasses.replace(marked, skip_rows=None if main.names else main.skip_rows)
    bases = [numbers, _PLAIN, encoded]
    bases += [
        dataclasses.replace(each, encoding=name)
        for each in (marked, skipping)
        for name in ("utf-8", main.encoding)
    ]
    own = spec.reading_options
    own = {"decimal": ".", "thousands": None} | own if own.keys() & {"decimal", "thousands"} else own
    return list(dict.fromkeys(dataclasses.replace(base, **own) for base in bases))


def _filled(spec: Lookup, dialect: Dialect, id_rules: int) -> Lookup:
    if spec.path is None:
        raise InputError(f"feature {spec.name!r} needs the `path` of its side table")
    read = spec.side_columns
    wanted = ColumnSelection([each.column for each in read], id_columns(read), delimiters(read))
    reader = FileReader(wanted, dialect)
    tables = []
    for chunk in reader.chunks(with_progress(list_files(spec.path))):
        spec = dataclasses.replace(spec, value=as_list(spec.value, chunk.select(wanted.columns), id_rules))
        # Validate now, while an error can still name the file and the line.
        keys = Features([Id(f"{spec.value.name}:key", spec.table_key)], id_rules=id_rules)
        own = keys.plus(numbers=[spec.value]) if gives_numbers(spec) else keys.plus(ids=[spec.value])
        chunk = chunk.good_rows(own, reader.skipped, labelled=False) if dialect.skip_bad_rows else chunk
        chunk.encode(own, labelled=False)
        tables.append(chunk.select(wanted.columns))
    if not tables:
        raise InputError(f"{spec.path} has no rows")
    table = concatenate(tables)
    with naming(str(spec.path), range(len(table))):
        spec = spec.filled(table, id_rules)
    reader.skipped.report()
    return spec


def report_keys(features: Features, blocks: Blocks, span: range, reported: Collection[str] = ()) -> None:
    """Log the fraction of sampled rows that find a key, for each lookup that is not in `reported`."""
    lookups = [
        s for s in (*features.ids, *features.numbers) if isinstance(s, Lookup) and s.name not in reported
    ]
    if not lookups:
        return
    features, windows = checkable(features), list(blocks.windows(span))
    count = min(len(windows), _SAMPLE_BLOCKS, 1 + len(windows) * _SAMPLE_ROWS // max(1, len(span)))
    matches = {spec.name: Matches(spec.contents.has) for spec in lookups if spec.contents}
    readers = {spec.name: spec for spec in features.ids}
    for place in np.linspace(0, len(windows) - 1, count, dtype=int):
        raw = with_columns(blocks.read(windows[place], features.columns), features.columns)
        encode_features(columns := RawColumns(raw, features.id_rules), features.ids, (), ())
        for spec in lookups:
            keys = columns.ids[spec.key] if spec.key in columns.ids else read_ids(columns, spec.key)
            matches[spec.name].add(keys, partial(spelled_ids, readers.get(spec.key, Id(spec.key)), columns))
    for spec in lookups:
        own, of = matches[spec.name], "" if count == len(windows) else " sampled"
        found, spelling = own.count - own.unknown, own.likely_spelling()
        what = "rows" if own.is_one_a_row else "ids"
        logger.log(
            logging.WARNING if spelling or found < _WARN_BELOW * own.count else logging.INFO,
            "%s",
            f"The side table of {spec.name!r} has a key for {found:,} of {own.count:,}{of} {what} "
            f"({found / max(1, own.count):.1%})."
            + (f" {own.unknown:,} of {own.count:,} find no key{own.example}." if own.unknown else "")
            + (f" Most of those would find one {spelling}." if spelling else ""),
        )
