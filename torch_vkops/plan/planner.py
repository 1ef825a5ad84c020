"""Plans: what an operator launches for given layouts and device limits. Making one needs no device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

import torch

from torch_vkops.plan.operand import MAX_INDEX, Operand, dense_strides, extent
from torch_vkops.runtime.adapters import Limits

T = TypeVar("T")
Pack = Callable[["Planner", Operand, Operand], None]


class NoShader(Exception):
    """Raised by a plan for valid arguments that no shader takes. The operator then falls back to the CPU."""


class Pointer(NamedTuple):
    slot: int
    offset: int = 0


ZEROS = Pointer(-2)  # at least 16 zero bytes, which the runtime provides
FAULT = Pointer(-1)  # the call's own report, in which include/fault.glsl notes an index out of range
_WORK_OF_A_BYTE = 16  # operations that take a GPU about as long as reading or writing it


@dataclass(frozen=True)
class Launch:
    """Constants and arguments carry the names that the shader gives them."""

    shader: str
    groups: tuple[int, int]
    constants: tuple[tuple[str, int], ...]
    arguments: tuple[tuple[str, Any], ...]
    label: str = ""  # the part of a compiled graph that it computes
    nbytes: int = 0  # read and written, counting each element once
    flops: int = 0  # of a product, and otherwise 0
    work: int = 1  # what its time is estimated from, in operations


@dataclass(frozen=True)
class Temporary:
    """Scratch memory; or, with `packing`, a rearranged copy of what is at `source` that lasts until that is written."""

    nbytes: int
    source: Pointer = ZEROS
    packing: Plan | None = None  # its slots are the source and the copy


@dataclass(frozen=True)
class Plan:
    """Its slots are the operands that it was made for, followed by its temporaries."""

    launches: tuple[Launch, ...]
    temporaries: tuple[Temporary, ...]
    traffic: int  # bytes in the operands


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def power_of_two(least: int) -> int:
    """The smallest power of two that is not below `least`."""
    return 1 << max(least - 1, 0).bit_length()


def divisor(value: int) -> tuple[int, int]:
    """The `Divisor` of include/index.glsl: a value, and the multiplier that divides by it."""
    return value, (power_of_two(value) - value << 32) // value + 1


def check_indexable(what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise RuntimeError(f"{what} spans {count:,} elements; the limit on Vulkan is {MAX_INDEX:,}")


def check_representable(what: str, numbers: Sequence[int]) -> None:
    """torch counts in 64 bits, and says nothing useful about more. Symbolic sizes pass."""
    if any(isinstance(number, int) and number >= 1 << 63 for number in numbers):
        raise RuntimeError(f"{what} {tuple(numbers)} is too large for any tensor")


def _argument(value: Any) -> Any:
    return ZEROS if value is None else Pointer(value.slot, value.offset) if isinstance(value, Operand) else value


def _distinct_bytes(operand: Operand) -> int:
    return min(operand.numel, extent(operand.shape, operand.strides)) * operand.itemsize


class Planner:
    """Collects the launches and temporaries of one plan."""

    def __init__(self, limits: Limits, operands: Sequence[Operand], choice: int = 0) -> None:
        self.limits = limits
        self.threads = min(256, limits.max_invocations)  # a workgroup size that suits kernels bound by memory
        self.candidates = 1
        self._operands, self._choice = operands, choice
        self._launches: list[Launch] = []
        self._temporaries: list[Temporary] = []
        self._packings: dict[int, tuple[Operand, Sequence[int], Pack]] = {}
        for operand in operands:
            check_indexable(f"a tensor of shape {operand.shape}", operand.numel)
            check_indexable(
                f"a view of shape {operand.shape} and strides {operand.strides}", extent(operand.shape, operand.strides)
            )

    def choose(self, options: Sequence[T]) -> T:
        """The first option, unless the tuner is trying or has found another. At most once in a plan."""
        self.candidates = len(options)
        return options[self._choice]

    def scratch(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Operand:
        check_indexable(f"an intermediate result of shape {tuple(shape)}", math.prod(shape))
        slot = len(self._operands) + len(self._temporaries)
        self._temporaries.append(Temporary(math.prod(shape) * dtype.itemsize))
        return Operand(slot, tuple(shape), dense_strides(shape, order), dtype)

    def packed(self, weight: Operand, shape: Sequence[int], pack: Pack) -> Operand:
        """A contiguous tensor that `pack(planner, result, weight)` fills, once for each state of the weight."""
        if weight.slot in self._packings:  # only operands keep packed copies, so both steps start from the operand
            original, first_shape, first = self._packings[weight.slot]

            def both(planner: Planner, result: Operand, source: Operand) -> None:
                between = planner.scratch(first_shape, weight.dtype)
                first(planner, between, source)
                pack(planner, result, replace(weight, slot=between.slot))

            return self.packed(original, shape, both)
        result = self.scratch(shape, weight.dtype)
        self._packings[result.slot] = weight, shape, pack
        source, target = replace(weight, slot=0), replace(result, slot=1)
        inner = Planner(self.limits, (source, target))
        pack(inner, target, source)
        self._temporaries[-1] = replace(self._temporaries[-1], source=Pointer(weight.slot), packing=inner.finish())
        return result

    def add(
        self,
        shader: str,
        groups: int,
        constants: dict[str, int],
        arguments: dict[str, Any],
        nbytes: int | None = None,
        flops: int = 0,
        accessed: int | None = None,
    ) -> None:
        """An absent operand, None, points at zeros. Groups beyond one axis of the grid fold into a second,
        so a shader may get a few more than `groups`. For a profile, `nbytes` is by default all that the operands hold.

        Its time is estimated from `flops` and the bytes `accessed`. Give those if the shader reads its elements many
        times, or only a few of them.
        """
        rows = ceil_div(groups, self.limits.max_groups)
        operands = {value for value in arguments.values() if isinstance(value, Operand)}
        accessed = accessed or nbytes or sum(operand.numel * operand.itemsize for operand in operands)
        if nbytes is None:
            nbytes = sum(map(_distinct_bytes, operands))
        pushed = tuple((name, _argument(value)) for name, value in arguments.items())
        grid = ceil_div(groups, rows), rows
        work = max(1, flops + _WORK_OF_A_BYTE * accessed)
        self._launches.append(Launch(shader, grid, tuple(constants.items()), pushed, "", nbytes, flops, work))

    def launch(self, shader: str, groups: int, **named: Any) -> None:
        """As `add`, with its three counts. Other names are push constants, or in capitals specialize."""
        nbytes, flops, accessed = named.pop("nbytes", None), named.pop("flops", 0), named.pop("accessed", None)
        constants = {name: int(value) for name, value in named.items() if name.isupper()}
        arguments = {name: value for name, value in named.items() if not name.isupper()}
        self.add(shader, groups, constants, arguments, nbytes, flops, accessed)

    def launch_each(self, shader: str, count: int, threads: int = 0, **named: Any) -> None:
        """Launches one invocation for each of `count` items."""
        threads = threads or self.threads
        self.launch(shader, ceil_div(count, threads), THREADS=threads, count=count, **named)

    def finish(self) -> Plan:
        """Leaves out temporaries that no launch uses, such as a packed copy that was only packed again."""
        first = len(self._operands)
        pointers = [value for launch in self._launches for _, value in launch.arguments if isinstance(value, Pointer)]
        used = sorted({pointer.slot for pointer in pointers if pointer.slot >= first})
        slots = {old: new for new, old in enumerate(used, first)}

        def moved(value: Any) -> Any:
            return Pointer(slots.get(value.slot, value.slot), value.offset) if isinstance(value, Pointer) else value

        launches = tuple(
            replace(launch, arguments=tuple((name, moved(value)) for name, value in launch.arguments))
            for launch in self._launches
        )
        traffic = sum(operand.numel * operand.itemsize for operand in self._operands)
        return Plan(launches, tuple(self._temporaries[slot - first] for slot in used), traffic)
