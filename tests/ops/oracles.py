"""What each operator means, in terms of PyTorch alone, and the one check that holds a result to it."""

import contextlib

import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_layout, assert_within_bound, call, guarded
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ops.epilogues import applied

ACTIVATIONS = {
    "none": lambda x: x,
    "relu": torch.relu,
    "relu1": F.hardtanh,
    "relu6": F.relu6,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
}


def conv2d(input, weight, bias=None, *, activation="none", operands=(), code=(), scalars=(), linear=False, **window):
    sums = (F.conv3d if getattr(weight, "ndim", 4) == 5 else F.conv2d)(input, weight, bias, **window)
    return ACTIVATIONS[activation](applied(sums, operands, code, scalars, linear))


def conv1x1(input, weight, bias, *, input_operands, input_code, input_scalars, linear=False, **epilogue):
    image = applied(input.clone(), input_operands, input_code, input_scalars, linear)
    last = conv2d(image, weight, bias, linear=linear, **epilogue).permute(0, 2, 3, 1)
    return last.clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)


def prepack_depthwise_weight(weight):
    packed = weight.new_zeros(-(-len(weight) // 4), *weight.shape[2:], 4)
    for channel, taps in enumerate(weight):
        packed[channel // 4, :, :, channel % 4] = taps[0]
    return packed


def depthwise_conv2d(input, packed, bias=None, *, multiplier=1, **options):
    channels = input.shape[1]
    weight = torch.stack([packed[o // 4, None, :, :, o % 4] for o in range(channels * multiplier)]).contiguous()
    return conv2d(input, weight, bias, groups=channels, **options)


def matmul(a, b, bias=None, **epilogue):
    return applied(a @ b if bias is None else (a @ b).add_(bias), **epilogue)


def linear(a, b, bias, *, input_operands, input_code, input_scalars, linear=False, **epilogue):
    return matmul(
        applied(a.clone(), input_operands, input_code, input_scalars, linear), b, bias, linear=linear, **epilogue
    )


ORACLES = {
    "local_response_norm": F.local_response_norm,
    "conv2d": conv2d,
    "_conv2d_fused": conv2d,
    "_conv1x1": conv1x1,
    "_conv3d": conv2d,
    "prepack_depthwise_weight": prepack_depthwise_weight,
    "depthwise_conv2d": depthwise_conv2d,
    "cumsum": torch.cumsum,
    "sum": torch.sum,
    "_matmul": matmul,
    "_linear": linear,
}
# For an operator that is no sum of terms: a function like `assert_right`, which takes its place.
JUDGES = {}


def _evaluate(oracle, convert, args, kwargs):
    def converted(value):
        if isinstance(value, list):
            return list(map(converted, value))
        return convert(value) if isinstance(value, torch.Tensor) else value

    return oracle(*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})


def _as_float32(tensor):
    """For its layout, which `float` would change if it has gaps."""
    return torch.ones(tensor.untyped_storage().nbytes() // tensor.itemsize).as_strided(tensor.shape, tensor.stride())


def assert_right(result, oracle, *args, **kwargs):
    """`result` has the values, dtype and layout of `oracle(*args, **kwargs)`, for arguments on the CPU."""
    dtype = kwargs.get("dtype") or args[0].dtype
    if not dtype.is_floating_point or oracle is prepack_depthwise_weight:
        torch.testing.assert_close(result.cpu(), expected := oracle(*args, **kwargs), rtol=0, atol=0)
        assert_same_layout(result, expected)
        return
    kwargs.pop("dtype", None)
    assert result.dtype == dtype
    assert_same_layout(result, _evaluate(oracle, _as_float32, args, kwargs))
    exact = _evaluate(oracle, lambda t: t.to(dtype).double(), args, kwargs)
    if oracle is F.local_response_norm:
        terms = exact.abs()
    else:
        linear = {
            name: abs(v) if name in ("alpha", "beta") else v for name, v in kwargs.items() if name != "activation"
        }
        linear |= {"linear": True} if kwargs.keys() & {"code", "input_code"} else {}
        terms = _evaluate(oracle, lambda t: t.to(dtype).double().abs(), args, linear)
    assert_within_bound(result, exact, terms)


def assert_same(result, oracle, *args, **kwargs):
    expected = oracle(*args, **kwargs)
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert_same_layout(result, expected)


def assert_rounded(actual, exact, rtol=1e-5, atol=1e-6):
    """`actual` is `exact` but for one rounding and the error of fp32 arithmetic. Integers are equal."""
    if not actual.is_floating_point():
        torch.testing.assert_close(actual.cpu(), exact.to(actual.dtype), rtol=0, atol=0)
        return
    rounded = exact.to(actual.dtype).double()
    exact = torch.where(rounded.isinf(), rounded, exact)
    rtol += torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=rtol, atol=atol, equal_nan=True)


def in_float64(values):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, values)


def assert_rounded_once(result, oracle, *args, **kwargs):
    for actual, exact in zip(tree_leaves(result), tree_leaves(oracle(*in_float64(args), **kwargs)), strict=True):
        assert_same_layout(actual, exact)
        assert_rounded(actual, exact)


def check_function(function, oracle, *args, device=DEVICE, judge=assert_right, **kwargs):
    """Runs `function` on `device` in poisoned, guarded memory, checks its result, and returns that on the CPU."""
    with guarded() if device == DEVICE else contextlib.nullcontext():
        result = call(function, device, *args, **kwargs)
    assert {part.device for part in tree_leaves(result)} == {torch.device(device)}
    judge(result, oracle, *args, **kwargs)
    return tree_map(torch.Tensor.cpu, result)


def check(name, *args, **kwargs):
    """As `check_function`, for an operator in `torch.ops.vkops`."""
    return check_function(
        getattr(torch.ops.vkops, name), ORACLES[name], *args, judge=JUDGES.get(name, assert_right), **kwargs
    )
