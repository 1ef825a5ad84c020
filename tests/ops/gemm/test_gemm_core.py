"""The GEMM core, whatever the tuner may choose. Sizes are push constants, so several share each pipeline."""

import contextlib
import dataclasses
import itertools
import os

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    FLOATS,
    call,
    first_and_exhaustive,
    in_smallest_parts,
    label,
    limits,
    plain_path,
    planning_with,
    random,
    shaders,
)

from ops.epilogues import NAMES, fused
from ops.oracles import check
from ops.samples import channels_last
from torch_vkops.ops.gemm import gemm, ranking, tiles
from torch_vkops.plan.planner import Planner

COOPERATIVE = {torch.float16: "gemm_coopmat_f16", torch.bfloat16: "gemm_coopmat_bf16"}
FRAGMENTS = {torch.float16: limits().float16_fragment, torch.bfloat16: limits().bfloat16_fragment}


def plain_shader_for(dtype):
    if dtype != torch.float16 or limits().portable:
        return "gemm_plain"
    return "gemm_pairs_dot" if limits().float16_dot else "gemm_pairs" if limits().float16_tiles else "gemm_plain"


def shader_for(dtype):
    return COOPERATIVE[dtype] if FRAGMENTS.get(dtype) else plain_shader_for(dtype)


def tile_params():
    for dtype in {shader_for(dtype): dtype for dtype in reversed(FLOATS)}.values():
        for tile in tiles.available(limits(), FRAGMENTS.get(dtype)):
            yield pytest.param(dtype, tile, id=f"{label(dtype)}-{'x'.join(map(str, tile))}")


every_tile = pytest.mark.parametrize(("dtype", "tile"), list(tile_params()))


def alternate_tiles(parity):
    """Every tile, but every other cooperative one on a software driver, which takes seconds for each pipeline."""
    params = list(tile_params())
    slow = [param for param in params if limits().software and FRAGMENTS.get(param.values[0])]
    return pytest.mark.parametrize(("dtype", "tile"), [param for param in params if param not in slow[1 - parity :: 2]])


@contextlib.contextmanager
def forced(tile, splits, dtype):
    with (
        planning_with(ranking, "ranked", lambda *_: [(tile, splits)]),
        planning_with(ranking, "for_matmul", lambda *_: (tile, splits)),
        shaders() as ran,
    ):
        yield
    assert {name for name in ran if name.startswith("gem")} == {shader_for(dtype), *["gemm_reduce"] * (splits > 1)}


def around(edge, step):
    """Just below and above the second edge, so that whole tiles and a partial one meet."""
    return 2 * edge - step, 2 * edge + step


@every_tile
@pytest.mark.never_thinned
def test_tile_at_its_edges_with_wide_loads_along_k(dtype, tile):
    step = 16 // dtype.itemsize
    with forced(tile, 1, dtype):
        for m, n, k in itertools.product(around(tile.m, 1), around(tile.n, 1), around(tile.k, step)):
            check("_matmul", random(m, k, dtype=dtype), random(n, k, dtype=dtype).T, random(n, dtype=dtype))


@alternate_tiles(0)
@pytest.mark.exhaustive
def test_tile_at_its_edges_with_a_prologue(dtype, tile):
    k = 2 * tile.k + 4
    x, w = channels_last(random(3, k, tile.m - 1, 1, dtype=dtype)), random(tile.n + 4, k, 1, 1, dtype=dtype)
    prologue = fused(dtype, torch.ones(k, 1, 1, dtype=dtype), "relu", random(3, k, 1, 1, dtype=dtype).sign())
    with forced(tile, 1, dtype):
        check("_conv1x1", (4 * x).round(), w, None, **{f"input_{name}": item for name, item in prologue.items()})


