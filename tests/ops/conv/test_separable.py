"""The tiles of the shader that computes a depthwise layer and the 1x1 after it."""

import dataclasses
import random

import pytest
import torch
from support import first_and_exhaustive, limits, planning_with, shaders

from ops import epilogues
from ops.oracles import check
from ops.samples import channels_last
from torch_vkops.ops.conv import separable_tiles
from torch_vkops.ops.conv.separable_tiles import Layers, SeparableTile
from torch_vkops.runtime.adapters import Limits

_H100 = Limits(1024, shared_bytes=49152, compute_units=132, subgroup_size=32, float16_fragment=(16, 16, 16))


def drawn_tile(dice, layers):
    """Returns a tile that fits the device. Holding few weights makes the loop over k take several rounds."""
    fragment = limits().float16_fragment
    while True:
        shape = dice.choice([(2, 2), (4, 2), (4, 4), (7, 2), (7, 4)])
        columns = min(layers.outputs, fragment[1] * dice.choice([1, 2, 3, 100]))
        tile = SeparableTile(dice.choice([2, 4]), *shape, dice.choice([2, 9]), dice.choice([1, 2, 3]), columns)
        if tile := separable_tiles.fitted(tile, layers, limits(), fragment, dice.random() < 0.5):
            return tile._replace(deep=min(tile.deep, dice.choice([1, 2, 16])))


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(24), 3))
def test_a_drawn_tile_matches_pytorch(example, seed):
    if not limits().float16_fragment:
        pytest.skip("needs cooperative matrices")
    dice = random.Random(f"{seed} {example}")
    size, stride = dice.choice([(3, 3), (3, 3), (1, 5), (2, 3)]), (dice.randint(1, 2), dice.randint(1, 2))
    layers = Layers(size, stride, channels := dice.choice([12, 40, 84, 112]), outputs := dice.choice([4, 20, 48]))
    image, padding = (dice.randint(5, 11), dice.randint(5, 11)), (dice.randint(0, 2), dice.randint(0, 2))
    wider = channels_last(torch.randn(dice.randint(1, 3), channels + dice.choice([0, 4]), *image).round().half())
    taps, first_bias = torch.randn(channels, 1, *size).round().half(), torch.randn(channels).round().half()
    sides = [(image[i] + 2 * padding[i] - size[i]) // stride[i] + 1 for i in range(2)]
    residual = channels_last(torch.randn(len(wider), outputs, *sides).half())
    first = epilogues.fused(torch.float16, None, "relu6", 0.5)
    named = {"depthwise_code": first["code"], "depthwise_scalars": first["scalars"]}
    named |= {
        "weight": torch.randn(channels, outputs, 1, 1).half().transpose(0, 1),
        "bias": torch.randn(outputs).half(),
    }
    named |= epilogues.fused(torch.float16, residual, dice.choice(["none", "relu"]))
    tile = drawn_tile(dice, layers)
    with planning_with(separable_tiles, "best", lambda *_: tile), shaders() as ran:
        check("_separable_conv2d", wider[:, -channels:], taps, first_bias, stride, padding, **named)
    assert "separable_coopmat_f16" in ran, tile


@pytest.mark.no_device
def test_one_launch_is_chosen_where_it_was_measured_to_win():
    narrow, wide = Layers((3, 3), (1, 1), 144, 24), Layers((3, 3), (1, 1), 960, 320)
    assert all(separable_tiles.wins(narrow, (batch, 56, 56), _H100) for batch in (1, 8, 64))
    assert separable_tiles.wins(wide, (1, 7, 7), _H100) and not separable_tiles.wins(wide, (64, 7, 7), _H100)
    assert not separable_tiles.wins(narrow, (1, 56, 56), dataclasses.replace(_H100, float16_fragment=None))
