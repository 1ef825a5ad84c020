"""Compiles a pipeline with the process's RADV driver, and reads back its statistics and assembly."""

import re
from typing import Any, NamedTuple

import vulkan as vk
from pruned_branches import pruned
from vulkan import ffi, lib

from torch_vkops import runtime
from torch_vkops.runtime import api, physical, pipelines
from torch_vkops.runtime.adapters import MOST_PUSH_BYTES, Recipe

_EXTENSIONS = {"VK_KHR_pipeline_executable_properties", physical._COOPMAT, physical._BFLOAT16, physical._DOT}


class Statistics(NamedTuple):
    registers: int  # vector registers of an invocation, rounded up as the hardware allocates them
    spilled: int  # vector registers that were moved to memory
    scratch: int  # bytes of memory for those, and for arrays that are indexed at run time


class Compiler:
    """A device of its own, since the product does not enable the extension that describes pipelines.

    Pipelines are never destroyed, because the shim can crash when the driver frees their memory and maps it again.
    """

    def __init__(self) -> None:
        card = runtime.instance().devices[runtime.adapter().index]
        names = sorted(card._extensions & _EXTENSIONS)
        features = physical._Features(
            True, *(n in names for n in (physical._COOPMAT, physical._BFLOAT16, physical._DOT))
        )
        lib.vkGetPhysicalDeviceFeatures2(card.handle, features.head)
        features.core.features.robustBufferAccess = features.v13.robustImageAccess = False
        described = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(pipelineExecutableInfo=True)
        described.pNext = features.head
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=card.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(pNext=described, pQueueCreateInfos=[queue], ppEnabledExtensionNames=names)
        self._device = api.create("VkDevice", lib.vkCreateDevice, card.handle, info)
        push = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=MOST_PUSH_BYTES)
        layout = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push])
        self._layout = api.create("VkPipelineLayout", lib.vkCreatePipelineLayout, self._device, layout)

    def statistics(self, recipe: Recipe) -> Statistics:
        pipeline = self._create(recipe, lib.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR)
        kind = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR
        listed = api.listed("VkPipelineExecutableStatisticKHR", self._query("Statistics", pipeline), s_type=kind)
        values = {api.text(one.name): one.value.u64 for one in listed}
        return Statistics(values["VGPRs"], values["Spilled VGPRs"], values["Scratch size"])

    def opcodes(self, recipe: Recipe) -> list[str]:
        """Returns the name of each instruction in the pipeline's assembly."""
        pipeline = self._create(recipe, lib.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR)
        query = self._query("InternalRepresentations", pipeline)
        kind = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
        forms = api.listed("VkPipelineExecutableInternalRepresentationKHR", query, s_type=kind)
        (assembly,) = (form for form in forms if api.text(form.name) == "Assembly")
        assembly.pData = text = ffi.new("char[]", assembly.dataSize + 1)
        query(ffi.new("uint32_t*", len(forms)), forms)
        return re.findall(r"^\s+([a-z]\w+)", api.text(text), re.MULTILINE)

    def _create(self, recipe: Recipe, flags: int) -> api.Handle:
        return pipelines.create(self._device, self._layout, ffi.NULL, pruned(recipe), flags)

    def _query(self, what: str, pipeline: api.Handle) -> Any:
        """Returns `vkGetPipelineExecutable<what>KHR` for a pipeline, as a function of a count and an array."""
        name = f"vkGetPipelineExecutable{what}KHR"
        function = ffi.cast(f"PFN_{name}", lib.vkGetDeviceProcAddr(self._device, name.encode()))
        executable = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline, executableIndex=0)
        return lambda count, items: function(self._device, ffi.addressof(executable), count, items)
