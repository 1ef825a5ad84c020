"""Samples for `cumsum` and `cumprod`."""

import functools

import torch
from support import FLOATS, INTEGERS

from ops import oracles
from ops.samples import FIRST, FP16, FP32, T, along_one_dimension, large, samples_of

along_one_dimension(samples_of("cumsum", FIRST))
large("cumsum", T(2**31 - 1), 0)
large("cumsum", T(2**29, 3), 1)


def near_1(x):
    """Factors whose long products stay in range. Integers are odd, so that theirs do not become 0."""
    return x.sign() * (1 + x / 500) if x.is_floating_point() else x | 1


def assert_multiplied(result, oracle, input, dim, dtype=None):
    exact = oracle(input.double() if input.is_floating_point() else input, dim)
    assert result.dtype == oracle(input, dim, dtype=dtype).dtype
    oracles.assert_rounded(result, exact, rtol=1e-5 + 1e-8 * input.numel(), atol=0)


Factors = functools.partial(T, view=near_1)
cumprod = samples_of("_cumprod", FIRST, exactly=torch.cumprod)
oracles.JUDGES["_cumprod"] = assert_multiplied
cumprod("typical", Factors(3, 37), 1)
cumprod("integers", T(3, 37), 1, dtypes=INTEGERS)
cumprod("columns", Factors(2, 37, 12), 1, dtypes=(*FLOATS, torch.int64))
cumprod("long_rows", Factors(2, 70001), 1, dtypes=(*FP32, *FP16, torch.int64))
cumprod("long_columns", Factors(20011, 8), 0, dtypes=(*FP32, *FP16, torch.int32))
cumprod("to_float32", Factors(5, 64), 1, dtype=torch.float32, dtypes=FP16)
cumprod("scalar", T(), 0, dtypes=FP32)
cumprod("empty", T(3, 0), 1, dtypes=FP32)
large("_cumprod", T(2**31 - 1), 0)
large("_cumprod", T(2**28 - 1, 8), 0)