@alternate_tiles(0)
@pytest.mark.exhaustive
def test_tile_at_its_edges_with_split_k_and_wide_loads_across_k(dtype, tile):
    step = 16 // dtype.itemsize
    with forced(tile, 2, dtype):
        for m, n, k in itertools.product(around(tile.m, step), around(tile.n, step), around(tile.k, 1)):
            a, b = random(2, k, m, dtype=dtype).mT, random(2, k, n, dtype=dtype)
            check("_matmul", a, b, random(n, dtype=dtype), **fused(dtype, random(2, m, n, dtype=dtype), "relu"))


@alternate_tiles(1)
@pytest.mark.exhaustive
def test_tile_at_its_edges_in_a_channels_last_convolution(dtype, tile):
    """Each step of k stays within one tap."""
    with forced(tile, 1, dtype):
        for pixels, outputs in itertools.product(around(tile.m, 1), around(tile.n, 8)):
            x = channels_last(random(pixels, tile.k, 3, 3, dtype=dtype))
            w, bias = random(outputs, tile.k, 3, 3, dtype=dtype), random(outputs, dtype=dtype)
            check("conv2d", x, w, bias, stride=3, padding=1)


@alternate_tiles(1)
@pytest.mark.exhaustive
def test_tile_at_its_edges_in_a_planar_convolution_with_split_k(dtype, tile):
    """Steps of k cross taps, and the parts are unequal."""
    channels = tile.k // 8 * 8 + 8
    with forced(tile, 3, dtype):
        for outputs, pixels in itertools.product(around(tile.m, 1), around(tile.n, 1)):
            x, w = random(1, channels, 2, pixels, dtype=dtype), random(outputs, channels, 2, 3, dtype=dtype)
            check("conv2d", x, w, random(outputs, dtype=dtype), padding=(0, 1))


def patch_params():
    """Every tile, smallest first. Where k is split depends on no tile's size, so one of each kind is also split."""
    for index in range(-1, -len(tiles.PATCHED) - 1, -1):
        for splits in (1, 2) if index == -1 or tiles.PATCHED[index].early else (1,):
            yield pytest.param(index, splits, marks=[pytest.mark.exhaustive] * (index != -1))


