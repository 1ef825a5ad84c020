"""`Plan`, the launches of a call for given layouts and device limits, and `Planner`, which builds one."""

from __future__ import annotations

import contextlib
import math
import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import torch

from torch_vkops.plan.operand import MAX_INDEX, Operand, dense_strides, extent
from torch_vkops.plan.symbols import decided, pinned, tape_of
from torch_vkops.runtime.adapters import Limits

T = TypeVar("T")
Pack = Callable[["Planner", Operand, Operand], None]


class NoShader(Exception):
    """Raised while planning for valid arguments that no shader supports. The operator then falls back to the CPU."""


class Pointer(NamedTuple):
    """A buffer address in a plan: a byte offset from the address of one of its slots."""

    slot: int
    offset: int = 0


ZEROS = Pointer(-2)  # 128 zero bytes that the runtime provides, and then 128 that a shader may overwrite
FAULT = Pointer(-1)  # the buffer in which a call's shaders report errors: see runtime/faults.py
_WORK_OF_A_BYTE = 16  # a GPU does about this many operations in the time that it reads or writes a byte


@dataclass(frozen=True)
class Launch:
    """One run of a shader over a grid of workgroups.

    `constants` are its specialization constants and `arguments` its push constants, both by their names in the shader.
    """

    shader: str
    groups: tuple[int, int]
    constants: tuple[tuple[str, int], ...]
    arguments: tuple[tuple[str, Any], ...]
    label: str = ""  # the part of a compiled graph that it computes
    nbytes: int = 0  # read and written, counting each element once
    flops: int = 0  # of a convolution, matmul or attention, and otherwise 0
    work: int = 1  # in operations; runtime/pacing.py estimates the launch's time from it

    def relocated(self, move: Callable[[Pointer], Pointer]) -> Launch:
        """Returns a copy with `move` applied to every pointer except ZEROS and FAULT."""
        moved = {name: move(value) for name, value in self.arguments if isinstance(value, Pointer) and value.slot >= 0}
        return replace(self, arguments=tuple((name, moved.get(name, value)) for name, value in self.arguments))


@dataclass(frozen=True)
class Temporary:
    """A buffer that a plan needs besides its operands.

    Without `packing` it is scratch memory. With `packing` it is a packed copy: the data at `source` in another layout,
    which is cached until the source is written.
    """

    nbytes: int
    source: Pointer = ZEROS
    packing: Plan | None = None  # the plan that makes the copy; its operands are the source and the copy


class Series(NamedTuple):
    """The calls that differ from one call only in a length, such as those of one linear layer."""

    key: Hashable
    length: int
    launches: Callable[[], Iterator[tuple[int, Launch]]]  # yields their launches, each with a length that needs it


@dataclass(frozen=True)
class Plan:
    """The launches of a call, as data.

    Launches refer to buffers by slot. The slots are the operands that the plan was made for, then its temporaries.
    """

    launches: tuple[Launch, ...]
    temporaries: tuple[Temporary, ...]
    traffic: int  # the operands' total size in bytes
    series: Series | None = field(default=None, compare=False, repr=False)
    # The slots that several launches fill. Each writes its own part, which nothing has read yet, so they need no order.
    written_once: frozenset[int] = field(default=frozenset(), compare=False, repr=False)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def constants_of(fields: NamedTuple) -> dict[str, int]:
    """Returns a named tuple's fields as specialization constants of the same names."""
    return {name.upper(): number for name, number in fields._asdict().items()}


def float_bits(number: float) -> int:
    """Returns the bits of an fp32, as which a specialization constant holds it."""
    return struct.unpack("I", struct.pack("f", number))[0]


def power_of_two(least: int) -> int:
    """Returns the smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def divisor(value: int) -> tuple[int, int]:
    """Returns a `Divisor` for csrc_shaders/include/index.glsl: `value`, and the multiplier that divides by it."""
    return value, (power_of_two(value) - value << 32) // value + 1


def check_indexable(what: str, count: int) -> None:
    """Raises if `count` elements are more than a shader can index."""
    if count > MAX_INDEX:
        raise RuntimeError(f"{what} spans {count:,} elements; the limit on Vulkan is {MAX_INDEX:,}")


def check_representable(what: str, numbers: Sequence[int]) -> None:
    """Raises if a size overflows int64, for which torch's own error is unhelpful. Symbolic sizes pass."""
    if any(isinstance(number, int) and number >= 1 << 63 for number in numbers):
        raise RuntimeError(f"{what} {tuple(numbers)} is too large for any tensor")


def _argument(value: Any) -> Any:
    """Converts an operand to its pointer, and None to ZEROS. Other push constants are unchanged."""
    return ZEROS if value is None else Pointer(value.slot, value.offset) if isinstance(value, Operand) else value


def _distinct_bytes(operand: Operand) -> int:
    return min(operand.numel, extent(operand.shape, operand.strides)) * operand.itemsize


@decided
def _default(ranked: Callable[..., Sequence[T]], default: Callable[..., T] | None, *arguments: Any) -> T:
    return default(*arguments) if default else ranked(*arguments)[0]


