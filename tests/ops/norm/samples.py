"""Samples and oracles for softmax and the normalisation layers."""

import itertools
import math

import torch
import torch.nn.functional as F

from ops.epilogues import applied, fused
from ops.oracles import JUDGES, ORACLES, assert_rounded_once
from ops.samples import (
    BF16,
    FIRST,
    FP16,
    FP32,
    HUGE_DEPTH,
    HUGE_IMAGE,
    LAST,
    T,
    large,
    samples_of,
    transposed,
)


def softmax(input, dim, kind="softmax", dtype=None):
    return getattr(torch.ops.aten, "_safe_softmax" if kind == "safe_softmax" else kind)(input, dim)


def normalize_saving(input, groups, weight, bias, eps, centred=True, channels_last=False, saved=None):
    (batch, channels), pixels = input.shape[:2], math.prod(input.shape[2:])
    if centred:
        result, *statistics = torch.native_group_norm(
            input.contiguous(), weight, bias, batch, channels, pixels, groups, eps
        )
    else:
        result = F.rms_norm(input, [channels], weight, eps)
        statistics = [torch.empty(0).double(), (input.square().mean(1, True) + eps).rsqrt()]
    if channels_last:
        result = result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result, *statistics


def normalize(*args, operands=(), code=(), scalars=(), **options):
    return applied(normalize_saving(*args, **options)[0], [operand.double() for operand in operands], code, scalars)


_ORACLES = {"_softmax": softmax, "_normalize": normalize, "_normalize_saving": normalize_saving}
ORACLES.update(_ORACLES)
JUDGES.update(dict.fromkeys(_ORACLES, assert_rounded_once))

lrn = samples_of("local_response_norm")
lrn("typical", T(2, 24, 5, 7, scale=40), 5)
lrn("even_size", T(2, 7, 3, 5), 4, alpha=0.8, beta=0.6, k=2.0)
lrn("size_1", T(2, 4, 3, 3), 1, alpha=1.0, dtypes=FP32)
lrn("size_2", T(1, 18, 3, 3), 2, alpha=1.0, dtypes=BF16)
lrn("size_9_on_3_channels", T(2, 3, 4, 5), 9, alpha=1.0)
lrn("one_channel", T(3, 1, 4, 5), 3, alpha=1.0, dtypes=FP32)
lrn("ragged_chunks", T(2, 37, 9, 9), 3, alpha=1.0)
lrn("window_of_32", T(1, 40, 2, 3), 32, alpha=1.0, dtypes=FP32)
lrn("window_of_33", T(1, 40, 2, 3), 33, alpha=1.0)
lrn("window_of_200", T(2, 301, 3), 200, alpha=1.0, dtypes=FP32)
lrn("rank_3", T(2, 8, 11), 3, alpha=1.0)
lrn("rank_5", T(2, 8, 3, 2, 5), 3, alpha=1.0)
lrn("one_pixel", T(3, 8, 1, 1), 3, alpha=1.0, dtypes=FP32)
lrn("odd_offset", T(2, 8, 3, 5, offset=1), 3, alpha=1.0)
lrn("channel_slice", T(2, 13, 3, 5, view=lambda x: x[:, 3:11]), 3, alpha=1.0)
lrn("transposed", T(2, 8, 3, 5, view=transposed), 3, alpha=1.0, dtypes=FP32)
lrn("broadcast", T(1, 8, 3, 5, view=lambda x: x.expand(2, -1, -1, -1)), 3, alpha=1.0, dtypes=FP32)
lrn("k_0", T(2, 8, 3, 5), 3, alpha=1.0, k=0.0)
lrn("beta_0", T(2, 8, 3, 5), 3, alpha=1.0, beta=0.0, dtypes=FP32)
lrn("negative_beta", T(2, 8, 3, 5), 3, alpha=1.0, beta=-0.5, dtypes=FP32)
lrn("alpha_0", T(2, 8, 3, 5), 3, alpha=0.0, k=3.0, dtypes=FP32)
lrn("negative_alpha", T(2, 8, 3, 5), 3, alpha=-0.01, dtypes=FP32)
lrn("negative_base_odd_power", T(2, 8, 3, 5), 3, alpha=-1.0, beta=3.0, k=-1.0, dtypes=FP32)
lrn("negative_base_even_power", T(2, 8, 3, 5), 3, alpha=-1.0, beta=2.0, k=-1.0, dtypes=FP32)
lrn("negative_base_is_nan", T(2, 8, 3, 5), 3, k=-1.0, dtypes=FP32)
lrn("zero_base_is_inf", T(2, 8, 3, 5), 3, alpha=0.0, k=0.0, dtypes=FP32)
lrn("empty_batch", T(0, 8, 3, 5), 3)
lrn("no_channels", T(2, 0, 3), 3)


