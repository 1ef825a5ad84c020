"""Runs a segment, a sequence of nodes that needs nothing from the host, as a single replay."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from torch_vkops import runtime
from torch_vkops.compiler import placement, samples
from torch_vkops.compiler.graph import is_size, title
from torch_vkops.compiler.recordings import Recordings
from torch_vkops.compiler.replay import Replay
from torch_vkops.compiler.step_schedule import StepSchedule
from torch_vkops.compiler.steps import Binder, BoundStep, Source, Unbindable
from torch_vkops.execution import capture, eager, precision
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import internals, placeholders, tensors

_LAYOUTS_KEPT = 4
_SCHEDULES_KEPT = 64
_MAPPED_BYTES = 16 << 10  # a result that the host wants goes straight to its memory up to this size, and saves a submit
_buffer_of, _address_of = operator.attrgetter("buffer"), operator.attrgetter("address")
listeners: list[Callable[[Sequence[str]], None]] = []  # each is called with `Graph.notes` whenever a graph runs


def evaluate(node: Node, values: dict[Node, Any]) -> Any:
    """Calls a node's target on the `values` of its inputs. During a capture, the launches get the node's title."""
    if collected := placeholders.state.capture:
        collected.label = title(node)
    return node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))  # type: ignore[operator]


def interpret(nodes: Sequence[Node], values: dict[Node, Any], outputs: Sequence[Node]) -> list[Any]:
    """Runs `nodes` in order and returns the values of `outputs`. It removes each of `values` after its last use."""
    last_user = {source: node for node in nodes for source in node.all_input_nodes if source not in outputs}
    for node in nodes:
        values[node] = evaluate(node, values)
        for source in node.all_input_nodes:
            if last_user.get(source) is node:
                del values[source]
    return [values[node] for node in outputs]


def _has_offset(inputs: Sequence[torch.Tensor]) -> bool:
    return any(map(torch.Tensor.storage_offset, inputs))


class _Recorded(NamedTuple):
    replay: Replay
    captured: capture.Captured
    writes_inputs: bool
    allocators: list[Callable[[], Buffer]]  # for the new buffers


class _LastCall(NamedTuple):
    """A replayed call whose inputs were all tensors that start their buffers."""

    recorded: _Recorded
    precision: object
    same_layouts: Callable[..., bool]


class Segment:
    """A function from the values of `inputs` to those of `outputs`. It records a replay for each input layout.

    It runs the nodes eagerly instead if they cannot be recorded, or if inputs share a buffer and one is written. With
    `notes`, a replay has its copies removed by `placement`, which adds its reasons to them. `for_host` says that only
    the host reads the outputs.
    """

    _rounded = False  # whether to round the arena's size up

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        constants: dict[Node, Any],
        tuned: bool,
        notes: list[str] | None,
        for_host: bool,
    ) -> None:
        self._notes, self._for_host = notes, for_host
        self._nodes, self._inputs, self._outputs, self._tuned = nodes, inputs, outputs, tuned
        self._constants = {
            source: constants[source] for n in nodes for source in n.all_input_nodes if source in constants
        }
        self._tensor_count = sum(not is_size(node) for node in inputs)
        self._recorded: Any = {}  # a `_Recorded` for each key, or None if it cannot be recorded
        self._last: _LastCall | None = None
        self._lock = threading.RLock()

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        recorded, buffers, addresses = self._found(inputs)
        if recorded is None or (recorded.writes_inputs and len(set(buffers)) < len(buffers)):
            return self._unrecorded(inputs, buffers, addresses)
        inputs = inputs[: self._tensor_count]
        for allocate in recorded.allocators:
            buffers.append(buffer := allocate())
            addresses.append(buffer.address)
        recorded.replay.run(buffers, addresses)  # submit first, so that the rest overlaps the device's work
        if recorded.writes_inputs:
            torch.autograd.graph.increment_version([inputs[i] for i in recorded.replay.written if i < len(inputs)])
        return recorded.captured.results(inputs, buffers[len(inputs) :])

    def _found(self, inputs: Sequence[Any]) -> tuple[_Recorded | None, list[Buffer], list[int]]:
        """Returns a call's replay if it has one, and the buffers and addresses of its tensors.

        Most calls are laid out like the last. Checking that takes no loop in Python, and a decoder has many inputs.
        """
        last, setting = self._last, precision.current()
        if last and last.same_layouts(*inputs) and last.precision == setting and not _has_offset(inputs):
            buffers = list(map(_buffer_of, map(torch.Tensor.untyped_storage, inputs)))
            return last.recorded, buffers, list(map(_address_of, buffers))
        parts: list[Any] = [setting]
        buffers = []
        addresses: list[int] = []
        eager.describe(inputs, parts, buffers, addresses)
        recorded: Any = self._recorded.get(key := tuple(parts), False)
        if recorded is False:
            runtime.context()  # raises in a forked child, where the lock may never be released
            with self._lock, torch.no_grad():
                recorded = self._missed(key, inputs)
        plain = recorded and len(buffers) == len(inputs) and not _has_offset(inputs)
        self._last = _LastCall(recorded, setting, internals.layout_checker(inputs)) if plain else None
        return recorded, buffers, addresses

    def _missed(self, key: tuple[Any, ...], inputs: Sequence[Any]) -> _Recorded | None:
        """Returns the replay for a key that had none, or None to run this call eagerly."""
        recorded = self._recorded[key] if key in self._recorded else self._record(inputs)
        self._recorded = dict(list(self._recorded.items())[1 - _LAYOUTS_KEPT :]) | {key: recorded}
        return recorded

    def _unrecorded(self, inputs: Sequence[Any], buffers: list[Buffer], addresses: list[int]) -> list[torch.Tensor]:
        """Runs a call that has no replay, given the buffer and address of each of its tensors."""
        with torch.no_grad():
            return interpret(self._nodes, self._constants | dict(zip(self._inputs, inputs, strict=True)), self._outputs)

    def _record(self, inputs: Sequence[Any]) -> _Recorded | None:
        """Captures the nodes and records their replay. Returns None if they need the host for these inputs."""
        constants = {node: tensor for node, tensor in self._constants.items() if tensors.is_ours(tensor)}
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))
        real = constants | {node: values[node] for node in self._inputs[: self._tensor_count]}
        if not all(map(capture.has_placeholder, real.values())):
            return None
        placeholder_of = {node: capture.placeholder_for(tensor) for node, tensor in real.items()}
        given = list(placeholder_of.values())
        fixed = {tensors.locate(tensor)[0] for tensor in given[: len(constants)]}

        def call() -> list[torch.Tensor]:
            outputs = interpret(self._nodes, values | placeholder_of, self._outputs)
            # Copy any result that is a view of a constant, since the caller may write to it.
            return [t.clone() if tensors.locate(t)[0] in fixed else t for t in outputs]

        function = call if self._notes is None else functools.partial(placement.run, self._notes, call, given)
        captured = capture.capture(function, given[len(constants) :], given, len(constants), self._tuned)
        if captured is None:
            return None
        places, count = list(map(tensors.locate, constants.values())), self._tensor_count
        replay = Replay(captured.plan, places, count + len(captured.sizes), self._rounded)
        context, mapped = runtime.context(), replay.written_by_sole_user if self._for_host else set()
        narrowest = 4 if context.limits.portable else 2  # narrower items are stored with atomics, slow over a bus
        mapped = mapped - {o.owner for o in captured.outputs if o and o.layout and o.layout[2].itemsize < narrowest}
        allocators: list[Callable[[], Buffer]] = [
            functools.partial(context.allocate_mapped if i in mapped and n <= _MAPPED_BYTES else tensors.allocate, n)
            for i, n in enumerate(captured.sizes, count)
        ]
        return _Recorded(replay, captured, any(index < count for index in replay.written), allocators)


class DynamicSegment(Segment):
    """A segment of a dynamic graph. It binds its steps to each new size, and records only the sizes that repeat."""

    _rounded = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._recorded = Recordings()
        self._places = [tensors.locate(item) if tensors.is_ours(item) else None for item in self._constants.values()]
        self._schedules: dict[tuple[object, ...], StepSchedule | None] = {}  # by the forms of the steps
        self._binder: Binder | None = None
        with contextlib.suppress(Unbindable):
            self._binder = Binder(self._nodes, self._inputs, self._outputs, self._constants)

    def prepare(self, calls: Iterable[Sequence[Any]], share: float) -> None:
        """Makes the templates, pipelines and schedules for likely `calls`. See `samples.prepare`."""
        if self._binder:
            samples.prepare(self._binder, calls, share, self._scheduled)

    def _missed(self, key: tuple[Any, ...], inputs: Sequence[Any]) -> _Recorded | None:
        if (recorded := self._recorded.get(key, False)) is not False:
            return recorded
        if not self._recorded.wants(key) and not listeners:  # only a replay knows what each launch computes
            return None
        self._recorded.add(key, recorded := self._record(inputs))
        return recorded

    def _scheduled(self, inputs: Sequence[Any]) -> tuple[StepSchedule, list[BoundStep], list[Source]] | None:
        """Returns the schedule, the steps and the values for a call, or None if it has to run eagerly."""
        if self._binder is None:
            return None
        key = None
        try:
            steps, values = self._binder.bind(inputs)
            found: Any = self._schedules.get(key := tuple([step.form for step in steps]), False)
            if found is False:
                if len(self._schedules) >= _SCHEDULES_KEPT:
                    self._schedules.clear()
                found = self._schedules[key] = StepSchedule(self._binder, steps, values, self._places)
        except Unbindable:
            if key:
                self._schedules[key] = None
            return None
        return found and (found, steps, values)

    def _unrecorded(self, inputs: Sequence[Any], buffers: list[Buffer], addresses: list[int]) -> list[torch.Tensor]:
        if scheduled := self._scheduled(inputs):
            schedule, steps, values = scheduled
            if not schedule.written or len(set(buffers)) == len(buffers):
                return schedule.run(steps, values, inputs[: self._tensor_count], buffers, addresses)
        # As from a replay, new results are detached, and none is a view of a constant.
        fixed = {place[0] for place in self._places if place}
        with (
            torch.no_grad(),
            internals.below_autograd(),
            internals.without_autocast(),
            internals.without_subclass_overrides(),
        ):
            results = super()._unrecorded(inputs, buffers, addresses)
            for index, result in enumerate(results):
                if tensors.is_ours(result) and not any(result is item for item in inputs):
                    results[index] = result.clone() if tensors.locate(result)[0] in fixed else result.detach()
        return results
