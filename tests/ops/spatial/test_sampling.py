"""`grid_sample` at coordinates that are huge or not finite, and `affine_grid`."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, first_and_exhaustive, guarded, random

from ops.oracles import assert_rounded_once, check_function

FORMS = [(2, "bilinear"), (2, "bicubic"), (2, "nearest"), (3, "bilinear"), (3, "nearest")]
OPTIONS = [(*form, padding) for form, padding in itertools.product(FORMS, ("zeros", "border", "reflection"))]


@pytest.mark.parametrize("options", first_and_exhaustive(OPTIONS, 4), ids=str)
def test_wild_coordinates_stay_inside_the_input(options):
    """A read outside it would meet poisoned memory. In fp32, the reflection of a huge coordinate may be any pixel."""
    sides, mode, padding = options
    wild = [math.nan, math.inf, -math.inf, 3e38, 1e30, -1e30, 3e9, -3e9, 0.3]
    grid = torch.tensor(list(itertools.product(wild, repeat=sides))).view(1, *[-1, 1, 1][:sides], sides)
    x = torch.full((1, 2, *[5] * sides), 3.0) if padding == "reflection" else random(1, 2, *[5] * sides)
    with guarded():
        result = call(F.grid_sample, DEVICE, x, grid, mode, padding, False)
    torch.testing.assert_close(result.cpu(), F.grid_sample(x, grid, mode, padding, False), equal_nan=True)


@pytest.mark.parametrize(
    ("size", "align_corners", "dtype"),
    [((2, 3, 4, 5), False, torch.float32), ((2, 3, 1, 5), True, torch.float16), ((2, 1, 3, 4, 5), True, torch.float32)],
)
def test_affine_grid(size, align_corners, dtype):
    theta = random(2, len(size) - 1, len(size) - 2, dtype=dtype).mT
    grid = torch.affine_grid_generator
    check_function(grid, grid, theta, size, align_corners, judge=assert_rounded_once)
