"""Tables that are looked up, and trained, as one: those of one group whose rows have the same segments."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from monolith_torch.errors import InputError
from monolith_torch.features.bags import PackedBags
from monolith_torch.nn.lookup.packing import Packed, pack, pack_jagged, pack_whole, unpack_jagged
from monolith_torch.nn.row_parameter import RowParameter
from monolith_torch.table.config import MODES, TableConfig
from monolith_torch.table.store import Pulled, TableIds

InitRows = Callable[[str, torch.Tensor], torch.Tensor]


class FusedTables:
    """`features` are the inputs that it takes, table by table. `keys` are its tables' names in the store.

    `unpooled` has the length of each feature that is to come out as a sequence.
    """

    def __init__(self, configs: Sequence[TableConfig], unpooled: Mapping[str, int]) -> None:
        self.configure(configs, {})
        self.keys = tuple(config.name for config in configs)
        self.features = [feature for config in configs for feature in config.features]
        self.unpooled = {name: length for name, length in unpooled.items() if name in self.features}
        self.table_features = np.cumsum([0, *(len(config.features) for config in configs)])
        self.dims = [segment.dim for segment in configs[0].segments]
        self.parameters = [
            RowParameter(segment.name, number, segment.dim, configs[0].group)
            for number, segment in enumerate(configs[0].segments)
        ]

    def configure(self, configs: Sequence[TableConfig], modes: Mapping[str, str]) -> None:
        """`modes` overrides the table's pooling mode for single features."""
        by_feature = [
            replace(config, mode=modes[feature]) if modes.get(feature, config.mode) != config.mode else config
            for config in configs
            for feature in config.features
        ]
        self.configs, self.modes = configs, np.array([MODES[config.mode] for config in by_feature])
        rewrites = any(config.padding_idx is not None or config.hashing for config in configs)
        self._feature_configs = by_feature if rewrites else None

    @staticmethod
    def of(configs: Sequence[TableConfig], unpooled: Mapping[str, int]) -> list["FusedTables"]:
        alike: dict[Any, list[TableConfig]] = {}
        for config in configs:
            alike.setdefault((config.group, *((s.name, s.dim) for s in config.segments)), []).append(config)
        return [FusedTables(members, unpooled) for members in alike.values()]

    def pack(self, inputs: Any, weighted: bool) -> Packed:
        """Take these tables' features from a mapping or a KeyedJaggedTensor."""
        if isinstance(inputs, PackedBags) and inputs.is_packed:
            if list(inputs.names) == self.features and not (self._feature_configs or self.unpooled):
                return pack_whole(inputs)
            if set(inputs.names).issuperset(self.features):
                inputs = {feature: inputs.ragged(feature) for feature in self.features}
        elif not isinstance(inputs, Mapping):
            if not hasattr(inputs, "length_per_key"):
                raise InputError(f"expected a mapping of feature to ids, not {type(inputs).__name__}")
            is_plain = not (self._feature_configs or self.unpooled or inputs.variable_stride_per_key())
            if is_plain and inputs.keys() == self.features:
                return pack_jagged(inputs, self.features, weighted)
            inputs = unpack_jagged(inputs, weighted)
        try:
            values = [inputs[feature] for feature in self.features]
        except KeyError as error:
            raise InputError(f"the input has no feature {error}; it has {', '.join(inputs)}") from None
        return pack(values, self.features, self._feature_configs, self.unpooled)

    def first_values(self, batch: TableIds, pulled: Pulled, init_rows: InitRows) -> np.ndarray:
        """Calls `init_rows` for the missing ids. With no admission filter, they read as those values."""
        values = np.zeros_like(pulled.rows)
        for config, start, stop in zip(self.configs, batch.offsets, batch.offsets[1:], strict=False):
            missed = start + np.flatnonzero(~pulled.found[start:stop])
            if not len(missed):
                continue
            with torch.no_grad():
                made = torch.as_tensor(
                    init_rows(config.name, torch.from_numpy(batch.ids[missed])), device="cpu"
                )
            if made.shape != (len(missed), config.dim) or not made.isfinite().all():
                raise InputError(
                    f"init_rows must return finite values of shape [{len(missed)}, {config.dim}] for table "
                    f"{config.name!r}, and returned shape {list(made.shape)}"
                )
            values[missed] = made.float().numpy(force=True)
            if config.min_count == 1 and config.admit_probability == 1:
                pulled.rows[missed] = values[missed]
        return values
