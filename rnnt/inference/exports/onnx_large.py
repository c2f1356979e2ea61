"""The matrices of a large encoder, which go round the converter: neither its graphs nor an ONNX file hold 2 GB."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import onnx
import tensorflow as tf
from onnx import TensorProto, helper, numpy_helper

FILE = "encoder.weights"

_INLINE_BYTES = 1_800_000_000  # Leaves room for the rest of a model.
_ALIGNMENT = 1 << 16  # Lets a runtime map the file, on Windows too.
_ZERO, _STEPS = 128, 127
_ROTATED_CHANNELS = 64


class LargeWeights:
    """Makes matrices inputs of a function, and after its conversion makes those inputs constants.

    Args:
        variables: The matrices.
        folder: Local. If they are too large for a model's own file, all models in it share one file of them.
    """

    def __init__(self, variables: Sequence[keras.Variable], folder: str) -> None:
        self._variables = {f"matrix_{number}": variable for number, variable in enumerate(variables)}
        self._path = os.path.join(folder, FILE)
        self._is_external = 4 * sum(np.prod(variable.shape) for variable in variables) > _INLINE_BYTES
        self._offsets: dict[str, int] = {}

    def as_inputs(
        self, function: tf.types.experimental.PolymorphicFunction
    ) -> tf.types.experimental.PolymorphicFunction:
        """Returns the function with a further input for each of the matrices that it reads."""
        read = {id(variable) for variable in function.get_concrete_function().variables}
        used = {name: variable for name, variable in self._variables.items() if id(variable.value) in read}
        if not used:
            return function
        count = len(function.input_signature)

        def call(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            with keras.StatelessScope(list(zip(used.values(), inputs[count:], strict=True))):
                return function.python_function(*inputs[:count])

        specs = [tf.TensorSpec(variable.shape, variable.dtype, name) for name, variable in used.items()]
        return tf.function(call, input_signature=[*function.input_signature, *specs], autograph=False)

    def attach(self, graph: onnx.GraphProto, quantize: bool) -> None:
        """Gives those inputs their values. With `quantize`, each that is only a product's right side gets bytes."""
        names = [each.name for each in graph.input if each.name in self._variables]
        del graph.input[len(graph.input) - len(names) :]
        products = {node.input[1] for node in graph.node if node.op_type == "MatMul"}
        others = {x for node in graph.node for i, x in enumerate(node.input) if (node.op_type, i) != ("MatMul", 1)}
        rounded = (products - others).intersection(names) if quantize else set()
        for name in names:
            matrix = self._variables[name].numpy()
            if name in rounded:
                graph.initializer.extend(_in_bytes(name, matrix))
            elif self._is_external and not quantize:
                graph.initializer.append(self._external(name, matrix))
            else:
                graph.initializer.append(numpy_helper.from_array(matrix, name))
        if rounded:
            _multiply_in_bytes(graph, {name: self._variables[name].shape[0] for name in rounded})

    def _external(self, name: str, matrix: np.ndarray) -> TensorProto:
        if name not in self._offsets:
            with open(self._path, "ab") as file:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                self._offsets[name] = file.tell()
                file.write(matrix.astype("<f4", copy=False).tobytes())
        tensor = TensorProto(name=name, dims=matrix.shape, data_type=TensorProto.FLOAT)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in {"location": FILE, "offset": self._offsets[name], "length": matrix.nbytes}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor


def _rotation(width: int) -> np.ndarray:
    """The Hadamard matrix that mixes the channels of a row so wide in blocks. It is its own inverse."""
    matrix = np.ones([1, 1])
    while len(matrix) < math.gcd(width, _ROTATED_CHANNELS):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]]) / math.sqrt(2)
    return matrix.astype(np.float32)


def _in_bytes(name: str, matrix: np.ndarray) -> list[TensorProto]:
    """Rotated, and unsigned as in `onnx_int8`, with a scale for each column."""
    rotation = _rotation(len(matrix))
    matrix = (rotation @ matrix.reshape(-1, len(rotation), matrix.shape[1])).reshape(matrix.shape)
    scales = np.maximum(np.abs(matrix).max(0), 1e-30) / _STEPS
    steps = (np.rint(matrix / scales) + _ZERO).astype(np.uint8)
    return [numpy_helper.from_array(steps, name), numpy_helper.from_array(scales, f"{name}/scales")]


def _multiply_in_bytes(graph: onnx.GraphProto, widths: Mapping[str, int]) -> None:
    """Rewrites the products with the matrices of those names, whose left sides are so wide.

    A few channels of a large model are many times louder than the rest, and would leave those only a few steps. So
    both sides are first rotated, which spreads them out and keeps the product (Ashkboos et al. 2024). Then each row
    gets a scale of its own. ONNX Runtime's quantizer does neither, and makes a transcript depend on its batch.
    """
    constants: dict[str, Any] = {"zero": np.uint8(_ZERO), "step": np.float32(1 / _STEPS), "one": np.float32(1)}
    constants |= {"tiny": np.float32(1e-30), "last_axis": np.array([-1], np.int64)}
    for width in set(widths.values()):
        rotation = constants[f"rotation_{width}"] = _rotation(width)
        constants[f"blocks_{width}"] = np.array([-1, len(rotation)], np.int64)
    graph.initializer.extend(numpy_helper.from_array(np.asarray(x), f"int8/{name}") for name, x in constants.items())
    nodes: list[onnx.NodeProto] = []
    inputs: dict[str, tuple[str, str]] = {}

    def add(op: str, *operands: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, operands, [f"int8/{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in widths:
            nodes.append(node)
            continue
        rows, matrix = node.input
        if rows not in inputs:
            blocks = add("Reshape", rows, f"int8/blocks_{widths[matrix]}")
            rotated = add("Reshape", add("MatMul", blocks, f"int8/rotation_{widths[matrix]}"), add("Shape", rows))
            largest = add("Max", add("ReduceMax", add("Abs", rotated), "int8/last_axis"), "int8/tiny")
            scales = add("Mul", largest, "int8/step")
            inputs[rows] = add("QuantizeLinear", add("Div", rotated, scales), "int8/one", "int8/zero"), scales
        steps, scales = inputs[rows]
        product = add("Cast", add("MatMulInteger", steps, matrix, "int8/zero", "int8/zero"), to=TensorProto.FLOAT)
        nodes.append(helper.make_node("Mul", [add("Mul", product, f"{matrix}/scales"), scales], node.output))
    rewritten = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rewritten.node)
