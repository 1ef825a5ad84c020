"""Binds a plan to the device's pipelines, and records it in the stream."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torch_vkops import runtime
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import FAULT, Launch, Plan, Pointer, Temporary
from torch_vkops.runtime.adapters import Limits, Recipe
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.shaders import catalog
from torch_vkops.torch_device import tensors

if TYPE_CHECKING:
    from torch_vkops.runtime.logical import Context

_PLANS_KEPT = 1024
_PACKED_KEPT = 1024  # on one buffer, which may hold all of a model's weights
_PACKED_TIMES, _PACKED_SPARE_BYTES = 8, 16 << 20  # their size, against the buffer's

# Each is called with a step before its launch and with None after it, under the context's lock.
observers: list[Callable[[BoundLaunch | None], None]] = []


class Layout(NamedTuple):
    """What a plan depends on in a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0

    def operand(self, slot: int) -> Operand:
        return Operand(slot, tuple(self.shape), self.strides, self.dtype, self.misalignment)


def layout_at(tensor: torch.Tensor, offset: int) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, offset % VECTOR_BYTES)


def recipe(launch: Launch, limits: Limits) -> Recipe:
    shader = catalog.shader(launch.shader, limits)
    constants = tuple(sorted((shader.interface.constants[name], value) for name, value in launch.constants))
    return Recipe(shader.code, constants, limits.subgroup_size if shader.interface.cooperative else 0)


def recipes(plan: Plan, limits: Limits) -> Iterator[Recipe]:
    yield from (recipe(launch, limits) for launch in plan.launches)
    for temporary in plan.temporaries:
        if temporary.packing:
            yield from recipes(temporary.packing, limits)


class BoundLaunch:
    """A launch with everything but its buffer addresses worked out. Shaders declare those first.

    Given the address of each slot, its command is `(step.launcher, step.select(addresses))`. `writes` includes the
    slot of FAULT, which is the last.
    """

    def __init__(self, launch: Launch, limits: Limits) -> None:
        interface = catalog.shader(launch.shader, limits).interface
        arguments = dict(launch.arguments)
        if arguments.keys() != interface.fields.keys():
            raise TypeError(f"{launch.shader} and its launch disagree on {arguments.keys() ^ interface.fields.keys()}")
        self.name, self.label = catalog.title(launch.shader), launch.label
        self.nbytes, self.flops = launch.nbytes, launch.flops
        self.reads, self.writes = map(tuple, catalog.accesses(launch, limits))
        if any(isinstance(value, Pointer) and value == FAULT for value in arguments.values()):
            self.writes += (FAULT.slot,)
        pointers: list[Pointer] = []
        block = bytearray(interface.push_bytes)
        for name, field in interface.fields.items():
            value: Any = arguments[name]
            if field.format == "Q":
                assert field.offset == 8 * len(pointers), f"{launch.shader} must declare {name} before any value"
                pointers.append(value)
            elif field.format == "f":
                struct.pack_into("<f", block, field.offset, ctypes.c_float(value).value)  # overflows to inf
            else:
                values = value if isinstance(value, tuple) else (value,)
                struct.pack_into("<" + field.format[: len(values)], block, field.offset, *values)
        slots, offsets = zip(*pointers, strict=True)
        rest, pack = bytes(block[8 * len(slots) :]), struct.Struct(f"<{len(slots)}Q").pack
        self.select = operator.itemgetter(*slots, slots[0])  # one more, so that it always gives a tuple
        self.launcher = runtime.context().launcher(
            recipe(launch, limits),
            lambda bases: pack(*map(operator.add, bases, offsets)) + rest,
            launch.groups,
            launch.shader,
            launch.work,
            divisible=not catalog.is_users(launch.shader),
        )


def announce(step: BoundLaunch | None) -> None:
    for observer in observers:
        observer(step)


class BoundPlan:
    def __init__(self, plan: Plan) -> None:
        context = runtime.context()
        context.pipelines.prepare(recipes(plan, context.limits))
        self._steps = [BoundLaunch(launch, context.limits) for launch in plan.launches]
        self._temporaries = [(t, t.packing and shared_binding(t.packing)) for t in plan.temporaries]
        self._traffic, self.launches = plan.traffic, len(plan.launches)
        self._load = sum((step.launcher.load for step in self._steps), ())
        written = {slot for step in self._steps for slot in step.writes}
        self._can_fail, self._written = FAULT.slot in written, written - {FAULT.slot}

    def run(self, places: Sequence[tuple[Buffer, int]]) -> None:
        """`places` has the buffer and byte offset of each of the plan's operands."""
        self.launch([buffer for buffer, _ in places], [buffer.address + offset for buffer, offset in places])

    def launch(self, buffers: list[Buffer], addresses: list[int]) -> None:
        """As `run`, given each operand's buffer and address. It extends both lists."""
        context = runtime.context()
        with context.lock:
            self.run_locked(context, buffers, addresses)

    def run_locked(self, context: Context, buffers: list[Buffer], addresses: list[int]) -> None:
        for temporary, packing in self._temporaries:
            buffer = packed(temporary, packing, buffers, addresses) if packing else tensors.allocate(temporary.nbytes)
            buffers.append(buffer)
            addresses.append(buffer.address)
        if self._can_fail:
            buffers.append(report := context.faults.blank())
        addresses += context.zeros.address, report.address if self._can_fail else 0
        stream = context.stream
        for step in self._steps:
            if observers:
                announce(step)
            stream.launch((step.launcher, step.select(addresses)), buffers, step.reads, step.writes)
            if observers:
                announce(None)
        if self._can_fail:
            context.faults.expect(report, [buffers[slot] for slot in self._written])
        stream.recorded(self._traffic, self._load)


_alive: weakref.WeakValueDictionary[Plan, BoundPlan] = weakref.WeakValueDictionary()


@functools.lru_cache(_PLANS_KEPT)
def shared_binding(plan: Plan) -> BoundPlan:
    """Plans for different batch and image sizes pack a weight alike, and find each other's copy by its bound."""
    runtime.context().pipelines.holders.add(shared_binding.cache_clear)
    return _alive.get(plan) or _alive.setdefault(plan, BoundPlan(plan))


def packed(temporary: Temporary, packing: BoundPlan, buffers: Sequence[Buffer], addresses: Sequence[int]) -> Buffer:
    """The packed copy that `temporary` describes, made now if its weight has none."""
    slot, offset = temporary.source
    weight, address = buffers[slot], addresses[slot] + offset
    key = (packing, address)
    copies = weight.packed or {}  # another name, since running out of memory drops the weight's
    if key not in copies:
        sizes = [copy.nbytes for copy in list(copies.values())]
        if len(sizes) >= _PACKED_KEPT or sum(sizes) > _PACKED_TIMES * weight.nbytes + _PACKED_SPARE_BYTES:
            copies = {}
        copy = tensors.allocate(temporary.nbytes)
        packing.launch([weight, copy], [address, copy.address])
        copies[key], weight.packed = copy, copies
    return copies[key]