class Planner:
    """Collects the launches and temporaries of one plan. Under autotuning, `choice` is the index of a candidate."""

    def __init__(self, limits: Limits, operands: Sequence[Operand], choice: int | None = None) -> None:
        self.limits = limits
        self.threads = min(256, limits.max_invocations)  # a workgroup size that suits memory-bound shaders
        self.candidates = 1
        self._operands, self._choice = operands, choice
        self._series: Series | None = None
        self._launches: list[Launch] = []
        self._temporaries: list[Temporary] = []
        self._packings: dict[int, tuple[Operand, Sequence[int], Pack]] = {}
        for operand in operands:
            check_indexable(f"a tensor of shape {operand.shape}", operand.numel)
            check_indexable(
                f"a view of shape {operand.shape} and strides {operand.strides}", extent(operand.shape, operand.strides)
            )

    def choose(self, ranked: Callable[..., Sequence[T]], *arguments: Any, default: Callable[..., T] | None = None) -> T:
        """Returns `default(*arguments)`, or else the first of `ranked(*arguments)`. Autotuning tries them all.

        Both functions must be pure. A plan may call this at most once.
        """
        first = _default(ranked, default, *arguments)  # a template holds for as long as this stays the same
        if self._choice is None:
            return first
        options = [first, *(option for option in ranked(*arguments) if option != first)]
        self.candidates = len(options)
        return options[self._choice]

    def in_series(
        self, key: Hashable, length: int, lengths: Callable[[], Iterable[int]], plan_at: Callable[[Planner, int], None]
    ) -> None:
        """Names this call's series, so that its pipelines can be created early if the length turns out to change.

        `plan_at(planner, length)` plans the call for another length. `lengths()` gives, in ascending order, some that
        between them need each of those pipelines.
        """
        limits = self.limits

        def launches() -> Iterator[tuple[int, Launch]]:
            for other in lengths():
                planner = Planner(limits, ())
                with contextlib.suppress(NoShader):
                    plan_at(planner, other)
                yield from ((other, launch) for launch in planner._launches)

        if not tape_of((key, length)):
            self._series = Series(key, length, launches)

    def scratch(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Operand:
        """Returns a dense temporary tensor. `order` lists its dimensions from outermost to innermost."""
        check_indexable(f"an intermediate result of shape {tuple(shape)}", math.prod(shape))
        slot = len(self._operands) + len(self._temporaries)
        self._temporaries.append(Temporary(math.prod(shape) * dtype.itemsize))
        return Operand(slot, tuple(shape), dense_strides(shape, order), dtype)

    def packed(self, weight: Operand, shape: Sequence[int], pack: Pack) -> Operand:
        """Returns a contiguous packed copy of `weight`, which `pack(planner, result, weight)` fills.

        The copy is cached, and is only packed again after the weight has been written.
        """
        weight, shape = Operand(*pinned(list(vars(weight).values()))), pinned(shape)  # the cache's key has no symbols
        if weight.slot in self._packings:  # a packed copy cannot cache copies, so chain both steps from the original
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
        """Adds a launch of `groups` workgroups, with specialization `constants` and push-constant `arguments`.

        An argument of None becomes a pointer to zeros. Workgroups that do not fit on one axis of the grid fold onto a
        second, so the shader may get a few more than `groups`.

        `nbytes` is the traffic that profiles show, by default the operands' total size. The launch's time is estimated
        from `flops` and the bytes `accessed`: pass them if the shader reads its elements many times, or reads only a
        few of them.
        """
        rows = ceil_div(groups, self.limits.max_groups)
        given = [value for value in arguments.values() if isinstance(value, Operand)]
        operands = [operand for index, operand in enumerate(given) if operand not in given[:index]]
        accessed = accessed or nbytes or sum(operand.numel * operand.itemsize for operand in operands)
        if nbytes is None:
            nbytes = sum(map(_distinct_bytes, operands))
        pushed = tuple((name, _argument(value)) for name, value in arguments.items())
        grid = ceil_div(groups, rows), rows
        work = max(1, flops + _WORK_OF_A_BYTE * accessed)
        self._launches.append(Launch(shader, grid, pinned(tuple(constants.items())), pushed, "", nbytes, flops, work))

    def launch(self, shader: str, groups: int, **named: Any) -> None:
        """Like `add`, with everything passed by keyword.

        `nbytes`, `flops` and `accessed` go to `add`. Upper-case names are specialization constants, and the other names
        are push constants.
        """
        nbytes, flops, accessed = named.pop("nbytes", None), named.pop("flops", 0), named.pop("accessed", None)
        constants = {name: int(value) for name, value in named.items() if name.isupper()}
        arguments = {name: value for name, value in named.items() if not name.isupper()}
        self.add(shader, groups, constants, arguments, nbytes, flops, accessed)

    def launch_each(self, shader: str, count: int, threads: int = 0, **named: Any) -> None:
        """Launches one invocation for each of `count` items."""
        threads = threads or self.threads
        self.launch(shader, ceil_div(count, threads), THREADS=threads, count=count, **named)

    def finish(self) -> Plan:
        """Returns the plan, without temporaries that no launch uses, such as a copy that was only packed again."""
        first = len(self._operands)
        pointers = [value for launch in self._launches for _, value in launch.arguments if isinstance(value, Pointer)]
        used = sorted({pointer.slot for pointer in pointers if pointer.slot >= first})
        slots = {old: new for new, old in enumerate(used, first)}

        def renumbered(pointer: Pointer) -> Pointer:
            return Pointer(slots.get(pointer.slot, pointer.slot), pointer.offset)

        launches = tuple(launch.relocated(renumbered) for launch in self._launches)
        traffic = sum(operand.numel * operand.itemsize for operand in self._operands)
        return Plan(launches, tuple(self._temporaries[slot - first] for slot in used), traffic, self._series)
