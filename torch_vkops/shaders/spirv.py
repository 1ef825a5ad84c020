"""Reads a shader's interface from its SPIR-V, and adds the float controls that a device supports."""

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

HEADER_WORDS = 5
# Opcodes, decorations and other enumerants, by their numbers in the SPIR-V specification.
NAME, MEMBER_NAME, ENTRY_POINT, _EXECUTION_MODE, _CAPABILITY = 5, 6, 15, 16, 17
BOOL, INT, FLOAT, VECTOR, MATRIX, ARRAY, RUNTIME_ARRAY, STRUCT, POINTER = 20, 21, 22, 23, 24, 28, 29, 30, 32
TRUE, CONSTANT, COMPOSITE = 41, 43, 44
SPEC_TRUE, SPEC_COMPOSITE, SPEC_OPERATION = 48, 51, 52
FUNCTION, FUNCTION_END, CALL, VARIABLE, DECORATE, MEMBER_DECORATE = 54, 56, 57, 59, 71, 72
SPEC_ID, ARRAY_STRIDE, BUILT_IN, _NON_WRITABLE, _NON_READABLE, BINDING, OFFSET = 1, 6, 11, 24, 25, 33, 35
_LOCAL_SIZE, PUSH_CONSTANT = 17, 9
COOPERATIVE_MATRIX = 6022
PRESERVE_NAN_32 = (4466, 4461, 32)  # capability, execution mode, bit width
ROUND_TO_EVEN = (4467, 4462)  # for any width
PRESERVE_DENORMALS_16 = (4464, 4459, 16)


@dataclass(frozen=True)
class Field:
    """A push constant.

    `format` is its `struct` format: "Q" for a buffer address, and empty for an unsupported type. `writes` is true for
    the address of a buffer that is not declared readonly.
    """

    offset: int
    format: str
    writes: bool = False


@dataclass(frozen=True)
class Interface:
    """What the host must know to launch a shader."""

    fields: dict[str, Field]  # push constants by name
    constants: dict[str, int]  # specialization ids by name
    cooperative: bool  # whether it uses cooperative matrices

    @property
    def push_bytes(self) -> int:
        return max(field.offset + struct.calcsize("<" + field.format) for field in self.fields.values())


def instructions(words: array) -> Iterator[tuple[int, int, array]]:
    """Yields each instruction's word offset, opcode and operands."""
    at = HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        if not 0 < length <= len(words) - at:
            raise ValueError(f"the SPIR-V is truncated or damaged at word {at}")
        yield at, words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def _string(words: array) -> str:
    return words.tobytes().split(b"\0")[0].decode()


def is_complete(code: bytes) -> bool:
    """Checks SPIR-V for truncation: it must end with a complete function, and define every function it calls."""
    found = [(opcode, operands) for _, opcode, operands in instructions(array("I", code))]
    called = {operands[2] for opcode, operands in found if opcode == CALL}
    defined = {operands[1] for opcode, operands in found if opcode == FUNCTION}
    return bool(found) and found[-1][0] == FUNCTION_END and called <= defined


