"""PyTorch's pooling, resizing, padding, shuffles and transposed convolution on the device."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, guarded, planning_with, random, shaders
from torch.fx.experimental.proxy_tensor import make_fx

import torch_vkops
from ops.oracles import check_function
from ops.samples import channels_last
from ops.spatial.samples import assert_equal, spoiled
from torch_vkops.plan.planner import Planner

aten = torch.ops.aten
layouts = pytest.mark.parametrize("layout", [torch.clone, channels_last], ids=["nchw", "channels_last"])


def assert_close(result, oracle, *args, **kwargs):
    torch.testing.assert_close(result, oracle(*args, **kwargs), check_device=False, check_stride=True)


# Each takes an image of (2, 8, 6, 10). Those with a shader's name are one launch of it.
FUNCTIONS = {
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1), "pool_small"),
    "max_pool2d_with_indices": (lambda x: F.max_pool2d(x, 2, return_indices=True), "pool"),
    "max_pool1d": (lambda x: F.max_pool1d(x.flatten(2), 3, 2, ceil_mode=True), None),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1), "pool_small"),
    "avg_pool1d": (lambda x: F.avg_pool1d(x[0, 0], 3, 2, 1, count_include_pad=False), None),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), "pool"),
    "global_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, 1), None),
    "adaptive_avg_pool1d": (lambda x: F.adaptive_avg_pool1d(x[0, 0], 4), None),
    "adaptive_max_pool1d": (lambda x: F.adaptive_max_pool1d(x[0, 0], 4, return_indices=True), None),
    "nearest": (lambda x: F.interpolate(x, scale_factor=2), "resize"),
    "bilinear": (lambda x: F.interpolate(x, (11, 16), mode="bilinear"), "resize"),
    "bilinear_default": (lambda x: aten.upsample_bilinear2d.default(x, (11, 16), False, None, 1.65), "resize"),
    "linear": (lambda x: F.interpolate(x[0], scale_factor=1.5, mode="linear", align_corners=True), None),
    "constant_pad": (lambda x: F.pad(x, (1, 1, 2, 0), value=-torch.inf), "pad"),
    "reflect_pad": (lambda x: F.pad(x, (3, 3, -1, 2), "reflect"), "pad"),
    "replicate_pad": (lambda x: F.pad(x, (12, -3, 0, 1, 2, 2), "replicate"), "pad"),
    "circular_pad": (lambda x: F.pad(x, (10, 1, 0, 2), "circular"), "pad"),
    "circular_crop": (lambda x: F.pad(x, (2, -1, -2, 1), "circular"), None),
    "pixel_shuffle": (lambda x: F.pixel_shuffle(x, 2), "copy"),
    "pixel_unshuffle": (lambda x: F.pixel_unshuffle(x, 2), "copy"),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 4), "copy"),
}


@layouts
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_the_cpu(name, layout):
    (function, shader), x = FUNCTIONS[name], layout(random(2, 8, 6, 10))
    check_function(function, function, x, judge=assert_close)
    if shader:
        x = x.to(DEVICE)
        with shaders() as names:
            function(x)
        assert names == [shader]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [("max_pool2d", "vkops._max_pool2d.default"), ("global_avg_pool2d", "mean"), ("bilinear", "vkops._resize")],
)
def test_traced_graphs_keep_the_operator(name, wanted):
    graph = make_fx(FUNCTIONS[name][0])(channels_last(random(2, 8, 6, 10)).to(DEVICE))
    assert wanted in graph.code
    assert "as_strided_" not in graph.code


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_takes_the_pixels_that_the_cpu_takes(mode):
    def resize(x, **how):
        return F.interpolate(x, mode=mode, **how)

    for old in (1, 2, 3, 7, 14, 26, 49, 150):
        line = torch.arange(float(old)).view(1, 1, old)
        for new in (1, 3, 22, 41, 46, 47, 82, 123, 333):
            check_function(resize, resize, line, size=new, judge=assert_equal)
        for scale in (1.005, 1.1, 1.7, 2.005, 2.3):  # the CPU ignores a scale that just keeps or doubles a small image
            check_function(resize, resize, line, scale_factor=scale, judge=assert_equal)
            check_function(resize, resize, line[None], scale_factor=scale, judge=assert_equal)


@layouts
@pytest.mark.parametrize("candidate", [0, -1, -2])
def test_each_height_of_strip_pools_alike(candidate, layout):
    x = layout(spoiled(random(2, 8, 13, 12)))
    with planning_with(Planner, "choose", lambda _, ranked, *sizes: ranked(*sizes)[candidate]):
        check_function(F.max_pool2d, F.max_pool2d, x, 3, 2, 1, judge=assert_equal)
        check_function(F.avg_pool2d, F.avg_pool2d, x, 3, 2, 1, True, False)


def test_a_mean_of_large_halves_does_not_overflow():
    x = torch.full((1, 4, 12, 12), 60000.0, dtype=torch.float16)
    for size in (2, 12):
        assert F.avg_pool2d(x.to(DEVICE), size).cpu().unique().tolist() == [60000]


def test_out_forms():
    x = random(2, 3, 6, 10)
    values, indices = torch.empty(0, device=DEVICE), torch.empty(0, dtype=torch.int64, device=DEVICE)
    aten.max_pool2d_with_indices.out(x.to(DEVICE), [2], out=values, indices=indices)
    assert_equal((values, indices), aten.max_pool2d_with_indices, x, [2])


REFUSED = {
    "padding_over_half": lambda x: F.max_pool2d(x, 3, padding=2),
    "window_too_large": lambda x: F.avg_pool2d(x, 7),
    "huge_window": lambda x: F.max_pool2d(x, 2**40, padding=2**39),
    "stride_0": lambda x: F.max_pool2d(x, 2, (0, 1)),
    "divisor_0": lambda x: F.avg_pool2d(x, 2, divisor_override=0),
    "rank_2": lambda x: F.max_pool2d(x[0, 0], 2),
    "rank_4_in_1d": lambda x: F.max_pool1d(x, 2),
    "empty_image": lambda x: F.adaptive_avg_pool2d(x[..., :0], 2),
    "negative_size": lambda x: F.adaptive_max_pool2d(x, (-1, 2)),
    "size_0": lambda x: F.interpolate(x, (0, 2)),
    "integers": lambda x: F.interpolate(x.int(), 2),
    "reflection_too_wide": lambda x: F.pad(x, (0, 0, 6, 0), "reflect"),
    "wraps_twice": lambda x: F.pad(x, (0, 0, 7, 0), "circular"),
    "crops_too_much": lambda x: F.pad(x, (-11, 5)),
    "odd_pad": lambda x: torch.constant_pad_nd(x, (1, 1, 1)),
    "value_overflows": lambda x: F.pad(x.to(torch.int8), (1, 1), value=300),
    "shuffle": lambda x: F.pixel_shuffle(x, 4),
    "unshuffle": lambda x: F.pixel_unshuffle(x, 3),
    "groups": lambda x: F.channel_shuffle(x, 3),
    "output_padding": lambda x: F.conv_transpose2d(x, x.new_zeros(8, 2, 2, 2), stride=2, output_padding=2),
    "channels": lambda x: F.conv_transpose2d(x, x.new_zeros(2, 8, 2, 2)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_what_the_cpu_refuses(name):
    x = random(2, 8, 6, 10)
    with pytest.raises(RuntimeError) as on_cpu:
        REFUSED[name](x)
    with pytest.raises(on_cpu.type):
        call(REFUSED[name], DEVICE, x)


def test_huge_windows_cost_no_more_than_the_image():
    x = random(1, 2, 3, 4)
    with guarded():
        result = F.max_pool2d(x.to(DEVICE), 2**27, 2**31 - 1, 2**26)
    assert torch.equal(result.cpu(), x.amax((2, 3), keepdim=True))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x.double(), 2),
        lambda x: F.interpolate(x.double(), 3, mode="bilinear", antialias=True),
    ],
    ids=["float64", "antialias"],
)
def test_the_rest_is_a_reported_fallback(function, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        check_function(function, function, random(2, 8, 6, 10), judge=assert_close)
    assert profile.fallbacks
