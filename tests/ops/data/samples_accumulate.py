"""Samples for adding through indices. Rows of 16 elements and more are sorted, as is anything for a large target."""

import math

import torch
from support import FLOATS, INTEGERS, assert_within_bound

from ops import oracles
from ops.data.samples import gather_oracle, indices
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed

INT64 = (torch.int64,)


def accumulate_oracle(input, indices, values, wrap=False, alpha=1):
    places = gather_oracle(torch.arange(input.numel()).view(input.shape), indices)
    terms = values if alpha == 1 else values * alpha
    return input.flatten().index_put((places,), terms, accumulate=True).view(input.shape)


def assert_summed(result, oracle, input, indices, values, wrap=False, alpha=1):
    assert result.dtype == input.dtype and result.is_contiguous()
    if not input.is_floating_point():
        oracles.assert_same(result, oracle, input, indices, values, wrap, alpha)
        return
    input, values = input.double(), values.double()
    terms = oracle(input.abs(), indices, values.abs(), wrap, abs(alpha))
    assert_within_bound(result, oracle(input, indices, values, wrap, alpha), terms)


def not_finite(x):
    x.view(-1)[:5] = torch.tensor([math.inf, -math.inf, math.nan, math.inf, -math.inf])
    return x


def of_all_sizes(x):
    return x * torch.logspace(-30, 37, len(x))


def given(index):
    return [T(view=lambda _: index)]


add = samples_of("_accumulate", FIRST, exactly=accumulate_oracle)
oracles.JUDGES["_accumulate"] = assert_summed
add("typical", T(11, 24), [indices(11, 30, 1)], T(30, 24))
add("rows", T(7, 16), [indices(7, 90, 1, dtype=torch.int32, wrap=True)], T(90, 16), True, dtypes=INTEGERS)
add("elements", T(37), [indices(37, 3001, wrap=True)], T(3001), True, dtypes=FLOATS + INTEGERS)
add("scaled_rows", T(11, 24), [indices(11, 30, 1)], T(30, 24), False, -3, dtypes=FP32 + INT64)
add("scaled_elements", T(37), [indices(37, 301)], T(301), False, -3, dtypes=(*FP32, torch.int8))
add("all_sizes", T(300, scale=0), given(torch.arange(3000) // 10), T(3000, view=of_all_sizes), dtypes=FP32)
add("not_finite_elements", T(4), given(torch.tensor([0, 1, 2, 3, 3, 0, 1, 2, 3])), T(9, view=not_finite))
add("not_finite_rows", T(3, 24), [indices(3, 30, 1)], T(30, 24, view=not_finite))
add("odd_rows", T(7, 17), [indices(7, 9, 1, offset=1)], T(9, 17, offset=1))
add("rows_of_two_dimensions", T(7, 3, 8), [indices(7, 90, 1, 1)], T(3, 90, 8, view=lambda x: x.transpose(0, 1)))
add("rows_of_three_dimensions", T(7, 3, 4, 5), [indices(7, 9, 1, 1, 1)], T(9, 3, 5, 4, view=transposed), dtypes=FP32)
add("one_row", T(7, 16), [indices(7, 1, 1)], T(1, 16), dtypes=FP32)
add("one_value", T(7, 16), [indices(7, 9, 1)], T(), dtypes=FP32)
add("two_indices", T(4, 5, 8), [indices(4, 3, 1, 1, wrap=True), indices(5, 6, 1, wrap=True)], T(3, 6, 8), True)
add("large_target", T(20011), [indices(20011, 5003)], T(5003), dtypes=FP16 + INT64)
add("long_runs", T(3, 16), [indices(3, 20011, 1)], T(20011, 16), dtypes=FP32 + FP16 + INT64)
add("empty", T(5, 3), [indices(5, 0, 1)], T(0, 3), dtypes=FP32)

large("_accumulate", T(1000, 16), [T(2**27 - 1, 1, dtype=torch.int64)], T(2**27 - 1, 16))
large("_accumulate", T(1000), [T(2**31 - 1, dtype=torch.int64)], T(2**31 - 1))
large("_accumulate", T(2**31 - 1), [T(2**31 - 1, dtype=torch.int64)], T(2**31 - 1))
