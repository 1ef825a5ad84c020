"""Compiles the size arithmetic and the guards of a symbolic trace into plain Python functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch_vkops.torch_device import symbolic
from torch_vkops.torch_device.symbolic import SYMBOLIC, Expression

Numbers = Sequence[Any]  # the sizes, strides and scalars of one call that may differ between calls


class SizeProgram:
    """Generates functions of a call's numbers. `traced` has what a trace used for each: a symbol or a constant."""

    def __init__(self, traced: Numbers) -> None:
        self._traced, self._namespace = traced, symbolic.namespace()
        self._symbols: list[Expression] = []
        self._names: list[str] = []  # the variable that receives each number
        self._conditions: list[str] = []
        self._statements: list[str] = []
        for position, number in enumerate(traced):
            name, formula = (
                f"n{position}",
                symbolic.original_expression(number) if isinstance(number, SYMBOLIC) else None,
            )
            if formula is None:  # unlike ==, repr tells 0.0 from -0.0 and matches NaN
                self._conditions.append(f"{name} == {number}" if type(number) is int else f"repr({name}) == '{number}'")
            elif formula.is_Symbol and formula not in self._symbols:
                self._symbols.append(formula)
                name = str(formula)
            else:
                self._conditions.append(f"{name} == {symbolic.code(formula)}")
            self._names.append(name)

    def define(self, symbol: Any, function: Callable[..., Any], args: Numbers) -> None:
        """Adds a statement that computes the symbolic number `symbol` as `function(*args)`."""
        name = symbolic.original_expression(symbol)
        texts = [symbolic.code(symbolic.expression(a)) if isinstance(a, SYMBOLIC) else self._global(a) for a in args]
        self._statements.append(f"{name} = {self._global(function)}({', '.join(texts)})")
        self._symbols.append(name)

    def _global(self, item: Any) -> str:
        self._namespace[name := f"g{len(self._namespace)}"] = item
        return name

    def _function(self, result: str) -> Callable[[Numbers], Any]:
        body = [f"[{', '.join(self._names)}] = numbers", *self._statements, f"return {result}"]
        exec("\n    ".join(["def function(numbers):", *body]), self._namespace)
        return self._namespace.pop("function")

    def evaluator(self, formulas: Sequence[Expression]) -> Callable[[Numbers], list[Any]]:
        """Returns a function that computes `formulas`, for numbers that pass the guards."""
        return self._function(f"[{', '.join(map(symbolic.code, formulas))}]")

    def completer(self) -> Callable[[Numbers], list[Any]]:
        """Returns a function that computes all of a call's numbers from those at which a symbol first appears."""
        texts = (
            symbolic.code(symbolic.expression(n)) if isinstance(n, SYMBOLIC) else self._global(n) for n in self._traced
        )
        return self._function(f"[{', '.join(texts)}]")

    def checker(self) -> Callable[[Numbers], bool]:
        """Returns a function that tells whether the trace is valid for a call's numbers."""
        first = next((number for number in self._traced if isinstance(number, SYMBOLIC)), None)
        guards = [] if first is None else symbolic.guards(first, self._symbols)
        conditions = (f"({condition})" for condition in dict.fromkeys(self._conditions + guards))
        return functools.partial(_holds, self._function(" and ".join(conditions) or "True"))


def _holds(conditions: Callable[[Numbers], bool], numbers: Numbers) -> bool:
    try:
        return conditions(numbers)
    except (ArithmeticError, ValueError, TypeError):  # such as a division by zero, which a new trace reports
        return False
