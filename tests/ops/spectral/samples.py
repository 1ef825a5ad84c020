"""Samples for `_fft`. Each length costs a pipeline, so they are chosen to reach each way of planning one."""

import functools
import math

import torch
from support import assert_same_layout

from ops import oracles
from ops.samples import FIRST, FP32, T, large, samples_of, transposed

R, Z = functools.partial(T, dtype=torch.float32), functools.partial(T, dtype=torch.complex64)


def fft_oracle(input, kind, dims, normalization=0, length=0):
    inverse = kind in ("inverse", "from_half")
    norm = ("backward", "ortho", "forward")[2 - normalization if inverse else normalization]
    if kind == "from_half":
        return torch.fft.irfftn(input, [*(input.size(dim) for dim in dims[:-1]), length], dims, norm)
    function = {"forward": torch.fft.fftn, "inverse": torch.fft.ifftn, "to_half": torch.fft.rfftn}[kind]
    return function(input, dim=dims, norm=norm)


def assert_near_in_norm(result, oracle, input, *args, **kwargs):
    """An FFT's error is spread over its result, and grows with the root of the number of stages."""
    exact = oracle(input.to(torch.promote_types(input.dtype, torch.float64)), *args, **kwargs)
    native = oracle(input, *args, **kwargs)
    assert (result.shape, result.dtype) == (native.shape, native.dtype)
    if torch.backends.mkl.is_available():  # with pocketfft, PyTorch's results are always contiguous
        assert_same_layout(result, native)
    error = (result.cpu() - exact).norm()
    assert error <= torch.finfo(torch.float32).eps * math.sqrt(2 + math.log2(result.numel())) * exact.norm()


oracles.ORACLES["_fft"], oracles.JUDGES["_fft"] = fft_oracle, assert_near_in_norm
fft = functools.partial(samples_of("_fft", FIRST), dtypes=FP32)
fft("typical", R(3, 21, 400), kind="to_half", dims=[1, 2])
fft("inverse_of_pairs", Z(19, 513), "from_half", [1], 2, 1024)
fft("every_odd_radix", Z(2, 3 * 5 * 7 * 11 * 13), "forward", [1], 1)
fft("seven_stages", Z(3, 2 * 3**6), "inverse", [-1])
fft("odd_real", R(5, 45), "to_half", [1], 2)
fft("odd_inverse", Z(5, 23), "from_half", [1], 0, 45)
fft("both_halves", R(7, 6, 10), "forward", [0, 2])
fft("odd_both_halves", R(4, 15), "forward", [1])
fft("prime", Z(5, 101), "inverse", [1], 2)
fft("prime_real", R(17, 3), "to_half", [0])
fft("twice_a_prime", Z(3, 38), "from_half", [1], 1, 74)
fft("long_real", R(1, 1 << 15), "to_half", [1])
fft("long_inverse", Z(2, 12001), "from_half", [1], 2, 24000)
fft("long_prime", Z(10007, 2), "forward", [0])
fft("length_1", R(4, 1), "to_half", [1])
fft("length_2", Z(300, 2), "from_half", [1], 0, 2)
fft("odd_offset", R(9, 16, offset=1), "to_half", [1])
fft("transposed", R(16, 40, view=transposed), "to_half", [1])
fft("overlapping_frames", R(2, 200, view=lambda x: x.unfold(1, 16, 5)), "to_half", [2])
fft("broadcast", Z(1, 12, view=lambda x: x.expand(12, -1)), "forward", [0])
fft("high_rank", Z(*[3] * 5, 4, view=lambda x: x[1:, 1:, 1:, 1:, 1:]), "forward", [5])
fft("three_dimensions", Z(4, 6, 3, 5), "from_half", [0, 3, 1], 1, 10)
large("_fft", R(2**20, 2025), "to_half", [1], dtypes=FP32)
large("_fft", Z(2**30), "inverse", [0], dtypes=FP32)
large("_fft", R(2**29 - 3), "to_half", [0], dtypes=FP32)
