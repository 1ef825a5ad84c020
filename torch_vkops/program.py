"""Binds a plan to the device's pipelines, and records it in the stream."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops import runtime
from torch_vkops.backend import tensors
from torch_vkops.kernels import catalogue
from torch_vkops.kernels.operand import VECTOR_BYTES, Operand
from torch_vkops.kernels.plan import Launch, Plan, Pointer, Temporary
from torch_vkops.runtime.adapters import Limits, Recipe
from torch_vkops.runtime.allocator import Buffer

PLANS_KEPT = 4096
_PACKED_KEPT = 1024  # on one buffer, which may hold all of a model's weights

# Each is called with a shader's name before its launch and with None after it, under the context's lock.
observers: list[Callable[[str | None], None]] = []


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
    shader = catalogue.shader(launch.shader, limits)
    constants = tuple(sorted((shader.interface.constants[name], value) for name, value in launch.constants))
    return Recipe(shader.code, constants, limits.subgroup_size if shader.interface.cooperative else 0)


def recipes(plan: Plan, limits: Limits) -> Iterator[Recipe]:
    yield from (recipe(launch, limits) for launch in plan.launches)
    for temporary in plan.temporaries:
        if temporary.packing:
            yield from recipes(temporary.packing, limits)


class _Step:
    """A launch with everything but its buffer addresses worked out. Shaders declare those first."""

    def __init__(self, launch: Launch, limits: Limits) -> None:
        interface = catalogue.shader(launch.shader, limits).interface
        arguments = dict(launch.arguments)
        if arguments.keys() != interface.fields.keys():
            raise TypeError(f"{launch.shader} and its launch disagree on {arguments.keys() ^ interface.fields.keys()}")
        self.name, self.groups = launch.shader, launch.groups
        self.pipeline = runtime.context().pipelines.get(recipe(launch, limits))
        self.pointers: list[Pointer] = []
        self.reads: list[int] = []
        self.writes: list[int] = []
        block = bytearray(interface.push_bytes)
        for name, field in interface.fields.items():
            value: Any = arguments[name]
            if field.format == "Q":
                assert field.offset == 8 * len(self.pointers), f"{launch.shader} must declare {name} before any value"
                self.pointers.append(value)
                (self.writes if field.writes else self.reads).append(value.slot)
            elif field.format == "f":
                struct.pack_into("<f", block, field.offset, ctypes.c_float(value).value)  # overflows to inf
            else:
                values = value if isinstance(value, tuple) else (value,)
                struct.pack_into("<" + field.format[: len(values)], block, field.offset, *values)
        self.pack = struct.Struct(f"<{len(self.pointers)}Q").pack
        self.values = bytes(block[8 * len(self.pointers) :])


class Program:
    def __init__(self, plan: Plan) -> None:
        context = runtime.context()
        context.pipelines.prepare(recipes(plan, context.limits))
        self._steps = [_Step(launch, context.limits) for launch in plan.launches]
        self._temporaries = [(t, t.packing and _shared_program(t.packing)) for t in plan.temporaries]
        self._traffic = plan.traffic

    def run(self, places: Sequence[tuple[Buffer, int]]) -> None:
        """`places` has the buffer and byte offset of each of the plan's operands."""
        context = runtime.context()
        with context.lock:
            slots = list(places)
            for temporary, packing in self._temporaries:
                buffer = _packed(temporary, packing, *places[temporary.source]) if packing else None
                slots.append((buffer or tensors.allocate(temporary.nbytes), 0))
            slots.append((context.zeros, 0))
            stream = context.stream
            for step in self._steps:
                addresses = [slots[slot][0].address + slots[slot][1] + offset for slot, offset in step.pointers]
                reads, writes = [slots[slot][0] for slot in step.reads], [slots[slot][0] for slot in step.writes]
                for observer in observers:
                    observer(step.name)
                stream.launch(step.pipeline, step.pack(*addresses) + step.values, step.groups, reads, writes)
                for observer in observers:
                    observer(None)
            stream.recorded(self._traffic)


# Plans for different batch and image sizes pack a weight alike, and must find each other's copy.
_shared_program = functools.lru_cache(PLANS_KEPT)(Program)


def _packed(temporary: Temporary, packing: Program, weight: Buffer, offset: int) -> Buffer:
    key = (packing, offset)
    if weight.packed is None or len(weight.packed) > _PACKED_KEPT:
        weight.packed = {}
    if key not in weight.packed:
        copy = tensors.allocate(temporary.nbytes)
        packing.run([(weight, offset), (copy, 0)])
        weight.packed[key] = copy
    return weight.packed[key]
