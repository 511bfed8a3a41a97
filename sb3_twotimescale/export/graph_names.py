"""Set the final input and output names of an ONNX graph."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from onnx import GraphProto

INTERNAL_PREFIX = "internal"


def _iter_graphs(graph: "GraphProto") -> Iterator["GraphProto"]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iter_graphs(attribute.g)


def rename_interface(content: bytes, names: dict[str, str], examples: dict[str, np.ndarray]) -> bytes:
    """Rename the values of a serialised model, and declare the inputs that torch dropped because they are unused.

    :param names: the final name of each input and output, by its current name
    :param examples: a batch for each input, by its final name
    """
    import onnx

    model = onnx.load_from_string(content)
    # An internal value may already have one of the final names.
    renames = {name: f"{INTERNAL_PREFIX}/{name}" for name in names.values()} | names
    for graph in _iter_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
            value.name = renames.get(value.name, value.name)
        for node in graph.node:
            node.input[:] = [renames.get(name, name) for name in node.input]
            node.output[:] = [renames.get(name, name) for name in node.output]
    del model.graph.input[:]
    for name, example in examples.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, ["batch", *example.shape[1:]]))
    return model.SerializeToString()
