"""The operator that runs bytecode over tensors that broadcast. ops/pointwise/expression.py generates the bytecode."""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import layout
from torch_vkops.ops.common.walk import expanded, merged
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import bytecode
from torch_vkops.ops.pointwise.bytecode import DTYPES, MAX_INPUTS, MAX_SCALAR_WORDS, MAX_STEPS, NUMBERS, Step
from torch_vkops.plan.operand import TYPE_CODES, VECTOR_BYTES, Operand, dense_strides
from torch_vkops.plan.planner import FAULT, Planner, ceil_div, divisor
from torch_vkops.plan.symbols import computed, gcd

_WORDS = 15  # 32-bit words of push constants, for sizes, strides and scalars
_MAX_RANK = 6
_CAPACITIES = (1, 3, 8, MAX_STEPS)  # the steps that each shader has room for; smaller shaders compile faster
_WORTH_VECTORS = 1 << 12  # fewer elements than this do not fill a device even at one per invocation
_TAIL_WORTH_A_LAUNCH = 1 << 18  # from this many elements, vectors are worth a second launch for the tail
_WORTH_TRANSPOSING = 1 << 20  # from this many elements, a transposed input is copied first


def check(
    inputs: Sequence[torch.Tensor], code: Sequence[int], scalars: Sequence[Any], order: Sequence[int]
) -> torch.Tensor:
    if not 1 <= len(inputs) <= MAX_INPUTS or any(input.dtype not in DTYPES for input in inputs):
        found = [input.dtype for input in inputs]
        raise RuntimeError(f"_pointwise: inputs must be 1 to {MAX_INPUTS} tensors of {DTYPES}, but are {found}")
    if bytecode.scalar_words(scalars) > MAX_SCALAR_WORDS or any(isinstance(scalar, complex) for scalar in scalars):
        raise RuntimeError(f"_pointwise: scalars must be real and fit {MAX_SCALAR_WORDS} words, but are {scalars}")
    shape = layout.broadcast("_pointwise", [input.shape for input in inputs])
    if sorted(order) != list(range(len(shape))):
        raise RuntimeError(f"_pointwise: order must name each of {len(shape)} dimensions once, but is {order}")
    dtype = bytecode.decode(code, len(inputs) + len(scalars))[-1].dtype
    return inputs[0].new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def reference(
    inputs: Sequence[torch.Tensor], code: Sequence[int], scalars: Sequence[Any], order: Sequence[int]
) -> torch.Tensor:
    steps = bytecode.decode(code, len(inputs) + len(scalars))
    shape = layout.broadcast("_pointwise", [input.shape for input in inputs])
    return bytecode.interpret(steps, inputs, scalars).expand(shape).clone()


class _Iteration(NamedTuple):
    """The dimensions that a launch iterates over, fastest first, and each operand's strides in them."""

    sizes: tuple[int, ...]
    strides: list[tuple[int, ...] | None]  # None for an operand that is dense in this order

    @property
    def patterns(self) -> list[tuple[int, ...]]:
        """The distinct tuples of strides. Operands with equal strides share push constants."""
        return [strides for k, strides in enumerate(self.strides) if strides and strides not in self.strides[:k]]

    @property
    def words(self) -> list[int]:
        """The push constants: a divisor for each size but the last, and then the stride patterns."""
        divisors = [word for size in self.sizes[:-1] for word in divisor(size)]
        return divisors + [stride for pattern in self.patterns for stride in pattern]


def _iteration(operands: Sequence[Operand], order: Sequence[int]) -> _Iteration:
    sizes, columns = zip(*merged(order, *operands), strict=True)
    return _Iteration(
        sizes, [None if o.is_dense(order) else tuple(c[k] for c in columns) for k, o in enumerate(operands)]
    )


def _width(operand: Operand, strides: tuple[int, ...] | None, row: int, vector: int) -> int:
    """Returns how many elements of an operand one access reads or writes, or 0 if it is constant along a row."""
    if strides is None:
        return operand.vector(most=vector)
    if strides[0] == 1 and row % vector == 0:
        return operand.vector(*strides[1:], most=vector)
    return min(strides[0], 1)


def _vector(operands: Sequence[Operand], walk: _Iteration) -> int:
    """Returns the number of elements per invocation.

    Broadcast operands do not limit it: they stay in the cache, so reading them in several accesses is cheap.
    """
    target, row = operands[0], walk.sizes[0]
    if target.numel < _WORTH_VECTORS:
        return 1
    large = (o for o, strides in zip(operands, walk.strides, strict=True) if strides is None or 0 not in strides)
    vector = VECTOR_BYTES // max(operand.itemsize for operand in large)
    if target.numel < _TAIL_WORTH_A_LAUNCH:
        vector = gcd(vector, target.numel)
    vector = min(vector, 1 << (row + 1).bit_length() - 1)  # a vector may span at most two rows
    while vector > 1 and _width(target, walk.strides[0], row, vector) < vector:
        vector //= 2
    return vector


