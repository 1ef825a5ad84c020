"""Registers each formula as the kernel of its PyTorch operator, and of that operator's in-place and `out=` forms."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_vkops.dispatch import fallback
from torch_vkops.dispatch.out import implements_out, resize_out
from torch_vkops.dispatch.overlap import clone_if_overlapping, refuse_expanded
from torch_vkops.dispatch.registry import implements, overrides
from torch_vkops.execution import eager
from torch_vkops.execution.bound import layout_at
from torch_vkops.ops.pointwise import formulas_activations, formulas_arithmetic, formulas_derived, formulas_logic
from torch_vkops.ops.pointwise.expression import Expression, evaluate, evaluate_into
from torch_vkops.ops.pointwise.formulas import FORMULAS, device_of, dry_run
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals, tensors

__all__ = ["formulas_activations", "formulas_arithmetic", "formulas_derived", "formulas_logic"]

aten = torch.ops.aten
# These formulas are not registered here. Copies use theirs only when fused, and batch norm has its own module.
_ELSEWHERE = (aten._to_copy.default, aten.clone.default, aten.batch_norm.default)


class _WrongShape(Exception):
    """Signals that `out` must be resized. Its argument is the expression, which has the right shape and strides."""


def _safe_input(target: torch.Tensor, value: Any) -> Any:
    """Returns `value`, or a copy of it if writing `target` could change it.

    An input that is exactly the target needs no copy, because the shader reads each element before writing it.
    """
    if not tensors.is_ours(value):
        return value
    same = tensors.locate(value) == tensors.locate(target) and layout_at(value, 0) == layout_at(target, 0)
    return value if same else clone_if_overlapping(target, value)


def _for_writing(
    operator: internals.Overload, formula: Callable[..., Expression], target: torch.Tensor, *args: Any, **kwargs: Any
) -> Expression:
    """Checks that `target` can be written, and builds the formula's expression from inputs that are safe to read."""
    name = internals.schema(operator).name
    device_of(name, (target, *args), result=target)
    if name == "aten::masked_fill_" and 0 in target.squeeze().stride() and target.numel():
        raise NoShader("it writes to an expanded tensor")  # PyTorch allows that for this operator only
    if target.numel():
        refuse_expanded(target)
    return formula(*(_safe_input(target, value) for value in args), **kwargs)


def _functional(formula: Callable[..., Expression], *args: Any, **kwargs: Any) -> torch.Tensor:
    return evaluate(formula(*args, **kwargs))


def _in_place(
    operator: internals.Overload, formula: Callable[..., Expression], target: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    expression = _for_writing(operator, formula, target, target, *args, **kwargs)
    if expression.shape != target.shape:
        raise RuntimeError(
            f"{internals.schema(operator).name}: output with shape {list(target.shape)} doesn't match the broadcast "
            f"shape {list(expression.shape)}"
        )
    dry_run(operator, target, *args, **kwargs)
    evaluate_into(target, expression)
    return target


def _implement_out(operator: internals.Overload, formula: Callable[..., Expression]) -> None:
    """Registers the kernel for an `out=` overload. Resizing `out` cannot be cached, so it happens outside the cache."""
    keyword = internals.schema(operator).arguments[-1].name

    def write(out: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        expression = _for_writing(operator, formula, out, *args, **kwargs)
        if out.dtype != expression.dtype:
            dry_run(operator, *args, **kwargs, **{keyword: out.new_empty(0)})
        if expression.shape != out.shape:
            raise _WrongShape(expression)
        evaluate_into(out, expression)
        return out

    cached = eager.cached(write, mutates=True)

    @implements(operator, cached=False)
    def kernel(*args: Any, **kwargs: Any) -> torch.Tensor:
        out = kwargs.pop(keyword)
        if not any(map(tensors.is_ours, args)):  # PyTorch allows CPU scalars as inputs with `out` on a device
            return fallback.run(operator, *args, **kwargs, **{keyword: out})
        try:
            return cached(out, *args, **kwargs)
        except _WrongShape as wrong:
            shape, strides = wrong.args[0].layout
        if any(out is value for value in args):
            raise RuntimeError(f"out is an input, and its shape {list(out.shape)} is not the result's, {list(shape)}")
        resize_out(out, shape)
        return cached(out.as_strided_(shape, strides), *args, **kwargs)


def variants(operator: internals.Overload) -> Iterator[internals.Overload]:
    """Yields the in-place and `out=` overloads that take the same arguments as `operator`."""

    def parameters(overload: internals.Overload) -> list[str]:
        return [str(parameter.type) for parameter in internals.schema(overload).arguments if not parameter.is_out]

    name, wanted = operator.overloadpacket.__name__, parameters(operator)
    in_place = f"__i{name[2:]}" if name.startswith("__") else f"{name}_"
    for packet in filter(None, (operator.overloadpacket, getattr(aten, in_place, None))):
        for overload in (getattr(packet, each) for each in packet.overloads()):
            if internals.schema(overload).is_mutable and parameters(overload) == wanted:
                yield overload


@implements(aten.log_sigmoid_forward.default)
def log_sigmoid_forward(input: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the result, and the buffer that the backward pass, which runs on the CPU, needs."""
    return evaluate(FORMULAS[aten.log_sigmoid.default](input)), input.contiguous().abs().neg_().exp_()


implements_out(aten.log_sigmoid_forward.output, aten.log_sigmoid_forward.default)


def _register(operator: internals.Overload, formula: Callable[..., Expression]) -> None:
    """Registers a formula for `operator` and its variants. A composite operator is overridden, except when traced."""
    if internals.is_composite(operator):

        @overrides(operator)
        def unless_traced(*args: Any) -> torch.Tensor:
            if any(isinstance(value, torch.Tensor) and internals.is_traced(value) for value in args):
                return internals.composite_kernel(operator)(*args)  # the compiler can fuse its parts
            return _functional(formula, *args)

        return
    implements(operator)(functools.partial(_functional, formula))
    for variant in variants(operator):
        if internals.is_composite(variant):
            continue
        if internals.schema(variant).arguments[-1].is_out:
            _implement_out(variant, formula)
        else:
            implements(variant)(functools.partial(_in_place, variant, formula))


for _operator, _formula in FORMULAS.items():
    if _operator not in _ELSEWHERE:
        _register(_operator, _formula)
