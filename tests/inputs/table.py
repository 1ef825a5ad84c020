"""The form of the table of calls, and what its entries share."""

import enum
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from draws import Call, Draw, call
from support import FLOATS, INTEGERS

aten = torch.ops.aten
ANY, NUMBERS, WHOLE = FLOATS * 2 + INTEGERS, FLOATS * 2 + INTEGERS[1:], INTEGERS[1:]


class Quirk(enum.Flag):
    """Ways in which PyTorch itself treats a call unlike the rest."""

    NONE = 0
    RESIZES_OUT_FOR_A_VECTOR = enum.auto()
    WRITES_BEFORE_READING = enum.auto()  # so `out` must not overlap an input
    ANY_DEVICES = enum.auto()
    INDICES_MAY_BE_ON_THE_CPU = enum.auto()
    BIAS_OF_ANY_DTYPE = enum.auto()  # on some of the CPU's paths
    ADDEND_OF_ANY_DTYPE = enum.auto()
    REFUSES_EMPTY_SINCE_2_14 = enum.auto()  # we go on taking those
    REFUSES_EMPTY_BATCH = enum.auto()  # with MKL, but not with pocketfft. We take it


class Entry(NamedTuple):
    name: str
    build: Callable[[Draw], Call]
    dtypes: tuple[torch.dtype, ...]
    # From a call in float64, the magnitudes that its error is a small part of. Without it the result is exact.
    terms: Callable[[Call], Any] | None = None
    most: float = math.inf  # beyond this an fp32 step overflows, here or on the CPU, in a way that depends on order
    any_nonfinite: bool = False  # whether an infinity ends as NaN depends on the order of steps
    quirks: Quirk = Quirk.NONE

    def draw(self, seed, shapes=None, numbers="ordinary"):
        draw = Draw(f"{self.name} {seed}", self.dtypes, shapes, numbers, self.most)
        return draw, self.build(draw)


GROUPS: dict[str, list[Entry]] = {}


def add(group, dtypes, terms=None, most=math.inf, any_nonfinite=False, /, **builders):
    entries = [Entry(name, build, dtypes, terms, most, any_nonfinite) for name, build in builders.items()]
    GROUPS.setdefault(group, []).extend(entries)


def mark(group, **quirks):
    entries = GROUPS[group]
    assert quirks.keys() <= {entry.name for entry in entries}
    entries[:] = [entry._replace(quirks=quirks.get(entry.name, entry.quirks)) for entry in entries]


def each(names, arguments):
    """Builders for functions of torch or F that take the same arguments. `arguments` ends with any keywords."""

    def builder(name):
        function = next(getattr(space, name) for space in (torch, F, aten) if hasattr(space, name))

        def build(d):
            *args, last = arguments(d)
            return call(function, *args, **last) if isinstance(last, dict) else call(function, *args, last)

        return build

    return {name: builder(name.split("__with")[0]) for name in names.split()}


def itself(c):
    return c.run()


def magnitudes(c):
    return c.map(lambda t: t.abs() if t.is_floating_point() else t).run()


def at_least_1(c):
    return c.run().abs() + 1


def largest(c):
    return max([1.0] + [t.nan_to_num(0, 0, 0).abs().max().item() for t in c.tensors if t.numel()])


def one(d):
    return (d.input(),)


def alike(count):
    return lambda d: (x := d.input(), *(d.like(x) for _ in range(count - 1)))


def with_number(d):
    return d.input(), d.number()
