"""Reflects a user's SPIR-V, and checks that the runtime and the device can launch it."""

from typing import NamedTuple

import torch

from torch_vkops.custom.source import FLAGS, MAGIC
from torch_vkops.plan.planner import NoShader, ceil_div
from torch_vkops.runtime.adapters import PUSH_BYTES, Limits
from torch_vkops.shaders import catalog, spirv
from torch_vkops.shaders.resources import resources

_MAX_VERSION = 0x10500  # SPIR-V 1.5, the newest that Vulkan 1.2 accepts
_COMPUTE, _NUM_WORKGROUPS = 5, 24  # the GLCompute execution model, and the NumWorkgroups built-in
# Capabilities, by their numbers in the SPIR-V specification.
_ALWAYS_ENABLED = {0, 1, 5347}
_FLOAT16, _INT64 = {9, 22, 4433}, {11}
_SUBGROUPS = range(61, 69)  # in the order of VkSubgroupFeatureFlagBits
_UNSUPPORTED = {
    "64-bit floats": {10},
    "64-bit atomics": {12},
    "8-bit types": {39, 4448, 4449, 4450},
    "16-bit push constants": {4435},
    "bfloat16 types": {5116},
    "the Vulkan memory model": {5345},
    "cooperative matrices": {spirv.COOPERATIVE_MATRIX},
    "float atomics": {5612, 6033, 6095},
}
# The GLSL name and the matching dtypes of each element type, by its SPIR-V opcode and operands.
_ELEMENTS = {
    (spirv.FLOAT, 32): ("float", (torch.float32,)),
    (spirv.FLOAT, 16): ("float16_t", (torch.float16,)),
    (spirv.INT, 16, 1): ("int16_t", (torch.int16,)),
    (spirv.INT, 16, 0): ("uint16_t", (torch.uint16, torch.int16, torch.bfloat16)),
    (spirv.INT, 32, 1): ("int", (torch.int32,)),
    (spirv.INT, 32, 0): ("uint", (torch.uint32, torch.int32)),
    (spirv.INT, 64, 1): ("int64_t", (torch.int64,)),
    (spirv.INT, 64, 0): ("uint64_t", (torch.uint64, torch.int64)),
}


class DeclaredBuffer(NamedTuple):
    """A buffer in the shader's push constants: which dtypes it accepts, and how the shader may access it."""

    element: str  # the GLSL name of the element type
    dtypes: tuple[torch.dtype, ...]
    reads: bool
    writes: bool


