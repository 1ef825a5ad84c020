"""A run of nodes that needs nothing from the host, and so is one replay."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from torch_vkops import capture, eager, runtime
from torch_vkops.backend import planning, tensors
from torch_vkops.backend.planning import NeedsHost
from torch_vkops.compiler.graph import title
from torch_vkops.compiler.replay import Replay
from torch_vkops.runtime.allocator import Buffer

_LAYOUTS_KEPT = 4


def evaluate(node: Node, values: dict[Node, Any]) -> Any:
    if collector := planning.collector():
        collector.label = title(node)
    return node.target(*map_arg(node.args, values.__getitem__), **map_arg(node.kwargs, values.__getitem__))  # type: ignore[operator]


def interpret(nodes: Sequence[Node], values: dict[Node, Any], outputs: Sequence[Node]) -> list[Any]:
    """Adds to `values`, and takes each out again after its last use."""
    last_user = {source: node for node in nodes for source in node.all_input_nodes if source not in outputs}
    for node in nodes:
        values[node] = evaluate(node, values)
        for source in node.all_input_nodes:
            if last_user.get(source) is node:
                del values[source]
    return [values[node] for node in outputs]


class _Result(NamedTuple):
    owner: int  # counts through the inputs, and then the new storages
    layout: tuple[Any, ...] | None  # shape, strides and dtype; or None for the input itself
    offset: int  # in bytes, from the input's first element or the storage's start


class _Recorded(NamedTuple):
    replay: Replay
    storages: list[int]  # the size of each new one
    results: list[_Result]
    writes_inputs: bool


class Segment:
    """A function from the tensors of `inputs` to those of `outputs`. It records once for each layout of its inputs."""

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
        for nbytes in recorded.storages:
            buffers.append(buffer := tensors.allocate(nbytes))
            addresses.append(buffer.address)
        recorded.replay.run(buffers, addresses)  # as early as can be: the rest overlaps the device's work
        owners: list[Any] = [*inputs, *map(tensors.new_storage, buffers[len(inputs) :], recorded.storages)]
        if recorded.writes_inputs:
            torch.autograd.graph.increment_version([inputs[i] for i in recorded.replay.written if i < len(inputs)])
        results = []
        for index, layout, offset in recorded.results:
            owner = owners[index]
            if layout:
                if index < len(inputs):
                    owner, offset = owner.untyped_storage(), offset + owner.storage_offset() * owner.itemsize
                shape, strides, dtype = layout
                owner = tensors.view_of(owner, shape, strides, dtype, offset // dtype.itemsize)
            results.append(owner)
        return results

    def _record(self, inputs: Sequence[torch.Tensor]) -> _Recorded | None:
        """None if, for these layouts, a node needs the host after all."""
        constants = {node: tensor for node, tensor in self._constants.items() if tensors.is_ours(tensor)}
        real = constants | dict(zip(self._inputs, inputs, strict=True))
        if any(tensor.is_neg() or tensor.is_complex() for tensor in real.values()):
            return None  # a stand-in cannot be a lazy view
        stand_ins = {node: capture.stand_in_for(tensor) for node, tensor in real.items()}
        given = [tensors.locate(tensor) for tensor in stand_ins.values()]
        collected = capture.Capture(given, given[: len(constants)], self._tuned)
        try:
            with planning.collecting(collected):
                outputs = interpret(self._nodes, self._constants | stand_ins, self._outputs)
                # Whoever gets a result may write to it.
                fixed = {placeholder for placeholder, _ in given[: len(constants)]}
                outputs = [t.clone() if tensors.locate(t)[0] in fixed else t for t in outputs]
        except NeedsHost:
            return None
        owners: list[Any] = [placeholder for placeholder, _ in given[len(constants) :]]
        starts = dict(given)
        results = []
        for tensor in outputs:
            placeholder, offset = tensors.locate(tensor)
            if placeholder not in owners:
                owners.append(placeholder)
            index = owners.index(placeholder)
            itself = index < len(inputs) and tensor is stand_ins[self._inputs[index]]
            layout = None if itself else (tensor.shape, tensor.stride(), tensor.dtype)
            results.append(_Result(index, layout, offset - starts.get(placeholder, 0)))
        new = owners[len(inputs) :]
        replay = Replay(collected.finish(new), [tensors.locate(t) for t in constants.values()], len(owners))
        writes_inputs = any(index < len(inputs) for index in replay.written)
        return _Recorded(replay, [placeholder.nbytes for placeholder in new], results, writes_inputs)
