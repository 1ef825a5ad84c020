"""Queries a physical device's features and limits, and opens it with the features that the shaders use."""

import functools
import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops import config
from torch_vkops.errors import VulkanError
from torch_vkops.runtime import api, blocks, families
from torch_vkops.runtime.adapters import MOST_PUSH_BYTES, Adapter, Fragment, FragmentLayout, Limits

_KINDS = {0: "other", 1: "integrated", 2: "discrete", 3: "virtual", 4: "software"}
_COOPMAT = "VK_KHR_cooperative_matrix"
_BFLOAT16 = "VK_KHR_shader_bfloat16"
# VK_KHR_shader_bfloat16 is newer than the binding's headers. This is its sType and its component type.
_BFLOAT16_ENUM = 1000141000
_BFLOAT16_TYPE, _BFLOAT16_MATRIX = 4, 6  # indices of 32-bit words in its feature struct
_DOT = "VK_VALVE_shader_mixed_float_dot_product"
_DOT_ENUM, _DOT_FLOAT16 = 1000673000, 4  # likewise its sType, and the word for fp16 pairs with fp32 sums
_TIED = vk.VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_NONE  # a mode set for one float width must be set for all
_ATTENTION_NEEDS = vk.VK_SUBGROUP_FEATURE_VOTE_BIT | vk.VK_SUBGROUP_FEATURE_SHUFFLE_BIT
# By driver and shape. NVIDIA's is that of PTX's matrix instructions. execution/fragments.py confirms them before use.
_FRAGMENT_LAYOUTS: dict[tuple[int, Fragment | None], FragmentLayout] = {
    (families.NVIDIA_DRIVER, (16, 16, 16)): FragmentLayout(row_lanes=4, run=2),
    (families.LAVAPIPE, (8, 8, 8)): FragmentLayout(row_lanes=8, run=1),
}

DEVICE_LOCAL = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT
HOST_COHERENT = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT
HOST_CACHED = HOST_COHERENT | vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT


class _Features:
    """A `pNext` chain of Vulkan feature structs, used both to query features and to enable them."""

    def __init__(self, vulkan13: bool, coopmat: bool, bfloat16: bool, dot: bool) -> None:
        self.core = vk.VkPhysicalDeviceFeatures2()
        self.v11 = vk.VkPhysicalDeviceVulkan11Features()
        self.v12 = vk.VkPhysicalDeviceVulkan12Features()
        self.v13 = vk.VkPhysicalDeviceVulkan13Features()
        self.coopmat = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
        self.bfloat16 = ffi.new("uint32_t[8]", [_BFLOAT16_ENUM])
        self.dot = ffi.new("uint32_t[8]", [_DOT_ENUM])
        optional = [self.v13] * vulkan13 + [self.coopmat] * coopmat + [self.bfloat16] * bfloat16 + [self.dot] * dot
        self.head = api.chain(self.core, self.v11, self.v12, *optional)


