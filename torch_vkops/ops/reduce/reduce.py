"""The private operators for reductions over any set of dimensions. The public `sum` shares their plan."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.ops.pointwise import epilogue
from torch_vkops.ops.reduce import passes
from torch_vkops.ops.reduce.passes import Reduction, State
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner

_SINGLES = {
    "sum": passes.SUM,
    "mean": Reduction(State.SUM),
    "prod": Reduction(State.PRODUCT),
    "norm": Reduction(State.POWERS),
    "logsumexp": Reduction(State.EXPONENTIALS),
    "amax": Reduction(State.EXTREME),
    "amin": Reduction(State.EXTREME, least=True),
    "any": Reduction(State.NONZEROS),
    "all": Reduction(State.ZEROS),
    "count_nonzero": Reduction(State.NONZEROS),
    "var": Reduction(State.MOMENTS),
    "std": Reduction(State.MOMENTS, root=True),
}
_PAIRS = {
    "max": Reduction(State.EXTREME, indexed=True),
    "min": Reduction(State.EXTREME, indexed=True, least=True),
    "var": _SINGLES["var"],
    "std": _SINGLES["std"],
}
_KINDS = _SINGLES | _PAIRS
# The reductions that count zeros or nonzeros, and the result dtypes that each allows.
_COUNTS = {"any": (torch.bool, torch.uint8), "all": (torch.bool, torch.uint8), "count_nonzero": (torch.int64,)}

# CPU references that need the parameter. Each reduces the last dimension.
_REFERENCES: dict[str, Callable[[torch.Tensor, float], Any]] = {
    "norm": lambda x, power: torch.linalg.vector_norm(x, power, -1),
    "var": lambda x, correction: torch.var_mean(x, -1, correction=correction),
    "std": lambda x, correction: torch.std_mean(x, -1, correction=correction),
}


def _result(
    kinds: Collection[str], input: torch.Tensor, kind: str, dims: Sequence[int], keepdim: bool, dtype: torch.dtype
) -> torch.Tensor:
    """Checks a reduction's arguments, allowing only `kinds`, and returns its empty result."""
    if kind not in kinds:
        raise ValueError(f"reduce: kind must be one of {', '.join(kinds)}, but got {kind!r}")
    if list(dims) != [d for d in range(input.dim()) if d in dims]:
        raise RuntimeError(f"{kind}: dims must be ascending and in [0, {input.dim()}), but got {tuple(dims)}")
    if _KINDS[kind].state == State.EXTREME:
        if any(input.shape[d] == 0 for d in dims):
            raise IndexError(f"{kind}: dims {tuple(dims)} of shape {tuple(input.shape)} have no elements to reduce")
        fits = dtype == input.dtype
    else:
        fits = dtype in _COUNTS[kind] if kind in _COUNTS else dtype.is_floating_point or kind == "prod"
    if not fits:
        raise RuntimeError(f"{kind}: dtype cannot be {dtype} for an input of {input.dtype}")
    shape = [1 if d in dims else size for d, size in enumerate(input.shape) if keepdim or d not in dims]
    return input.new_empty(shape, dtype=dtype)


def check(
    input: torch.Tensor,
    kind: str,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    parameter: float,
    *fused: Any,
) -> torch.Tensor:
    return epilogue.check(kind, _result(_SINGLES, input, kind, dims, keepdim, dtype), *fused)


def check_pair(
    input: torch.Tensor, kind: str, dims: Sequence[int], keepdim: bool, dtype: torch.dtype, parameter: float
) -> tuple[torch.Tensor, torch.Tensor]:
    first = _result(_PAIRS, input, kind, dims, keepdim, dtype)
    return first, torch.empty_like(first, dtype=torch.int64 if _PAIRS[kind].indexed else dtype)


