"""What a device offers, as plain data, and which device to use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_vkops.errors import NoDeviceError

KINDS = ("discrete", "integrated", "virtual", "other", "software")  # best first

DRIVER_HELP = """\
To get a Vulkan 1.2 driver:
  Debian, Ubuntu  sudo apt install libvulkan1 mesa-vulkan-drivers  (AMD, Intel, and lavapipe for no GPU)
  Fedora          sudo dnf install vulkan-loader mesa-vulkan-drivers
  NVIDIA          the vendor's driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=graphics,compute,utility
  Windows         the current graphics driver from AMD, Intel or NVIDIA
  macOS           brew install vulkan-loader molten-vk"""

Fragment = tuple[int, int, int]  # M, N and K of one cooperative-matrix product


@dataclass(frozen=True)
class Limits:
    """All that a plan may know about a device. The defaults are the least that Vulkan guarantees."""

    max_invocations: int = 128
    max_groups: int = 65535
    shared_bytes: int = 16384
    compute_units: int = 16
    software: bool = False
    subgroup_size: int = 0  # 0 where a shader cannot rely on one size
    float16: bool = False
    int64: bool = False
    float16_fragment: Fragment | None = None
    bfloat16_fragment: Fragment | None = None
    preserves_nan: bool = False
    rounds_float16_to_even: bool = False

    @property
    def portable(self) -> bool:
        """Whether the device needs the shaders that use 32-bit types alone."""
        return not (self.float16 and self.int64)


@dataclass(frozen=True)
class Adapter:
    """A physical device, with the features in `VKOPS_DISABLE` already taken away."""

    index: int
    name: str
    kind: str
    driver: str
    api_version: tuple[int, int, int]
    total_memory: int = 0
    max_allocation: int = 0
    unified_memory: bool = False
    limits: Limits = Limits()
    cache_id: str = ""  # changes with the device and the driver
    unusable: str = ""  # what the device lacks, if it is below our needs

    @property
    def features(self) -> frozenset[str]:
        """Those of the features that `VKOPS_DISABLE` names that are in use."""
        present = {
            "coopmat": self.limits.float16_fragment or self.limits.bfloat16_fragment,
            "subgroups": self.limits.subgroup_size,
            "float16": self.limits.float16,
            "int64": self.limits.int64,
            "unified_memory": self.unified_memory,
        }
        return frozenset(name for name, there in present.items() if there)


class Recipe(NamedTuple):
    """All that a pipeline is made from."""

    code: bytes
    constants: tuple[tuple[int, int], ...]  # specialization id and 32-bit value
    subgroup_size: int  # 0 for any


def choose(adapters: Sequence[Adapter], wanted: str) -> Adapter:
    """The best usable device among those that `wanted`, the value of `VKOPS_DEVICE`, names."""
    listing = "; ".join(f"{a.index}: {a.name}" + (f" ({a.unusable})" if a.unusable else "") for a in adapters)
    if not adapters:
        raise NoDeviceError(f"No Vulkan driver reports a device.\n{DRIVER_HELP}")
    # A number past the last index is part of a name, such as 4090.
    if wanted.isdecimal() and int(wanted) < len(adapters):
        named = [adapters[int(wanted)]]
    elif wanted.isdecimal() and len(wanted) < 3:
        named = []
    else:
        named = [a for a in adapters if wanted in a.name.lower()]
    if not named:
        raise NoDeviceError(f"VKOPS_DEVICE={wanted} matches no device. The devices are {listing}.")
    usable = [a for a in named if not a.unusable]
    if not usable:
        raise NoDeviceError(f"No Vulkan device meets our needs. The devices are {listing}.\n{DRIVER_HELP}")
    return min(usable, key=lambda a: KINDS.index(a.kind))