@pytest.mark.never_thinned
@pytest.mark.parametrize(("index", "splits"), list(patch_params()))
def test_taps_that_share_a_patch(index, splits):
    """Tiles end within lines and images. An infinity at the end of a line must not reach the start of the next."""
    dtype, fragment = torch.float16, FRAGMENTS[torch.float16]
    patched = [tile for tile in tiles.available(limits(), fragment, patches=True) if tile.patch]
    tile = patched[index % len(patched)] if patched else tiles.available(limits(), fragment)[-1]
    weight, bias = random(tile.n + 8, 2 * tile.k, 3, 3, dtype=dtype) / 8, random(tile.n + 8, dtype=dtype)
    with forced(tile, splits, dtype):
        for batch, height, width in ((3, 7, tile.m // 8 + 1), (tile.m, 2, 1)):
            x = channels_last(random(batch, 2 * tile.k, height, width, dtype=dtype))
            check("conv2d", x, weight, bias, padding=1)
            x[0, 0, 0, -1] = torch.inf
            actual = call(F.conv2d, DEVICE, x, weight, bias, padding=1)
            assert torch.equal(actual.isfinite().cpu(), F.conv2d(x.float(), weight.float(), padding=1).isfinite())


def tiles_of_other_families():
    """The largest tiles that a register budget shares among more owners, as on RDNA 3, Intel and Mali."""
    for dtype, registers in ((torch.float32, 128), (torch.float16, 256 if FRAGMENTS[torch.float16] else 64)):
        other, fragment = dataclasses.replace(limits(), registers=registers, operand_copies=2), FRAGMENTS.get(dtype)
        for tile in sorted({*tiles.available(other, fragment)} - {*tiles.available(limits(), fragment)})[-2:]:
            yield pytest.param(dtype, tile, id=f"{label(dtype)}-{'x'.join(map(str, tile))}")


@pytest.mark.never_thinned
@pytest.mark.parametrize(("dtype", "tile"), list(tiles_of_other_families()))
def test_a_tile_that_is_fitted_to_a_register_budget(dtype, tile):
    m, n, k = 2 * tile.m + 1, 2 * tile.n + 1, 2 * tile.k + 8
    with forced(tile, 1, dtype):
        check("_matmul", random(m, k, dtype=dtype), random(n, k, dtype=dtype).T, random(n, dtype=dtype))


@pytest.mark.parametrize(("dtype", "tile"), [param for param in tile_params() if param.values[1].repeat])
def test_a_workgroup_that_takes_several_jobs(dtype, tile):
    problem = ranking.Problem(tile.m + 1, 12, 2 * tile.k + 8, batches=4 * limits().compute_units + 1)
    assert ranking.jobs_per_workgroup(problem, tile, 1, limits(), FRAGMENTS[dtype]) > 1
    a, b = (random(problem.batches, rows, problem.k, dtype=dtype) for rows in (problem.m, problem.n))
    with forced(tile, 1, dtype):
        check("_matmul", a, b.mT, random(problem.n, dtype=dtype))
        with in_smallest_parts():
            check("_matmul", a, b.mT, random(problem.n, dtype=dtype))


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize("along_k", [True, False], ids=["along_k", "across_k"])
@pytest.mark.parametrize(("k", "n"), [(72, 136), (9001, 7)])
def test_every_candidate_of_a_single_row_matmul(k, n, along_k, dtype):
    b = random(n, k, dtype=dtype).T if along_k else random(k, n, dtype=dtype)
    args = random(1, k, dtype=dtype), b, random(n, dtype=dtype)
    tried, candidates = 0, 1

    def choose(planner, ranked, *sizes, default=None):
        nonlocal candidates
        options = ranked(*sizes)
        candidates = len(options)
        return options[tried]

    while tried < candidates:
        with planning_with(Planner, "choose", choose), shaders() as ran:
            check("_matmul", *args)
        assert ran[0].startswith(("gemv", "few_rows"))
        tried += 1
    assert tried > 1


@pytest.mark.parametrize("activation", NAMES)
@pytest.mark.parametrize("splits", [1, 2])
def test_every_activation_follows_bias_and_residual(activation, splits):
    dtype = torch.float16
    tile = min(tiles.available(limits(), gemm.fragment(limits(), dtype)))
    x, w = random(2, tile.k, 4, 4, dtype=dtype), random(8, tile.k, 3, 3, dtype=dtype) / tile.k**0.5
    bias, residual = random(8, dtype=dtype), random(2, 8, 2, 2, dtype=dtype)
    with forced(tile, splits, dtype):
        check("_conv2d_fused", channels_last(x), w, bias, **fused(dtype, residual, activation))


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_cooperative_matrices_multiply_wherever_the_device_has_them(dtype):
    """Set TEST_EXPECT_COOPMAT=1 where losing the feature would otherwise go unnoticed."""
    if os.environ.get("TEST_EXPECT_COOPMAT") == "1":
        assert FRAGMENTS[torch.float16], "the device has no cooperative matrices"
    x, w = random(2, 16, 9, 10, dtype=dtype), random(24, 16, 3, 3, dtype=dtype)
    for name, args in (("conv2d", (x, w)), ("conv2d", (channels_last(x), w)), ("_matmul", (x[0, 0], x[0, 1].T))):
        with shaders() as ran:
            check(name, *args)
        assert {name for name in ran if name.startswith("gemm")} - {"gemm_reduce"} == {shader_for(dtype)}


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=label)
def test_the_plain_multiply_takes_16_bit_types(dtype):
    with plain_path(), shaders() as ran:
        check("_matmul", random(40, 72, dtype=dtype), random(72, 24, dtype=dtype))
    assert plain_shader_for(dtype) in ran


@pytest.mark.parametrize("dilation", first_and_exhaustive([2, 1, 3]))
def test_windows_that_are_partly_or_wholly_in_the_padding(dilation):
    check("conv2d", channels_last(random(2, 4, 3, 5)), random(8, 4, 4, 3), padding=(11, 8), dilation=dilation)
