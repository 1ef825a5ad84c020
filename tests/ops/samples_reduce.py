"""Samples and oracles for the reductions, softmax and normalisation."""

import itertools
import math

import torch
import torch.nn.functional as F
from oracles import JUDGES, ORACLES
from samples import BF16, FIRST, FP16, FP32, HUGE_DEPTH, HUGE_IMAGE, LAST, T, large, samples_of, transposed
from support import assert_same_layout
from torch.utils._pytree import tree_leaves, tree_map_only

INT8, INT64, BOOL = (torch.int8,), (torch.int64,), (torch.bool,)


def assert_rounded(actual, exact, rtol=1e-5, atol=1e-6):
    """`actual` is `exact` but for one rounding and the error of fp32 arithmetic. Integers are equal."""
    if not actual.is_floating_point():
        torch.testing.assert_close(actual.cpu(), exact.to(actual.dtype), rtol=0, atol=0)
        return
    rounded = exact.to(actual.dtype).double()
    exact = torch.where(rounded.isinf(), rounded, exact)
    rtol += torch.finfo(actual.dtype).eps / 2
    torch.testing.assert_close(actual.cpu().double(), exact, rtol=rtol, atol=atol, equal_nan=True)


def in_float64(values):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, values)


def judge(result, oracle, *args, **kwargs):
    for actual, exact in zip(tree_leaves(result), tree_leaves(oracle(*in_float64(args), **kwargs)), strict=True):
        assert_same_layout(actual, exact)
        assert_rounded(actual, exact)


def reduced(input, kind, dims, keepdim=False, dtype=None, parameter=0.0):
    if kind == "norm":
        result = torch.linalg.vector_norm(input, parameter, dims, True)
    elif kind in ("var", "std"):
        result = getattr(torch, f"{kind}_mean")(input, dims, correction=parameter, keepdim=True)
    elif kind in ("max", "min", "prod"):
        result = tuple(tree_leaves(getattr(torch, kind)(input, *dims, True)))
    else:
        result = input.ne(0).sum(dims, True) if kind == "count_nonzero" else getattr(torch, kind)(input, dims, True)
    return tree_map_only(torch.Tensor, lambda t: (t if keepdim else t.squeeze(dims)).contiguous(), result)


def softmax(input, dim, kind="softmax", dtype=None):
    return getattr(torch.ops.aten, "_safe_softmax" if kind == "safe_softmax" else kind)(input, dim)


def normalize(input, groups, weight, bias, eps, centred=True, channels_last=False, saved=None):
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
    return result, *(part if saved else part.new_empty(0) for part in statistics)


_ORACLES = {"_reduce": reduced, "_reduce_pair": reduced, "_softmax": softmax, "_normalize": normalize}
ORACLES.update(_ORACLES)
JUDGES.update(dict.fromkeys(_ORACLES, judge))


def _reductions_of(operator, input, kind, dims):
    """The typical sample gives fp32; the others give the dtype of their input, unless `result` is another."""
    add = samples_of(operator, layouts=FIRST)
    add("typical", input, kind=kind, dims=dims, keepdim=False, dtype=torch.float32)

    def sample(name, input, kind, dims, parameter=0.0, dtypes=FP32, result=None, **options):
        for dtype in dtypes:
            add(name, input, kind, dims, False, result or dtype, parameter, dtypes=(dtype,), **options)

    return sample


