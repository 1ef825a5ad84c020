"""Pointwise operators join the GEMM after them, and a gate joins the matmul that makes both its halves."""

import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, randomised, to
from support import DEVICE, first_and_exhaustive, limits
from torch import nn

import torch_vkops
from torch_vkops.compiler.passes import gates
from torch_vkops.execution import precision


class Layer(nn.Module):
    def __init__(self, function, channels=8, outputs=12):
        super().__init__()
        self.function, self.norm, self.conv = function, nn.BatchNorm2d(channels), nn.Conv2d(channels, outputs, 1)
        self.linear = nn.Linear(8, 24)
        randomised(self)

    def forward(self, *args):
        return self.function(self, *args)


def image(channels=8, batch=2, side=5):
    return torch.randn(batch, channels, side, 3).contiguous(memory_format=torch.channels_last)


STEPS = [
    lambda self, x, gate: self.norm(x),
    lambda self, x, gate: x * gate,
    lambda self, x, gate: x.relu(),
    lambda self, x, gate: F.silu(x),
    lambda self, x, gate: x + 0.5,
]


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(24), 4))
def test_a_drawn_chain_is_a_prologue(example, seed):
    dice = random.Random(f"{seed} {example}")
    steps, channels, batch = dice.sample(STEPS, 2), dice.choice([4, 24, 72]), dice.choice([1, 3])

    def function(self, x, gate):
        for step in steps:
            x = step(self, x, gate)
        return self.conv(x).relu()

    gate = torch.randn(dice.choice([(batch, channels, 1, 1), (channels, 1, 1), (5, 3)]))
    model, compiler = Layer(function, channels, dice.choice([5, 40])), dice.choice([dynamo, torch_vkops.compile])
    names = launches(model, image(channels, batch), gate, compiler=compiler)
    assert names.count("pointwise") <= (limits().push_bytes < 256)


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(16), 3))
def test_a_drawn_chain_is_a_linear_layers_prologue(example, seed):
    dice = random.Random(f"{seed} {example}")
    steps, rows = [STEPS[1], dice.choice(STEPS[2:])], dice.choice([(7,), (3, 5), (2, 1, 3)])
    dice.shuffle(steps)

    def function(self, x, gate):
        for step in steps:
            x = step(self, x, gate)
        return self.linear(x).relu()

    gate = torch.randn([dice.choice([1, size]) for size in rows[:-1]] + dice.choice([[1, 8], [rows[-1], 1]]))
    names = launches(Layer(function), torch.randn(*rows, 8), gate, compiler=dice.choice([dynamo, torch_vkops.compile]))
    assert len(names) <= 1 + 2 * (limits().push_bytes < 256)


def test_a_linear_layers_prologue_with_changing_sizes():
    model = Layer(lambda self, x: self.linear(F.silu(x)))
    inputs = [torch.randn(2, length, 8) for length in (5, 7, 3, 9, 6)]
    expected, compiled = list(map(model, inputs)), dynamo(model.to(DEVICE), (), dynamic=True)
    for x, result in zip(to(DEVICE, inputs), expected, strict=True):
        with torch_vkops.profile() as profile:
            actual = compiled(x)
        assert_close(actual, result)
    assert len(profile.kernels) == 1


@pytest.mark.parametrize("channels", [12, 64, 1028], ids=["part_of_a_chunk", "whole_steps", "deep"])
@pytest.mark.parametrize("linear", [False, True], ids=["conv", "linear"])
def test_a_prologue_at_high_precision(linear, channels):
    """On bf16 cooperative matrices, the loader splits the prologue's results. The shift must not reach past k."""
    x, scale, weight = image(channels, 3, 17), torch.randn(channels, 1, 1), torch.randn(40, channels, 1, 1)
    if linear:
        x, scale, weight = x.movedim(1, -1), scale.flatten(), weight.flatten(1)
    multiply = F.linear if linear else F.conv2d

    def function(x, scale, weight):
        return multiply((x * scale).exp2(), weight)

    inputs = to(DEVICE, (x, scale / 4, weight))
    with precision.high():
        compiled = torch_vkops.compile(function, inputs)
        with torch_vkops.profile() as profile:
            actual = compiled(*inputs).cpu()
    names = [kernel.name for kernel in profile.kernels]
    assert "pointwise" not in names and ("gemm_coopmat_split" in names) == bool(limits().bfloat16_fragment)
    error = actual - function(x.double(), scale.double() / 4, weight.double())
    assert (error.abs() <= 5e-5 * function(x, scale / 4, weight.abs())).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.linear(y := x.relu())[..., :8] + y,
        lambda self, x: (y := x.relu().view(8, 8)) @ y,
        lambda self, x: self.linear((x.relu(), x.add_(1))[0]),
        lambda self, x: self.linear(x[0, 0].relu()),
        lambda self, x: self.linear(x.view(8, 8).t().relu()),
        lambda self, x: x.relu() @ x.mT,
    ],
)
def test_what_a_matmuls_loader_cannot_do_stays_right(function):
    assert len(launches(Layer(function), torch.randn(2, 4, 8))) > 1


