"""The tiles that the product core can use on a device, ranked for a problem by an estimate of their time."""

import functools
from typing import NamedTuple

from torch_vkops.kernels.plan import ceil_div
from torch_vkops.runtime.adapters import Fragment, Limits

_RIVALS = 24
_DEEPEST = 16384  # terms in one sequential chain of additions
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)


class Tile(NamedTuple):
    """The specialization constants of gemm/core.glsl and its two multiplies."""

    m: int
    n: int
    k: int
    own_m: int
    own_n: int
    slices: int = 1
    stages: int = 1

    def threads(self, subgroup_size: int) -> int:
        """`subgroup_size` is 1 for the plain multiply."""
        return self.m // self.own_m * (self.n // self.own_n) * self.slices * subgroup_size


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batches: int


# For fragments of 16 x 16; they scale with the device's.
_COOPERATIVE = [
    Tile(128, 128, 64, 64, 64),
    Tile(128, 64, 64, 64, 32),
    Tile(64, 64, 64, 32, 32),
    Tile(32, 32, 64, 32, 32, 4),
    Tile(32, 16, 32, 16, 16),
]
_PLAIN = [
    Tile(128, 128, 16, 8, 8, 1, 2),
    Tile(64, 64, 16, 8, 4),
    Tile(32, 32, 16, 4, 4),
]


def shared_bytes(tile: Tile, fragment: Fragment | None) -> int:
    """For the worst orientation of the operands."""
    if fragment is None:
        return tile.stages * tile.k * (tile.m + tile.n + 8) * 4
    operands = sum(rows * tile.k + 8 * max(rows, tile.k) for rows in (tile.m, tile.n)) * 2
    return max(tile.stages * operands, tile.threads(1) * fragment[0] * (tile.own_n + 4) * 4)


@functools.cache
def available(limits: Limits, fragment: Fragment | None) -> list[Tile]:
    tiles, lanes = _PLAIN, 1
    if fragment:
        lanes, shrink = limits.subgroup_size, 16 // max(fragment)
        tiles = [Tile(*(size // shrink for size in tile[:5]), tile.slices, tile.stages) for tile in _COOPERATIVE]
        tiles = [tile for tile in tiles if lanes % (tile.own_n // 8) == 0]
    fits = (t for t in tiles if t.threads(lanes) <= limits.max_invocations)
    return [tile for tile in fits if shared_bytes(tile, fragment) <= limits.shared_bytes]


def estimate(problem: Problem, tile: Tile, splits: int, limits: Limits, fragment: Fragment | None) -> float:
    groups = ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n) * problem.batches * splits
    steps = ceil_div(ceil_div(problem.k, tile.k), splits)
    step = tile.k * (tile.m * tile.n + 64 * (tile.m + tile.n))
    return ceil_div(groups, limits.compute_units) * (steps + 2) * step * (1.3 if splits > 1 else 1)


def ranked(problem: Problem, limits: Limits, fragment: Fragment | None) -> list[tuple[Tile, int]]:
    """Tiles, each with a number of parts to split k into, the most promising first."""
    options = []
    for tile in available(limits, fragment):
        steps, least = ceil_div(problem.k, tile.k), ceil_div(problem.k, _DEEPEST)
        groups = ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n) * problem.batches
        wanted = [least, *(splits for splits in _SPLITS if least < splits <= 8 * limits.compute_units // groups)]
        options += [(tile, splits) for splits in sorted({ceil_div(steps, ceil_div(steps, s)) for s in wanted})]
    return sorted(options, key=lambda option: estimate(problem, *option, limits, fragment))[:_RIVALS]
