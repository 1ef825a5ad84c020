"""Pointwise chains join the convolution or matmul before them, and give what eager mode gives."""

import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, to
from support import DEVICE, first_and_exhaustive, limits
from torch import nn

import torch_vkops

LAST = torch.channels_last


def others(names):
    return [name for name in names if not name.startswith(("gemm", "gemv", "few_rows", "depthwise"))]


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=LAST)


# Each gives a function of two tensors, and those tensors.
PRODUCERS = [
    lambda: (F.linear, torch.randn(2, 6, 8), torch.randn(12, 8)),
    lambda: (torch.matmul, torch.randn(2, 6, 8), torch.randn(2, 8, 10)),
    lambda: (F.linear, torch.randn(1, 8), torch.randn(12, 8)),
    lambda: (torch.mm, torch.randn(12, 8), torch.randn(8, 1)),
    lambda: (torch.mm, torch.randn(4, 17000) / 100, torch.randn(17000, 6)),
    lambda: (F.conv2d, image(2, 8, 3, 6), torch.randn(12, 8, 1, 1)),
    lambda: (F.conv2d, torch.randn(2, 8, 3, 6), torch.randn(6, 8, 1, 1)),
    lambda: (lambda x, w: F.conv2d(x, w, groups=8), image(2, 8, 5, 6), torch.randn(8, 1, 3, 3)),
    lambda: (lambda x, w: F.conv2d(x, w, groups=4), torch.randn(2, 4, 5, 6), torch.randn(4, 1, 3, 3)),
]
UNARY = [F.relu, F.silu, F.gelu, torch.sigmoid, F.leaky_relu, lambda y: y * 0.5, lambda y: y.clamp(-1, 2) - y / 3]
BINARY = [torch.add, torch.mul, torch.maximum, lambda y, z: z - y, lambda y, z: torch.add(z, y, alpha=2)]


def draw_view(dice, shape, reshapes):
    """A permute, or a reshape that splits a dimension or joins two."""
    dim, kind = dice.randrange(len(shape)), dice.randrange(3 if reshapes else 1)
    if kind == 1 and shape[dim] % 2 == 0:
        return lambda y: y.unflatten(dim, (2, -1))
    if kind == 2 and dim > 0:
        return lambda y: y.flatten(dim - 1, dim)
    order = dice.sample(range(len(shape)), len(shape))
    return lambda y: y.permute(order)


def draw(dice, producer):
    """A function that ends with a chain, and its arguments. The chain's result is fresh, in any strides."""
    first, *args = producer()
    steps, y, reshapes = [], first(*args), 1
    for kind in (*dice.choices(["unary", "binary", "view"], k=3), "binary"):
        if kind == "view":
            step, reshapes = (draw_view(dice, y.shape, reshapes), None), 0
        elif kind == "unary":
            step = dice.choice(UNARY), None
        else:
            shape = [size if dice.random() < 0.6 else 1 for size in y.shape]
            args.append(torch.empty_permuted(shape, dice.sample(range(y.dim()), y.dim())).normal_())
            step = dice.choice(BINARY), len(args) - 1
        steps.append(step)
        y = step[0](y) if step[1] is None else step[0](y, args[-1])

    def function(*args):
        y = first(*args[:2])
        for step, operand in steps:
            y = step(y) if operand is None else step(y, args[operand])
        return y

    return function, args


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(8 * len(PRODUCERS)), len(PRODUCERS)))
def test_a_drawn_chain_is_an_epilogue(example, seed, capsys):
    dice = random.Random(f"{seed} {example}")
    function, args = draw(dice, PRODUCERS[example % len(PRODUCERS)])
    compiled = dice.choice([dynamo, torch_vkops.compile])(function, tuple(to(DEVICE, args)))
    with torch_vkops.profile() as profile:
        actual, expected = compiled(*to(DEVICE, args)), function(*args)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
    assert actual.squeeze().stride() == function(*to(DEVICE, args)).squeeze().stride()
    assert limits().push_bytes < 256 or "pointwise" not in [kernel.name for kernel in profile.kernels]
    torch_vkops.explain(compiled, *to(DEVICE, args))
    assert "not fused into" not in capsys.readouterr().out


@both
def test_a_layer_scale_and_a_permuted_residual(compiler):
    def block(x, weight, bias, scale):
        return scale * F.linear(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2) + x

    args = image(2, 8, 3, 5), torch.randn(8, 8), torch.randn(8), torch.randn(8, 1, 1)
    assert others(launches(block, *args, compiler=compiler)) == []


