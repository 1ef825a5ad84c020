"""Norms keep a channels-last layout, and take the pointwise chain after them as an epilogue."""

import pytest
import torch
from front_ends import both, launches
from torch import nn


@both
@pytest.mark.parametrize("norm", [nn.GroupNorm(4, 24), nn.InstanceNorm2d(24, affine=True)], ids=["group", "instance"])
def test_a_norm_between_convolutions_stays_channels_last(norm, compiler):
    model = nn.Sequential(nn.Conv2d(8, 24, 3), norm, nn.Conv2d(24, 8, 3), nn.GroupNorm(2, 8))
    names = launches(model, torch.randn(2, 8, 9, 7), compiler=compiler)
    assert names.count("group_norm") == 2 and "copy" not in names[1:-1]
