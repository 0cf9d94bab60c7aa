"""Lookup and pooling in ONNX's standard operators, in front of the dense graph."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from monolith_torch.export.onnx.dense import BATCH
from monolith_torch.export.onnx.inputs import NO_ID, IdInput
from monolith_torch.export.onnx.tables import TableFiles


class _Lookups:
    def __init__(self, tables: Mapping[str, TableFiles]) -> None:
        self._tables = tables
        self.nodes: list[onnx.NodeProto] = []
        self.initializers = [_external(files, array) for files in tables.values() for array in files.arrays]

    def add(self, feature: IdInput) -> dict[str, str]:
        """Returns the value for each input of the dense graph that the feature feeds."""
        op, ids, files = self._op, feature.name, self._tables[feature.table.name]
        first = op("Gather", files.path("starts"), op("Mod", ids, files.buckets))
        window = op("Add", op("Unsqueeze", first, [-1]), list(range(files.window)))
        matches = op("Equal", op("Gather", files.path("ids"), window), op("Unsqueeze", ids, [-1]))
        places = op("ReduceMin", op("Where", matches, window, files.count), [-1], keepdims=0)
        axis = 1 + len(feature.positions)
        pooled = op("ReduceSum", op("Gather", files.path("rows"), places), [axis], keepdims=0)
        if feature.pooling == "sum" and not feature.length:
            return {feature.name: pooled}

        # An id without a row counts, as zeros. Padding does not.
        is_padding = op("Equal", ids, NO_ID)
        if feature.table.padding_idx is not None:
            is_padding = op("Or", is_padding, op("Equal", ids, feature.table.padding_idx))
        count = op("ReduceSum", op("Cast", op("Not", is_padding), to=TensorProto.FLOAT), [axis], keepdims=0)
        if feature.pooling != "sum":
            divisor = op("Unsqueeze", op("Max", count, 1.0), [-1])
            pooled = op("Div", pooled, divisor if feature.pooling == "mean" else op("Sqrt", divisor))
        return {feature.name: pooled} | (
            {feature.mask_name: op("Greater", count, 0.0)} if feature.length else {}
        )

    def _op(self, kind: str, *arguments: Any, **attributes: Any) -> str:
        """An argument is a value's name, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in arguments]
        self.nodes.append(helper.make_node(kind, names, [f"lookup/{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value: Any) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        self.initializers.append(numpy_helper.from_array(array, f"constant/{len(self.initializers)}"))
        return self.initializers[-1].name


def with_lookups(
    dense: onnx.ModelProto, features: Sequence[IdInput], tables: Mapping[str, TableFiles]
) -> onnx.ModelProto:
    """The whole model: it takes ids where `dense` takes their rows."""
    model, lookups = copy.deepcopy(dense), _Lookups(tables)
    graph, fed = model.graph, {name: value for each in features for name, value in lookups.add(each).items()}
    for node in graph.node:
        node.input[:] = [fed.get(name, name) for name in node.input]
    ids = [
        helper.make_tensor_value_info(each.name, TensorProto.INT64, [BATCH, *each.positions, f"ids_{number}"])
        for number, each in enumerate(features)
    ]
    inputs = [*ids, *(value for value in graph.input if value.name not in fed)]
    nodes, initializers = [*lookups.nodes, *graph.node], [*lookups.initializers, *graph.initializer]
    graph.CopyFrom(helper.make_graph(nodes, "model", inputs, graph.output, initializers))
    return model


def _external(files: TableFiles, array: str) -> TensorProto:
    """A graph holds at most 2 GB itself."""
    kind, shape = files.arrays[array]
    tensor = TensorProto(name=files.path(array), dims=shape, data_location=TensorProto.EXTERNAL)
    tensor.data_type = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
    tensor.external_data.add(key="location", value=files.path(array))
    return tensor
