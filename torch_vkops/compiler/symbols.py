"""Chooses which sizes and scalars of a graph's inputs are symbolic, and creates their symbols for a trace."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from torch_vkops.compiler.sizes import Numbers, SizeProgram
from torch_vkops.torch_device import symbolic

# For each dynamic input, by its negative index: a name for each of its numbers, or None for one that stays constant.
# A tensor's numbers are its sizes and then its strides. Numbers with the same name are expected to be equal.
Names = Mapping[int, Sequence[str | None]]
Bounds = Mapping[str | None, float]  # the largest value of each dynamic size or int, by its name
_SPECIALISATIONS = 3  # a symbol that traces have fixed to this many values is traced as a constant, which is faster


def numbers_of(indices: Collection[int], args: Sequence[Any]) -> list[Any]:
    """Returns the numbers of the arguments at `indices`."""
    numbers: list[Any] = []
    for index in indices:
        item = args[index]
        numbers += (item,) if isinstance(item, int | float) else (*item.shape, *item.stride())
    return numbers


def _name(number: Any) -> str | None:
    return str(symbolic.expression(number)) if symbolic.is_variable(number) else None


class DynamicInputs:
    """The inputs of a graph whose sizes or values may differ between calls, with what traces have learnt about them.

    `examples` are the front end's fake values of the graph's last inputs, or `float` for a dynamic float. That stays
    constant until it first changes, so that it can be folded and fused. With `any_strides`, all tensors count.
    """

    def __init__(self, examples: Sequence[Any], any_strides: bool = False) -> None:
        self._names: dict[int, list[str | None]] = {}
        for index, item in enumerate(examples, -len(examples)):
            if isinstance(item, torch.Tensor) and item.layout == torch.strided:
                if any_strides or any(map(symbolic.is_variable, (*item.shape, *item.stride()))):
                    self._names[index] = [*map(_name, item.shape), *(f"stride {index} {d}" for d in range(item.dim()))]
            elif item is float:
                self._names[index] = [f"float {index}"]
            elif isinstance(item, torch.SymInt) and symbolic.is_variable(item):
                self._names[index] = [_name(item)]
        self.indices = list(self._names)
        sizes = (size for item in examples for size in (item.shape if isinstance(item, torch.Tensor) else (item,)))
        variables = [size for size in sizes if isinstance(size, torch.SymInt) and symbolic.is_variable(size)]
        self.bounds: Bounds = {_name(size): symbolic.upper_bound(size) for size in variables}
        self._floats: defaultdict[str | None, set[str]] = defaultdict(set)  # the first two values of each float
        self._fixed: defaultdict[str, set[Any]] = defaultdict(set)  # the values to which traces have fixed each name

    def names(self, args: Sequence[Any]) -> Names:
        """Returns the names with which to trace the graph for `args`."""
        for index, (name, *_) in ((index, own) for index, own in self._names.items() if isinstance(args[index], float)):
            if len(self._floats[name]) < 2:
                self._floats[name].add(repr(args[index]))
        constant = {name for name, values in self._floats.items() if len(values) < 2}
        constant |= {name for name, values in self._fixed.items() if len(values) >= _SPECIALISATIONS}
        return {index: [None if name in constant else name for name in own] for index, own in self._names.items()}

    def learn(self, fixed: Mapping[str, Any]) -> None:
        """Records the value to which a trace has fixed each name."""
        for name, number in fixed.items():
            self._fixed[name].add(number)


class Symbols:
    """The symbols of one trace. `examples` are the given ones, from `trace.describe`, with symbols in place of numbers.

    If `enabled` is False, all numbers stay constant.
    """

    def __init__(self, examples: Sequence[Any], names: Names, enabled: bool = True) -> None:
        self.environment: Any = None  # created with the first symbol
        self.examples, self._enabled = list(examples), enabled
        self._named: dict[tuple[str, Any], Any] = {}  # the symbol for each name and example value
        for index in sorted(names, key=lambda index: not isinstance(examples[index], tuple)):  # an int may be a size
            item, own = examples[index], iter(names[index])
            if isinstance(item, int | float):
                self.examples[index] = self._symbol(next(own), item, is_size=False)
            else:
                shape = tuple(self._symbol(next(own), size, is_size=True) for size in item.shape)
                self.examples[index] = item._replace(shape=shape, strides=self._strides(item, shape, own))
        self.numbers, self._traced = (_flattened(names, items) for items in (examples, self.examples))
        self.program = SizeProgram(self._traced)

    def _symbol(self, name: str | None, number: Any, is_size: bool) -> Any:
        """Returns the symbol for `name`. Sizes of 0 and 1 stay constant, since they change how operators behave."""
        if name is None or isinstance(number, bool) or not math.isfinite(number) or (is_size and number < 2):
            return number
        if (name, number) not in self._named:
            self._named[name, number] = self._new(number, is_size) if self._enabled else number
        return self._named[name, number]

    def _new(self, number: float, is_size: bool) -> Any:
        self.environment = self.environment or symbolic.new_environment()
        return symbolic.new_symbol(self.environment, number, is_size)

    def _strides(self, example: Any, shape: Sequence[Any], names: Iterator[str | None]) -> tuple[Any, ...]:
        """Returns symbolic strides. One that leaves no gap after another dimension is a product; others are free."""
        strides, own, products = list(example.strides), list(names), {0: 0, 1: 1}
        for dim in sorted(reversed(range(len(shape))), key=lambda dim: (example.strides[dim], example.shape[dim] > 1)):
            stride = example.strides[dim]
            strides[dim] = products[stride] if stride in products else self._symbol(own[dim], stride, is_size=True)
            products.setdefault(stride * example.shape[dim], strides[dim] * shape[dim])
        return tuple(strides)

    def computed_by(self, function: Callable[..., Any], args: Numbers) -> Any:
        """Returns a new symbol for the float `function(*args)`. SymPy would reorder it, and round differently."""
        number = function(*map(symbolic.example, args))
        if not isinstance(number, float) or not math.isfinite(number):
            raise ArithmeticError(f"{number} is not a finite float")
        self.program.define(symbol := self._new(number, is_size=False), function, args)
        return symbol

    def fixed(self) -> dict[str, Any]:
        """Returns the names that the trace has turned out to treat as constants, with their values."""
        return {name: number for (name, number), symbol in self._named.items() if not symbolic.is_variable(symbol)}

    def positions(self) -> list[tuple[str, int]]:
        """Returns the name of each symbol that may change, and where it first appears among the numbers."""
        first = {id(traced): position for position, traced in reversed(list(enumerate(self._traced)))}
        return [(name, first[id(each)]) for (name, _), each in self._named.items() if symbolic.is_variable(each)]

    def is_dynamic(self) -> bool:
        """Returns whether the trace is valid for more than one value of some number."""
        return any(map(symbolic.is_variable, self._named.values()))


def _flattened(indices: Collection[int], examples: Sequence[Any]) -> list[Any]:
    """Like `numbers_of`, for examples."""
    items = [examples[index] for index in indices]
    return [n for item in items for n in ((*item.shape, *item.strides) if hasattr(item, "strides") else (item,))]
