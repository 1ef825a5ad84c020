"""Softmax and the norms on the device, against the CPU."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded, label, random, shaders

from ops.oracles import assert_rounded, assert_rounded_once, check_function
from ops.test_plans import DEVICES
from torch_vkops.ops.norm.normalize import normalize
from torch_vkops.ops.norm.softmax import softmax

aten = torch.ops.aten
layouts = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
held_or_not = pytest.mark.parametrize("length", [5, 20001])


def check(function, *args):
    return check_function(function, function, *args, judge=assert_rounded_once)


@held_or_not
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax, aten._safe_softmax], ids=lambda f: f.__name__)
def test_softmax_of_extreme_rows(function, length):
    x = random(7, length)
    x[0], x[1], x[2], x[3, 1:] = -300, -math.inf, -math.inf, -math.inf
    x[2, 3], x[4, 2], x[5, -1], x[6, 1] = math.nan, math.inf, math.nan, 3e38
    check(lambda x: function(x, 1), x)


@pytest.mark.parametrize("lengths", [(65, 97, 511), (68, 132, 508)], ids=["elements", "vectors"])
def test_softmax_of_rows_that_end_anywhere_in_their_bucket(lengths):
    for length in lengths:
        check(lambda x: x.softmax(1), random(5, length) - 200)


def test_softmax_of_millions():
    x = random(3_000_001) * 3
    assert_rounded(x.to(DEVICE).softmax(0), x.double().softmax(0), atol=0)


def test_half_to_float():
    x = random(5, 64, dtype=torch.float16)
    result = aten._softmax(x.to(DEVICE), 1, True)
    torch.testing.assert_close(result.cpu(), x.float().softmax(1))


def test_a_softmax_in_another_dtype_is_one_launch():
    x = random(5, 64, dtype=torch.float16)
    on_device = x.to(DEVICE)
    with shaders() as names:
        result = on_device.softmax(1, dtype=torch.float32)
    assert names == ["softmax"]
    torch.testing.assert_close(result.cpu(), x.float().softmax(1))


@layouts
def test_norms_and_their_statistics(layout):
    def norms(x, last, channels):
        return (
            F.layer_norm(x, (3, 4), last, last),
            torch.native_layer_norm(x, (3, 4), last, None, 0.1),
            F.rms_norm(x, (3, 4), last, 0.1),
            aten._fused_rms_norm(x, (3, 4), last, 0.1),
            F.group_norm(x, 2, channels, channels),
            torch.native_group_norm(x, channels, channels, 2, 8, 12, 4, 0.1),
            F.instance_norm(x, weight=channels, bias=channels),
        )

    check(norms, random(2, 8, 3, 4).contiguous(memory_format=layout), random(3, 4), random(8))


@held_or_not
def test_layer_norm_of_extreme_rows(length):
    x = random(5, length)
    x[0], x[1], x[2, 1], x[3, -1] = 1234.567, x[1] + 1e6, math.inf, math.nan
    check(lambda x: F.layer_norm(x, (length,)), x)


@pytest.mark.parametrize("pixels", [5, 3001, 20001], ids=["held", "segments", "merged"])
def test_channels_last_group_norm_of_extreme_groups(pixels):
    x = random(1, pixels, 1, 36).permute(0, 3, 1, 2)
    x[:, :6], x[:, 6:12], x[:, 12:18] = 1234.567, x[:, 6:12] + 1e6, x[:, 12:18] * 1e30
    x[0, 18, 1], x[0, 29, -1] = math.inf, math.nan
    actual = F.group_norm(x.to(DEVICE), 6).cpu()
    expected = F.layer_norm(x.double().reshape(6, -1), (6 * pixels,)).view(x.shape)
    torch.testing.assert_close(actual, expected.float(), equal_nan=True)


@pytest.mark.parametrize(
    ("shape", "launches"), [((2, 1280, 16, 16), 1), ((2, 320, 64, 64), 2), ((1, 128, 512, 512), 3)], ids=str
)
def test_channels_last_group_norm_reads_whole_vectors_in_few_launches(shape, launches):
    x = torch.empty(shape, dtype=torch.float16, device="meta", memory_format=torch.channels_last)
    (plan,) = normalize.plans([x, 32, None, None, 1e-5, True, True, None, [], None], DEVICES["large"])
    assert len(plan.launches) == launches
    assert dict(plan.launches[0].constants)["VECTOR"] == dict(plan.launches[-1].constants)["VECTOR"] == 8


def test_statistics_of_no_elements():
    check(lambda x: torch.native_layer_norm(x, (0,), None, None, 1e-5), random(3, 0))


def test_fp16_does_not_overflow_inside():
    check(lambda x: (F.layer_norm(x, (64,)), F.rms_norm(x, (64,), eps=1e-6)), (random(5, 64) * 9000).half())


def test_the_default_eps_of_rms_norm():
    x = (random(5, 64) / 1000).half()
    torch.testing.assert_close(F.rms_norm(x.to(DEVICE), (64,)).cpu(), F.rms_norm(x, (64,)))


@pytest.mark.parametrize("parameters", [torch.float16, torch.float32], ids=label)
def test_statistics_have_the_dtype_of_the_parameters(parameters):
    x, weight = random(5, 64, dtype=torch.float16), random(64, dtype=parameters)
    results = torch.native_layer_norm(x.to(DEVICE), (64,), weight.to(DEVICE), None, 1e-5)
    torch.testing.assert_close(results, torch.native_layer_norm(x, (64,), weight, None, 1e-5), check_device=False)


@torch.no_grad()
def test_instance_norm_keeps_and_uses_running_statistics():
    expected = torch.nn.InstanceNorm2d(8, affine=True, track_running_stats=True)
    actual = copy.deepcopy(expected).to(DEVICE)
    for training in (True, True, False):
        x = random(2, 8, 3, 4) * 3 + 1
        with guarded():
            result = actual.train(training)(x.to(DEVICE))
        torch.testing.assert_close(result.cpu(), expected.train(training)(x))
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), check_device=False)


@pytest.mark.parametrize("grad", [False, True])
def test_layer_norm_is_one_launch(grad):
    layer, x = torch.nn.LayerNorm(96).to(DEVICE), random(2, 7, 96).to(DEVICE)
    with torch.set_grad_enabled(grad), shaders() as names:
        assert layer(x).requires_grad == grad
    assert names == ["normalize"]


@pytest.mark.parametrize("limits", DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=label)
def test_registers_hold_rows_of_up_to_4096(dtype, limits):
    for length in (7, 96, 197, 768, 4095, 4096):
        x = torch.empty(12608, length, dtype=dtype, device="meta")
        plans = softmax.plans([x, 1, "softmax", None], limits)
        plans += normalize.plans([x, 1, x[0], x[0], 1e-5, True, False, None, [], None], limits)
        assert [len(plan.launches) for plan in plans] == [1, 1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.softmax(3),
        lambda x, w: x.long().softmax(0),
        lambda x, w: F.layer_norm(x, (4,)),
        lambda x, w: F.layer_norm(x, ()),
        lambda x, w: F.layer_norm(x, (5,), w),
        lambda x, w: F.layer_norm(x.long(), (5,)),
        lambda x, w: F.rms_norm(w, (4, 4)),
        lambda x, w: F.group_norm(x, 3),
        lambda x, w: F.group_norm(x, 2, w[:3]),
        lambda x, w: F.group_norm(x, 2, w.half()),
        lambda x, w: F.instance_norm(x, use_input_stats=False),
        lambda x, w: F.instance_norm(x, w),
    ],
)
def test_refuses_as_the_cpu_does(function):
    x, weight = random(2, 4, 5), random(4)
    with pytest.raises((RuntimeError, IndexError, ValueError)) as expected:
        function(x, weight)
    with pytest.raises(expected.type) as raised:
        function(x.to(DEVICE), weight.to(DEVICE))
    assert raised.type is expected.type


def test_a_weight_left_on_the_cpu():
    with pytest.raises(RuntimeError, match=f"{DEVICE}.*weight is on cpu"):
        F.layer_norm(random(2, 4).to(DEVICE), (4,), random(4))
