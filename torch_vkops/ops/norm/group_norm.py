"""Plans group norm for channels-last tensors, in the tiles that norm/group_norm.comp describes.

It takes one launch if a workgroup can hold all the pixels of some groups. Otherwise one launch finds each tile's
moments, and another merges them and normalises. Many tiles are merged in between, so that each is merged only once.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.common.walk import merged, used_strides
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.pointwise.program import Program
from torch_vkops.ops.reduce import passes
from torch_vkops.ops.reduce.passes import Reduction, State
from torch_vkops.plan.operand import Operand, channels_last_order
from torch_vkops.plan.planner import Planner, ceil_div, divisor, power_of_two
from torch_vkops.plan.symbols import gcd, pinned

_SECTOR, _LINE = 32, 128  # the bytes of a pixel that a band must have, and should have, for its loads to coalesce
_MAX_PARTS = 4  # each takes shared memory
_MAX_WIDTH = 64  # vectors across a band, which leaves the smallest workgroup two lanes
_SIZES = ((1, 2), (1, 4), (2, 4), (2, 8))  # of a tile with all the pixels: a multiple of the usual threads, and loads


class _Band(NamedTuple):
    """The channels that a workgroup takes: `groups` groups of `members`, read `vector` at a time."""

    groups: int
    members: int
    vector: int

    @property
    def width(self) -> int:
        return self.groups * self.members // self.vector

    @property
    def parts(self) -> int:
        return self.vector // math.gcd(self.vector, self.members)


def _band(channels: int, members: int, vector: int, least: int) -> _Band:
    """Returns the narrowest band of whole vectors that has `least` channels, or all. It cuts up a very wide group."""
    vector = min(vector, _MAX_PARTS * math.gcd(vector, members))
    band = _Band(1, members, vector)
    band = band._replace(groups=min(max(band.parts, power_of_two(ceil_div(least, members))), channels // members))
    if band.width <= _MAX_WIDTH:
        return band
    piece = next(size for size in range(min(members // 2, _MAX_WIDTH * vector), 0, -1) if members % size == 0)
    return _band(channels, piece, vector, least)


def _as_pixels(planner: Planner, input: Operand) -> Operand:
    """Returns `input` as (samples, pixels, channels). A slice of the channels of a larger tensor is read in place."""
    batch, channels, *sides = input.shape
    dims = merged(range(2, len(input.shape)), input)
    if len(dims) > 1 or input.strides[1] != 1:
        dense = strided.dense(planner, input, channels_last_order(len(input.shape)))
        return dense.view((batch, math.prod(sides), channels))
    return input.view((batch, dims[0].size, channels), (input.strides[0], *dims[0].strides, 1))


def plan(
    planner: Planner,
    result: Operand,
    input: Operand,
    groups: int,
    vector: int,
    program: Program,
    applying: dict[str, Any],
) -> None:
    """Plans the launches. `applying` has the last one's arguments from norm/affine.glsl, which allow `vector`."""
    source, limits = _as_pixels(planner, input), planner.limits
    (batch, pixels, channels), (sample_stride, pitch, _) = source.shape, used_strides(source)
    channels, members, vector = pinned(
        (channels, channels // groups, gcd(vector, source.vector(channels, pitch, sample_stride)))
    )

    def launch(
        band: _Band, threads: int, loads: int, target: Operand = result, program: Program = program, **named: Any
    ) -> None:
        lanes = threads // band.width
        segments = ceil_div(pixels, lanes * loads)
        epilogue.launch(
            planner,
            "group_norm",
            batch * segments * ceil_div(channels, band.groups * band.members),
            target,
            program,
            [1],
            min(band.vector, 4),
            THREADS=lanes * band.width,
            FROM=source.code,
            VECTOR=band.vector,
            PARTS=band.parts,
            LOADS=loads,
            CHANNELS=channels,
            PITCH=pitch,
            MEMBERS=band.members,
            GROUPS=band.groups,
            PIECES=members // band.members,
            source=source,
            segments=divisor(segments),
            samples=batch,
            pixels=pixels,
            sample_stride=sample_stride,
            **{"statistics": None, "states": 0} | named,
        )

    narrow, wide = (_band(channels, members, vector, size // source.itemsize) for size in (_SECTOR, _LINE))
    bands = batch * ceil_div(channels, wide.groups * wide.members)
    for band in (wide, narrow) if bands >= limits.compute_units else (narrow,):
        for multiple, loads in _SIZES:
            threads = min(multiple * planner.threads, limits.max_invocations, limits.shared_bytes // (16 * band.parts))
            if band.members == members and pixels <= threads // band.width * loads:
                launch(band, threads, loads, **applying)
                return

    lanes = planner.threads // wide.width
    loads = 8 if bands * pixels >= 4 * limits.compute_units * lanes * 8 else 4
    count = members // wide.members * ceil_div(pixels, lanes * loads)
    states = planner.scratch((batch * groups, count), passes.STATE_DTYPE)
    floats = replace(states, dtype=torch.float32).view((batch * groups, 4 * count))
    unused: dict[str, Any] = {"weight": None, "bias": None, "means": floats, "scales": floats, "share": 0.0, "eps": 0.0}
    launch(wide, planner.threads, loads, floats, epilogue.program(torch.float32), APPLY=False, **unused)
    if count * wide.groups > 2 * planner.threads:
        states, count = passes.plan_reduction(planner, Reduction(State.MOMENTS), states, [1], (0, 1), of=source), 1
    launch(wide, planner.threads, loads, MEASURE=False, statistics=states, states=count, **applying)
