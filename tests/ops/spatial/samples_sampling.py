"""Samples for sampling at the points of a grid."""

import torch
from support import assert_same_layout, assert_within_bound

from ops import oracles
from ops.samples import BF16, FIRST, FP16, FP32, HUGE_IMAGE, LAST, T, large, samples_of, transposed

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def grid_sample(input, grid, mode=BILINEAR, padding=ZEROS, align_corners=False):
    return torch.grid_sampler(input.float(), grid.float(), mode, padding, align_corners)


def assert_sampled(result, oracle, input, *args, **kwargs):
    """Against fp32, whose rounding of positions is part of the meaning."""
    exact = oracle(input, *args, **kwargs)
    assert result.dtype == input.dtype
    assert_same_layout(result, exact)
    assert_within_bound(result, exact.double(), torch.full_like(exact, 4).double())


oracles.ORACLES["_grid_sample"], oracles.JUDGES["_grid_sample"] = grid_sample, assert_sampled
sample = samples_of("_grid_sample")
sample("typical", T(2, 8, 5, 6), T(2, 4, 7, 2))
sample("lookup", T(9, 1, 5, 8), T(9, 3, 3, 2), BILINEAR, ZEROS, True, dtypes=FP32, layouts=FIRST)
sample("many_points", T(1, 20, 5, 6), T(1, 130, 131, 2), BILINEAR, BORDER, dtypes=FP32, layouts=FIRST)
sample("nearest", T(2, 3, 5, 6, offset=1), T(2, 4, 7, 2, scale=3), NEAREST, REFLECTION, dtypes=FP16)
sample("cubic", T(2, 6, 5, 6), T(2, 4, 7, 2), BICUBIC, dtypes=BF16)
sample("cubic_reflected", T(2, 5, 1, 6), T(2, 4, 7, 2), BICUBIC, REFLECTION, True, dtypes=FP32, layouts=FIRST)
sample("volume", T(2, 4, 3, 5, 6), T(2, 2, 4, 7, 3))
sample("volume_nearest", T(2, 2, 3, 5, 6), T(2, 2, 4, 7, 3), NEAREST, BORDER, True, dtypes=FP32, layouts=LAST)
sample("flow", T(2, 3, 6, 5, view=transposed), T(2, 2, 4, 7, view=lambda g: g.movedim(1, -1)), dtypes=FP32)
sample("broadcast", T(1, 3, 5, 6, view=lambda x: x.expand(2, -1, -1, -1)), T(2, 4, 7, 2, view=lambda g: g[:, :, 2:]))
sample("no_points", T(2, 3, 5, 6), T(2, 0, 7, 2), dtypes=FP32, layouts=FIRST)

large("_grid_sample", HUGE_IMAGE, T(16, 1024, 2047, 2), BICUBIC)
large("_grid_sample", T(1, 1, 1024, 1024, 2047), T(1, 512, 1024, 1024, 3))
