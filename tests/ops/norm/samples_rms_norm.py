"""Samples and the oracle of `_rms_norm`."""

import torch.nn.functional as F

from ops.epilogues import applied, fused
from ops.oracles import JUDGES, ORACLES, assert_rounded_once
from ops.samples import FIRST, FP16, FP32, T, large, samples_of, transposed


def rms_norm(input, eps, operands=(), code=(), scalars=()):
    normalised = F.rms_norm(input.contiguous(), input.shape[1:], None, eps)
    return applied(normalised, [operand.double() for operand in operands], code, scalars)


ORACLES["_rms_norm"], JUDGES["_rms_norm"] = rms_norm, assert_rounded_once

add = samples_of("_rms_norm", layouts=FIRST)
add("typical", T(3, 96), 1e-6)
add("odd", T(37, 5, view=transposed), 1e-5, dtypes=FP16)
add("weighted", T(5, 64), 1e-6, dtypes=FP32, **fused(scale=T(64)))
large("_rms_norm", T(2**20, 1024), 1e-6)
