"""Calls code on tensors that have no memory, and joins all that it launches into one plan.

Eager mode does this once for each signature of a kernel, and the compiler once for a whole graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torch_vkops import runtime
from torch_vkops.execution.bound import Layout, layout_at
from torch_vkops.plan.operand import extent
from torch_vkops.plan.planner import Launch, Plan, Pointer, Temporary
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.shaders import catalog
from torch_vkops.torch_device import placeholders, tensors
from torch_vkops.torch_device.placeholders import PlaceholderBuffer

Place = tuple[Any, int]  # a placeholder, and an offset in bytes


def placeholder_for(tensor: torch.Tensor) -> torch.Tensor:
    return placeholder_tensor(layout_at(tensor, tensors.locate(tensor)[1]))


def placeholder_tensor(layout: Layout) -> torch.Tensor:
    """A tensor on a placeholder of its own, which starts `layout.misalignment` bytes into that."""
    nbytes = layout.misalignment + extent(layout.shape, layout.strides) * layout.dtype.itemsize
    return tensors.wrap(PlaceholderBuffer(nbytes), nbytes, *layout[:3], layout.misalignment // layout.dtype.itemsize)


class Capture:
    """`given` are the places of the caller's tensors. Those in `lasting` keep packed copies from call to call."""

    def __init__(self, given: Sequence[Place], lasting: Sequence[Place], tuned: bool) -> None:
        self._limits, self._given, self.tuned = runtime.context().limits, list(given), tuned
        self._unwritten = {placeholder for placeholder, _ in lasting}
        self._launches: list[tuple[Launch, list[Place]]] = []
        self._packed: dict[tuple[Place, Plan], PlaceholderBuffer] = {}
        self._traffic = 0
        self.label = ""  # goes on the launches that follow

    def add(self, plan: Plan, places: Sequence[Place]) -> None:
        slots = list(places)
        for temporary in plan.temporaries:
            placeholder = PlaceholderBuffer(temporary.nbytes)
            if temporary.packing:
                owner, start = places[temporary.source.slot]
                source = (owner, start + temporary.source.offset)
                if owner in self._unwritten:
                    placeholder = self._packed.setdefault((source, temporary.packing), placeholder)
                else:
                    self.add(temporary.packing, [source, (placeholder, 0)])
            slots.append((placeholder, 0))
        for launch in plan.launches:
            self._launches.append((replace(launch, label=self.label), slots))
            self._unwritten -= {slots[slot][0] for slot in catalog.accesses(launch, self._limits)[1]}
        self._traffic += plan.traffic

    def finish(self, results: Sequence[PlaceholderBuffer]) -> Plan:
        """The plan's operands are the given places, followed by `results`."""
        operands = [*self._given, *((placeholder, 0) for placeholder in results)]
        found = {placeholder: Pointer(slot, -start) for slot, (placeholder, start) in enumerate(operands)}
        packings = {placeholder: key for key, placeholder in self._packed.items()}
        temporaries: list[Temporary] = []

        def pointer(placeholder: PlaceholderBuffer, offset: int) -> Pointer:
            if placeholder not in found:
                temporary = Temporary(placeholder.nbytes)
                if placeholder in packings:
                    source, packing = packings[placeholder]
                    temporary = Temporary(placeholder.nbytes, pointer(*source), packing)
                found[placeholder] = Pointer(len(operands) + len(temporaries))
                temporaries.append(temporary)
            return Pointer(found[placeholder].slot, found[placeholder].offset + offset)

        def moved(value: Any, slots: list[Place]) -> Any:
            if not isinstance(value, Pointer) or value.slot < 0:
                return value
            return pointer(slots[value.slot][0], slots[value.slot][1] + value.offset)

        launches = tuple(
            replace(launch, arguments=tuple((name, moved(value, slots)) for name, value in launch.arguments))
            for launch, slots in self._launches
        )
        return Plan(launches, tuple(temporaries), self._traffic)


class Output(NamedTuple):
    """Where a result lies. `owner` counts through the arguments, and then through the new buffers."""

    owner: int
    layout: tuple[Any, ...] | None  # shape, strides and dtype; or None for the argument itself
    offset: int  # in bytes, from the argument's first element or the buffer's start


class Captured(NamedTuple):
    """A function's launches, and how to build its results. The plan's operands end with the new buffers."""

    plan: Plan
    sizes: list[int]  # of the new buffers
    outputs: list[Output | None]

    def results(self, arguments: Sequence[Any], new: Sequence[Buffer]) -> list[Any]:
        owners, results = [*arguments, *map(tensors.new_storage, new, self.sizes)], []
        for output in self.outputs:
            owner: Any = output and owners[output.owner]
            if output and output.layout:
                (shape, strides, dtype), offset = output.layout, output.offset
                if output.owner < len(arguments):
                    owner, offset = owner.untyped_storage(), offset + owner.storage_offset() * owner.itemsize
                owner = tensors.view_of(owner, shape, strides, dtype, offset // dtype.itemsize)
            results.append(owner)
        return results


def capture(
    function: Callable[[], Sequence[Any]], arguments: Sequence[Any], given: Sequence[Any], lasting: int, tuned: bool
) -> Captured | None:
    """Captures `function`, which uses the placeholder tensors `given` and returns tensors. Gives None if it needs the
    host. A result may be one of `arguments`, or a view of one. The first `lasting` of `given` keep packed copies.
    """
    places = [tensors.locate(tensor) for tensor in given]
    collected = Capture(places, places[:lasting], tuned)
    try:
        results = placeholders.capturing(collected, function)
    except placeholders.NeedsHost:
        return None
    owners: list[Any] = [tensors.locate(item)[0] if tensors.is_ours(item) else None for item in arguments]
    itself, starts = {id(item): index for index, item in enumerate(arguments)}, dict(places)
    outputs: list[Output | None] = []
    for tensor in results:
        if tensor is None or id(tensor) in itself:
            outputs.append(None if tensor is None else Output(itself[id(tensor)], None, 0))
            continue
        if not tensors.is_ours(tensor):
            return None
        buffer, offset = tensors.locate(tensor)
        if buffer in starts and owners.count(buffer) != 1:  # a view, of which no one argument is the base
            return None
        if buffer not in owners:
            owners.append(buffer)
        layout = tensor.shape, tensor.stride(), tensor.dtype
        outputs.append(Output(owners.index(buffer), layout, offset - starts.get(buffer, 0)))
    new = owners[len(arguments) :]
    return Captured(collected.finish(new), [buffer.nbytes for buffer in new], outputs)
