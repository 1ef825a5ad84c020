"""Runs code on placeholder tensors, which have no memory, and joins everything that it launches into one plan.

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

Place = tuple[Any, int]  # a `PlaceholderBuffer`, and a byte offset into it


def has_placeholder(tensor: torch.Tensor) -> bool:
    """Whether a placeholder tensor can stand for `tensor`. None is ever lazily negated or conjugated.

    A signature records conjugation only for complex64, which keeps it cheap, so the other complex dtypes are left out.
    """
    return not (tensor.is_neg() or (tensor.is_complex() and (tensor.dtype != torch.complex64 or tensor.is_conj())))


def placeholder_for(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a placeholder tensor with the layout and alignment of a Vulkan tensor."""
    return placeholder_tensor(layout_at(tensor, tensors.locate(tensor)[1]))


def placeholder_tensor(layout: Layout) -> torch.Tensor:
    """Returns a placeholder tensor that starts `layout.misalignment` bytes into a new placeholder buffer."""
    nbytes = layout.misalignment + extent(layout.shape, layout.strides) * layout.dtype.itemsize
    return tensors.wrap(PlaceholderBuffer(nbytes), nbytes, *layout[:3], layout.misalignment // layout.dtype.itemsize)


class Capture:
    """Collects the plans that captured code runs, and joins them into one.

    `given` are the places of the caller's tensors. `lasting` are the places that persist between calls, so that their
    packed copies can be cached. `tuned` turns autotuning on. With `symbolic`, new tensors are symbolic tensors.
    """

    def __init__(self, given: Sequence[Place], lasting: Sequence[Place], tuned: bool, symbolic: bool = False) -> None:
        self._limits, self._given, self.tuned, self.symbolic = runtime.context().limits, list(given), tuned, symbolic
        self._unwritten = {placeholder for placeholder, _ in lasting}
        self._launches: list[tuple[Launch, list[Place]]] = []
        self._packed: dict[tuple[Place, Plan], PlaceholderBuffer] = {}
        self._traffic = 0
        self.label = ""  # the `Launch.label` for launches added from now on
        self.written_once: set[PlaceholderBuffer] = set()  # see `Plan.written_once`

    def pack_on_each_call(self, buffers: Sequence[Any]) -> None:
        """Stops treating these placeholder buffers as lasting."""
        self._unwritten.difference_update(buffers)

    def add_call(self, function: Any, arguments: Sequence[Any], plan: Plan, places: Sequence[Place]) -> None:
        """Appends the plan that `function` made for `arguments`. A subclass may keep the call, to plan it again."""
        self.add(plan, places)

    def add(self, plan: Plan, places: Sequence[Place]) -> None:
        """Appends the launches of a plan whose operands are at `places`.

        A packed copy stays cacheable only if its source is lasting and not yet written. Otherwise the packing launches
        are appended too, and run on every call.
        """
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
        """Returns the joined plan. Its operands are the given places, followed by `results`.

        Every other placeholder buffer that a launch uses becomes a temporary.
        """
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

        def relocated(launch: Launch, slots: list[Place]) -> Launch:
            return launch.relocated(lambda old: pointer(slots[old.slot][0], slots[old.slot][1] + old.offset))

        launches = tuple(relocated(launch, slots) for launch, slots in self._launches)
        once = frozenset(found[placeholder].slot for placeholder in self.written_once)
        return Plan(launches, tuple(temporaries), self._traffic, written_once=once)


class Output(NamedTuple):
    """Where one result of a captured function is. `owner` indexes the arguments, followed by the new buffers."""

    owner: int
    layout: tuple[Any, ...] | None  # shape, strides and dtype; or None for the argument itself
    offset: int  # in bytes, from the argument's first element or the buffer's start


class Captured(NamedTuple):
    """A captured function's plan, and how to build its results. The plan's last operands are the new buffers."""

    plan: Plan
    sizes: list[int]  # of the new buffers, in bytes
    outputs: list[Output | None]

    def results(self, arguments: Sequence[Any], new: Sequence[Buffer]) -> list[Any]:
        """Builds one call's result tensors from its real arguments and its newly allocated buffers."""
        return results(self.outputs, self.sizes, arguments, new)


def results(
    outputs: Sequence[Output | None], sizes: Sequence[int], arguments: Sequence[Any], new: Sequence[Buffer]
) -> list[Any]:
    """Builds the tensors that `outputs` describe. `sizes` are those of the `new` buffers."""
    owners, built = [*arguments, *map(tensors.new_storage, new, sizes)], []
    for output in outputs:
        owner: Any = output and owners[output.owner]
        if output and output.layout:
            (shape, strides, dtype), offset = output.layout, output.offset
            if output.owner < len(arguments):
                owner, offset = owner.untyped_storage(), offset + owner.storage_offset() * owner.itemsize
            owner = tensors.view_of(owner, shape, strides, dtype, offset // dtype.itemsize)
        built.append(owner)
    return built


def capture(
    function: Callable[[], Sequence[Any]],
    arguments: Sequence[Any],
    given: Sequence[Any],
    lasting: int,
    tuned: bool,
    symbolic: bool = False,
) -> Captured | None:
    """Captures `function`, which uses the placeholder tensors `given` and returns tensors.

    A result may be one of `arguments`, or a view of one. The first `lasting` of `given` may cache packed copies.
    Returns None if the function needs the host, or if a result cannot be described by an `Output`.
    """
    places = [tensors.locate(tensor) for tensor in given]
    collected = Capture(places, places[:lasting], tuned, symbolic)
    try:
        returned = placeholders.capturing(collected, function)
    except placeholders.NeedsHost:
        return None
    owners: list[Any] = [tensors.locate(item)[0] if tensors.is_ours(item) else None for item in arguments]
    itself, starts = {id(item): index for index, item in enumerate(arguments)}, dict(places)
    outputs: list[Output | None] = []
    for tensor in returned:
        if tensor is None or id(tensor) in itself:
            outputs.append(None if tensor is None else Output(itself[id(tensor)], None, 0))
            continue
        if not tensors.is_ours(tensor):
            return None
        buffer, offset = tensors.locate(tensor)
        if buffer in starts and owners.count(buffer) != 1:  # a view whose base is not exactly one of the arguments
            return None
        if buffer not in owners:
            owners.append(buffer)
        layout = tensor.shape, tensor.stride(), tensor.dtype
        outputs.append(Output(owners.index(buffer), layout, offset - starts.get(buffer, 0)))
    new = owners[len(arguments) :]
    return Captured(collected.finish(new), [buffer.nbytes for buffer in new], outputs)
