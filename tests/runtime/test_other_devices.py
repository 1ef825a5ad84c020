"""Drivers that we cannot run, simulated by a mock of the binding's library. No device is needed."""

import struct
from dataclasses import dataclass, field
from unittest import mock

import pytest
import vulkan as vk
from vulkan import ffi

from torch_vkops.errors import AllocationError, NoDeviceError, VulkanError
from torch_vkops.runtime import blocks, loader, physical, readback
from torch_vkops.runtime.adapters import choose
from torch_vkops.runtime.families import MOLTENVK
from torch_vkops.runtime.logical import Context
from torch_vkops.runtime.physical import DEVICE_LOCAL, HOST_CACHED, HOST_COHERENT
from torch_vkops.shaders import catalog, spirv

pytestmark = pytest.mark.no_device

MIB, GIB = 1 << 20, 1 << 30
LOCAL, UNCACHED, CACHED, INCOHERENT, AMD_COHERENT = 0x1, 0x6, 0xE, 0xA, 0xC0
INTEGRATED, DISCRETE = 1, 2
BUDGET = ("VK_EXT_memory_budget",)
HALF, SINGLE = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
STRUCTS = {
    getattr(vk, name)().sType: name
    for name in [
        *(f"VkPhysicalDeviceVulkan1{minor}{part}" for minor in "123" for part in ("Features", "Properties")),
        *("VkPhysicalDeviceFeatures2", "VkPhysicalDeviceCooperativeMatrixFeaturesKHR"),
        "VkPhysicalDeviceShaderCorePropertiesAMD",
    ]
}
FLOAT16 = {"shaderFloat16": 1, "storageBuffer16BitAccess": 1, "shaderInt16": 1}
MATRICES = FLOAT16 | {"requiredSubgroupSizeStages": vk.VK_SHADER_STAGE_COMPUTE_BIT}
MATRICES |= {"subgroupSupportedOperations": 0xFF, "maxComputeWorkgroupSubgroups": 32}
MATRICES |= dict.fromkeys(["shaderInt64", "subgroupSizeControl", "computeFullSubgroups", "cooperativeMatrix"], 1)
MATRICES |= dict.fromkeys(["vulkanMemoryModel", "vulkanMemoryModelDeviceScope"], 1)
USUAL = {"bufferDeviceAddress": 1, "timelineSemaphore": 1, "maxMemoryAllocationSize": 4 * GIB, "maxBufferSize": 4 * GIB}


@dataclass
class Card:
    kind: int = INTEGRATED
    heaps: tuple = (4 * GIB,)
    types: tuple = ((LOCAL | CACHED, 0),)  # flags and heap
    minor: int = 3
    vendor: int = 0
    offers: dict = field(default_factory=dict)  # features and properties, by name
    extensions: tuple | None = ()  # None if listing them fails
    queues: tuple = ((vk.VK_QUEUE_COMPUTE_BIT, 64),)  # flags and timestamp bits
    matrices: tuple = ()  # M, N, K and the type of the sums
    name: str = ""
    driver_version: int = 0
    budgets: tuple = ()


def fill(count, items, rows):
    count[0] = len(rows)
    for index, row in enumerate(rows if items != ffi.NULL else ()):
        for name, value in row.items():
            setattr(items[index], name, value)
    return 0


def members(pointer):
    """Each member of each struct that we know in a chain, with its struct."""
    link = ffi.cast("VkBaseOutStructure*", pointer)
    while link != ffi.NULL:
        if link.sType in STRUCTS:
            owner = ffi.cast(f"{STRUCTS[link.sType]}*", link)
            owner = getattr(owner, "features", owner)
            yield from ((owner, name) for name in dir(owner) if name not in ("sType", "pNext"))
        link = link.pNext


def handle(kind, number):
    return ffi.cast(kind, number)


def number(pointer):
    return int(ffi.cast("uintptr_t", pointer))


