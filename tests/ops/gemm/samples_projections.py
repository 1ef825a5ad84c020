"""Samples and the oracle of `_projections`."""

import itertools

import torch

from ops import oracles
from ops.epilogues import applied, fused
from ops.gemm.samples_quantized import dequantized, int4, int8
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed


def oracle(input, weights, scales, biases, group_size=None, gated=False, gain=None, eps=0.0, **epilogue):
    sums = []
    if gain is not None:
        input = torch.nn.functional.rms_norm(input, gain.shape, gain.to(input.dtype), eps)
    for weight, own_scales, bias in itertools.zip_longest(weights, scales, biases):
        matrix = dequantized(weight, own_scales, input.shape[1], group_size).to(input.dtype) if scales else weight
        sums.append(oracles.matmul(input, matrix.t(), bias))
    return applied(sums[0], **epilogue) * sums[1] if gated else applied(torch.cat(sums, 1), **epilogue)


def quantized(make, widths, *args, **options):
    return map(list, zip(*(make(n, *args, **options) for n in widths), strict=True))


oracles.ORACLES["_projections"] = oracle
add = samples_of("_projections", FIRST)
add("typical", T(1, 328), [T(21, 328), T(6, 328), T(7, 328)], [], [T(21), T(6), T(7)])
add("gated", T(1, 72), [T(13, 72), T(13, 72)], [], [T(13), T(13)], gated=True, **fused(activation="relu"))
add("norm", T(1, 328), [T(21, 328), T(6, 328)], [], [T(21), T(6)], gain=T(328), eps=0.25)
add("wide gain", T(1, 96), *quantized(int4, (5, 5), 96, 32), [], 32, True, T(96, offset=1, dtype=torch.float32))
add("int8", T(1, 80), *quantized(int8, (9, 5), 80), [], dtypes=FP16)
add("int4", T(1, 1056), *quantized(int4, (5, 5), 1056, 32), [], group_size=32, gated=True, dtypes=FP16)
add("odd", T(1, 37, offset=1), *quantized(int4, (3, 1, 4), 37, 7, offset=1), [], group_size=7)
add("transposed", T(1, 16), [T(16, 5, view=transposed), T(0, 16)], [], [], dtypes=FP32)
add("deep", T(1, 65536), [T(3, 65536), T(2, 65536)], [], [], dtypes=FP32)
large("_projections", T(1, 8192), [T(2**17, 8192)] * 3, [], [])
large("_projections", T(1, 8192), *quantized(int4, (2**18, 2**18), 8192, 32), [], 32, True, dtypes=FP16)
