"""Norms keep a channels-last layout, and they and reductions take the pointwise chain after them as an epilogue."""

import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, to
from support import DEVICE, first_and_exhaustive
from torch import nn

import torch_vkops


@both
@pytest.mark.parametrize("norm", [nn.GroupNorm(4, 24), nn.InstanceNorm2d(24, affine=True)], ids=["group", "instance"])
def test_a_norm_between_convolutions_stays_channels_last(norm, compiler):
    model = nn.Sequential(nn.Conv2d(8, 24, 3), norm, nn.Conv2d(24, 8, 3), nn.GroupNorm(2, 8))
    names = launches(model, torch.randn(2, 8, 9, 7), compiler=compiler)
    assert names.count("group_norm") == 2 and "copy" not in names[1:-1]


PRODUCERS = [
    lambda x: F.layer_norm(x, (8,)),
    lambda x: F.group_norm(x.permute(0, 3, 1, 2), 4),
    lambda x: x.mean((1, 2)),
    lambda x: F.rms_norm(x, (8,), eps=1e-5),
    lambda x: F.group_norm(x, 3),
    lambda x: x.sum(-1, keepdim=True),
    lambda x: x.amax(0),
    lambda x: x.var(1, correction=0),
    lambda x: x.std(),
    lambda x: torch.linalg.vector_norm(x, dim=2),
    lambda x: x.logsumexp(3),
]
# Each takes the value so far, and an operand that broadcasts to it.
STEPS = [
    torch.add,
    lambda y, operand: y * operand + 1,
    lambda y, operand: torch.where(y > 0, y, y * operand),
    lambda y, operand: F.silu(y - operand),
    lambda y, operand: (y * y + 1).rsqrt() - operand,
]


class Chain(nn.Module):
    def __init__(self, producer, steps):
        super().__init__()
        self.producer, self.steps = producer, steps

    def forward(self, x, *operands):
        y = self.producer(x)
        for step, operand in zip(self.steps, operands, strict=True):
            y = step(y, operand)
        return y


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(4 * len(PRODUCERS)), 6))
def test_a_drawn_chain_becomes_the_epilogue(example, seed, capsys):
    dice = random.Random(f"{seed} {example}")
    model = Chain(PRODUCERS[example % len(PRODUCERS)], dice.sample(STEPS, dice.randint(1, 2)))
    x = torch.randn(2, 6, dice.choice([4, 5]), 8)
    operands = [torch.randn([dice.choice([1, size]) for size in model.producer(x).shape]) for _ in model.steps]
    compiled = dice.choice([dynamo, torch_vkops.compile])(model, inputs := to(DEVICE, (x, *operands)))
    assert_close(compiled(*inputs), model(x, *operands))
    torch_vkops.explain(compiled, *inputs)
    # One node computes it all, though a device with few push constants may need several launches for that.
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    assert len({row.split("|")[1] for row in rows}) == 1


def test_a_modulated_layer_norm_is_one_launch():
    x, terms = torch.randn(2, 5, 8), torch.randn(2, 2, 1, 8)
    assert launches(lambda x, terms: F.layer_norm(x, (8,)) * terms[0] + terms[1], x, terms) == ["normalize"]


@pytest.mark.parametrize("producer", PRODUCERS[:3], ids=["layer", "group", "mean"])
def test_epilogues_take_any_size_and_change_the_dtype(producer):
    def function(x):
        return F.silu(producer(x)).float()

    compiled = dynamo(function, (), dynamic=True)
    for batch, side in ((2, 5), (3, 7), (5, 9), (4, 30)):
        x = torch.randn(batch, side, side + 1, 8).half()
        with torch_vkops.profile() as profile:
            actual = compiled(x.to(DEVICE))
        torch.testing.assert_close(actual.cpu(), function(x.float()), rtol=2e-3, atol=2e-3, check_stride=True)
        assert "pointwise" not in [kernel.name for kernel in profile.kernels]