soft = samples_of("_softmax", layouts=FIRST)
soft("typical", T(2, 5, 128, scale=4), -1)
soft("short", T(300, 7), 1, dtypes=FP32)
soft("odd", T(9, 197), 1, "safe_softmax", dtypes=FP16)
soft("held_by_a_workgroup", T(3, 4096), 1, "log_softmax", dtypes=FP32)
soft("long", T(2, 50257), 1, "log_softmax", dtypes=FP32)
soft("columns", T(2, 21, 5, 7), 1, dtypes=FP32, layouts=FIRST + LAST)
soft("long_columns", T(3001, 8), 0, dtypes=FP16)
soft("widened", T(5, 64), 1, "softmax", torch.float32, dtypes=FP16)
soft("odd_offset", T(5, 64, offset=1), 1, dtypes=FP32)
soft("scalar", T(), 0, dtypes=FP32)
soft("empty", T(3, 0), 1, dtypes=FP32)

norm = samples_of("_normalize", layouts=FIRST)
saving = samples_of("_normalize_saving", layouts=FIRST)
norm("typical", T(9, 768), 1, T(768), T(768), 1e-5)
saving("typical", T(70, 96), 1, T(96), None, 1e-5, saved=torch.float32)
norm("odd", T(5, 37), 1, None, T(37), 1e-5, dtypes=FP32)
norm("fp32_parameters", T(5, 64), 1, T(64, dtype=torch.float32), T(64, dtype=torch.float32), 1e-5, dtypes=BF16)
norm("views", T(64, 5, view=transposed), 1, T(64, offset=1), T(128, view=lambda b: b[::2]), 1e-5, dtypes=FP32)
saving("long", T(2, 40004), 1, T(40004), T(40004), 1e-5, dtypes=FP32)
saving("rms", T(5, 4096), 1, T(4096), None, 1e-6, centred=False, dtypes=FP16)
norm("long_rms", T(2, 40004), 1, T(40004), None, 1e-6, centred=False, dtypes=FP32)
saving("groups", T(2, 12, 4, 6), 3, T(12), T(12), 1e-5)
norm("groups_of_single_pixels", T(3, 24), 2, T(24), T(24), 1e-5, dtypes=FP32)
norm("large_groups", T(1, 6, 99, 99), 2, T(6), T(6), 1e-5, dtypes=FP32)
saving("interleaved", T(2, 40, 9, 7), 4, T(40), T(40), 1e-5, channels_last=True, layouts=LAST)
_LAST = {"channels_last": True, "layouts": LAST}
saving("interleaved_segments", T(2, 80, 41, 41), 8, T(80), T(80), 1e-5, **_LAST)
norm("interleaved_many_segments", T(1, 64, 70, 70), 32, None, T(64), 1e-5, dtypes=FP16, **_LAST)
saving("interleaved_short_last_band", T(2, 44, 5, 3), 11, T(44), None, 1e-5, dtypes=FP32, **_LAST)
saving("interleaved_wide_groups", T(2, 402, 3, 2), 2, T(402), T(402), 1e-5, dtypes=FP32, **_LAST)
norm("interleaved_slice", T(2, 40, 5, 3, view=lambda x: x[:, 8:32]), 8, T(24), T(24), 1e-5, dtypes=BF16, **_LAST)
norm("interleaved_crop", T(2, 8, 5, 6, view=lambda x: x[..., 1:4]), 2, None, None, 1e-5, dtypes=FP32, **_LAST)
norm("fused", T(9, 96), 1, T(96), T(96), 1e-5, **fused(None, T(9, 96), "relu", T(96)))
norm("fused_long", T(2, 20002), 1, None, None, 1e-5, dtypes=FP32, **fused(residual=T(20002), scale=T(2, 1)))
norm("fused_groups", T(2, 12, 4, 6), 3, T(12), T(12), 1e-5, **fused(None, T(2, 12, 1, 1), "silu", T(4, 6)))
norm(
    "fused_interleaved",
    T(2, 40, 9, 7),
    4,
    None,
    None,
    1e-5,
    **_LAST,
    **fused(None, T(2, 40, 9, 7), "silu", T(40, 1, 1)),
)
norm("fused_segments", T(2, 80, 41, 41), 8, None, None, 1e-5, dtypes=FP16, **_LAST, **fused(scale=T(2, 80, 1, 1)))
norm("empty", T(0, 8), 1, T(8), None, 1e-5, dtypes=FP32)


large("local_response_norm", T(512, 3, 1024, 1024), 5)
large("local_response_norm", HUGE_DEPTH, 9)
for input, dim in itertools.product((HUGE_IMAGE, HUGE_DEPTH, T(2, 2**30 - 1)), (1, -1)):
    large("_softmax", input, dim)
large("_normalize_saving", T(2**28, 7), 1, None, None, 1e-5)
large("_normalize", T(2**28, 7), 1, T(7), T(7), 1e-5)
large("_normalize", HUGE_IMAGE, 8, T(32), T(32), 1e-5, True, True)
large("_normalize", HUGE_DEPTH, 2, None, None, 1e-5, True, True)
large("_normalize", T(1, 2**30), 1, None, None, 1e-5)
