"""Samples and oracles for pooling, resizing and padding."""

import functools

import torch
import torch.nn.functional as F
from support import INTEGERS, assert_same_layout, assert_within_bound
from torch.utils._pytree import tree_leaves

from ops import oracles
from ops.samples import (
    BF16,
    FIRST,
    FP16,
    FP32,
    HUGE_DEPTH,
    HUGE_IMAGE,
    HUGE_PLANE,
    LAST,
    T,
    large,
    samples_of,
    transposed,
)


def assert_equal(result, oracle, *args, **kwargs):
    for part, expected in zip(tree_leaves(result), tree_leaves(oracle(*args, **kwargs)), strict=True):
        torch.testing.assert_close(part.cpu(), expected, rtol=0, atol=0, equal_nan=True)
        assert_same_layout(part, expected)


def operator(name, oracle, judge=oracles.assert_right):
    oracles.ORACLES[name], oracles.JUDGES[name] = oracle, judge
    return samples_of(name)


def spoiled(x):
    """Ties, infinities and NaN."""
    x.round_()
    x[x == 2], x[x == -1], x[x == -2] = torch.nan, -torch.inf, torch.inf
    return x


plain = operator("_max_pool2d", F.max_pool2d, assert_equal)
indexed = operator("_max_pool2d_with_indices", torch.ops.aten.max_pool2d_with_indices, assert_equal)
for pool in (plain, indexed):
    pool("typical", T(2, 16, 13, 12), 3, 2, 1)
    pool("spoiled", T(2, 8, 9, 10, view=spoiled), 3, 2, ceil_mode=True)
    pool("dilated", T(2, 3, 9, 10, view=spoiled), (2, 3), (1, 2), 1, (3, 2), True, dtypes=FP16)
    pool("no_taps", T(2, 2, 1, 1), 2, 1, 1, 2, dtypes=(*FP32, torch.int16), layouts=FIRST)
    pool("wide", T(2, 4, 30, 41, view=spoiled), (20, 25), 7, 3, dtypes=BF16)
    pool("unbatched_view", T(3, 9, 8, offset=1, view=transposed), 2, dtypes=FP16, layouts=FIRST)
    pool("empty_batch", T(0, 3, 4, 4), 2, dtypes=FP32)
indexed("integers", T(2, 4, 7, 6), 3, 2, 1, dtypes=INTEGERS[1:], layouts=LAST)
indexed("long", T(1, 1, 1500, 1300), (1500, 1300), dtypes=FP16, layouts=FIRST)

average = operator("_avg_pool2d", F.avg_pool2d)
average("typical", T(2, 16, 13, 12), 3, 2, 1)
average("overhang", T(2, 6, 10, 9), (3, 4), (2, 3), (1, 2), True, dtypes=FP32)
average("without_padding", T(2, 6, 10, 9), (3, 4), (2, 3), (1, 2), True, False, dtypes=FP16)
average("divisor", T(5, 6, 7), 2, divisor_override=3, dtypes=FP32, layouts=FIRST)
average("wide", T(2, 8, 20, 23), (7, 9), 5, 3, True, dtypes=FP16)
average("long", T(1, 1, 1500, 1300, view=lambda x: x.fill_(0.1)), (1500, 1300), dtypes=FP32, layouts=FIRST)

for pool in (
    operator("_adaptive_avg_pool2d", torch.ops.aten._adaptive_avg_pool2d),
    operator("_adaptive_max_pool2d", torch.ops.aten.adaptive_max_pool2d, assert_equal),
):
    pool("typical", T(2, 8, 13, 10), (6, 4))
    pool("even", T(2, 6, 12, 8), (6, 2), dtypes=FP16)
    pool("larger", T(3, 3, 4), (7, 9), dtypes=FP32, layouts=FIRST)
    pool("few", T(1, 4, 47, 61, view=lambda x: x[:, :, 1:]), (3, 2), dtypes=FP32)
    pool("empty", T(1, 2, 3, 4), (0, 2), dtypes=FP32)


def max_pool3d_with_indices(input, *args, **kwargs):
    """For a window of only -inf, the CPU's channels-last kernel gives an index in the wrong plane."""
    values, indices = torch.ops.aten.max_pool3d_with_indices(input, *args, **kwargs)
    return values, indices.copy_(torch.ops.aten.max_pool3d_with_indices(input.contiguous(), *args, **kwargs)[1])


