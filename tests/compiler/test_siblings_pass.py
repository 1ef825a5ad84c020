"""Repeated values are computed once, and GEMMs that share an input become one."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, to
from support import DEVICE, first_and_exhaustive
from torch import nn

import torch_vkops

SOURCES = [lambda x: x, F.silu, lambda x: (x * 2).tanh()]


def gemms(names):
    return sum(name.startswith(("gemm", "gemv", "few_rows")) and name != "gemm_reduce" for name in names)


class Siblings(nn.Module):
    def __init__(self, layers, read, source=SOURCES[0]):
        super().__init__()
        self.layers, self.read, self.source = nn.ModuleList(layers), read, source

    def forward(self, x):
        return self.read(*[layer(self.source(x)) for layer in self.layers])


def attend(*projections):
    return F.scaled_dot_product_attention(*(p.unflatten(2, (2, -1)).transpose(1, 2) for p in projections))


def cropped(*results):
    """Reads each result through a view that no epilogue can pass."""
    return [result[:, 1:] * 2 for result in results]


def linears(*widths):
    return [nn.Linear(16, width) for width in widths]


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(16), 4))
def test_drawn_siblings_are_one_gemm(example, seed):
    dice = random.Random(f"{seed} {example}")
    widths, read = dice.choices([4, 8, 24], k=dice.randint(2, 4)), cropped
    if example % 4 < 2:
        widths, read = dice.choice([(widths, read), ([16, 16, 8], attend)])
        layers, x = [nn.Linear(16, n, bias=dice.random() < 0.6) for n in widths], torch.randn(2, 5, 16)
    else:
        layers = [nn.Conv2d(16, n, 1, bias=dice.random() < 0.6) for n in widths]
        x = torch.randn(2, 16, 3, 5).contiguous(memory_format=torch.channels_last)
    source = dice.choice(SOURCES)
    names = launches(
        Siblings(layers, read, source),
        x,
        compiler=(dynamo, torch_vkops.compile)[example % 2],
        options={"skip": ["prologues"]},
    )
    assert gemms(names) == 1 and "copy" not in names
    assert names.count("pointwise") == (source is not SOURCES[0]) + (len(widths) if read is cropped else 0)


@both
@pytest.mark.parametrize("scale", [None, 0.75])
def test_scaled_queries_and_keys_merge_too(compiler, scale):
    def read(q, k, v):
        q, k, v = (p.unflatten(2, (2, -1)).transpose(1, 2) for p in (q * 0.25, k, v))
        return F.scaled_dot_product_attention(q, k / 0.5, v, scale=scale)

    names = launches(Siblings(linears(16, 16, 16), read), torch.randn(2, 5, 16), compiler=compiler)
    assert gemms(names) == 1 and "pointwise" not in names


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(y := x * 2, x, y),
        lambda x: F.scaled_dot_product_attention((y := x * 2).view(x.shape), x, x) + y,
        lambda x: F.scaled_dot_product_attention(x * 2, x.add_(1), x),
    ],
)
def test_a_factor_stays_outside_an_attention_that_does_not_own_it(function):
    assert "pointwise" in launches(function, torch.randn(2, 2, 5, 8))


@both
def test_a_factor_that_is_written_to_is_no_constant(compiler):
    def function(x):
        factor = torch.full((), 2.0, device=x.device)
        factor.view(1).mul_(x[0, 0, 0, :1])
        return F.scaled_dot_product_attention(x * factor, x, x)

    launches(function, torch.randn(2, 2, 5, 8), compiler=compiler)


def test_merged_weights_follow_changes_and_any_length():
    model = Siblings(linears(16, 16, 16), attend)
    moved = copy.deepcopy(model).to(DEVICE)
    compiled = dynamo(moved, (), dynamic=True)
    for length in (5, 7, 12):
        x = torch.randn(2, length, 16)
        assert_close(compiled(x.to(DEVICE)), model(x))
        with torch_vkops.profile() as profile:
            compiled(x.to(DEVICE))
        assert gemms(kernel.name for kernel in profile.kernels) == 1
        for each in (model, moved):
            each.layers[1].weight.mul_(2)


@pytest.mark.parametrize(
    ("layers", "read", "reason"),
    [
        (lambda: linears(8, 8), lambda a, b: (a, b), "its result is returned"),
        (lambda: linears(6, 6), cropped, "would not be aligned"),
        (lambda: linears(8, 8), lambda a, b: (a.softmax(1), b.softmax(1)), "would have to copy"),
        (lambda: linears(8, 8), lambda a, b: cropped(a.view(-1, 4), b.view(-1, 4)), "would have to copy"),
        (lambda: linears(8, 8), lambda a, b: torch.cat([a, b], 1), "would have to copy"),
        (lambda: linears(1 << 17, 8), lambda a, b: cropped(a[:, :4], b), "its weights are large"),
    ],
    ids=["returned", "unaligned", "softmax", "reshaped", "joined", "large"],
)
def test_what_is_not_worth_merging_is_explained(layers, read, reason, capsys):
    model, x = Siblings(layers(), read), torch.randn(3, 16)
    expected, compiled = model(x), dynamo(model.to(DEVICE), ())
    assert_close(compiled(x.to(DEVICE)), expected)
    torch_vkops.explain(compiled, x.to(DEVICE))
    assert reason in capsys.readouterr().out


def test_equal_activations_merge_too():
    model = Siblings(linears(8, 24), lambda a, b: cropped(a.relu(), b.relu()))
    assert gemms(launches(model, torch.randn(2, 5, 16))) == 1


def test_an_epilogue_is_kept_and_the_passes_can_be_skipped():
    x = torch.randn(2, 5, 16)
    assert "pointwise" not in launches(Siblings(linears(8, 8), lambda a, b: a.relu() + b), x)
    for name in ("siblings", "repeats"):
        assert gemms(launches(Siblings(linears(16, 16, 16), attend, F.silu), x, options={"skip": name})) == 3


@both
def test_repeats_that_can_be_told_apart_stay_apart(compiler):
    class Repeats(nn.Module):
        def forward(self, x):
            written, kept = x.cumsum(0), x.cumsum(0)
            written[0] = 7
            before = x.sum(0)
            x.add_(1)
            return written + kept, before - x.sum(0), kept.flip(0), kept.flip(0)

    x = torch.randn(3, 4)
    actual = compiler(Repeats(), to(DEVICE, (x,)))(*to(DEVICE, (x,)))
    assert_close(actual, Repeats()(x))
    assert actual[2].untyped_storage() is not actual[3].untyped_storage()


def test_a_repeat_that_fuses_into_its_reader_is_not_stored():
    assert launches(lambda x: ((x * 2).sin().sum(0), (x * 2).cos().sum(1)), torch.randn(3, 4)).count("pointwise") == 2