def _step_constant(step: Step, registers: Sequence[int]) -> int:
    """Packs a step into its specialization constant. `registers` maps the bytecode's registers to the shader's."""
    kind, size = divmod(TYPE_CODES[step.dtype], 256)
    operands = [registers[operand] for operand in step.operands]
    fields = (*(*operands, 0, 0)[:3], 8 * kind + size - 1, NUMBERS[step.operation])
    return sum(field << 6 * i for i, field in enumerate(fields))


@computed
def _words_of(scalar: Any) -> tuple[int, ...]:
    """Returns the bits of a scalar: one word for a float, as fp32, and (low, high) for an integer."""
    if isinstance(scalar, float):
        return struct.unpack("I", ctypes.c_float(scalar))  # overflows to inf
    return scalar & 0xFFFFFFFF, scalar >> 32 & 0xFFFFFFFF


def _plan_launches(
    planner: Planner, operands: Sequence[Operand], walk: _Iteration, steps: Sequence[Step], scalars: Sequence[Any]
) -> None:
    """Adds a launch for the whole vectors, and another for any elements left over. The first operand is the target."""
    target, *sources = operands
    rank, row, words = len(walk.sizes), walk.sizes[0], walk.words
    registers = [_WORDS + k for k in range(len(sources))]
    for scalar in scalars:
        registers.append(len(words))
        words += _words_of(scalar)
    registers += [_WORDS + MAX_INPUTS + k for k in range(len(steps))]

    def described(k: int, vector: int) -> int:
        """Packs operand `k`'s type, access width and place in `words` into its constant (see pointwise/core.glsl)."""
        strides = walk.strides[k]
        where = 2 * (rank - 1) + rank * walk.patterns.index(strides) if strides else _WORDS
        return operands[k].code | (_width(operands[k], strides, row, vector) if vector > 1 else 1) << 12 | where << 20

    widest = _vector(operands, walk)
    body, tail = divmod(target.numel, widest)
    for invocations, vector, tail_of in ((body, widest, 0), (tail, 1, widest)):
        if invocations:
            planner.launch(
                f"pointwise_{next(capacity for capacity in _CAPACITIES if capacity >= len(steps))}",
                ceil_div(invocations, planner.threads),
                nbytes=tail * sum(operand.itemsize for operand in operands) if tail_of else None,
                THREADS=planner.threads,
                TAIL_OF=tail_of,
                RANK=rank,
                VECTOR=vector,
                RAGGED=rank > 1 and row % vector != 0,
                LENGTH=len(steps),
                RESULT=described(0, vector),
                **{f"INPUT{k}": described(k + 1, vector) for k in range(len(sources))},
                **{f"STEP{k}": _step_constant(step, registers) for k, step in enumerate(steps)},
                **{f"source{k}": sources[k] if k < len(sources) else None for k in range(MAX_INPUTS)},
                target=target,
                fault=FAULT if any(step.operation in bytecode.DIVISIONS for step in steps) else None,
                count=target.numel,
                words=tuple(words),
            )


def _is_transposed(input: Operand, result: Operand) -> bool:
    """Whether `input` is large and laid out so that adjacent results would each read a different cache line of it."""
    fastest = next((dim for dim in reversed(result.order) if result.shape[dim] > 1), None)
    if fastest is None or input.shape != result.shape or input.numel < _WORTH_TRANSPOSING or 0 in input.strides:
        return False
    return 1 in input.strides and input.strides[fastest] * input.itemsize > VECTOR_BYTES


def plan(
    planner: Planner,
    result: Operand,
    inputs: Sequence[Operand],
    code: Sequence[int],
    scalars: Sequence[Any],
    order: Sequence[int],
) -> None:
    """Plans the bytecode. The result may have any strides and may be one of the inputs, as `Operator.into` requires."""
    shape, order = result.shape, result.order
    inputs = [strided.dense(planner, i, order) if _is_transposed(i, result) else i for i in inputs]
    operands = [result, *(expanded(input, shape) for input in inputs)]
    room = _WORDS - bytecode.scalar_words(scalars)
    # Make operands dense until the remaining strides fit in the push constants, starting with the least broadcast.
    waiting = sorted(range(len(operands)), key=lambda k: operands[k].strides.count(0))
    while len((walk := _iteration(operands, order)).words) > room or len(walk.sizes) > _MAX_RANK:
        k = waiting.pop(0)
        if walk.strides[k]:
            operands[k] = (
                strided.dense(planner, operands[k], order) if k else planner.scratch(shape, result.dtype, order)
            )
    steps = bytecode.decode(code, len(inputs) + len(scalars))
    _plan_launches(planner, operands, walk, steps, scalars)

    def plan_dense(planner: Planner, length: int) -> None:
        _plan_launches(planner, [o.view((length,)) for o in operands], walk._replace(sizes=(length,)), steps, scalars)

    if result.numel < _WORTH_VECTORS and not any(walk.strides):  # it will need vectors if it grows
        key = tuple(code), *(operand.dtype for operand in operands), *(isinstance(s, float) for s in scalars)
        planner.in_series(key, result.numel, lambda: [_WORTH_VECTORS], plan_dense)
    if operands[0] is not result:
        strided.copy(planner, result, operands[0])


pointwise = Operator(
    "_pointwise(Tensor[] inputs, int[] code, Scalar[] scalars, int[] order) -> Tensor", check, reference, plan
)