for pool in (
    operator("_max_pool3d", F.max_pool3d, assert_equal),
    indexed3d := operator("_max_pool3d_with_indices", max_pool3d_with_indices, assert_equal),
):
    pool("typical", T(2, 8, 4, 7, 6), 2)
    pool("spoiled", T(2, 4, 5, 6, 7, view=spoiled), 3, 2, 1, ceil_mode=True, dtypes=FP32)
    pool("dilated", T(2, 3, 9, 8, 10, view=spoiled), (2, 1, 3), (1, 3, 2), (1, 0, 1), (3, 1, 2), True, dtypes=FP16)
    pool("no_taps", T(2, 2, 1, 1, 1), 2, 1, 1, 2, dtypes=(*FP32, torch.int16), layouts=FIRST)
    pool("wide", T(2, 4, 9, 10, 21, view=spoiled), (5, 6, 13), 3, 2, dtypes=BF16)
    pool("view", T(1, 3, 4, 9, 8, offset=1, view=transposed), 2, dtypes=FP16, layouts=FIRST)
    pool("empty_batch", T(0, 3, 4, 4, 4), 2, dtypes=FP32, layouts=FIRST)
indexed3d("integers", T(2, 4, 3, 5, 4), 2, 1, 1, dtypes=(torch.int8, torch.int64), layouts=LAST)

for pool in (
    operator("_adaptive_avg_pool3d", torch.ops.aten._adaptive_avg_pool3d),
    operator("_adaptive_max_pool3d", torch.ops.aten.adaptive_max_pool3d, assert_equal),
):
    pool("typical", T(2, 4, 7, 9, 10), (3, 4, 6))
    pool("even", T(2, 6, 4, 6, 8), (2, 6, 2), dtypes=FP16, layouts=FIRST)
    pool("larger", T(1, 2, 2, 3, 4), (3, 7, 9), dtypes=FP32, layouts=FIRST)
    pool("long", T(1, 2, 31, 47, 61), (1, 1, 2), dtypes=FP32, layouts=FIRST)
    pool("empty", T(1, 2, 3, 4, 5), (0, 2, 2), dtypes=FP32, layouts=FIRST)


def interpolate(input, size, mode, align_corners=False, scales=None, antialias=False):
    names = {"linear": ("linear", "bilinear", "trilinear")[len(size) - 1], "cubic": "bicubic"}
    corners = {"align_corners": align_corners} if mode in names else {}
    return F.interpolate(input, None if scales else size, scales, names.get(mode, mode), **corners, antialias=antialias)


def assert_resized(result, oracle, input, size, mode, *args, **kwargs):
    """Against fp32, whose rounding of positions is part of the meaning."""
    if mode.startswith("nearest"):
        return assert_equal(result, oracle, input, size, mode, *args, **kwargs)
    assert result.dtype == input.dtype
    sides = (-3, -2, -1) if len(size) == 3 else (-2, -1)
    exact = oracle(input.float(), size, mode, *args, **kwargs)
    assert_same_layout(result, exact)
    return assert_within_bound(result, exact.double(), input.abs().sum(sides, keepdim=True).clamp(max=4).double())


resize = operator("_resize", interpolate, assert_resized)
resize("typical", T(2, 16, 5, 6), [11, 16], mode="linear")
resize("corners", T(2, 6, 9, 7), [4, 18], "linear", True, dtypes=FP32)
resize("scaled", T(1, 3, 9, 7), [15, 7], "linear", scales=[1.7, 1.1], dtypes=FP32)
resize("one_pixel", T(2, 3, 4, 1), [1, 5], "linear", True, dtypes=FP32, layouts=FIRST)
resize("line", T(2, 3, 9), [20], "linear", dtypes=FP16)
resize("cubic", T(1, 8, 7, 7), [12, 10], "cubic")
resize("cubic_corners", T(1, 3, 7, 9, offset=1), [3, 13], "cubic", True, dtypes=FP32)
resize("nearest", T(2, 16, 5, 6, view=spoiled), [10, 16], "nearest")
resize("nearest_bytes", T(2, 16, 5, 6), [7, 16], "nearest", dtypes=(torch.uint8,))
resize("exact_view", T(2, 5, 9, 14, view=lambda x: x[:, 1:, :, ::2]), [6, 9], "nearest-exact", dtypes=BF16)
resize("empty_batch", T(0, 3, 4), [8], "nearest", dtypes=FP32, layouts=FIRST)
resize("volume", T(2, 8, 3, 4, 5), [6, 7, 8], "linear")
resize("volume_corners", T(1, 3, 4, 5, 3), [4, 2, 7], "linear", True, dtypes=FP32)
resize("volume_nearest", T(2, 4, 3, 5, 6), [7, 4, 16], "nearest", dtypes=(*FP32, torch.uint8))
resize("volume_exact", T(1, 2, 9, 5, 4), [4, 8, 6], "nearest-exact", scales=[0.5, 1.7, 1.5], dtypes=FP16)