class UserShader:
    """A user's shader and its interface. The constructor raises `ValueError` if no device could run the shader."""

    def __init__(self, title: str, code: bytes) -> None:
        try:
            self._read(code)
        except (IndexError, KeyError, UnicodeDecodeError) as error:
            raise ValueError(f"{title}: the SPIR-V is damaged") from error
        except ValueError as error:
            raise ValueError(f"{title}: {error}") from None
        self.name = catalog.add(title, code)

    def _read(self, code: bytes) -> None:
        """Validates the SPIR-V, and sets `buffers`, `values` and `constants` from its declarations."""
        if not code.startswith(MAGIC) or len(code) % 4 or not spirv.is_complete(code):
            raise ValueError("the shader is not whole SPIR-V. Give GLSL as a str.")
        if int.from_bytes(code[4:8], "little") > _MAX_VERSION:
            raise ValueError(f"the SPIR-V is newer than Vulkan 1.2 takes. Build it with `glslc {' '.join(FLAGS)}`.")
        self._module = module = spirv.Module(code)
        if module.entry_points != [(_COMPUTE, "main")]:
            raise ValueError("the SPIR-V must hold one compute shader, whose entry point is main")
        if module.decorated(spirv.BINDING):
            raise ValueError(
                "the shader has a `binding`, but there are no descriptors here. Declare each buffer with "
                "`layout(buffer_reference)`, and list it in the push constants."
            )
        if extra := module.capabilities.difference(_ALWAYS_ENABLED, _FLOAT16, _INT64, _SUBGROUPS):
            named = [name for name, numbers in _UNSUPPORTED.items() if numbers & extra]
            what = " and ".join(named) or f"SPIR-V capabilities {sorted(extra)}"
            raise ValueError(f"the shader uses {what}, which torch_vkops does not enable on the device")
        pushed, interface = module.pushed(), module.interface()
        if "" in pushed:
            raise ValueError("the SPIR-V has no names, and arguments are matched by name. Build it without -O.")
        self.buffers: dict[str, DeclaredBuffer] = {}
        self.values: dict[str, str] = {}  # the `struct` format of each push constant that is not a buffer
        for name, field in interface.fields.items():
            if not field.format:
                raise ValueError(f"push constant {name} must be a float, int, uint or bool, or a vector or array")
            if field.format[0] != "Q":
                self.values[name] = field.format
            elif field.format != "Q" or field.offset != 8 * len(self.buffers):
                raise ValueError(f"the push constants must list all buffers first, one by one, but {name} breaks that")
            else:
                self.buffers[name] = self._buffer(name, module.types[pushed[name][0]][1][1])
        if self.values.get("count") not in ("I", "i"):
            raise ValueError(
                "the shader needs the push constant `uint count`. Whole workgroups are launched, "
                "so invocations from `count` on must write nothing."
            )
        if interface.push_bytes > PUSH_BYTES:
            raise ValueError(f"the push constants take {interface.push_bytes} bytes; the limit is {PUSH_BYTES}")
        self._ids = interface.constants
        self.constants = {name: self._constant(name, id) for name, id in module.specialized().items()}

    def _buffer(self, name: str, block: int) -> DeclaredBuffer:
        """Describes the buffer whose block type has the id `block`. Raises unless it is one tightly packed array."""
        module = self._module
        members = module.types[block][1]
        opcode, operands = module.types[members[0]]
        if len(members) == 1 and opcode == spirv.RUNTIME_ARRAY and not module.offsets[block, 0]:
            opcode, operands = module.types[operands[0]]
            lanes = 1
            if opcode == spirv.VECTOR:
                lanes, (opcode, operands) = operands[1], module.types[operands[0]]
            element = _ELEMENTS.get((opcode, *operands))
            if element and module.decorated(spirv.ARRAY_STRIDE)[members[0]] == lanes * operands[0] // 8:
                return DeclaredBuffer(*element, block not in module.write_only, block not in module.read_only)
        raise ValueError(f"buffer {name} must hold one array of numbers or vectors with no gaps, as in `float at[];`")

    def _constant(self, name: str, constant: int) -> str:
        """Returns the `struct` format of a specialization constant."""
        kind = self._module.constants[constant][1]
        if format := "I" if self._module.types[kind][0] == spirv.BOOL else self._module.format(kind):
            return format
        raise ValueError(f"specialization constant {name} must be a float, int, uint or bool")

    def groups(self, count: int, constants: dict[str, int], limits: Limits) -> int:
        """Returns the number of workgroups for `count` invocations. Raises `NoShader` if the device is too limited."""
        used = self._module.capabilities
        subgroups = sum(1 << bit for bit, capability in enumerate(_SUBGROUPS) if capability in used)
        for lacking, what in (
            (used & _FLOAT16 and not limits.float16, "16-bit types"),
            (used & _INT64 and not limits.int64, "64-bit integers"),
            (subgroups & ~limits.subgroup_operations, "subgroup operations"),
        ):
            if lacking:
                raise NoShader(f"its shader uses {what} that this device lacks")
        needs = resources(self._module, {self._ids[name]: value for name, value in constants.items()})
        if needs.shape[1:] != (1, 1) or not needs.invocations:
            raise ValueError(f"{catalog.title(self.name)}: workgroups must be (n, 1, 1), but are {needs.shape}")
        for need, most, what in (
            (needs.invocations, limits.max_invocations, "invocations"),
            (needs.shared_bytes, limits.shared_bytes, "bytes of shared memory"),
        ):
            if need > most:
                raise NoShader(f"its shader needs {need:,} {what} in a workgroup, and this device has {most:,}")
        groups = ceil_div(count, needs.invocations)
        if groups > limits.max_groups and _NUM_WORKGROUPS not in self._module.decorated(spirv.BUILT_IN).values():
            raise NoShader(
                f"{groups:,} workgroups need two axes of the grid on this device, and its shader reads one. "
                "Number them as gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x"
            )
        return groups
