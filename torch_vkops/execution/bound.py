"""Binds plans to the device's pipelines, and queues their launches in the stream."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torch_vkops import runtime
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import FAULT, Launch, Plan, Pointer, Temporary
from torch_vkops.plan.symbols import computed
from torch_vkops.runtime.adapters import Limits, Recipe
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.shaders import catalog
from torch_vkops.torch_device import tensors

if TYPE_CHECKING:
    from torch_vkops.runtime.logical import Context

_PLANS_KEPT = 1024
_PACKED_KEPT = 1024  # packed copies cached on one buffer, which may hold all of a model's weights
_PACKED_TIMES, _PACKED_SPARE_BYTES = 8, 16 << 20  # they may total this many times the buffer's size, plus these bytes

# Profiling hooks. Each is called with a bound launch before it is queued and with None after, under the context's lock.
observers: list[Callable[[BoundLaunch | None], None]] = []


class Layout(NamedTuple):
    """The properties of a tensor that a plan depends on."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    misalignment: int = 0  # the first element's address modulo VECTOR_BYTES

    def operand(self, slot: int) -> Operand:
        return Operand(slot, tuple(self.shape), self.strides, self.dtype, self.misalignment)


def layout_at(tensor: torch.Tensor, offset: int) -> Layout:
    """Returns the layout of a tensor that starts `offset` bytes into its buffer."""
    return Layout(tensor.shape, tensor.stride(), tensor.dtype, offset % VECTOR_BYTES)


def recipe(launch: Launch, limits: Limits) -> Recipe:
    """Returns the recipe of the pipeline that a launch needs."""
    shader = catalog.shader(launch.shader, limits)
    constants = tuple(sorted((shader.interface.constants[name], value) for name, value in launch.constants))
    return Recipe(shader.code, constants, limits.subgroup_size if shader.interface.cooperative else 0)


def recipes(plan: Plan, limits: Limits) -> Iterator[Recipe]:
    """Yields the recipes of all the pipelines that a plan needs, including those that pack its weights."""
    yield from (recipe(launch, limits) for launch in plan.launches)
    for temporary in plan.temporaries:
        if temporary.packing:
            yield from recipes(temporary.packing, limits)


_as_float32 = computed(lambda value: ctypes.c_float(value).value)  # unlike `struct`, this overflows to inf


def _launch_numbers(launch: Launch, limits: Limits) -> tuple[Any, ...]:
    """Returns the arguments of `BoundLaunch._bind`: all that a new size or scalar can change in a launch."""
    arguments = dict(launch.arguments)
    offsets: list[int] = []
    values: list[Any] = []
    for name, field in catalog.shader(launch.shader, limits).interface.fields.items():
        value = arguments[name]
        if field.format == "Q":
            offsets.append(value.offset)
        else:
            values += value if isinstance(value, tuple) else [_as_float32(value) if field.format == "f" else value]
    return launch.groups, tuple(offsets), tuple(values), launch.nbytes, launch.flops, launch.work


def plan_numbers(plan: Plan, limits: Limits) -> tuple[Any, ...]:
    """Returns the argument of `BoundPlan.rebound`: all that a new size or scalar can change in a plan."""
    launches = [_launch_numbers(launch, limits) for launch in plan.launches]
    return launches, [temporary.nbytes for temporary in plan.temporaries], plan.traffic


def plan_form(plan: Plan) -> tuple[Any, ...]:
    """Returns the rest of a plan. Plans of one form use the same pipelines on the same slots."""

    def form(value: Any) -> Any:
        return (value.slot,) if isinstance(value, Pointer) else len(value) if isinstance(value, tuple) else None

    launches = ((x.shader, x.constants, *((name, form(value)) for name, value in x.arguments)) for x in plan.launches)
    return *launches, *((temporary.source, temporary.packing) for temporary in plan.temporaries)