smooth = operator("_resize_antialiased", functools.partial(interpolate, antialias=True), assert_resized)
smooth("typical", T(2, 4, 23, 20), [7, 8], mode="linear")
smooth("cubic", T(2, 3, 9, 31), [14, 6], "cubic")
smooth("corners", T(1, 3, 19, 7, offset=1), [1, 5], "cubic", True, dtypes=FP32)
smooth("scaled", T(1, 3, 19, 7), [7, 7], "linear", scales=[0.4, 1.1], dtypes=FP32)
smooth("unchanged", T(1, 3, 5, 7, view=transposed), [7, 5], "linear", dtypes=FP32, layouts=FIRST)
smooth("many_rows", T(3, 5, 101, 131), [67, 85], "linear", dtypes=FP32, layouts=FIRST)
smooth("empty_batch", T(0, 3, 4, 4), [2, 2], "linear", dtypes=FP32, layouts=FIRST)


def by_tables(input, down, across):
    """Multiplies by a dense matrix for each table, and rounds to bytes after each."""
    result = input.long()
    for table in (across, down):
        if table is not None:
            matrix = torch.zeros(result.shape[-1], table.shape[1], dtype=torch.int64)
            matrix.scatter_(0, table[0] + torch.arange(len(table) - 1)[:, None], table[1:].long())
            result = ((result @ matrix + 2**21) // 2**22).clamp(0, 255)
        result = result.mT
    return torch.empty_like(F.interpolate(input, result.shape[2:])).copy_(result)


def weights(old, new, taps):
    def as_table(table):
        table.remainder_(2**23 // taps).sub_(2**22 // taps // 2)[0].remainder_(old - taps + 1)
        return table

    return T(1 + taps, new, dtype=torch.int32, view=as_table)


tabled = operator("_resize_bytes", by_tables, assert_equal)
tabled("typical", T(2, 3, 9, 14, dtype=torch.uint8), weights(9, 5, 4), weights(14, 8, 3))
tabled("across", T(2, 4, 9, 14, dtype=torch.uint8, offset=1), None, weights(14, 7, 2), dtypes=FP32)
tabled("many_rows", T(3, 5, 101, 31, dtype=torch.uint8), weights(101, 67, 3), weights(31, 85, 2), dtypes=FP32)

pad = operator("_pad", F.pad, assert_equal)
pad("typical", T(2, 8, 5, 6), [1, 1, 2, 0], value=1.5)
pad("aligned", T(3, 5, 16), [8, -8, -1, 2], dtypes=FP16, layouts=FIRST)
pad("crop", T(2, 8, 5, 6), [-1, -2, 0, -1], dtypes=FP32)
pad("types", T(3, 7, offset=1), [2, 7], value=1, dtypes=(torch.bool, torch.int64, torch.complex128), layouts=FIRST)
pad("high_rank", T(2, 3, 2, 3, 2, 3), [1, 0, 0, 1, -1, 2, 1, 1, 2, -1, 0, 1], value=-2, dtypes=FP32, layouts=FIRST)
pad("nothing_inside", T(2, 0, 3), [0, 0, 1, 1], value=3, dtypes=FP32, layouts=FIRST)
pad("scalar", T(), [], dtypes=FP32, layouts=FIRST)
for _mode in ("reflect", "replicate", "circular"):
    pad(_mode, T(2, 8, 5, 6), [3, 3, 4, 1], _mode, dtypes=FP16)
    pad(f"{_mode}_3d", T(2, 3, 4, 5, 6), [1, 2, 0, 3, 2, 2], _mode, dtypes=FP32, layouts=LAST)
pad("reflect_cropped", T(3, 9, view=transposed), [-1, 2], "reflect", dtypes=FP32, layouts=FIRST)

for name in ("_max_pool2d", "_max_pool2d_with_indices", "_avg_pool2d"):
    for input, size in [(HUGE_PLANE, 2), (HUGE_IMAGE, 3), (HUGE_IMAGE, 1024)]:
        large(name, input, size, [1, 1])
for name in ("_adaptive_avg_pool2d", "_adaptive_max_pool2d"):
    for input, size in [(HUGE_IMAGE, 1), (HUGE_IMAGE, 1000), (HUGE_DEPTH, 7)]:
        large(name, input, size)
for mode in ("nearest", "linear"):
    large("_resize", T(1, 3, 64, 64), [26000, 26001], mode)
    large("_resize", T(1, 3, 8, 8, 8), [800, 900, 901], mode)
large("_resize_antialiased", HUGE_IMAGE, [1000, 2000], "cubic")
large("_resize_bytes", T(16, 32, 1024, 2047, dtype=torch.uint8), weights(1024, 1000, 4), weights(2047, 2000, 4))
for name in ("_max_pool3d", "_max_pool3d_with_indices", "_adaptive_avg_pool3d", "_adaptive_max_pool3d"):
    for size in (5, 100):
        large(name, T(2, 8, 512, 512, 511), size)
for mode in ("constant", "reflect"):
    large("_pad", HUGE_IMAGE, [1, 2, 3, 4], mode)
