"""Gathers the sample arguments in each family's folder. An operator's first is a typical one, and runs in every dtype.

Each dtype and layout of a sample costs a pipeline, so the others run where the code differs: fp32 takes the plain
multiply and 4-byte accesses, and fp16 the cooperative matrices and 2-byte accesses.
"""

import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from support import FLOATS, INTEGERS, label, random

from ops import oracles
from ops.epilogues import Code

FIRST, LAST = (False,), (True,)
SIZES = (torch.bool, torch.float16, torch.float32, torch.int64, torch.complex128)  # a dtype of each
FP32, FP16, BF16 = ((dtype,) for dtype in FLOATS)


class T:
    """A random tensor, or a view of one."""

    def __init__(
        self, *shape, view: Callable[[torch.Tensor], torch.Tensor] = lambda x: x, offset=0, scale=1, dtype=None
    ):
        self.dtype = dtype  # in place of the sample's
        self.shape, self.view, self.offset, self.scale = shape, view, offset, scale

    def make(self, dtype, channels_last=False):
        tensor = random(*self.shape, dtype=self.dtype or dtype)
        if self.scale != 1:
            tensor *= self.scale
        if channels_last:
            tensor = tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
        if self.offset:
            storage = tensor.new_zeros(self.offset + tensor.numel())
            tensor = storage.as_strided(tensor.shape, tensor.stride(), self.offset).copy_(tensor)
        return self.view(tensor)


class Case(NamedTuple):
    """One sample in one dtype and layout. The layout is that of the first argument."""

    operator: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype
    channels_last: bool

    def __str__(self):
        return f"{self.operator}-{self.name}-{label(self.dtype)}" + "-channels_last" * self.channels_last

    def make(self):
        def made(value, channels_last=False):
            if isinstance(value, list):
                return [made(item, channels_last) for item in value]
            if isinstance(value, Code):
                return value.make(self.dtype)
            return value.make(self.dtype, channels_last) if isinstance(value, T) else value

        args = (made(self.args[0], self.channels_last), *map(made, self.args[1:]))
        return args, {name: made(value) for name, value in self.kwargs.items()}


CASES: list[Case] = []
TYPICAL: dict[str, list[Case]] = {}
LARGE: list[Case] = []
HUGE_IMAGE, HUGE_PLANE, HUGE_DEPTH = T(16, 32, 1024, 2047), T(1, 1, 32768, 32767), T(1, 2**22, 15, 16)


def samples_of(operator, layouts=(False, True), exactly=None):
    """Returns the function that adds a sample of `operator`.

    `layouts` says whether the first argument is channels last: both ways, `FIRST` or `LAST`. `exactly` is an oracle,
    in plain PyTorch with the operator's arguments, that results must equal. For rounded results, add the oracle to
    `oracles.ORACLES` instead, and unless they are sums of terms, a judge to `oracles.JUDGES`.
    """
    if exactly:
        oracles.ORACLES[operator], oracles.JUDGES[operator] = exactly, oracles.assert_same

    def add(name, *args, dtypes=FP32 + FP16, layouts=layouts, **kwargs):
        dtypes = dtypes if operator in TYPICAL else FLOATS
        cases = [Case(operator, name, args, kwargs, dtype, layout) for dtype in dtypes for layout in layouts]
        TYPICAL.setdefault(operator, cases)
        CASES.extend(cases)

    return add


def large(operator, *args, dtypes=FP32 + FP16):
    """A call near the limit of 2^31 elements. It is only planned, on tensors with no data."""
    layouts = (False, True) if len(getattr(args[0], "shape", ())) == 4 else FIRST
    LARGE.extend(Case(operator, "large", args, {}, dtype, layout) for dtype in dtypes for layout in layouts)


def as_dispatched(operator, args, kwargs):
    """Returns a call's arguments as a kernel gets them: with the defaults, and with a list for each `int[N]`."""
    arguments = operator._complete(args, kwargs)
    for index, parameter in enumerate(operator.overload._schema.arguments):
        if parameter.N and isinstance(arguments[index], int):
            arguments[index] = [arguments[index]] * parameter.N
    return arguments


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def transposed(x):
    return x.mT


def along_one_dimension(add):
    """Adds the samples that `cumsum` and `sum` share."""
    add("typical", T(3, 8, 5, 6), 1, layouts=(False, True))
    add("rows", T(5, 64), -1, dtypes=FLOATS + INTEGERS)
    add("columns", T(2, 37, 12), 1, dtypes=FLOATS + INTEGERS)
    add("unsigned", T(3, 37), 1, dtypes=(torch.uint16, torch.uint32, torch.uint64))
    add("one_ragged_row", T(1, 37), 1)
    add("ragged_rows", T(3, 37), 1, dtypes=(*FP32, *FP16, torch.int8))
    add("short_rows", T(301, 3), 1)
    add("odd_columns", T(70, 5), 0)
    add("long_rows", T(2, 70001), 1, dtypes=(*FP32, *FP16, torch.int64))
    add("long_columns", T(20011, 3), 0, dtypes=(*FP32, *BF16, torch.int32))
    add("length_1", T(4, 1, 3), 1, dtypes=(*FP32, torch.int8))
    add("scalar", T(), 0)
    add("high_rank", T(3, 2, 2, 3, 2, 5), 0, dtypes=FP32)
    add("odd_offset", T(5, 64, offset=1), 1, dtypes=(*FP32, *FP16, torch.uint8))
    add("transposed", T(6, 9, view=transposed), 1, dtypes=FP32)
    add("sliced", T(6, 19, view=lambda x: x[1:, 2::3]), 0)
    add("broadcast", T(1, 9, view=lambda x: x.expand(4, -1)), 0, dtypes=FP32)
    add("to_float32", T(5, 64), 1, dtype=torch.float32, dtypes=(*FP16, torch.int16, torch.bool))
    add("to_float16", T(5, 64), 1, dtype=torch.float16, dtypes=FP32 + BF16)
    add("to_int32", T(5, 64, scale=9), 1, dtype=torch.int32, dtypes=(*FP32, torch.int64))
    add("wraps_in_int8", T(5, 64), 1, dtype=torch.int8, dtypes=(torch.int8, torch.int32))
    add("empty_axis", T(3, 0, 5), 1, dtypes=(*FP32, torch.bool))
    add("empty_other_axis", T(3, 0, 5), 2, dtypes=FP32)


for _path in sorted(Path(__file__).parent.glob("*/samples*.py")):
    importlib.import_module(f"ops.{_path.parent.name}.{_path.stem}")
