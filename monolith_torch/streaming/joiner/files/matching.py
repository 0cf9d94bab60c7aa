"""Turning requests and actions that are sorted by `request_id` into examples."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monolith_torch.data.sampling import draws
from monolith_torch.features.columns.ids import hash_text
from monolith_torch.features.columns.revisions import (
    HASHES,
    LABEL_REVISION,
    REQUEST_HASH,
    are_sampled,
    replaced_name,
)
from monolith_torch.features.columns.tabulation import to_column
from monolith_torch.features.columns.values import LABEL_DELAY, to_mask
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

_Values = dict[str, tuple[pa.Array, np.ndarray]]  # each column's values as JSON, and each request's place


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
        values, latest, said = {}, np.zeros(len(events)), np.zeros(len(events), np.int64)
        for number, name in enumerate(self._spec.labeller.columns):
            rows = self._distinct(name, events, np.flatnonzero(is_claimed & (columns == number)), owners)
            matters[rows] = True
            np.maximum.at(latest, owners[rows], events["time"].to_numpy()[rows])
            np.add.at(said, owners[rows], 1)
            texts, places = self._combined(
                name, one_array(events["value"]).take(rows), owners[rows], len(events)
            )
            values[name] = texts, places[requests]
        asked = events.select(["id", "time", "record"]).take(requests)
        if self._spec.is_early:
            examples = self._early(asked, values, latest[requests], said[requests])
        else:
            examples = self._examples(asked, values)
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
        order = np.lexsort([events["time"].to_numpy()[rows], *keys])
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

    def _examples(self, requests: pa.Table, values: _Values) -> pa.Table:
        spec, (fields, is_positive) = self._spec, self._labelled(values)
        examples = _with_fields(requests, [*fields, "," + dumped(spec.constants)[1:]], is_positive)
        if spec.negative_rate < 1:
            examples = examples.filter(is_positive | (self._hashes(requests) < spec.negative_rate * HASHES))
        return self._counted(examples, len(requests))

    def _early(self, requests: pa.Table, values: _Values, latest: np.ndarray, said: np.ndarray) -> pa.Table:
        """Emit each request at its own time, and again at its `latest` action. `said` counts its actions."""
        spec, times, hashes = self._spec, requests["time"].to_numpy(), self._hashes(requests)
        first, was_positive = self._labelled(
            {n: (texts, 0 * places) for n, (texts, places) in values.items()}
        )
        last, is_positive = self._labelled(values)
        is_kept = are_sampled(hashes, spec.negative_rate) | was_positive
        changes = np.any([to_mask(pc.not_equal(*pair)) for pair in zip(first, last, strict=True)], axis=0)
        shared = [f",{dumped(spec.constants)[1:-1]},{dumped(REQUEST_HASH)}:", pa.array(hashes).cast(STRING)]
        opening = dumped({LABEL_DELAY: 0.0, LABEL_REVISION: 0})
        firsts = _with_fields(requests, [*first, *shared, "," + opening[1:]], was_positive)
        delays = np.maximum(latest - times, 0)
        replaced = dumped({replaced_name(name): value for name, value in spec.labeller.no_action.items()})
        news = [
            f",{dumped(LABEL_DELAY)}:",
            dumped_numbers(delays),
            f",{dumped(LABEL_REVISION)}:",
            pa.array(said).cast(STRING),
        ]
        # Just after the first, also where the action seems to have come before.
        later = requests.set_column(1, "time", pa.array(np.nextafter(times + delays, np.inf)))
        lasts = _with_fields(later, [*last, *shared, *news, "," + replaced[1:]], is_positive & ~was_positive)
        examples = pa.concat_tables([firsts.filter(is_kept), lasts.filter(changes & (is_kept | is_positive))])
        return self._counted(examples.combine_chunks(), len(requests) + int(changes.sum()))

    def _labelled(self, values: _Values) -> tuple[list[pa.Array], np.ndarray]:
        """Each column as fields of JSON, and which examples are positive."""
        spec, raw, fields = self._spec, {}, []
        for name, (texts, places) in values.items():
            if spec.labeller.columns[name].is_number:
                raw[name] = pc.if_else(pc.equal(texts, "null"), None, texts).cast(pa.float64()).take(places)
            else:
                raw[name] = to_column(parsed(texts), False, None).take(places)
            fields.append(joined(f",{dumped(name)}:", texts).take(places))
        return fields, spec.labeller.have_positives(pa.table(raw))

    def _hashes(self, requests: pa.Table) -> np.ndarray:
        """As `JoinSpec.hashes`."""
        digests = np.empty(len(requests), np.uint64)
        if len(requests):
            blake2b(*packed(one_array(requests["id"])), digests, np.empty((3, 16), np.uint64))
        return draws(digests.view(np.int64), self._spec.seed)

    def _counted(self, examples: pa.Table, before_sampling: int) -> pa.Table:
        self._counts.examples += len(examples)
        self._counts.positives += pc.sum(examples["is_positive"], min_count=0).as_py()
        self._counts.sampled_out += before_sampling - len(examples)
        return examples


def _with_fields(requests: pa.Table, ending: list[str | pa.Array], is_positive: np.ndarray) -> pa.Table:
    """The record's own bytes go on, so no value of it can change on the way."""
    opened = pc.binary_slice(one_array(requests["record"]).view(pa.large_binary()), 0, -1).view(STRING)
    examples = requests.select(["id", "time"]).append_column("example", joined(opened, *ending))
    return examples.append_column("is_positive", pa.array(is_positive))


def _codes(texts: pa.ChunkedArray) -> np.ndarray:
    return one_array(texts).dictionary_encode().indices.to_numpy()
