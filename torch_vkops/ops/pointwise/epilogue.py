"""Epilogues: pointwise programs that another operator's shader applies to its results before it stores them.

An operator takes one as its last three arguments, `PARAMETERS`. They are bytecode whose first input is the operator's
own result, the other inputs, and the scalars. Empty bytecode means no epilogue, and the last step must be floating.

An operand either broadcasts to the result's shape, or is a *refinement* of it: it has that shape with some dimensions
split into several. So an operand that a model adds after permuting or reshaping the result needs no copy.

Values stay in fp32 from the operator's sums to the last step, unless a step could tell that from eager mode's rounding.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.ops.common.walk import Dim, expanded, merged
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import bytecode, pointwise
from torch_vkops.ops.pointwise.bytecode import Step
from torch_vkops.ops.pointwise.expression import Lowered, Term, lowered
from torch_vkops.ops.pointwise.lowering import GIVEN
from torch_vkops.ops.pointwise.program import Bound, Path, Program, bind
from torch_vkops.plan.operand import FLOATS, Operand, extent
from torch_vkops.plan.planner import Planner

PARAMETERS = "Tensor[]? operands=None, int[] code=[], Scalar[]? scalars=None"  # a schema has no other empty defaults
OWN = Term(torch.float32, leaf=torch.empty((), device="meta"))  # the operator's own result, in a term for `arguments`

_SUMS, _BIAS = -2, -3  # registers beside those of the bytecode
# Operations whose results jump, so that they tell a rounded value from one that is not, or an overflow from none.
_JUMPS = {"eq", "ne", "lt", "le", "floor", "ceil", "round", "trunc", "to_integer", "fmod", "remainder", "floor_divide"}
_JUMPS |= {"signbit", "copysign", "atan2"}  # at 0
_JUMPS |= {"sqrt", "rsqrt", "log", "log2", "log10", "log1p", "pow"}  # to NaN, as acos does for a sum just above 1
_Leaves = Sequence[Any] | None


def arguments(result: Term, own: Term = OWN) -> Lowered:
    """Returns the arguments for the epilogue that computes `result` from `own`, which is a tensor's leaf."""
    inputs, code, scalars = lowered([result], first=[own.leaf])
    return Lowered(inputs[1:], code, scalars)


def _steps(operands: Sequence[Any], code: Sequence[int], scalars: Sequence[Any]) -> list[Step]:
    return bytecode.decode(code, 1 + len(operands) + len(scalars)) if code else []


def _is_exact(steps: Sequence[Step], dtype: torch.dtype) -> bool:
    """Whether to round each step as eager mode does. `dtype` is that of the operator's own result.

    It must if a result jumps, if a step on the way casts to another dtype, or if the last step's dtype would keep
    digits or a range that an earlier 16-bit value lacks.
    """
    casts = any(step.operation == "copy" and step.dtype != dtype for step in steps[:-1])
    floats = [dtype, *(step.dtype for step in steps if step.dtype in FLOATS)]
    widens = any(each not in (torch.float32, floats[-1]) for each in floats)
    return casts or widens or any(step.operation in _JUMPS for step in steps)


def _unrounded(step: Step) -> Step:
    return step._replace(dtype=torch.float32) if step.dtype in FLOATS else step


def _broadcasts(own: Sequence[int], shape: Sequence[int]) -> bool:
    pairs = zip(reversed(own), reversed(shape), strict=False)
    return len(own) <= len(shape) and all(a == b or a == 1 for a, b in pairs)


def _refinement(own: Sequence[int], shape: Sequence[int]) -> list[range] | None:
    """Returns the dimensions of `own` that each dimension of `shape` is split into, or None if it is no refinement."""
    groups, stop = [], 0
    for size in shape:
        start = stop
        while stop < len(own) and math.prod(own[start:stop]) != size:
            stop += 1
        groups.append(range(start, stop))
    whole = all(math.prod(own[dim] for dim in group) == size for group, size in zip(groups, shape, strict=True))
    return groups if whole and math.prod(own[stop:]) == 1 else None


def check(
    operator: str, result: torch.Tensor, operands: _Leaves, code: Sequence[int], scalars: _Leaves
) -> torch.Tensor:
    """Validates an epilogue. Given an empty tensor like the operator's own result, returns one like the epilogue's."""
    operands, scalars = operands or (), scalars or ()
    if not (steps := _steps(operands, code, scalars)):
        return result
    pointwise.check_leaves(operator, operands, scalars)
    if result.dtype not in FLOATS or steps[-1].dtype not in FLOATS:
        raise RuntimeError(f"{operator}: an epilogue cannot turn {result.dtype} into {steps[-1].dtype}")
    for operand in operands:
        suits = _broadcasts(operand.shape, result.shape) or _refinement(operand.shape, result.shape) is not None
        if not suits and (operand.numel() or result.numel()):  # a size of 0 does not tell what it was split into
            raise RuntimeError(
                f"{operator}: an operand {tuple(operand.shape)} does not suit the result {tuple(result.shape)}"
            )
    return result.new_empty_strided(result.shape, result.stride(), dtype=steps[-1].dtype)


def reference(
    values: torch.Tensor,
    dtype: torch.dtype,
    operands: _Leaves,
    code: Sequence[int],
    scalars: _Leaves,
) -> torch.Tensor:
    """Applies an epilogue on the CPU, to `values` that are not yet rounded to the operator's `dtype`."""
    operands, scalars = operands or (), scalars or ()
    if not (steps := _steps(operands, code, scalars)):
        return values
    if _is_exact(steps, dtype):
        values = values.to(dtype)
    else:
        steps = list(map(_unrounded, steps))
    inputs = [o if _broadcasts(o.shape, values.shape) else o.reshape(values.shape) for o in operands]
    return bytecode.interpret(steps, [values, *inputs], scalars).expand(values.shape).clone()


