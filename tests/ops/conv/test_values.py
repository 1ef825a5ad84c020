"""Values and sizes that are hard for convolutions."""

import math

import pytest
import torch
from support import DEVICE, FLOATS, assert_within_bound, cpu_and_device, guarded, label, random

from ops.epilogues import NAMES, fused
from ops.oracles import ACTIVATIONS, assert_right, check, conv2d

layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
nan, inf = math.nan, math.inf


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0, equal_nan=True)


@cpu_and_device
@pytest.mark.parametrize("channels", [1, 2], ids=["depthwise", "dense"])
@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        ("none", [nan, inf, 2e9, -1, -inf]),
        ("relu", [nan, inf, 2e9, 0, 0]),
        ("relu1", [nan, 1, 1, -1, -1]),
        ("relu6", [nan, 6, 6, 0, 0]),
    ],
)
def test_activations_keep_nan_and_relu_has_no_cap(activation, expected, channels, device):
    x = torch.zeros(1, channels, 1, 5)
    x[0, 0, 0] = torch.tensor([nan, inf, 2e9, -1, -inf])
    result = check("conv2d", x, torch.ones(1, channels, 1, 1), activation=activation, device=device)
    assert_equal(result.flatten(), expected)


@cpu_and_device
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize("activation", NAMES)
def test_every_activation_over_its_range(activation, dtype, device):
    x = torch.cat([torch.linspace(-12, 12, 1017), torch.tensor([nan, 0, 1e-3, -100, 100, -6e4, 6e4])])
    a, b = x.to(dtype).view(-1, 1), torch.ones(1, 2, dtype=dtype)
    result = torch.ops.vkops._matmul(a.to(device), b.to(device), **fused(dtype, None, activation))
    exact = a.double() @ b.double()
    # Near zero, sigmoid is far larger than its argument.
    assert_within_bound(result, ACTIVATIONS[activation](exact), exact.abs() + (activation == "sigmoid"))


@layouts
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize("groups", [1, 6], ids=["dense", "depthwise"])
def test_one_nan_in_an_image_reaches_only_its_windows(groups, dtype, layout):
    x = random(2, 6, 5, 5, dtype=dtype).contiguous(memory_format=layout)
    x[1, 0, 0, 0] = nan
    result = check("conv2d", x, random(6, 6 // groups, 3, 3, dtype=dtype), padding=1, groups=groups)
    assert result.isnan().sum() == 4 * 6 // groups


@cpu_and_device
def test_fp16_products_may_overflow_on_the_way(device):
    a = torch.tensor([[6e4, 6e4, -6e4, -6e4, 1, 0, 0, 0]] * 2, dtype=torch.float16)
    assert_equal(check("_matmul", a, torch.full((8, 8), 2.0).half(), device=device), torch.full((2, 8), 2))


def test_more_workgroups_than_one_axis_of_the_grid_holds():
    x, w = random(1, 1, 4200, 4200), torch.tensor([2.0, -0.5]).view(2, 1, 1, 1)
    with guarded():
        result = torch.ops.vkops.conv2d(x.to(DEVICE), w.to(DEVICE)).cpu()
    assert torch.equal(result, x * w.view(1, 2, 1, 1))


@pytest.mark.parametrize("groups", [1, 2], ids=["dense", "depthwise"])
def test_a_stride_or_dilation_that_is_never_taken_may_be_huge(groups):
    x, w = random(1, 2, 3, 3), random(2, 2 // groups, 1, 1)
    result = torch.ops.vkops.conv2d(x.to(DEVICE), w.to(DEVICE), None, 2**40, 0, 2**35, groups)
    assert_right(result, conv2d, x, w, stride=3, groups=groups)


@pytest.mark.parametrize("groups", [1, 2], ids=["dense", "depthwise"])
def test_a_kernel_with_more_taps_than_some_drivers_loop(groups):
    check("conv2d", torch.rand(1, 2, 270, 271), torch.rand(2, 2 // groups, 270, 270), groups=groups)


@pytest.mark.parametrize("kernel", [(51, 51), (100, 9)])
def test_equal_terms_of_a_box_filter_do_not_drift(kernel):
    check("conv2d", torch.full((1, 2, 101, 53), 0.1), torch.ones(2, 1, *kernel), torch.ones(2), groups=2)


def test_a_stride_far_beyond_the_image():
    check("conv2d", torch.randn(1, 1, 8, 8), torch.randn(1, 1, 3, 3), stride=100_000)


def test_equal_terms_of_a_deep_fp32_convolution_do_not_drift():
    check("conv2d", torch.full((8, 512, 7, 7), 0.1), torch.ones(64, 512, 3, 3), padding=1)
