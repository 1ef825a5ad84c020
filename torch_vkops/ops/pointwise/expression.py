"""Lazy pointwise expressions. However many operators an expression combines, it is evaluated as one bytecode."""

from __future__ import annotations

import contextlib
import ctypes
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from torch_vkops.ops.common.layout import Strided
from torch_vkops.ops.pointwise import bytecode
from torch_vkops.ops.pointwise.pointwise import pointwise
from torch_vkops.plan.planner import NoShader
from torch_vkops.plan.symbols import computed
from torch_vkops.torch_device import internals

_HALF, _BFLOAT = torch.finfo(torch.float16), torch.finfo(torch.bfloat16)


@dataclass(frozen=True, eq=False)
class Term:
    """A node of an expression: a leaf that holds a tensor or a number, or a bytecode operation on other terms."""

    dtype: torch.dtype
    operation: str = ""
    operands: tuple[Term, ...] = ()
    leaf: Any = None


@dataclass(frozen=True, eq=False)
class Expression:
    """A tensor that is not computed yet. `term` defines each element, and `strides` are what PyTorch would give it."""

    term: Term
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: torch.device

    @staticmethod
    def of(value: torch.Tensor | Expression) -> Expression:
        """Wraps a tensor as a leaf. An expression is returned unchanged."""
        if isinstance(value, Expression):
            return value
        return Expression(Term(value.dtype, leaf=value), tuple(value.shape), value.stride(), value.device)

    @property
    def dtype(self) -> torch.dtype:
        return self.term.dtype

    @property
    def layout(self) -> Strided:
        return Strided(self.shape, self.strides)

    def viewed(self, view: Callable[[torch.Tensor], torch.Tensor]) -> Expression:
        """Returns the expression for `view(result)`, by applying `view` to each tensor leaf."""
        made: dict[Term, Term] = {}
        for term in _topological(self.term):
            leaf = view(term.leaf.expand(self.shape)) if isinstance(term.leaf, torch.Tensor) else term.leaf
            made[term] = replace(term, operands=tuple(made[operand] for operand in term.operands), leaf=leaf)
        like = view(torch.empty_strided(self.shape, self.strides, device="meta"))
        return Expression(made[self.term], tuple(like.shape), like.stride(), self.device)


@contextlib.contextmanager
def on_host() -> Iterator[None]:
    """Turns off dispatch modes, subclass overrides and autocast, to hide work on small CPU tensors from tracers."""
    with internals.without_dispatch_modes(), internals.without_subclass_overrides(), internals.without_autocast():
        yield


def needs_bytecode_dtype(dtype: torch.dtype) -> None:
    if dtype not in bytecode.DTYPES:
        raise NoShader(f"its shaders do not compute in {dtype}")


def apply(operation: str, dtype: torch.dtype, *operands: Term | float) -> Term:
    """Returns the term for an operation whose result has `dtype`. The operands are not cast.

    They must be floating or integer, as `operation` expects. A Python float counts as fp32, and an int as int64.
    """
    terms = (
        o if isinstance(o, Term) else Term(torch.float32 if isinstance(o, float) else torch.int64, leaf=o)
        for o in operands
    )
    return Term(dtype, operation, tuple(terms))


@computed
def _converted(value: float, dtype: torch.dtype) -> float:
    """Returns a number as `dtype` would store it."""
    if isinstance(value, float) or abs(value) < 2**53:  # the usual cases, without torch, which takes far longer
        single = ctypes.c_float(value).value
        if dtype == torch.float32:
            return single
        if dtype == torch.float16 and abs(single) <= _HALF.max:
            return struct.unpack("e", struct.pack("e", single))[0]
        if dtype == torch.bfloat16 and _BFLOAT.tiny <= abs(single) <= _BFLOAT.max:
            fraction, exponent = math.frexp(single)
            return math.ldexp(round(fraction * 256), exponent - 8)
        if dtype == torch.int64 and not isinstance(value, float):
            return int(value)
    exact = torch.float64 if isinstance(value, float) else torch.int64 if value < 2**63 else torch.uint64
    with on_host():
        number = torch.tensor(value, dtype=exact, device="cpu").to(dtype).item()
    return number if dtype.is_floating_point else int(number)


