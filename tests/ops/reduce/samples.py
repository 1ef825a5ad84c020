"""Samples and oracles for the reductions."""

import itertools
import math

import torch
from support import FLOATS
from torch.utils._pytree import tree_leaves, tree_map_only

from ops.epilogues import applied, fused
from ops.oracles import JUDGES, ORACLES, assert_rounded_once
from ops.samples import (
    BF16,
    FIRST,
    FP16,
    FP32,
    HUGE_IMAGE,
    LAST,
    T,
    along_one_dimension,
    large,
    samples_of,
)

INT8, INT64, BOOL = (torch.int8,), (torch.int64,), (torch.bool,)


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


def reduced_singly(*args, operands=(), code=(), scalars=(), **options):
    first = tree_leaves(reduced(*args, **options))[0]
    return applied(first, [operand.double() for operand in operands], code, scalars)


_ORACLES = {"_reduce": reduced_singly, "_reduce_pair": reduced}
ORACLES.update(_ORACLES)
JUDGES.update(dict.fromkeys(_ORACLES, assert_rounded_once))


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
single("variance", T(6, 37), "var", [1], 1.0)
single("fused_rows", T(6, 37), "sum", [1], **fused(None, T(6), "relu", 0.5))
single("fused_columns", T(3, 7, 24), "mean", [1], dtypes=FP16, **fused(None, T(3, 1), "sigmoid", T(24)))
single("fused_into_another_order", T(2, 8, 3, 5), "amax", [2], layouts=LAST, **fused(residual=T(8, 5)))
single("fused_scalar", T(70001), "std", [0], **fused(residual=T()))
for power in (2, 1, 0, 3.5, -1, math.inf, -math.inf):
    single(f"norm_{power}", T(5, 37), "norm", [1], float(power))

pair = _reductions_of("_reduce_pair", T(6, 64), "var", [1])
pair("rows", T(6, 1000), "max", [1])
pair("ties", T(3, 70001), "max", [1], dtypes=INT8)
pair("columns", T(2, 301, 8), "min", [1], dtypes=BF16 + BOOL + INT64)
pair("variance", T(6, 37), "var", [1], 1.0, dtypes=FP16)
pair("two_runs", T(5, 6, 7, 8), "std", [0, 2], 0.0)
pair("long", T(300007), "var", [0], 2.5)

total = samples_of("sum", FIRST)
along_one_dimension(total)
total("everything", T(3, 8, 5, 6), dtypes=(*FLOATS, torch.int16), layouts=(False, True))
total("dim_none_keepdim", T(3, 8, 5), None, keepdim=True, dtypes=FP32)
total("no_dims", T(3, 8, 5), [], dtypes=FP32)
total("image", T(3, 8, 5, 6), [2, 3], keepdim=True, layouts=(False, True))
total("all_but_channels", T(3, 8, 5, 6), [0, -1, 2], layouts=(False, True))
total("batch", T(3, 8, 5, 6), [0], keepdim=True, dtypes=FP32, layouts=LAST)
total("alternating", T(3, 4, 2, 5, 6), [4, 0, 2], dtypes=(*FP16, torch.int32))
total("to_bool", T(4, 2, view=lambda x: x.sign() * torch.tensor([[0], [1], [1], [1]])), 1, dtype=torch.bool)
total("everything_empty", T(0, 3), dtypes=FP32)

large("sum", T(2, 2**30 - 1), [0])
large("sum", T(2**31 - 1), [0])
for dims in ([0], [1], [3], [0, 2, 3]):
    large("_reduce", HUGE_IMAGE, "mean", dims, False, torch.float32)
for kind, dim, dtype in itertools.product(("max", "var"), (1, 3), FP32 + FP16):
    large("_reduce_pair", HUGE_IMAGE, kind, [dim], False, dtype, dtypes=(dtype,))
