"""Lists the tiles that the GEMM shaders can use on a device."""

import functools
from typing import NamedTuple

from torch_vkops.runtime.adapters import Fragment, Limits
from torch_vkops.runtime.families import UNIT_REGISTERS


class Tile(NamedTuple):
    """A workgroup's m x n tile of the result, and its step along k.

    An owner (see `owners`) computes own_m x own_n of the tile. The fields are specialization constants of the GEMM
    shaders, and those with defaults are explained in gemm/cooperative.glsl and gemm/core.glsl.
    """

    m: int
    n: int
    k: int
    own_m: int
    own_n: int
    slices: int = 1
    early: bool = False
    repeat: bool = False
    patch: bool = False

    @property
    def owners(self) -> int:
        """The number of invocations in a workgroup of gemm/plain.glsl, or of subgroups with cooperative matrices."""
        return self.m // self.own_m * (self.n // self.own_n) * self.slices

    @property
    def sharing(self) -> int:
        """The number of steps along k that use the same tile of A."""
        return 1 + 2 * self.patch


# Sized for 16 x 16 x 16 fragments, and scaled to the device's. Sizes that are not powers of two give some problems a
# fuller last wave of workgroups.
COOPERATIVE = [
    Tile(224, 128, 64, 112, 32, repeat=True),
    Tile(192, 128, 64, 48, 64, repeat=True),
    Tile(192, 128, 64, 48, 64, early=True),
    Tile(128, 192, 64, 32, 64, repeat=True),
    Tile(192, 192, 32, 48, 96, early=True, repeat=True),
    Tile(128, 256, 32, 64, 64, early=True, repeat=True),
    Tile(256, 128, 32, 64, 64, early=True, repeat=True),
    Tile(128, 128, 64, 64, 64, repeat=True),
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
# For windows that are three pixels wide. Each step along k must stay within one tap.
PATCH_DEPTH = 4  # fragments in a step
PATCHED = [
    Tile(m, n, 16 * PATCH_DEPTH, own_m, own_n, early=m == 192, patch=True)
    for m, n, own_m, own_n in (
        *((224, 128, 112, 32), (192, 128, 48, 64), (128, 192, 32, 64), (128, 128, 64, 64)),
        *((256, 64, 64, 64), (128, 64, 64, 32), (256, 32, 64, 32), (128, 32, 32, 32)),
    )
]
PLAIN = [
    Tile(64, 128, 16, 8, 8),
    Tile(128, 64, 16, 8, 8),
    Tile(64, 64, 16, 8, 4),
    Tile(128, 16, 16, 4, 4),
    Tile(16, 128, 16, 4, 4),
    Tile(32, 32, 32, 4, 4),
]
_PLAIN_BLOCK = 4  # an invocation of a plain tile owns whole blocks of this many rows and columns


def threads(tile: Tile, limits: Limits, fragment: Fragment | None) -> int:
    """Returns the workgroup size for a tile."""
    return tile.owners * (limits.subgroup_size if fragment else 1)


def shared_bytes(tile: Tile, fragment: Fragment | None) -> int:
    """Returns the shared memory that a tile needs, for the worst-case layout of the operands."""
    if fragment is None:
        return tile.k * (tile.m + tile.n + 8) * 4
    operands = 2 * tile.k * (tile.m + tile.n) + (16 * (tile.m + 16) if tile.patch else 32 * max(tile.k, 16))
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


def fits_registers(registers: int, invocations: int, limits: Limits) -> bool:
    """Whether a workgroup in which each invocation needs that many registers is within the device's budget."""
    return limits.registers is None or registers <= min(limits.registers, UNIT_REGISTERS // invocations)


def _registers(tile: Tile, limits: Limits, fragment: Fragment | None) -> int:
    """Estimates an invocation's registers when each load brings one element, which then needs an offset of its own.

    The constants were raised until AMD's compiler spilled in none of the layouts of `scripts/check_amd --thorough`.
    """
    lanes = limits.subgroup_size if fragment else 1
    operands = (tile.own_m + tile.own_n) * (fragment[2] * limits.operand_copies if fragment else 1)
    loaded = tile.k * (tile.m + tile.n) // threads(tile, limits, fragment)
    return (tile.own_m * tile.own_n + operands) // lanes + 9 * loaded // 4 + 24


def fitted(tile: Tile, limits: Limits, fragment: Fragment | None) -> Tile | None:
    """Adapts a listed tile to a device, or returns None if it cannot be.

    A tile that needs too many registers is shared among more owners. The smallest plain ones are kept in any case.
    """
    tile = _scaled(tile, fragment) if fragment else tile
    least_m, least_n = fragment[:2] if fragment else (_PLAIN_BLOCK, _PLAIN_BLOCK)
    while not fits_registers(_registers(tile, limits, fragment), threads(tile, limits, fragment), limits):
        if not fragment and tile.own_m == tile.own_n == _PLAIN_BLOCK:
            break
        side, least = ("own_m", least_m) if tile.own_m > tile.own_n else ("own_n", least_n)
        if getattr(tile, side) % (2 * least):
            return None
        tile = tile._replace(**{side: getattr(tile, side) // 2})
    # gemm/bands.glsl stores a whole row of an owner's sums at once, four columns to an invocation.
    if fragment and tile.own_n > 4 * tile.slices * limits.subgroup_size:
        return None
    most = limits.max_cooperative_invocations if fragment else limits.max_invocations
    fits = threads(tile, limits, fragment) <= most
    return tile if fits and shared_bytes(tile, fragment) <= limits.shared_bytes else None


@functools.cache
def available(limits: Limits, fragment: Fragment | None, patches: bool = False) -> list[Tile]:
    """Returns the tiles that fit the device: those for cooperative matrices if `fragment` is given, else plain ones."""
    listed = COOPERATIVE + PATCHED * patches if fragment else PLAIN
    return [one for tile in listed if (one := fitted(tile, limits, fragment))]
