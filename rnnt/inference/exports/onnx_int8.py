"""The weight matrices of an ONNX model as unsigned bytes.

Signed ones would be wrong on x86 CPUs without VNNI, where ONNX Runtime adds pairs of their products in 16 bits.
"""

import os
import tempfile
from collections.abc import Iterator

import numpy as np
import onnx
from onnxruntime import quantization


def quantized(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with its constant matrices in bytes."""
    _sink_weights(model.graph)
    with tempfile.TemporaryDirectory() as folder:
        # One scale for each matrix: ONNX Runtime cannot run per-channel scales on attention's stacks of matrices.
        quantization.quantize_dynamic(
            model,
            path := os.path.join(folder, "model.onnx"),
            ["MatMul", "Gather"],
            weight_type=quantization.QuantType.QUInt8,
            extra_options={"EnableSubgraph": True},
        )
        model = onnx.load(path)
    del model.graph.value_info[:]  # The quantizer's notes on every tensor, which a runtime infers by itself.
    return model


def unsigned(serialized: bytes) -> bytes:
    """Adds 128 to an older export's signed weights and to their zero points, which leaves their values as they are.

    The runtime's own switch for this, `session.x64quantprecision`, fails to load our `stream` functions.
    """
    if b"MatMulInteger" not in serialized:  # A float model, which takes seconds to parse if it is large.
        return serialized
    model = onnx.load_from_string(serialized)
    graphs = list(_graphs(model.graph))
    operands = {
        name for graph in graphs for node in graph.node if node.op_type == "MatMulInteger" for name in node.input
    }
    signed = [x for graph in graphs for x in graph.initializer if x.name in operands and x.data_type == x.INT8]
    for tensor in signed:
        shifted = onnx.numpy_helper.to_array(tensor).astype(np.int16) + 128
        tensor.CopyFrom(onnx.numpy_helper.from_array(shifted.astype(np.uint8), tensor.name))
    return model.SerializeToString() if signed else serialized


def _sink_weights(graph: onnx.GraphProto) -> None:
    """TensorFlow hands a loop its weights as variables, which the quantizer overlooks. This makes them constants."""
    matrices = {weight.name: weight for weight in graph.initializer if len(weight.dims) > 1}
    for loop in (node for node in graph.node if node.op_type == "Loop"):
        body = onnx.helper.get_node_attr_value(loop, "body")
        for k in reversed(range(len(loop.input) - 2)):  # The count and the condition come first.
            name = body.input[2 + k].name
            unchanged = body.output[1 + k].name == name
            if loop.input[2 + k] in matrices and unchanged and loop.output[k] not in _reads(graph):
                body.initializer.append(matrices[loop.input[2 + k]])
                body.initializer[-1].name = name
                del loop.input[2 + k], body.input[2 + k], body.output[1 + k], loop.output[k]
        _sink_weights(body)
    for name in matrices.keys() - _reads(graph):
        graph.initializer.remove(matrices[name])


def _reads(graph: onnx.GraphProto) -> set[str]:
    graphs = list(_graphs(graph))
    inputs = {name for each in graphs for node in each.node for name in node.input}
    return inputs | {output.name for each in graphs for output in each.output}


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """The graph, and the bodies of its loops and branches at any depth."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)
