"""Samples for the operators that move data. Their results are exact."""

import torch

from ops.samples import FIRST, FP16, FP32, SIZES, T, large, samples_of, transposed


def indices(bound, *shape, dtype=torch.int64, wrap=False, view=lambda x: x, offset=0):
    def within(x):
        return view(x.remainder_(2 * bound).sub_(bound) if wrap else x.remainder_(bound))

    return T(*shape, dtype=dtype, view=within, offset=offset)


def gather_oracle(input, indices, wrap=False, order=None):
    places = torch.broadcast_tensors(
        torch.arange(input[(0,) * len(indices)].numel()).view(input.shape[len(indices) :]), *indices
    )
    flat = input.reshape(*input.shape[: len(indices)], -1)[(*places[1:], places[0])]
    return torch.empty_permuted(flat.shape, order or list(range(flat.dim())), dtype=flat.dtype).copy_(flat)


def band_oracle(input, low=None, high=None):
    input = input if low is None else input.triu(low)
    return input if high is None else input.tril(high)


cat = samples_of("_cat", exactly=torch.cat)
cat("typical", [T(2, 16, 3, 5), T(2, 8, 3, 5), T(2, 24, 3, 5)], 1)
cat("many", [T(2, 1 + i % 3, 3, 3) for i in range(19)], 1, dtypes=SIZES)
cat("first_dim", [T(2, 3, 4, 5), T(1, 3, 4, 5)], dtypes=FP32)
cat("last_dim", [T(2, 3, 4, 5), T(2, 3, 4, 1), T(2, 3, 4, 0), T(2, 3, 4, 2)], -1, dtypes=FP16)
cat("pixels", [T(2, 8, 1, 1), T(2, 4, 1, 1)], 1, dtypes=FP32)
cat("volumes", [T(2, 3, 2, 3, 4), T(2, 5, 2, 3, 4)], 1, dtypes=FP32)
cat("slices", [T(3, 12, 2, 2, view=lambda x: x[:, 4:])] * 6, 1, dtypes=FP32)
cat("odd_offsets", [T(3, 8, offset=1), T(3, 8, offset=2)], 1, layouts=FIRST)
cat("views", [T(1, 4, view=lambda x: x.expand(3, 4)), T(3, 2), T(5, 3, view=transposed), T(3, 1)], 1, layouts=FIRST)
cat("promoted", [T(3, 2), T(3, 4, dtype=torch.int8), T(3, 2), T(3, 2)], 1, layouts=FIRST)
cat("empty_vector", [T(0), T(2, 3), T(0, dtype=torch.float32), T(2, 1)], 1, layouts=FIRST)
cat("only_empty_vectors", [T(0), T(0)], 3, layouts=FIRST, dtypes=FP32)
cat("one", [T(3, 4)], layouts=FIRST, dtypes=FP32)

gather = samples_of("_gather", FIRST, exactly=gather_oracle)
gather("typical", T(11, 24), [indices(11, 3, 5, 1)])
gather("rows", T(7, 16), [indices(7, 9, 1, dtype=torch.int32, wrap=True)], True, dtypes=SIZES)
gather("odd_rows", T(7, 5, offset=1), [indices(7, 9, 1, offset=1)])
gather("elements", T(9, 3, 8), [indices(9, 3, 8)], dtypes=SIZES)
gather("transposed", T(8, 6, view=transposed), [indices(6, 8, 4, view=transposed)], False, [1, 0], dtypes=FP32)
gather("two_indices", T(4, 5, 8), [indices(4, 3, 1, 1, wrap=True), indices(5, 6, 1, wrap=True)], True)
gather("three_indices", T(4, 1, 3), [indices(4, 5), indices(1, 2, 1, dtype=torch.int32), indices(3)], dtypes=FP32)
gather("expanded", T(1, 4, view=lambda x: x.expand(5, 4)), [indices(5, 3, 1), indices(4, 2)], dtypes=FP32)
gather("high_rank", T(3, 2, 1, 3, 1, 2, 1), [indices(3, 1, 2, 1, 3, 1, 2)], dtypes=FP32)
gather("scalar", T(5), [indices(5)], dtypes=FP32)
gather("empty", T(5, 3), [indices(5, 0, 1)], dtypes=FP32)

band = samples_of("_band", FIRST, exactly=band_oracle)
band("typical", T(2, 9, 16), None, 0)
band("upper", T(5, 16), 3, dtypes=SIZES)
band("both_sides", T(3, 7, 5, view=transposed), -1, 2)
band("far_diagonals", T(4, 4, offset=1), -(2**40), 2**40, dtypes=FP32)
band("nothing_left", T(4, 4), 2**40, dtypes=FP32)
band("empty", T(0, 4), 0, dtypes=FP32)


large("_cat", [T(2**30 - 1), T(2**30)])
large("_cat", [T(2**27, 3), T(2**27, 5)], 1)
large("_gather", T(1000, 15), [T(2**27, 1, dtype=torch.int64)])
large("_band", T(46000, 46001), None, 0)
