"""Compute pipelines, kept for the life of the process and cached on disk between processes."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api, commands, disk
from torch_vkops.runtime.adapters import Recipe

PUSH_BYTES = 128
_MAX_CACHE_BYTES = 128 << 20


class Pipelines:
    """Thread-safe: drivers lock the pipeline cache themselves."""

    def __init__(self, device: api.Handle, path: Path, validate: Callable[[], None]) -> None:
        self._device, self._path, self._validate = device, path, validate
        push = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=PUSH_BYTES)
        layout_info = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push])
        self.layout = api.create("VkPipelineLayout", lib.vkCreatePipelineLayout, device, layout_info)
        self._stored = disk.read(path)
        cache_info = vk.VkPipelineCacheCreateInfo()
        initial = ffi.from_buffer(self._stored)
        cache_info.initialDataSize, cache_info.pInitialData = len(initial), initial
        self._cache = api.create("VkPipelineCache", lib.vkCreatePipelineCache, device, cache_info)
        self._made: dict[Recipe, api.Handle] = {}
        self.seconds = 0.0  # that callers of `prepare` have waited

    def get(self, recipe: Recipe) -> api.Handle:
        if recipe not in self._made:
            self._made[recipe] = self._create(recipe)
        return self._made[recipe]

    def dispatcher(
        self, recipe: Recipe, groups: tuple[int, int], pack: Callable[[tuple[int, ...]], bytes]
    ) -> Callable[..., None]:
        return commands.dispatcher(self.get(recipe), self.layout, groups, pack)

    def prepare(self, recipes: Iterable[Recipe], advance: Callable[[], None] = lambda: None) -> None:
        """Creates pipelines on threads, since the driver compiles without the interpreter's lock."""
        wanted = set(recipes)
        start = time.perf_counter()
        several = len(wanted - self._made.keys()) > 1 and threading.main_thread().is_alive()  # no new threads at exit
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for _ in (pool.map if several else map)(self.get, wanted):
                advance()
        self.seconds += time.perf_counter() - start

    def save(self) -> None:
        """A cache that has outgrown its bound starts again from nothing."""
        size = ffi.new("size_t*")
        if not self._made or lib.vkGetPipelineCacheData(self._device, self._cache, size, ffi.NULL):
            return
        data = ffi.new("char[]", size[0])
        if size[0] != len(self._stored) and not lib.vkGetPipelineCacheData(self._device, self._cache, size, data):
            self._stored = ffi.buffer(data, size[0])[:] if size[0] <= _MAX_CACHE_BYTES else b""
            disk.write(self._path, self._stored)

    def _create(self, recipe: Recipe) -> api.Handle:
        module_info = vk.VkShaderModuleCreateInfo(codeSize=len(recipe.code), pCode=recipe.code)
        module = api.create("VkShaderModule", lib.vkCreateShaderModule, self._device, module_info)
        values = ffi.new("uint32_t[]", [value for _, value in recipe.constants])
        entries = ffi.new("VkSpecializationMapEntry[]", [(c[0], 4 * i, 4) for i, c in enumerate(recipe.constants)])
        constants = ffi.new("VkSpecializationInfo*", (len(entries), entries, 4 * len(values), values))
        stage = vk.VkPipelineShaderStageCreateInfo(stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main")
        stage.pSpecializationInfo = constants
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=recipe.subgroup_size)
        if recipe.subgroup_size:
            stage.pNext = ffi.addressof(size)
            stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
        pipeline = ffi.new("VkPipeline*")
        result = lib.vkCreateComputePipelines(self._device, self._cache, 1, ffi.addressof(info), ffi.NULL, pipeline)
        lib.vkDestroyShaderModule(self._device, module, ffi.NULL)
        self._validate()
        api.check(result, "vkCreateComputePipelines")
        return pipeline[0]
