"""Functions that a graph calls many times, and that TensorFlow traces, differentiates and optimises only once."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from rnnt.ops.gradients import custom_gradient


def subroutine(function: Callable) -> Callable:
    """Returns a `tf.function` that is not inlined where it is called."""
    # Without the partial, TensorFlow would count the traces of all subroutines of one function, and warn.
    return tf.function(functools.partial(function), autograph=False, experimental_attributes={"_noinline": True})


def differentiable_subroutine(
    function: Callable[..., tf.Tensor], examples: Sequence[tf.Tensor], wanted: Sequence[int]
) -> Callable[..., tf.Tensor]:
    """Returns a subroutine that keeps no more for its gradient than inlined ops would.

    A plain one keeps each tensor whose mere shape the gradient reads. Here both passes are traced as one graph, which
    is cut where it starts to depend on the upstream gradient.

    Args:
        function: Stateless, from tensors to one of the first one's shape and type.
        examples: Tensors of the shapes and types that it will be called with.
        wanted: The places of the arguments that need gradients.
    """

    def both_passes(upstream: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        sources = [inputs[place] for place in wanted]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            output = function(*inputs)
        gradients = tape.gradient(output, sources, upstream, tf.UnconnectedGradients.ZERO)
        return [output, *map(tf.convert_to_tensor, gradients)]

    whole = tf.compat.v1.wrap_function(both_passes, [tf.TensorSpec(x.shape, x.dtype) for x in (examples[0], *examples)])
    (upstream, *inputs), (output, *gradients) = whole.inputs, whole.outputs
    kept = _read_after(upstream, gradients, inputs)
    forward = subroutine(whole.prune(inputs, [output, *kept]))
    backward = subroutine(whole.prune([upstream, *inputs, *kept], gradients))

    def call(*arguments: tf.Tensor) -> tf.Tensor:
        @custom_gradient
        def attached(*_: tf.Tensor) -> tuple[tf.Tensor, Callable]:
            result, *saved = forward(*arguments)
            return result, lambda upstream: backward(tf.convert_to_tensor(upstream), *arguments, *saved)

        return attached(*(arguments[place] for place in wanted))

    return call


def _read_after(source: tf.Tensor, results: Sequence[tf.Tensor], given: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """What the ops between `source` and `results` read from the rest of the graph, beyond constants and `given`."""
    operations = source.graph.get_operations()
    later, needed = {source.op}, {result.op for result in results}
    for op in operations:  # They are listed after their inputs.
        if not later.isdisjoint(_before(op)):
            later.add(op)
    read = dict.fromkeys(result.ref() for result in results)
    for op in reversed(operations):
        if op in needed and op in later:
            needed.update(_before(op))
            read |= dict.fromkeys(tensor.ref() for tensor in op.inputs)
    known = later | {tensor.op for tensor in given}
    return [tensor for each in read if (tensor := each.deref()).op not in known and tensor.op.type != "Const"]


def _before(op: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *op.control_inputs]
