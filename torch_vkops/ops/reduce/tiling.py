"""Chooses how reductions, scans and normalisations divide the middle axis of a dense (outer, length, inner).

The axis is cut into segments, and a *walk* is a group of invocations, its lanes, that reads one segment together.
reduce/walk.glsl is the shader's side.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two

Shape = tuple[int, int, int]  # (outer, length, inner)

_MAX_STEPS = 32  # steps are added one after another, so this bounds the rounding error
_MAX_LANES = 256
_HELD_LOADS, _HELD_ELEMENTS = 32, 64  # the most that an invocation keeps in registers
_FEW_LOADS = 1 << 16  # this many loads take less time than another launch, even if they are not coalesced
_FEW_ROWS = 2  # so few get a whole workgroup each whatever their length, and a mask that grows needs no new pipeline
# The longest row in each bucket of `for_softmax`, and the length for which its lanes are chosen.
_ROW_BUCKETS = ((16, 16), (64, 64), (512, 256), (2048, 1024))
_FULL_ROWS = (256, 512, 1024, 2048)  # these fill their lanes exactly, and have pipelines of their own


class AxisWalk(NamedTuple):
    """The shape of a walk: `lanes` invocations read a segment in `steps` steps, each making `loads` loads per step."""

    threads: int  # the workgroup size
    lanes: int
    loads: int
    steps: int


class AxisTiling(NamedTuple):
    """How one launch divides a dense (outer, length, inner) among its invocations."""

    shape: Shape
    vector: int  # elements in one load
    walk: AxisWalk
    whole: bool = False  # one step reads the whole axis, which then stays in registers
    short: bool = False  # the axis may end in any of that step's loads, and not only in the last

    @property
    def ragged(self) -> bool:
        """Whether rows are not a whole number of vectors, so that aligned loads reach into neighbouring rows."""
        return self.shape[2] == 1 and self.shape[1] % self.vector != 0

    @property
    def segments(self) -> int:
        return max(
            1, ceil_div(loads_along(self.shape, self.vector), self.walk.lanes * self.walk.loads * self.walk.steps)
        )

    @property
    def groups(self) -> int:
        """The number of workgroups."""
        return ceil_div(self._walks, self.walk.threads // self.walk.lanes)

    @property
    def _walks(self) -> int:
        return self.shape[0] * self.segments * ceil_div(self.shape[2], self.vector)

    def arguments(self) -> dict[str, Any]:
        """Returns the constants and push constants of reduce/walk.glsl."""
        _, length, inner = self.shape
        return {
            "THREADS": self.walk.threads,
            "VECTOR": self.vector,
            "LOADS": self.walk.loads,
            "LANES": self.walk.lanes,
            "COLUMNS": inner > 1,
            "RAGGED": self.ragged,
            "WHOLE": self.whole,
            "segments": divisor(self.segments),
            "columns": divisor(ceil_div(inner, self.vector)),
            "count": self._walks,
            "length": length,
        }

    def add_launch(self, planner: Planner, shader: str, **named: Any) -> None:
        """Adds a launch of `shader`, with this tiling's constants and the `named` arguments."""
        planner.launch(shader, self.groups, **self.arguments(), **named)


def shape_around(sizes: Sequence[int], dim: int) -> Shape:
    """Collapses a shape to (outer, length, inner), with `dim` in the middle. A scalar counts as one element."""
    sizes = sizes or (1,)
    dim %= len(sizes)
    return math.prod(sizes[:dim]), sizes[dim], math.prod(sizes[dim + 1 :])


def loads_along(shape: Shape, vector: int) -> int:
    """Returns the most loads that it takes to read the middle axis once."""
    _, length, inner = shape
    return length if inner > 1 else ceil_div(length + (vector - 1 if length % vector else 0), vector)


