"""Pads, rolls, permutes, shuffles and upsampling that are dropped, merged or folded into a convolution."""

import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, launches, places
from support import DEVICE, first_and_exhaustive
from test_passes import Module, conv, image, others
from torch import nn

import torch_vkops

MOVERS = ("cat", "copy", "gather", "pad", "resize")


def movers(model, *args, **settings):
    return [name for name in launches(model, *args, **settings) if name in MOVERS]


def test_what_moves_nothing_is_dropped():
    def function(x):
        return torch.cat([F.pad(x, (0, 0, 0, 0)).roll(0, 1)]).cumsum(0)

    assert movers(function, torch.randn(3, 4)) == []
    assert movers(function, torch.randn(3, 4), options={"skip": "movements"})


def test_a_result_or_a_written_tensor_stays_a_copy():
    def function(x):
        written = x.roll(0, 1)
        written[0] += 1
        return F.pad(x, (0, 0)), written * x

    x = image().to(DEVICE)
    actual = torch_vkops.compile(function, (x,))(x)
    assert_close(actual, function(x.cpu()))
    assert actual[0].untyped_storage() is not x.untyped_storage()


@pytest.mark.parametrize(
    ("amounts", "filler", "left"), [((2, 2, 1, 1), 0, []), ((1, 1), 0, []), ((0, 1), 0, ["pad"]), ((1, 1), 2, ["pad"])]
)
def test_zero_padding_becomes_the_convolutions_own(amounts, filler, left):
    model = Module(lambda self, x: self.conv(F.pad(x, amounts, value=filler)), conv=conv())
    assert others(launches(model, image())) == left


@pytest.mark.parametrize(
    "case",
    first_and_exhaustive(
        [
            ((2, 2), 3, 1, "nearest", True),
            ((1.5, 2), 3, 1, "nearest", False),
            ((3, 1), (3, 2), (0, 1), "nearest-exact", True),
            ((4, 2), (1, 5), (0, 4), "nearest", True),
            ((2, 2), 3, 3, "nearest", False),
            ((2, 2), 3, 1, "bilinear", False),
        ],
        2,
    ),
)
def test_nearest_upsampling_folds_into_a_convolution(case):
    factors, window, padding, mode, folds = case
    layers = nn.Upsample(scale_factor=factors, mode=mode), nn.Conv2d(128, 4, window, padding=padding)
    assert ("resize" not in launches(nn.Sequential(*layers), image(128)[:, :, :3, :2])) == folds


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format], ids=str)
def test_nearest_upsampling_writes_into_its_slice_of_a_cat(memory_format):
    def function(small, large):
        return torch.cat([F.interpolate(small, scale_factor=(2, 3)), large * 2], 1).relu()

    small, large = (torch.randn(2, 8, *sides).contiguous(memory_format=memory_format) for sides in ((3, 2), (6, 6)))
    assert movers(function, small, large) == ["copy"]


def test_a_transpose_that_moves_nothing_does_not_keep_a_residual_from_its_matmul():
    model = Module(lambda self, x: self.layer(x).transpose(0, 1) + x.view(4, 1, 8), layer=nn.Linear(8, 8))
    assert others(launches(model, torch.randn(1, 4, 8))) == []


def test_a_channel_shuffle_keeps_the_image_channels_last():
    def forward(self, x):
        y = self.first(x).view(2, 2, 4, 6, 6).transpose(1, 2).contiguous().view(2, 8, 6, 6)
        return self.second(y).sum((2, 3))

    assert movers(Module(forward, first=conv(), second=nn.Conv2d(8, 8, 3, groups=8)), image()) == ["copy"]


def windowed():
    """Two blocks that mix the pixels of each 2 x 2 window, the second after a shift, and then a merge of patches."""

    def forward(self, x):
        for shift in (0, 1):
            y = self.norm(x).roll((-shift, -shift), (1, 2))
            y = y.view(2, 2, 2, 2, 2, 8).transpose(2, 3).reshape(8, 4, 8)
            y = self.out(self.into(y).cumsum(1))
            x = x + y.view(2, 2, 2, 2, 2, 8).transpose(2, 3).reshape(2, 4, 4, 8).roll((shift, shift), (1, 2))
            x = x + self.mlp(self.norm(x)).relu()
        return torch.cat([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], -1).cumsum(0)

    return Module(forward, norm=nn.LayerNorm(8), into=nn.Linear(8, 8), out=nn.Linear(8, 8), mlp=nn.Linear(8, 8))


@both
@places
def test_a_residual_stays_in_the_order_of_the_windows(compiler, device):
    assert movers(windowed(), torch.randn(2, 4, 4, 8), compiler=compiler, device=device) == ["gather"] * 3


