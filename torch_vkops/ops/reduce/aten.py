"""Kernels for PyTorch's reductions: sums, means, minima and maxima, variances, norms and the rest."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out, in_dtype_of_out
from torch_vkops.dispatch.registry import also_implements, implements
from torch_vkops.ops.reduce.reduce import reduce, reduce_pair
from torch_vkops.ops.reduce.sum import sum
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals

aten = torch.ops.aten

implements(aten.sum.default)(sum)
implements(aten.sum.dim_IntList)(sum)
for _out, _functional in (
    (aten.sum.IntList_out, sum),
    (aten.mean.out, aten.mean.dim),
    (aten.prod.int_out, aten.prod.dim_int),
):
    implements(_out, cached=False)(in_dtype_of_out(_functional))


class _ReductionCall:
    """The parsed arguments of one call to a PyTorch reduction.

    The constructor does a dry run of the CPU kernel on at most one element, which raises PyTorch's own errors for bad
    arguments and gives the result's dtype.
    """

    def __init__(self, operator: internals.Overload, input: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        names = [parameter.name for parameter in internals.schema(operator).arguments[1:]]
        self.input, self.named = input, dict(zip(names, args, strict=False)) | kwargs
        small = torch.zeros([min(size, 1) for size in input.shape], dtype=input.dtype, device="cpu")
        with internals.without_autocast():
            result = operator(small, **self.named | ({"correction": 0} if "correction" in names else {}))
        self.dtype = internals.leaves(result)[0].dtype
        checks.needs_shader(input.dtype, self.dtype, integers=True)
        dim: Any = self.named.get("dim")
        everything = dim is None or (dim == [] and operator not in (aten.any.dims, aten.all.dims))
        chosen = range(input.dim()) if everything else [dim] if isinstance(dim, int) else dim
        self.dims = [d for d in range(input.dim()) if d in chosen or d - input.dim() in chosen]

    def number(self, name: str, default: float) -> float:
        """Returns a scalar argument as a float, or `default` if the argument is absent or None."""
        value = self.named.get(name)
        return float(default if value is None else value.real)

    def run(self, operator: Callable[..., Any], kind: str, parameter: float = 0, dtype: Any = None) -> Any:
        """Calls our `reduce` or `reduce_pair` operator with this call's input, dimensions and `keepdim`."""
        keepdim = self.named.get("keepdim", False)
        return operator(self.input, kind, self.dims, keepdim, dtype or self.dtype, parameter)


def _single(kind: str) -> Callable[[_ReductionCall], Any]:
    """Makes a function that computes a reduction with one result."""
    return lambda call: call.run(reduce, kind)


def _norm(power: str) -> Callable[[_ReductionCall], Any]:
    """Makes a function that computes a vector norm, whose order is the argument named `power`."""
    return lambda call: call.run(reduce, "norm", call.number(power, 2))


def _indexed(kind: str, part: int | slice = slice(None)) -> Callable[[_ReductionCall], Any]:
    """Makes a function that computes (values, indices) of a maximum or minimum, and returns `part` of the pair."""
    return lambda call: call.run(reduce_pair, kind, dtype=call.input.dtype)[part]


def _variance(kind: str, operator: Callable[..., Any]) -> Callable[[_ReductionCall], Any]:
    """Makes a function that computes a variance or a standard deviation, and with `reduce_pair` also the mean."""
    return lambda call: call.run(operator, kind, call.number("correction", 1))


def _register(packet: Any, compute: Callable[[_ReductionCall], Any], **outs: str | None) -> None:
    """Registers `compute` for overloads of `packet`. `outs` maps each overload's name to its `out=` form, or None."""

    def kernel(operator: internals.Overload, *args: Any, **kwargs: Any) -> Any:
        return compute(_ReductionCall(operator, *args, **kwargs))

    for name, out in outs.items():
        operator = getattr(packet, name)
        implements(operator)(functools.partial(kernel, operator))
        if out:
            implements_out(getattr(packet, out), operator, cast=packet in (aten.var, aten.std, aten.logsumexp))


def _complex_mean(
    input: torch.Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> torch.Tensor:
    if input.dtype != torch.complex64 or dtype not in (None, input.dtype):
        raise NoShader("it is not a mean of complex64")
    dims = [d % input.dim() for d in dim or range(input.dim())] if input.dim() else []
    return torch.view_as_complex(reduce(torch.view_as_real(input), "mean", sorted(dims), keepdim, torch.float32))


also_implements(aten.mean.default, _complex_mean)
also_implements(aten.mean.dim, _complex_mean)
_register(aten.mean, _single("mean"), default=None, dim=None)
_register(aten.prod, _single("prod"), default=None, dim_int=None)
_register(aten.logsumexp, _single("logsumexp"), default="out")
_register(aten.count_nonzero, _single("count_nonzero"), default=None, dim_IntList=None)
_register(aten.any, _single("any"), default="all_out", dim="out", dims="dims_out")
_register(aten.all, _single("all"), default="all_out", dim="out", dims="dims_out")
_register(aten.amax, _single("amax"), default="out")
_register(aten.amin, _single("amin"), default="out")
_register(aten.aminmax, lambda call: (call.run(reduce, "amin"), call.run(reduce, "amax")), default="out")
_register(aten.max, _single("amax"), default="unary_out")
_register(aten.min, _single("amin"), default="unary_out")
_register(aten.max, _indexed("max"), dim="dim_max")
_register(aten.min, _indexed("min"), dim="dim_min")
_register(aten.argmax, _indexed("max", 1), default="out")
_register(aten.argmin, _indexed("min", 1), default="out")
_register(aten.var, _variance("var", reduce), correction="correction_out")
_register(aten.std, _variance("std", reduce), correction="correction_out")
_register(aten.var_mean, _variance("var", reduce_pair), correction=None)
_register(aten.std_mean, _variance("std", reduce_pair), correction=None)
_register(aten.linalg_vector_norm, _norm("ord"), default="out")
_register(aten.norm, _norm("p"), ScalarOpt_dim="out", ScalarOpt_dim_dtype="dtype_out")
