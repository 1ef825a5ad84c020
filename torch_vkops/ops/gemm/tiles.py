"""Lists the tiles that the GEMM shaders can use on a device, and ranks them for a problem with a cost model."""

import functools
from typing import NamedTuple

from torch_vkops.plan.planner import ceil_div, round_up
from torch_vkops.runtime.adapters import Fragment, Limits

_MAX_CANDIDATES = 16
_ESTIMATES_KEPT = 1024
_MAX_K = 16384  # terms of a sum that one workgroup should add; a longer k is split
_MAX_PARTIALS = 1 << 28  # partial sums in scratch memory, which would otherwise grow as m * n * k
_SPLITS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SHORT_K = 1024  # up to this k, starting a workgroup is a noticeable part of computing a tile
_MAX_JOBS = 16  # tiles that one workgroup computes in turn


class Tile(NamedTuple):
    """A workgroup's m x n tile of the result, and its step along k.

    An owner (see `owners`) computes own_m x own_n of the tile. The fields are specialization constants of the GEMM
    shaders, and those with defaults are explained in gemm/cooperative.glsl.
    """

    m: int
    n: int
    k: int
    own_m: int
    own_n: int
    slices: int = 1
    early: bool = False
    repeat: bool = False

    @property
    def owners(self) -> int:
        """The number of invocations in a workgroup of gemm_plain, or of subgroups with cooperative matrices."""
        return self.m // self.own_m * (self.n // self.own_n) * self.slices


class Problem(NamedTuple):
    """The sizes of a batched GEMM, (batches, m, k) by (batches, k, n)."""

    m: int
    n: int
    k: int
    batches: int

    def tiles(self, tile: Tile) -> int:
        """Returns the number of tiles that cover the result."""
        return ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n) * self.batches


# Sized for 16 x 16 x 16 fragments, and scaled to the device's. Sizes that are not powers of two give some problems a
# fuller last wave of workgroups.
_COOPERATIVE = [
    Tile(224, 128, 64, 112, 32, repeat=True),
    Tile(192, 128, 64, 48, 64, repeat=True),
    Tile(192, 128, 64, 48, 64, early=True),
    Tile(128, 192, 64, 32, 64, repeat=True),
    Tile(128, 256, 32, 64, 64, early=True, repeat=True),
    Tile(256, 128, 32, 64, 64, early=True, repeat=True),
    Tile(128, 128, 32, 64, 64, early=True, repeat=True),
    Tile(256, 64, 32, 64, 64, repeat=True),
    Tile(96, 128, 64, 48, 64, slices=2, early=True),
    Tile(96, 64, 64, 48, 32),
    Tile(128, 64, 32, 32, 64),
    Tile(64, 128, 32, 32, 64),
    Tile(128, 32, 32, 32, 32),
    Tile(64, 64, 64, 32, 32),
    Tile(64, 32, 64, 16, 32),
    Tile(32, 32, 256, 16, 32, slices=4),
    Tile(16, 32, 256, 16, 32, slices=8),
    Tile(16, 16, 512, 16, 16, slices=8),
]
_PLAIN = [
    Tile(64, 128, 16, 8, 8),
    Tile(128, 64, 16, 8, 8),
    Tile(64, 64, 16, 8, 4),
    Tile(128, 16, 16, 4, 4),
    Tile(16, 128, 16, 4, 4),
    Tile(32, 32, 32, 4, 4),
]


def threads(tile: Tile, limits: Limits, fragment: Fragment | None) -> int:
    """Returns the workgroup size for a tile."""
    return tile.owners * (limits.subgroup_size if fragment else 1)


