"""The operator that runs bytecode over tensors that broadcast. ops/pointwise/expression.py generates the bytecode."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import layout
from torch_vkops.ops.common.walk import expanded
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import bytecode
from torch_vkops.ops.pointwise.bytecode import DTYPES
from torch_vkops.ops.pointwise.program import Bound, Program, bind, flat_path, width
from torch_vkops.plan.operand import VECTOR_BYTES, Operand, dense_strides
from torch_vkops.plan.planner import Planner, ceil_div
from torch_vkops.plan.symbols import gcd

_SHADER = "pointwise"
_WORTH_VECTORS = 1 << 12  # fewer elements than this do not fill a device even at one per invocation
_TAIL_WORTH_A_LAUNCH = 1 << 18  # from this many elements, vectors are worth a second launch for the tail
_WORTH_TRANSPOSING = 1 << 20  # from this many elements, a transposed input is copied first


def check_leaves(operator: str, inputs: Sequence[torch.Tensor], scalars: Sequence[Any]) -> None:
    """Raises unless bytecode can read these tensors and scalars."""
    if any(input.dtype not in DTYPES for input in inputs):
        raise RuntimeError(f"{operator}: inputs must be tensors of {DTYPES}, but are {[i.dtype for i in inputs]}")
    if any(isinstance(scalar, complex) for scalar in scalars):
        raise RuntimeError(f"{operator}: scalars must be real, but are {scalars}")


def check(
    inputs: Sequence[torch.Tensor], code: Sequence[int], scalars: Sequence[Any], order: Sequence[int]
) -> torch.Tensor:
    if not inputs:
        raise RuntimeError("_pointwise: there must be at least one input")
    check_leaves("_pointwise", inputs, scalars)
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


def _vector(sources: Sequence[Operand], targets: Sequence[Operand], order: Sequence[int]) -> int:
    """Returns the number of elements per invocation.

    Broadcast operands do not limit it: they stay in the cache, so reading them in several accesses is cheap.
    """
    count = targets[0].numel
    if count < _WORTH_VECTORS:
        return 1
    walks = [(operand, flat_path(operand, order)["inner"]) for operand in (*sources, *targets)]
    vector = VECTOR_BYTES // max(o.itemsize for o, dims in walks if all(dim.strides[0] != 0 for dim in dims))
    if count < _TAIL_WORTH_A_LAUNCH:
        vector = gcd(vector, count)
    while vector > 1 and (
        any(dims[0].size + 1 < vector for _, dims in walks)  # a vector that spans three rows is slow to address
        or any(width(target, flat_path(target, order), vector) < vector for target in targets)
    ):
        vector //= 2
    return vector


def _bound(program: Program, targets: dict[int, Operand], order: Sequence[int], vector: int = 1) -> Bound:
    sources, stored = (
        {register: (operand, flat_path(operand, order)) for register, operand in operands.items()}
        for operands in (program.sources, targets)
    )
    return bind(program, sources, stored, vector)


def _plan_launches(planner: Planner, program: Program, targets: dict[int, Operand], order: Sequence[int]) -> None:
    """Adds a launch for the whole vectors, and another for any elements left over."""
    sources, results = list(program.sources.values()), list(targets.values())
    widest, count = _vector(sources, results, order), results[0].numel
    body, tail = divmod(count, widest)
    for invocations, vector, tail_of in ((body, widest, 0), (tail, 1, widest)):
        if invocations:
            bound = _bound(program, targets, order, vector)
            planner.launch(
                bound.variant_of(_SHADER),
                ceil_div(invocations, planner.threads),
                nbytes=tail * sum(operand.itemsize for operand in (*sources, *results)) if tail_of else None,
                THREADS=planner.threads,
                TAIL_OF=tail_of,
                VECTOR=vector,
                count=count,
                **bound.arguments,
            )


def _plan_step(planner: Planner, program: Program, target: Operand, order: Sequence[int]) -> None:
    """Plans one step that has too many strides, by making operands dense, starting with the least broadcast."""
    (register,) = program.steps
    operands = {register: target, **program.sources}
    for chosen in sorted(operands, key=lambda r: operands[r].strides.count(0)):
        if chosen != register:
            program = program.given({chosen: strided.dense(planner, operands[chosen], order)})
        elif not target.is_dense(order):
            operands[register] = planner.scratch(target.shape, target.dtype, order)
        if _bound(program, {register: operands[register]}, order).fits(_SHADER, planner.limits):
            break
    _plan_launches(planner, program, {register: operands[register]}, order)
    if operands[register] is not target:
        strided.copy(planner, target, operands[register])


def plan_program(planner: Planner, program: Program, targets: dict[int, Operand]) -> None:
    """Plans a program whose operands all have the shape of its `targets`, which are by register.

    One with too many push constants takes several launches, which hand values on in temporaries.
    """
    last = targets[next(reversed(program.steps))]
    shape, order = last.shape, last.order

    def fits(part: Program, stored: dict[int, Operand]) -> bool:
        return _bound(part, stored, order).fits(_SHADER, planner.limits)

    def cut(length: int) -> tuple[Program, dict[int, Operand], Program]:
        head, live, tail = program.cut(length)
        stored = {r: targets[r] for r in head.steps if r in targets}
        stored |= {r: planner.scratch(shape, head.steps[r].dtype, order) for r in live if r not in stored}
        return head, stored, tail.given(stored)

    while program.steps:
        head, stored, tail = cut(len(program.steps))
        if not (whole := fits(head, stored)):
            head, stored, tail = cut(1)
            while tail.steps and fits(*(longer := cut(len(head.steps) + 1))[:2]):
                head, stored, tail = longer
        if whole or (stored and fits(head, stored)):
            _plan_launches(planner, head, stored, order)
        elif stored:
            _plan_step(planner, head, stored[next(iter(head.steps))], order)
        program = tail


def is_transposed(input: Operand, fastest_stride: int) -> bool:
    """Whether `input` is large, and adjacent results, `fastest_stride` apart in it, would each read a cache line."""
    if input.numel < _WORTH_TRANSPOSING or 0 in input.strides:
        return False
    return 1 in input.strides and fastest_stride * input.itemsize > VECTOR_BYTES


def plan(
    planner: Planner,
    result: Operand | tuple[Operand, ...],
    inputs: Sequence[Operand],
    code: Sequence[int],
    scalars: Sequence[Any],
    order: Sequence[int],
) -> None:
    """Plans the bytecode. The result may have any strides and may be one of the inputs, as `Operator.into` requires.

    `into` may also be given several new tensors of one shape, for the results of the last steps.
    """
    results = (result,) if isinstance(result, Operand) else result
    shape, order, count = results[-1].shape, results[-1].order, results[-1].numel
    fastest = next((dim for dim in reversed(order) if shape[dim] > 1), None)

    def source(input: Operand) -> Operand:
        copied = fastest is not None and input.shape == shape and is_transposed(input, input.strides[fastest])
        return strided.dense(planner, input, order) if copied else expanded(input, shape)

    leaves = [*map(source, inputs), *scalars]
    program = Program(dict(enumerate(leaves)), dict(enumerate(bytecode.decode(code, len(leaves)), len(leaves))))
    targets = dict(zip(list(program.steps)[-len(results) :], results, strict=True))
    plan_program(planner, program, targets)

    def plan_dense(planner: Planner, length: int) -> None:
        sources, flat = ({r: o.view((length,)) for r, o in each.items()} for each in (program.sources, targets))
        plan_program(planner, program.given(sources), flat)

    operands = (*results, *leaves[: len(inputs)])
    if count < _WORTH_VECTORS and all(
        operand.is_dense(order) for operand in operands
    ):  # it will need vectors if it grows
        key = tuple(code), *(operand.dtype for operand in operands), *(isinstance(s, float) for s in scalars)
        planner.in_series(key, count, lambda: [_WORTH_VECTORS], plan_dense)


pointwise = Operator(
    "_pointwise(Tensor[] inputs, int[] code, Scalar[] scalars, int[] order) -> Tensor", check, reference, plan
)
