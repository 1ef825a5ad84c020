"""Reads a shader's interface from its SPIR-V, and adds the float controls that a device offers."""

import struct
from array import array
from collections.abc import Iterator
from dataclasses import dataclass

_HEADER_WORDS = 5
# Opcodes, decorations and other enumerants, by their numbers in the SPIR-V specification.
_NAME, _MEMBER_NAME, _EXECUTION_MODE, _CAPABILITY = 5, 6, 16, 17
_INT, _FLOAT, _VECTOR, _ARRAY, _STRUCT, _POINTER, _CONSTANT = 21, 22, 23, 28, 30, 32, 43
_DECORATE, _MEMBER_DECORATE = 71, 72
_SPEC_ID, _NON_WRITABLE, _OFFSET = 1, 24, 35
_PUSH_CONSTANT = 9
_COOPERATIVE_MATRIX = 6022
PRESERVE_NAN_32 = (4466, 4461, 32)  # capability, execution mode, bit width
ROUND_TO_EVEN_16 = (4467, 4462, 16)


@dataclass(frozen=True)
class Field:
    """A push constant. `format` is for `struct`, and is "Q" for a buffer address."""

    offset: int
    format: str
    writes: bool = False


@dataclass(frozen=True)
class Interface:
    fields: dict[str, Field]
    constants: dict[str, int]  # specialization ids by name
    cooperative: bool

    @property
    def push_bytes(self) -> int:
        return max(field.offset + struct.calcsize("<" + field.format) for field in self.fields.values())


def _instructions(words: array) -> Iterator[tuple[int, int, array]]:
    at = _HEADER_WORDS
    while at < len(words):
        length = words[at] >> 16
        yield at, words[at] & 0xFFFF, words[at + 1 : at + length]
        at += length


def _string(words: array) -> str:
    return words.tobytes().split(b"\0")[0].decode()


def reflect(code: bytes) -> Interface:
    names: list[tuple[str, int]] = []  # `const int B = A` gives one constant a second name
    member_names: dict[tuple[int, int], str] = {}
    offsets: dict[tuple[int, int], int] = {}
    spec_ids: dict[int, int] = {}
    read_only: set[int] = set()
    declared: dict[int, tuple[int, array]] = {}
    cooperative = False
    for _, opcode, operands in _instructions(array("I", code)):
        if opcode == _NAME:
            names.append((_string(operands[1:]), operands[0]))
        elif opcode == _MEMBER_NAME:
            member_names[operands[0], operands[1]] = _string(operands[2:])
        elif opcode == _DECORATE and operands[1] == _SPEC_ID:
            spec_ids[operands[0]] = operands[2]
        elif opcode == _MEMBER_DECORATE and operands[2] == _OFFSET:
            offsets[operands[0], operands[1]] = operands[3]
        elif opcode == _MEMBER_DECORATE and operands[2] == _NON_WRITABLE:
            read_only.add(operands[0])
        elif opcode in (_INT, _FLOAT, _VECTOR, _ARRAY, _STRUCT, _POINTER):
            declared[operands[0]] = (opcode, operands[1:])
        elif opcode == _CONSTANT:
            declared[operands[1]] = (opcode, operands[2:])
        elif opcode == _CAPABILITY:
            cooperative |= operands[0] == _COOPERATIVE_MATRIX

    def layout(kind: int) -> str:
        opcode, operands = declared[kind]
        if opcode == _VECTOR:
            return layout(operands[0]) * operands[1]
        if opcode == _ARRAY:
            return layout(operands[0]) * declared[operands[1]][1][0]
        return "Q" if opcode == _POINTER else "f" if opcode == _FLOAT else "i" if operands[1] else "I"

    pushed = (
        operands[1] for opcode, operands in declared.values() if (opcode, operands[0]) == (_POINTER, _PUSH_CONSTANT)
    )
    block = next(kind for kind in pushed if declared[kind][0] == _STRUCT)
    fields = {}
    for index, kind in enumerate(declared[block][1]):
        writes = declared[kind][0] == _POINTER and declared[kind][1][1] not in read_only
        fields[member_names[block, index]] = Field(offsets[block, index], layout(kind), writes)
    return Interface(fields, {name: spec_ids[i] for name, i in names if i in spec_ids}, cooperative)


def with_float_controls(code: bytes, controls: list[tuple[int, int, int]]) -> bytes:
    """Adding the modes here spares a compiled variant for each combination that devices offer."""
    words = array("I", code)
    at, entry = next((at, operands[0]) for at, opcode, operands in _instructions(words) if opcode == _EXECUTION_MODE)
    capabilities, modes = array("I"), array("I")
    for capability, mode, width in controls:
        capabilities.extend([2 << 16 | _CAPABILITY, capability])
        modes.extend([4 << 16 | _EXECUTION_MODE, entry, mode, width])
    return (words[:_HEADER_WORDS] + capabilities + words[_HEADER_WORDS:at] + modes + words[at:]).tobytes()
