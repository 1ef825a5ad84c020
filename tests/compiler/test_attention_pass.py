"""Attention that a model spells out becomes one launch, with eager mode's values."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, to
from support import DEVICE, first_and_exhaustive, label
from torch import nn

import torch_vkops

HEADS, HEAD = 4, 8
WIDTH = HEADS * HEAD
LOWEST = torch.finfo(torch.float32).min

# Each is a line of `forward`. `hidden` is a (batch, 1, 1, length) of bool, and `self.bias` a (heads, 1, 1).
KEYS = ["", "k, v = (t[:, :2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for t in (k, v))", "v = v[..., :4]"]
SCORES = [
    "s = q @ k.mT",
    "s = (q * 0.3) @ (k / 2).transpose(2, 3)",
    "s = torch.einsum('bhid,bhjd->bhij', q, k)",
    "s = torch.baddbmm(q.new_empty(1), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=0.5).unflatten(0, (-1, 4))",
]
STEPS = [
    "s = s / math.sqrt(8)",
    "s = s / torch.full([], 3.0, device=x.device)",
    "s = s + self.bias * x[0, :, 0]",
    "s += hidden * -1e4",
    "s = (s.unflatten(1, (2, 2)) + self.bias[:2, None] * x[0, :, 1:2] * x[0, :, 2]).flatten(1, 2)",
]
FILLS = ["", "s = s.masked_fill(hidden, -math.inf)", "s.masked_fill_(hidden, -1e12)", f"s = s.where(~hidden, {LOWEST})"]
SOFTMAXES = ["p = s.softmax(-1)", "p = F.dropout(F.softmax(s, 3, dtype=torch.float32).to(q.dtype), 0.1, self.training)"]
RESULTS = ["y = p @ v", "y = torch.einsum('bhij,bhjd->bhid', p, v)"]


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.bias = nn.Linear(WIDTH, 3 * WIDTH), nn.Parameter(torch.randn(HEADS, 1, 1))


def build(*lines):
    first = f"q, k, v = self.project(x).unflatten(2, (3, {HEADS}, {HEAD})).permute(2, 0, 3, 1, 4)"
    lines = first, *filter(None, lines), "return y.transpose(1, 2).flatten(2) * 2"
    source = "def forward(self, x, hidden):\n" + "".join(f"    {line}\n" for line in lines)
    names = {"torch": torch, "F": F, "math": math, "__name__": __name__}
    exec(compile(source, __file__, "exec"), names)
    return type("Drawn", (Base,), {"forward": names["forward"], "source": source})().eval()


def inputs(length=6, batch=3):
    return torch.randn(batch, length, WIDTH), torch.arange(length) > torch.randint(length, (batch, 1, 1, 1))


def draw(dice):
    steps = [*dice.sample(STEPS, dice.randint(0, 2)), dice.choice(FILLS)]
    dice.shuffle(steps)
    return build(dice.choice(KEYS), dice.choice(SCORES), *steps, dice.choice(SOFTMAXES), dice.choice(RESULTS))


def is_fused(names):
    return any(name.startswith("attention") for name in names) and "softmax" not in names


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(40), 6))
def test_drawn_attention_is_fused_and_copies_nothing(example, seed):
    model = draw(random.Random(f"{seed} {example}"))
    names = launches(model, *inputs(), compiler=(dynamo, torch_vkops.compile)[example % 2])
    assert is_fused(names), model.source
    if "expand" not in model.source or "einsum" not in model.source:  # its permutes hide that heads are repeated
        assert "copy" not in names, model.source


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(12), 1))
def test_drawn_attention_takes_any_size(example, seed):
    model = draw(random.Random(f"dynamic {seed} {example}"))
    compiled = dynamo(copy.deepcopy(model).to(DEVICE), (), dynamic=True)
    for given in (inputs(6, 3), inputs(9, 2), inputs(11, 5)):
        with torch_vkops.profile() as profile:
            assert_close(compiled(*to(DEVICE, given)), model(*given))
        assert is_fused([kernel.name for kernel in profile.kernels]), model.source


@pytest.mark.parametrize(
    ("masking", "dtype"),
    [
        ("s = s + torch.where(hidden, -math.inf, 0.0)", torch.float32),
        ("s = s.masked_fill(hidden, -math.inf)", torch.float32),
        ("s = s.masked_fill(hidden, -20.0)", torch.float32),
        ("s = s + hidden.half() * -65504", torch.float16),
    ],
    ids=lambda item: item if isinstance(item, str) else label(item),
)
def test_hidden_rows_and_hidden_nans_are_as_in_eager_mode(masking, dtype):
    model = build("k = k * x[:, None, :, :1].sqrt()", SCORES[0], masking, SOFTMAXES[0], RESULTS[0]).to(dtype)
    x, hidden = inputs()
    x, hidden[0], hidden[1, ..., -1] = x.abs().to(dtype), True, True
    x[1, -1, 0] = -1
    expected, compiled = model(x, hidden), dynamo(model.to(DEVICE), ())
    with torch_vkops.profile() as profile:
        actual = compiled(*to(DEVICE, (x, hidden))).cpu()
    assert is_fused([kernel.name for kernel in profile.kernels])
    torch.testing.assert_close(actual, expected, equal_nan=True, rtol=0, atol=5e-3)


@pytest.mark.parametrize(
    "lines",
    [
        ("p = s.softmax(-2)", "y = p @ v"),
        ("p = s.tanh().softmax(-1)", "y = p @ v"),
        ("p = s.softmax(-1)", "y = p @ v + p[..., :1]"),
        ("p = (s.masked_fill(hidden, -5.0) + self.bias).softmax(-1)", "y = p @ v"),
        ("q.mul_(2)", "y = s.softmax(-1) @ v + q"),
    ],
    ids=["columns", "capped", "weights_needed", "small_fill", "written"],
)
def test_other_softmaxes_stay_and_are_explained(lines, capsys):
    model, given = build(SCORES[0], *lines), inputs()
    expected, compiled = model(*given), dynamo(model.to(DEVICE), ())
    assert_close(compiled(*to(DEVICE, given)), expected)
    torch_vkops.explain(compiled, *to(DEVICE, given))
    assert "softmax: not fused as attention" in capsys.readouterr().out


def test_the_pass_can_be_skipped():
    assert "softmax" in launches(build(SCORES[0], SOFTMAXES[0], RESULTS[0]), *inputs(), options={"skip": "attention"})


@both
def test_a_returned_result_has_eager_strides(compiler):
    class Returned(nn.Module):
        def forward(self, x):
            return (x @ x.mT).softmax(-1) @ x

    x = torch.randn(2, 6, 4, 8).transpose(1, 2)
    actual = compiler(Returned(), (x.to(DEVICE),))(x.to(DEVICE))
    torch.testing.assert_close(actual.cpu(), Returned()(x), check_stride=True)


class Windows(Base):
    """As Swin computes it: a constant bias, and a mask for each window that is built by writes."""

    def forward(self, x):
        q, k, v = self.project(x).unflatten(2, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        regions = x.new_zeros((2, 6))
        regions[0, 2:], regions[1, :3] = 1, 2
        mask = (regions[:, None] != regions[..., None]) * -100.0
        scores = (q * 0.3) @ k.mT + self.bias * self.project.bias[:6]
        scores = (scores.view(-1, 2, HEADS, 6, 6) + mask[None, :, None]).view(-1, HEADS, 6, 6)
        return self.project((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


@both
def test_constant_masks_are_added_once(compiler):
    names = launches(Windows(), torch.randn(6, 6, WIDTH), compiler=compiler)
    assert is_fused(names) and all(name.startswith(("gemm", "attention")) for name in names)


@pytest.mark.parametrize("skip", [(), ("constant_writes",), ("constants",)], ids=str)
def test_only_writes_of_constants_that_nothing_sees_are_folded(skip):
    def function(x):
        folded, seen, varying = x.new_ones(4), x.new_zeros(4), x.new_zeros(4)
        folded[1:3] = 5
        folded[2:] *= 2
        before = x + seen
        seen[0] = 1
        varying[1] = x[0]
        return before * folded + seen + varying

    assert launches(function, torch.randn(4), options={"skip": skip})
