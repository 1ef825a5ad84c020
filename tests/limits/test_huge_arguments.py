"""A huge argument gives the right value, or a clear error before anything is allocated or launched."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, guarded, shaders

import torch_vkops.functional as V

aten = torch.ops.aten

HUGE = (2**31, 2**32 + 1, 2**62)
NEAR = (2**29 + 1, 2**31 - 1)  # these fit a shader's integers, but their multiples do not
CLEAR = "(?s)^(?!.*(Expected a value of type|out of memory))"


def weight(x, outputs=4, inputs=2, size=3):
    count = outputs * inputs * size * size
    return (torch.arange(count) % 7 - 3.0).view(outputs, inputs, size, size).to(x.device)


def index(x):
    return torch.zeros(2, dtype=torch.int64, device=x.device)


def repeated(x, *shape):
    return x[0, 0, 0, 0].expand(shape)


def hollow(x, n, *shape):
    """An empty tensor with huge strides, as a slice of a large storage has."""
    return x.as_strided(shape, [n] * len(shape))


def stretched(x, n):
    """Its dimensions of size 1 get a huge stride."""
    return x.as_strided(x.shape, [n if size == 1 else step for size, step in zip(x.shape, x.stride(), strict=True)])


def swallowing(pool, x, n):
    return pool(x, 2 * (n // 2) + 1, padding=n // 2)


# Past the size of the input, n makes no difference to these. So the CPU can do them with a small one.
SATURATING = {
    "conv_stride": lambda x, n: F.conv2d(x, weight(x), stride=n),
    "depthwise_stride": lambda x, n: F.conv2d(x, weight(x, 2, 1), stride=n, groups=2),
    "transposed_stride": lambda x, n: F.conv_transpose2d(x[..., :1, :1], weight(x, 2), stride=n),
    "lrn_size": lambda x, n: torch.ops.vkops.local_response_norm(x, n, float(n)),
    "unfold_stride": lambda x, n: F.unfold(x, 2, stride=n),
    "unfold_dilation": lambda x, n: F.unfold(x, 1, dilation=n),
    "diagonals": lambda x, n: torch.stack([x.tril(n), x.tril(-n), x.triu(n), x.triu(-n)]),
    "slice_step": lambda x, n: x[..., 1::n] + 1,
    "shift": lambda x, n: torch.stack([x.long() << n, x.long() >> n]),
    "empty_sums": lambda x, n: torch.stack([x.new_empty(0, n).sum(), x.new_empty(n, 0).prod()]),
    "empty_rows": lambda x, n: x.new_empty(n, 0)[index(x)],
    "empty_matmul": lambda x, n: hollow(x, n, 2, 0) @ hollow(x, n, 0, 3),
    "empty_cropped": lambda x, n: F.pad(x.new_empty(0, n), (0, 2 - n, 1, 1), value=3.0),
    "empty_joined": lambda x, n: torch.cat([x[0, 0], hollow(x, n, 0, 6), x[0, 1]]),
    "no_keys": lambda x, n: F.scaled_dot_product_attention(x[0], hollow(x, n, 2, 0, 6), hollow(x, n, 2, 0, 3)),
    "no_depth": lambda x, n: F.scaled_dot_product_attention(hollow(x, n, 2, 3, 0), hollow(x, n, 2, 5, 0), x[0]),
    "strides_of_ones": lambda x, n: F.conv2d(stretched(x[:, :, :1], n), stretched(weight(x, 1)[:, :, :1], n)),
    "strides_of_padded_ones": lambda x, n: F.conv2d(stretched(x[:, :1], n), stretched(weight(x, 4, 1, 1), n)),
}
# The same, but PyTorch, a limit or a fallback may stand in the way.
BOUNDED = {
    "conv_padding_and_dilation": lambda x, n: F.conv2d(x, weight(x), padding=n, dilation=n),
    "conv_padding_and_stride": lambda x, n: F.conv2d(x, weight(x), padding=n, stride=n),
    "depthwise_padding_and_dilation": lambda x, n: F.conv2d(x, weight(x, 2, 1), padding=n, dilation=n, groups=2),
    "depthwise_padding_and_stride": lambda x, n: F.conv2d(x, weight(x, 2, 1), padding=n, stride=n, groups=2),
    "transposed_padding_and_dilation": lambda x, n: F.conv_transpose2d(x, weight(x, 2), padding=n, dilation=n),
    "max_pool_stride": lambda x, n: F.max_pool2d(x, 2, n, ceil_mode=True),
    "max_pool_dilation": lambda x, n: F.max_pool2d(x, 1, dilation=n, return_indices=True)[1],
    "max_pool_window": lambda x, n: swallowing(F.max_pool2d, x, n // 8),
    "avg_pool_stride": lambda x, n: F.avg_pool2d(x, 2, n),
    "avg_pool_window": lambda x, n: swallowing(lambda *a, **k: F.avg_pool2d(*a, **k, divisor_override=3), x, n // 8),
    "pad_and_crop": lambda x, n: torch.cat([F.pad(x, (m, -m, 0, 0), "replicate") for m in (n, -n)]),
}
# The CPU takes these as they are.
EXACT = {
    "roll": lambda x, n: torch.stack([x.roll(n, 3), x.roll(-n)]),
    "divisor": lambda x, n: F.avg_pool2d(x, 2, divisor_override=n) * float(n),
    "scales": lambda x, n: aten.upsample_nearest2d(x, [3, 4], float(n), float(n)),
    "arange": lambda x, n: torch.arange(-n // 2, n // 2, n // 4 + 1, device=x.device),
    "linspace": lambda x, n: torch.linspace(0, n, 5, device=x.device),
    "empty_elementwise": lambda x, n: (x.new_empty(0, n) + 1).cumsum(1).softmax(1).flip(1).tril(),
    "empty_repeated": lambda x, n: x.repeat(n, 0, 1, 1),
    "empty_identity": lambda x, n: torch.eye(n, 0, device=x.device),
}
# With a positive n these are too large, and with a negative one meaningless.
REFUSED = {
    "conv_padding": lambda x, n: F.conv2d(x, x, padding=n),
    "conv_same": lambda x, n: V.conv2d(x, x[..., :3, :3], padding="same", dilation=n),
    "conv_groups": lambda x, n: F.conv2d(x, x, groups=n),
    "transposed_stride": lambda x, n: F.conv_transpose2d(x[:, :1], x, stride=n),
    "transposed_dilation": lambda x, n: F.conv_transpose2d(x[:, :1], x, dilation=n, output_padding=n - 1),
    "pool_window": lambda x, n: F.max_pool2d(x, n, padding=n // 2),
    "pool_3d": lambda x, n: F.avg_pool3d(x, n, padding=n // 2),
    "adaptive_avg": lambda x, n: F.adaptive_avg_pool2d(x, (n, 1)),
    "adaptive_max": lambda x, n: F.adaptive_max_pool2d(x, (n, 2)),
    "interpolate_size": lambda x, n: F.interpolate(x, (n, 1), mode="bilinear"),
    "interpolate_bytes": lambda x, n: F.interpolate(x.view(torch.uint8), (n, 2), mode="bilinear"),
    "interpolate_antialiased": lambda x, n: F.interpolate(x, (n, 2), mode="bicubic", antialias=True),
    "adaptive_max_3d": lambda x, n: F.adaptive_max_pool3d(x, (n, 2, 1)),
    "conv3d_padding": lambda x, n: F.conv3d(x, x[None], padding=n),
    "transposed_3d_stride": lambda x, n: F.conv_transpose3d(x, x[None], stride=n),
    "interpolate_scale": lambda x, n: F.interpolate(x, scale_factor=float(n)),
    "interpolate_infinite": lambda x, n: F.interpolate(x, scale_factor=n * torch.inf),
    "pad_constant": lambda x, n: F.pad(x, (n, n)),
    "pad_reflect": lambda x, n: F.pad(x, (n, 0, 0, 0), "reflect"),
    "pad_replicate": lambda x, n: F.pad(x, (n, n, 0, 0), "replicate"),
    "pad_circular": lambda x, n: F.pad(x, (n, 0, 0, 0), "circular"),
    "pixel_shuffle": lambda x, n: F.pixel_shuffle(x, n),
    "group_norm": lambda x, n: F.group_norm(x, n),
    "repeat": lambda x, n: x[..., :1].repeat(1, 1, 1, n),
    "arange": lambda x, n: torch.arange(n, device=x.device),
    "arange_step": lambda x, n: torch.arange(0, 1, 1 / n, device=x.device),
    "arange_out": lambda x, n: torch.arange(n, out=x.view(-1)),
    "linspace_out": lambda x, n: torch.linspace(0, 1, n, out=x.view(-1)),
    "eye": lambda x, n: torch.eye(n, device=x.device),
    "eye_out": lambda x, n: torch.eye(n, 1, out=x.view(-1, 1)),
    "empty": lambda x, n: x.new_empty(n, n, 2),
    "sum_of_nothing": lambda x, n: hollow(x, 1, 0, n).sum(0),
    "expanded_pointwise": lambda x, n: repeated(x, n) + 1,
    "expanded_sum": lambda x, n: repeated(x, n).sum(),
    "expanded_clone": lambda x, n: repeated(x, n).clone(),
    "expanded_fill": lambda x, n: repeated(x, n).fill_(1),
    "expanded_softmax": lambda x, n: repeated(x, n).softmax(0),
    "expanded_cat": lambda x, n: torch.cat([repeated(x, n)] * 2),
    "expanded_dot": lambda x, n: repeated(x, n) @ repeated(x, n),
    "expanded_outer": lambda x, n: repeated(x, n // 2**15, 1) @ repeated(x, 1, 2**15),
    "expanded_keys": lambda x, n: F.scaled_dot_product_attention(repeated(x, 1, 1), *[repeated(x, n, 1)] * 2),
    "expanded_index": lambda x, n: x.index_fill_(0, x.view(torch.int64)[0, 0, 0, :1].expand(n), 1.0),
}


@pytest.fixture
def x():
    return 3 * torch.randn(1, 2, 5, 6)


def assert_right(function, x, n, substitute):
    with guarded():
        result = function(x.to(DEVICE), n).cpu()
    torch.testing.assert_close(result, function(x, substitute), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", SATURATING)
def test_an_argument_past_the_input_is_like_any_other(name, x):
    for n in (NEAR[1], *HUGE):
        assert_right(SATURATING[name], x, n, 201)


@pytest.mark.parametrize("name", BOUNDED)
def test_a_window_is_right_as_far_as_it_is_taken(name, x, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    assert_right(BOUNDED[name], x, NEAR[0], 201)
    for n in (NEAR[1], *HUGE):
        try:
            assert_right(BOUNDED[name], x, n, 201)
        except RuntimeError as error:
            assert "the limit on Vulkan" in str(error) or "must fit in 32 bits" in str(error)


@pytest.mark.parametrize("name", EXACT)
def test_a_huge_argument_counts_in_full(name, x):
    for n in (*NEAR, *HUGE):
        assert_right(EXACT[name], x, n, n)


@pytest.mark.parametrize("name", REFUSED)
def test_too_much_is_refused_at_once(name, x):
    on_device = x.to(DEVICE)
    for n in (*HUGE, *(-n for n in HUGE)):
        torch.vulkan.reset_peak_memory_stats()
        before = torch.vulkan.max_memory_allocated()
        with shaders() as ran, pytest.raises(RuntimeError, match=CLEAR):
            REFUSED[name](on_device, n)
        assert (ran, torch.vulkan.max_memory_allocated()) == ([], before), n
    assert torch.equal(on_device.cpu(), x)
