"""Decides whether conv/separable_coopmat_f16.comp is faster than two launches, and how it divides its work.

The thresholds and costs come from timing MobileNets' blocks on an H100, at batches of 1 to 64.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch_vkops.ops.common.window import Sides
from torch_vkops.plan.planner import ceil_div, round_up
from torch_vkops.plan.symbols import decided
from torch_vkops.runtime.adapters import Fragment, Limits
from torch_vkops.runtime.families import UNIT_REGISTERS

_BUSY = 12_000  # depthwise outputs for each compute unit. With fewer, latency matters more than throughput
_MOST_LOADS = 160_000  # a compute unit's work, as a number of weights loaded, that takes as long as a second launch
_MOST_OUTPUTS = 160  # on a busy device. Each workgroup reads all the weights, so with more the GEMM's large tiles win
_CANDIDATES = 6


class Layers(NamedTuple):
    """The depthwise layer's window and channels, and the output channels of the 1x1."""

    size: Sides
    stride: Sides
    channels: int
    outputs: int


class SeparableTile(NamedTuple):
    """A workgroup's part of the result. The fields are specialization constants of the shader."""

    vector: int
    tile_h: int
    tile_w: int
    ahead: int
    patches: int
    columns: int
    down: int = 1
    across: int = 1
    slices: int = 1
    deep: int = 1
    early: bool = False

    def span(self, layers: Layers) -> tuple[int, int]:
        """Returns the height and width of the inputs that a patch reads."""
        (height, width), (down, across) = layers.size, layers.stride
        return (self.tile_h - 1) * down + height, (self.tile_w - 1) * across + width

    def threads(self, layers: Layers, limits: Limits) -> int:
        return round_up(self.patches * layers.channels // self.vector, limits.subgroup_size)

    def all_patches(self, pixels: Sides) -> int:
        """Returns the number of patches in a result whose (batch, height, width) is `pixels`."""
        return pixels[0] * ceil_div(pixels[1], self.tile_h) * ceil_div(pixels[2], self.tile_w)

    def workgroups(self, layers: Layers, pixels: Sides) -> int:
        return ceil_div(self.all_patches(pixels), self.patches) * ceil_div(layers.outputs, self.columns)


def _most_threads(limits: Limits) -> int:
    """Larger workgroups have too few registers."""
    return min(limits.max_cooperative_invocations, 512, 16 * limits.subgroup_size)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def _depthwise_registers(tile: SeparableTile, layers: Layers) -> int:
    """Estimates the registers for an invocation's taps, sums and inputs."""
    height, width = tile.span(layers)
    floats = math.prod(layers.size) + min(tile.tile_h, layers.size[0]) * tile.tile_w
    return tile.vector * (2 * floats + min(tile.ahead + 1, height) * width) // 2


@functools.lru_cache(1024)
def fitted(tile: SeparableTile, layers: Layers, limits: Limits, fragment: Fragment, busy: bool) -> SeparableTile | None:
    """Divides a tile's multiplication among its subgroups. Returns None if the tile does not fit the device.

    A `busy` device hides latency with more workgroups, so each holds fewer weights in registers, and loads them late.
    """
    (m, n, k), threads, area = fragment, tile.threads(layers, limits), tile.tile_h * tile.tile_w
    subgroups, steps = threads // limits.subgroup_size, ceil_div(layers.channels, k)
    all_down, all_across = ceil_div(tile.patches * area, m), ceil_div(tile.columns, n)
    pixels_a_pass = 4 * layers.channels // tile.vector // tile.columns
    if threads > _most_threads(limits) or not pixels_a_pass:
        return None
    registers = min(limits.registers or 256, UNIT_REGISTERS // round_up(threads, 128)) - 24  # those are for addresses
    spare, residual = registers - _depthwise_registers(tile, layers), 2 * ceil_div(area, pixels_a_pass)
    left, right = (side * k * limits.operand_copies // (2 * limits.subgroup_size) for side in (m, n))
    options = []
    for down, across, slices in itertools.product(_divisors(all_down), _divisors(all_across), range(1, subgroups + 1)):
        owners, own_steps = all_down // down * all_across // across * slices, ceil_div(steps, slices)
        words = all_down * m * max((steps * k // 8 | 1) * 4, slices * (all_across * n + 8))
        if owners > subgroups or down * across > 8 or 4 * words > limits.shared_bytes:
            continue
        free = registers - residual - down * (left + across * m * n // limits.subgroup_size)
        held = min(10 if busy else 16, free // right, 32 // down)  # fragments of weights
        for deep in range(1, min(own_steps, held // across) + 1):
            rounds = ceil_div(own_steps, deep)
            waiting = 150 * rounds + rounds * deep * max(32, 16 * down * across) + 8 * slices  # in cycles
            moving = owners * (rounds * deep * (8 * across + 4 * down) + 16 * down * across)
            cycles = (waiting + moving) * (1 if rounds * deep * slices == steps else 1.15)
            options.append((cycles, down, across, slices, deep))
    if spare < 0 or not options:
        return None
    _, down, across, slices, deep = min(options)
    early = not busy and deep * across * right + residual <= spare
    return tile._replace(down=down, across=across, slices=slices, deep=deep, early=early)


def _for_latency(layers: Layers, pixels: Sides, limits: Limits, fragment: Fragment) -> list[SeparableTile]:
    """Returns small tiles, by the work of the busiest compute unit. Few columns repeat the depthwise work."""
    taps, n, options = math.prod(layers.size), fragment[1], []
    splits = (n * count for count in (1, 2, 3, 4, 6, 8) if n * count < layers.outputs)
    sides = (2, 4) if taps <= 9 and layers.stride == (1, 1) else (2,)
    for side, patches, columns in itertools.product(sides, (1, 2, 3, 4, 6, 8, 12, 16), (*splits, layers.outputs)):
        vector = 2 if patches * layers.channels <= 2 * _most_threads(limits) else 4
        tile = SeparableTile(vector, side, side, 9 if side == 2 else 3, patches, columns)
        patch = (2 * side * side * taps + 3 * math.prod(tile.span(layers))) / 6.5  # for a channel, in weights loaded
        waves = ceil_div(tile.workgroups(layers, pixels), limits.compute_units)
        loads = waves * layers.channels * (patches * patch + round_up(columns, n) + 8)
        if loads <= _MOST_LOADS and (side == 2 or tile.threads(layers, limits) >= 256):
            options.append((loads, tile))
    return [tile for _, tile in sorted(options)]


def _for_throughput(layers: Layers, pixels: Sides, limits: Limits, load: int) -> Iterator[SeparableTile]:
    """Yields tiles with large patches and all the columns, first those that waste the fewest pixels.

    Their workgroups are small, so that some load while others multiply.
    """
    unit_stride, wide = layers.stride == (1, 1), layers.channels > 256
    shapes = [(7, 2), (4, 4)] if wide else [(4, 4)]
    if not unit_stride:
        shapes = [(7, 2) if wide else (4, 2)]
    elif not wide and load >= 32768 and 2 * layers.outputs <= layers.channels:
        shapes.insert(0, (7, 4))
    for height, width in sorted(shapes, key=lambda shape: math.prod(map(round_up, pixels[1:], shape))):
        tile = SeparableTile(2, height, width, 3 if unit_stride else 2, 1, layers.outputs)
        while (used := tile.patches * layers.channels // 2) <= 160:
            if used >= max(64, 7 / 8 * tile.threads(layers, limits)) and tile.patches * height * width >= 28:
                break
            tile = tile._replace(patches=2 * tile.patches)
        yield tile


def _tiles(layers: Layers, pixels: Sides, limits: Limits) -> Iterator[SeparableTile]:
    fragment, load = limits.float16_fragment, math.prod(pixels) * layers.channels // limits.compute_units
    if not fragment or layers.channels % 4 or layers.outputs % 4 or max(layers.size) > 5 or max(layers.stride) > 2:
        return iter(())
    if load < _BUSY:
        listed = _for_latency(layers, pixels, limits, fragment)
    else:
        suits = max(layers.size) <= 3 and layers.outputs <= _MOST_OUTPUTS
        listed = list(_for_throughput(layers, pixels, limits, load)) if suits else []
    return filter(None, (fitted(tile, layers, limits, fragment, load >= _BUSY) for tile in listed))


@functools.lru_cache(1024)
def best(layers: Layers, pixels: Sides, limits: Limits) -> SeparableTile | None:
    """Returns the fastest tile for a result whose (batch, height, width) is `pixels`, or None if two launches are."""
    return next(_tiles(layers, pixels, limits), None)


def ranked(layers: Layers, pixels: Sides, limits: Limits) -> list[SeparableTile]:
    """Returns the autotuning candidates."""
    return list(itertools.islice(_tiles(layers, pixels, limits), _CANDIDATES))


@decided
def wins(layers: Layers, pixels: Sides, limits: Limits) -> bool:
    return best(layers, pixels, limits) is not None
