"""Samples for quantized_linear. Their scales give weights that every dtype holds exactly."""

import torch
from support import FLOATS

from ops import oracles
from ops.epilogues import fused
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed


def dequantized(weight, scales, k, group_size=None):
    """Follows docs/quantization.md, element by element. The bytes of `weight` may be given as floats."""
    index = torch.arange(k)
    of_each = scales[:, index // (group_size or max(k, 1))]
    if scales.dim() == 2:
        return weight * of_each
    return (weight.long()[:, index // 2] >> index % 2 * 4 & 15) * of_each[..., 0] + of_each[..., 1]


def oracle(input, weight, scales, bias=None, group_size=None, **epilogue):
    matrix = dequantized(weight, scales, input.shape[-1], group_size).to(input.dtype)
    return oracles.matmul(input.contiguous(), matrix.t(), bias, **epilogue)


def int8(n, k, group_size=None, offset=0, dtype=None):
    groups = -(-k // group_size) if group_size else 1
    scales = T(n, groups, view=lambda s: s.copy_(s.sign() * 2 ** s.round() / 64), offset=offset, dtype=dtype)
    return T(n, k, dtype=torch.int8, offset=offset), scales


def int4(n, k, group_size=None, offset=0):
    scales = T(
        n, -(-k // group_size) if group_size else 1, 2, view=lambda s: s.mul_(2).round_().div_(16), offset=offset
    )
    return T(n, (k + 1) // 2, dtype=torch.uint8, offset=offset), scales


oracles.ORACLES["quantized_linear"] = oracle
linear = samples_of("quantized_linear", FIRST)
linear("typical", T(2, 96), *int4(21, 96, 32), T(21), group_size=32)
linear("one_row", T(1024), *int4(9, 1024, 32), group_size=32, **fused(residual=T(9)))
linear("one_row_int8", T(1, 1, 528), *int8(10, 528), T(10), dtypes=FLOATS)
linear("row_blocks", T(11, 40), *int8(7, 40, 16), group_size=16, dtypes=FP32, **fused(None, T(11, 7), "relu"))
linear("tiles", T(2, 20, 96), *int4(40, 96, 64), T(40), group_size=64, dtypes=FLOATS, **fused(residual=T(2, 20, 40)))
linear("tiles_int8", T(33, 80), *int8(24, 80), T(24), dtypes=FLOATS)
linear("wider_scales", T(17, 24), *int8(9, 24, 8, dtype=torch.float32), group_size=8, dtypes=FP16)
linear("odd", T(3, 37), *int4(5, 37, 7), group_size=7)
linear("odd_tiles", T(19, 37), *int4(23, 37, 7), group_size=7)
linear("odd_offsets", T(2, 32, offset=1), *int4(5, 32, 16, offset=1), T(5, offset=1), group_size=16)
linear("transposed", T(16, 3, view=transposed), T(16, 5, view=transposed, dtype=torch.int8), T(5, 1), dtypes=FP32)
linear("gaps_between_rows", T(2, 3, 16, view=lambda x: x[:, -1:]), *int8(5, 16), dtypes=FP32)
linear("column", T(5, 16), *int8(1, 16), T(1), dtypes=FP32, **fused(residual=T(5, 1)))
linear("deep", T(2, 70016), *int4(3, 70016, 128), T(3), group_size=128, dtypes=FP32)
linear("empty_k", T(2, 3, 0), *int4(7, 0, 32), T(7), group_size=32, dtypes=FP32, **fused(residual=T(2, 3, 7)))
linear("empty_m", T(0, 8), *int8(7, 8), dtypes=FP32)
linear("empty_n", T(3, 8), *int4(0, 8), dtypes=FP32)

for _rows in (1, 8, 4096):
    large("quantized_linear", T(_rows, 8192), *int4(2**18, 8192, 32), None, 32, dtypes=FP16)
large("quantized_linear", T(512, 2048), *int8(8192, 2048), dtypes=FLOATS)
large("quantized_linear", T(1, 2**30), *int8(1, 2**30), dtypes=FP32)
