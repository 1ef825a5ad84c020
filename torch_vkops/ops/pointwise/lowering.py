"""Lowers a pointwise program to the calls of csrc_shaders/pointwise/library.glsl that make up a shader's hooks.

It starts from a `Form`, which has no sizes, strides or scalars, only the numbers of the words that will hold them.
"""

import functools
import operator
from typing import NamedTuple

import torch

from torch_vkops.ops.pointwise.bytecode import DIVISIONS, Step
from torch_vkops.plan.operand import TYPE_CODES
from torch_vkops.shaders import catalog
from torch_vkops.shaders.generate import Argument, Body, Hook, ShaderVariant

GIVEN = -1  # the register of the value that a shader passes to its epilogue
ZERO, ONE = -1, -2  # in place of a word's number, the two strides that need none
PROLOGUE = "prologue_"  # starts the names of a prologue's push constants
_PRELOADED = 2  # operands, as in pointwise/epilogue.glsl
_ROUGH = {"exp", "gate", "cubic_gate"}
_LOOSE = {name: f"loose_{name}" for name in ("add", "sub", "mul", "mul_add", "hard_gate", "relu", "relu6")}
_LOOSE |= {"gate": "rough_gate", "cubic_gate": "rough_cubic_gate"}
_LOOSE_IN_FLOAT16 = _LOOSE | {"div": "loose_div", "normal_gate": "loose_normal_gate"}


class Walk(NamedTuple):
    """Turns a flat index, which is a parameter of the hook, into an offset. Dimensions are listed fastest first."""

    parameter: str
    divisors: tuple[int, ...]  # the first of the two words of each size but the last
    strides: tuple[int, ...]


class Access(NamedTuple):
    """How a tensor is read or written. Its offset is the sum of its walks, and a vector runs along the first."""

    register: int
    dtype: torch.dtype
    walks: tuple[Walk, ...]
    width: int  # elements in one load or store
    rows: int  # the most rows, of the fastest dimension, that a vector spans


class Form(NamedTuple):
    """All of a program that its code depends on. With no `targets` it is an epilogue, which returns its last step."""

    vector: int
    sources: tuple[Access, ...]
    targets: tuple[Access, ...]
    scalars: tuple[tuple[int, int, bool], ...]  # each one's register and first word, and whether it is a float
    steps: tuple[tuple[int, Step], ...]  # each with its register
    exact: bool  # whether floats are rounded after each step
    zero: int | None  # a word that is 0, if rounding needs one
    words: int

    @property
    def divides(self) -> bool:
        """Whether it can report a division by zero, and so has the address `fault`."""
        return any(step.operation in DIVISIONS for _, step in self.steps)


def _function(step: Step, exact: bool) -> str:
    """Returns the library's function for a step."""
    name = step.operation
    if name == "where" and not step.dtype.is_floating_point:
        name = "int_where"
    elif name in _ROUGH and step.dtype.itemsize == 2:
        name = f"rough_{name}"
    elif not exact:
        name = (_LOOSE_IN_FLOAT16 if step.dtype == torch.float16 else _LOOSE).get(name, name)
    return f"op_{name}"