class Driver:
    """It fails the test if a call breaks a rule of the specification."""

    def __init__(self, cards, portability=False, hidden=0):
        self.cards, self.portability, self.hidden = cards, portability, hidden
        self.used, self.buffers, self.enabled = [0] * 4, 0, set()
        self._matrices = ffi.callback("PFN_vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", self._list_matrices)

    def __getattr__(self, name):
        if name.startswith("vk"):
            raise AttributeError(name)
        return getattr(vk.lib, name)

    def card(self, device):
        return self.cards[range(1, len(self.cards) + 1).index(number(device))]

    def vkEnumerateInstanceExtensionProperties(self, layer, count, items):
        return fill(count, items, [{"extensionName": b"VK_KHR_portability_enumeration"}] * self.portability)

    def vkCreateInstance(self, info, allocator, instance):
        assert info.flags == info.enabledExtensionCount == self.portability
        return 0

    def vkEnumeratePhysicalDevices(self, instance, count, items):
        count[0] = len(self.cards) + self.hidden * (items == ffi.NULL)
        for index in range(len(self.cards) * (items != ffi.NULL)):
            items[index] = handle("VkPhysicalDevice", index + 1)
        return 0

    def vkGetPhysicalDeviceProperties(self, device, properties):
        card, limits = self.card(device), properties.limits
        properties.deviceName = card.name.encode() or b"card %d" % number(device)
        properties.deviceType, properties.driverVersion = card.kind, card.driver_version
        properties.apiVersion, properties.vendorID = vk.VK_MAKE_VERSION(1, card.minor, 0), card.vendor
        limits.maxComputeWorkGroupInvocations, limits.maxComputeSharedMemorySize = 1024, 32768
        limits.maxComputeWorkGroupSize, limits.maxComputeWorkGroupCount = [512] * 3, [65535] * 3

    def vkGetPhysicalDeviceFeatures2(self, device, chain):
        card = self.card(device)
        for owner, name in members(chain):
            assert card.minor >= (3 if "Vulkan13" in ffi.typeof(owner).cname else 2)
            if name in (offers := USUAL | card.offers):
                setattr(owner, name, offers[name])

    vkGetPhysicalDeviceProperties2 = vkGetPhysicalDeviceFeatures2

    def vkGetPhysicalDeviceMemoryProperties(self, device, memory):
        card = self.card(device)
        memory.memoryTypeCount, memory.memoryTypes = len(card.types), card.types
        memory.memoryHeapCount, memory.memoryHeaps = len(card.heaps), [(size, 0) for size in card.heaps]

    def vkGetPhysicalDeviceMemoryProperties2(self, device, memory):
        assert "VK_EXT_memory_budget" in self.card(device).extensions
        budgets = ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT*", memory.pNext)
        budgets.heapBudget, budgets.heapUsage = self.card(device).budgets, self.used

    def vkEnumerateDeviceExtensionProperties(self, device, layer, count, items):
        if (names := self.card(device).extensions) is None:
            return vk.VK_ERROR_INITIALIZATION_FAILED
        return fill(count, items, [{"extensionName": name.encode()} for name in names])

    def vkGetPhysicalDeviceQueueFamilyProperties(self, device, count, items):
        fill(count, items, [{"queueFlags": flags, "timestampValidBits": n} for flags, n in self.card(device).queues])

    def vkGetInstanceProcAddr(self, instance, name):
        return self._matrices

    def _list_matrices(self, device, count, items):
        same = {"AType": HALF, "BType": HALF, "scope": vk.VK_SCOPE_SUBGROUP_KHR}
        names = ("MSize", "NSize", "KSize", "CType", "ResultType")
        return fill(
            count, items, [dict(zip(names, (*m, m[3]), strict=True)) | same for m in self.card(device).matrices]
        )

    def vkCreateDevice(self, device, info, allocator, made):
        card = self.card(device)
        extensions = {ffi.string(info.ppEnabledExtensionNames[i]).decode() for i in range(info.enabledExtensionCount)}
        self.enabled = {name for owner, name in members(info.pNext) if getattr(owner, name)}
        assert self.enabled <= {name for name, offered in (USUAL | card.offers).items() if offered}
        assert {"VK_KHR_portability_subset"} & set(card.extensions) <= extensions <= set(card.extensions)
        return card.offers.get("opening", 0)

    def vkCreateBuffer(self, device, info, allocator, made):
        assert info.size <= (USUAL | self.cards[0].offers)["maxBufferSize"]
        self.buffers += 1
        made[0] = handle("VkBuffer", info.size)
        return 0

    def vkDestroyBuffer(self, device, buffer, allocator):
        self.buffers -= 1

    def vkGetBufferMemoryRequirements(self, device, buffer, needs):
        needs.size, needs.memoryTypeBits = number(buffer), (1 << len(self.cards[0].types)) - 1

    def vkAllocateMemory(self, device, info, allocator, made):
        card, size = self.cards[0], info.allocationSize
        flags, heap = card.types[info.memoryTypeIndex]
        assert size <= min(card.heaps[heap], (USUAL | card.offers)["maxMemoryAllocationSize"])
        assert not flags & AMD_COHERENT
        if self.used[heap] + size > card.heaps[heap]:
            return vk.VK_ERROR_OUT_OF_DEVICE_MEMORY
        self.used[heap] += size
        made[0] = handle("VkDeviceMemory", info.memoryTypeIndex + 1)
        return 0

    def vkMapMemory(self, device, memory, offset, size, flags, pointer):
        assert self.cards[0].types[number(memory) - 1][0] & UNCACHED == UNCACHED, "we flush nothing"
        return 0

    def vkBindBufferMemory(self, *arguments):
        return 0

    vkGetBufferDeviceAddress = vkFreeMemory = vkBindBufferMemory


