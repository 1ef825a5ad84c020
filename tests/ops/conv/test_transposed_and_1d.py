"""Transposed and 1-D convolutions on the device."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, random, shaders

from ops.oracles import check_function
from ops.samples import channels_last
from ops.spatial.samples import assert_equal

# Each takes an image of (2, 8, 6, 10). Those with a shader's name are one launch of it.


@pytest.mark.parametrize(
    ("function", "weight", "options"),
    [
        (F.conv1d, (6, 2, 3), {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}),
        (F.conv1d, (6, 4, 4), {"padding": "same"}),
        (F.conv_transpose1d, (4, 3, 5), {"stride": 3, "padding": 4, "output_padding": 1, "groups": 2}),
    ],
    ids=["conv1d", "same", "transposed"],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_in_1d(function, weight, options):
    weight = random(*weight)
    check_function(function, function, random(2, 9, 4).mT, weight, random(6), **options)
    check_function(function, function, random(4, 9), weight.mT.contiguous().mT, random(6), **options)


def test_a_transposed_convolution_keeps_infinity_to_its_taps():
    x, weight = torch.zeros(1, 4, 3, 3), torch.ones(4, 4, 3, 3)
    x[0, 0, 1, 1] = torch.inf
    check_function(F.conv_transpose2d, F.conv_transpose2d, x, weight, stride=2, judge=assert_equal)


def test_a_transposed_convolution_packs_its_weight_once_for_each_state():
    x, weight = channels_last(random(2, 16, 5, 6)).to(DEVICE), random(16, 8, 2, 2).to(DEVICE)
    first = F.conv_transpose2d(x, weight, stride=2)
    with shaders() as names:
        F.conv_transpose2d(x, weight, stride=2)
    assert [name.partition("_")[0] for name in names] == ["gemm", "interleave"]
    weight.copy_(-weight.cpu())
    assert torch.equal(F.conv_transpose2d(x, weight, stride=2).cpu(), -first.cpu())
