"""The processes of a run: which one this is, and how they tell each other small things."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from rnnt.errors import PeerLost
from rnnt.ops.compiling import compile_step
from rnnt.runners.distribute import replicas
from rnnt.runners.faults.watchdog import Watchdog

_PACKET = 2**15
_PEER_ERRORS = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


class Hosts:
    """This process's place in the run.

    Attributes:
        count: Processes in the run.
        index: This one's number. Number 0 is the chief, which alone writes files.
        local_replicas: Replicas that each process feeds.
    """

    def __init__(self, strategy: tf.distribute.Strategy, watchdog: Watchdog) -> None:
        self.strategy = strategy
        self.watchdog = watchdog
        self.local_replicas = replicas.local_count(strategy)
        self.count = strategy.num_replicas_in_sync // self.local_replicas
        ids = strategy.experimental_distribute_values_from_function(lambda context: context.replica_id_in_sync_group)
        self.index = int(strategy.experimental_local_results(ids)[0]) // self.local_replicas
        self._sums: dict[tuple[int, ...], Callable] = {}

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    def exchange(self, message: Any) -> list[Any]:
        """Every host's `message`, which must fit JSON. It returns once all have called it."""
        if self.count == 1:
            return [message]
        unsent, received = json.dumps(message).encode() + b"\n", [b""] * self.count
        while not all(b"\n" in text for text in received):
            received = [text + more for text, more in zip(received, self._gather(unsent[:_PACKET]), strict=True)]
            unsent = unsent[_PACKET:]
        return [json.loads(text) for text in received]

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Returns for each flag whether any host has it set, once all have called it. It is cheaper than `exchange`."""
        return list(flags) if self.count == 1 else (self._sum(np.array(flags, np.float32)) > 0).tolist()

    @contextlib.contextmanager
    def together(self, slow: bool = False) -> Iterator[None]:
        """Puts work that needs every host under the watchdog, and turns a broken connection into `PeerLost`.

        Args:
            slow: Whether the work may include tracing or compiling, and so gets the watchdog's allowance.
        """
        activity = "computing, or waiting for a peer" if self.count > 1 else "computing"
        try:
            with self.watchdog.watching(activity, slow):
                yield
        except _PEER_ERRORS as error:
            if self.count == 1:
                raise
            raise PeerLost(
                f"Lost contact with another worker ({type(error).__name__}). Its log says why it ended. "
                "Start all workers again: they go on from the last checkpoint."
            ) from error

    def _gather(self, packet: bytes) -> list[bytes]:
        """Every host's packet, through the one collective that all backends have: a float32 sum of a fixed shape."""
        table = np.zeros((self.count, _PACKET), np.float32)
        table[self.index] = np.frombuffer(packet.ljust(_PACKET), np.uint8)
        return [row.astype(np.uint8).tobytes() for row in self._sum(table) // self.local_replicas]

    def _sum(self, table: np.ndarray) -> np.ndarray:
        """Over all replicas. A collective needs a fixed shape, so each shape has its own graph."""
        if table.shape not in self._sums:
            self._sums[table.shape] = compile_step(self._sum_step, tf.TensorSpec(table.shape))
        with self.together(slow=True):
            return self._sums[table.shape](table).numpy()

    def _sum_step(self, table: tf.Tensor) -> tf.Tensor:
        def on_replica(table: tf.Tensor) -> tf.Tensor:
            return tf.distribute.get_replica_context().all_reduce("SUM", tf.identity(table))  # Now it has a device.

        return replicas.run(self.strategy, on_replica, table)[0]
