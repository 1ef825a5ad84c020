"""The table of formulas, which turn PyTorch's pointwise operators into expressions. `formulas_*.py` fill it.

A formula takes its overload's arguments, with a tensor or an `Expression` wherever the schema says Tensor, so passing
one formula's result to another fuses them. It raises `NoShader` for valid arguments that bytecode cannot express.

A dry run of the CPU kernel on one element gives the result's dtype, and raises for bad dtypes and scalars.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.ops.common import layout
from torch_vkops.ops.pointwise.expression import Expression, Term, apply, cast, needs_bytecode_dtype, on_host
from torch_vkops.plan.operand import dense_strides
from torch_vkops.plan.planner import NoShader
from torch_vkops.plan.symbols import Symbol, decided, example
from torch_vkops.torch_device import internals
from torch_vkops.torch_device.internals import Function
from torch_vkops.torch_device.symbolic_tensor import SymbolicTensor

FORMULAS: dict[internals.Overload, Callable[..., Expression]] = {}
Value = Term | float  # a 0-dim CPU tensor among tensors of another device counts as a number
_TAKE_ANY_NUMBER = {"add", "sub", "rsub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge"}  # as either operand


def overloads(names: str) -> list[internals.Overload]:
    """Looks up space-separated aten overloads, such as "add.Tensor neg". A name without a dot means `default`."""
    parts = (name.partition(".") for name in names.split())
    return [getattr(getattr(torch.ops.aten, packet), overload or "default") for packet, _, overload in parts]


def device_of(name: str, values: Sequence[Any], result: torch.Tensor | None = None) -> torch.device:
    """Returns the one device of `result` and the tensors in `values`, or raises. 0-dim CPU values go with any."""
    tensors = [value for value in values if isinstance(value, torch.Tensor | Expression)]
    placed = [tensor for tensor in tensors if tensor.shape or tensor.device.type != "cpu"]
    checks.same_device(name, input=placed, result=result)
    return (placed or tensors)[0].device


def _miniature(value: Any, device: torch.device) -> Any:
    """Returns an argument for a dry run. A tensor on `device` becomes at most one element on the CPU."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        raise NoShader("a scalar is symbolic")
    if not isinstance(value, torch.Tensor | Expression):
        return value
    if value.device == device:
        needs_bytecode_dtype(value.dtype)
        return torch.ones([int(bool(size != 0)) for size in value.shape], dtype=value.dtype, device="cpu")
    if isinstance(value, Expression) or internals.is_traced(value) or value.is_complex():
        raise NoShader("a 0-dim CPU tensor is complex, or is being traced and has no value")
    return value.detach().clone()


def _has_number_for_tensor(operator: internals.Overload, args: Sequence[Any]) -> bool:
    """Whether a Python number is passed where the schema says Tensor.

    PyTorch unwraps such a number before it calls a Python kernel, and only the overload packet accepts it again.
    """
    pairs = zip(internals.schema(operator).arguments, args, strict=False)
    return any(isinstance(p.type, torch.TensorType) and isinstance(value, int | float) for p, value in pairs)


def _stand_in(value: Any) -> Any:
    """Replaces a symbolic scalar whose value a dry run would not look at, so that a template need not repeat it."""
    if isinstance(value, SymbolicTensor) and value.is_cpu and not value.shape:
        return torch.ones((), dtype=value.dtype, device="cpu")
    return example(value) if type(value) is Symbol and (isinstance(value, float) or abs(value) < 2**63) else value


@decided
def _dtypes_of(function: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> list[torch.dtype]:
    with on_host():
        return [result.dtype for result in internals.leaves(function(*args, **kwargs))]


def dry_run(operator: internals.Overload, *args: Any, **kwargs: Any) -> tuple[list[torch.dtype], list[Any]]:
    """Runs `operator` on the CPU with at most one element in each tensor.

    Returns the dtypes of the results, and the small `args`.
    """
    name = internals.schema(operator).name
    device = device_of(name, (*args, *kwargs.values()))
    if name.removeprefix("aten::").removesuffix("_") in _TAKE_ANY_NUMBER and not kwargs.get("rounding_mode"):
        args = *map(_stand_in, args[:2]), *args[2:]
    with on_host():
        small = [_miniature(value, device) for value in args]
        named = {name: _miniature(value, device) for name, value in kwargs.items()}
    function = operator.overloadpacket if _has_number_for_tensor(operator, args) else operator
    return _dtypes_of(function, small, named), example(small)


def _express(
    operator: internals.Overload,
    build: Callable[..., Term],
    compares: bool,
    contiguous: bool,
    /,
    *args: Any,
    **kwargs: Any,
) -> Expression:
    """Builds the expression for one call: its dtype from a dry run, its term from `build`, and PyTorch's strides."""
    name = internals.schema(operator).name
    device = device_of(name, (*args, *kwargs.values()))
    # PyTorch wraps a number as a 0-dim tensor, which affects the strides that it gives dimensions of size 1.
    wrapped = "Scalar" in internals.schema(operator).overload_name or _has_number_for_tensor(operator, args)
    layouts = [layout.Strided((), ())] if wrapped else []

    def operand(value: Any) -> Any:
        if isinstance(value, complex):
            raise NoShader("a scalar is complex")
        if not isinstance(value, torch.Tensor | Expression):
            return value
        expression = Expression.of(value)
        layouts.append(expression.layout)
        with on_host():
            return expression.term if value.device == device else expression.term.leaf.item()

    (result_dtype,), small = dry_run(operator, *args, **kwargs)
    with on_host():
        dtype = torch.result_type(*small[:2]) if compares else result_dtype
    needs_bytecode_dtype(dtype)
    term = build(dtype, *map(operand, args), **{key: operand(value) for key, value in kwargs.items()})
    shape = layout.broadcast(name, [shape for shape, _ in layouts])
    order = None if contiguous else layout.result_order(shape, layouts)
    return Expression(cast(term, result_dtype), shape, dense_strides(shape, order), device)


def formula(names: str, compares: bool = False, contiguous: bool = False) -> Callable[[Function], Function]:
    """Returns a decorator that registers `build(dtype, *arguments)` as the formula of the overloads in `names`.

    `build` gets a `Value` for each tensor, and returns a term that uses them all. `dtype` is the result's or, with
    `compares`, the promoted dtype of the first two arguments. With `contiguous`, the result is always contiguous.
    """

    def register(build: Function) -> Function:
        for operator in overloads(names):
            FORMULAS[operator] = functools.partial(_express, operator, build, compares, contiguous)
        return build

    return register


def promoted(operation: str, dtype: torch.dtype, *operands: Value) -> Term:
    """Applies an operation to operands cast to `dtype`, using its integer version unless `dtype` is floating."""
    return apply(
        operation if dtype.is_floating_point else f"int_{operation}", dtype, *(cast(o, dtype) for o in operands)
    )


def unrounded(operation: str, *operands: Value) -> Term:
    """Applies an operation and keeps the result in fp32, for the intermediate steps of a floating formula."""
    return apply(operation, torch.float32, *operands)


def compare(comparison: str, dtype: torch.dtype, a: Value, b: Value) -> Term:
    """Compares two values in `dtype`, and returns a bool term."""
    name = comparison if dtype.is_floating_point else f"int_{comparison}"
    return apply(name, torch.bool, cast(a, dtype), cast(b, dtype))


def where(dtype: torch.dtype, condition: Value, a: Value, b: Value) -> Term:
    return apply("where", dtype, cast(condition, torch.bool), cast(a, dtype), cast(b, dtype))
