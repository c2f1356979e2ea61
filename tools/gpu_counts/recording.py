"""Runs some work under the profiler, and keeps each function's optimised graph and what ran in it."""

import bisect
import collections
import dataclasses
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import tensorflow as tf
from tensorflow.compiler.xla.service import hlo_pb2
from tensorflow.python.eager import context
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from tools.gpu_counts import kernels
from tools.gpu_counts.graphs import Graph

_CALL, _EAGER = "counted call of ", "EagerLocalExecute: "


@dataclasses.dataclass
class Recording:
    """What ran.

    Attributes:
        graphs: By the name of each function that was called in either run.
        calls: How often each function was called.
        nodes: For each function, how often the profiler saw each node run.
        eager: How often each op ran outside a function.
        programs: What XLA compiled, by number.
        instructions: For each of those, how often each instruction ran.
    """

    graphs: dict[str, Graph] = dataclasses.field(default_factory=dict)
    calls: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    nodes: dict[str, collections.Counter] = dataclasses.field(default_factory=dict)
    eager: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    programs: dict[int, hlo_pb2.HloModuleProto] = dataclasses.field(default_factory=dict)
    instructions: dict[int, collections.Counter] = dataclasses.field(default_factory=dict)


def record(work: Callable[[], object]) -> Recording:
    """Runs `work` twice, and records the second run. It must call the same functions both times, from one thread."""
    recording, call_function = Recording(_collect_graphs(work)), context.Context.call_function

    def marked(self: context.Context, function: bytes, *arguments: Any, **keywords: Any) -> Any:
        recording.calls[name := tf.compat.as_str(function)] += 1
        with tf.profiler.experimental.Trace(_CALL + name):
            return call_function(self, function, *arguments, **keywords)

    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.object(context.Context, "call_function", marked), _profile(folder):
            work()
        (path,) = Path(folder).rglob("*.xplane.pb")
        planes = {plane.name: plane for plane in xplane_pb2.XSpace.FromString(path.read_bytes()).planes}
    if new := recording.calls.keys() - recording.graphs.keys():
        raise RuntimeError(f"{min(new)} was called only in the second run. Was it traced again?")
    _read_events(planes["/host:CPU"], recording)
    if recording.instructions:
        _read_programs(planes["/host:metadata"], recording)
    return recording


def _collect_graphs(work: Callable[[], object]) -> dict[str, Graph]:
    """Sets each function up anew, since only then is its graph reported."""
    graphs: dict[str, Graph] = {}
    call_function = context.Context.call_function

    def collecting(self: context.Context, function: bytes, *arguments: Any, **keywords: Any) -> Any:
        self.export_run_metadata()
        results = call_function(self, function, *arguments, **keywords)
        if (name := tf.compat.as_str(function)) not in graphs:
            collected = self.export_run_metadata().function_graphs  # Of none, if XLA compiles the whole function.
            graphs[name] = Graph(collected[-1].partition_graphs if collected else ())
        return results

    patch = mock.patch.object(context.Context, "call_function", collecting)
    context.context().clear_kernel_cache()
    context.enable_run_metadata()
    try:
        # An executor that is not being profiled times its nodes, and never again reports those that it found cheap.
        with tempfile.TemporaryDirectory() as folder, _profile(folder), patch:
            work()
    finally:
        context.disable_run_metadata()
    return graphs


def _profile(folder: str) -> tf.profiler.experimental.Profile:
    return tf.profiler.experimental.Profile(folder, tf.profiler.experimental.ProfilerOptions(2, 0, 0))


def _read_events(plane: xplane_pb2.XPlane, recording: Recording) -> None:
    events = [
        (line.timestamp_ns * 1000 + event.offset_ps, plane.event_metadata[event.metadata_id].name, event)
        for line in plane.lines
        for event in line.events
    ]
    calls = sorted((start, start + event.duration_ps, name) for start, name, event in events if name.startswith(_CALL))
    for start, name, event in events:
        stats = _stats(plane, event)
        if "hlo_op" in stats:
            recording.instructions.setdefault(stats["program_id"], collections.Counter())[name] += 1
        elif name.startswith(_EAGER) and kernels.is_op(op := name.removeprefix(_EAGER)):
            recording.eager[op] += 1
        elif (match := re.fullmatch(r"([^:\s]+):(\w+)", name)) and kernels.is_op(match[2]):
            begun = bisect.bisect(calls, start, key=lambda call: call[0])
            if begun and start <= calls[begun - 1][1]:
                function = calls[begun - 1][2].removeprefix(_CALL)
                recording.nodes.setdefault(function, collections.Counter())[match[1]] += 1


def _read_programs(plane: xplane_pb2.XPlane, recording: Recording) -> None:
    for program in plane.event_metadata.values():
        stats = _stats(plane, program)
        number = stats.get("program_id", program.id)  # TensorFlow 2.20 files a program under its number.
        if number in recording.instructions:
            recording.programs[number] = hlo_pb2.HloProto.FromString(stats["Hlo Proto"]).hlo_module


def _stats(plane: xplane_pb2.XPlane, owner: Any) -> dict[str, Any]:
    return {plane.stat_metadata[stat.metadata_id].name: getattr(stat, stat.WhichOneof("value")) for stat in owner.stats}
