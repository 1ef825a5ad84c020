"""Values that are hard for resizing."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, label, random

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
nan, inf = math.nan, math.inf


@layouts
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(4, 9), (9, 6), (4, 6)], ids=str)
def test_nan_does_not_spread_along_a_side_that_keeps_its_size(size, align_corners, layout):
    x = random(1, 4, 4, 6).contiguous(memory_format=layout)
    x[0, 1, 2, 3] = nan
    ours, theirs = (F.interpolate(t, size, mode="bilinear", align_corners=align_corners) for t in (x.to(DEVICE), x))
    torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True)
