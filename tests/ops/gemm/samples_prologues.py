"""Samples for a matmul with a prologue. The scales are powers of two, so that its result needs no rounding."""

from ops.epilogues import fused
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed


def linear(name, *args, scale, activation="none", residual=None, **options):
    prologue = {f"input_{key}": item for key, item in fused(None, None, activation, scale).items()}
    samples_of("_linear", FIRST)(name, *args, **prologue, **fused(None, residual), **options)


def powers(*shape):
    return T(*shape, view=lambda x: (x.sign() + 1.5).floor().exp2())


linear("typical", T(30, 40), T(12, 40, view=transposed), T(12), scale=powers(40), activation="relu")
linear(
    "gate", T(15, 24, view=lambda a: a[:, 8:]), T(16, 8), None, scale=powers(3, 5, 16), residual=T(15, 8), dtypes=FP16
)
linear("row", T(1, 16), T(16, 8), T(8), scale=2.0, dtypes=FP32)
linear("column", T(9, 16), T(16, 1), None, scale=powers(9, 1), dtypes=FP32)
linear("transposed", T(8, 12, view=transposed), T(8, 4), None, scale=2.0, dtypes=FP32)
linear("empty_k", T(5, 0), T(0, 7), T(7), scale=2.0, dtypes=FP32)

large("_linear", T(2**24, 64), T(64, 64), T(64), *fused(None, T(64), "relu").values())
