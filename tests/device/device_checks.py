"""What the device tests share."""

import contextlib
import math

import torch
import torch.nn.functional as F

import torch_vkops
import torch_vkops.functional as V

DEVICE = torch_vkops.device()
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
SIGNED = [torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint8, torch.uint16, torch.uint32, torch.uint64]
CASTABLE = [torch.bool, *SIGNED, *UNSIGNED, *FLOATS]
STORED_ONLY = [torch.float64, torch.complex64, torch.complex128, torch.float8_e4m3fn]
ONE_OF_EACH_SIZE = [torch.uint8, torch.float16, torch.float32, torch.int64, torch.complex128]


def noise(shape, dtype):
    """Random bits, so that floats include NaNs with payloads and subnormals."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    count = math.prod(shape) * dtype.itemsize
    raw = torch.randint(2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).view(shape)


def _bytes(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1)).view(torch.uint8)


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    torch.testing.assert_close(_bytes(actual.cpu()), _bytes(expected), rtol=0, atol=0)


@contextlib.contextmanager
def only_shader(name):
    with torch_vkops.profile() as profile:
        yield
    assert {kernel.name for kernel in profile.kernels} == {name}
    assert not profile.fallbacks


def check_six_operators(device, dtype=torch.float32):
    """Small whole numbers keep every sum exact, in every floating type."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 8, 9, 7), (12, 8, 3, 3), (8, 1, 3, 3), (12,)
    x, dense, depthwise, bias = (torch.randint(-2, 3, shape, generator=generator).float() for shape in shapes)

    def put(tensor):
        return tensor.to(dtype).to(device)

    packed = V.prepack_depthwise_weight(put(depthwise))
    for actual, expected in [
        (V.local_response_norm(put(x), 5, alpha=0.5), F.local_response_norm(x, 5, alpha=0.5)),
        (V.conv2d(put(x), put(dense), put(bias), padding=1), F.conv2d(x, dense, bias, padding=1)),
        (packed, depthwise.view(2, 4, 3, 3).permute(0, 2, 3, 1)),
        (V.depthwise_conv2d(put(x), packed, stride=2), F.conv2d(x, depthwise, stride=2, groups=8)),
        (V.cumsum(put(x), 2), x.cumsum(2)),
        (V.sum(put(x), (0, 3)), x.sum((0, 3))),
    ]:
        assert actual.device.type == torch.device(device).type
        torch.testing.assert_close(actual.cpu(), expected.to(dtype))
