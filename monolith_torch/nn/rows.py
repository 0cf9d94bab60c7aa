"""The part that every embedding module has: its tables' place in a store, and the lookups in them."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.features.bags import PackedBags
from monolith_torch.nn import table_state
from monolith_torch.nn.eager import eager
from monolith_torch.nn.lookup.fused_tables import FusedTables, InitRows
from monolith_torch.nn.lookup.packing import Packed
from monolith_torch.nn.lookup.pull import PooledLookup
from monolith_torch.nn.row_parameter import Binding, PendingUpdate
from monolith_torch.table.config import TableConfig
from monolith_torch.table.distinct import find_distinct
from monolith_torch.table.local_store import LocalStore
from monolith_torch.table.store import Store, TableIds


@dataclass
class Embedded:
    """What one `FusedTables` made of an input: a tensor for each segment."""

    fused: FusedTables
    lookup: PooledLookup
    vectors: Sequence[torch.Tensor]

    def whole_rows(self) -> torch.Tensor:
        return self.vectors[0] if len(self.vectors) == 1 else torch.cat(list(self.vectors), dim=-1)


class DistinctRows(NamedTuple):
    """What the store gave for one `FusedTables`, before it is pooled."""

    fused: FusedTables
    lookup: PooledLookup
    rows: np.ndarray
    is_trained: bool


class _Request(NamedTuple):
    """The input of one `FusedTables`, and its distinct ids."""

    packed: Packed
    id_offsets: np.ndarray
    distinct: TableIds
    counts: np.ndarray
    inverse: np.ndarray


class Rows(nn.Module):
    """Holds a module's tables. As a child module, it customizes saving and `.to()` for the rows alone."""

    def __init__(self, configs: Sequence[TableConfig], unpooled: Mapping[str, int] | None = None) -> None:
        super().__init__()
        self.configs = {config.name: _seeded(config) for config in configs}
        # Stored format 1 has no seeds: they were those that the program gives, or else this one.
        self._given_seeds = {config.name: config.seed for config in configs if config.seed is not None}
        self.unstored_seed = 0
        if len(self.configs) != len(configs):
            raise InputError("each table of a module needs a name of its own")
        self.binding = Binding(LocalStore(self.configs))
        self.keys = {name: name for name in self.configs}
        self.fused_tables = FusedTables.of(list(self.configs.values()), unpooled or {})
        self._modes: dict[str, str] = {}
        # Features whose ids are trained, but not counted as occurrences.
        self.uncounted: frozenset[str] = frozenset()
        self.in_state_dict = True
        self._output = torch.empty(0)  # has the device and the dtype that vectors are delivered in
        self._prefetched: list[tuple[Any, Future[list[Embedded]]]] = []
        for number, fused in enumerate(self.fused_tables):
            for parameter in fused.parameters:
                self.register_parameter(f"{parameter.segment.replace('.', '_')}_{number}", parameter)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prefetched": []}

    @property
    def store(self) -> Store:
        return self.binding.store

    @property
    def device(self) -> torch.device:
        """The device on which embeddings are returned."""
        return self._output.device

    @property
    def seeds(self) -> dict[str, int]:
        return {name: int(config.seed or 0) for name, config in self.configs.items()}

    def reseed(self, seeds: Mapping[str, int]) -> None:
        """Give these tables other seeds, here and in the store. Their rows stay."""
        changed = {
            name: replace(self.configs[name], seed=seed)
            for name, seed in seeds.items()
            if seed != self.configs[name].seed
        }
        # A replica's tables have no seed, since they make no rows.
        seeded = {key for key, config in self.store.configs.items() if config.seed is not None}
        if stored := {
            self.keys[name]: config for name, config in changed.items() if self.keys[name] in seeded
        }:
            self.store.create(stored)
        self._reconfigure(changed)

    def _reconfigure(self, changed: Mapping[str, TableConfig]) -> None:
        self.configs |= changed
        for fused in self.fused_tables:
            fused.configure([self.configs[config.name] for config in fused.configs], self._modes)

    def rebind(self, store: Store, keys: dict[str, str]) -> None:
        """From now on find the tables in `store`, under these names. Pending gradients are dropped."""
        self.binding.store, self.keys = store, keys
        for fused in self.fused_tables:
            fused.keys = tuple(keys[config.name] for config in fused.configs)
        self.zero_grad()

    def pool_by(self, modes: Mapping[str, str]) -> None:
        """Pool these features in their own ways, whatever their tables' `mode`."""
        if not modes.items() <= self._modes.items():
            self._modes |= modes
            self._reconfigure({})

    @eager
    def forward(self, inputs: Any, init_rows: InitRows | None, weighted: bool = True) -> list[Embedded]:
        self._refuse_replication()
        embedded = self._take_prefetched(inputs) or self._fetch(inputs, init_rows, weighted)
        for each in embedded:
            each.vectors = each.lookup.attach(list(each.vectors), each.fused.parameters, self.training)
        return embedded

    def distinct_rows(self, inputs: Any, size: int, init_rows: InitRows | None) -> DistinctRows | None:
        """For a caller that pools them itself: if all tables are alike, and all inputs have `size` rows."""
        is_plain = self._output.is_cpu and self._output.dtype == torch.float32 and not self._prefetched
        if not is_plain or len(self.fused_tables) != 1:
            return None
        self._refuse_replication()
        [request] = self._requests(inputs, weighted=True)
        sequences = {(size, length) for length in self.fused_tables[0].unpooled.values()}
        if request.packed.weights is not None or set(request.packed.shapes) - sequences != {(size,)}:
            return None
        return self._pull([request], init_rows)[0]

    def prepare(self, inputs: PackedBags) -> None:
        """Do the part of a later lookup that reads no table, and so may run ahead on another thread."""
        inputs.prepared[self] = self._requests(inputs, weighted=True)

    def prefetch(self, inputs: Any, init_rows: InitRows | None, submit: Callable[..., Future]) -> None:
        """Begin the lookup that a later call with this very `inputs` object will finish."""
        future = submit(self._fetch_ahead, inputs, init_rows)
        self._prefetched = [*self._prefetched[-1:], (inputs, future)]

    def _take_prefetched(self, inputs: Any) -> list[Embedded] | None:
        for number, (prefetched, future) in enumerate(self._prefetched):
            if prefetched is inputs and self.training:
                del self._prefetched[number]
                return future.result()
        return None

    def _requests(self, inputs: Any, weighted: bool) -> list[_Request]:
        if isinstance(inputs, PackedBags) and inputs.is_packed and self in inputs.prepared:
            return inputs.prepared.pop(self)
        requests = []
        for fused in self.fused_tables:
            packed = fused.pack(inputs, weighted)
            batch = TableIds(fused.keys, packed.feature_ids[fused.table_features], packed.ids)
            requests.append(request := _Request(packed, batch.offsets, *find_distinct(batch)))
            if self.uncounted:
                self._recount(fused, request)
        return requests

    def _recount(self, fused: FusedTables, request: _Request) -> None:
        bounds = request.packed.feature_ids
        for table, config in enumerate(fused.configs):
            if not self.uncounted.isdisjoint(config.features):
                counts = request.counts[request.distinct.offsets[table] : request.distinct.offsets[table + 1]]
                counts[:] = 0
                for place, name in enumerate(config.features, fused.table_features[table]):
                    if name not in self.uncounted:
                        counts += np.bincount(
                            request.inverse[bounds[place] : bounds[place + 1]], None, len(counts)
                        )

    def _fetch(
        self, inputs: Any, init_rows: InitRows | None, weighted: bool, deliver: bool = True
    ) -> list[Embedded]:
        embedded = []
        for fused, lookup, rows, _ in self._pull(self._requests(inputs, weighted), init_rows):
            vectors = lookup.pool(rows, fused.dims)
            embedded.append(
                Embedded(fused, lookup, [v.to(self._output) for v in vectors] if deliver else vectors)
            )
        return embedded

    def _pull(self, requests: Sequence[_Request], init_rows: InitRows | None) -> list[DistinctRows]:
        pulls = self.store.pull([each.distinct for each in requests], self.training) if requests else []
        found = []
        for fused, (packed, id_offsets, distinct, counts, inverse), pulled in zip(
            self.fused_tables, requests, pulls, strict=True
        ):
            first_values = (
                fused.first_values(distinct, pulled, init_rows) if init_rows and self.training else None
            )
            touched = PendingUpdate(self.binding, distinct, counts, ~pulled.found, first_values)
            lookup = PooledLookup(packed, fused.table_features, fused.modes, id_offsets, inverse, touched)
            found.append(DistinctRows(fused, lookup, pulled.rows, self.training))
        return found

    def _fetch_ahead(self, inputs: Any, init_rows: InitRows | None) -> list[Embedded]:
        if not self._output.is_cuda:
            return self._fetch(inputs, init_rows, weighted=True)
        embedded = self._fetch(inputs, init_rows, weighted=True, deliver=False)
        # Each thread begins on GPU 0, where pinning memory would make a context for every worker.
        torch.cuda.set_device(device := self.device)
        # A stream of its own lets the copy run beside the current step's work.
        with torch.cuda.stream(stream := torch.cuda.Stream(device)):
            for each in embedded:
                each.vectors = [v.pin_memory().to(self._output, non_blocking=True) for v in each.vectors]
                for vectors in each.vectors:
                    vectors.record_stream(torch.cuda.default_stream(device))
        stream.synchronize()
        return embedded

    def _refuse_replication(self) -> None:
        replicated = nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
        if (
            replicated
            and isinstance(self.store, LocalStore)
            and any(p.requires_grad for p in self.parameters())
        ):
            raise InputError(
                "under DistributedDataParallel each process would train its own copy of a dynamic table, "
                "and the copies would drift apart. Put the rows on parameter servers: see mt.ps.local_cluster"
            )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._output = fn(self._output)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}clock"] = torch.tensor(self.binding.clock, device="cpu")
        for name, seed in self.seeds.items():
            destination[f"{prefix}{name}.seed"] = table_state.seed_to_tensor(seed)
        for name, key in self.keys.items() if self.in_state_dict else ():
            tensors = table_state.to_tensors(self.store.export(key))
            destination.update({f"{prefix}{name}.{part}": tensor for part, tensor in tensors.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        tables = self.keys if self.in_state_dict else {}
        expected = {
            f"{prefix}clock",
            *(f"{prefix}{name}.{part}" for name in tables for part in table_state.PARTS),
        }
        optional = [(name, part) for name in tables for part in table_state.OPTIONAL_PARTS]
        optional += [(name, "seed") for name in self.keys]
        known = expected | {f"{prefix}{name}.{part}" for name, part in optional}
        missing_keys += sorted(expected - state_dict.keys())
        unexpected_keys += [key for key in state_dict if key.startswith(prefix) and key not in known]
        self.binding.clock = int(state_dict.get(f"{prefix}clock", self.binding.clock))
        seeds: dict[str, int] = {}
        for name in self.keys:
            try:
                seeds |= self._load_table(name, f"{prefix}{name}.", state_dict)
            except InputError as error:
                error_msgs.append(f"{prefix}{name}: {error}")
        self.reseed(seeds)

    def _load_table(self, name: str, prefix: str, state_dict: Mapping[str, Any]) -> dict[str, int]:
        """Load the table's rows, if they are there and wanted, and return the seed that goes with them."""
        parts = (*table_state.PARTS, *table_state.OPTIONAL_PARTS)
        tensors = {part: state_dict[prefix + part] for part in parts if prefix + part in state_dict}
        if self.in_state_dict and not tensors.keys() >= set(table_state.PARTS):
            return {}
        seed = self._given_seeds.get(name, self.unstored_seed)
        if f"{prefix}seed" in state_dict:
            seed = table_state.seed_from_tensor(state_dict[f"{prefix}seed"])
        if self.in_state_dict:
            self.store.load(table_state.from_tensors(self.keys[name], tensors))
        return {name: seed}


def _seeded(config: TableConfig) -> TableConfig:
    """Draw a missing seed from the generator from which `nn.Embedding` draws its weights."""
    if config.seed is not None:
        return config
    return replace(config, seed=int(torch.randint(2**63 - 1, (), device="cpu")))