@pytest.fixture
def start(monkeypatch):
    def instance(*cards, disabled=(), enabled="", **options):
        driver = Driver(cards, **options)
        for module in (loader, physical, blocks):
            monkeypatch.setattr(module, "lib", driver)
        monkeypatch.delenv("LOCAL_RANK", raising=False)
        monkeypatch.setenv("VKOPS_ENABLE", enabled)
        return loader.Instance(False, frozenset(disabled)), driver

    return instance


def types_taken(instance, sizes, *preferences):
    """The memory type of each block, as the context asks for them; or None where there was no room."""
    preferences = preferences or [DEVICE_LOCAL | HOST_CACHED * instance.adapters[0].unified_memory]
    taken = []
    for size in sizes:
        try:
            block = blocks.create(ffi.NULL, instance.devices[0].memory_types, size, preferences)
            taken.append(number(block.memory) - 1)
        except AllocationError:
            taken.append(None)
    return taken


_AMD_TYPES = (LOCAL, 0), (UNCACHED, 1), (LOCAL | UNCACHED, 2), (CACHED, 1), (LOCAL | AMD_COHERENT, 0)
_REBAR_TYPES = (0, 1), (LOCAL, 0), (UNCACHED, 1), (CACHED, 1), (LOCAL | UNCACHED, 0)
_INTEL_TYPES = (LOCAL, 0), (LOCAL | UNCACHED, 0), (LOCAL | CACHED, 0)
_MALI_TYPES = (LOCAL | INCOHERENT, 0), (LOCAL | UNCACHED, 0)
# A card; its memory in MiB; whether it is unified; the types of four blocks of 200 MiB; the type for staging.
MEMORIES = {
    "amd_apu": (Card(INTEGRATED, (256 * MIB, 300 * MIB, 256 * MIB), _AMD_TYPES), 812, False, [0, 2, 1, None], 3),
    "small_bar": (Card(DISCRETE, (400 * MIB, GIB, 256 * MIB), _AMD_TYPES), 400, False, [0, 0, None, None], 3),
    "resizable_bar": (Card(DISCRETE, (600 * MIB, GIB), _REBAR_TYPES), 600, False, [1, 1, 1, None], 3),
    "intel": (Card(INTEGRATED, (GIB,), _INTEL_TYPES), 1024, True, [2] * 4, 2),
    "raspberry_pi": (Card(INTEGRATED, (GIB,), ((LOCAL | UNCACHED, 0),), minor=2), 1024, False, [0] * 4, 0),
    "cached_but_incoherent": (Card(INTEGRATED, (GIB,), _MALI_TYPES), 1024, False, [0] * 4, 1),
}


