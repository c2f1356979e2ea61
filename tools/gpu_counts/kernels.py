"""What a GPU would make of one node, from the registry of kernels. The Linux x86 wheel holds the GPU's too."""

import functools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from tools.gpu_counts.graphs import Node

_INT32 = tf.int32.as_datatype_enum
_ALWAYS_ON_HOST = {tf.string.as_datatype_enum, tf.resource.as_datatype_enum}

_LAUNCHES_NOTHING = re.compile(
    "Const|NoOp|IdentityN?|StopGradient|PreventGradient|Reshape|ExpandDims|Squeeze|Bitcast|EnsureShape|ShapeN?|Size"
    "|Rank|VarHandleOp|(Read|Assign)VariableOp|Enter|Exit|Switch|_SwitchN|Merge|NextIteration|LoopCond|FakeParam"
    "|_(Device)?(Arg|Retval)|_EagerConst|DestroyResourceOp|Optional(FromValue|GetValue|None)|EmptyTensorList"
    "|TensorList(Reserve|GetItem|SetItem|PushBack|PopBack|Length|ElementShape)"
)
"""Ops that hand a buffer on, or read only its shape."""

_READS_BACK = re.compile(
    r"Where|Unique\w*|DynamicPartition|CheckNumerics\w*|(Sparse)?Segment\w+|(Dense)?Bincount|NonMaxSuppression\w*"
)
"""Kernels that copy a number to the host themselves: mostly the size of their output."""


class Kernel(NamedTuple):
    """How a node would run.

    Attributes:
        inputs: For each, whether it must be in the GPU's memory rather than the host's.
        outputs: Likewise.
        launches: How often it gives the GPU work.
        reads_back: Whether it waits for that work.
    """

    inputs: list[bool]
    outputs: list[bool]
    launches: int = 0
    reads_back: bool = False


def on_host(node: Node) -> Kernel:
    """Returns the kernel of a node that runs on the CPU."""
    inputs, outputs = _arguments(node)
    return Kernel([False] * len(inputs), [False] * len(outputs))


def on_gpu(node: Node) -> Kernel | None:
    """Returns a node's GPU kernel, or None if there is none for its op and types."""
    if node.op == "_UnaryOpsComposition":  # Grappler makes it of a chain of ops, for a CPU only.
        return Kernel([True], [True], len(node.attr["op_names"].list.s))
    if node.op.startswith("_Mkl"):  # oneDNN's form of an op on floats, or of several, as in Conv2DWithBias.
        inputs, outputs = ([dtype != _INT32 for _, dtype in side] for side in _arguments(node))
        return Kernel(inputs, outputs, 1 + node.op.count("With"))
    kept_on_host: Iterable[str] = ()
    if not is_compiled(node) and not is_stand_in(node):
        if node.op.endswith(("PartitionedCall", "While", "If", "Case")):
            raise RuntimeError(f"{node.name} was not inlined, so its ops cannot be counted.")
        fitting = (each for each in _registered(node.op) if all(_meets(node, limit) for limit in each.constraint))
        if (definition := next(fitting, None)) is None:
            return None
        kept_on_host = definition.host_memory_arg
    inputs, outputs = (
        [name not in kept_on_host and dtype not in _ALWAYS_ON_HOST for name, dtype in side] for side in _arguments(node)
    )
    works = any(inputs + outputs) and launches(node.op) and not is_compiled(node)
    return Kernel(inputs, outputs, int(works), works and bool(_READS_BACK.fullmatch(node.op)))


def launches(op: str) -> bool:
    """Returns whether an op does anything to the contents of its tensors."""
    return not _LAUNCHES_NOTHING.fullmatch(op)


def is_op(name: str) -> bool:
    return op_def_registry.get(name) is not None


def is_compiled(node: Node) -> bool:
    """Returns whether a node calls a function that XLA compiles."""
    return node.op.endswith("PartitionedCall") and "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b


def is_stand_in(node: Node) -> bool:
    """Returns whether a node takes the place of one of cuDNN's, as in `cudnn.py`."""
    return node.op.startswith("PyFunc") and "CudnnRNN" in node.name


def has_gpu_kernels() -> bool:
    return any(each.device_type == "GPU" for each in _registered("MatMul"))


def signature(node: Node) -> str:
    """Returns a node's op with the types that choose its kernel, as in `SplitV(uint32, int32)`."""
    chosen = (_attribute(node, each.name).type for each in op_def_registry.get(node.op).attr if each.type == "type")
    return f"{node.op}({', '.join(tf.as_dtype(each).name for each in chosen)})"


@functools.cache
def _registered(op: str) -> list[Any]:
    """An op's kernels that a GPU can use, in TensorFlow's order of preference."""
    usable = (each for each in kernels.get_registered_kernels_for_op(op).kernel if not each.label)
    usable = (each for each in usable if each.device_type in ("GPU", "DEFAULT"))
    return sorted(usable, key=lambda each: (each.device_type != "GPU", -each.priority))


def _meets(node: Node, constraint: Any) -> bool:
    value, allowed = _attribute(node, constraint.name), constraint.allowed_values.list
    if not allowed.type:
        return value.b in allowed.b or value.s in allowed.s or value.i in allowed.i
    return set(value.list.type if value.HasField("list") else [value.type]) <= set(allowed.type)


def _attribute(node: Node, name: str) -> Any:
    if name in node.attr:
        return node.attr[name]
    return next(each.default_value for each in op_def_registry.get(node.op).attr if each.name == name)


def _arguments(node: Node) -> tuple[list[tuple[str, int]], list[tuple[str, int]]]:
    """The argument's name and the type of each input, and of each output."""

    def types(argument: Any) -> list[int]:
        if argument.type_list_attr:
            return list(_attribute(node, argument.type_list_attr).list.type)
        repeats = _attribute(node, argument.number_attr).i if argument.number_attr else 1
        return [argument.type or _attribute(node, argument.type_attr).type] * repeats

    definition = op_def_registry.get(node.op)
    inputs, outputs = (
        [(argument.name, dtype) for argument in side for dtype in types(argument)]
        for side in (definition.input_arg, definition.output_arg)
    )
    return inputs, outputs
