"""Plans the passes of reduce/reduce.comp. Each takes one run of adjacent dimensions, and long runs go as a tree."""

import enum
import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.dispatch import checks
from torch_vkops.ops.copy import strided
from torch_vkops.ops.reduce import tiling
from torch_vkops.plan.operand import FLOATS, Operand
from torch_vkops.plan.planner import Planner, power_of_two

_STATE_DTYPE = torch.complex128  # for its 16 bytes


class State(enum.IntEnum):
    """The partial results of reduce/states.glsl."""

    SUM = 0
    POWERS = 1
    PRODUCT = 2
    NONZEROS = 3
    ZEROS = 4
    EXTREME = 5
    EXPONENTIALS = 6
    MOMENTS = 7


class Reduction(NamedTuple):
    state: State
    least: bool = False
    absolute: bool = False
    indexed: bool = False
    root: bool = False
    power: float = 0.0
    denominator: float = 0.0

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


SUM = Reduction(State.SUM, denominator=1.0)


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in FLOATS else torch.int64


def terms(planner: Planner, input: Operand, dtype: torch.dtype, order: Sequence[int] | None = None) -> Operand:
    """The input, dense in `order`. PyTorch casts it to `dtype` first, which we skip where it changes no result."""
    checks.needs_shader(input.dtype, dtype, integers=True)
    same_kind = accumulator(input.dtype) == accumulator(dtype)
    harmless = same_kind and dtype not in (torch.float16, torch.bfloat16, torch.bool)
    return strided.dense(planner, input, order, None if harmless else dtype)


def _runs(source: Operand, dims: Collection[int], order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes of the alternating runs of kept and reduced dimensions, and which are reduced, longest first."""
    grouped = itertools.groupby((d for d in order if source.shape[d] > 1), key=dims.__contains__)
    found = [(math.prod(source.shape[d] for d in run), reduced) for reduced, run in grouped]
    if not any(reduced for _, reduced in found):
        found.insert(0, (1, True))
    sizes = [size for size, _ in found]
    return sizes, sorted((i for i, (_, reduced) in enumerate(found) if reduced), key=lambda i: -sizes[i])


def _vector(source: Operand, reduction: Reduction, length: int, inner: int) -> int:
    if inner == 1:
        return source.vector(most=min(8, power_of_two(length)))
    one_word = reduction.state not in (State.PRODUCT, State.EXPONENTIALS, State.MOMENTS) and not reduction.indexed
    one_word &= reduction.state != State.SUM or source.dtype in FLOATS
    return source.vector(inner, most=8 if one_word else 4)  # what shared memory has room for


def reduce(
    planner: Planner,
    reduction: Reduction,
    source: Operand,
    dims: Collection[int],
    order: Sequence[int],
    results: Sequence[Operand] = (),
) -> Operand:
    """`source` and `results` are dense in `order`. Without `results`, it returns the states that would give them."""
    sizes, pending = _runs(source, dims, order) if source.numel else ([results[0].numel, 0], [1])
    elements = source
    while pending:
        run = pending[0]
        _, length, inner = shape = math.prod(sizes[:run]), sizes[run], math.prod(sizes[run + 1 :])
        cover = tiling.reducing(planner, shape, _vector(source, reduction, length, inner))
        sizes[run] = cover.segments
        if cover.segments == 1:
            pending.pop(0)
        source = launch(planner, cover, reduction, elements, source, () if pending else results)
    return source


def launch(
    planner: Planner,
    cover: tiling.Cover,
    reduction: Reduction,
    elements: Operand,
    source: Operand,
    results: Sequence[Operand],
) -> Operand:
    """Adds one pass, which reduces each segment of `source`: the `elements`, or the states of an earlier pass.

    It writes `results`, or if there are none, states. It returns the first thing that it writes.
    """
    outer, length, inner = cover.shape
    targets = results or [planner.scratch((outer, cover.segments, inner), _STATE_DTYPE)]
    named: dict[str, Any] = {"source": source if length else None, "target": targets[0], "second": targets[-1]}
    named |= {"FROM": elements.code, "TO": (results or [elements])[0].code, "steps": cover.walk.steps}
    cover.launch(
        planner, "reduce", RESUMED=source is not elements, FINAL=bool(results), **named, **reduction.arguments()
    )
    return targets[0]
