"""A TFLite file for each function, with built-in ops only, so that an app ships just what it calls."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.schema_py_generated import BufferT
from ai_edge_litert.tools import flatbuffer_utils
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from rnnt.errors import UserError
from rnnt.exports import saved_model
from rnnt.exports.runtimes import Call, Traced, hushed, unreadable
from rnnt.system import files


def write(functions: Traced, folder: str, quantize: bool, large: Sequence[keras.Variable] = ()) -> None:
    for name, function in functions.items():
        with tempfile.TemporaryDirectory() as saved, hushed():
            saved_model.write({name: function}, saved)
            _drop_shape_checks(os.path.join(saved, "saved_model.pb"))
            converted = _convert(saved, name, quantize)
            files.write(os.path.join(folder, f"{name}.tflite"), _aligned(converted))


def load(folder: str) -> Callable[[str], Call]:
    def function(name: str) -> Call:
        path = os.path.join(folder, f"{name}.tflite")
        lock = threading.Lock()
        try:
            runner = Interpreter(model_content=files.read_bytes(path)).get_signature_runner(name)
        except (OSError, ValueError) as error:
            raise unreadable(path, error) from error

        def call(**inputs: np.ndarray) -> dict[str, np.ndarray]:
            with lock:  # An interpreter has one set of buffers.
                return runner(**inputs)

        return call

    return function


def _convert(saved: str, name: str, quantize: bool) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(saved, signature_keys=[name])
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    converter.optimizations = [tf.lite.Optimize.DEFAULT] if quantize else []
    try:
        return converter.convert()
    except Exception as error:  # Its own class is private.
        causes = dict.fromkeys(re.findall(r"'[\w.]+' op [^\n]{0,150}", str(error)))
        raise UserError(
            f"TFLite cannot express this model's {name}: {'; '.join(list(causes)[:3]) or str(error)[:300]}\n"
            "Replace the op in your component, or use --format=saved_model."
        ) from error


class _AlignedBuffer(BufferT):
    def Pack(self, builder: Any) -> int:
        if self.data is not None:
            builder.Prep(16, len(self.data))
        return super().Pack(builder)


def _aligned(converted: bytes) -> bytes:
    """The converter aligns small constants to 4 bytes, and the runtime warns of each such int64 whenever it loads."""
    model = flatbuffer_utils.convert_bytearray_to_object(converted)
    for buffer in model.buffers:
        buffer.__class__ = _AlignedBuffer
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _drop_shape_checks(path: str) -> None:
    """TFLite has no op for `tf.ensure_shape`, which only asserts."""
    model = SavedModel.FromString(files.read_bytes(path))
    for function in model.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            if node.op == "EnsureShape":
                node.op = "Identity"
                del node.attr["shape"]
    files.write(path, model.SerializeToString())