def choose_walk(planner: Planner, walks: int, items: int, columns: int, running: bool) -> AxisWalk:
    """Chooses the lanes, loads and steps of a walk, so as to keep the device busy with few segments.

    `walks` is the number of independent walks before any cutting into segments, and `items` the number of loads along
    the axis. `columns` is the number of vectors across `inner`, or 0 if `inner` is 1. `running` is true for a scan.
    """
    threads, units = planner.threads, planner.limits.compute_units
    if columns:
        loads = min(8, power_of_two(items))
        covering = power_of_two(ceil_div(items, loads))
        busy = power_of_two(ceil_div(units * 512, walks))
        # A scan is fastest in one step, where no load waits behind a store.
        wanted = covering if running else max(busy, covering // _MAX_STEPS)
        lanes = min(wanted, covering, threads // min(8, power_of_two(columns)))
        if running and covering > lanes:
            lanes = min(lanes, max(busy // 2, covering // _MAX_STEPS, 1))
    elif walks <= _FEW_ROWS:
        loads, lanes = 4, threads
    else:
        loads = min(4, ceil_div(power_of_two(items), 8 if running else 4))
        lanes = min(threads, power_of_two(ceil_div(items, loads)))
    steps, groups = ceil_div(items, lanes * loads), ceil_div(walks * lanes, threads)
    # Segments make a scan read its input twice, so it uses them only for a very long axis or a mostly idle device.
    if steps <= _MAX_STEPS and (steps <= 4 or groups >= (units // 2 if running else 2 * units)):
        return AxisWalk(threads, lanes, loads, steps)
    if running:
        return AxisWalk(threads, min(32, threads // min(8, power_of_two(columns))), loads, 1)
    return AxisWalk(threads, lanes, loads, min(ceil_div(steps * groups, 16 * units), _MAX_STEPS, steps))


def for_reduction(planner: Planner, shape: Shape, vector: int) -> AxisTiling:
    """Chooses a reduction's tiling. It starts from `choose_walk`, and gives a walk more lanes if that saves a pass."""
    outer, _, inner = shape
    items, columns = max(loads_along(shape, vector), 1), ceil_div(inner, vector)
    walks = outer * columns
    walk = choose_walk(planner, walks, items, columns if inner > 1 else 0, running=False)
    lanes = walk.lanes
    while walk.lanes * walk.loads * walk.steps < items and lanes <= walk.threads:
        steps = ceil_div(items, lanes * walk.loads)
        busy = lanes < walk.threads and walks * lanes >= planner.limits.compute_units * walk.threads
        if (busy and steps <= _MAX_STEPS) or (steps <= 4 and walks * items <= _FEW_LOADS):
            walk = walk._replace(lanes=lanes, steps=steps)
        lanes *= 2
    return AxisTiling(shape, vector, walk)


def for_normalization(planner: Planner, shape: Shape, vector: int) -> AxisTiling:
    """Chooses the tiling for softmax or normalisation, which write every element.

    The tiling is `whole` if the axis fits in registers. Otherwise its segments take one step each.
    """
    inner = shape[2]
    along = vector if inner == 1 else 1
    items, threads = loads_along(shape, vector), min(planner.threads, _MAX_LANES)
    wanted = power_of_two(ceil_div(items, 16 if inner > 1 else 4 if vector >= 4 else 8))
    lanes = min(wanted, threads // min(8, power_of_two(inner)))
    loads = ceil_div(items, lanes)
    if loads <= min(_HELD_LOADS, _HELD_ELEMENTS // along):
        # Small workgroups wait less at their barriers.
        return AxisTiling(
            shape, along, AxisWalk(max(lanes, 128) if inner == 1 else threads, lanes, loads, 1), whole=True
        )
    return AxisTiling(shape, vector, AxisWalk(threads, lanes, 4, 1) if inner == 1 else AxisWalk(threads, 1, 8, 1))


def for_softmax(planner: Planner, shape: Shape, vector: int, widest: int) -> AxisTiling:
    """Like `for_normalization`, but rows of similar lengths share a tiling, since attention's keep changing.

    Such rows are read in vectors of `widest` elements, or of one.
    """
    outer, length, inner = shape
    if inner > 1 or length > _ROW_BUCKETS[-1][0] or (vector == widest and length in _FULL_ROWS):
        return for_normalization(planner, shape, vector)
    longest, typical = next(bucket for bucket in _ROW_BUCKETS if length <= bucket[0])
    vector = widest if vector == widest else 1
    walk = for_normalization(planner, (outer, typical, 1), vector).walk
    walk = walk._replace(loads=ceil_div(longest, walk.lanes * vector))
    return AxisTiling(shape, vector, walk, whole=True, short=True)