@pytest.mark.parametrize(("card", "total", "unified", "tensors", "staging"), MEMORIES.values(), ids=MEMORIES)
def test_blocks_go_to_the_right_memory(card, total, unified, tensors, staging, start):
    instance, driver = start(card)
    assert (instance.adapters[0].total_memory, instance.adapters[0].unified_memory) == (total * MIB, unified)
    assert types_taken(instance, [8 * MIB], HOST_CACHED, HOST_COHERENT) == [staging]
    driver.used = [0] * 4
    assert types_taken(instance, [200 * MIB] * 4) == tensors
    assert driver.buffers == 5 - tensors.count(None)


@pytest.mark.parametrize("name", MEMORIES)
def test_downloads_use_non_coherent_memory_only_if_no_other_is_cached(name, start):
    types = start(MEMORIES[name][0])[0].devices[0].memory_types
    assert readback.is_needed(types) == (name == "cached_but_incoherent")


def test_a_block_that_is_larger_than_an_apus_own_heap_goes_to_the_shared_one(start):
    instance, _ = start(Card(INTEGRATED, (512 * MIB, 8 * GIB, 256 * MIB), _AMD_TYPES))
    assert instance.adapters[0].max_allocation == 4 * GIB
    assert types_taken(instance, [GIB, MIB]) == [1, 0]


@pytest.mark.parametrize("limit", ["maxMemoryAllocationSize", "maxBufferSize"])
def test_no_block_passes_the_largest_size(limit, start):
    instance, _ = start(Card(offers={limit: GIB}))
    assert instance.adapters[0].max_allocation == GIB
    assert types_taken(instance, [GIB + 2 * MIB, GIB]) == [None, 0]


def test_nvidia_may_pass_the_soft_limit_on_allocations(start):
    card = Card(DISCRETE, (24 * GIB,), vendor=0x10DE, offers={"maxBufferSize": 1024 * GIB})
    assert start(card)[0].adapters[0].max_allocation == 24 * GIB


@pytest.mark.parametrize(
    ("extensions", "budgets", "crowded"),
    [(BUDGET, (100 * MIB, 101 * MIB), {0}), (BUDGET, (0, MIB), {1}), ((), (MIB, MIB), set())],
    ids=["reported", "zero", "not_offered"],
)
def test_heaps_are_crowded_past_their_budgets(extensions, budgets, crowded, start):
    instance, driver = start(Card(INTEGRATED, (GIB, GIB), _AMD_TYPES[:2], extensions=extensions, budgets=budgets))
    driver.used = [99 * MIB] * 2
    assert instance.devices[0].crowded_heaps(2 * MIB) == crowded


def test_an_apu_fills_each_heaps_budget_before_it_passes_any(start):
    card = Card(INTEGRATED, (64 * MIB, GIB), _AMD_TYPES[:2], extensions=BUDGET, budgets=(40 * MIB, 70 * MIB))
    context = mock.Mock(_device=ffi.NULL, _physical=start(card)[0].devices[0])
    allocator, held, releases = Context._allocator(context, DEVICE_LOCAL), [], []
    for _ in range(5):
        held.append(allocator.allocate(32 * MIB))
        releases.append(context._release_blocks.call_count)
    assert [number(buffer.block.memory) - 1 for buffer in held] == [0, 1, 1, 0, 1]
    assert releases == [0, 0, 0, 1, 2]


