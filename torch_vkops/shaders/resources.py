"""Computes a shader's workgroup size and shared memory from its SPIR-V and its specialization constants."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch_vkops.plan.planner import round_up
from torch_vkops.shaders import spirv

_WORKGROUP, _WORKGROUP_SIZE = 4, 25  # SPIR-V's Workgroup storage class and WorkgroupSize built-in


def _truncated(a: int, b: int) -> int:
    """Divides, rounding toward zero. Division by zero gives 0."""
    return int(a / b) if b else 0


# The operations of OpSpecConstantOp on 32-bit words, by opcode. `_SIGNED` has those that read their inputs as signed.
_UNSIGNED: dict[int, Callable[..., Any]] = {
    113: int,
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: _truncated,
    137: lambda a, b: a % b if b else 0,
    164: operator.eq,
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, a, b: a if condition else b,
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: lambda a, b: a << min(b, 32),
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
    200: operator.invert,
}
_SIGNED: dict[int, Callable[..., Any]] = {
    114: int,
    135: _truncated,
    138: lambda a, b: a - b * _truncated(a, b),
    139: _UNSIGNED[137],
    173: operator.gt,
    175: operator.ge,
    177: operator.lt,
    179: operator.le,
    195: lambda a, b: a >> (b & 31),
}
_EXTRACT = 81  # OpCompositeExtract


class Resources(NamedTuple):
    """What one workgroup of a shader needs."""

    shape: tuple[int, ...]  # invocations along x, y and z
    shared_bytes: int

    @property
    def invocations(self) -> int:
        return math.prod(self.shape)


def resources(module: spirv.Module, constants: Mapping[int, int]) -> Resources:
    """Returns what one workgroup needs.

    `constants` maps specialization ids to 32-bit values. Constants that it omits keep their defaults.
    """
    ids = module.decorated(spirv.SPEC_ID)

    def value(constant: int) -> Any:
        """Evaluates the constant that has this SPIR-V id."""
        opcode, _, operands = module.constants[constant]
        if ids.get(constant, -1) in constants:
            return constants[ids[constant]] % 2**32
        if opcode in (spirv.COMPOSITE, spirv.SPEC_COMPOSITE):
            return tuple(map(value, operands))
        if opcode != spirv.SPEC_OPERATION:
            return operands[0] if operands else int(opcode in (spirv.TRUE, spirv.SPEC_TRUE))
        operation, *inputs = operands
        if operation == _EXTRACT:
            return value(inputs[0])[inputs[1]]
        if operation in _SIGNED:
            return _SIGNED[operation](*((value(item) + 2**31) % 2**32 - 2**31 for item in inputs)) % 2**32
        if operation in _UNSIGNED:
            return _UNSIGNED[operation](*map(value, inputs)) % 2**32
        raise ValueError(f"a workgroup's size or shared memory depends on unsupported SPIR-V opcode {operation}")

    def laid_out(members: list[tuple[int, int]]) -> tuple[int, int]:
        """Returns the size and alignment of a struct, given those of its members."""
        end = 0
        for size, alignment in members:
            end = round_up(end, alignment) + size
        return end, max((alignment for _, alignment in members), default=1)

    def measure(kind: int) -> tuple[int, int]:
        """Returns a type's size and alignment in a storage buffer, which bound those in shared memory."""
        opcode, operands = module.types[kind]
        if opcode == spirv.STRUCT:
            return laid_out([measure(member) for member in operands])
        if opcode in (spirv.VECTOR, spirv.MATRIX, spirv.ARRAY):
            size, alignment = measure(operands[0])
            count = value(operands[1]) if opcode == spirv.ARRAY else operands[1]
            return round_up(size, alignment) * count, size * round_up(count, 2) if opcode == spirv.VECTOR else alignment
        size = {spirv.BOOL: 4, spirv.POINTER: 8}.get(opcode) or operands[0] // 8
        return size, size

    sizes = [value(item) for item, built_in in module.decorated(spirv.BUILT_IN).items() if built_in == _WORKGROUP_SIZE]
    shared = laid_out([measure(kind) for storage, kind in module.variables if storage == _WORKGROUP])[0]
    return Resources(sizes[0] if sizes else module.local_size, shared)
