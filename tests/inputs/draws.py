"""Seeded arguments for the calls in calls.py: views of troublesome shapes, with troublesome numbers."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import support
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

SHAPES = ("small", "small", "degenerate", "high_rank", "long")
NUMBERS = ("ordinary", "nonfinite", "extreme")
_SIZES = {"degenerate": (1, 1, 1, 2, 3), "empty": (0, 0, 1, 4)}


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if isinstance(leaf, torch.Tensor)]

    def map(self, convert):
        return Call(self.function, *tree_map_only(torch.Tensor, convert, (self.args, self.kwargs)))

    def given(self, tensors):
        tensors = iter(tensors)
        return self.map(lambda _: next(tensors))

    def run(self):
        return self.function(*self.args, **self.kwargs)

    def writing(self, target, in_place):
        """The form that writes to `target`, if there can be one."""
        if not in_place:
            return self._replace(kwargs=self.kwargs | {"out": target})
        name = self.function.__name__ + "_"
        function = getattr(torch.Tensor, name, None) or getattr(torch.ops.aten, name, None)
        return function and self._replace(function=function, args=(target, *self.args[1:]))

    def __str__(self):
        shown = self.map(lambda t: f"{support.label(t.dtype)}{list(t.shape)} by {t.stride()} at {t.storage_offset()}")
        return f"{shown.args} {shown.kwargs}"


def call(function, *args, **kwargs):
    return Call(function, args, kwargs)


class Draw(random.Random):
    """Draws that differ only in `numbers` have the same layouts, and so need the same pipelines.

    `most` is the greatest magnitude of a finite value, and its reciprocal the least.
    """

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, seed, dtypes, shapes=None, numbers="ordinary", most=math.inf):
        super().__init__(seed)
        torch.manual_seed(self.getrandbits(32))
        self.dtype, self.shapes = self.choice(dtypes), shapes or self.choice(SHAPES)
        self.numbers, self.most = numbers, most

    def one_of(self, *choices):
        return self.choice(choices)

    def flag(self):
        return self.random() < 0.5

    def size(self):
        return self.choice(_SIZES.get(self.shapes, (1, 2, 3, 4, 5, 7, 8, 12)))

    def shape(self, least=0, most=8):
        if self.shapes == "high_rank" and most > 5:
            return [self.one_of(1, 2, 2, 3) for _ in range(self.randint(6, most))]
        rank = self.randint(least if self.shapes == "degenerate" else max(least, 1), max(least, min(most, 4)))
        if self.shapes != "long":
            return [self.size() for _ in range(rank)]
        shape = [self.randint(1, 3) for _ in range(rank)]
        shape[self.randrange(rank)] = self.one_of(37, 64, 130, 257, *([1030, 4099, 20000] if most > 5 else []))
        return shape

    def input(self, least=0, most=8):
        """The first argument of a call, with a rank between these."""
        return self.tensor(*self.shape(least, most))

    def like(self, x, dtype=None):
        """A tensor that broadcasts to `x`."""
        shape = x.shape if self.flag() else [self.one_of(1, n, n) for n in x.shape[self.randint(0, x.dim()) :]]
        return self.tensor(*shape, dtype=dtype)

    def maybe(self, *shape):
        return self.tensor(*shape) if self.flag() else None

    def dim(self, x):
        return self.randrange(-max(x.dim(), 1), max(x.dim(), 1))

    def dims(self, x):
        return self.sample(range(x.dim()), self.randint(min(x.dim(), 1), x.dim()))

    def pair(self, least, most):
        return self.randint(least, most), self.randint(least, most)

    def number(self):
        return self.one_of(0, 1, 2, 3, *([-1.5, 0.5, 2.5] if self.dtype.is_floating_point else []))

    def indices(self, below, *shape):
        return self.laid_out(torch.randint(below, shape) if below else torch.zeros([0] * len(shape), dtype=torch.long))

    def distinct(self, below):
        return self.laid_out(torch.randperm(below)[: self.randint(min(below, 1), below)], expand=False)

    def tensor(self, *shape, dtype=None):
        return self.laid_out(self.values(shape, dtype or self.dtype))

    def finite(self, *shape):
        return self.laid_out(torch.randn(shape).to(self.dtype))

    def positive(self, *shape):
        return self.laid_out((torch.rand(shape) + 0.5).to(self.dtype))

    def values(self, shape, dtype):
        own = random.Random(self.random())

        def sprinkled(values, special, *shares):
            chosen = torch.tensor(special, dtype=values.dtype)[torch.randint(len(special), shape)]
            return torch.where(torch.rand(shape) < own.choice([2 / max(values.numel(), 4), *shares]), chosen, values)

        if dtype == torch.bool:
            return torch.rand(shape) < 0.5
        if not dtype.is_floating_point and self.numbers == "extreme":
            return sprinkled(support.random(*shape, dtype=dtype), [torch.iinfo(dtype).min, torch.iinfo(dtype).max], 0.3)
        if not dtype.is_floating_point:
            return torch.randint(-9, 10, shape).to(dtype)
        values = torch.randn(shape) * 2
        if own.random() < 0.25:  # ties and zeros
            values = values.round()
        if self.numbers == "nonfinite":
            values = sprinkled(values, own.sample([math.nan, math.inf, -math.inf], own.randint(1, 3)), 0.3)
        elif self.numbers == "extreme":
            most = min(self.most, torch.finfo(dtype).max)
            least = max(1 / most, 1e-30)  # a device may flush denormals
            sizes = [size for size in (most, most / 3, most**0.5, least, 300.0, 88.0, 2e9, 0.0) if size <= most]
            extremes = [sign * size for size in sizes for sign in (1, -1)]
            values = values.fill_(own.choice(extremes)) if own.random() < 0.25 else sprinkled(values, extremes, 0.2, 1)
        return values.to(dtype)

    def laid_out(self, values, expand=True):
        """A view with these values, or, along a dimension that it expands, with the first of them."""
        shape, order = values.shape, list(range(values.dim()))
        traits = self.sample(["permuted", "last", "offset", "sliced", "stepped", "expanded"], self.randint(0, 3))
        trait = {name: self.choice(order) for name in traits if order}
        if "permuted" in trait:
            self.shuffle(order)
        elif "last" in trait and len(order) > 2:
            order.append(order.pop(1))
        if "expanded" in trait and expand and values.numel():
            values = values.narrow(trait["expanded"], 0, 1)
        strides, span = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim] = span * (self.randint(2, 3) if trait.get("stepped") == dim else 1)
            span = strides[dim] * (
                max(values.shape[dim], 1) + (self.one_of(1, 5, 8) if trait.get("sliced") == dim else 0)
            )
        offset = self.one_of(1, 2, 3, 4, 8) if {"offset", "sliced"} & set(traits) else 0
        return values.new_zeros(offset + span).as_strided(values.shape, strides, offset).copy_(values).expand(shape)
