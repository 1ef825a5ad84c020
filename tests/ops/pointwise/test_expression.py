"""Chains of formulas run as one launch, and give what the separate operators give."""

import pytest
import torch
from support import DEVICE, assert_same_layout, guarded, moved, random, shaders
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_vkops.ops.pointwise.bytecode import OPERATIONS, Step, encode
from torch_vkops.ops.pointwise.expression import cast, evaluate, evaluate_all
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
    for _ in range(12):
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
        fake = evaluate(expression)
    real = chain(fused, x, y)
    assert (fake.dtype, fake.device) == (real.dtype, DEVICE)
    assert_same_layout(fake, torch.empty_strided(real.shape, real.strides))


def many_inputs(do, x, y):
    first = do(aten.mul.Tensor, x, y)
    for k in range(40):
        x = do(aten.add.Tensor, x, y[k])
    return do(aten.sub.Tensor, x, first)


def many_scalars(do, x, y):
    for k in range(70):
        y = do(aten.add.Tensor, y, 0.01 * k)
    return do(aten.mul.Tensor, x, y)


@pytest.mark.parametrize("chain", [many_inputs, many_scalars])
def test_a_chain_with_too_many_push_constants_is_split(chain):
    x, y = map(moved, inputs())
    with guarded(), shaders() as names:
        actual = evaluate(chain(fused, x, y))
    assert 2 <= len(names) <= 5
    torch.testing.assert_close(actual.cpu(), chain(separately, x, y).cpu(), rtol=0, atol=0)


def test_several_results_take_one_launch():
    def results(do, x, y):
        total = do(aten.add.Tensor, x, y)
        planar = do(aten._to_copy.default, total, dtype=torch.float32, memory_format=torch.contiguous_format)
        return total, do(aten.lt.Tensor, total, y), planar, do(aten.mul.Tensor, total, total)

    x, y = map(moved, inputs())
    with guarded(), shaders() as names:
        actual = evaluate_all(results(fused, x, y))
    assert len(names) == 1
    for one, expected in zip(actual, results(separately, x, y), strict=True):
        assert one.stride() == expected.stride()
        torch.testing.assert_close(one.cpu(), expected.cpu(), rtol=0, atol=0)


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