def shared_bytes(tile: Tile, fragment: Fragment | None) -> int:
    """Returns the shared memory that a tile needs, for the worst-case layout of the operands."""
    if fragment is None:
        return tile.k * (tile.m + tile.n + 8) * 4
    operands = 2 * tile.k * (tile.m + tile.n) + 32 * max(tile.k, 16)
    return max(operands, tile.owners * fragment[0] * (max(tile.own_n // 2, fragment[1]) + 8) * 4)


def _scaled(tile: Tile, fragment: Fragment) -> Tile:
    m, n, k = fragment
    return tile._replace(
        m=tile.m * m // 16,
        n=tile.n * n // 16,
        k=tile.k * k // 16,
        own_m=tile.own_m * m // 16,
        own_n=tile.own_n * n // 16,
    )


@functools.cache
def available(limits: Limits, fragment: Fragment | None) -> list[Tile]:
    """Returns the tiles that fit the device: those for cooperative matrices if `fragment` is given, else plain ones."""
    tiles = _PLAIN
    if fragment:
        tiles = [_scaled(tile, fragment) for tile in _COOPERATIVE]
        # gemm/bands.glsl stores a whole row of an owner's sums at once, four columns to an invocation.
        tiles = [tile for tile in tiles if tile.own_n <= 4 * tile.slices * limits.subgroup_size]
    fits = (tile for tile in tiles if threads(tile, limits, fragment) <= limits.max_invocations)
    return [tile for tile in fits if shared_bytes(tile, fragment) <= limits.shared_bytes]


def _resident(tile: Tile, limits: Limits, fragment: Fragment | None) -> int:
    """Estimates how many workgroups a compute unit runs at once, from their shared memory and registers.

    Vulkan reports only one workgroup's limit on shared memory, so this takes that as the whole compute unit's.
    """
    count = threads(tile, limits, fragment)
    registers = min(255, 64 + 3 * tile.m * tile.n * tile.slices // (2 * count))
    return max(1, min(limits.shared_bytes // shared_bytes(tile, fragment), 65536 // (count * registers)))


def jobs_per_workgroup(problem: Problem, tile: Tile, splits: int, limits: Limits, fragment: Fragment) -> int:
    """Returns how many jobs (tiles, or their parts if k is split) one workgroup computes in turn.

    More than one job saves the cost of starting workgroups, which matters when k is short.
    """
    if not tile.repeat or problem.k > _SHORT_K * splits:
        return 1
    waves = ceil_div(problem.tiles(tile) * splits, limits.compute_units * _resident(tile, limits, fragment))
    return ceil_div(waves, ceil_div(waves, _MAX_JOBS))


def _work(problem: Problem, tile: Tile, splits: int, limits: Limits, fragment: Fragment | None) -> tuple[float, ...]:
    """Returns the terms of the cost model: how much of each kind of work the busiest compute unit does."""
    jobs = ceil_div(problem.tiles(tile) * splits, limits.compute_units)
    waves = ceil_div(jobs, _resident(tile, limits, fragment))
    steps = ceil_div(ceil_div(problem.k, tile.k), splits)
    depth = jobs * steps * tile.k
    return (
        depth * tile.m * tile.n / 1e6,  # multiplying
        depth * (tile.m + tile.n) / 1e3,  # loading
        jobs * tile.m * tile.n * tile.slices / 1e3,  # storing
        waves * steps,  # waiting at each step
        waves,  # starting workgroups
        splits > 1,  # the launch that adds the partial sums
    )


# Microseconds per unit of each term of `_work`, fitted to timings of every tile on an H200. Only the ratios matter.
_COOPERATIVE_COSTS = (0.28, 0.02, 0.049, 0.2, 0.7, 2.6)
_PLAIN_COSTS = (4.5, 0.036, 0.028, 0.11, 0.45, 2.3)
_COOPERATIVE_READ, _PLAIN_READ = 0.16, 0.15  # the same, per thousand partial sums that a compute unit reads back


@functools.lru_cache(_ESTIMATES_KEPT)
def _estimates(
    problem: Problem, least: int, limits: Limits, fragment: Fragment | None
) -> dict[tuple[Tile, int], float]:
    """Returns the time of `_work` for each tile, and each number of parts, from `least`, to split k into."""
    costs = _COOPERATIVE_COSTS if fragment else _PLAIN_COSTS
    estimates = {}
    for tile in available(limits, fragment):
        if limits.software and fragment and tile.own_m * tile.own_n > 4 * fragment[0] * fragment[1]:
            continue  # lavapipe takes up to a minute to compile these
        steps, most = ceil_div(problem.k, tile.k), 8 * limits.compute_units // problem.tiles(tile)
        for wanted in (least, *(splits for splits in _SPLITS if least < splits <= most)):
            splits = ceil_div(steps, ceil_div(steps, wanted))  # so that no part is empty
            work = _work(problem, tile, splits, limits, fragment)
            estimates[tile, splits] = sum(cost * amount for cost, amount in zip(costs, work, strict=True))
    return estimates


def ranked(problem: Problem, limits: Limits, fragment: Fragment | None) -> list[tuple[Tile, int]]:
    """Returns the autotuning candidates as (tile, number of parts to split k into), the fastest estimate first."""
    results = problem.m * problem.n * problem.batches
    least = min(ceil_div(problem.k, _MAX_K), max(_MAX_PARTIALS // results, 1))
    # `_work` counts whole tiles, and this unit divides their sides, so nearby sizes can share their estimates.
    m, n, k = (round_up(size, min(fragment) if fragment else 16) for size in problem[:3])
    estimates = _estimates(Problem(m, n, k, problem.batches), least, limits, fragment).items()
    read = (_COOPERATIVE_READ if fragment else _PLAIN_READ) * results / limits.compute_units / 1e3
    timed = sorted(estimates, key=lambda item: item[1] + (item[0][1] > 1) * item[0][1] * read)
    return [candidate for candidate, _ in timed[:_MAX_CANDIDATES]]
