"""Between them these reach every shader. Each costs a pipeline or more, so they are few, and their sizes have tails."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import torch_vkops.functional as V
from torch_vkops.compiler.frozen import compile
from torch_vkops.conformance.case import Case, Maker

Shape = tuple[int, ...]
_TRANSFER_BYTES = 40 << 20  # more than all the staging buffers hold


def _matrix_units(case: Maker) -> str:
    return "coopmat" if case.dtype.itemsize == 2 else ""


def _nhwc(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return weight.view(-1, 4, *weight.shape[2:]).permute(0, 2, 3, 1).contiguous()


def core(case: Maker, image: Shape, rows: Shape) -> Iterator[Case]:
    """The operators of `torch_vkops.functional`."""
    channels = image[1]
    weight, bias = case.random(channels, 1, 3, 3), (channels,)
    yield case(
        "local_response_norm",
        lambda x: V.local_response_norm(x, 5, alpha=0.1),
        image,
        pytorch=lambda x: F.local_response_norm(x, 5, alpha=0.1),
    )
    yield case(
        "conv2d",
        lambda x, w, b: V.conv2d(x, w, b, padding=1, activation="relu"),
        *(image, (channels, channels, 3, 3), bias),
        pytorch=lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
        leans_on=_matrix_units(case),
    )
    yield case("prepack_depthwise_weight", V.prepack_depthwise_weight, weight, pytorch=_pack)
    yield case(
        "depthwise_conv2d",
        lambda x, w, packed, b: V.depthwise_conv2d(x, packed, b, padding=1),
        *(image, weight, _pack(weight), bias),
        pytorch=lambda x, w, packed, b: F.conv2d(x, w, b, padding=1, groups=channels),
    )
    yield case("cumsum", lambda x: V.cumsum(x, 1), rows, pytorch=lambda x: x.cumsum(1))
    yield case("sum", lambda x: V.sum(x, 1), rows, pytorch=lambda x: x.sum(1))


def _in_every_float(case: Maker) -> Iterator[Case]:
    yield from core(case, (2, 12, 9, 7), (3, 1003))
    heads = [(2, 2, length, 16) for length in (19, 37, 37)]
    special = case.random(6, 37)
    special[0, 3], special[1, 36], special[2, 0] = math.nan, math.inf, -math.inf
    yield case("attention", F.scaled_dot_product_attention, *heads, leans_on=_matrix_units(case))
    yield case("one row by a matrix", F.linear, (1, 300), (37, 300), (37,))
    yield case("add of a view at an odd offset", lambda x, y: x[1:, 3::2] + y.t(), (8, 41), (19, 7))
    yield case("relu of NaN and infinities", torch.relu, special)
    yield case("amax of NaN and infinities", lambda x: x.amax(1), special)
    yield case("softmax of NaN and infinities", lambda x: x.softmax(1), special)


def _chain(x: torch.Tensor) -> torch.Tensor:
    """Each step reads what other workgroups have just written, and its memory is soon reused."""
    for _ in range(50):
        x = x.t().contiguous().add_(x)
        x[1:] += x[:-1].clone()
    return x


def _network(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    y = F.max_pool2d(F.conv2d(x, w, b, padding=1).relu() + x, 2)
    return F.linear((y * torch.sigmoid(y) + 1).mean((2, 3)), head)


def _compiled(*inputs: torch.Tensor) -> torch.Tensor:
    """The second call is a replay with other addresses."""
    network = compile(_network, tuple(tensor * 0 for tensor in inputs))
    return network(*inputs)


def _in_float32(case: Maker) -> Iterator[Case]:
    image, long_heads = (2, 4, 9, 7), [(1, 1, length, 16) for length in (3, 2100, 2100)]
    yield case("a product that is split along k", torch.mm, (3, 16500), (16500, 5))
    yield case("attention with split keys", F.scaled_dot_product_attention, *long_heads)
    yield case("conv_transpose2d", lambda x, w: F.conv_transpose2d(x, w, stride=2), image, (4, 3, 2, 2))
    yield case("cumsum down columns", lambda x: x.cumsum(0), (301, 7))
    yield case("cumsum of one long row", lambda x: x.cumsum(0), (200_003,))
    yield case("layer_norm", lambda x, w, b: F.layer_norm(x, (77,), w, b), (5, 77), (77,), (77,))
    yield case("sin of large angles", lambda x: (x * 1024).sin(), (1001,))
    yield case("cosh", torch.cosh, (1001,))
    yield case("asinh", torch.asinh, (1001,))
    yield case("lerp of an expanded view", lambda x, y: x.lerp(y.expand(7, 33), 0.25), (7, 33), (33,))
    yield case("bilinear resizing", lambda x: F.interpolate(x, (13, 10), mode="bilinear"), image)
    yield case("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (4, 3)), image)
    yield case("bucketize", torch.bucketize, (1001,), case.random(37).sort().values)
    yield case("a compiled network", _compiled, (2, 8, 10, 6), (8, 8, 3, 3), (8,), (5, 8), pytorch=_network)


def _in_float16(case: Maker) -> Iterator[Case]:
    image = _nhwc(case.random(2, 16, 9, 7))
    image[0, 1, 4, 4] = math.nan
    yield case("linear", F.linear, (67, 72), (40, 72), (40,), leans_on="coopmat")
    yield case("max_pool2d of NaN, channels last", lambda x: F.max_pool2d(x, 3, 2, 1), image)
    yield case(
        "depthwise conv2d of NaN, channels last",
        lambda x, w: F.conv2d(x, w, stride=2, padding=1, groups=16),
        *(image, (16, 1, 3, 3)),
    )
    yield case("cat", lambda x, y: torch.cat([x, y[:, 1:], x], 1), (5, 7), (5, 4))


def _in_bfloat16(case: Maker) -> Iterator[Case]:
    yield case("reflection padding", lambda x: F.pad(x, (2, 1, 0, 3), "reflect"), (2, 3, 9, 7))
    yield case("gelu", F.gelu, (1001,))


def _in_int64(case: Maker) -> Iterator[Case]:
    yield case("cumsum", lambda x: x.cumsum(1), (3, 1003))
    yield case("mul", torch.mul, (1001,), (1001,))
    yield case("argmax", lambda x: x.argmax(0), (301, 7))
    yield case("arange", lambda x: torch.arange(2**40, 2**40 + 3003, 3, device=x.device), (1,))


def _in_int32(case: Maker) -> Iterator[Case]:
    large = torch.arange(_TRANSFER_BYTES // 4 + 3, dtype=case.dtype)
    yield case("a large transfer there and back", lambda x: x[1:], large, leans_on="unified_memory")
    yield case("a chain of dependent launches", _chain, (301, 301))
    yield case("indexing", lambda x, i, j: x[i, j], (9, 7), case.indices(9, 33), case.indices(7, 33))
    yield case("scatter", lambda x, i, y: x.scatter(1, i, y), (9, 7), case.indices(7, 9, 1), (9, 1))


def _in_int8(case: Maker) -> Iterator[Case]:
    yield case("a transfer of a view", lambda x: x[1:, 3::2], (8, 41), leans_on="unified_memory")
    yield case("fill of a view", lambda x: x[:, 1:-2].fill_(-3).as_strided((7, 13), (13, 1), 0), (7, 13))
    yield case("tril", torch.tril, (9, 7))
    yield case("sum", lambda x: x.sum(0), (301, 7))


def _in_bool(case: Maker) -> Iterator[Case]:
    yield case("logical_xor", torch.logical_xor, (1001,), (1001,))


def every() -> list[Case]:
    groups = (
        (torch.int32, _in_int32),
        (torch.int8, _in_int8),
        (torch.int64, _in_int64),
        (torch.bool, _in_bool),
        *((dtype, _in_every_float) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        (torch.float16, _in_float16),
        (torch.bfloat16, _in_bfloat16),
        (torch.float32, _in_float32),
    )
    return [case for dtype, group in groups for case in group(Maker(dtype))]
