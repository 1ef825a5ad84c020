"""Symbols: numbers that record the arithmetic done on them, so that it can be repeated for other values.

Code runs on a symbol as on the number that it stands for, its example. Arithmetic gives another symbol. Whatever needs
the value itself, such as a comparison or `int()`, gives the example's answer and records a guard: a condition that
other values must meet too. `Tape.compile` turns the record into a Python function without loops or branches.

Symbols cannot be hashed, which keeps them out of caches.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_VARIABLE = re.compile(r"\bv\d+\b")


class Tape:
    """The arithmetic and the guards of one trace, as lines of Python."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}  # each expression, with its variable. A guard's condition has none
        self._globals: dict[str, Any] = {}
        self._equal: dict[str, str] = {}  # variables that a guard has shown to equal an older one, or a constant

    def inputs(self, examples: Sequence[Any], varying: Sequence[bool]) -> list[Any]:
        """Returns a symbol for each number that is `varying`. The others stay numbers, and must not change."""
        numbers = [self.record(example, f"numbers[{index}]") for index, example in enumerate(examples)]
        return [number if varies else number.pin() for number, varies in zip(numbers, varying, strict=True)]

    def record(self, example: Any, expression: str) -> Symbol:
        """Returns the symbol for an expression."""
        return Symbol(self, self._lines.setdefault(expression, f"v{len(self._lines)}"), example)

    def guard(self, condition: str, holds: bool = True) -> None:
        self._lines.setdefault(f"not ({condition})" if holds else f"({condition})", "")

    def equate(self, a: str, b: str) -> None:
        """Notes that two integers are equal, so that later arithmetic on either is recorded only once."""
        older, newer = sorted((a, b), key=lambda text: int(text[1:]) if text[0] == "v" else -1)
        if newer[0] == "v":
            self._equal[newer] = older

    def source(self, value: Any) -> str:
        """Returns an expression for `value`, in which tuples, lists and dicts may hold symbols."""
        kind = type(value)
        if kind is Symbol:
            name = value.name
            while name in self._equal:
                name = self._equal[name]
            return name
        if kind is int:
            return f"({value})" if value < 0 else str(value)
        if tape_of(value) is None:
            self._globals[name := f"c{id(value)}"] = value
            return name
        if kind is dict:
            return "{" + "".join(f"{key!r}: {self.source(item)}, " for key, item in value.items()) + "}"
        items = "".join(f"{self.source(item)}, " for item in value)
        return f"[{items}]" if kind is list else f"({items})" if kind is tuple else f"{self.source(kind)}({items})"

    def compile(self, result: Any) -> Callable[[Sequence[Any]], Any]:
        """Returns a function that computes `result` from other inputs, or gives None if a guard fails."""
        body = [f"return {self.source(result)}"]
        used = set(_VARIABLE.findall(body[0]))
        for expression, name in reversed(self._lines.items()):
            if not name or name in used:
                body.append(f"{name} = {expression}" if name else f"if {expression}: return None")
                used.update(_VARIABLE.findall(expression))
        del self._lines  # a symbol that has got into a constant would stand for its example for ever. Now it raises
        exec("\n ".join(["def bind(numbers):", *reversed(body)]), self._globals)
        return self._globals.pop("bind")


