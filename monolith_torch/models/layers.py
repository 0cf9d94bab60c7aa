"""The dense parts that several models use."""

from collections.abc import Collection, Mapping, Sequence
from itertools import islice, pairwise

import torch
from torch import nn

from monolith_torch.errors import InputError
from monolith_torch.models.fast.precision import gains_by_bfloat16
from monolith_torch.nn.collection import DynamicEmbeddingCollection

_FEW_FEATURES = 6


class MLP(nn.Sequential):
    """An MLP whose large hidden layers may run in bfloat16 in a trainer's step. It returns float32."""

    def input_type(self, rows: int) -> torch.dtype:
        """Returns the dtype that it computes in for this many rows, to spare the caller a conversion."""
        first = next(iter(self), None)
        is_large = type(first) is nn.Linear and len(self) > 1 and gains_by_bfloat16(rows, first.weight)
        return torch.bfloat16 if is_large else torch.float32

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling() or self.input_type(inputs.shape[0]) != torch.bfloat16:
            return super().forward(inputs)
        hidden = len(self) - isinstance(self[-1], nn.Linear)
        with torch.autocast("cpu", torch.bfloat16):
            for layer in islice(self, hidden):
                inputs = layer(inputs)
        return self[-1](inputs.float()) if hidden < len(self) else inputs.float()


def mlp(inputs: int, hidden: Sequence[int], outputs: int | None = None) -> MLP:
    """Builds linear layers with a ReLU after each hidden one, and a last one of size `outputs`, if given."""
    if not isinstance(hidden, Sequence) or not all(isinstance(size, int) and size > 0 for size in hidden):
        raise InputError(f"hidden layers are a list of sizes, such as [64, 32], not {hidden!r}")
    sizes = [inputs, *hidden]
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return MLP(*layers, *([] if outputs is None else [nn.Linear(sizes[-1], outputs)]))


def output_axis(layers: nn.Sequential, inputs: Mapping[str, slice]) -> Mapping[str, slice] | int:
    """Returns the layout of an MLP's outputs, which is that of its inputs if it has no layers."""
    sizes = [layer.out_features for layer in layers if isinstance(layer, nn.Linear)]
    return sizes[-1] if sizes else inputs


class Projection(nn.Module):
    """Projects each feature's embedding to `dim`, for dot products. Those of that dimension are unchanged."""

    def __init__(self, dims: Mapping[str, int], dim: int) -> None:
        super().__init__()
        self.dims, self.dim = list(dims.values()), dim
        # Keyed by name, so that a matrix stays with its feature when others are added. Keys may have no dots.
        self.keys = [f"of_{name}".replace("%", "%25").replace(".", "%2E") for name in dims]
        sized = zip(self.keys, self.dims, strict=True)
        self.projected = [name for name, own in dims.items() if own != dim]
        self.matrices = nn.ModuleDict(
            {key: nn.Linear(own, dim, bias=False) for key, own in sized if own != dim}
        )

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        """[batch, sum of dims] gives [batch, features, dim]."""
        if not self.matrices:
            return vectors.unflatten(1, (len(self.dims), self.dim))
        parts = zip(self.keys, vectors.split(self.dims, dim=1), strict=True)
        return torch.stack(
            [self.matrices[key](own) if key in self.matrices else own for key, own in parts], dim=1
        )


class Gains(nn.Module):
    """A learned factor for each feature that shares its table, for sums that weigh all features alike.

    A candidate item need not count the same as that item in a history. The factor also lets a feature that a
    warm start adds to a trained table begin with no effect.
    """

    places: torch.Tensor

    def __init__(self, tables: DynamicEmbeddingCollection) -> None:
        super().__init__()
        readers = [(name, config) for config in tables.rows.configs.values() for name in config.features]
        places = {
            name: place for place, (name, table) in enumerate(readers) if table.features != (table.name,)
        }
        self.names = dict.fromkeys(places, 1)
        self.register_buffer(
            "places", torch.tensor(list(places.values()), dtype=torch.int64), persistent=False
        )
        self.weight = nn.Parameter(torch.ones(len(places))) if places else None

    def forward(self, fields: torch.Tensor) -> torch.Tensor:
        """Scales `[batch, features, any]` along its second axis."""
        if self.weight is None:
            return fields
        return fields * self.weight.new_ones(fields.shape[1]).index_put((self.places,), self.weight)[:, None]

    def silence_all_but(self, kept: Collection[str]) -> None:
        if self.weight is not None:
            self.weight.data.copy_(torch.tensor([name in kept for name in self.names]))


class Scale(nn.Module):
    """Shrinks a sum over many features to the size that it would have with a few.

    The row optimizers move each weight by about the same amount, whether its feature matters or not. So a sum
    of first-order weights grows as the square root of the number of features, and a sum over pairs as its
    square.
    """

    factor: torch.Tensor

    def __init__(self, features: int, power: float) -> None:
        super().__init__()
        self.register_buffer("factor", torch.tensor(min(1.0, _FEW_FEATURES / max(features, 1)) ** power))

    def forward(self, summed: torch.Tensor) -> torch.Tensor:
        return summed * self.factor


class FirstOrder(nn.Module):
    """A bias, the first-order weights of `tables` id features, and a weight for each number."""

    def __init__(self, tables: int, numbers: int, labels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(numbers, labels))
        self.bias = nn.Parameter(torch.zeros(labels))
        self.scale = Scale(tables, 0.5)

    def forward(self, id_weights: torch.Tensor, numbers: torch.Tensor) -> torch.Tensor:
        """[batch, tables, labels] and [batch, numbers] give [batch, labels]."""
        return self.scale(id_weights.sum(dim=1)) + torch.addmm(self.bias, numbers, self.weight)
