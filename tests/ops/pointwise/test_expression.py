"""Chains of formulas run as one launch, and give what the separate operators give."""

import pytest
import torch
from support import DEVICE, assert_same_layout, guarded, moved, random, shaders
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_vkops.ops.pointwise.bytecode import MAX_INPUTS, MAX_SCALAR_WORDS, MAX_STEPS, OPERATIONS, Step, encode
from torch_vkops.ops.pointwise.expression import Expression, cast, evaluate, fits
from torch_vkops.ops.pointwise.formulas import FORMULAS

aten = torch.ops.aten


def separately(operator, *args, **kwargs):
    return operator(*args, **kwargs)


def fused(operator, *args, **kwargs):
    return FORMULAS[operator](*args, **kwargs)


def rounding(do, x, y):
    return do(aten.sub.Tensor, do(aten.add.Tensor, do(aten.mul.Tensor, x, y), 100), 100)


def no_contraction(do, x, y):
    wide = do(aten._to_copy.default, x, dtype=torch.float32)
    third = do(aten.mul.Tensor, wide, 1 / 3)
    return do(aten.add.Tensor, do(aten.mul.Tensor, third, third), y)


def wrapping(do, x, y):
    small = do(aten._to_copy.default, do(aten.mul.Tensor, x, 20), dtype=torch.int8)
    return do(aten.div.Tensor, do(aten.mul.Tensor, small, small), y)


def residual_block(do, x, y):
    ones = torch.ones(x.shape[1], device=x.device)
    normed = do(aten.batch_norm.default, x, ones, ones, ones, ones, False, 0.1, 1e-5, True)
    return do(aten.relu.default, do(aten.add.Tensor, normed, y))


def gated(do, x, y):
    return do(aten.glu.default, do(aten.add.Tensor, x, y), 1)


def long(do, x, y):
    for _ in range(MAX_STEPS // 3):
        x = do(aten.where.self, do(aten.lt.Tensor, x, y), do(aten.add.Tensor, x, y), x)
    return x


CHAINS = [rounding, no_contraction, wrapping, residual_block, gated, long]


def inputs():
    return random(2, 48, 7, 7, dtype=torch.float16).contiguous(memory_format=torch.channels_last), random(
        48, 1, 1
    ).half()


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_is_one_launch_with_the_same_bits(chain):
    x, y = map(moved, inputs())
    expression, expected = chain(fused, x, y), chain(separately, x, y)
    assert fits(expression)
    with guarded(), shaders() as names:
        actual = evaluate(expression)
    assert len(names) == 1
    assert actual.stride() == expected.stride() == expression.strides
    torch.testing.assert_close(actual.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_on_the_cpu(chain):
    x, y = inputs()
    torch.testing.assert_close(evaluate(chain(fused, x, y)), chain(separately, x, y), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_of_fake_tensors(chain):
    x, y = map(moved, inputs())
    with FakeTensorMode() as mode:
        expression = chain(fused, mode.from_tensor(x), mode.from_tensor(y))
        assert fits(expression)
        fake = evaluate(expression)
    real = chain(fused, x, y)
    assert (fake.dtype, fake.device) == (real.dtype, DEVICE)
    assert_same_layout(fake, torch.empty_strided(real.shape, real.strides))


@pytest.mark.parametrize(
    ("grow", "most"),
    [
        (lambda e: FORMULAS[aten.neg.default](e), MAX_STEPS),
        (lambda e: FORMULAS[aten.add.Tensor](e, torch.ones(2)), MAX_INPUTS - 1),
        (lambda e: FORMULAS[aten.add.Tensor](e, 2.0), MAX_SCALAR_WORDS),
    ],
    ids=["steps", "inputs", "scalars"],
)
def test_fits_until_the_operator_would_refuse(grow, most):
    expression = Expression.of(torch.ones(2))
    for _ in range(most):
        expression = grow(expression)
    assert fits(expression)
    assert evaluate(expression).shape == (2,)
    assert not fits(grow(expression))
    with pytest.raises(RuntimeError, match="_pointwise"):
        evaluate(grow(expression))


@pytest.mark.parametrize(
    "code",
    [[], encode([Step("neg", torch.float32, (1,))]), [len(OPERATIONS), 0, 0, -1, -1]],
    ids=["empty", "later_register", "unknown_operation"],
)
def test_bad_bytecode_is_refused(code):
    with pytest.raises(RuntimeError, match="code"):
        torch.ops.vkops._pointwise([torch.ones(2, device=DEVICE)], code, [], [0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64], ids=str)
def test_a_number_is_converted_as_torch_converts_it(dtype):
    halfway = [1 + odd * 2.0**-bits + more for bits in (8, 11) for odd in (1, 3) for more in (0, 2.0**-20, 2.0**-40)]
    floats = [0.0, 0.1, 1e-7, 3e-8, 1e-39, 65504.0, 65519.9, 65520.0, 3.39e38, 3.4e38, 1e39, float("inf"), float("nan")]
    numbers = [True, 3, 2049, 2**24 + 1, 2**62 + 1, *halfway, *(floats if dtype.is_floating_point else [])]
    for number in (*numbers, *(-number for number in numbers)):
        exact = torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64)
        assert repr(cast(number, dtype).leaf) == repr(exact.to(dtype).item()), number