def reference_pair(
    input: torch.Tensor, kind: str, dims: Sequence[int], keepdim: bool, dtype: torch.dtype, parameter: float
) -> Any:
    kept = [d for d in range(input.dim()) if d not in dims]
    shape = _result(_KINDS, input, kind, dims, keepdim, dtype).shape
    terms = input if kind in _COUNTS else widened(input.to(dtype))
    rows = terms.permute((*kept, *dims)).reshape(*shape, math.prod(input.shape[d] for d in dims))
    result = _REFERENCES[kind](rows, parameter) if kind in _REFERENCES else getattr(torch, kind)(rows, -1)
    return tuple(result) if kind in _PAIRS else result


def reference(
    input: torch.Tensor,
    kind: str,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    parameter: float,
    *fused: Any,
) -> torch.Tensor:
    result = reference_pair(input, kind, dims, keepdim, dtype, parameter)
    return epilogue.reference(result[0] if kind in _PAIRS else result, dtype, *fused)


def _reduction(kind: str, parameter: float, count: int) -> Reduction:
    """Returns the shader settings for a reduction of `count` elements. Some norms become a count or an extreme."""
    reduction = _KINDS[kind]
    if kind == "sum":
        return reduction
    if kind == "norm":
        if parameter == 0 or count == 0:
            return Reduction(State.NONZEROS) if parameter >= 0 else reduction._replace(power=-1.0)
        if count == 1 or abs(parameter) > torch.finfo(torch.float32).max:
            return Reduction(State.EXTREME, absolute=True, least=parameter < 0)
        return reduction._replace(power=parameter)
    if reduction.state == State.MOMENTS:
        return reduction._replace(denominator=max(count - parameter, 0.0) if count else 0.0)
    return reduction._replace(denominator=1.0 * count)


def plan(
    planner: Planner,
    result: Operand | tuple[Operand, ...],
    input: Operand,
    kind: str,
    dims: Sequence[int],
    keepdim: bool,
    dtype: torch.dtype,
    parameter: float,
    *fused: Any,
) -> None:
    checks.needs_shader(input.dtype, dtype, integers=True)
    reduction = _reduction(kind, parameter, math.prod(input.shape[d] for d in dims))
    order = input.order
    if reduction.indexed and len(dims) > 1:  # the index is flat, so the reduced dimensions must be contiguous
        order = (*(d for d in order if d not in dims), *dims)
    if reduction.state == State.EXTREME and input.dtype in (torch.uint32, torch.uint64):
        raise NoShader(f"its shaders do not compare {input.dtype}")
    if input.numel == 0:
        source = replace(input, dtype=dtype)
    else:
        source = strided.dense(planner, input, order) if kind in _COUNTS else passes.terms(planner, input, dtype, order)
    kept = [d for d in range(len(input.shape)) if keepdim or d not in dims]
    own = [kept.index(d) for d in order if d in kept]  # the same order, for a result
    results = [result] if isinstance(result, Operand) else list(result)
    targets = [part if part.is_dense(own) else planner.scratch(part.shape, part.dtype, own) for part in results]
    applied = None
    if fused and fused[1]:
        if not own:  # the epilogue needs a dimension
            targets = results = [results[0].view((1,))]
        applied = passes.Fused(epilogue.program(dtype, *fused), own or [0])
    passes.plan_reduction(planner, reduction, source, dims, order, targets, fused=applied)
    for part, target in zip(results, targets, strict=True):
        if target is not part:
            strided.copy(planner, part, target)


# Unlike in PyTorch, an empty `dims` reduces nothing. `parameter` is a norm's order, or a variance's correction.
_ARGUMENTS = "Tensor input, str kind, int[] dims, bool keepdim, ScalarType dtype, float parameter=0."
reduce = Operator(f"_reduce({_ARGUMENTS}, {epilogue.PARAMETERS}) -> Tensor", check, reference, plan)
# Returns a maximum or minimum and its index, or a variance or standard deviation and the mean.
reduce_pair = Operator(f"_reduce_pair({_ARGUMENTS}) -> (Tensor, Tensor)", check_pair, reference_pair, plan)
