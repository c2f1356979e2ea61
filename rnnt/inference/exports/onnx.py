"""An ONNX file for each function, with standard ops only."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from rnnt.errors import UserError
from rnnt.inference.exports import onnx_int8, onnx_large
from rnnt.inference.exports.backends import Call, Traced, hushed, unreadable
from rnnt.system import files

_OPSET = 18
# Of tf2onnx's passes, the one on transposes fails on these graphs. A runtime does that work when it loads a model.
_PASSES = {
    "constants": optimizer.ConstFoldOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
    "identities": optimizer.IdentityOptimizer,
    "chains": optimizer.BackToBackOptimizer,
}


def write(functions: Traced, folder: str, quantize: bool, large: Sequence[keras.Variable] = ()) -> None:
    weights = onnx_large.LargeWeights(large, folder)
    for name, function in functions.items():
        files.write(
            os.path.join(folder, f"{name}.onnx"), convert(name, function, weights, quantize).SerializeToString()
        )


def convert(
    name: str, function: tf.types.experimental.PolymorphicFunction, large: onnx_large.LargeWeights, quantize: bool
) -> onnx.ModelProto:
    """Returns a traced function as a model, with int8 matrices if `quantize`."""
    with hushed():
        model = _convert(name, large.as_inputs(function))
        model = onnx_int8.quantized(model) if quantize else model
    large.attach(model.graph, quantize)
    return model


def load(folder: str) -> Callable[[str], Call]:
    def function(name: str) -> Call:
        try:
            session = _session(folder, f"{name}.onnx")
        except Exception as error:  # It has no base class of its own.
            raise unreadable(os.path.join(folder, f"{name}.onnx"), error) from error
        names = [output.name for output in session.get_outputs()]
        return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))

    return function


def _session(folder: str, name: str) -> onnxruntime.InferenceSession:
    options, providers = onnxruntime.SessionOptions(), ["CPUExecutionProvider"]
    options.log_severity_level = 4  # Its errors still arrive, as exceptions.
    model = files.read_bytes(os.path.join(folder, name))
    if onnx_large.FILE.encode() not in model:
        return onnxruntime.InferenceSession(onnx_int8.unsigned(model), options, providers)
    with files.local_copy(folder) as local:
        return onnxruntime.InferenceSession(os.path.join(local, name), options, providers)


def _convert(name: str, function: tf.types.experimental.PolymorphicFunction) -> onnx.ModelProto:
    try:
        graph = optimizer.optimize_graph(_translate(function), catch_errors=False, optimizers=_PASSES)
        model = graph.make_model(name)
        del model.opset_import[1:]  # With only the standard domain left, the checker refuses any other op.
        onnx.checker.check_model(model)
    except (ValueError, onnx.checker.ValidationError) as error:
        raise UserError(
            f"ONNX cannot express this model's {name}: {str(error).splitlines()[0]}\n"
            "Replace the op in your component, or use --format=saved_model."
        ) from error
    return model


def _translate(function: tf.types.experimental.PolymorphicFunction) -> Any:
    """The steps of `tf2onnx.convert.from_function` before its passes, which it does not let a caller choose."""
    concrete = function.get_concrete_function()
    inputs = {x.name: spec.name for x, spec in zip(concrete.inputs, function.input_signature, strict=False)}
    outputs = {x.name: key for x, key in zip(concrete.outputs, sorted(concrete.structured_outputs), strict=True)}
    with tf.device("CPU"):
        frozen = tf_loader.from_function(concrete, list(inputs), list(outputs))
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(frozen, name="")
        return tfonnx.process_tf_graph(
            graph,
            opset=_OPSET,
            custom_op_handlers={"RFFT": (_rfft, []), "Real": (_part, []), "Imag": (_part, [])},
            input_names=list(inputs),
            output_names=list(outputs),
            tensors_to_rename=inputs | outputs,
        )


def _rfft(graph: Any, node: Any, *_: Any) -> None:
    """ONNX's own DFT, whose last axis holds the real and imaginary parts. tf2onnx would store a huge matrix."""
    real = graph.make_node("Unsqueeze", [node.input[0], _constant(graph, node, [-1])]).output[0]
    _replace(graph, node, "DFT", [real], axis=graph.get_rank(node.input[0]) - 1, onesided=1)


def _part(graph: Any, node: Any, *_: Any) -> None:
    _replace(graph, node, "Gather", [node.input[0], _constant(graph, node, int(node.type == "Imag"))], axis=-1)


def _constant(graph: Any, node: Any, value: int | list[int]) -> str:
    return graph.make_const(f"{node.name}/index", np.array(value, np.int64)).output[0]


def _replace(graph: Any, node: Any, op: str, inputs: list[str], **attributes: int) -> None:
    outputs, shape = node.output, [*node.output_shapes[0], *[2] * (op == "DFT")]
    graph.remove_node(node.name)
    graph.make_node(
        op, inputs, attributes, name=node.name, outputs=outputs, shapes=[shape], dtypes=[onnx.TensorProto.FLOAT]
    )
