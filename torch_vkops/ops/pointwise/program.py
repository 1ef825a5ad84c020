"""Binds a pointwise program to the layouts of its tensors, which gives its shader and its push constants."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch_vkops.ops.common.walk import Dim, merged
from torch_vkops.ops.pointwise import lowering
from torch_vkops.ops.pointwise.bytecode import Step
from torch_vkops.ops.pointwise.lowering import ONE, ZERO, Access, Form, Walk
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import FAULT, divisor
from torch_vkops.plan.symbols import computed
from torch_vkops.runtime.adapters import Limits
from torch_vkops.shaders import catalog

Path = dict[str, list[Dim]]  # a tensor's dimensions under each flat index of a hook. Vectors run along the first


class Program(NamedTuple):
    """Steps in order, and the operands and scalars that they may read, all by register."""

    values: dict[int, Any]
    steps: dict[int, Step]

    @property
    def read(self) -> dict[int, Any]:
        """The values that the steps do read."""
        return {r: self.values[r] for step in self.steps.values() for r in step.operands if r in self.values}

    @property
    def sources(self) -> dict[int, Operand]:
        return {register: value for register, value in self.read.items() if isinstance(value, Operand)}

    def cut(self, length: int) -> tuple[Program, list[int], Program]:
        """Returns the first `length` steps, the registers that they must hand on, and the remaining steps."""
        steps = list(self.steps.items())
        head, tail = dict(steps[:length]), dict(steps[length:])
        needed = {operand for step in tail.values() for operand in step.operands}
        return Program(self.values, head), [r for r in head if r in needed], Program(self.values, tail)

    def given(self, values: Mapping[int, Any]) -> Program:
        """Returns the program with further or other values."""
        return Program({**self.values, **values}, self.steps)


class Bound(NamedTuple):
    """A program's form and push constants."""

    form: Form
    arguments: dict[str, Any]
    prologue: Form | None = None

    def after(self, prologue: Bound | None) -> Bound:
        """Returns this epilogue with a prologue for the same launch."""
        if not prologue:
            return self
        added = {lowering.PROLOGUE + name: value for name, value in prologue.arguments.items()}
        return Bound(self.form, self.arguments | added, prologue.form)

    def fits(self, shader: str, limits: Limits) -> bool:
        """Whether there is room for the push constants beside the shader's own."""
        words = self.form.words + (self.prologue.words if self.prologue else 0)
        return catalog.base(shader, limits.portable).push_bytes(len(self.arguments) - words, words) <= limits.push_bytes

    def variant_of(self, shader: str) -> str:
        return lowering.shader(shader, self.form, self.prologue)


def width(operand: Operand, path: Path, vector: int) -> int:
    """Returns how many elements of a vector one access to `operand` can move."""
    first, *others = (dim for dims in path.values() for dim in dims)
    if vector == 1 or first.strides[0] != 1 or rows(path, vector) > 1:
        return 1
    return operand.vector(*(dim.strides[0] for dim in others), most=vector)


def rows(path: Path, vector: int) -> int:
    """Returns the most rows that a vector spans: 1, 2, or 3 for any more."""
    first, *others = next(iter(path.values()))
    return 1 if vector == 1 or not others or first.size % vector == 0 else 2 if first.size + 1 >= vector else 3


def flat_path(operand: Operand, order: Sequence[int]) -> Path:
    """Returns the path for one index that runs over all dimensions, which `order` lists from slowest to fastest."""
    return {"inner": merged(order, operand)}


@computed
def _words_of(scalar: Any) -> tuple[int, ...]:
    """Returns the bits of a scalar: one word for a float, as fp32, and (low, high) for an integer."""
    if isinstance(scalar, float):
        return struct.unpack("I", ctypes.c_float(scalar))  # overflows to inf
    return scalar & 0xFFFFFFFF, scalar >> 32 & 0xFFFFFFFF


class _Words:
    """Collects the words of push constants. Tensors with equal sizes or strides share theirs."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._shared: list[tuple[Any, int]] = []  # not a dict, since symbols cannot be hashed

    def add(self, *values: Any) -> int:
        """Adds words, and returns the number of the first."""
        self.values += values
        return len(self.values) - len(values)

    def _share(self, key: Any, *values: Any) -> int:
        first = next((first for other, first in self._shared if other == key), None)
        if first is None:
            self._shared.append((key, first := self.add(*values)))
        return first

    def walk(self, index: str, dims: Sequence[Dim]) -> Walk:
        sizes, strides = [dim.size for dim in dims[:-1]], [dim.strides[0] for dim in dims]
        divisors = [self._share(("size", index, sizes[: k + 1]), *divisor(size)) for k, size in enumerate(sizes)]
        numbers = [
            ZERO if stride == 0 else ONE if stride == 1 else self._share(("stride", index, k, strides), stride)
            for k, stride in enumerate(strides)
        ]
        return Walk(index, tuple(divisors), tuple(numbers))

    def access(self, register: int, operand: Operand, path: Path, vector: int) -> Access:
        first, *others = (self.walk(index, dims) for index, dims in path.items())
        walks = first, *(walk for walk in others if walk.strides != (ZERO,))
        return Access(register, operand.dtype, walks, width(operand, path, vector), rows(path, vector))


def bind(
    program: Program,
    sources: Mapping[int, tuple[Operand, Path]],
    targets: Mapping[int, tuple[Operand, Path]],
    vector: int,
    exact: bool = True,
) -> Bound:
    """Binds a program, given the operand and the path for each register that it loads or stores."""
    words = _Words()
    loads, stores = (
        tuple(words.access(register, operand, path, vector) for register, (operand, path) in tensors.items())
        for tensors in (sources, targets)
    )
    scalars = tuple(
        (register, words.add(*_words_of(value)), isinstance(value, float))
        for register, value in program.read.items()
        if not isinstance(value, Operand)
    )
    between = (program.steps[r].dtype for step in program.steps.values() for r in step.operands if r in program.steps)
    zero = words.add(0) if exact and any(dtype.is_floating_point and dtype.itemsize == 2 for dtype in between) else None
    form = Form(vector, loads, stores, scalars, tuple(program.steps.items()), exact, zero, len(words.values))
    arguments: dict[str, Any] = {f"input{k}": operand for k, (operand, _) in enumerate(sources.values())}
    arguments |= {f"output{k}": operand for k, (operand, _) in enumerate(targets.values())}
    arguments |= {"fault": FAULT} if form.divides else {}
    return Bound(form, arguments | {f"word{k}": value for k, value in enumerate(words.values)})
