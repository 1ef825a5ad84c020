"""Plans for sums and running sums over the middle axis of a dense (outer, length, inner).

No workgroup waits for another. An axis that is too long for one workgroup, or that leaves the device idle, is cut
into segments whose totals go through the same plan again, so long sums are added as a tree.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from torch_vkops.kernels.operand import FLOATS, Operand
from torch_vkops.kernels.plan import Planner, ceil_div, divisor, power_of_two
from torch_vkops.ops import checks, strided

MOST_STEPS = 32  # bounds the rounding error of the one sequential chain of additions


class Walk(NamedTuple):
    """How `lanes` invocations cover a segment: in `steps` steps, with `loads` loads each."""

    threads: int
    lanes: int
    loads: int
    steps: int


def accumulator(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in FLOATS else torch.int64


def terms(planner: Planner, input: Operand, dtype: torch.dtype, order: Sequence[int] | None = None) -> Operand:
    """The input, dense in `order`. PyTorch casts it to `dtype` first, which we skip where it changes no result."""
    checks.needs_shader(input.dtype, dtype, integers=True)
    same_kind = accumulator(input.dtype) == accumulator(dtype)
    harmless = same_kind and dtype not in (torch.float16, torch.bfloat16, torch.bool)
    return strided.dense(planner, input, order, None if harmless else dtype)


def runs(source: Operand, dims: Collection[int], order: Sequence[int]) -> tuple[list[int], list[int]]:
    """The sizes of the alternating runs of kept and reduced dimensions, and which are reduced, longest first."""
    grouped = itertools.groupby((d for d in order if source.shape[d] > 1), key=dims.__contains__)
    found = [(math.prod(source.shape[d] for d in run), reduced) for reduced, run in grouped]
    if not any(reduced for _, reduced in found):
        found.insert(0, (1, True))
    sizes = [size for size, _ in found]
    return sizes, sorted((i for i, (_, reduced) in enumerate(found) if reduced), key=lambda i: -sizes[i])


def choose_walk(planner: Planner, walks: int, items: int, columns: int, running: bool) -> Walk:
    """`items` is the number of loads along the axis; `columns` is 0 for rows."""
    threads, units = planner.threads, planner.limits.compute_units
    if columns:
        loads = min(8, power_of_two(items))
        covering = power_of_two(ceil_div(items, loads))
        busy = power_of_two(ceil_div(units * 512, walks))
        # A running sum is fastest in one step, where no load waits behind a store.
        wanted = covering if running else max(busy, covering // MOST_STEPS)
        lanes = min(wanted, covering, threads // min(8, power_of_two(columns)))
        if running and covering > lanes:
            lanes = min(lanes, max(busy // 2, covering // MOST_STEPS, 1))
    else:
        loads = min(4, ceil_div(power_of_two(items), 8 if running else 4))
        lanes = min(threads, power_of_two(ceil_div(items, loads)))
    steps, groups = ceil_div(items, lanes * loads), ceil_div(walks * lanes, threads)
    # Segments cost a running sum a second reading of the input, so it takes them only on a mostly idle device.
    if steps <= MOST_STEPS and (steps <= 4 or groups >= (units // 2 if running else 2 * units)):
        return Walk(threads, lanes, loads, steps)
    if running:
        return Walk(threads, min(32, threads // min(8, power_of_two(columns))), loads, 1)
    return Walk(threads, lanes, loads, min(ceil_div(steps * groups, 16 * units), MOST_STEPS, steps))


def plan(planner: Planner, target: Operand, source: Operand, shape: tuple[int, int, int], running: bool) -> None:
    """Both operands are dense, and only their dtypes and addresses matter."""
    outer, length, inner = shape
    most = 8 if source.dtype in FLOATS else 4  # what shared memory has room for
    if running:
        most = target.vector(most=most)
    if inner > 1:
        vector = source.vector(inner, most=most)
        columns, items, variant = inner // vector, length, {}
    else:
        vector = source.vector(most=min(most, power_of_two(length)))
        ragged = length % vector != 0
        columns, items, variant = 1, ceil_div(length + ragged * (vector - 1), vector), {"RAGGED": ragged}
    walk = choose_walk(planner, outer * columns, items, columns if inner > 1 else 0, running)
    segments = ceil_div(items, walk.lanes * walk.loads * walk.steps)

    def launch(to: Operand, running: bool, seeds: Operand | None = None) -> None:
        planner.launch(
            "scan_columns" if inner > 1 else "scan_rows",
            ceil_div(outer * segments * columns, walk.threads // walk.lanes),
            THREADS=walk.threads,
            FROM=source.code,
            TO=to.code,
            VECTOR=vector,
            LOADS=walk.loads,
            LANES=walk.lanes,
            RUNNING=running,
            SEEDED=seeds is not None,
            source=source,
            seeds=seeds,
            target=to,
            segments=divisor(segments),
            columns=divisor(columns),
            count=outer * segments * columns,
            length=length,
            steps=walk.steps,
            **variant,
        )

    if segments == 1:
        launch(target, running)
        return
    smaller = (outer, segments, inner)
    totals = planner.scratch(smaller, accumulator(source.dtype))
    launch(totals, running=False)
    if running:
        seeds = planner.scratch(smaller, totals.dtype)
        plan(planner, seeds, totals, smaller, running=True)
        launch(target, running=True, seeds=seeds)
    else:
        plan(planner, target, totals, smaller, running=False)
