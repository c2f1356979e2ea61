"""The all-reduce of a gradient, in parts that can each start as soon as the backward pass has filled them."""

from collections.abc import Iterable, Mapping

import tensorflow as tf

from rnnt.ops.sharing import replica_sum
from rnnt.runners.distribute.packing import Packed, Packing

_BUCKET_NUMBERS = 1 << 22  # 16 MiB: enough that an all-reduce's time is not its latency.


class Buckets:
    """Cuts a packing into runs of whole variables.

    Args:
        packing: Of the gradient.
        forward_order: The variables' names, about in the order in which a forward pass uses them.
    """

    def __init__(self, packing: Packing, forward_order: Iterable[str]) -> None:
        self._packing, self._parts = packing, packing.divided(_BUCKET_NUMBERS)
        places = {name: place for place, name in enumerate(forward_order)}
        # NCCL runs all-reduces in the order of tracing, so none may stand before one that is ready sooner.
        self._order = sorted(self._parts, key=lambda part: -min(places[name] for name in part.variables))

    def all_reduce(self, gradients: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """In replica context, returns the packed sum of each variable's gradient over all replicas."""
        if tf.distribute.get_replica_context().num_replicas_in_sync == 1:
            return self._packing.pack(gradients)
        if isinstance(gradients, Packed):
            vectors = tf.split(self._packing.pack(gradients), [part.size for part in self._parts])
        else:
            self._packing.check(gradients)
            vectors = [part.pack({name: gradients[name] for name in part.variables}) for part in self._parts]
        own = dict(zip(self._parts, vectors, strict=True))
        sums = {part: replica_sum(own[part]) for part in self._order}
        return tf.concat([sums[part] for part in self._parts], axis=0)
