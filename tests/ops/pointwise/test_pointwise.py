"""PyTorch's pointwise functions on the device, against the CPU."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_layout, call, first_and_exhaustive, guarded, label, moved, random, shaders

import torch_vkops
from torch_vkops.errors import FallbackError
from torch_vkops.ops.pointwise.formulas import FORMULAS

aten = torch.ops.aten
_FLOATS = [
    0.0,
    -0.0,
    1,
    -1,
    0.5,
    -0.5,
    2,
    -2,
    3,
    -3,
    2.5,
    0.1,
    1e-3,
    -7.25,
    20.5,
    -50,
    90,
    1e4,
    math.inf,
    -math.inf,
    math.nan,
    1e-9,
]
_INTEGERS = [
    0,
    1,
    -1,
    2,
    3,
    -9,
    7,
    8,
    31,
    32,
    33,
    63,
    64,
    127,
    -128,
    2**31 - 1,
    -(2**31),
    2**40 + 5,
    -(2**62) - 77,
    2**63 - 1,
]


def special(dtype):
    return torch.tensor(_FLOATS if dtype.is_floating_point else _INTEGERS).to(dtype)


def check(function, *args, **kwargs):
    with guarded():
        actual = call(function, DEVICE, *args, **kwargs)
    expected = function(*args, **kwargs)
    assert actual.device == DEVICE
    assert_same_layout(actual, expected)
    torch.testing.assert_close(actual.cpu(), expected, equal_nan=True)


def arguments_for(operator, dtype):
    """Each tensor has the special values along a dimension of its own, so that they meet in every combination."""
    divides = any(word in str(operator) for word in ("div", "mod", "remainder")) and not dtype.is_floating_point
    values = special(dtype)[special(dtype) != 0] if divides else special(dtype)
    fixed = {"mask": values > 0, "condition": values > 0, "value": values[4]}
    args, kwargs = [], {}
    for parameter in operator._schema.arguments:
        kind = str(parameter.type)
        if "Tensor" in kind:
            args.append(fixed.get(parameter.name, values.view(-1, *[1] * len(args))))
        elif "number" in kind and (kind.startswith("Optional") or not parameter.has_default_value()):
            args.append((2.5 if parameter.name == "max" else 0.1) if dtype.is_floating_point else 3)
        elif parameter.name in ("rounding_mode", "decimals"):
            kwargs[parameter.name] = "trunc" if parameter.name == "rounding_mode" else 1
    return args, kwargs


@pytest.mark.parametrize(
    "dtype", first_and_exhaustive([torch.float32, torch.float16, torch.int64, torch.uint8]), ids=label
)
@pytest.mark.parametrize("operator", [o for o in FORMULAS if o is not aten.batch_norm.default], ids=str)
def test_special_values(operator, dtype):
    args, kwargs = arguments_for(operator, dtype)
    if operator is aten.gelu.default:  # what the CPU makes of infinity depends on the library that it uses
        args = [args[0][args[0] != math.inf]]
    try:
        operator(*args, **kwargs)
    except RuntimeError as error:
        with pytest.raises(type(error)):
            call(operator, DEVICE, *args, **kwargs)
    else:
        check(operator, *args, **kwargs)


OPTIONS = {
    "add_alpha": lambda x, y: torch.add(x, y, alpha=0.3),
    "rsub_alpha": lambda x, y: torch.rsub(x, y, alpha=3),
    "integer_alpha": lambda x, y: torch.sub((9 * x).int(), (9 * y).short(), alpha=3),
    "floor_mode": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "powers": lambda x, y: x**2 + x**3 + x.abs() ** 0.5 + y.abs() ** -0.5 + y**-1 + x**0,
    "addcmul": lambda x, y: torch.addcmul(x, y, y, value=-2),
    "lerp_far": lambda x, y: torch.lerp(x, y, 0.9),
    "round_to_tens": lambda x, y: torch.round(100 * x, decimals=-1),
    "clamp_above": lambda x, y: x.clamp(max=y),
    "nan_to_num": lambda x, y: (x.relu() / 0).nan_to_num(1, 2),
    "gelu_tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "selu": lambda x, y: F.selu(x),
    "celu": lambda x, y: F.celu(x, 0.3),
    "softplus": lambda x, y: F.softplus(x, 3, 2),
    "prelu": lambda x, y: F.prelu(x, y.flatten()),
    "glu": lambda x, y: F.glu(x, 1),
    "mask_times": lambda x, y: (x > y) * x,
    "bool_arithmetic": lambda x, y: ~((x > 0) + (y > 0)) * True,
    "mixed_floats": lambda x, y: x.half() * y.bfloat16(),
    "no_dimensions": lambda x, y: x.half() * y[0, 0, 0],
    "scalar_on_the_cpu": lambda x, y: torch.tensor(2.5, dtype=torch.float64) - x,
    "integers_and_a_float": lambda x, y: (9 * x).long() < 0.5,
    "empty": lambda x, y: x[:0] + y,
}


@pytest.mark.parametrize("function", OPTIONS.values(), ids=OPTIONS)
def test_options_and_promotion(function):
    check(function, random(2, 6, 3, 5).contiguous(memory_format=torch.channels_last), random(6, 1, 1))


def assert_within_ulps(function, ulps, *args):
    exact = function(*(x.double() for x in args))
    exact = torch.where(exact.float().isinf(), exact.float(), exact)
    actual = call(function, DEVICE, *args).cpu().double()
    torch.testing.assert_close(actual, exact, rtol=ulps * 2**-23, atol=1e-35, equal_nan=True)


def whole_range():
    anything = random(8192, dtype=torch.int32).view(torch.float32)
    parts = anything[anything.abs() > 1e-37], random(8192), 30 * random(8192), 1 + random(4096) / 100
    return torch.cat([*parts, torch.arange(4096) * (math.pi / 2)])[-32000:]


_ACCURATE = "sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan atan tanh erf sigmoid"


@pytest.mark.parametrize("function", [*map(partial(getattr, torch), _ACCURATE.split()), F.silu, F.softplus])
def test_functions_are_accurate_over_the_whole_range(function):
    assert_within_ulps(function, 6, whole_range())


@pytest.mark.parametrize(("function", "ulps"), [(torch.div, 2), (torch.atan2, 6), (torch.pow, 4), (torch.fmod, 0)])
def test_functions_of_two_are_accurate(function, ulps):
    assert_within_ulps(function, ulps, whole_range(), whole_range()[torch.randperm(32000)].clamp(-1e9, 1e9))


def test_results_that_fp32_holds_are_exact():
    n, exponents = torch.arange(1.0, 200)[:, None], torch.arange(4.0)
    assert_within_ulps(torch.pow, 0, -n, exponents)
    assert_within_ulps(torch.div, 0, n * n.T, n)
    assert_within_ulps(torch.sqrt, 0, n * n)
    assert_within_ulps(torch.log10, 0, torch.tensor([10.0**k for k in range(11)]))


VIEWS = {
    "dense": lambda x: x,
    "rows": lambda x: x[:, 8:72],
    "odd": lambda x: x[1:, 3::2],
    "transposed": lambda x: x.t(),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.uint8], ids=label)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_in_place_is_one_launch_that_writes_only_its_view(view, dtype):
    x = random(130, 80, dtype=dtype)
    y = random(view(x).shape[1], dtype=dtype)
    with guarded():
        on_device, other = moved(x), moved(y)
        with shaders() as names:
            view(on_device).add_(other)
    view(x).add_(y)
    assert len(names) == 1
    assert torch.equal(on_device.cpu(), x)


def test_a_target_with_too_many_strides():
    x, y = random(*[3] * 8), random(*[2] * 8)
    check(lambda x, y: (x[(slice(2),) * 8].mul_(y), x)[1], x, y)


def test_inputs_are_read_before_an_overlapping_target_is_written():
    x = random(70, 70)
    on_device = moved(x)
    on_device.mul_(on_device)[:, 1:].add_(on_device[:, :-1])
    x.mul_(x)[:, 1:].add_(x[:, :-1].clone())
    assert torch.equal(on_device.cpu(), x)


def test_out_is_resized_cast_or_an_input():
    x, y = random(2, 3, 4, 5).contiguous(memory_format=torch.channels_last), random(5)
    check(lambda x, y: torch.add(x, y, out=x.new_empty(0)), x, y)
    check(lambda x, y: torch.lt(x, y, out=x.new_empty(x.shape, dtype=torch.int16)), x, y)
    check(lambda x, y: torch.sub(y, x, out=x), x, y)
    with pytest.warns(UserWarning, match="resized"):
        assert torch.neg(moved(y), out=moved(x)).shape == y.shape


REFUSED = {
    "shapes": lambda x: x + x[:3],
    "growing_in_place": lambda x: x.add_(x.new_ones(2, 4)),
    "lossy_in_place": lambda x: x.long().mul_(0.5),
    "lossy_out": lambda x: torch.sin(x, out=x.long()),
    "partial_overlap": lambda x: x[1:].add_(x[:-1]),
    "expanded_target": lambda x: x.expand(2, 4).neg_(),
    "resized_input": lambda x: torch.add(x, x.new_ones(2, 4), out=x),
    "float_alpha": lambda x: torch.add(x.int(), 1, alpha=0.5),
    "overflowing_value": lambda x: x.half().masked_fill(x > 0, 1e10),
    "odd_glu": lambda x: F.glu(x[:3]),
    "zero_scalar": lambda x: x.long() // 0,
    "zero_element": lambda x: (x.long() % x.long()).cpu(),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
def test_refuses_what_the_cpu_refuses(function, device):
    with pytest.raises(RuntimeError) as raised:
        function(torch.arange(4.0).to(device))
    assert not isinstance(raised.value, FallbackError)


@pytest.mark.parametrize("function", [lambda x: x + torch.ones(()).expand(2), lambda x: torch.ones(()).add_(x[0])])
def test_mixed_devices_are_named(function):
    with pytest.raises(RuntimeError, match=f"(?=.*cpu)(?=.*{DEVICE})"):
        function(torch.ones(2, device=DEVICE))


def test_fp64_and_complex128_fall_back(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        check(torch.Tensor.exp_, random(5, dtype=torch.float64))
        check(lambda x: x * 2j, random(5, dtype=torch.float64))
    assert profile.fallbacks == {"aten::exp_": 1, "aten::mul": 1}


@pytest.mark.parametrize("function", [torch.fmod, torch.remainder])
def test_a_remainder_is_exact_where_the_quotient_overflows(function):
    a, b = torch.tensor([7.5, 3e38, 1e30]), torch.tensor([torch.finfo(torch.float32).tiny, 0.3, 7e-20])
    assert torch.equal(function(a.to(DEVICE), b.to(DEVICE)).cpu(), function(a.double(), b.double()).float())
