"""Chooses how the shaders built on reduce/walk.glsl cover the middle axis of a dense (outer, length, inner)."""

from typing import Any, NamedTuple

from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two

Shape = tuple[int, int, int]

MOST_STEPS = 32  # bounds the rounding error of the one sequential chain of additions
_MOST_LANES = 256
_HELD_LOADS, _HELD_ELEMENTS = 32, 64  # what an invocation keeps in registers
_FEW_LOADS = 1 << 16  # a job this small takes less time than another launch, however it is read


class Walk(NamedTuple):
    """How `lanes` invocations cover a segment: in `steps` steps, with `loads` loads each."""

    threads: int
    lanes: int
    loads: int
    steps: int


class Cover(NamedTuple):
    shape: Shape
    vector: int
    walk: Walk
    whole: bool = False

    @property
    def ragged(self) -> bool:
        return self.shape[2] == 1 and self.shape[1] % self.vector != 0

    @property
    def segments(self) -> int:
        return max(
            1, ceil_div(loads_along(self.shape, self.vector), self.walk.lanes * self.walk.loads * self.walk.steps)
        )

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


def loads_along(shape: Shape, vector: int) -> int:
    """Loads along the axis."""
    _, length, inner = shape
    return length if inner > 1 else ceil_div(length + (vector - 1 if length % vector else 0), vector)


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


def reducing(planner: Planner, shape: Shape, vector: int) -> Cover:
    """As for a sum, except that a workgroup takes fewer columns where that saves a pass."""
    outer, _, inner = shape
    items, columns = max(loads_along(shape, vector), 1), ceil_div(inner, vector)
    walks = outer * columns
    walk = choose_walk(planner, walks, items, columns if inner > 1 else 0, running=False)
    lanes = walk.lanes
    while walk.lanes * walk.loads * walk.steps < items and lanes <= walk.threads:
        steps = ceil_div(items, lanes * walk.loads)
        busy = lanes < walk.threads and walks * lanes >= planner.limits.compute_units * walk.threads
        if (busy and steps <= MOST_STEPS) or (steps <= 4 and walks * items <= _FEW_LOADS):
            walk = walk._replace(lanes=lanes, steps=steps)
        lanes *= 2
    return Cover(shape, vector, walk)


def rescaling(planner: Planner, shape: Shape, vector: int, may_hold: bool = True) -> Cover:
    """For a shader that writes every element: `whole` if registers can hold the axis, and else in one-step segments."""
    inner = shape[2]
    along = vector if inner == 1 else 1
    items, threads = loads_along(shape, vector), min(planner.threads, _MOST_LANES)
    wanted = power_of_two(ceil_div(items, 16 if inner > 1 else 4 if vector >= 4 else 8))
    lanes = min(wanted, threads // min(8, power_of_two(inner)))
    loads = ceil_div(items, lanes)
    if may_hold and loads <= min(_HELD_LOADS, _HELD_ELEMENTS // along):
        # Small workgroups wait less at their barriers.
        return Cover(shape, along, Walk(max(lanes, 128) if inner == 1 else threads, lanes, loads, 1), whole=True)
    return Cover(shape, vector, Walk(threads, lanes, 4, 1) if inner == 1 else Walk(threads, 1, 8, 1))
