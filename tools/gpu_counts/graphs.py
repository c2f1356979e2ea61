"""A function's optimised graph, as TensorFlow's executor runs it: its edges, and how often each node ran."""

import graphlib
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

import tensorflow as tf

Node: TypeAlias = tf.compat.v1.NodeDef
_Scope = tuple[tuple[str, str], ...]
"""The loops and branches around a node, outermost first, each as a kind and a name."""

_SENDS, _RECEIVES = ("_Send", "_HostSend"), ("_Recv", "_HostRecv")


class Output(NamedTuple):
    """One output of a node. A control dependency has the port -1."""

    node: str
    port: int


class Graph:
    """The partitions of one function, joined again.

    The profiler reports only the nodes that compute. The others (`Switch`, `Reshape`, `Const` and their like) ran as
    often as any node that lies within the same loops and branches.

    Args:
        partitions: One graph for each device.

    Attributes:
        nodes: By name, without those that only carry tensors between the partitions.
    """

    def __init__(self, partitions: Iterable[tf.compat.v1.GraphDef]) -> None:
        self._all = {node.name: node for graph in partitions for node in graph.node}
        self._sent = {n.attr["tensor_name"].s: n.input[0] for n in self._all.values() if n.op in _SENDS}
        self.nodes = {name: node for name, node in self._all.items() if node.op not in _SENDS + _RECEIVES}
        self._inputs = {name: [*map(self._source, node.input)] for name, node in self.nodes.items()}
        forward = {
            name: [source.node for source in sources if self.nodes[source.node].op != "NextIteration"]
            for name, sources in self._inputs.items()
        }
        self._scopes: dict[str, _Scope] = {}
        for name in graphlib.TopologicalSorter(forward).static_order():
            self._scopes[name] = self._find_scope(self.nodes[name])

    def inputs(self, node: Node) -> list[Output]:
        """Returns what a node reads, in the order of its arguments."""
        return [source for source in self._inputs[node.name] if source.port >= 0]

    def runs(self, profiled: Mapping[str, int], calls: int) -> "Runs":
        """Completes the profiler's count of each node's runs, over some calls of the function.

        Raises:
            RuntimeError: If the profiler's counts cannot be those of this graph.
        """
        by_scope: dict[_Scope, int] = {(): calls}
        for name, times in profiled.items():
            if name not in self._all:
                raise RuntimeError(f"{name} ran, but is not in the function's graph.")
            if name in self.nodes and by_scope.setdefault(self._scopes[name], times) != times:
                raise RuntimeError(f"{name} ran {times} times, but its neighbours {by_scope[self._scopes[name]]}.")
        return Runs(self, by_scope)

    def scope(self, output: Output) -> _Scope:
        """Returns the loops and branches within which an output has a value."""
        node, scope = self.nodes[output.node], self._scopes[output.node]
        if node.op not in ("Switch", "_SwitchN") or output.port < 0:
            return scope
        test = self._inputs[node.name][1]
        while self.nodes[test.node].op == "Identity":
            test = self._inputs[test.node][0]
        if self.nodes[test.node].op == "LoopCond":
            return (*scope, ("body", "")) if output.port else scope[:-1]
        return (*scope, ("branch", f"{test}/{output.port}"))

    def _source(self, text: str) -> Output:
        name, _, port = text.removeprefix("^").partition(":")
        source = Output(name, int(port or 0))
        if self._all[name].op in _RECEIVES:
            source = self._source(self._sent[self._all[name].attr["tensor_name"].s])
        return source._replace(port=-1) if text.startswith("^") else source

    def _find_scope(self, node: Node) -> _Scope:
        sources = self.inputs(node) if node.op == "Merge" else self._inputs[node.name]
        around = [self.scope(source) for source in sources if self.nodes[source.node].op != "NextIteration"]
        if node.op == "Merge":
            shared = itertools.takewhile(lambda levels: len(set(levels)) == 1, zip(*around, strict=False))
            return tuple(levels[0] for levels in shared)
        scope = max(around, key=len, default=())
        return (*scope, ("loop", node.attr["frame_name"].s.decode())) if node.op == "Enter" else scope


class Runs:
    """How often each part of a graph ran."""

    def __init__(self, graph: Graph, by_scope: Mapping[_Scope, int]) -> None:
        self._graph, self._by_scope = graph, by_scope

    def of(self, output: Output) -> int:
        """Returns how often an output had a value; for the port -1, how often its node ran."""
        return self._of_scope(self._graph.scope(output))

    def turns(self, test: Node) -> int:
        """Returns how often the body of the loop with this `LoopCond` ran."""
        return self._of_scope((*self._graph.scope(Output(test.name, -1)), ("body", "")))

    def _of_scope(self, scope: _Scope) -> int:
        if scope not in self._by_scope and scope[-1][0] == "loop":  # A loop is tested once more than its body runs.
            return self._of_scope(scope[:-1]) + self._of_scope((*scope, ("body", "")))
        return self._by_scope.get(scope, 0)