class Module:
    """The declarations in a shader's SPIR-V, by id. Function bodies are not parsed."""

    def __init__(self, code: bytes) -> None:
        self.capabilities: set[int] = set()
        self.entry_points: list[tuple[int, str]] = []  # execution model and name
        self.local_size: tuple[int, ...] = ()
        self.names: list[tuple[str, int]] = []  # `const int B = A` gives one constant a second name
        self.member_names: dict[tuple[int, int], str] = {}
        self.decorations: dict[int, dict[int, int]] = {}  # decoration -> decorated id -> value
        self.offsets: dict[tuple[int, int], int] = {}
        self.read_only: set[int] = set()
        self.write_only: set[int] = set()
        self.types: dict[int, tuple[int, array]] = {}  # opcode and operands
        self.constants: dict[int, tuple[int, int, array]] = {}  # opcode, type and operands
        self.variables: list[tuple[int, int]] = []  # storage class and type
        for _, opcode, operands in instructions(array("I", code)):
            if opcode == FUNCTION:
                break
            self._declare(opcode, operands)

    def _declare(self, opcode: int, operands: array) -> None:
        if opcode == _CAPABILITY:
            self.capabilities.add(operands[0])
        elif opcode == ENTRY_POINT:
            self.entry_points.append((operands[0], _string(operands[2:])))
        elif opcode == _EXECUTION_MODE and operands[1] == _LOCAL_SIZE:
            self.local_size = tuple(operands[2:])
        elif opcode == NAME:
            self.names.append((_string(operands[1:]), operands[0]))
        elif opcode == MEMBER_NAME:
            self.member_names[operands[0], operands[1]] = _string(operands[2:])
        elif opcode == DECORATE and len(operands) > 2:
            self.decorations.setdefault(operands[1], {})[operands[0]] = operands[2]
        elif opcode == MEMBER_DECORATE and operands[2] == OFFSET:
            self.offsets[operands[0], operands[1]] = operands[3]
        elif opcode == MEMBER_DECORATE and operands[2] in (_NON_WRITABLE, _NON_READABLE):
            (self.read_only if operands[2] == _NON_WRITABLE else self.write_only).add(operands[0])
        elif BOOL <= opcode <= POINTER:
            self.types[operands[0]] = opcode, operands[1:]
        elif TRUE <= opcode <= SPEC_OPERATION:
            self.constants[operands[1]] = opcode, operands[0], operands[2:]
        elif opcode == VARIABLE:
            self.variables.append((operands[2], self.types[operands[0]][1][1]))

    def decorated(self, decoration: int) -> dict[int, int]:
        """Returns the ids that have a decoration, each with the decoration's value."""
        return self.decorations.get(decoration, {})

    def pushed(self) -> dict[str, tuple[int, int]]:
        """Returns each push constant's type id and offset, by name. A name that was stripped is ""."""
        return {
            self.member_names.get((block, index), ""): (kind, self.offsets[block, index])
            for storage, block in self.variables
            if storage == PUSH_CONSTANT
            for index, kind in enumerate(self.types[block][1])
        }

    def specialized(self) -> dict[str, int]:
        """Returns each specialization constant's SPIR-V id, by name."""
        return {name: constant for name, constant in self.names if constant in self.decorated(SPEC_ID)}

    def format(self, kind: int) -> str:
        """Returns a type's `Field.format`. Only pointers and gapless runs of 32-bit numbers are supported."""
        opcode, operands = self.types[kind]
        if opcode == VECTOR:
            return self.format(operands[0]) * operands[1]
        if opcode == ARRAY and self.constants[operands[1]][0] == CONSTANT:
            item = self.format(operands[0])
            dense = self.decorated(ARRAY_STRIDE).get(kind) == 4 * len(item)
            return item * self.constants[operands[1]][2][0] if dense else ""
        if opcode in (INT, FLOAT) and operands[0] == 32:
            return "f" if opcode == FLOAT else "i" if operands[1] else "I"
        return "Q" if opcode == POINTER else ""

    def interface(self) -> Interface:
        fields = {}
        for name, (kind, offset) in self.pushed().items():
            opcode, operands = self.types[kind]
            fields[name] = Field(offset, self.format(kind), opcode == POINTER and operands[1] not in self.read_only)
        ids = {name: self.decorated(SPEC_ID)[constant] for name, constant in self.specialized().items()}
        return Interface(fields, ids, COOPERATIVE_MATRIX in self.capabilities)


def reflect(code: bytes) -> Interface:
    return Module(code).interface()


def with_float_controls(code: bytes, controls: list[tuple[int, int, int]]) -> bytes:
    """Returns `code` with float-control execution modes added, such as `PRESERVE_NAN_32`.

    Patching them in avoids shipping a build for each combination that devices support.
    """
    words = array("I", code)
    at, entry = next((at, operands[0]) for at, opcode, operands in instructions(words) if opcode == _EXECUTION_MODE)
    capabilities, modes = array("I"), array("I")
    for capability, mode, width in controls:
        capabilities.extend([2 << 16 | _CAPABILITY, capability])
        modes.extend([4 << 16 | _EXECUTION_MODE, entry, mode, width])
    return (words[:HEADER_WORDS] + capabilities + words[HEADER_WORDS:at] + modes + words[at:]).tobytes()
