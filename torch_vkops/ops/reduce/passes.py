"""Plans the passes of reduce/reduce.comp.

A pass reduces one run of adjacent dimensions. A long run takes several passes, which form a tree: each pass but the
last writes partial results, called states, for the next to combine.
"""

import enum
import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.program import Program, bind
from torch_vkops.ops.reduce import tiling
from torch_vkops.plan.operand import FLOATS, TYPE_CODES, Operand
from torch_vkops.plan.planner import Planner, power_of_two

STATE_DTYPE = torch.complex128  # chosen only for its size: a state takes 16 bytes


class State(enum.IntEnum):
    """The kinds of partial result, numbered as in reduce/states.glsl."""

    SUM = 0
    POWERS = 1
    PRODUCT = 2
    NONZEROS = 3
    ZEROS = 4
    EXTREME = 5
    EXPONENTIALS = 6
    MOMENTS = 7


class Reduction(NamedTuple):
    """The settings that select one reduction in reduce/reduce.comp."""

    state: State
    least: bool = False  # EXTREME finds the minimum, not the maximum
    absolute: bool = False  # EXTREME compares magnitudes
    indexed: bool = False  # EXTREME also gives the index
    root: bool = False  # MOMENTS gives the standard deviation, not the variance
    power: float = 0.0  # the exponent for POWERS
    denominator: float = 0.0  # divides a floating SUM, or the squared deviations of MOMENTS

    def arguments(self) -> dict[str, Any]:
        return {
            "STATE": self.state,
            "LEAST": self.least,
            "ABSOLUTE": self.absolute,
            "INDEXED": self.indexed,
            "ROOT": self.root,
            "DEGREE": self.power if self.power in (1, 2) else 0,
            "power": self.power,
            "denominator": self.denominator,
        }


class Fused(NamedTuple):
    """An epilogue, and the result's dimensions from outermost to innermost."""

    program: Program
    order: Sequence[int]


SUM = Reduction(State.SUM, denominator=1.0)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype in which shaders add elements of `dtype`."""
    return torch.float32 if dtype in FLOATS else torch.int64


def terms(planner: Planner, input: Operand, dtype: torch.dtype, order: Sequence[int] | None = None) -> Operand:
    """Returns the input ready to be reduced in `dtype`: dense in `order`, and cast if necessary.

    PyTorch always casts the input to `dtype` first. The cast is skipped here where it cannot change the result.
    """
    checks.needs_shader(input.dtype, dtype, integers=True)
    same_kind = accumulator(input.dtype) == accumulator(dtype)
    harmless = same_kind and dtype not in (torch.float16, torch.bfloat16, torch.bool)
    return strided.dense(planner, input, order, None if harmless else dtype)


def _runs(source: Operand, dims: Collection[int], order: Sequence[int]) -> tuple[list[int], list[int]]:
    """Groups adjacent dimensions into alternating runs that are kept or reduced.

    Returns the size of each run, and the indices of the reduced runs, longest first.
    """
    grouped = itertools.groupby((d for d in order if source.shape[d] > 1), key=dims.__contains__)
    found = [(math.prod(source.shape[d] for d in run), reduced) for reduced, run in grouped]
    if not any(reduced for _, reduced in found):
        found.insert(0, (1, True))
    sizes = [size for size, _ in found]
    return sizes, sorted((i for i, (_, reduced) in enumerate(found) if reduced), key=lambda i: -sizes[i])


def _vector(source: Operand, reduction: Reduction, length: int, inner: int) -> int:
    """Returns the number of elements that one load of a pass reads."""
    if inner == 1:
        return source.vector(most=min(8, power_of_two(length)))
    one_word = reduction.state not in (State.PRODUCT, State.EXPONENTIALS, State.MOMENTS) and not reduction.indexed
    one_word &= reduction.state != State.SUM or source.dtype in FLOATS
    return source.vector(inner, most=8 if one_word else 4)  # what shared memory has room for


def plan_reduction(
    planner: Planner,
    reduction: Reduction,
    source: Operand,
    dims: Collection[int],
    order: Sequence[int],
    results: Sequence[Operand] = (),
    of: Operand | None = None,
    fused: Fused | None = None,
) -> Operand:
    """Plans all the passes that reduce `dims`. `source` and `results` must be dense in `order`.

    Returns the first of `results`. If there are none, returns the final states, for another shader to read.
    If `source` already holds states, `of` is the tensor whose elements they came from. `fused` is applied to
    a single result.
    """
    sizes, pending = _runs(source, dims, order) if source.numel else ([results[0].numel, 0], [1])
    elements = of or source
    while pending:
        run = pending[0]
        _, length, inner = shape = tiling.shape_around(sizes, run)
        tiled = tiling.for_reduction(planner, shape, _vector(source, reduction, length, inner))
        sizes[run] = tiled.segments
        if tiled.segments == 1:
            pending.pop(0)
        source = plan_pass(planner, tiled, reduction, elements, source, () if pending else results, fused)
    return source


@functools.cache
def _plain_shader() -> str:
    """Returns the variant of the shader for passes with no epilogue, whose results may be of any type."""
    return bind(epilogue.program(torch.float32), {}, {}, 1).variant_of("reduce")


def plan_pass(
    planner: Planner,
    tiled: tiling.AxisTiling,
    reduction: Reduction,
    elements: Operand,
    source: Operand,
    results: Sequence[Operand],
    fused: Fused | None = None,
) -> Operand:
    """Plans one pass, which reduces each segment of `source`: either `elements`, or the states of an earlier pass.

    The pass writes `results`, or new states if `results` is empty. Returns the first result, or the states.
    """
    outer, length, inner = tiled.shape
    targets = results or [planner.scratch((outer, tiled.segments, inner), STATE_DTYPE)]
    named = tiled.arguments() | reduction.arguments() | {"source": source if length else None, "second": targets[-1]}
    named |= {"FROM": elements.code, "RESUMED": source is not elements, "steps": tiled.walk.steps}
    named |= {"FINAL": bool(results), "PAIRED": len(results) > 1}
    if results and fused:
        named |= {"FUSED": True, "TO": TYPE_CODES[torch.float32]}
        vector = min(tiled.vector, 4) if inner > 1 else 1
        epilogue.launch(planner, "reduce", tiled.groups, results[0], fused.program, fused.order, vector, **named)
    else:
        planner.launch(_plain_shader(), tiled.groups, TO=(results or [elements])[0].code, target=targets[0], **named)
    return targets[0]
