"""A depthwise convolution joins the 1x1 convolution after it."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import dynamo, launches
from support import DEVICE, first_and_exhaustive, limits
from test_passes import Module, image
from torch import nn

import torch_vkops
from torch_vkops.compiler.passes import separable


def block(function, channels=8, outputs=8, size=3, stride=1):
    depthwise = nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels)
    return Module(function, depthwise=depthwise, norm=nn.BatchNorm2d(channels), conv=nn.Conv2d(channels, outputs, 1))


def plain(self, x):
    return self.conv(F.relu6(self.norm(self.depthwise(x))))


def with_residual(self, x):
    return x + plain(self, x)


def joined(self, x):
    y = self.conv(F.hardswish(self.depthwise(x)) * 0.5).relu()
    return torch.cat([y + 1, self.conv(self.depthwise(x.flip(2)))], 1).flip(3)


def fused_launches(compiled, model, x):
    """Compares a compiled fp16 model with its fp32 copy on the CPU, and counts the fused launches of a call."""
    compiled(x.to(DEVICE))
    with torch_vkops.profile() as profile:
        actual = compiled(x.to(DEVICE))
    expected = copy.deepcopy(model).cpu().float()(x.float())
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=5e-3, atol=5e-3)
    assert actual.stride() == expected.stride()
    return sum(kernel.name.startswith("separable") for kernel in profile.kernels)


@pytest.fixture
def on_any_device(monkeypatch):
    """Has the pass fuse whatever it may. The operator then plans two launches where it has no shader."""
    monkeypatch.setattr(separable, "_why_slower", lambda *_: "")


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(18), 3))
def test_a_drawn_block_is_one_launch(example, seed, on_any_device):
    dice = random.Random(f"{seed} {example}")
    function, channels = (plain, with_residual, joined)[example % 3], dice.choice([8, 24, 40])
    outputs, stride = (channels, 1) if function is with_residual else (dice.choice([4, 20]), dice.randint(1, 2))
    model = block(function, channels, outputs, dice.choice([3, 5]), stride).half().to(DEVICE)
    x = image(channels).half()
    compiled = dice.choice([dynamo, torch_vkops.compile])(model, (x.to(DEVICE),))
    expected = (2 if function is joined else 1) if limits().float16_fragment else 0
    assert fused_launches(compiled, model, x) == expected


def test_with_changing_sizes_and_weights(on_any_device):
    model = block(with_residual).half().to(DEVICE)
    compiled = dynamo(model, (), dynamic=True)
    for side in (5, 7, 4, 9, 6):
        model.conv.weight.mul_(-1)
        model.norm.running_mean.add_(0.25)
        x = torch.randn(2, 8, side, 3).half().contiguous(memory_format=torch.channels_last)
        assert fused_launches(compiled, model, x) == bool(limits().float16_fragment)


def test_it_needs_cooperative_matrices_and_can_be_skipped(capsys):
    model, x = block(with_residual).half().to(DEVICE), image().half()
    torch_vkops.explain(dynamo(model, ()), x.to(DEVICE))
    assert ("needs fp16 and cooperative matrices" in capsys.readouterr().out) != bool(limits().float16_fragment)
    assert fused_launches(dynamo(model, ()), model, x) == bool(limits().float16_fragment)
    assert fused_launches(dynamo(model, (), options={"skip": ["separable"]}), model, x) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.conv(y := self.depthwise(x)) + y,
        lambda self, x: (self.conv(y := self.depthwise(x)), y),
        lambda self, x: self.conv((self.depthwise(x), x.add_(1))[0]),
        lambda self, x: self.conv(self.depthwise(x) + x),
        lambda self, x: self.conv(F.conv2d(x, self.depthwise.weight, None, 1, 2, 2, 8)),
    ],
    ids=["residual", "returned", "written", "operand", "dilated"],
)
def test_what_cannot_be_fused_stays_right(function, on_any_device):
    assert len(launches(block(function), image())) > 1
