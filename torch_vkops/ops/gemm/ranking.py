"""Ranks a device's GEMM tiles for a problem with a cost model."""

import functools
from typing import Any, NamedTuple, cast

import numpy as np

from torch_vkops.ops.gemm.tiles import COOPERATIVE, PLAIN, Tile, available, fitted, shared_bytes, threads
from torch_vkops.plan.planner import ceil_div, round_up
from torch_vkops.runtime.adapters import Fragment, Limits
from torch_vkops.runtime.families import UNIT_REGISTERS

FEW_ROWS = 16  # up to this m, a linear layer has shaders with no tiles
_MAX_CANDIDATES = 16
_CHOICES_KEPT, _TABLES_KEPT = 1024, 256
_MAX_K = 16384  # terms of a sum that one workgroup should add; a longer k is split
_MAX_PARTIALS = 1 << 28  # partial sums in scratch memory, which would otherwise grow as m * n * k
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SHORT_K = 1024  # up to this k, starting a workgroup is a noticeable part of computing a tile
_UNIT_SHARED_BYTES = 96 << 10  # of a multiprocessor, on NVIDIA's compute-only queue
_MAX_JOBS = 16  # tiles that one workgroup computes in turn
_TABLE_ROWS = 8192  # up to this m, a matmul's choice comes from a table
_MAX_PIPELINES = 10  # in one table. A few rows need three more, and the launch that adds partial sums one
_NEGLIGIBLE = 0.02  # a share of a matmul's time that is not worth another pipeline
_THIN_HEAD, _THIN_LENGTH = 128, 2048
# The five that together lose least on thin problems. The plain ones are listed with whether they split k.
_THIN_SIZES = (128, 128, 32), (96, 64, 64), (64, 64, 64), (64, 32, 64), (16, 16, 512)
_THIN_COOPERATIVE = [tile for tile in COOPERATIVE if tile[:3] in _THIN_SIZES]
_THIN_PLAIN = {(tile, False) for tile in PLAIN if tile[:2] in ((128, 64), (64, 64), (16, 128), (32, 32))}
_THIN_PLAIN |= {(tile, True) for tile in PLAIN if tile[:2] == (16, 128)}

Choice = tuple[Tile, int]  # a tile, and the number of parts to split k into