def cast(value: Term | float, dtype: torch.dtype) -> Term:
    """Returns a term for `value` in `dtype`. A number is converted at once, on the CPU."""
    needs_bytecode_dtype(dtype)
    if not isinstance(value, Term):
        return Term(dtype, leaf=_converted(value, dtype))
    if value.dtype == dtype:
        return value
    if value.dtype.is_floating_point == dtype.is_floating_point:
        return apply("copy", dtype, value)
    if dtype == torch.bool:
        return apply("ne", dtype, value, 0.0)
    return apply("to_float" if dtype.is_floating_point else "to_integer", dtype, value)


def _topological(*roots: Term) -> list[Term]:
    """Returns every term under `roots` once, each after its operands."""
    seen: dict[Term, None] = {}
    pending = list(reversed(roots))
    while pending:
        if waiting := [operand for operand in pending[-1].operands if operand not in seen]:
            pending += reversed(waiting)
        else:
            seen[pending.pop()] = None
    return list(seen)


class Lowered(NamedTuple):
    """Bytecode with its leaves, as operators take them."""

    inputs: list[Any]
    code: list[int]
    scalars: list[float]


def lowered(results: Sequence[Term], first: Sequence[torch.Tensor] = ()) -> Lowered:
    """Compiles terms to bytecode whose last steps are the `results`. Its inputs start with the tensors in `first`."""
    if len(results) > 1 or not results[0].operation:
        results = [apply("copy", term.dtype, term) for term in results]
    terms = [*(term for term in _topological(*results) if term not in results), *results]
    inputs = {id(leaf): leaf for leaf in (*first, *(term.leaf for term in terms)) if isinstance(leaf, torch.Tensor)}
    scalars = [term for term in terms if isinstance(term.leaf, int | float)]
    registers = {term: list(inputs).index(id(term.leaf)) for term in terms if id(term.leaf) in inputs}
    registers |= {term: register for register, term in enumerate(scalars, len(inputs))}
    steps: list[bytecode.Step] = []
    for term in (term for term in terms if term.operation):
        source = term.operands[0]
        widens = term.operation == "copy" and torch.promote_types(source.dtype, term.dtype) == term.dtype
        if widens and term not in results:
            registers[term] = registers[source]  # registers are already fp32 or int64, so widening needs no step
        else:
            registers[term] = len(inputs) + len(scalars) + len(steps)
            steps.append(bytecode.Step(term.operation, term.dtype, tuple(registers[o] for o in term.operands)))
    return Lowered(list(inputs.values()), bytecode.encode(steps), [term.leaf for term in scalars])


def _order(expression: Expression) -> list[int]:
    shape, strides = expression.layout
    return sorted(range(len(shape)), key=lambda dim: (-strides[dim], -shape[dim]))


def evaluate(expression: Expression) -> torch.Tensor:
    """Computes an expression into a new tensor."""
    return pointwise(*lowered([expression.term]), _order(expression))


def evaluate_all(expressions: Sequence[Expression]) -> tuple[torch.Tensor, ...]:
    """Computes expressions of one shape on our device, and what they have in common only once."""
    arguments = lowered([expression.term for expression in expressions])
    results = tuple(arguments.inputs[0].new_empty_strided(*e.layout, dtype=e.dtype) for e in expressions)
    pointwise.into(results, *arguments, _order(expressions[-1]))
    return results


def evaluate_into(target: torch.Tensor, expression: Expression) -> None:
    """Computes an expression into `target`, which must have its shape.

    `target` may be one of the inputs, but must not overlap an input in any other way.
    """
    pointwise.into(target, *lowered([cast(expression.term, target.dtype)]), _order(expression))
