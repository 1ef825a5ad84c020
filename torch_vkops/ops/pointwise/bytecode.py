"""The bytecode from which pointwise shaders are generated, and an interpreter for it on the CPU.

Bytecode is a list of steps. Registers are numbered through the input tensors, then the scalars, then the results of the
steps, and the last register is the result. A register holds an fp32 or an int64, and each step rounds or wraps its
result to its own dtype.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.plan.operand import FLOATS

STEP_LENGTH = 5  # integers in an encoded step: the operation, the dtype and three registers
DTYPES = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _named(names: str, prefix: str = "") -> dict[str, Callable[..., torch.Tensor]]:
    """Maps each space-separated name, with `prefix` added, to the torch function of that name."""
    return {prefix + name: getattr(torch, name) for name in names.split()}


# Each operation and its CPU implementation. pointwise/operations.glsl has a function for each but "copy".
OPERATIONS: dict[str, Callable[..., torch.Tensor]] = {
    **_named("add sub mul"),
    "mul_add": lambda a, b, c: a * b + c,
    **_named("neg abs copysign maximum minimum relu clamp floor ceil round trunc sqrt rsqrt erf"),
    "relu6": lambda a: a.clamp(0, 6),
    "normal_gate": lambda a, b: b * torch.special.ndtr(a),
    "hard_gate": lambda a, b: b * torch.nn.functional.hardsigmoid(a),
    **_named("fmod remainder floor_divide log log2 log10 log1p pow exp exp2 expm1 tanh"),
    "gate": lambda a, b: b * torch.sigmoid(a),
    "cubic_gate": lambda a, b: b * torch.sigmoid(a * (1.59576912 + 0.0713548163 * a * a)),
    **_named("sin cos tan div atan2 eq ne lt le signbit"),
    "to_integer": torch.Tensor.long,
    "to_float": torch.Tensor.float,
    "copy": torch.clone,
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    **_named("add sub mul maximum minimum pow eq ne lt le", "int_"),
    **_named("bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift fmod", "int_"),
    "int_trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    **_named("remainder floor_divide", "int_"),
}
NAMES = list(OPERATIONS)
NUMBERS = {name: number for number, name in enumerate(OPERATIONS)}
DIVISIONS = {"int_fmod", "int_trunc_divide", "int_remainder", "int_floor_divide"}  # these report division by zero
_ABSENT = -1


class Step(NamedTuple):
    """One instruction: an operation, the dtype of its result, and the registers that it reads."""

    operation: str
    dtype: torch.dtype
    operands: tuple[int, ...]


def encode(steps: Sequence[Step]) -> list[int]:
    """Flattens steps to five integers each, because an operator's schema cannot take records."""
    rows = ((NUMBERS[name], DTYPES.index(dtype), *operands, _ABSENT, _ABSENT) for name, dtype, operands in steps)
    return [number for row in rows for number in row[:STEP_LENGTH]]


def decode(code: Sequence[int], leaves: int) -> list[Step]:
    """Validates and unpacks what `encode` returned. `leaves` is the number of inputs and scalars."""
    if len(code) % STEP_LENGTH or not code:
        raise RuntimeError(f"_pointwise: bytecode must be one or more steps of 5 integers, but has {len(code)}")
    steps: list[Step] = []
    for start in range(0, len(code), STEP_LENGTH):
        number, dtype, *registers = code[start : start + STEP_LENGTH]
        operands = tuple(register for register in registers if register != _ABSENT)
        known = 0 <= number < len(OPERATIONS) and 0 <= dtype < len(DTYPES)
        if not (known and operands and all(0 <= register < leaves + len(steps) for register in operands)):
            raise RuntimeError(
                f"_pointwise: step {len(steps)} of the bytecode has an unknown operation, dtype or register"
            )
        steps.append(Step(NAMES[number], DTYPES[dtype], operands))
    return steps


def interpret(steps: Sequence[Step], inputs: Sequence[torch.Tensor], scalars: Sequence[Any]) -> torch.Tensor:
    """Runs the steps on the CPU, as the reference for the shader."""

    def widened(value: torch.Tensor) -> torch.Tensor:
        return value.float() if value.is_floating_point() else value.long()

    constants = [torch.tensor(s, dtype=torch.float64 if isinstance(s, float) else None, device="cpu") for s in scalars]
    registers = [*inputs, *constants]
    for name, dtype, operands in steps:
        registers.append(OPERATIONS[name](*(widened(registers[operand]) for operand in operands)).to(dtype))
    return registers[-1]
