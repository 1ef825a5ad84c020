"""Poolings and transposed convolutions take an epilogue, and write into their slice of a `cat`."""

import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, randomised, to
from support import DEVICE, first_and_exhaustive, guarded
from test_passes import Module, conv, image, others
from torch import nn

import torch_vkops
from torch_vkops.ops.conv.conv_transpose import conv_transpose2d
from torch_vkops.ops.spatial import pool

STEPS = [
    lambda self, x: self.norm(x),
    lambda self, x: x.relu(),
    lambda self, x: x * self.norm.weight[:, None, None],
    lambda self, x: F.silu(x),
]
PRODUCERS = [
    lambda dice: nn.MaxPool2d(dice.choice([2, 3, 5]), dice.choice([1, 2]), 1, ceil_mode=dice.random() < 0.5),
    lambda dice: nn.ConvTranspose2d(8, 8, dice.choice([2, 3]), 2, dice.choice([0, 1]), groups=dice.choice([1, 2])),
    lambda dice: nn.AvgPool2d(dice.choice([2, 3]), dice.choice([1, 2]), 1, count_include_pad=dice.random() < 0.5),
]


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(24), 3))
def test_a_drawn_producer_fills_its_slice_through_an_epilogue(example, seed):
    dice = random.Random(f"{seed} {example}")
    step, other, side = *dice.sample(STEPS, 2), dice.choice([1, -1])

    def forward(self, x):
        return torch.cat([step(self, self.first(x)), other(self, self.second(x))][::side], 1)

    first, second = (PRODUCERS[example % 3](random.Random(f"{seed} {example}")) for _ in range(2))
    model = randomised(Module(forward, first=first, second=second, norm=nn.BatchNorm2d(8)))
    compiler = dice.choice([dynamo, torch_vkops.compile])
    names = launches(model, image(), compiler=compiler, options={"skip": "repeats"})
    assert others(names) == [("pool_small", "interleave")[example % 3 == 1]] * 2


@both
def test_poolings_read_and_write_slices_of_one_cat(compiler):
    def forward(self, x):
        parts = [self.first(x)]
        for _ in range(2):
            parts.append(F.max_pool2d(parts[-1], 5, 1, 2))
        return self.last(torch.cat(parts, 1))

    model = Module(forward, first=conv(), last=nn.Conv2d(24, 8, 1))
    assert others(launches(model, image(), compiler=compiler)) == ["pool_small"] * 2


def test_a_u_net_copies_nothing():
    def forward(self, x):
        skip = self.first(x).relu()
        return self.last(torch.cat([self.up(F.avg_pool2d(skip, 2)).relu(), skip], 1))

    model = Module(forward, first=conv(), up=nn.ConvTranspose2d(8, 4, 2, 2), last=nn.Conv2d(12, 8, 1))
    assert others(launches(model, image())) == ["pool_small", "interleave"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(("dtype", "result"), [(torch.half, torch.float), (torch.float, torch.half)], ids=str)
def test_epilogues_with_operands_a_cast_and_changing_sizes(dtype, result, layout):
    def function(x, weight, gate):
        larger = (F.conv_transpose2d(x, weight, stride=2) * gate).to(result)
        return larger, (F.max_pool2d(x, 3, 1, 1) + x).to(result)

    compiled, weight = dynamo(function, (), dynamic=True), torch.randint(-2, 3, (8, 8, 2, 2)).to(dtype)
    for side in (4, 12):
        x = torch.randint(-2, 3, (2, 8, 3, side)).to(dtype).contiguous(memory_format=layout)
        inputs = x, weight, torch.randint(-2, 3, (8, 1, 1)).to(dtype)
        assert_close(compiled(*to(DEVICE, inputs)), function(*inputs))


def test_a_wide_pooling_leaves_its_chain_to_a_prologue():
    model = Module(lambda self, x: self.last(F.avg_pool2d(x, 6, 1, 2).relu()), last=nn.Conv2d(8, 8, 1))
    assert others(launches(model, image())) == ["pool"]


@pytest.mark.parametrize("part", [lambda x: x[:, 3:11], lambda x: x[:, ::2]], ids=["slice", "alternate"])
@pytest.mark.parametrize(
    ("operator", "arguments"),
    [
        (pool.max_pool2d, [[3], [2], [1], [1], False]),
        (pool.avg_pool2d, [[6], [1], [2], False, True, None]),
        (conv_transpose2d, [torch.ones(8, 8, 2, 2), None, [2], [0], [0], 1, [1]]),
    ],
    ids=["small", "wide", "transposed"],
)
def test_a_result_may_have_any_strides(operator, arguments, part):
    expected = operator(x := image(), *arguments)
    whole = torch.cat([expected, expected], 1).zero_()
    with guarded():
        operator.into(part(actual := whole.to(DEVICE)), *to(DEVICE, (x, *arguments)))
        part(whole).copy_(expected)
        assert_close(actual, whole)
