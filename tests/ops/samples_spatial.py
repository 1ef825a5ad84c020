"""Samples and oracles for pooling, resizing, padding and transposed convolution."""

import oracles
import torch
import torch.nn.functional as F
from samples import BF16, FIRST, FP16, FP32, LAST, T, samples_of, transposed
from support import INTEGERS, assert_same_layout
from torch.utils._pytree import tree_leaves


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
plain("strips", T(2, 8, 150, 141), 3, 2, 1, dtypes=FP16)
indexed("integers", T(2, 4, 7, 6), 3, 2, 1, dtypes=INTEGERS[1:], layouts=LAST)
indexed("long", T(1, 1, 1500, 1300), (1500, 1300), dtypes=FP16, layouts=FIRST)

average = operator("_avg_pool2d", F.avg_pool2d)
average("typical", T(2, 16, 13, 12), 3, 2, 1)
average("overhang", T(2, 6, 10, 9), (3, 4), (2, 3), (1, 2), True, dtypes=FP32)
average("without_padding", T(2, 6, 10, 9), (3, 4), (2, 3), (1, 2), True, False, dtypes=FP16)
average("divisor", T(5, 6, 7), 2, divisor_override=3, dtypes=FP32, layouts=FIRST)
average("strips", T(2, 4, 101, 99), 3, 1, 1, False, False, dtypes=FP32)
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