single = _reductions_of("_reduce", T(3, 24, 7, 7), "mean", [2, 3])
single("pooling", T(3, 24, 7, 7), "mean", [2, 3], dtypes=FP16, layouts=FIRST + LAST)
single("pooling_large_images", T(1, 16, 56, 56), "mean", [2, 3], dtypes=BF16, layouts=LAST)
single("long", T(300007), "mean", [0])
single("long_columns", T(70001, 3), "mean", [0])
single("two_runs", T(5, 6, 7, 3), "mean", [0, 2])
single("into_another_order", T(2, 8, 3, 5), "mean", [2], layouts=LAST)
single("odd_offset", T(9, 33, offset=3), "mean", [1], dtypes=FP16)
single("expanded", T(1, 5, view=lambda x: x.expand(4, 5)), "mean", [0])
single("size_1", T(4, 1, 3), "mean", [1])
single("no_terms", T(3, 0, 5), "mean", [1])
single("empty", T(0, 5), "mean", [1])
single("amax", T(5, 301), "amax", [1], dtypes=FP16 + INT8 + INT64)
single("amin", T(301, 8), "amin", [0], dtypes=FP32 + BOOL + INT64)
single("prod", T(4, 11), "prod", [1], dtypes=FP32 + INT64)
single("prod_widens", T(30, 8), "prod", [0], dtypes=INT8, result=torch.int64)
single("any", T(2, 64), "any", [0], dtypes=BOOL, result=torch.bool)
single("all", T(64, 3), "all", [1], dtypes=BOOL, result=torch.bool)
single("count", T(3, 70001), "count_nonzero", [1], dtypes=INT8, result=torch.int64)
single("logsumexp", T(2, 40001), "logsumexp", [1], dtypes=FP16)
for power in (2, 1, 0, 3.5, -1, math.inf, -math.inf):
    single(f"norm_{power}", T(5, 37), "norm", [1], float(power))

pair = _reductions_of("_reduce_pair", T(6, 64), "var", [1])
pair("rows", T(6, 1000), "max", [1])
pair("ties", T(3, 70001), "max", [1], dtypes=INT8)
pair("columns", T(2, 301, 8), "min", [1], dtypes=BF16 + BOOL + INT64)
pair("variance", T(6, 37), "var", [1], 1.0, dtypes=FP16)
pair("two_runs", T(5, 6, 7, 8), "std", [0, 2], 0.0)
pair("long", T(300007), "var", [0], 2.5)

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
_SAVED = {"saved": torch.float32}
norm("typical", T(9, 768), 1, T(768), T(768), 1e-5)
norm("short", T(70, 96), 1, T(96), None, 1e-5, dtypes=FP16, **_SAVED)
norm("odd", T(5, 37), 1, None, T(37), 1e-5, dtypes=FP32)
norm("fp32_parameters", T(5, 64), 1, T(64, dtype=torch.float32), T(64, dtype=torch.float32), 1e-5, dtypes=BF16)
norm("views", T(64, 5, view=transposed), 1, T(64, offset=1), T(128, view=lambda b: b[::2]), 1e-5, dtypes=FP32)
norm("long", T(2, 40004), 1, T(40004), T(40004), 1e-5, dtypes=FP32, **_SAVED)
norm("rms", T(5, 4096), 1, T(4096), None, 1e-6, centred=False, dtypes=FP16, **_SAVED)
norm("long_rms", T(2, 40004), 1, T(40004), None, 1e-6, centred=False, dtypes=FP32)
norm("groups", T(2, 12, 4, 6), 3, T(12), T(12), 1e-5, **_SAVED)
norm("groups_of_single_pixels", T(3, 24), 2, T(24), T(24), 1e-5, dtypes=FP32)
norm("large_groups", T(1, 6, 99, 99), 2, T(6), T(6), 1e-5, dtypes=FP32)
norm("interleaved", T(2, 40, 9, 7), 4, T(40), T(40), 1e-5, channels_last=True, layouts=LAST, **_SAVED)
norm("empty", T(0, 8), 1, T(8), None, 1e-5, dtypes=FP32)

for dims in ([0], [1], [3], [0, 2, 3]):
    large("_reduce", HUGE_IMAGE, "mean", dims, False, torch.float32)
for kind, dim, dtype in itertools.product(("max", "var"), (1, 3), FP32 + FP16):
    large("_reduce_pair", HUGE_IMAGE, kind, [dim], False, dtype, dtypes=(dtype,))
for input, dim in itertools.product((HUGE_IMAGE, HUGE_DEPTH, T(2, 2**30 - 1)), (1, -1)):
    large("_softmax", input, dim)
large("_normalize", T(2**28, 7), 1, T(7), T(7), 1e-5)
large("_normalize", T(1, 2**30), 1, None, None, 1e-5)
