"""Chooses how the shaders built on reduce/walk.glsl cover the middle axis of a dense (outer, length, inner)."""

from typing import Any, NamedTuple

from torch_vkops.kernels.plan import Planner, ceil_div, divisor, power_of_two
from torch_vkops.ops import scan

Shape = tuple[int, int, int]

_MOST_LANES = 256
_HELD_LOADS, _HELD_ELEMENTS = 32, 64  # what an invocation keeps in registers
_FEW_LOADS = 1 << 16  # a job this small takes less time than another launch, however it is read


class Cover(NamedTuple):
    shape: Shape
    vector: int
    walk: scan.Walk
    whole: bool = False

    @property
    def ragged(self) -> bool:
        return self.shape[2] == 1 and self.shape[1] % self.vector != 0

    @property
    def segments(self) -> int:
        return max(1, ceil_div(_items(self.shape, self.vector), self.walk.lanes * self.walk.loads * self.walk.steps))

    def launch(self, planner: Planner, shader: str, **named: Any) -> None:
        outer, length, inner = self.shape
        columns = ceil_div(inner, self.vector)
        count = outer * self.segments * columns
        planner.launch(
            shader,
            ceil_div(count, self.walk.threads // self.walk.lanes),
            THREADS=self.walk.threads,
            VECTOR=self.vector,
            LOADS=self.walk.loads,
            LANES=self.walk.lanes,
            COLUMNS=inner > 1,
            RAGGED=self.ragged,
            WHOLE=self.whole,
            segments=divisor(self.segments),
            columns=divisor(columns),
            count=count,
            length=length,
            **named,
        )


def _items(shape: Shape, vector: int) -> int:
    """Loads along the axis."""
    _, length, inner = shape
    return length if inner > 1 else ceil_div(length + (vector - 1 if length % vector else 0), vector)


def reducing(planner: Planner, shape: Shape, vector: int) -> Cover:
    """As for a sum, except that a workgroup takes fewer columns where that saves a pass."""
    outer, _, inner = shape
    items, columns = max(_items(shape, vector), 1), ceil_div(inner, vector)
    walks = outer * columns
    walk = scan.choose_walk(planner, walks, items, columns if inner > 1 else 0, running=False)
    lanes = walk.lanes
    while walk.lanes * walk.loads * walk.steps < items and lanes <= walk.threads:
        steps = ceil_div(items, lanes * walk.loads)
        busy = lanes < walk.threads and walks * lanes >= planner.limits.compute_units * walk.threads
        if (busy and steps <= scan.MOST_STEPS) or (steps <= 4 and walks * items <= _FEW_LOADS):
            walk = walk._replace(lanes=lanes, steps=steps)
        lanes *= 2
    return Cover(shape, vector, walk)


def rescaling(planner: Planner, shape: Shape, vector: int, may_hold: bool = True) -> Cover:
    """For a shader that writes every element: `whole` if registers can hold the axis, and else in one-step segments."""
    inner = shape[2]
    along = vector if inner == 1 else 1
    items, threads = _items(shape, vector), min(planner.threads, _MOST_LANES)
    wanted = power_of_two(ceil_div(items, 16 if inner > 1 else 4 if vector >= 4 else 8))
    lanes = min(wanted, threads // min(8, power_of_two(inner)))
    loads = ceil_div(items, lanes)
    if may_hold and loads <= min(_HELD_LOADS, _HELD_ELEMENTS // along):
        # Small workgroups wait less at their barriers.
        return Cover(shape, along, scan.Walk(max(lanes, 128) if inner == 1 else threads, lanes, loads, 1), whole=True)
    return Cover(shape, vector, scan.Walk(threads, lanes, 4, 1) if inner == 1 else scan.Walk(threads, 1, 8, 1))
