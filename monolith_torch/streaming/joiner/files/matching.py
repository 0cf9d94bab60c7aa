"""From events that lie together by their ids to examples."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.sampling import keep_negatives
from monolith_torch.features.columns.ids import hash_text
from monolith_torch.features.columns.tabulation import to_column
from monolith_torch.features.columns.values import to_mask
from monolith_torch.features.ragged import one_array
from monolith_torch.kernels.joining.digests import blake2b
from monolith_torch.kernels.joining.sums import exact_sums
from monolith_torch.streaming.joiner.files.event_reader import EVENT, REQUEST
from monolith_torch.streaming.joiner.files.json_text import (
    STRING,
    dumped,
    dumped_numbers,
    joined,
    packed,
    parsed,
)
from monolith_torch.streaming.joiner.files.refusals import Refusals
from monolith_torch.streaming.joiner.spec import JoinSpec
from monolith_torch.streaming.joiner.window import NO_REQUEST, PAST_ITS_WINDOW


def id_keys(events: pa.Table) -> np.ndarray:
    """Equal for equal ids, and seldom for others."""
    return hash_text(one_array(events["id"])).ids.astype(np.float64)


class Matcher:
    def __init__(self, spec: JoinSpec, refusals: Refusals) -> None:
        self._spec = spec
        self._refusals = refusals
        self._counts = refusals.counts

    def examples(self, tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """`id`, `time`, `example` and `is_positive`, of events sorted by `id_keys`, requests first."""
        held = EVENT.empty_table()
        for table in tables:
            if len(table):
                events = pa.concat_tables([held, table]).combine_chunks()
                keys = id_keys(events)
                # The next table may have more of the last key.
                examples, held = self._match(events, keys == keys[-1])
                yield examples
        if len(held):
            yield self._match(held, np.zeros(len(held), bool))[0]

    def _match(self, events: pa.Table, is_open: np.ndarray) -> tuple[pa.Table, pa.Table]:
        """The examples of the ids that are not open, and those events of the others that still matter."""
        ids, columns = _codes(events["id"]), events["column"].to_numpy()
        is_request, first = columns == REQUEST, np.full(len(events), len(events))
        np.minimum.at(first, ids[is_request], np.flatnonzero(is_request))
        owners = first[ids]
        matters = is_first = owners == np.arange(len(events))
        self._counts.duplicates += int(is_request.sum() - is_first.sum())
        is_claimed = self._claim(events, owners, ~is_request)
        requests = np.flatnonzero(is_first & ~is_open)
        values = {}
        for number, name in enumerate(self._spec.labeller.columns):
            rows = self._distinct(name, events, np.flatnonzero(is_claimed & (columns == number)), owners)
            matters[rows] = True
            texts, places = self._combined(
                name, one_array(events["value"]).take(rows), owners[rows], len(events)
            )
            values[name] = texts, places[requests]
        examples = self._examples(events.select(["id", "time", "record"]).take(requests), values)
        return examples, events.filter(matters & is_open)

    def _claim(self, events: pa.Table, owners: np.ndarray, is_action: np.ndarray) -> np.ndarray:
        """Which actions lie in the window of their request. The others are refused."""
        times = events["time"].to_numpy()
        opened = np.append(times, np.inf)[owners]
        is_orphan = is_action & (times < opened - self._spec.window)
        is_late = is_action & (times > opened + self._spec.window)
        records = events.select(["source", "offset", "record"])
        self._refusals.refuse("late", records.filter(is_late), lambda _: PAST_ITS_WINDOW)
        self._refusals.refuse("orphaned", records.filter(is_orphan), lambda _: NO_REQUEST)
        return is_action & ~is_orphan & ~is_late

    def _distinct(self, name: str, events: pa.Table, rows: np.ndarray, owners: np.ndarray) -> np.ndarray:
        """`rows` without repeats, by owner and then in the order of their `Observation`s."""
        if not len(rows):
            return rows
        said = events.select(["listed", "moment", "value", "twin"]).take(rows)
        values = one_array(said["value"]).fill_null("null").dictionary_encode()
        ranks = values.indices.to_numpy()
        if self._spec.labeller.combine[name] == "last":
            ranks = pc.rank(pa.array(map(repr, parsed(values.dictionary)), STRING)).to_numpy()[ranks]
        keys = [
            _codes(said["twin"]),
            ranks,
            said["moment"].to_numpy(),
            said["listed"].to_numpy(),
            owners[rows],
        ]
        order = np.lexsort(keys)
        is_new = np.append(True, np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
        self._counts.duplicates += int((~is_new).sum())
        return rows[order[is_new]]

    def _combined(
        self, name: str, texts: pa.Array, owners: np.ndarray, size: int
    ) -> tuple[pa.Array, np.ndarray]:
        """The column's values as JSON, and for each of `size` owners the place of its own."""
        labeller, places = self._spec.labeller, np.zeros(size, np.int64)
        places[owners] = 1
        owners, texts = owners[to_mask(texts.is_valid())], texts.drop_null()
        bounds = np.append(np.flatnonzero(np.diff(owners, prepend=-1)), len(owners))
        if labeller.combine[name] == "last":
            coded = texts.take(bounds[1:] - 1).dictionary_encode()
            texts, chosen = coded.dictionary, coded.indices.to_numpy()
        else:
            numbers, results = texts.cast(pa.float64()).to_numpy().copy(), np.empty(len(bounds) - 1)
            if labeller.combine[name] == "sum":
                exact_sums(numbers, bounds, results)
            else:
                np.maximum.reduceat(numbers, bounds[:-1], out=results)
            texts, chosen = dumped_numbers(results), np.arange(len(results))
        places[owners[bounds[:-1]]] = 2 + chosen
        return pa.concat_arrays([pa.array([dumped(labeller.no_action[name]), "null"], STRING), texts]), places

    def _examples(self, requests: pa.Table, values: dict[str, tuple[pa.Array, np.ndarray]]) -> pa.Table:
        spec, raw, fields = self._spec, {}, []
        for name, (texts, places) in values.items():
            if spec.labeller.columns[name].is_number:
                raw[name] = pc.if_else(pc.equal(texts, "null"), None, texts).cast(pa.float64()).take(places)
            else:
                raw[name] = to_column(parsed(texts), False, None).take(places)
            fields.append(joined(f",{dumped(name)}:", texts).take(places))
        is_positive = spec.labeller.have_positives(pa.table(raw))
        # The record's own bytes go on, so no value of it can change on the way.
        opened = pc.binary_slice(one_array(requests["record"]).view(pa.large_binary()), 0, -1).view(STRING)
        texts = joined(opened, *fields, "," + dumped(spec.constants)[1:])
        examples = requests.select(["id", "time"]).append_column("example", texts)
        examples = examples.append_column("is_positive", pa.array(is_positive))
        if spec.negative_rate < 1 and len(requests):
            digests = np.empty(len(requests), np.uint64)
            blake2b(*packed(one_array(requests["id"])), digests, np.empty((3, 16), np.uint64))
            is_lucky = keep_negatives(digests.view(np.int64), spec.negative_rate, spec.seed)
            examples = examples.filter(is_positive | is_lucky)
        self._counts.examples += len(examples)
        self._counts.positives += int(is_positive.sum())
        self._counts.sampled_out += len(requests) - len(examples)
        return examples


def _codes(texts: pa.ChunkedArray) -> np.ndarray:
    return one_array(texts).dictionary_encode().indices.to_numpy()
