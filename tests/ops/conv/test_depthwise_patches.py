"""The large patches that depthwise convolution takes only when the device has plenty to do."""

import pytest
import torch
from support import FLOATS, label, planning_with, random, shaders

from ops.oracles import check
from ops.samples import channels_last
from torch_vkops.ops.conv import depthwise


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize(
    ("weight", "groups", "image"),
    [
        ((6, 1, 3, 3), 6, (13, 20)),
        ((6, 1, 3, 3), 6, (11, 6)),
        ((8, 1, 5, 5), 4, (9, 10)),
        ((6, 1, 7, 7), 6, (5, 7)),
        ((16, 4, 3, 3), 4, (9, 6)),
    ],
    ids=str,
)
def test_a_large_patch_that_overhangs_the_image(weight, groups, image, dtype):
    choose = depthwise._patch
    x = channels_last(random(2, weight[1] * groups, *image, dtype=dtype))
    w, bias = random(*weight, dtype=dtype), torch.ones(weight[0], dtype=dtype)
    with planning_with(depthwise, "_patch", lambda *args: choose(*args[:-1], load=10**9)), shaders() as ran:
        check("conv2d", x, w, bias, padding=weight[2] // 2, groups=groups)
    assert "depthwise" in ran
