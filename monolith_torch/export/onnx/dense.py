"""Tracing a model from its pooled rows to its predictions."""

import copy
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from monolith_torch.errors import InputError, first_line
from monolith_torch.export.onnx.inputs import IdInput
from monolith_torch.models import Model
from monolith_torch.models.scoring import joined
from monolith_torch.serving.outputs import label_outputs

if TYPE_CHECKING:
    import onnx

OPSET = 18
BATCH = "batch"
# No axis of a model is likely to have this size, with which the tracer might confuse it.
_TRACED_ROWS = 11


class _GivenRows(Mapping[str, torch.Tensor]):
    """Stands in for `Embeddings`, with rows that are inputs of the graph."""

    def __init__(self, inputs: Sequence[IdInput], tensors: Mapping[str, torch.Tensor]) -> None:
        self._inputs, self._tensors = {each.name: each for each in inputs}, tensors

    def __len__(self) -> int:
        return len(self._inputs)

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def __getitem__(self, feature: str) -> torch.Tensor:
        return self._tensors[feature]

    def stack(self, segment: str | None = None) -> torch.Tensor:
        return torch.stack(self._pooled(segment), dim=1)

    def concat(self, segment: str | None = None) -> torch.Tensor:
        return torch.cat(self._pooled(segment), dim=1)

    def sequence(self, feature: str, segment: str | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        return self._segments(feature)[segment], self._tensors[self._inputs[feature].mask_name]

    def _pooled(self, segment: str | None) -> list[torch.Tensor]:
        parts = (self._segments(name) for name, each in self._inputs.items() if not each.length)
        return [own[segment] for own in parts if segment in own]

    def _segments(self, feature: str) -> dict[str | None, torch.Tensor]:
        segments, row = self._inputs[feature].table.segments, self[feature]
        parts = row.split([each.dim for each in segments], dim=-1)
        return {None: row, **{each.name: part for each, part in zip(segments, parts, strict=True)}}


class _TracedBatch:
    """Stands in for `Batch`. Its length is a constant, since `len` would pin the graph to one batch size."""

    def __init__(self, numbers: torch.Tensor) -> None:
        self.numbers = numbers

    def __len__(self) -> int:
        return _TRACED_ROWS


class _DenseHalf(nn.Module):
    """The model's own `forward`, so that a subclass is exported as it runs, with the lookup cut out."""

    def __init__(self, model: Model, inputs: Sequence[IdInput], names: Sequence[str]) -> None:
        super().__init__()
        self._inputs, self._names = inputs, names
        self.model: Any = copy.copy(model)
        self.model._modules = {n: each for n, each in model._modules.items() if n not in ("tables", "past")}
        vars(self.model)["ids_of"] = lambda batch: None
        self._outputs = label_outputs(model.tasks)

    def forward(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        model, given, rows = self.model, dict(zip(self._names, tensors, strict=True)), tensors[0].shape[0]
        model.tables = lambda ids: _GivenRows(self._inputs, given)
        numbers = [given[name] for name in model.features.number_names]
        batch = _TracedBatch(torch.cat(numbers, dim=1) if numbers else tensors[0].new_zeros(rows, 0))
        outputs = model.base_rate(joined(model(batch), rows, model.tasks, model), batch)
        predicted = model.tasks.predict(outputs)
        return tuple(
            predicted[each.label].reshape(rows, len(each.classes))
            if each.classes
            else predicted[each.label].reshape(rows)
            for each in self._outputs
        )


def dense_graph(model: Model, inputs: Sequence[IdInput]) -> "onnx.ModelProto":
    """It takes each id feature's pooled row, each unpooled feature's mask, and the numeric features."""
    examples = {each.name: torch.zeros(_TRACED_ROWS, *each.positions, each.table.dim) for each in inputs}
    examples |= {
        e.mask_name: torch.ones(_TRACED_ROWS, e.length, dtype=torch.bool) for e in inputs if e.length
    }
    examples |= {spec.name: torch.zeros(_TRACED_ROWS, spec.size) for spec in model.features.numbers}
    half, batch = _DenseHalf(model, inputs, list(examples)).eval(), torch.export.Dim(BATCH)
    try:
        with _quietly():
            shapes = ([{0: batch}] * len(examples),)
            traced = torch.export.export(
                half, (list(examples.values()),), dynamic_shapes=shapes, strict=False
            )
            traced = traced.run_decompositions({torch.ops.aten.asinh.default: _asinh})
            program = torch.onnx.export(traced, dynamo=True, opset_version=OPSET, verbose=False)
    except Exception as error:
        raise InputError(
            f"{type(model).__name__} cannot be exported to ONNX: {first_line(error)}. It must read its "
            "tables through `embed`, and the rest must be traceable by torch.export for any batch size"
        ) from error
    assert program is not None
    return _renamed(program.model_proto, list(examples), [each.name for each in label_outputs(model.tasks)])


def _asinh(values: torch.Tensor) -> torch.Tensor:
    """ONNX Runtime has that operator for float32 alone."""
    return values.sign() * (values.abs() + (values * values + 1).sqrt()).log()


def _renamed(traced: "onnx.ModelProto", inputs: list[str], outputs: list[str]) -> "onnx.ModelProto":
    """Inner names get a prefix, so that none is a feature's. Stack traces with local paths are dropped."""
    from onnx import compose, helper

    model = compose.add_prefix(traced, "dense/")
    graph = model.graph
    del graph.value_info[:]
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del part.metadata_props[:]
    named = [*zip(graph.input, inputs, strict=True), *zip(graph.output, outputs, strict=True)]
    nodes = [
        *(helper.make_node("Identity", [name], [value.name]) for value, name in named[: len(inputs)]),
        *graph.node,
        *(helper.make_node("Identity", [value.name], [name]) for value, name in named[len(inputs) :]),
    ]
    for value, name in named:
        value.name, value.type.tensor_type.shape.dim[0].dim_param = name, BATCH
    graph.CopyFrom(helper.make_graph(nodes, "dense", graph.input, graph.output, graph.initializer))
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own internals, such as torchvision being absent."""
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [each.level for each in loggers]
    try:
        for each in loggers:
            each.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for each, level in zip(loggers, levels, strict=True):
            each.setLevel(level)