@pytest.mark.parametrize(("driver_id", "total"), [(MOLTENVK, 3 * GIB), (1, 4 * GIB)], ids=["moltenvk", "other"])
def test_the_total_memory_is_the_budget_only_where_that_is_fixed(driver_id, total, start):
    card = Card(offers={"driverID": driver_id}, driver_version=10400, extensions=BUDGET, budgets=(3 * GIB,))
    adapter = start(card)[0].adapters[0]
    assert adapter.total_memory == adapter.max_allocation == total


def test_moltenvk(start):
    card = Card(minor=2, offers=FLOAT16, extensions=("VK_KHR_portability_subset",))
    instance, driver = start(card, portability=True)
    adapter = choose(instance.adapters, "")
    instance.devices[0].open(adapter.limits)
    assert adapter.features == {"float16", "unified_memory"} and adapter.limits.portable
    assert adapter.limits.max_invocations == 512
    assert driver.enabled == {"bufferDeviceAddress", "timelineSemaphore", *FLOAT16}


def with_matrices(vendor, least, most, *shapes, more=(), waves=16, mixed_dot=1, name=""):
    offers = MATRICES | {"minSubgroupSize": least, "maxSubgroupSize": most, "wavefrontsPerSimd": waves}
    offers["integerDotProduct4x8BitPackedMixedSignednessAccelerated"] = mixed_dot
    extensions = ("VK_KHR_cooperative_matrix", "VK_AMD_shader_core_properties", *more)
    return Card(vendor=vendor, offers=offers, extensions=extensions, matrices=shapes, name=name)


SQUARE = (16, 16, 16, SINGLE)
AMD = with_matrices(0x1002, 32, 64, (16, 16, 16, HALF), SQUARE)
# A card that offers cooperative matrices; its family; whether they are used; its compute units.
FAMILIES = [
    (with_matrices(0x10DE, 32, 32, SQUARE), "NVIDIA", True, 32),
    (with_matrices(0x1002, 64, 64, SQUARE, waves=10, mixed_dot=0), "AMD GCN", False, 16),
    (with_matrices(0x1002, 32, 64, SQUARE, waves=20, mixed_dot=0), "AMD RDNA 1", False, 24),
    (with_matrices(0x1002, 32, 64, SQUARE, mixed_dot=0), "AMD RDNA 2", False, 24),
    (AMD, "AMD RDNA 3", True, 32),
    (with_matrices(0x1002, 32, 64, SQUARE, more=["VK_EXT_shader_float8"]), "AMD RDNA 4", True, 32),
    (with_matrices(0x8086, 8, 32, SQUARE, mixed_dot=0), "Intel Gen", False, 3),
    (with_matrices(0x8086, 8, 32, SQUARE, name="Intel(R) Arc(tm) A380 Graphics (DG2)"), "Intel Xe", False, 8),
    (with_matrices(0x8086, 16, 32, SQUARE, name="Intel(R) Arc(TM) B580 Graphics"), "Intel Xe2", True, 20),
    (with_matrices(0x106B, 4, 32, SQUARE, name="Apple M3 Max"), "Apple", False, 32),
    (with_matrices(0x10005, 32, 32, SQUARE, name="Apple M1 (G13G B1)"), "Apple", False, 8),
    (with_matrices(0x5143, 64, 128, SQUARE), "Adreno", False, 4),
    (with_matrices(0x13B5, 16, 16, SQUARE), "Mali", False, 4),
    (with_matrices(0x14E4, 16, 16, SQUARE), "VideoCore", False, 2),
    (with_matrices(0x1234, 32, 32, SQUARE), "unknown", False, 8),
]