class _Lowering:
    """Writes the body of one hook."""

    def __init__(self, form: Form) -> None:
        self.form, self.body = form, Body()
        self.call = self.body.call
        self._steps = dict(form.steps)
        self._lanes: dict[int, list[str]] = {}  # each register's values. A step's are not rounded yet

    def _stride(self, word: int) -> Argument:
        return 0 if word == ZERO else 1 if word == ONE else self.call("word_as_int", f"word{word}")

    def _moved(self, start: Argument, count: Argument, stride: int) -> Argument:
        """Returns start + count * stride."""
        if count == 0 or stride == ZERO:
            return start
        return count if start == 0 and stride == ONE else self.call("index_mul_add", count, self._stride(stride), start)

    def _split(self, index: Argument, word: int) -> tuple[str, str]:
        """Returns the quotient and the remainder of a division by the size in `word`."""
        quotient = self.call("index_quotient", index, f"word{word}", f"word{word + 1}")
        return quotient, self.call("index_remainder", index, quotient, f"word{word}")

    def _offset(self, access: Access, lane: int = 0) -> Argument:
        offset: Argument = 0
        for walk in access.walks:
            rest = self._moved(walk.parameter, lane if walk is access.walks[0] else 0, ONE)
            for word, stride in zip(walk.divisors, walk.strides, strict=False):
                rest, position = self._split(rest, word)
                offset = self._moved(offset, position, stride)
            offset = self._moved(offset, rest, walk.strides[-1])
        return offset

    def loads(self, number: int) -> list[str]:
        """Returns the bits that hold each lane of a source."""
        access, last = self.form.sources[number], self.form.vector - 1
        walk, lanes = access.walks[0], range(self.form.vector)

        def load(offset: Argument) -> str:
            return self.call("load_items", f"input{number}", offset, access.dtype.itemsize, access.width)

        if access.rows > 2:
            return [load(self._offset(access, lane)) for lane in lanes]
        start, stride = self._offset(access), walk.strides[0]
        if access.rows == 1:
            return [load(self._moved(start, lane - lane % access.width, stride)) for lane in lanes]
        end, position = self._offset(access, last), self._split(walk.parameter, walk.divisors[0])[1]
        bits = [load(start)]
        for lane in lanes[1:]:
            wrapped = self.call("in_next_row", position, lane, f"word{walk.divisors[0]}")
            if stride == ZERO:
                bits.append(self.call("choose_bits", wrapped, load(end), bits[0]))
            else:
                choices = self._moved(end, lane - last, stride), self._moved(start, lane, stride)
                bits.append(load(self.call("choose_index", wrapped, *choices)))
        return bits

    def _read(self, register: int, lane: int) -> str:
        """Returns a register's value as later steps see it."""
        value, step = self._lanes[register][lane], self._steps.get(register)
        if step and not step.dtype.is_floating_point:
            return self.call("as_stored_integer", value, TYPE_CODES[step.dtype])
        if step and step.dtype != torch.float32 and self.form.exact:
            return self.call("as_stored_float", value, TYPE_CODES[step.dtype], f"word{self.form.zero}")
        return value

    def _run(self, step: Step, lane: int) -> str:
        if step.operation == "copy":
            source = self._steps.get(register := step.operands[0])
            return self._lanes[register][lane] if source and source.dtype == step.dtype else self._read(register, lane)
        operands = [self._read(operand, lane) for operand in step.operands]
        return self.call(_function(step, self.form.exact), *operands, *["fault"] * (step.operation in DIVISIONS))

    def compute(self, loaded: dict[int, str]) -> dict[int, list[str]]:
        """Loads the sources whose bits are not in `loaded`, and runs the steps. Returns each register's lanes."""
        form, lanes = self.form, range(self.form.vector)
        if not form.targets:
            self._lanes[GIVEN] = [self.call("lane_of", "values", lane) for lane in lanes]
        for number, access in enumerate(form.sources):
            bits = [loaded[number]] * form.vector if number in loaded else self.loads(number)
            unpack, code = "float_in" if access.dtype.is_floating_point else "integer_in", TYPE_CODES[access.dtype]
            self._lanes[access.register] = [self.call(unpack, bits[k], k % access.width, code) for k in lanes]
        for register, word, is_float in form.scalars:
            words = (
                ("word_as_float", f"word{word}") if is_float else ("words_as_integer", f"word{word}", f"word{word + 1}")
            )
            self._lanes[register] = [self.call(*words)] * form.vector
        for register, step in form.steps:
            self._lanes[register] = [self._run(step, lane) for lane in lanes]
        return self._lanes

    def store(self, number: int, values: list[str]) -> None:
        """Stores a whole vector to a target, which also rounds it."""
        access, bits = self.form.targets[number], self.call("no_bits")
        code = TYPE_CODES[access.dtype]
        for lane, value in enumerate(values):
            if not access.dtype.is_floating_point:
                bits = self.call("with_integer", bits, lane, value, code)
            elif access.dtype == torch.float32:
                bits = self.call("with_float", bits, lane, value)
            elif lane % 2 == 0:
                bits = self.call("with_pair", bits, lane // 2, value, values[min(lane + 1, len(values) - 1)], code)
        self.call("store_items", f"output{number}", self._offset(access), access.dtype.itemsize, len(values), bits)


def _compute_hooks(form: Form) -> tuple[Hook, ...]:
    """Returns the hook of pointwise/pointwise.comp."""
    main = _Lowering(form)
    lanes = main.compute({})
    for number, access in enumerate(form.targets):
        main.store(number, lanes[access.register])
    return (main.body.hook("compute"),)


def _epilogue_hooks(form: Form, is_prologue: bool) -> tuple[Hook, ...]:
    """Returns the hooks of pointwise/epilogue.glsl, or those of gemm/prologue.glsl, which loads nothing ahead."""
    early, ahead, main = _Lowering(form), _Lowering(form), _Lowering(form)
    whole = {k: [walk.parameter for walk in a.walks] for k, a in enumerate(form.sources) if a.width == form.vector}
    preloaded = [k for k in whole if whole[k] == ["inner"]][:_PRELOADED]
    bits = [early.loads(number)[0] for number in preloaded] + [early.call("no_bits")] * _PRELOADED
    early.call("preloaded_from", *bits[:_PRELOADED])
    loaded = {number: main.call("preloaded_bits", "preloaded", which) for which, number in enumerate(preloaded)}
    varying = [k for k in whole if whole[k] == ["at"]] + [k for k in whole if len(whole[k]) > 1]
    if varying and not is_prologue:
        ahead.loads(varying[0])
        loaded[varying[0]] = "ahead"
    else:
        ahead.call("no_bits")
    main.call("from_lanes", *(main.compute(loaded)[form.steps[-1][0]] * 4)[:4])
    if is_prologue:
        return early.body.hook("prologue_preload"), main.body.hook("prologue")
    return early.body.hook("preload"), ahead.body.hook("load_ahead"), main.body.hook("apply_epilogue")


def _variant(form: Form, is_prologue: bool = False) -> ShaderVariant:
    sources = tuple(f"input{k}" for k in range(len(form.sources)))
    targets = (*(f"output{k}" for k in range(len(form.targets))), *["fault"] * form.divides)
    words = tuple(f"word{k}" for k in range(form.words))
    return ShaderVariant(
        _compute_hooks(form) if form.targets else _epilogue_hooks(form, is_prologue), sources, targets, words
    )


def _prologue(form: Form) -> ShaderVariant:
    """Returns a prologue's variant, with its push constants renamed so that they do not clash with the epilogue's."""
    variant = _variant(form, is_prologue=True)
    names: dict[Argument, str] = {name: PROLOGUE + name for group in variant[1:] for name in group}
    renamed = (
        Hook(name, tuple((function, tuple(names.get(a, a) for a in arguments)) for function, arguments in calls))
        for name, calls in variant.hooks
    )
    return ShaderVariant(tuple(renamed), *(tuple(names[name] for name in group) for group in variant[1:]))


@functools.lru_cache(4096)
def shader(base: str, form: Form, prologue: Form | None = None) -> str:
    """Returns the name of the variant of the shader `base` that runs a program, and for a GEMM perhaps a prologue."""
    variant = _variant(form)
    if prologue:
        variant = ShaderVariant._make(map(operator.add, variant, _prologue(prologue)))
    return catalog.add_variant(base, variant)
