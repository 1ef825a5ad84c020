"""Samples for counting in bins. The counts are exact."""

import math

import torch
from support import INTEGERS

from ops.data.samples import indices
from ops.samples import FIRST, FP32, T, large, samples_of


def histogram_oracle(input, bins, low, high, dtype=None):
    if input.is_floating_point():
        return torch.histc(input, bins, low, high)
    counts = [0] * bins
    for x in input.flatten().tolist():
        if low <= x <= high:
            counts[min((x - low) * bins // (high - low), bins - 1)] += 1
    return torch.tensor(counts).to(dtype or input.dtype)


count = samples_of("_histogram", FIRST, exactly=histogram_oracle)
count("typical", T(9, 101), 20, -2, 2.5)
count("on_the_edges", T(2000, view=lambda x: (20 * x).round() / 10), 60, -3, 3)
count("not_finite", T(view=lambda x: x.new_tensor([1, math.nan, math.inf, -math.inf, -0.0])), 3, 0, 2)
count("long", T(70001), 100, -3, 3, dtypes=FP32)
count("many_bins", T(5003), 3001, -3, 3, dtypes=FP32)
count("view", T(6, 19, offset=1, view=lambda x: x[1:, 2::3].mT), 4, -1, 1, dtypes=FP32)
count("integers", T(301, view=lambda x: x % 120 - 9), 7, -5, 100, dtypes=INTEGERS[1:])
count("wide_range", T(301), 1000, -(2**31) + 5, 2**31 - 9, dtypes=(torch.int32,))
count("far_from_0", T(301, view=lambda x: x % 50 + 2**62), 9, 2**62 + 3, 2**62 + 40, dtypes=(torch.int64,))
count("experts", indices(8, 9001, dtype=torch.int32), 8, 0, 7, dtypes=FP32)
count("each_integer", indices(3001, 9001), 3001, 0, 3001, torch.int64, dtypes=FP32)
count("empty", T(0), 4, 0, 1, dtypes=FP32)

large("_histogram", T(2**31 - 1), 100, 0, 1)
large("_histogram", T(2**31 - 1), 2**31 - 1, 0, 1)