def _arithmetic(sign: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    """Returns the two methods for a binary operator. An integer is unchanged by a right operand of `neutral`."""

    def apply(tape: Tape, a: Any, b: Any) -> Any:
        if not (isinstance(a, int | float) and isinstance(b, int | float)):
            return NotImplemented
        if sign in "+*" and type(a) is int:
            a, b = b, a
        if type(b) is int and b == neutral and isinstance(a, int):
            return a
        return tape.record(function(example(a), example(b)), f"{tape.source(a)} {sign} {tape.source(b)}")

    return lambda self, other: apply(self.tape, self, other), lambda self, other: apply(self.tape, other, self)


def _comparison(sign: str, function: Callable[[Any, Any], bool], negated: bool = False) -> Any:
    """Returns the method for a comparison, which gives a plain bool and guards it."""

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        holds, a, b = function(self.example, example(other)), self.tape.source(self), self.tape.source(other)
        integers = isinstance(self, int) and isinstance(other, int)
        if not integers or (a != b and "v" in a + b):
            self.tape.guard(f"{a} {sign} {b}", holds)
            if integers and holds and sign == "==":
                self.tape.equate(a, b)
        return holds != negated

    return method


class Symbol:
    """A number on a tape. `isinstance` takes it for an object of its example's type."""

    __slots__ = ("example", "name", "tape")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tape: Tape, name: str, example: Any) -> None:
        self.tape, self.name, self.example = tape, name, example

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.example)

    def __repr__(self) -> str:
        return self.name

    def __format__(self, spec: str) -> str:
        return self.name

    def pin(self) -> Any:
        """Returns the example, and guards that the value is exactly that."""
        if type(self.example) is float and self.example == 0:  # 0.0 equals -0.0
            self.tape.guard(f"repr({self.tape.source(self)}) == '{self.example}'")
        elif isinstance(self, int):
            operator.eq(self, self.example)
        else:
            self.tape.guard(f"{self.tape.source(self)} == {self.tape.source(self.example)}")
        return self.example

    def __index__(self) -> int:
        return operator.index(self.pin())

    def __int__(self) -> int:
        return int(self.pin())

    def __float__(self) -> float:
        return float(self.pin())

    def __bool__(self) -> bool:
        return self != 0 if isinstance(self, int | float) else decided(bool)(self)

    def __neg__(self) -> Symbol:
        return self.tape.record(-self.example, f"-{self.tape.source(self)}")

    def __abs__(self) -> Symbol:
        return computed(abs)(self)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    real = property(lambda self: self)
    imag = property(lambda self: 0)

    def bit_length(self) -> Symbol:
        return computed(int.bit_length)(self)  # type: ignore[arg-type, return-value]

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __pow__, __rpow__ = _arithmetic("**", operator.pow)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("==", operator.eq, negated=True)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)


def tape_of(value: Any) -> Tape | None:
    """Returns the tape of the first symbol in nested tuples, lists and dicts, or None if they hold none."""
    if type(value) is Symbol:
        return value.tape
    if isinstance(value, tuple | list | dict):
        for item in value.values() if type(value) is dict else value:
            if type(item) is not int and (tape := tape_of(item)):
                return tape
    return None


def _replaced(value: Any, replace: Callable[[Symbol], Any]) -> Any:
    """Applies `replace` to the symbols in nested tuples, named tuples, lists and dicts."""
    kind = type(value)
    if kind is Symbol:
        return replace(value)
    if tape_of(value) is None:
        return value
    if kind is dict:
        return {key: _replaced(item, replace) for key, item in value.items()}
    items = [_replaced(item, replace) for item in value]
    return kind(items) if kind in (list, tuple) else kind(*items)


def example(value: Any) -> Any:
    """Returns `value` with examples for its symbols, and no guard. What is done with it must hold for any values."""
    return _replaced(value, operator.attrgetter("example"))


def pinned(value: Any) -> Any:
    """Returns `value` with examples for its symbols, and guards that they keep those values."""
    return _replaced(value, Symbol.pin)


def computed(function: Function) -> Function:
    """Lets a pure function take symbols. Its result, or each item of a tuple, is a symbol that calls it again.

    The types in the result must depend only on the types of the arguments.
    """

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (tape := tape_of(args)) is None:
            return function(*args)
        whole = tape.record(function(*example(args)), f"{tape.source(function)}({', '.join(map(tape.source, args))})")
        if type(whole.example) is not tuple:
            return whole
        return tuple(tape.record(item, f"{whole.name}[{index}]") for index, item in enumerate(whole.example))

    return cast(Function, call)


def decided(function: Function) -> Function:
    """Lets a pure function that makes a choice take symbols. A guard calls it again, and wants the same result."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if (tape := tape_of(args)) is None:
            return function(*args)
        result = function(*example(args))
        tape.guard(f"{tape.source(function)}({', '.join(map(tape.source, args))}) == {tape.source(result)}")
        return result

    return cast(Function, call)


gcd = decided(math.gcd)  # for vector widths. `math.gcd` itself would pin each size