@pytest.mark.parametrize(("card", "family", "cooperative", "units"), FAMILIES, ids=[row[1] for row in FAMILIES])
def test_a_family_is_recognised_and_its_rule_can_be_overridden(card, family, cooperative, units, start):
    adapter = start(card)[0].adapters[0]
    assert (adapter.family.name, adapter.limits.compute_units) == (family, units)
    assert ("coopmat" in adapter.features) == cooperative
    assert "coopmat" in start(card, enabled="coopmat")[0].adapters[0].features
    assert "coopmat" not in start(card, enabled="coopmat", disabled=["coopmat"])[0].adapters[0].features


def test_a_driver_that_gives_wrong_values_is_refused(start):
    old, new = (Card(offers={"driverID": vk.VK_DRIVER_ID_MOLTENVK}, driver_version=n) for n in (10211, 10300))
    assert choose(start(old, new)[0].adapters, "").index == 1
    with pytest.raises(NoDeviceError, match=r"needs MoltenVK 1\.3 or later.*wrong values"):
        choose(start(old)[0].adapters, "0")


@pytest.mark.parametrize(
    ("independence", "offered", "asked"),
    [("ALL", (16, 32, 64), (16,)), ("NONE", (16, 32, 64), (16, 32, 64)), ("NONE", (16,), ()), ("ALL", (32,), ())],
)
def test_fp16_rounding_is_asked_for_with_the_widths_that_are_tied_to_it(independence, offered, asked, start):
    offers = MATRICES | {f"shaderRoundingModeRTEFloat{width}": 1 for width in offered}
    offers["roundingModeIndependence"] = getattr(vk, f"VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_{independence}")
    limits = start(Card(offers=offers))[0].adapters[0].limits
    code = catalog.shader("copy", limits).code
    assert tuple(w for w in (16, 32, 64) if struct.pack("2I", spirv.ROUND_TO_EVEN[1], w) in code) == asked


@pytest.mark.parametrize(
    ("card", "subgroup", "fragment"),
    [
        (AMD, 32, (16, 16, 16)),
        (with_matrices(0x8086, 8, 32, (8, 8, 16, SINGLE)), 8, (8, 8, 16)),
        (with_matrices(0x8086, 16, 32, (8, 16, 16, SINGLE), (1, 16, 16, SINGLE)), 16, (8, 16, 16)),
        (with_matrices(0x13B5, 16, 16, (4, 8, 8, SINGLE), (16, 32, 32, SINGLE)), 16, None),
        (with_matrices(0x5143, 64, 128, (64, 64, 16, HALF), (16, 16, 16, HALF)), 64, None),
    ],
    ids=["amd", "intel_xe", "intel_xe2", "arm", "only_fp16_sums"],
)
def test_matrix_shapes(card, subgroup, fragment, start):
    instance, driver = start(card, enabled="coopmat")
    limits = instance.adapters[0].limits
    instance.devices[0].open(limits)
    assert (limits.subgroup_size, limits.float16_fragment) == (subgroup, fragment)
    assert ("cooperativeMatrix" in driver.enabled) == bool(fragment)


@pytest.mark.parametrize(
    ("switch", "feature"),
    [
        ("coopmat", "cooperativeMatrix"),
        ("subgroups", "subgroupSizeControl"),
        ("float16", "shaderFloat16"),
        ("int64", "shaderInt64"),
    ],
)
def test_a_disabled_feature_is_not_enabled_in_the_driver(switch, feature, start):
    """So the validation layer would report a shader that used it."""
    for disabled in ([], [switch]):
        instance, driver = start(AMD, disabled=disabled)
        instance.devices[0].open(instance.adapters[0].limits)
        assert (feature in driver.enabled) == (not disabled)


