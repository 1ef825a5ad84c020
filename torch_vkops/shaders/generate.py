"""Generates variants of a shader with no compiler, by replacing the bodies of its hooks in its SPIR-V.

A *hook* is a GLSL function whose body is a stub. Its generated body is a straight list of calls to the shader's other
functions. The parameters of both must be `const`, so that they are passed by value, and their names must not be
overloaded. The stub calls whatever a variant may need, or the GLSL compiler would drop it. A variant keeps only the
functions that it reaches, and may add push constants. A shader with hooks is only ever launched as a variant.

To give an operator a pointwise epilogue:

1. In its shader, include "pointwise/epilogue.glsl", which brings include/convert.glsl and include/fault.glsl with it.
   Pass the results through `epilogue(values, preload(inner), inner, outer, at)`, and store them as OUT_TYPE to a push
   constant named `target`. Hoist `preload` out of any loop over `outer`. conv/depthwise3d.comp is a short example.
2. End its schema with `epilogue.PARAMETERS` (ops/pointwise/epilogue.py). Pass the check's result through
   `epilogue.check` and the reference's through `epilogue.reference`, and plan the launch with `epilogue.launch`.
3. Add it to `_PRODUCERS` in compiler/passes/epilogues.py.
"""

import collections
from array import array
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from torch_vkops.plan.planner import round_up
from torch_vkops.shaders import spirv
from torch_vkops.shaders.spirv import Field

# Opcodes, by their numbers in the SPIR-V specification.
_VOID, _PARAMETER, _LOAD, _ACCESS_CHAIN, _POINTER_TO_INTEGER, _BITCAST = 19, 55, 61, 65, 117, 124
_LABEL, _RETURN, _RETURN_VALUE = 248, 253, 254
_TYPES = {*range(_VOID, 39), 4456}  # the last is OpTypeCooperativeMatrixKHR
_ANNOTATIONS = {spirv.NAME, spirv.MEMBER_NAME, spirv.DECORATE, spirv.MEMBER_DECORATE}
_BOUND = 3  # the header's word that exceeds every id

# An integer literal, or the name of a value: a parameter of the hook, an added push constant, or what `Body.call` gave.
Argument = int | str


class Hook(NamedTuple):
    """A hook's generated body. Call number i gives the value "%i", and the last call gives the hook's result."""

    name: str
    calls: tuple[tuple[str, tuple[Argument, ...]], ...]


class ShaderVariant(NamedTuple):
    """The bodies of a shader's hooks, and the names of the push constants that they add. A word is a `uint`."""

    hooks: tuple[Hook, ...]
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    words: tuple[str, ...]


class Body:
    """Collects the calls of a hook. A repeated call is made only once."""

    def __init__(self) -> None:
        self._values: dict[tuple[str, tuple[Argument, ...]], str] = {}

    def call(self, function: str, *arguments: Argument) -> str:
        """Adds a call, and returns the name of its result."""
        return self._values.setdefault((function, arguments), f"%{len(self._values)}")

    def hook(self, name: str) -> Hook:
        return Hook(name, tuple(self._values))


def _instruction(opcode: int, *operands: int) -> bytes:
    return array("I", (len(operands) + 1 << 16 | opcode, *operands)).tobytes()


class _Function(NamedTuple):
    """A function of a shader."""

    returns: int  # a type
    parameters: list[tuple[int, int]]  # each one's type and id
    callees: set[int]
    instructions: list[bytes]


