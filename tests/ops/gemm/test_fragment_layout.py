"""Shaders that rely on the layout of fragments, and the probe that confirms it."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
from support import first_and_exhaustive, limits, planning_with, random

from ops.attention.samples import judge, oracle
from ops.epilogues import fused
from ops.gemm.test_gemm_core import forced
from ops.gemm.test_slices import launches_of_writing
from ops.oracles import check, check_function
from ops.samples import channels_last
from torch_vkops import runtime
from torch_vkops.execution import planning
from torch_vkops.ops.gemm import tiles
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.runtime.adapters import FragmentLayout

HALF, LAYOUT, FRAGMENT = torch.float16, limits().fragment_layout, limits().float16_fragment


def small_tile(strips, **more):
    """A tile in which a lane has that many strips of a row. Without a known layout, any tile."""
    if not LAYOUT:
        return tiles.available(limits(), FRAGMENT)[-1]
    (m, _, k), own_n = FRAGMENT, 4 * strips * LAYOUT.row_lanes
    return tiles.Tile(4 * m, 2 * own_n, 4 * k, 2 * m, own_n, **more)


def is_direct(tile, a, b):
    with planning_with(planning.Planner, "choose", lambda *_, **__: (tile, 1)):
        (plan,) = matmul.plans(matmul._complete((a, b), {}), planning.current_limits())
    return "DIRECT" in dict(plan.launches[0].constants)


def test_the_probe_confirms_the_expected_layout():
    assert LAYOUT or os.environ.get("TEST_EXPECT_COOPMAT") != "1"
    assert planning.current_limits().fragment_layout == LAYOUT
    assert is_direct(small_tile(1), random(9, 16, dtype=HALF), random(8, 16, dtype=HALF).T) == bool(LAYOUT)


@pytest.mark.exhaustive
def test_a_tile_that_is_six_fragments_wide():
    """Its bands are cut in three. Where a lane's columns are not whole strips, it cannot be stored directly."""
    tile = small_tile(1)
    if LAYOUT:
        tile = tile._replace(m=FRAGMENT[0], n=6 * FRAGMENT[1], own_m=FRAGMENT[0], own_n=6 * FRAGMENT[1])
    with forced(tile, 1, HALF):
        check("_matmul", random(tile.m + 65, tile.k, dtype=HALF), random(tile.n + 72, tile.k, dtype=HALF).T)


def test_a_driver_with_another_layout_gives_right_values():
    other = LAYOUT and FragmentLayout(LAYOUT.row_lanes // 2, 2 * LAYOUT.run)
    a, b = random(40, 32, dtype=HALF), random(72, 32, dtype=HALF).T
    with mock.patch.object(runtime.context(), "limits", dataclasses.replace(limits(), fragment_layout=other)):
        assert planning.current_limits().fragment_layout is None
        with forced(small_tile(1), 1, HALF):
            check("_matmul", a, b)
        with planning_with(planning, "plans", planning.plans):
            query, key, value = (random(1, 2, length, 8, dtype=HALF) for length in (20, 70, 70))
            check_function(oracle, oracle, query, key * torch.arange(70)[:, None], value, judge=judge)


@pytest.mark.parametrize("strips_and_splits", first_and_exhaustive([(2, 1), (1, 1), (2, 2)]), ids=str)
def test_sums_are_stored_from_their_fragments_up_to_the_edges(strips_and_splits):
    strips, splits = strips_and_splits
    tile = small_tile(strips, repeat=bool(LAYOUT))
    with forced(tile, splits, HALF):
        for m, n in ((tile.m + 1, tile.n + 8), (5 * limits().compute_units * tile.m - 1, 8)):
            a, b, bias = random(m, 2 * tile.k, dtype=HALF), random(n, 2 * tile.k, dtype=HALF).T, random(n, dtype=HALF)
            check("_matmul", a, b, bias, **fused(HALF, random(m, n, dtype=HALF), "relu"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", [8, 4], ids=["aligned", "misaligned"])
def test_a_slice_is_stored_without_touching_its_neighbours(start):
    a, b = random(21, 32, dtype=HALF), random(24, 32, dtype=HALF).T
    with forced(small_tile(1), 1, HALF):
        whole = random(21, 40, dtype=HALF)
        ran = launches_of_writing(matmul, whole, lambda t: t[:, start : start + 24], lambda move: (move(a), move(b)))
    assert len(ran) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("patch", [False, True])
def test_a_grouped_convolution_is_stored_from_its_fragments(patch):
    tile = small_tile(2, patch=patch)
    x, weight = channels_last(random(2, 2 * tile.k, 5, 7, dtype=HALF)), random(48, tile.k, 3, 3, dtype=HALF) / 8
    with forced(tile, 1, HALF):
        check("conv2d", x, weight, random(48, dtype=HALF), padding=1, groups=2)