def test_a_term_for_each_image_and_channel():
    def block(x, weight, bias, time):
        return F.conv2d(x, weight, bias) + time[:, :, None, None]

    args = image(2, 8, 3, 5), torch.randn(12, 8, 1, 1), torch.randn(12), torch.randn(2, 12)
    assert "pointwise" not in launches(block, *args)


def test_a_residual_through_windows():
    def block(windows, weight, x):
        y = F.linear(windows, weight).view(2, 2, 2, 3, 3, 8).permute(0, 1, 3, 2, 4, 5).reshape(2, 6, 6, 8)
        return x + y

    names = others(launches(block, torch.randn(8, 9, 8), torch.randn(8, 8), torch.randn(2, 6, 6, 8)))
    assert limits().push_bytes < 256 or "pointwise" not in names


def test_a_reshape_that_factors_cannot_follow_ends_the_chain():
    names = launches(lambda a, b, c: (a @ b).view(4, 6) + c, torch.randn(6, 8), torch.randn(8, 4), torch.randn(6))
    assert others(names) == ["pointwise"]


def test_any_number_of_operands():
    assert len(others(launches(lambda a, b, *c: sum(c, a @ b), *(torch.randn(4, 4) for _ in range(30))))) <= 3


@pytest.mark.parametrize(
    ("chain", "values"),
    [
        (lambda y: y.float() * 2, [1027, 30000]),
        (lambda y: y.bfloat16(), [1, 30000]),
        (lambda y: (y.float() / 7).half().float(), [1, 341]),
        (lambda y: y.acos(), [0.25, 0.3335]),
        (lambda y: (y.abs().clamp(min=1) - 1).log(), [0.25, 0.3335]),
        (lambda y: y.copysign(1 - y), [0.25, 0.3335]),
        (lambda y: y.nan_to_num(), [1, 30000]),
        (lambda y: torch.where(y.isinf(), 0, y), [1, 30000]),
        (lambda y: (y - 3080).floor(), [1, 1027]),
        (lambda y: (y.bfloat16().half() - y).float(), [1, 341]),
    ],
)
def test_casts_and_steps_that_see_rounding(chain, values):
    a, b = torch.tensor(values).half().view(2, 1), torch.tensor([[1, 3, -3, 0]]).half()
    assert others(launches(lambda a, b: chain(a @ b), a, b)) == []


@both
def test_sizes_may_be_dynamic(compiler):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.scale = nn.Linear(8, 8), nn.Parameter(torch.randn(2, 1, 4))

        def forward(self, x):
            heads = self.linear(x).view(*x.shape[:2], 2, 4).transpose(1, 2) * self.scale
            return heads.transpose(1, 2).flatten(2) + x

    model, size = Block().eval(), torch.export.Dim.AUTO
    settings = {"dynamic": True} if compiler is dynamo else {"dynamic_shapes": [{0: size, 1: size}]}
    inputs = [torch.randn(*shape, 8) for shape in ((3, 5), (2, 7), (4, 9), (5, 6), (2, 11))]
    expected = list(map(model, inputs))
    compiled = compiler(model.to(DEVICE), (inputs[0].to(DEVICE),), **settings)
    for x, wanted in zip(to(DEVICE, inputs), expected, strict=True):
        compiled(x)
        with torch_vkops.profile() as profile:
            actual = compiled(x)
        assert_close(actual, wanted)
        assert others(kernel.name for kernel in profile.kernels) == []


def test_a_dynamic_result_may_become_empty():
    def function(x, weight, gate):
        return F.linear(x[: len(x) // 4], weight) * gate[: len(x) // 4]

    compiled = dynamo(function, (), dynamic=True)
    for batch in (12, 3):
        args = torch.randn(batch, 5, 8), torch.randn(6, 8), torch.randn(batch, 1, 6)
        assert_close(compiled(*to(DEVICE, args)), function(*args))


def test_a_value_that_is_needed_twice_is_another_result_of_its_chain():
    def function(x, y):
        total = x + y
        return (total.sin() * 2).cumsum(0), total.cumsum(1)

    assert launches(function, torch.randn(5, 7), torch.randn(7)).count("pointwise") == 1


@both
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: ((x * 2).permute(2, 0, 1) + y[:, None, None]).sin().flatten(1).cos(),
        lambda x, y: (x + y).view(2, 3, 2, 2).half().transpose(0, 1) * y[0],
        lambda x, y: x.relu().flatten(0, 1) * y,
    ],
)
def test_a_pointwise_chain_passes_through_views(function, compiler):
    x, y = torch.randn(2, 3, 4), torch.tensor([1.0, 2, -1, 4])
    assert launches(function, x, y, compiler=compiler).count("pointwise") == 1
