"""Samples for matmul."""

from support import FLOATS

from ops.epilogues import fused
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed

matmul = samples_of("_matmul", FIRST)
matmul("typical", T(40, 72), T(24, 72, view=transposed), T(24), **fused(None, T(40, 24), "gelu", -0.5))
matmul("odd", T(17, 19), T(19, 23))
matmul("both_transposed", T(24, 16, view=transposed), T(40, 24, view=transposed))
matmul("batched", T(3, 10, 16), T(3, 16, 12), T(12), **fused(residual=T(3, 10, 12)))
matmul("broadcast_batch", T(3, 10, 16), T(1, 16, 12, view=lambda b: b.expand(3, -1, -1)), dtypes=FP16)
matmul("gaps_between_rows", T(9, 24, view=lambda a: a[:, 8:]), T(16, 13, view=lambda b: b[:, :12]))
matmul("no_adjacent_elements", T(9, 32, view=lambda a: a[:, ::2]), T(16, 24, view=lambda b: b[:, ::2]), dtypes=FP32)
matmul("odd_offsets", T(8, 16, offset=1), T(16, 8, offset=2), T(8, offset=1), **fused(residual=T(8, 8, offset=3)))
matmul("outer_product", T(9, 1), T(1, 12))
matmul("deep", T(5, 70001), T(70001, 3), T(3))
matmul("row", T(1, 96), T(96, 40), T(40), dtypes=FLOATS, **fused(activation="relu"))
matmul("row_transposed", T(1, 96), T(41, 96, view=transposed), T(41), dtypes=FLOATS, **fused(residual=T(1, 41)))
matmul("odd_row", T(1, 37, offset=1), T(37, 11))
matmul("strided_row", T(37, 2, view=lambda a: a.mT[:1]), T(37, 11), dtypes=FP32)
matmul("batched_rows", T(3, 1, 24), T(3, 24, 10), T(10), **fused(residual=T(3, 1, 10)))
matmul("column", T(41, 96), T(96, 1), **fused(residual=T(41, 1)))
matmul("column_with_bias", T(9, 16), T(16, 1), T(1), dtypes=FP32)
matmul("deep_row", T(1, 300007), T(300007, 3), T(3), **fused(activation="relu"))
matmul("deep_dot", T(1, 300007), T(300007, 1))
matmul("scaled_rows", T(3, 10, 16), T(3, 16, 12), **fused(None, T(12), scale=T(10, 1)), dtypes=FP16)
matmul("permuted_residual", T(12, 16), T(16, 20), **fused(residual=T(3, 5, 4, 4, view=lambda r: r.permute(2, 0, 1, 3))))
matmul("ragged_residual", T(12, 16), T(16, 20), **fused(residual=T(4, 12, 5, view=lambda r: r.transpose(0, 1))))
matmul("narrow_residual", T(12, 16), T(16, 20), **fused(residual=T(10, 12, 2, view=lambda r: r.transpose(0, 1))))
matmul("empty_k", T(5, 0), T(0, 7), T(7), **fused(scale=3.0))
matmul("empty_m", T(0, 4), T(4, 7), T(7), dtypes=FP32)
matmul("empty_batch", T(0, 3, 4), T(0, 4, 7), dtypes=FP32)


large("_matmul", T(46000, 64), T(64, 46000))
large("_matmul", T(2, 2**29), T(2**29, 2))
large("_matmul", T(1, 2**30), T(2**30, 1))
large("_matmul", T(1, 2), T(2, 2**29 + 1))
large("_matmul", T(2**24, 2, 2), T(2**24, 2, 2))
large("_matmul", T(1, 8192), T(8192, 8192))
