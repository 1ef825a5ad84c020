"""The table of device families: how each is recognised, and what plans may assume about it.

Vulkan reports neither a device's registers nor, on most drivers, its compute units. It also offers cooperative matrices
that a driver only emulates. The figures for AMD are checked against its compiler by scripts/check_amd. Those for Intel,
Apple and the mobile GPUs are estimates that have not been measured. The rules on cooperative matrices follow ggml's.
"""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

NVIDIA_ID, _AMD_ID, _INTEL_ID = 0x10DE, 0x1002, 0x8086
NVIDIA_DRIVER, LAVAPIPE, MOLTENVK = 4, 13, 14  # values of VkDriverId
UNIT_REGISTERS = 65536  # in a compute unit of NVIDIA or AMD, which a workgroup must fit


class Family(NamedTuple):
    """What the devices of one architecture have in common."""

    name: str
    registers: int | None  # 32-bit registers that a tile may need in each invocation, or None to allow every tile
    subgroup_size: int  # the size to ask for, if the device has several
    cooperative: bool  # whether its cooperative matrices are worth using
    compute_units: int  # for a device that does not report them
    units_by_name: Mapping[str, int] = MappingProxyType({})  # the same, by a word in the device's name
    operand_copies: int = 1  # how many times a subgroup's registers hold each element of a cooperative-matrix operand
    float16_tiles: bool = False  # an fp32 multiply-add takes fp16 operands at no cost, so tiles can stay in fp16

    def guess_units(self, device_name: str) -> int:
        """Returns the number of compute units to assume for a device that does not report it."""
        words = re.findall(r"\w+", device_name)
        return next((self.units_by_name[word] for word in words if word in self.units_by_name), self.compute_units)


_ALCHEMIST = {"A310": 6, "A350M": 6, "A370M": 8, "A380": 8, "A40": 8, "A50": 8, "A530M": 12, "A550M": 16, "A570M": 16}
_ALCHEMIST |= {"A60": 16, "A580": 24, "A730M": 24, "A750": 28, "A770": 32, "A770M": 32}

NVIDIA = Family("NVIDIA", None, 32, True, 32)  # the tiles were chosen by timing them here
GCN = Family("AMD GCN", 256, 64, False, 16)
RDNA1 = Family("AMD RDNA 1", 256, 32, False, 24, float16_tiles=True)
RDNA2 = RDNA1._replace(name="AMD RDNA 2")  # AMD's own driver emulates cooperative matrices up to here
RDNA3 = Family("AMD RDNA 3", 256, 32, True, 32, operand_copies=2, float16_tiles=True)
RDNA4 = Family("AMD RDNA 4", 256, 32, True, 32, float16_tiles=True)
# Intel's threads have 128 registers for each invocation only at their narrowest subgroup size.
GEN = Family("Intel Gen", 128, 8, False, 3)
XE = Family("Intel Xe", 128, 8, False, 6, _ALCHEMIST)
XE2 = Family("Intel Xe2", 128, 16, True, 8, {"B50": 16, "B570": 18, "B580": 20, "B60": 20})
# Apple and Adreno allow more registers, but run so few subgroups then that the largest tiles are slower.
APPLE = Family("Apple", 104, 32, False, 8, {"Pro": 16, "Max": 32, "Ultra": 64}, float16_tiles=True)
ADRENO = Family("Adreno", 104, 64, False, 4)
MALI = Family("Mali", 64, 16, False, 4, float16_tiles=True)
VIDEOCORE = Family("VideoCore", 64, 16, False, 2)
SOFTWARE = Family("software", None, 32, False, 8, float16_tiles=True)
UNKNOWN = Family("unknown", 64, 32, False, 8)

_BY_VENDOR = {NVIDIA_ID: NVIDIA, 0x106B: APPLE, 0x5143: ADRENO, 0x4D4F4351: ADRENO, 0x13B5: MALI, 0x14E4: VIDEOCORE}
# Drivers that give wrong values, by VkDriverId: the first good `driverVersion`, its name, and the fault before it.
_BAD_DRIVERS = {MOLTENVK: (10300, "MoltenVK 1.3", "ignores specialization constants that size arrays")}


class Traits(NamedTuple):
    """The properties that tell families apart. Those that a driver does not report are zero."""

    vendor: int
    name: str = ""
    software: bool = False
    least_subgroup_size: int = 0
    waves: int = 0  # AMD's wavefrontsPerSimd
    mixed_dot: bool = False  # dot products of signed with unsigned bytes are accelerated
    float8: bool = False


def recognise(device: Traits) -> Family:
    """Returns a device's family. Where traits are missing, it is the vendor's older and more cautious one."""
    if device.software:
        return SOFTWARE
    if device.vendor == _AMD_ID:
        if device.least_subgroup_size != 32:
            return GCN
        return RDNA1 if device.waves == 20 else RDNA4 if device.float8 else RDNA3 if device.mixed_dot else RDNA2
    if device.vendor == _INTEL_ID:
        return XE2 if device.least_subgroup_size == 16 else XE if device.mixed_dot else GEN
    return APPLE if device.name.startswith("Apple ") else _BY_VENDOR.get(device.vendor, UNKNOWN)


def refusal(driver_id: int, driver_version: int) -> str:
    """Returns why a driver must not be used and what to install instead, or "" if no fault is known."""
    least, name, fault = _BAD_DRIVERS.get(driver_id, (0, "", ""))
    return f"needs {name} or later, since this version {fault} and gives wrong values" if driver_version < least else ""