@pytest.mark.parametrize(
    ("offered", "independence", "disabled", "asked"),
    [
        (1, "ALL", [], True),
        (1, "32_BIT_ONLY", [], True),
        (1, "NONE", [], False),
        (0, "ALL", [], False),
        (1, "ALL", ["float16"], False),
    ],
)
def test_fp16_denormals_are_asked_for_where_that_is_valid(offered, independence, disabled, asked, start):
    independence = getattr(vk, f"VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_{independence}")
    offers = MATRICES | {"shaderDenormPreserveFloat16": offered, "denormBehaviorIndependence": independence}
    limits = start(Card(offers=offers), disabled=disabled)[0].adapters[0].limits
    assert (spirv.PRESERVE_DENORMALS_16[0] in spirv.Module(catalog.shader("copy", limits).code).capabilities) == asked


@pytest.mark.parametrize(
    ("card", "reason"),
    [
        (Card(DISCRETE, minor=1), "needs Vulkan 1.2"),
        (Card(DISCRETE, offers={"bufferDeviceAddress": 0}), "needs buffer device addresses"),
        (Card(DISCRETE, offers={"timelineSemaphore": 0}), "needs timeline semaphores"),
        (Card(DISCRETE, queues=((vk.VK_QUEUE_TRANSFER_BIT, 64),)), "and compute"),
        (Card(DISCRETE, extensions=None), "VK_ERROR_INITIALIZATION_FAILED"),
        (Card(DISCRETE, types=((CACHED, 0),)), "needs device-local memory"),
        (Card(DISCRETE, heaps=(0,)), "needs device-local memory"),
        (Card(INTEGRATED, types=()), "needs device-local memory"),
        (Card(DISCRETE, types=((LOCAL, 0),)), "needs host-coherent memory"),
        (Card(DISCRETE, types=((LOCAL | CACHED, 99),)), "cannot be read: IndexError"),
    ],
    ids=[
        "old",
        "no_addresses",
        "no_timelines",
        "no_compute",
        "failing",
        "no_local",
        "empty_heap",
        "no_types",
        "no_host",
        "no_such_heap",
    ],
)
def test_a_device_that_is_unusable_is_passed_over_or_explained(card, reason, start):
    assert choose(start(card, Card())[0].adapters, "").index == 1
    with pytest.raises(NoDeviceError, match=f"(?s)card 1 .*{reason}.*Ubuntu.*Windows.*macOS"):
        choose(start(card)[0].adapters, "")


def test_a_device_that_a_layer_hides_is_not_asked(start):
    assert [adapter.name for adapter in start(Card(), hidden=1)[0].adapters] == ["card 1"]


def test_a_device_that_will_not_open_is_named(start):
    instance, _ = start(Card(offers={"opening": vk.VK_ERROR_INITIALIZATION_FAILED}))
    with pytest.raises(VulkanError, match=r"card 1 cannot be opened.*INITIALIZATION_FAILED.*VKOPS_DEVICE"):
        instance.devices[0].open(instance.adapters[0].limits)


def test_a_queue_with_a_clock_is_preferred(start):
    queues = (vk.VK_QUEUE_TRANSFER_BIT, 64), (vk.VK_QUEUE_COMPUTE_BIT, 0), (vk.VK_QUEUE_COMPUTE_BIT, 36)
    assert [device.family for device in start(Card(queues=queues), Card(queues=queues[:2]))[0].devices] == [2, 1]


@pytest.mark.parametrize(
    "call", ["vkEnumerateInstanceExtensionProperties", "vkCreateInstance", "vkEnumeratePhysicalDevices"]
)
def test_a_loader_that_fails_means_no_device(call, start, monkeypatch):
    monkeypatch.setattr(Driver, call, lambda *arguments: vk.VK_ERROR_INITIALIZATION_FAILED)
    with pytest.raises(NoDeviceError, match=r"(?s)INITIALIZATION_FAILED.*Windows"):
        start(Card())


def test_an_old_loader_means_no_device(start, monkeypatch):
    monkeypatch.delattr(Driver, "vkGetBufferDeviceAddress")
    with pytest.raises(NoDeviceError, match=r"(?s)older than 1\.2.*Windows"):
        start(Card())