def selector(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Returns a fast function that gives the items at `positions` as a tuple, however many they are."""
    return operator.itemgetter(*positions) if positions[1:] else lambda items: tuple([items[at] for at in positions])


def _pack_moved(pack: Callable[..., bytes], offsets: Sequence[int], *addresses: int) -> bytes:
    return pack(*map(operator.add, addresses, offsets))


class BoundLaunch:
    """A launch with its pipeline and push constants ready, except for the buffer addresses.

    Given the address of each slot, its command is `(self.launcher, self.select(addresses))`. The shader must declare
    its addresses before its other push constants. `reads` and `writes` are slots, and `writes` includes FAULT's (-1,
    the last buffer) if the launch can report an error.
    """

    __slots__ = ("_shared", "flops", "label", "launcher", "name", "nbytes", "reads", "select", "writes")

    def __init__(self, launch: Launch, limits: Limits) -> None:
        interface, context = catalog.shader(launch.shader, limits).interface, runtime.context()
        arguments = dict(launch.arguments)
        if arguments.keys() != interface.fields.keys():
            raise TypeError(f"{launch.shader} and its launch disagree on {arguments.keys() ^ interface.fields.keys()}")
        self.name, self.label = catalog.title(launch.shader), launch.label
        self.reads, self.writes = map(tuple, catalog.accesses(launch, limits))
        if any(isinstance(value, Pointer) and value == FAULT for value in arguments.values()):
            self.writes += (FAULT.slot,)
        slots: list[int] = []
        formats, end = "<", 0
        for name, field in interface.fields.items():
            value: Any = arguments[name]
            if field.format == "Q":
                assert field.offset == 8 * len(slots), f"{launch.shader} must declare {name} before any value"
                slots.append(value.slot)
                end += 8
            else:
                formats += f"{field.offset - end}x{field.format[: len(value) if isinstance(value, tuple) else 1]}"
                end = 8 * len(slots) + struct.calcsize(formats)
        self.select = selector(slots)
        ours = not catalog.is_user_shader(launch.shader)
        self._shared = (
            context.launchers(recipe(launch, limits), self.name if ours else launch.shader, ours),
            struct.Struct(f"<{len(slots)}Q").pack,
            struct.Struct(f"{formats}{interface.push_bytes - end}x").pack,
        )
        self._bind(*_launch_numbers(launch, limits))

    def rebound(self, numbers: tuple[Any, ...]) -> BoundLaunch:
        """Returns a launch of the same form with other numbers."""
        other = BoundLaunch.__new__(BoundLaunch)
        other.name, other.label, other._shared = self.name, self.label, self._shared
        other.reads, other.writes, other.select = self.reads, self.writes, self.select
        other._bind(*numbers)
        return other

    def _bind(self, groups: Any, offsets: Any, values: Any, nbytes: int, flops: int, work: int) -> None:
        new_launcher, pack_addresses, pack_values = self._shared
        pack = functools.partial(_pack_moved, pack_addresses, offsets) if any(offsets) else pack_addresses
        self.nbytes, self.flops, self.launcher = nbytes, flops, new_launcher(pack, groups, work, pack_values(*values))


def notify_observers(launch: BoundLaunch | None) -> None:
    """Calls each of the `observers`."""
    for observer in observers:
        observer(launch)


class BoundPlan:
    """A plan with its pipelines, ready to run on any buffers that have the planned layouts.

    The pipelines may still be in the making, except in a profile, which must not time that, and for a user's shader,
    whose errors belong to the call.
    """

    __slots__ = (
        "__weakref__",
        "_can_fail",
        "_load",
        "_traffic",
        "_written",
        "launches",
        "packings",
        "sizes",
    )

    def __init__(self, plan: Plan) -> None:
        context = runtime.context()
        if observers or any(catalog.is_user_shader(launch.shader) for launch in plan.launches):
            context.pipelines.prepare(recipes(plan, context.limits))
        else:
            context.pipelines.request(recipes(plan, context.limits))
        self.launches = [BoundLaunch(launch, context.limits) for launch in plan.launches]
        self.packings = [(t, shared_binding(t.packing)) if t.packing else None for t in plan.temporaries]
        self.sizes, self._traffic = [temporary.nbytes for temporary in plan.temporaries], plan.traffic
        self._load = tuple(bound.launcher.load[0] for bound in self.launches)
        written = {slot for bound in self.launches for slot in bound.writes}
        self._can_fail, self._written = FAULT.slot in written, written - {FAULT.slot}

    def rebound(self, numbers: tuple[Any, ...]) -> BoundPlan:
        """Returns a plan of the same form, given its `plan_numbers`."""
        other = BoundPlan.__new__(BoundPlan)
        launches, other.sizes, other._traffic = numbers
        other.launches = list(map(BoundLaunch.rebound, self.launches, launches))
        other._load = ()
        for bound in other.launches:
            other._load += bound.launcher.load
        other.packings, other._can_fail, other._written = self.packings, self._can_fail, self._written
        return other

    def uses(self, pipelines: Collection[Any]) -> bool:
        """Whether the plan keeps any of `pipelines` alive."""
        own = any(bound.launcher.pipeline in pipelines for bound in self.launches)
        return own or any(packing[1].uses(pipelines) for packing in self.packings if packing)

    def run(self, places: Sequence[tuple[Buffer, int]]) -> None:
        """Queues the plan's launches. `places` has the buffer and byte offset of each operand."""
        self.launch([buffer for buffer, _ in places], [buffer.address + offset for buffer, offset in places])

    def launch(self, buffers: list[Buffer], addresses: list[int]) -> None:
        """Like `run`, given each operand's buffer and address. It appends to both lists."""
        context = runtime.context()
        with context.lock:
            self.run_locked(context, buffers, addresses)

    def run_locked(self, context: Context, buffers: list[Buffer], addresses: list[int]) -> None:
        """Like `launch`, for a caller that already holds the context's lock."""
        if self.sizes:
            for index, packing in enumerate(self.packings):
                buffer = packed(*packing, buffers, addresses) if packing else context.allocate(self.sizes[index])
                buffers.append(buffer)
                addresses.append(buffer.address)
        if self._can_fail:
            buffers.append(report := context.faults.blank())
        addresses += context.zeros.address, report.address if self._can_fail else 0  # slots -2 and -1: ZEROS and FAULT
        stream = context.stream
        for bound in self.launches:
            if observers:
                notify_observers(bound)
            stream.launch((bound.launcher, bound.select(addresses)), buffers, bound.reads, bound.writes)
            if observers:
                notify_observers(None)
        if self._can_fail:
            context.faults.expect(report, [buffers[slot] for slot in self._written])
        stream.recorded(self._traffic, self._load)