class Base:
    """A shader with hooks, parsed once for all its variants."""

    def __init__(self, code: bytes) -> None:
        self.module = module = spirv.Module(code)
        self.functions: dict[int, _Function] = {}
        self._interface, self._entry = module.interface(), 0
        self._block = next(kind for storage, kind in module.variables if storage == spirv.PUSH_CONSTANT)
        self._preamble, self._declarations = bytearray(code[: 4 * spirv.HEADER_WORDS]), bytearray()
        self._block_users = bytearray()  # the block's pointer type and variable, which follow it wherever it moves
        self._read(code)
        self.names = {item: name.partition("(")[0] for name, item in module.names}
        self.ids = {name: item for item, name in self.names.items() if item in self.functions}
        self.word = next(kind for kind in module.types if module.format(kind) == "I")
        pointers = {self.names.get(rest[1]): kind for kind, (op, rest) in module.types.items() if op == spirv.POINTER}
        self._source, self._target = pointers["Source"], pointers["Target"]
        self._alignment = max(8, *(self._alignment_of(kind) for kind in module.types[self._block][1]))

    def _read(self, code: bytes) -> None:
        """Sorts the instructions into the preamble, annotations, declarations and functions."""
        types, block_pointer, current = set(), 0, 0
        annotations: list[tuple[int, int, bytes]] = []
        owners: dict[int, int] = {}  # the function that defines each id
        for at, opcode, operands in spirv.instructions(array("I", code)):
            whole = code[4 * at : 4 * (at + 1 + len(operands))]
            if opcode == spirv.FUNCTION:
                function = self.functions[current := operands[1]] = _Function(operands[0], [], set(), [])
            elif opcode in _TYPES:
                types.add(operands[0])
            if current:
                function.instructions.append(whole)
                if len(operands) > 1 and operands[0] in types:
                    owners[operands[1]] = current
                if opcode == _PARAMETER:
                    function.parameters.append((operands[0], operands[1]))
                elif opcode == spirv.CALL:
                    function.callees.add(operands[2])
            elif opcode in _ANNOTATIONS:
                if (opcode, operands[0]) != (spirv.MEMBER_DECORATE, self._block) or operands[2] != spirv.OFFSET:
                    annotations.append((opcode, operands[0], whole))
            elif not annotations:
                self._preamble += whole
                self._entry = operands[1] if opcode == spirv.ENTRY_POINT else self._entry
            elif opcode == spirv.POINTER and operands[2] == self._block:
                block_pointer = operands[0]
                self._block_users += whole
            elif opcode == spirv.VARIABLE and operands[0] == block_pointer:
                self.pushed = operands[1]
                self._block_users += whole
            elif (opcode, operands[0]) != (spirv.STRUCT, self._block):
                self._declarations += whole
        # The names and the decorations of each function's ids, and under 0 those of the declarations.
        self._names: dict[int, bytearray] = collections.defaultdict(bytearray)
        self._decorations: dict[int, bytearray] = collections.defaultdict(bytearray)
        for opcode, target, whole in annotations:
            (self._names if opcode < spirv.DECORATE else self._decorations)[owners.get(target, 0)] += whole

    def _alignment_of(self, kind: int) -> int:
        opcode, operands = self.module.types[kind]
        if opcode == spirv.ARRAY:
            return self._alignment_of(operands[0])
        return 16 if opcode == spirv.VECTOR and operands[1] > 2 else 4

    def push_bytes(self, addresses: int, words: int) -> int:
        """Returns the size of the push constants of a variant that adds this many addresses and words."""
        return self._interface.push_bytes + round_up(8 * addresses, self._alignment) + 4 * words

    def interface(self, variant: ShaderVariant) -> spirv.Interface:
        """Returns a variant's interface. The runtime wants addresses first, so the shader's own values move up."""
        own, addresses = self._interface.fields, (*variant.sources, *variant.targets)
        fields = {name: field for name, field in own.items() if field.format == "Q"}
        fields |= {name: Field(8 * k, "Q", name in variant.targets) for k, name in enumerate(addresses, len(fields))}
        end = self.push_bytes(len(addresses), 0)
        shift = end - self._interface.push_bytes
        fields |= {name: replace(f, offset=f.offset + shift) for name, f in own.items() if f.format != "Q"}
        fields |= {name: Field(end + 4 * k, "I") for k, name in enumerate(variant.words)}
        return replace(self._interface, fields=fields)

    def code(self, variant: ShaderVariant) -> bytes:
        """Returns a variant's SPIR-V."""
        added = dict.fromkeys(variant.sources, self._source) | dict.fromkeys(variant.targets, self._target)
        added |= dict.fromkeys(variant.words, self.word)
        first = len(self._interface.fields)
        writer = _Writer(self, array("I", self._preamble[: 4 * spirv.HEADER_WORDS])[_BOUND], added, first)
        hooks = {self.ids[hook.name]: writer.function(hook) for hook in variant.hooks}
        functions = self.functions | hooks
        reached = _reachable(functions, self._entry)
        annotated = [0, *(item for item in reached if item not in hooks)]
        fields = self.interface(variant).fields
        parts: list[bytes | bytearray] = [self._preamble, *(self._names[item] for item in annotated)]
        for index, name in enumerate(added, first):
            text = array("I", name.encode().ljust(len(name) // 4 * 4 + 4, b"\0"))
            parts.append(_instruction(spirv.MEMBER_NAME, self._block, index, *text))
        parts += (self._decorations[item] for item in annotated)
        for index, name in enumerate((*self._interface.fields, *added)):
            parts.append(_instruction(spirv.MEMBER_DECORATE, self._block, index, spirv.OFFSET, fields[name].offset))
        block = _instruction(spirv.STRUCT, self._block, *self.module.types[self._block][1], *added.values())
        parts += self._declarations, block, self._block_users, *writer.declarations
        for item in reached:
            parts += functions[item].instructions
        words = array("I", b"".join(parts))
        words[_BOUND] = writer.bound
        return words.tobytes()


def _reachable(functions: dict[int, _Function], entry: int) -> list[int]:
    """Returns the entry point and the functions that it calls, directly or not."""
    found, pending = set(), [entry]
    while pending:
        if (item := pending.pop()) not in found:
            found.add(item)
            pending += functions[item].callees
    return [item for item in functions if item in found]


class _Writer:
    """Writes the hooks of one variant, and the declarations that they need.

    `added` has the type of each new push constant, and `first` is the member index of the first.
    """

    def __init__(self, base: Base, bound: int, added: dict[str, int], first: int) -> None:
        self._base, self.bound = base, bound
        self._members = {name: (index, kind) for index, (name, kind) in enumerate(added.items(), first)}
        self._declared: dict[tuple[int, int, int], int] = {}
        self.declarations: list[bytes] = []
        self._instructions: list[bytes] = []

    def _new_id(self) -> int:
        self.bound += 1
        return self.bound - 1

    def _emit(self, opcode: int, kind: int, *operands: int) -> int:
        """Adds an instruction with a result of type `kind` to the current function, and returns the result's id."""
        self._instructions.append(_instruction(opcode, kind, result := self._new_id(), *operands))
        return result

    def _declare(self, opcode: int, first: int, second: int) -> int:
        """Returns the id of a constant, given its type and value, or of a pointer type, given its storage and type."""
        if (key := (opcode, first, second)) not in self._declared:
            result = self._declared[key] = self._new_id()
            operands = (first, result, second) if opcode == spirv.CONSTANT else (result, first, second)
            self.declarations.append(_instruction(opcode, *operands))
        return self._declared[key]

    def _pushed(self, name: str, wanted: int) -> tuple[int, int]:
        """Loads an added push constant, and returns its type and id. An address is converted to the type `wanted`."""
        base, (index, kind) = self._base, self._members[name]
        pointer = self._declare(spirv.POINTER, spirv.PUSH_CONSTANT, kind)
        member = self._emit(_ACCESS_CHAIN, pointer, base.pushed, self._declare(spirv.CONSTANT, base.word, index))
        loaded = self._emit(_LOAD, kind, member)
        if kind == base.word:
            return kind, loaded
        is_integer = base.module.types[wanted][0] == spirv.INT
        return wanted, self._emit(_POINTER_TO_INTEGER if is_integer else _BITCAST, wanted, loaded)

    def _arguments(self, name: str, arguments: Iterable[Argument], values: dict[str, tuple[int, int]]) -> Iterable[int]:
        """Yields the ids to pass to a function. It checks their types, since a driver may crash on a wrong one."""
        base = self._base
        for argument, (wanted, _) in zip(arguments, base.functions[base.ids[name]].parameters, strict=True):
            if isinstance(argument, int):
                yield self._declare(spirv.CONSTANT, wanted, argument % 2**32)
                continue
            if argument not in values:
                values[argument] = self._pushed(argument, wanted)
            if values[argument][0] != wanted:
                raise TypeError(f"generated code passes a value of the wrong type to {name}")
            yield values[argument][1]

    def function(self, hook: Hook) -> _Function:
        """Returns a hook's function with its generated body."""
        base = self._base
        stub = base.functions[base.ids[hook.name]]
        self._instructions = [*stub.instructions[: 1 + len(stub.parameters)], _instruction(_LABEL, self._new_id())]
        values = {base.names[item]: (kind, item) for kind, item in stub.parameters}
        for index, (name, arguments) in enumerate(hook.calls):
            returns = base.functions[base.ids[name]].returns
            result = self._emit(spirv.CALL, returns, base.ids[name], *self._arguments(name, arguments, values))
            values[f"%{index}"] = returns, result
        has_result = stub.returns in base.module.types  # which leaves out void
        self._instructions.append(_instruction(_RETURN_VALUE, result) if has_result else _instruction(_RETURN))
        self._instructions.append(_instruction(spirv.FUNCTION_END))
        return stub._replace(callees={base.ids[name] for name, _ in hook.calls}, instructions=self._instructions)
