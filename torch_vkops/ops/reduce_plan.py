"""Plans the passes of reduce/reduce.comp. Each takes one run of adjacent dimensions, and long runs go as a tree."""

import enum
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.kernels.operand import Operand
from torch_vkops.kernels.plan import Planner, power_of_two
from torch_vkops.ops import reduce_walk, scan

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


def _vector(source: Operand, reduction: Reduction, length: int, inner: int) -> int:
    if inner == 1:
        return source.vector(most=min(8, power_of_two(length)))
    one_word = reduction.state not in (State.PRODUCT, State.EXPONENTIALS, State.MOMENTS) and not reduction.indexed
    return source.vector(inner, most=8 if one_word else 4)  # what shared memory has room for


def passes(
    planner: Planner,
    reduction: Reduction,
    source: Operand,
    dims: Collection[int],
    order: Sequence[int],
    results: Sequence[Operand] = (),
) -> Operand:
    """`source` and `results` are dense in `order`. Without `results`, it returns the states that would give them."""
    sizes, pending = scan.runs(source, dims, order) if source.numel else ([results[0].numel, 0], [1])
    terms = source
    while pending:
        run = pending[0]
        outer, length, inner = shape = math.prod(sizes[:run]), sizes[run], math.prod(sizes[run + 1 :])
        cover = reduce_walk.reducing(planner, shape, _vector(source, reduction, length, inner))
        sizes[run] = cover.segments
        if cover.segments == 1:
            pending.pop(0)
        final = bool(results) and not pending
        targets = results if final else [planner.scratch((outer, cover.segments, inner), _STATE_DTYPE)]
        cover.launch(
            planner,
            "reduce",
            FROM=terms.code,
            TO=(targets[0] if final else terms).code,
            RESUMED=source is not terms,
            FINAL=final,
            source=source if length else None,
            target=targets[0],
            second=targets[-1],
            steps=cover.walk.steps,
            **reduction.arguments(),
        )
        source = targets[0]
    return source
