"""Particular values: inputs that have broken other GPU back ends, and the limits of the accuracy bound."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracles import ACTIVATIONS, assert_right, check, conv2d
from support import DEVICE, FLOATS, assert_within_bound, guarded, label, random

from torch_vkops import runtime
from torch_vkops.ops.common.activation import NAMES

devices = pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
nan, inf = math.nan, math.inf


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=0, equal_nan=True)


def test_the_bound_rejects_fp16_accumulation_and_a_dropped_tap():
    x, w = random(1, 64, 6, 6, dtype=torch.float16), random(8, 64, 3, 3, dtype=torch.float16)
    terms = F.unfold(x.float(), 3)[0, :, None] * w.float().flatten(1).T[..., None]

    def verify(sums):
        assert_right(sums.half().view(1, 8, 4, 4), conv2d, x, w)

    verify(terms.sum(0))
    narrow = torch.zeros(8, 16, dtype=torch.float16)
    for step in terms.split(16):  # as cooperative matrices with an fp16 accumulator would add
        narrow += step.sum(0)
    for wrong in (narrow, terms[:-1].sum(0)):
        with pytest.raises(AssertionError, match="not close"):
            verify(wrong)


def test_the_bound_rejects_tf32_inputs():
    a, b = random(16, 64), random(64, 16)
    with pytest.raises(AssertionError, match="not close"):
        assert_right(a.half().float() @ b.half().float(), torch.mm, a, b)


@pytest.mark.parametrize(("offset", "side"), [(-1, "before"), (12, "after")])
def test_guards_notice_one_stray_byte(offset, side):
    context = runtime.context()
    with pytest.raises(AssertionError, match=f"1 bytes were written {side}"), guarded():
        buffer = context.allocate(12)
        context.staging.upload(buffer, offset, 1, lambda memory, _: memory.__setitem__(0, 0))


def test_guarded_memory_starts_as_nan():
    with guarded():
        assert torch.empty(5, device=DEVICE).cpu().isnan().all()


@devices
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


@devices
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize("activation", NAMES)
def test_every_activation_over_its_range(activation, dtype, device):
    x = torch.cat([torch.linspace(-12, 12, 1017), torch.tensor([nan, 0, 1e-3, -100, 100, -6e4, 6e4])])
    a, b = x.to(dtype).view(-1, 1), torch.ones(1, 2, dtype=dtype)
    result = torch.ops.vkops._matmul(a.to(device), b.to(device), activation=activation)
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


@devices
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


@pytest.mark.parametrize("rows", [1, 67, 256])
def test_equal_terms_of_a_deep_fp32_product_do_not_drift(rows):
    a = torch.linspace(0.1, 0.2, rows)[:, None].expand(rows, 4608).contiguous()
    check("_matmul", a, torch.ones(4608, rows + 64), torch.ones(rows + 64), activation="relu")


@pytest.mark.parametrize("kernel", [(51, 51), (100, 9)])
def test_equal_terms_of_a_box_filter_do_not_drift(kernel):
    check("conv2d", torch.full((1, 2, 101, 53), 0.1), torch.ones(2, 1, *kernel), torch.ones(2), groups=2)


def test_a_stride_far_beyond_the_image():
    check("conv2d", torch.randn(1, 1, 8, 8), torch.randn(1, 1, 3, 3), stride=100_000)


def test_equal_terms_of_a_deep_fp32_convolution_do_not_drift():
    check("conv2d", torch.full((8, 512, 7, 7), 0.1), torch.ones(64, 512, 3, 3), padding=1)


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=label)
@pytest.mark.parametrize("rows", [1, 2])
def test_every_term_of_a_very_deep_product_counts(rows, dtype):
    depth = 1_200_000
    a, b = torch.full((rows, depth), 2.0**-8, dtype=dtype), torch.ones(2, depth, dtype=dtype)
    assert_equal(check("_matmul", a, b.T), torch.full((rows, 2), depth / 256))


@devices
@layouts
def test_lrn_does_not_cancel(layout, device):
    x = torch.tensor([1e6, 50, 50, 50, 50, 50]).view(1, 6, 1, 1).expand(1, 6, 1, 2).contiguous(memory_format=layout)
    assert check("local_response_norm", x, 3, device=device)[0, 3, 0, 0] == pytest.approx(42.29, abs=0.005)


@devices
@layouts
@pytest.mark.parametrize("bad", [inf, nan])
def test_lrn_keeps_a_bad_value_in_its_window(bad, layout, device):
    x = random(2, 24, 5, 7).contiguous(memory_format=layout)
    clean = check("local_response_norm", x, 5, device=device)
    x[1, 9, 2, 3] = bad
    changed = check("local_response_norm", x, 5, device=device) != clean
    assert changed.nonzero().tolist() == [[1, channel, 2, 3] for channel in range(7, 12)]


@devices
@layouts
def test_lrn_does_not_overflow_in_fp16(layout, device):
    x = torch.full((1, 8, 3, 3), 400.0, dtype=torch.float16).contiguous(memory_format=layout)
    assert_equal(check("local_response_norm", x, 5, device=device)[:, 2:6], torch.full((1, 4, 3, 3), 47.78))


@devices
@pytest.mark.parametrize("size", [2**31, 2**40 + 1])
def test_lrn_with_a_huge_size_covers_all_channels(size, device):
    x = random(2, 3, 4)
    result = torch.ops.vkops.local_response_norm(x.to(device), size, float(size))
    exact = x.double() / (1 + x.double().square().sum(1, keepdim=True)) ** 0.75
    assert_within_bound(result, exact, exact.abs())


@pytest.mark.parametrize("value", [0.1, 1.7])
def test_equal_terms_of_a_wide_lrn_window_do_not_drift(value):
    x = torch.full((1, 6000, 1), value)
    exact = x.double() / (x.double() ** 2 * 6000)
    assert_within_bound(torch.ops.vkops.local_response_norm(x.to(DEVICE), 12000, 12000.0, 1.0, 0.0), exact, exact)


@devices
def test_lrn_of_zeros_with_k_0_is_nan(device):
    assert check("local_response_norm", torch.zeros(2, 8, 3, 5), 3, k=0.0, device=device).isnan().all()


@devices
def test_fp16_sums_do_not_overflow_on_the_way(device):
    x = torch.full((1, 3, 200, 200), 3.0, dtype=torch.float16)
    assert_equal(check("sum", x, [2, 3], dtype=torch.float32, device=device) / 200**2, [[3, 3, 3]])
    assert_equal(check("sum", torch.cat([x, -x]), device=device), 0)
    assert_equal(check("sum", x, device=device), inf)
    peak = torch.tensor([6e4, 6e4, -6e4], dtype=torch.float16)
    assert_equal(check("cumsum", peak, 0, device=device), [6e4, inf, 6e4])


@devices
def test_narrow_integers_add_up_in_int64(device):
    assert_equal(check("cumsum", torch.ones(300, dtype=torch.bool), 0, device=device), torch.arange(1, 301))
    assert_equal(check("sum", torch.full((5,), 100, dtype=torch.int8), device=device), 500)


@devices
def test_a_million_tenths_do_not_drift(device):
    assert check("sum", torch.full((1_000_000,), 0.1), device=device).item() == pytest.approx(1e5, rel=1e-6)


@pytest.mark.parametrize("shape", [(5_000_000,), (2_500_000, 2)], ids=["row", "columns"])
def test_a_long_running_sum_is_exact_to_the_end(shape):
    ones = torch.ones(shape)
    with guarded():
        on_device = ones.to(DEVICE)
        running, total = torch.ops.vkops.cumsum(on_device, 0).cpu(), torch.ops.vkops.sum(on_device, 0).cpu()
    assert torch.equal(running, ones.cumsum(0))
    assert torch.equal(total, running[-1])


@pytest.mark.parametrize("bad", [inf, nan])
@pytest.mark.parametrize(("shape", "dim"), [((3, 37), 1), ((2, 70001), 1), ((20011, 3), 0)])
def test_a_bad_value_reaches_only_later_sums_of_its_own_line(shape, dim, bad):
    x = random(*shape)
    x.movedim(dim, -1)[1, 20] = bad
    assert (~check("cumsum", x, dim).isfinite()).sum() == shape[dim] - 20
    assert (~check("sum", x, dim).isfinite()).sum() == 1


@layouts
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(4, 9), (9, 6), (4, 6)], ids=str)
def test_nan_does_not_spread_along_a_side_that_keeps_its_size(size, align_corners, layout):
    x = random(1, 4, 4, 6).contiguous(memory_format=layout)
    x[0, 1, 2, 3] = nan
    ours, theirs = (F.interpolate(t, size, mode="bilinear", align_corners=align_corners) for t in (x.to(DEVICE), x))
    torch.testing.assert_close(ours.cpu(), theirs, equal_nan=True)


rows_of = pytest.mark.parametrize("length", [37, 40001])


@rows_of
def test_a_spread_may_have_squares_that_overflow(length):
    x = random(6, length) * torch.tensor([1, 1e18, 1e19, 1e25, 1e37, 1])[:, None]
    x[5, :2] = torch.tensor([3e38, -3e38])
    for function in (torch.var, torch.std):
        torch.testing.assert_close(function(x.to(DEVICE), 1).cpu(), function(x.double(), 1).float(), rtol=1e-5, atol=0)
    torch.testing.assert_close(F.layer_norm(x[3:4].to(DEVICE), [length]).cpu(), F.layer_norm(x[3:4] / 1e20, [length]))


@rows_of
def test_equal_numbers_have_no_spread_however_large(length):
    x = torch.tensor([0.1, -1e9, 1.2345e15, 1e22, -1e30, 3e38])[:, None].repeat(1, length)
    deviation, mean = torch.std_mean(x.to(DEVICE), 1)
    assert_equal(deviation.cpu(), torch.zeros(6))
    assert_equal(mean.cpu(), x[:, 0])
    assert_equal(F.layer_norm(x.to(DEVICE), [length]).cpu(), torch.zeros_like(x))


@rows_of
def test_the_mean_beside_a_variance_keeps_an_infinity(length):
    x = random(6, length)
    x[0, 0], x[1, 20], x[2, -1], x[3, ::9], x[4, 0], x[4, -1], x[5, 3] = inf, -inf, inf, inf, inf, -inf, nan
    variance, mean = torch.var_mean(x.to(DEVICE), 1)
    assert_equal(variance.cpu(), [nan] * 6)
    assert_equal(mean.cpu(), [inf, -inf, inf, inf, nan, nan])


@devices
def test_the_input_is_cast_before_it_is_added(device):
    assert_equal(check("sum", torch.full((64,), 0.9), dtype=torch.int32, device=device), 0)
    assert_equal(check("sum", torch.tensor([1.0, -1.0]), dtype=torch.bool, device=device), True)
    assert_equal(check("sum", torch.tensor([2049.0, -2048.0]), dtype=torch.float16, device=device), 0)
