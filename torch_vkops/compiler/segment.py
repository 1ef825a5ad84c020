"""Runs a segment, a sequence of nodes that needs nothing from the host, as a single replay."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from torch_vkops import runtime
from torch_vkops.compiler.graph import title
from torch_vkops.compiler.replay import Replay
from torch_vkops.execution import capture, eager
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import placeholders, tensors

_LAYOUTS_KEPT = 4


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


class _Recorded(NamedTuple):
    replay: Replay
    captured: capture.Captured
    writes_inputs: bool


class Segment:
    """A function from the tensors of `inputs` to those of `outputs`. It records a replay for each input layout.

    It runs the nodes eagerly instead if they cannot be recorded, or if inputs share a buffer and one is written.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        constants: dict[Node, Any],
        tuned: bool,
    ) -> None:
        self._nodes, self._inputs, self._outputs, self._tuned = nodes, inputs, outputs, tuned
        self._constants = {
            source: constants[source] for n in nodes for source in n.all_input_nodes if source in constants
        }
        self._recorded: dict[tuple[Any, ...], _Recorded | None] = {}
        self._lock = threading.RLock()

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        parts: list[Any] = []
        buffers: list[Buffer] = []
        addresses: list[int] = []
        eager.describe(inputs, parts, buffers, addresses)
        recorded: Any = self._recorded.get(key := tuple(parts), False)
        if recorded is False:
            runtime.context()  # raises in a forked child, where the lock may never be released
            with self._lock, torch.no_grad():
                recorded = self._recorded[key] if key in self._recorded else self._record(inputs)
                self._recorded = dict(list(self._recorded.items())[1 - _LAYOUTS_KEPT :]) | {key: recorded}
        if recorded is None or (recorded.writes_inputs and len(set(buffers)) < len(buffers)):
            with torch.no_grad():
                values = self._constants | dict(zip(self._inputs, inputs, strict=True))
                return interpret(self._nodes, values, self._outputs)
        for nbytes in recorded.captured.sizes:
            buffers.append(buffer := tensors.allocate(nbytes))
            addresses.append(buffer.address)
        recorded.replay.run(buffers, addresses)  # submit first, so that the rest overlaps the device's work
        if recorded.writes_inputs:
            torch.autograd.graph.increment_version([inputs[i] for i in recorded.replay.written if i < len(inputs)])
        return recorded.captured.results(inputs, buffers[len(inputs) :])

    def _record(self, inputs: Sequence[torch.Tensor]) -> _Recorded | None:
        """Captures the nodes and records their replay. Returns None if they need the host for these inputs."""
        constants = {node: tensor for node, tensor in self._constants.items() if tensors.is_ours(tensor)}
        real = constants | dict(zip(self._inputs, inputs, strict=True))
        if any(tensor.is_neg() or tensor.is_complex() for tensor in real.values()):
            return None  # a placeholder tensor cannot be a lazily negated or conjugated view
        placeholder_of = {node: capture.placeholder_for(tensor) for node, tensor in real.items()}
        given = list(placeholder_of.values())
        fixed = {tensors.locate(tensor)[0] for tensor in given[: len(constants)]}

        def call() -> list[torch.Tensor]:
            outputs = interpret(self._nodes, self._constants | placeholder_of, self._outputs)
            # Copy any result that is a view of a constant, since the caller may write to it.
            return [t.clone() if tensors.locate(t)[0] in fixed else t for t in outputs]

        captured = capture.capture(call, given[len(constants) :], given, len(constants), self._tuned)
        if captured is None:
            return None
        replay = Replay(captured.plan, list(map(tensors.locate, constants.values())), len(inputs) + len(captured.sizes))
        return _Recorded(replay, captured, any(index < len(inputs) for index in replay.written))