@both
def test_a_batch_norm_and_its_activation_join_unless_skipped(compiler):
    model = Layer(lambda self, x: self.conv(self.norm(x).relu_()))
    assert "pointwise" not in launches(model, image(), compiler=compiler)
    assert "pointwise" in launches(model, image(), compiler=compiler, options={"skip": ["prologues"]})


@pytest.mark.parametrize(
    "function",
    [lambda self, x: self.conv(self.norm(x).relu()), lambda self, x: self.norm(self.conv(x).relu())],
    ids=["prologue", "epilogue"],
)
def test_explain_has_no_note_about_a_batch_norm_that_joined(function, capsys):
    torch_vkops.explain(dynamo(Layer(function, outputs=8).to(DEVICE), ()), image().to(DEVICE))
    assert "Not fused" not in capsys.readouterr().out


def test_in_fp16_with_changing_sizes_and_statistics():
    model = Layer(lambda self, x: self.conv(self.norm(x).relu())).half().to(DEVICE)
    compiled = dynamo(model, (), dynamic=True)
    for side in (5, 7, 4, 9, 6):
        x = image(side=side).half().to(DEVICE)
        model.norm.running_mean.add_(0.25)
        compiled(x)
        with torch_vkops.profile() as profile:
            actual = compiled(x)
        torch.testing.assert_close(actual.cpu(), model(x).cpu(), rtol=2e-3, atol=2e-3)
        assert len(profile.kernels) == 1


def test_a_batch_norm_joins_an_epilogue():
    assert "pointwise" not in launches(Layer(lambda self, x: self.norm(self.conv(x).relu()), outputs=8), image())


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: self.conv(y := x.relu()) + y,
        lambda self, x: (self.conv(y := x.relu()), y),
        lambda self, x: self.conv((x.relu(), x.add_(1))[0]),
        lambda self, x: self.conv((x + x.flip(2)).relu()),
        lambda self, x: self.conv(x.half().cumsum(2).float()),
        lambda self, x: self.conv(x.contiguous().cumsum(2).relu()),
        lambda self, x: F.conv2d(x + 1, self.conv.weight, padding=1),
    ],
)
def test_what_the_loader_cannot_do_stays_right(function):
    assert len(launches(Layer(function, outputs=8), image().round())) > 1


def geglu(self, x):
    hidden, gate = self.linear(x).chunk(2, -1)
    return hidden * F.gelu(gate)


@both
def test_a_gate_joins_the_halves_of_a_large_matmul(compiler, monkeypatch):
    model, x = Layer(geglu), torch.randn(2, 5, 8)
    assert "pointwise" in launches(model, x, compiler=compiler)
    monkeypatch.setattr(gates, "_LEAST_BYTES", 0)
    assert [name[:3] for name in launches(model, x, compiler=compiler)] == ["gem", "gem"]
    assert "pointwise" in launches(model, x, compiler=compiler, options={"skip": ["gates"]})


def test_a_gate_with_changing_sizes(monkeypatch):
    monkeypatch.setattr(gates, "_LEAST_BYTES", 0)
    model, inputs = Layer(geglu), [torch.randn(2, length, 8) for length in (5, 7, 3)]
    expected = list(map(model, inputs))
    assert_close(list(map(dynamo(model.to(DEVICE), (), dynamic=True), to(DEVICE, inputs))), expected)
