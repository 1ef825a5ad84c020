"""Samples for sorting. The results are exact."""

import math

import torch
from support import FLOATS, INTEGERS

from ops import oracles
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed

INT64 = (torch.int64,)


def sort_oracle(input, dim=-1, descending=False, count=None):
    results = torch.sort(input, dim=dim, descending=descending, stable=True)
    return [part if count is None else part.narrow(dim, 0, count).contiguous() for part in results]


def assert_same_bits(results, oracle, *args, **kwargs):
    for actual, expected in zip(results, oracle(*args, **kwargs), strict=True):
        oracles.assert_same(actual, lambda expected=expected: expected)
        assert torch.equal(actual.cpu().signbit(), expected.signbit())


def with_ties(x):
    """Few distinct values, among them both zeros, both infinities and NaNs of both signs."""
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40, -1e-40]).to(x.dtype)
    return torch.where(torch.rand(x.shape) < 0.3, special[torch.randint(8, x.shape)], x.round())


def with_extremes(x):
    info = torch.iinfo(x.dtype)
    return torch.tensor([info.min, info.max, 0, 1, info.max - 1], dtype=x.dtype)[torch.randint(5, x.shape)]


sort = samples_of("_sort", FIRST, exactly=sort_oracle)
oracles.JUDGES["_sort"] = assert_same_bits
sort("typical", T(5, 300))
sort("ties", T(5, 300, view=with_ties), dtypes=FLOATS)
sort("every_dtype", T(3, 37), dtypes=(*INTEGERS, torch.uint16, torch.uint32, torch.uint64, torch.float64))
sort("descending", T(3, 37, view=with_ties), -1, True, dtypes=(*FLOATS, torch.float64))
sort("extremes", T(3, 37, view=with_extremes), dtypes=(torch.int32, torch.int64))
sort("many_short_rows", T(1001, 3), -1, True, 2)
sort("columns", T(3, 70, 5), 1)
sort("channels_last", T(2, 5, 3, 4), 2, layouts=(True,), dtypes=FP32)
sort("transposed", T(6, 9, view=transposed), 0, False, 4, dtypes=FP32)
sort("sliced", T(6, 19, offset=1, view=lambda x: x[1:, 2::3]), 0)
sort("broadcast", T(1, 9, view=lambda x: x.expand(4, -1)), 0, dtypes=FP32)
sort("full_tiles", T(2, 4096), dtypes=FP32)
sort("long_rows", T(2, 20011, view=with_ties), -1, True)
sort("long_integers", T(70001), dtypes=(*INT64, torch.bool))
sort("long_extremes", T(5000, view=with_extremes), dtypes=INT64)
sort("long_columns", T(2, 4099, 3), 1, dtypes=FP32)
sort("long_ascending", T(9001, view=lambda x: x.sort().values), -1, True, dtypes=FP32)
for count in (1, 50, 700, 1500, 5000):
    sort(f"long_first_{count}", T(2, 20011), -1, True, count, dtypes=FP16 + INT64)
sort("length_1", T(4, 1, 3), 1, dtypes=FP32)
sort("scalar", T(), 0, dtypes=FP32)
sort("none_kept", T(3, 4), 1, False, 0, dtypes=FP32)
sort("empty", T(3, 0, 5), 1, dtypes=FP32)

large("_sort", T(2**31 - 1), dtypes=FP32 + INT64)
large("_sort", T(2**31 - 1), 0, True, 50)
large("_sort", T(2**29, 3))