def test_rows_can_be_skipped_and_leave_dynamic_sizes_alone():
    assert "gather" not in movers(windowed(), torch.randn(2, 4, 4, 8), options={"skip": "rows"})

    def function(x, fixed):
        return x.roll((1, 1), (0, 1)) + fixed.roll((1, 1), (0, 1)).cumsum(0)[0]

    fixed, length = torch.randn(3, 4, 8), torch.export.Dim.AUTO
    examples = torch.randn(3, 4, 8).to(DEVICE), fixed.to(DEVICE)
    compiled = torch_vkops.compile(function, examples, dynamic_shapes=[{0: length}, {}])
    for rows in (3, 4, 5, 6, 7):
        x = torch.randn(rows, 4, 8)
        assert_close(compiled(x.to(DEVICE), examples[1]), function(x, fixed))


STEPS = [
    *["{a}.roll((1, 2), (0, 1))", "{a}.roll((-1, -2), (0, 1))", "{a}.flip(1)", "{a}.transpose(0, 1)"],
    *["{a}.transpose(0, 1).reshape(4, 4, 8)", "{a}.reshape(2, 2, 2, 2, 8).permute(2, 0, 3, 1, 4).reshape(4, 4, 8)"],
    *["torch.cat([{a}[2:], {b}[:2]])", "torch.cat([{a}[:, ::2], {a}[:, 1::2]], -1).reshape(4, 4, 8)"],
    *["{a}.roll(1, 2)", "{a}.cumsum(0)", "{a}.clone().add_({b})", "{a}.add_(1)", "{a} + {b}[0]", "{a} + {b}[0, 0]"],
    *["{a} + {b}", "{a} + {b}", "{a} - {b}.relu()", "{a} @ w", "{a} @ w", "F.layer_norm({a}, [8])"],
]


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(40), 4))
def test_drawn_movements_are_as_in_eager_mode(example, seed):
    dice, names, lines = random.Random(f"{seed} {example}"), ["x"], []
    for number in range(12):
        a, b = dice.choices(names, [2**k for k in range(len(names))])[0], dice.choice(names)
        lines.append(f"t{number} = {dice.choice(STEPS).format(a=a, b=b)}")
        names.append(f"t{number}")
    results = ["t11 @ w", *dice.sample(names, dice.randrange(2)), "w.roll((1, 1), (0, 0)).cumsum(0)"]
    source = "\n    ".join(["def function(x, w):", "x = x * 1", *lines, f"return {', '.join(results)}"])
    exec(source, scope := {"torch": torch, "F": F})
    given = torch.randn(4, 4, 8), torch.randn(8, 8) / 4
    moved = tuple(tensor.to(DEVICE) for tensor in given)
    compiled = torch_vkops.compile(scope["function"], moved)
    with torch_vkops.profile() as profile:
        actual = [tensor.cpu() for tensor in compiled(*moved)]
    expected = list(scope["function"](*given))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, check_stride=True, msg=lambda why: why + source)
    assert "gather" in [kernel.name for kernel in profile.kernels]


def test_a_permute_that_only_undoes_a_memory_format_still_permutes():
    def forward(self, x):
        image = self.linear(x).view(2, 4, 2, 4).contiguous(memory_format=torch.channels_last)
        return image.permute(0, 2, 3, 1) + 1

    launches(Module(forward, linear=nn.Linear(8, 32)), torch.randn(2, 8))


@pytest.mark.parametrize("factor", [40, 41])
def test_upsampling_rounds_its_scale_as_in_eager_mode(factor):
    launches(lambda x: torch.cat([F.interpolate(x, scale_factor=(1, factor))] * 2, 1) + 1, torch.randn(1, 4, 2, 4))


def test_rows_of_a_lazily_conjugated_input_are_conjugated():
    def function(x):
        return x.roll(1, 0).roll(1, 1) * 2

    x = torch.randn(3, 3, 8, dtype=torch.complex64)
    assert_close(torch_vkops.compile(function, (given := x.to(DEVICE).conj(),))(given), function(x.conj()))


@pytest.mark.parametrize("dynamic", [False, True])
def test_rolls_and_shuffles_keep_channels_last_as_in_eager_mode(dynamic):
    def function(x):
        return x.roll((1, -8), (1, 3)), x.roll(0, 2), x.roll(1), F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="vkops", dynamic=dynamic)
    for x in (image(), image(12), image().contiguous()):
        actual, expected = compiled(x.to(DEVICE)), function(x)
        assert_close(actual, expected)
        assert [t.stride() for t in actual] == [t.stride() for t in expected]