def best_family(queues: Sequence[Any]) -> int | None:
    """Returns the index of the compute queue family to use: if possible one with timestamps, then one without graphics.

    On NVIDIA's driver, a compute-only queue gives a multiprocessor twice the shared memory.
    """
    ranks = {
        index: (not family.timestampValidBits, family.queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)
        for index, family in enumerate(queues)
        if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def _subgroup_size(family: families.Family, features: _Features, v13: Any) -> int:
    """Returns the supported subgroup size nearest to the family's, or 0 if pipelines cannot require one."""
    controlled = features.v13.subgroupSizeControl and features.v13.computeFullSubgroups
    if not (controlled and v13.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT):
        return 0
    return max(v13.minSubgroupSize, min(family.subgroup_size, v13.maxSubgroupSize))


def _rounded_to_even(v12: Any) -> tuple[int, ...]:
    """Returns the float widths for which shaders ask to round to nearest even, so that fp16 rounds as in PyTorch."""
    offered = tuple(width for width in (16, 32, 64) if getattr(v12, f"shaderRoundingModeRTEFloat{width}"))
    needed = (16, 32) if v12.roundingModeIndependence == _TIED else (16,)
    if offered[: len(needed)] != needed:
        return ()
    return offered if v12.roundingModeIndependence == _TIED else needed


class PhysicalDevice:
    """Wraps a VkPhysicalDevice. `family` is the queue family to use, or None if none can run compute shaders."""

    def __init__(self, instance: api.Handle, handle: api.Handle) -> None:
        self._instance, self.handle = instance, handle
        self.properties = ffi.new("VkPhysicalDeviceProperties*")
        lib.vkGetPhysicalDeviceProperties(handle, self.properties)
        packed = self.properties.apiVersion
        self._version = (packed >> 22 & 0x7F, packed >> 12 & 0x3FF, packed & 0xFFF)
        self._name = api.text(self.properties.deviceName)
        self._kind = _KINDS.get(self.properties.deviceType, "other")
        queues = api.listed("VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, handle)
        self.family = best_family(queues)
        self.timestamp_bits = 0 if self.family is None else queues[self.family].timestampValidBits

    @functools.cached_property
    def memory_types(self) -> list[blocks.MemoryType]:
        memory = ffi.new("VkPhysicalDeviceMemoryProperties*")
        lib.vkGetPhysicalDeviceMemoryProperties(self.handle, memory)
        if self._query(vk.VkPhysicalDeviceVulkan12Properties()).driverID == families.MOLTENVK:
            # Its first heap may be all of RAM. That heap's budget is Metal's working set size, which does not vary.
            heap = memory.memoryHeaps[0]
            heap.size = min(heap.size, self._budgets().heapBudget[0] or heap.size)
        most = self._query(vk.VkPhysicalDeviceVulkan11Properties()).maxMemoryAllocationSize
        if self._version >= (1, 3):
            buffer = self._query(vk.VkPhysicalDeviceVulkan13Properties()).maxBufferSize
            # maxMemoryAllocationSize is only where allocations may begin to fail, and NVIDIA's drivers go past it.
            most = buffer if self.properties.vendorID == families.NVIDIA_ID else min(most, buffer)
        return blocks.usable_types(memory, most, integrated=self._kind == "integrated")

    def crowded_heaps(self, nbytes: int) -> set[int]:
        """Returns the heaps whose budgets `nbytes` more would pass. A budget also depends on other processes."""
        now = self._budgets()
        heaps = {memory.heap for memory in self.memory_types}
        return {heap for heap in heaps if 0 < now.heapBudget[heap] < now.heapUsage[heap] + nbytes}

    def unused_budget(self) -> int | None:
        """Returns the bytes that the heaps for tensors have left in their budgets, or None if the driver has none."""
        now = self._budgets()
        heaps = blocks.heaps(self.memory_types, [vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT])
        if not any(now.heapBudget[heap] for heap in heaps):
            return None
        return sum(max(0, now.heapBudget[heap] - now.heapUsage[heap]) for heap in heaps)

    def _budgets(self) -> Any:
        """Returns each heap's present budget and usage, or zeros if the driver reports none."""
        budgets, head = vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT(), vk.VkPhysicalDeviceMemoryProperties2()
        if "VK_EXT_memory_budget" in self._extensions:  # a query of the physical device need not be enabled
            lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, api.chain(head, budgets))
        return budgets

    @functools.cached_property
    def _extensions(self) -> set[str]:
        offered = api.listed("VkExtensionProperties", lib.vkEnumerateDeviceExtensionProperties, self.handle, ffi.NULL)
        return {api.text(e.extensionName) for e in offered}

    def describe(self, index: int, disabled: frozenset[str]) -> Adapter:
        """Returns the device's `Adapter`. Whatever its driver reports, no error here affects another device."""
        adapter = Adapter(index, self._name, self._kind, "unknown", self._version)
        enabled = config.enabled()  # a bad setting is no fault of the device, and must raise
        try:
            return self._describe(adapter, enabled, disabled)
        except VulkanError as error:
            return replace(adapter, unusable=str(error))
        except Exception as error:
            return replace(adapter, unusable=f"its properties cannot be read: {error!r}")

    def _describe(self, adapter: Adapter, enabled: frozenset[str], disabled: frozenset[str]) -> Adapter:
        """Fills in the driver, memory and limits of `adapter`, or the reason why it is unusable."""
        name, kind, version = self._name, self._kind, self._version
        if version < (1, 2):
            return replace(adapter, unusable="needs Vulkan 1.2")
        features = _Features(version >= (1, 3), *(name in self._extensions for name in (_COOPMAT, _BFLOAT16, _DOT)))
        lib.vkGetPhysicalDeviceFeatures2(self.handle, features.head)
        v12 = self._query(vk.VkPhysicalDeviceVulkan12Properties())
        driver = f"{api.text(v12.driverName)} {api.text(v12.driverInfo)}"
        if not features.v12.bufferDeviceAddress or self.family is None:
            return replace(adapter, driver=driver, unusable="needs buffer device addresses and compute")
        if not features.v12.timelineSemaphore:
            return replace(adapter, driver=driver, unusable="needs timeline semaphores")
        if refusal := families.refusal(v12.driverID, self.properties.driverVersion):
            return replace(adapter, driver=driver, unusable=refusal)
        for_tensors = [memory for memory in self.memory_types if memory.has(DEVICE_LOCAL)]
        if not for_tensors:
            return replace(adapter, driver=driver, unusable="needs device-local memory")
        if not any(memory.has(HOST_COHERENT) for memory in self.memory_types):
            return replace(adapter, driver=driver, unusable="needs host-coherent memory")
        unified = kind != "discrete" and any(memory.has(HOST_CACHED) and not memory.spare for memory in for_tensors)
        v11 = self._query(vk.VkPhysicalDeviceVulkan11Properties())
        v13 = vk.VkPhysicalDeviceVulkan13Properties()
        if version >= (1, 3):
            self._query(v13)
        family = self._recognise(v13)
        if not (family.cooperative or "coopmat" in enabled):
            disabled |= {"coopmat"}
        identity = f"{name} {driver} {self.properties.driverVersion} {list(self.properties.pipelineCacheUUID)}"
        return replace(
            adapter,
            driver=driver,
            total_memory=sum({memory.heap: memory.heap_size for memory in for_tensors}.values()),
            max_allocation=max(memory.max_allocation for memory in for_tensors),
            unified_memory=unified and "unified_memory" not in disabled,
            limits=self._limits(family, features, v11, v12, v13, disabled),
            cache_id=hashlib.sha256(identity.encode()).hexdigest()[:16],
            model=(self.properties.vendorID, self.properties.deviceID),
            uuid=bytes(list(v11.deviceUUID)),
            family=family,
            driver_id=v12.driverID,
        )

    def open(self, limits: Limits) -> api.Handle:
        """Creates a VkDevice with one compute queue, enabling the features that `limits` lists."""
        bfloat16 = limits.bfloat16_fragment is not None
        coopmat = bfloat16 or limits.float16_fragment is not None
        features = _Features(coopmat, coopmat, bfloat16, limits.float16_dot)
        features.v12.bufferDeviceAddress = features.v12.timelineSemaphore = True
        features.core.features.shaderInt64 = limits.int64
        features.core.features.shaderInt16 = limits.float16
        features.v11.storageBuffer16BitAccess = features.v12.shaderFloat16 = limits.float16
        features.v12.vulkanMemoryModel = features.v12.vulkanMemoryModelDeviceScope = coopmat
        features.v13.subgroupSizeControl = features.v13.computeFullSubgroups = True
        features.coopmat.cooperativeMatrix = True
        features.bfloat16[_BFLOAT16_TYPE] = features.bfloat16[_BFLOAT16_MATRIX] = True
        features.dot[_DOT_FLOAT16] = True
        required = sorted(self._extensions & {"VK_KHR_portability_subset"})
        # The binding copies a struct in a list, and frees what it points to unless we hold the original.
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(
            pNext=features.head,
            pQueueCreateInfos=[queue],
            ppEnabledExtensionNames=required
            + [_COOPMAT] * coopmat
            + [_BFLOAT16] * bfloat16
            + [_DOT] * limits.float16_dot,
        )
        try:
            return api.create("VkDevice", lib.vkCreateDevice, self.handle, info)
        except VulkanError as error:
            raise type(error)(f"{self._name} cannot be opened: {error}. VKOPS_DEVICE chooses another.") from None

    def _query(self, struct: Any) -> Any:
        """Fills in a properties struct and returns it."""
        head = vk.VkPhysicalDeviceProperties2()
        lib.vkGetPhysicalDeviceProperties2(self.handle, api.chain(head, struct))
        return struct

    def _recognise(self, v13: Any) -> families.Family:
        amd = "VK_AMD_shader_core_properties" in self._extensions
        traits = families.Traits(
            self.properties.vendorID,
            self._name,
            software=self._kind == "software",
            least_subgroup_size=v13.minSubgroupSize,
            waves=self._query(vk.VkPhysicalDeviceShaderCorePropertiesAMD()).wavefrontsPerSimd if amd else 0,
            mixed_dot=bool(v13.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
            float8="VK_EXT_shader_float8" in self._extensions,
        )
        return families.recognise(traits)

    def _limits(
        self, family: families.Family, features: _Features, v11: Any, v12: Any, v13: Any, disabled: frozenset[str]
    ) -> Limits:
        core, native = features.core.features, self.properties.limits
        float16 = bool(features.v12.shaderFloat16 and features.v11.storageBuffer16BitAccess and core.shaderInt16)
        float16 = float16 and "float16" not in disabled
        int64 = bool(core.shaderInt64) and "int64" not in disabled
        subgroup_size = 0 if "subgroups" in disabled else _subgroup_size(family, features, v13)
        operations = 0 if "subgroups" in disabled else v11.subgroupSupportedOperations
        memory_model = features.v12.vulkanMemoryModel and features.v12.vulkanMemoryModelDeviceScope
        coopmat = features.coopmat.cooperativeMatrix and memory_model and "coopmat" not in disabled
        coopmat = coopmat and float16 and int64 and subgroup_size and not _ATTENTION_NEEDS & ~operations
        bfloat16 = coopmat and features.bfloat16[_BFLOAT16_MATRIX]
        fragment = self._fragment(vk.VK_COMPONENT_TYPE_FLOAT16_KHR) if coopmat else None
        return Limits(
            max_invocations=min(native.maxComputeWorkGroupInvocations, native.maxComputeWorkGroupSize[0]),
            max_groups=native.maxComputeWorkGroupCount[0],
            shared_bytes=native.maxComputeSharedMemorySize,
            push_bytes=min(native.maxPushConstantsSize, MOST_PUSH_BYTES),
            compute_units=self._compute_units(family),
            software=self._kind == "software",
            subgroup_size=subgroup_size,
            max_subgroups=v13.maxComputeWorkgroupSubgroups,
            subgroup_operations=operations,
            float16=float16,
            int64=int64,
            float16_fragment=fragment,
            bfloat16_fragment=self._fragment(_BFLOAT16_ENUM) if bfloat16 else None,
            fragment_layout=_FRAGMENT_LAYOUTS.get((v12.driverID, fragment)),
            float16_dot=bool(features.dot[_DOT_FLOAT16]) and float16 and int64 and "float16_dot" not in disabled,
            registers=family.registers,
            operand_copies=family.operand_copies,
            float16_tiles=family.float16_tiles,
            preserves_nan=bool(v12.shaderSignedZeroInfNanPreserveFloat32),
            rounded_to_even=_rounded_to_even(v12),
            preserves_float16_denormals=bool(v12.shaderDenormPreserveFloat16)
            and v12.denormBehaviorIndependence != _TIED,
        )

    def _fragment(self, component: int) -> Fragment | None:
        """Returns the largest subgroup-scope cooperative-matrix shape for this type with fp32 sums."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(self._instance, name.encode()))
        s_type = vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
        offered = api.listed("VkCooperativeMatrixPropertiesKHR", function, self.handle, s_type=s_type)
        shapes = [
            (p.MSize, p.NSize, p.KSize)
            for p in offered
            if p.AType == p.BType == component
            and p.CType == p.ResultType == vk.VK_COMPONENT_TYPE_FLOAT32_KHR
            and p.scope == vk.VK_SCOPE_SUBGROUP_KHR
            and {p.MSize, p.NSize, p.KSize} <= {8, 16}
        ]
        return max(shapes, default=None)

    def _compute_units(self, family: families.Family) -> int:
        """Returns the number of compute units (SMs). Without a vendor extension this is a guess."""
        if "VK_NV_shader_sm_builtins" in self._extensions:
            return self._query(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV()).shaderSMCount
        if "VK_AMD_shader_core_properties2" in self._extensions:
            return self._query(vk.VkPhysicalDeviceShaderCoreProperties2AMD()).activeComputeUnitCount
        if "VK_ARM_shader_core_builtins" in self._extensions:
            return self._query(vk.VkPhysicalDeviceShaderCoreBuiltinsPropertiesARM()).shaderCoreCount
        guess = family.guess_units(self._name)
        return min(os.cpu_count() or 1, guess) if family is families.SOFTWARE else guess
