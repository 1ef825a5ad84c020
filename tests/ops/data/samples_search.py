"""Samples for binary search."""

import math

import torch
from support import FLOATS, INTEGERS

from ops.samples import BF16, FIRST, FP16, FP32, T, large, samples_of, transposed


def oracle(input, boundaries, out_int32=False, right=False):
    return torch.searchsorted(boundaries.contiguous(), input.contiguous(), out_int32=out_int32, right=right)


def ascending(*shape, view=lambda x: x, **options):
    return T(*shape, view=lambda x: view(x.copy_(x.sort().values)), **options)


def holding(*values, dtype=None):
    return T(len(values), dtype=dtype, view=lambda x: x.copy_(torch.tensor(values, dtype=x.dtype)))


def edges(x):
    """Fills 16 elements, in order, with ties and with the values at which a comparison may go wrong."""
    if x.is_floating_point():
        info = torch.finfo(x.dtype)
        sizes = [0.0, info.tiny * info.eps, info.tiny, 1.0, 1.0 + info.eps, info.max, math.inf]
        values = [-size for size in reversed(sizes)] + sizes + [math.nan, -math.nan]
    else:
        info = torch.iinfo(x.dtype)
        inner = [-(2**32) - 1, -(2**32), -(2**31) - 1, -1, 0, 0, 1, 2**31 - 1, 2**31, 2**32, 2**53, 2**53 + 1]
        values = sorted(
            min(max(v, info.min), info.max) for v in [*inner, info.min, info.min + 1, info.max - 1, info.max]
        )
    return x.copy_(torch.tensor(values, dtype=x.dtype))


NUMBERS, EDGES = FLOATS + INTEGERS[1:], T(16, view=edges)

search = samples_of("_searchsorted", FIRST, exactly=oracle)
search("typical", T(2, 8, 5, 7), ascending(37), layouts=(False, True))
search("edges", EDGES, EDGES, dtypes=NUMBERS)
search("edges_right", EDGES, EDGES, right=True, dtypes=NUMBERS)
search("out_int32", T(301), ascending(16), out_int32=True)
search("rows", T(2, 3, 45), ascending(2, 3, 7), dtypes=(*FP32, *FP16, torch.int8, torch.int64))
search("one_a_row", T(5, 1), ascending(5, 1), dtypes=FP32)
search("long", T(1001), ascending(70001), dtypes=FP32)
search("unsorted", T(301), T(38), dtypes=FP32)
search("nan_inside", T(301), holding(-1.0, math.nan, 0.0, math.nan, 0.5, 1.0), dtypes=FP32)
search("odd_offsets", T(3, 5, offset=1), ascending(9, offset=3), dtypes=(*FP16, torch.uint8))
search("views", T(9, 4, view=transposed), ascending(4, 22, view=lambda x: x[:, 1::2]))
search("broadcast", T(1, 9, view=lambda x: x.expand(4, -1)), ascending(1, 5, view=lambda x: x.expand(4, -1)))
search("promoted_input", T(301), ascending(9, dtype=torch.float32), dtypes=(*FP16, torch.bool, torch.uint16))
search("promoted_boundaries", T(301, scale=2), holding(-2, 0, 1, dtype=torch.int64), dtypes=(*FP32, *BF16, torch.int8))
search("promoted_both", T(301), ascending(9, dtype=torch.int8), dtypes=(*FP16, torch.uint8))
search("rounded_to_float", holding(2**24 + 1), holding(2.0**24, dtype=torch.float32), dtypes=(torch.int64,))
search("scalar", T(), ascending(9), dtypes=FP32)
search("scalar_is_rounded", T(view=lambda x: x.fill_(1.0001)), holding(1.0, dtype=torch.float16), dtypes=FP32)
search("no_boundaries", T(3, 5), T(0, dtype=torch.int8), dtypes=FP32)
search("empty_rows", T(3, 5), T(3, 0), dtypes=FP32)
search("empty", T(0, 5), ascending(9), dtypes=(*FP32, torch.bool))
large("_searchsorted", T(2**31 - 1), T(2**31 - 1))
large("_searchsorted", T(2**29, 3), T(2**29, 2, dtype=torch.int32))
