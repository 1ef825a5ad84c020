"""Describes devices as plain data, and chooses which one to use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_vkops import config
from torch_vkops.errors import NoDeviceError
from torch_vkops.runtime.families import UNKNOWN, Family

KINDS = ("discrete", "integrated", "virtual", "other", "software")  # best first

DRIVER_HELP = """\
To get a Vulkan 1.2 driver:
  Debian, Ubuntu  sudo apt install libvulkan1 mesa-vulkan-drivers  (AMD, Intel, and lavapipe for no GPU)
  Fedora          sudo dnf install vulkan-loader mesa-vulkan-drivers
  NVIDIA          the vendor's driver; in a container, set NVIDIA_DRIVER_CAPABILITIES=graphics,compute,utility
  Windows         the current graphics driver from AMD, Intel or NVIDIA
  macOS           brew install vulkan-loader molten-vk; export DYLD_FALLBACK_LIBRARY_PATH=$(brew --prefix)/lib"""

PUSH_BYTES = 128  # the size of push constants that Vulkan guarantees
MOST_PUSH_BYTES = 256  # the most that we use, which most GPUs have
Fragment = tuple[int, int, int]  # M, N and K of one cooperative-matrix multiply


class FragmentLayout(NamedTuple):
    """Which elements of a cooperative matrix each lane holds, as include/fragment_layout.glsl explains."""

    row_lanes: int
    run: int

    @property
    def constants(self) -> dict[str, int]:
        return {"ROW_LANES": self.row_lanes, "RUN": self.run}


@dataclass(frozen=True)
class Limits:
    """The device limits and features that a plan may depend on. The defaults are Vulkan's guaranteed minimum."""

    max_invocations: int = 128
    max_groups: int = 65535
    shared_bytes: int = 16384
    push_bytes: int = PUSH_BYTES
    compute_units: int = 16
    software: bool = False
    subgroup_size: int = 0  # 0 where a shader cannot rely on one size
    max_subgroups: int = 32  # of that size, in a workgroup. Vulkan guarantees no number, and lavapipe has this one
    subgroup_operations: int = 0  # VkSubgroupFeatureFlags, for users' shaders
    float16: bool = False
    int64: bool = False
    float16_fragment: Fragment | None = None
    bfloat16_fragment: Fragment | None = None
    fragment_layout: FragmentLayout | None = None  # if it is known
    splits_float32: bool = False  # fp32 may be multiplied as three bf16 products; execution/precision.py sets this
    float16_dot: bool = False  # one instruction multiplies two fp16 pairs and adds them to an fp32 sum
    registers: int | None = None  # this and the next two are explained in `Family`
    operand_copies: int = 1
    float16_tiles: bool = False
    preserves_nan: bool = False
    rounded_to_even: tuple[int, ...] = ()  # the float widths for which shaders ask for that rounding
    preserves_float16_denormals: bool = False

    @property
    def portable(self) -> bool:
        """Whether the device needs the portable build of each shader, which uses only 32-bit types."""
        return not (self.float16 and self.int64)

    @property
    def max_cooperative_invocations(self) -> int:
        """The largest workgroup of a shader with cooperative matrices, which requires a subgroup size."""
        return min(self.max_invocations, self.max_subgroups * self.subgroup_size)


@dataclass(frozen=True)
class Adapter:
    """Describes a physical device. Features listed in `VKOPS_DISABLE` appear as absent."""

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
    unusable: str = ""  # why the device cannot be used; empty if it can
    model: tuple[int, int] = (0, 0)  # vendor id and device id
    uuid: bytes = b""  # distinguishes cards of the same model under the same driver
    family: Family = UNKNOWN
    driver_id: int = 0  # a VkDriverId

    @property
    def features(self) -> frozenset[str]:
        """The optional features in use, by the names that `VKOPS_DISABLE` takes."""
        present = {
            "coopmat": self.limits.float16_fragment or self.limits.bfloat16_fragment,
            "subgroups": self.limits.subgroup_size,
            "float16": self.limits.float16,
            "float16_dot": self.limits.float16_dot,
            "int64": self.limits.int64,
            "unified_memory": self.unified_memory,
        }
        return frozenset(name for name, there in present.items() if there)


class Recipe(NamedTuple):
    """Everything needed to create a pipeline. Pipelines are cached by it."""

    code: bytes
    constants: tuple[tuple[int, int], ...]  # specialization id and 32-bit value
    subgroup_size: int  # the size to require, or 0 for any


def _best(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Returns the usable devices of the best kind, without duplicates.

    A card may be listed by two drivers, which need not agree on its UUID, or twice by a driver with two manifests.
    """
    usable = [a for a in adapters if not a.unusable]
    kind = min((a.kind for a in usable), key=KINDS.index, default=None)
    drivers: dict[tuple[int, int], str] = {}
    cards: dict[object, Adapter] = {}
    for a in usable:
        if a.kind == kind and drivers.setdefault(a.model, a.driver) == a.driver:
            cards.setdefault((a.model, a.uuid if any(a.uuid) else a.index), a)
    return list(cards.values())


def choose(adapters: Sequence[Adapter], wanted: str) -> Adapter:
    """Returns the best device that matches `wanted`, the value of `VKOPS_DEVICE`.

    If `wanted` is empty, `LOCAL_RANK` picks among the devices of the best kind, round robin.
    """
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
    best = _best(named)
    if not best:
        raise NoDeviceError(f"No Vulkan device meets our needs. The devices are {listing}.\n{DRIVER_HELP}")
    return best[0 if wanted else (config.local_rank() or 0) % len(best)]


def why_chosen(adapters: Sequence[Adapter], wanted: str) -> str:
    """Explains, for the user, why `choose` picks the device that it does."""
    if wanted:
        return f"VKOPS_DEVICE={wanted} names it"
    rank, best = config.local_rank(), _best(adapters)
    if rank is None:
        return "it is the first usable device of the best kind"
    indices = ", ".join(str(a.index) for a in best)
    return f"LOCAL_RANK={rank}, and ranks take the {best[0].kind} devices in turn: {indices}"