class Problem(NamedTuple):
    """The sizes of a batched GEMM, (batches, m, k) by (batches, k, n)."""

    m: int
    n: int
    k: int
    batches: int

    @property
    def results(self) -> int:
        return self.m * self.n * self.batches

    @property
    def thin(self) -> bool:
        """Whether it is shaped like a matmul of attention, where n or k is a length that changes along with m."""
        short = self.batches > 1 and self.m <= _THIN_LENGTH and self.n <= _THIN_LENGTH and self.k <= _THIN_LENGTH
        return short and (self.n <= _THIN_HEAD or self.k <= _THIN_HEAD)

    def tiles(self, tile: Tile, width: int = 0) -> int:
        """Returns the number of tiles that cover the result. A patch needs the `width` of the image."""
        rows = self.m + tile.patch * (self.m // width + 1) if width else self.m
        return ceil_div(rows, tile.m + 1 - tile.sharing) * ceil_div(self.n, tile.n) * self.batches


def _resident(tile: Tile, limits: Limits, fragment: Fragment | None) -> int:
    """Estimates how many workgroups a compute unit runs at once, from their shared memory and registers.

    Vulkan reports only one workgroup's limit on shared memory, so this assumes what the costs below were fitted with.
    """
    count = threads(tile, limits, fragment)
    registers = min(255, 64 + 3 * tile.m * tile.n * tile.slices // (2 * count))
    room = _UNIT_SHARED_BYTES if fragment else limits.shared_bytes
    return max(1, min(room // shared_bytes(tile, fragment), UNIT_REGISTERS // (count * registers)))


def jobs_per_workgroup(problem: Problem, tile: Tile, splits: int, limits: Limits, fragment: Fragment) -> int:
    """Returns how many jobs (tiles, or their parts if k is split) one workgroup computes in turn.

    More than one job saves the cost of starting workgroups, which matters when k is short.
    """
    if not tile.repeat or problem.k > _SHORT_K * splits:
        return 1
    waves = ceil_div(problem.tiles(tile) * splits, limits.compute_units * _resident(tile, limits, fragment))
    return ceil_div(waves, ceil_div(waves, _MAX_JOBS))


# Microseconds per unit of each term in `_times`, fitted to timings of every tile on an H100. Only the ratios matter.
_COOPERATIVE_COSTS = (0.114, 0.0543, 0.0143, 0.0057, 0.0648, 0.145, 0.0141, 0.64, 2.85, 0.205)
_LINE = 64  # 16-bit elements in a cache line
_PATCH_SAVING = 0.45  # of the time to load A
_PLAIN_COSTS = (4.5, 0, 0.036, 0, 0.028, 0.11, 0, 0.45, 2.3, 0.15)


class _Candidates(NamedTuple):
    """The candidates for one k. The fields of `tile` and those after it are arrays, with an item for each choice."""

    choices: list[Choice]
    tile: Any
    splits: Any
    optional: Any  # the parts that were asked for to fill the device, or 0 if k needs that many
    resident: Any


@functools.lru_cache(_CHOICES_KEPT)
def _candidates(k: int, least: int, limits: Limits, fragment: Fragment | None, patches: bool = False) -> _Candidates:
    """Lists each tile with each number of parts, from `least`, to split k into."""
    found: dict[Choice, tuple[int, ...]] = {}
    for tile in available(limits, fragment, patches):
        if limits.software and fragment and tile.own_m * tile.own_n > 4 * fragment[0] * fragment[1]:
            continue  # lavapipe takes up to a minute to compile these
        steps, resident = ceil_div(k, tile.k * tile.sharing), _resident(tile, limits, fragment)
        for wanted in (least, *(splits for splits in _SPLITS if splits > least)):
            splits = ceil_div(steps, ceil_div(steps, wanted))  # so that no part is empty
            found.setdefault((tile, splits), (*tile, splits, wanted * (wanted > least), resident))
    columns = np.array(list(found.values()), np.int64).T.copy()
    return _Candidates(list(found), Tile(*columns[:-3]), *columns[-3:])


def _times(
    problem: Problem, candidates: _Candidates, limits: Limits, fragment: Fragment | None, width: int = 0
) -> np.ndarray:
    """Estimates each candidate's time, from how much of each kind of work the busiest compute unit does.

    It is infinite for a split of a problem that has tiles enough. If `problem.m` is a column, each m gets a row.
    """
    _, tile, splits, optional, resident = candidates
    tiles, units = problem.tiles(tile, width), limits.compute_units
    jobs = ceil_div(tiles * splits, units)
    waves = ceil_div(jobs, resident)
    steps = ceil_div(problem.k, tile.k * splits * tile.sharing) * tile.sharing  # k is split between whole patches
    depth = jobs * steps * tile.k
    work: tuple[Any, ...] = (
        depth * tile.m * tile.n / 1e6,  # multiplying
        depth * tile.m * tile.n * (1 / tile.own_m + 1 / tile.own_n) / 1e4,  # reading shared memory
        depth * (tile.m * (1 - _PATCH_SAVING * tile.patch) + tile.n) / 1e3,  # loading
        depth * (tile.m + tile.n) * (tile.k < _LINE) / 1e3,  # loading parts of lines
        jobs * tile.m * tile.n * tile.slices / 1e3,  # storing
        waves * steps,  # waiting at each step
        waves * steps * (1 - tile.early),  # and for loads that start late
        waves,  # starting workgroups
        splits > 1,  # the launch that adds the partial sums
        (splits > 1) * splits * (problem.results / units / 1e3),  # reading them back
    )
    costs = _COOPERATIVE_COSTS if fragment else _PLAIN_COSTS
    times = sum(cost * amount for cost, amount in zip(costs, work, strict=True))
    return np.where(optional * tiles <= 8 * units, times, np.inf)


def _least_splits(problem: Problem) -> int:
    return min(ceil_div(problem.k, _MAX_K), max(_MAX_PARTIALS // problem.results, 1))


def _unit(fragment: Fragment | None) -> int:
    """Returns a size that divides the sides of every tile. Sizes that round up to the same multiple take equal work."""
    return min(fragment) if fragment else 16


@functools.lru_cache(_CHOICES_KEPT)
def ranked(problem: Problem, limits: Limits, fragment: Fragment | None, width: int = 0) -> list[Choice]:
    """Returns the autotuning candidates, the fastest estimate first. `width` is the image's, if it suits a patch."""
    k = round_up(problem.k, _unit(fragment))
    candidates = _candidates(k, _least_splits(problem), limits, fragment, width > 0)
    times = _times(problem, candidates, limits, fragment, width)
    return [candidates.choices[i] for i in times.argsort(kind="stable")[:_MAX_CANDIDATES] if times[i] < np.inf]


def _few_pipelines(times: np.ndarray, pipelines: np.ndarray) -> np.ndarray:
    """Returns the fastest candidate for each row of `times`, among those of a few pipelines.

    `pipelines` numbers each candidate's pipeline. Starting from all that are the fastest for some m, it drops the one
    that is missed least, until there are few enough and each makes a difference. Each doubling of m counts the same.
    """
    used = np.unique(pipelines[np.arange(len(times)), times.argmin(1)])
    relative = np.stack([np.where(pipelines == one, times, np.inf).min(1) for one in used]) / times.min(1)
    while len(used) > 1:
        others = [np.delete(relative, index, 0).min(0) for index in range(len(used))]
        losses = np.stack(others) - 1
        harmless = losses.max(1) <= _NEGLIGIBLE
        if len(used) <= _MAX_PIPELINES and not harmless.any():
            break
        missed = (losses**2 / np.arange(1, len(times) + 1)).sum(1)
        dropped = np.lexsort((missed, ~harmless))[0]
        used, relative = np.delete(used, dropped), np.delete(relative, dropped, 0)
    return np.where(pipelines == used[relative.argmin(0), None], times, np.inf).argmin(1)


class _Table(NamedTuple):
    """A matmul's choices for each bucket of m, which is `_unit` rows wide."""

    choices: list[Choice]
    samples: list[int]  # an m for each pipeline


@functools.lru_cache(_TABLES_KEPT)
def _table(n: int, k: int, batches: int, limits: Limits, fragment: Fragment | None) -> _Table:
    unit = _unit(fragment)
    problem = Problem(cast(int, np.arange(unit, _TABLE_ROWS + 1, unit, dtype=np.int64)[:, None]), n, k, batches)
    choices, tile, splits, _, resident = candidates = _candidates(k, ceil_div(k, _MAX_K), limits, fragment)
    # Besides the tile, a pipeline depends on whether k is split and on whether `jobs_per_workgroup` is above 1.
    repeats = (tile.repeat * (k <= _SHORT_K * splits)) * (
        problem.tiles(tile) * splits > limits.compute_units * resident
    )
    numbers = {one: number for number, one in enumerate(available(limits, fragment))}
    pipelines = np.array([4 * numbers[one] + 2 * (parts > 1) for one, parts in choices]) + repeats
    best = _few_pipelines(_times(problem, candidates, limits, fragment), pipelines)
    used = pipelines[np.arange(len(best)), best].tolist()
    # A few rows may take another shader, so their buckets are samples only of pipelines that no other bucket has.
    buckets = sorted(range(len(used)), key=lambda index: (index * unit >= FEW_ROWS, -index))
    samples = {used[index]: (index + 1) * unit for index in buckets}
    return _Table([choices[index] for index in best], sorted(samples.values()))


def _table_for(problem: Problem, limits: Limits, fragment: Fragment | None) -> _Table:
    n, k = (round_up(size, _unit(fragment)) for size in (problem.n, problem.k))
    return _table(n, k, problem.batches, limits, fragment)


def sample_rows(problem: Problem, limits: Limits, fragment: Fragment | None) -> list[int]:
    """Returns an m for each pipeline that `for_matmul` chooses as m grows."""
    return _table_for(problem, limits, fragment).samples


@functools.lru_cache(_CHOICES_KEPT)
def _for_thin(problem: Problem, limits: Limits, fragment: Fragment | None) -> Choice:
    listed = {(tile, False) for tile in _THIN_COOPERATIVE} if fragment else _THIN_PLAIN
    allowed = {(fitted(tile, limits, fragment), split) for tile, split in listed}
    candidates = _candidates(problem.k, 1, limits, fragment)
    times = _times(problem, candidates, limits, fragment)
    fastest = [candidates.choices[index] for index in times.argsort(kind="stable")]
    return next(((tile, splits) for tile, splits in fastest if (tile, splits > 1) in allowed), fastest[0])


def for_matmul(problem: Problem, limits: Limits, fragment: Fragment | None) -> Choice:
    """Returns a matmul's default choice. Unlike the first of `ranked`, it needs few pipelines as lengths change."""
    unit = _unit(fragment)
    if problem.thin:
        m, n, k = (round_up(size, unit) for size in problem[:3])
        return _for_thin(Problem(m, n, k, problem.batches), limits, fragment)
    if problem.m > _TABLE_ROWS or _least_splits(problem) < ceil_div(problem.k, _MAX_K):
        return ranked(problem, limits, fragment)[0]
    return _table_for(problem, limits, fragment).choices[(problem.m - 1) // unit]