def program(
    dtype: torch.dtype,
    operands: _Leaves = (),
    code: Sequence[int] = (),
    scalars: _Leaves = (),
    *,
    bias: Operand | None = None,
) -> Program:
    """Returns the program for `launch`. `dtype` is that of the operator's own result, which includes `bias`."""
    operands, scalars = operands or (), scalars or ()
    values = dict(enumerate((*operands, *scalars), 1))
    steps = {_SUMS: Step("copy", torch.float32, (GIVEN,))}
    steps[0] = Step("add", dtype, (_SUMS, _BIAS)) if bias else Step("copy", dtype, (_SUMS,))
    steps.update(enumerate(_steps(operands, code, scalars), 1 + len(values)))
    return Program(values | {_BIAS: bias} if bias else values, steps)


def _in_shape_of(planner: Planner, operand: Operand, result: Operand) -> Operand:
    """Returns an operand in the result's shape, which takes a copy for a refinement that is not contiguous."""
    if _broadcasts(operand.shape, result.shape):
        return expanded(operand, result.shape)
    return strided.dense(planner, operand).view(result.shape)


def _path(operand: Operand, shape: Sequence[int], inner: Sequence[int]) -> Path:
    if _broadcasts(operand.shape, shape):
        operand, groups = expanded(operand, shape), [range(dim, dim + 1) for dim in range(len(shape))]
    else:
        groups = _refinement(operand.shape, shape) or []
    indices = {"inner": inner, "outer": [dim for dim in range(len(shape)) if dim not in inner]}
    return {name: merged([own for dim in dims for own in groups[dim]], operand) for name, dims in indices.items()}


def _source(planner: Planner, operand: Operand, result: Operand, inner: Sequence[int]) -> tuple[Operand, Path]:
    """Returns the operand to read, which is a copy if it is large and transposed, and how to address it."""
    path = _path(operand, result.shape, inner)
    adjacent = operand.numel == result.numel and result.strides[inner[-1]] == 1
    if adjacent and pointwise.is_transposed(operand, path["inner"][0].strides[0]):
        operand = strided.dense(planner, _in_shape_of(planner, operand, result), result.order)
        path = _path(operand, result.shape, inner)
    if any(dim.strides != (0,) for dim in path["outer"]) and path == _path(result, result.shape, inner):
        return operand, {"at": [Dim(result.numel, (1,))]}
    return operand, path


def _rounds(epilogue: Program) -> bool:
    return _is_exact([step for register, step in epilogue.steps.items() if register > 0], epilogue.steps[0].dtype)


def _bind(epilogue: Program, part: Program, sources: dict[int, tuple[Operand, Path]], vector: int) -> Bound:
    """Binds the first steps of an epilogue."""
    return bind(part, {register: sources[register] for register in part.sources}, {}, vector, _rounds(epilogue))


def as_prologue(prologue: Program, input: Operand, inner: Sequence[int]) -> Bound:
    """Binds a program for gemm/prologue.glsl. `inner` lists the dimensions of `input` that make up k."""
    sources = {r: (operand, _path(operand, input.shape, inner)) for r, operand in prologue.sources.items()}
    return _bind(prologue, prologue, sources, 4)


def plan_apart(planner: Planner, epilogue: Program, values: Operand, result: Operand, after: int = _SUMS) -> None:
    """Plans the steps that follow the register `after` as pointwise launches. `values` holds that register."""
    first = list(epilogue.steps).index(after)
    steps = {after: Step("copy", epilogue.steps[after].dtype, (GIVEN,)), **epilogue.cut(first + 1)[2].steps}
    *between, last = steps
    if not _rounds(epilogue):
        steps |= {register: _unrounded(steps[register]) for register in between}
    rest = Program(epilogue.values, steps)
    operands = {register: _in_shape_of(planner, operand, result) for register, operand in rest.sources.items()}
    pointwise.plan_program(planner, rest.given(operands | {GIVEN: values}), {last: result})


def launch(
    planner: Planner,
    shader: str,
    groups: int,
    result: Operand,
    epilogue: Program,
    inner: Sequence[int],
    vector: int,
    **named: Any,
) -> None:
    """Launches the variant of `shader` that applies `epilogue`. `named` are as for `Planner.launch`.

    It adds `target`, OUT_TYPE, and OUT_VECTOR, which is `vector`. `inner` lists the result's dimensions that make up
    the hooks' `inner`, slowest first, and the others make up `outer`. `inner` and `at` must be multiples of `vector`.
    A GEMM may also name a `prologue`. If the device has too few push constants, pointwise launches run the last
    steps.
    """
    prologue = named.pop("prologue", None)
    sources = {r: _source(planner, operand, result, inner) for r, operand in epilogue.sources.items()}
    for length in range(len(epilogue.steps), 0, -1):
        head, live, tail = epilogue.cut(length)
        register, last = next(reversed(head.steps.items()))
        chosen = _bind(epilogue, head, sources, vector).after(prologue)
        if live in ([], [register]) and last.dtype in FLOATS and chosen.fits(shader, planner.limits):
            break
    target = result
    if tail.steps:  # it has the result's strides, which the shader's other arguments describe
        target = planner.scratch((extent(result.shape, result.strides),), torch.float32)
        target = target.view(result.shape, result.strides)
    named |= {"OUT_TYPE": target.code, "OUT_VECTOR": vector, "target": target, **chosen.arguments}
    planner.launch(chosen.variant_of(shader), groups, **named)
    if tail.steps:
        plan_apart(planner, epilogue.given({r: source[0] for r, source in sources.items()}), target, result, register)