_alive: weakref.WeakValueDictionary[Plan, BoundPlan] = weakref.WeakValueDictionary()


@functools.lru_cache(_PLANS_KEPT)
def shared_binding(plan: Plan) -> BoundPlan:
    """Returns the one `BoundPlan` for all plans equal to `plan`.

    Packed copies are keyed by the bound plan that packs them, so plans for different batch or image sizes share a copy.
    """
    runtime.context().pipelines.holders.add(_release_bindings)
    return _alive.get(plan) or _alive.setdefault(plan, BoundPlan(plan))


def _release_bindings(evicted: Collection[Any]) -> None:
    """Lets go of the shared bindings. Those still in use elsewhere are found again through `_alive`."""
    shared_binding.cache_clear()


def packed(temporary: Temporary, packing: BoundPlan, buffers: Sequence[Buffer], addresses: Sequence[int]) -> Buffer:
    """Returns the packed copy that `temporary` describes, packing it now unless it is cached on the weight's buffer."""
    slot, offset = temporary.source
    weight, address = buffers[slot], addresses[slot] + offset
    key = (packing, address)
    copies = weight.packed or {}  # held in a local, since running out of memory resets `weight.packed`
    if key not in copies:
        sizes = [copy.nbytes for copy in list(copies.values())]
        if len(sizes) >= _PACKED_KEPT or sum(sizes) > _PACKED_TIMES * weight.nbytes + _PACKED_SPARE_BYTES:
            copies = {}
        copy = tensors.allocate(temporary.nbytes)
        packing.launch([weight, copy], [address, copy.address])
        copies[key], weight.packed = copy, copies
    return copies[key]
