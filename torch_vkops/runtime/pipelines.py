"""Creates compute pipelines, keeps the most recently used, and saves the driver's pipeline cache to disk.

A driver may take half a second for a pipeline, but works on many at once. So a launch can be queued while a background
thread creates its pipeline, which is first needed when the launch is recorded into a command buffer. A thread that
needs a pipeline creates it itself if no background thread has started on it, or if that one has failed.

Every command that binds a pipeline holds its `Pipeline`. The driver's object is destroyed only after that has been
freed and the device has finished the work queued by then, so no command can run with a destroyed pipeline.
"""

import contextlib
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops import config, runtime
from torch_vkops.errors import AllocationError, VulkanError
from torch_vkops.runtime import api, disk, families
from torch_vkops.runtime.adapters import Adapter, Recipe
from torch_vkops.runtime.commands import Pipeline
from torch_vkops.runtime.stream import CommandStream

_KEPT, _KEPT_IN_SOFTWARE = 512, 128  # a model needs a few dozen, and lavapipe takes 1 to 3 MiB for each
_SIZE_CHECK_EVERY = 64  # pipelines between checks of the cache's size, for which a driver may serialize all of it
_CORES = os.cpu_count() or 1
# The driver compiles without holding the GIL. With one thread a core, the last few pipelines would leave most idle.
_THREADS = 2 * _CORES
_EARLY_THREADS = min(8, max(1, _CORES // 2))  # those that may work on pipelines that no call has needed yet
_NEEDED = -1  # the place in the queue of a pipeline that a call needs
# How long to wait for a background thread. A finalizer may have interrupted it, and be waiting for the waiter's lock.
_PATIENCE_SECONDS, _POLL_SECONDS = 5.0, 0.0005
_HEADER_BYTES = 32  # a VkPipelineCacheHeaderVersionOne, which names the vendor, the device and the driver's build


def create(device: api.Handle, layout: api.Handle, cache: api.Handle, recipe: Recipe, flags: int = 0) -> api.Handle:
    """Has the driver compile a pipeline. `flags` are further VkPipelineCreateFlags."""
    module_info = vk.VkShaderModuleCreateInfo(codeSize=len(recipe.code), pCode=recipe.code)
    module = api.create("VkShaderModule", lib.vkCreateShaderModule, device, module_info)
    values = ffi.new("uint32_t[]", [value for _, value in recipe.constants])
    entries = ffi.new("VkSpecializationMapEntry[]", [(c[0], 4 * i, 4) for i, c in enumerate(recipe.constants)])
    constants = ffi.new("VkSpecializationInfo*", (len(entries), entries, 4 * len(values), values))
    stage = vk.VkPipelineShaderStageCreateInfo(stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main")
    stage.pSpecializationInfo = constants
    size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=recipe.subgroup_size)
    if recipe.subgroup_size:
        stage.pNext = ffi.addressof(size)
        stage.flags = lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
    splittable = lib.VK_PIPELINE_CREATE_DISPATCH_BASE_BIT
    info = vk.VkComputePipelineCreateInfo(flags=flags | splittable, stage=stage, layout=layout)
    pipeline = ffi.new("VkPipeline*")
    result = lib.vkCreateComputePipelines(device, cache, 1, ffi.addressof(info), ffi.NULL, pipeline)
    lib.vkDestroyShaderModule(device, module, ffi.NULL)
    api.check(result, "vkCreateComputePipelines")
    return pipeline[0]


class Pipelines:
    """The device's pipelines, by `Recipe`.

    Thread-safe without a lock: drivers lock their own cache, and at worst a race creates a pipeline twice.
    """

    def __init__(
        self, device: api.Handle, adapter: Adapter, stream: CommandStream, validate: Callable[[], None]
    ) -> None:
        self._device, self._stream, self._validate = device, stream, validate
        push = vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=adapter.limits.push_bytes)
        layout_info = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[push])
        self.layout = api.create("VkPipelineLayout", lib.vkCreatePipelineLayout, device, layout_info)
        self._most = _KEPT_IN_SOFTWARE if adapter.limits.software else _KEPT
        self._kept: dict[Recipe, Pipeline] = {}  # least recently used first
        self._alive: weakref.WeakValueDictionary[Recipe, Pipeline] = weakref.WeakValueDictionary()
        self._dead: deque[tuple[int, Callable[..., None], api.Handle]] = deque()
        self._made = 0
        self._queued: dict[Pipeline, int] = {}  # for the background threads, which take the lowest number first
        self._started: dict[Pipeline, int] = {}  # the background thread that is working on each
        self._early: deque[Pipeline] = deque(maxlen=self._most // 2)  # apart from `_kept`, so that they evict none
        self._threads: list[threading.Thread] = []
        self._path = disk.locate(f"pipelines-{adapter.cache_id}.bin")
        self._cache, self._stored_bytes = self._load()
        self._cache_races = adapter.driver_id == families.MOLTENVK
        self._cache_users: dict[bytes, object] = {}  # the shaders that are being compiled with the cache
        self.holders: set[Callable[[set[Pipeline]], None]] = set()  # each tells another cache what has been evicted
        self.seconds = 0.0  # total time that calls have spent creating pipelines or waiting for them
        # Whether `request` returns at once. A software driver does most of its compiling at the first launch anyway.
        self.runs_ahead = config.run_ahead(default=not adapter.limits.software)

    def get(self, recipe: Recipe, shader: str = "") -> Pipeline:
        """Returns the pipeline for `recipe`, which may not have been created yet, and marks it as recently used."""
        pipeline = self._find(recipe)
        pipeline.shader = shader or pipeline.shader
        self._kept.pop(recipe, None)
        self._kept[recipe] = pipeline
        return pipeline

    def prepare(self, recipes: Iterable[Recipe], advance: Callable[[], None] = lambda: None) -> None:
        """Creates any missing pipelines in parallel, calling `advance` once per distinct recipe."""
        wanted = self._get_all(recipes)
        self._enqueue(dict.fromkeys([each for each in wanted if each.handle is None][1:], _NEEDED), _THREADS)
        for pipeline in wanted:
            if pipeline.handle is None:
                try:
                    api.retrying(self._await_or_create, pipeline)
                finally:
                    self._validate()
            advance()

    def request(self, recipes: Iterable[Recipe]) -> None:
        """Starts to create the pipelines of launches that are about to be queued, and has the stream hold those back.

        Unless `runs_ahead` is set, this waits for them, as `prepare` does.
        """
        if not self.runs_ahead:
            self.prepare(recipes)
        elif missing := [pipeline for pipeline in self._get_all(recipes) if pipeline.handle is None]:
            self._stream.awaited.update(missing)
            self._enqueue(dict.fromkeys(missing, _NEEDED), _THREADS)

    def prepare_in_background(self, recipes: Mapping[Recipe, int]) -> None:
        """Starts to create pipelines that may be needed later, in the order of their numbers, and returns at once."""
        new = {self._find(recipe): order for recipe, order in recipes.items() if recipe not in self._alive}
        self._enqueue(new, _EARLY_THREADS)

    def _find(self, recipe: Recipe) -> Pipeline:
        return self._alive.get(recipe) or self._alive.setdefault(recipe, Pipeline(recipe, self._finish))

    def _get_all(self, recipes: Iterable[Recipe]) -> list[Pipeline]:
        """Returns the pipeline of each distinct recipe, after making room for any that are missing."""
        wanted = {recipe: self._find(recipe) for recipe in recipes}
        if any(pipeline.handle is None for pipeline in wanted.values()):
            self._make_room(set(wanted))
        return [self.get(recipe) for recipe in wanted]

    def _enqueue(self, pipelines: Mapping[Pipeline, int], most_threads: int) -> None:
        """Hands pipelines to the background threads.

        The threads are daemons, so at exit the process waits only for the pipelines that they have started.
        """
        if not pipelines:
            return
        self._queued.update(pipelines)
        self._threads = threads = [thread for thread in self._threads if thread.is_alive()]
        with contextlib.suppress(RuntimeError):  # no new threads at exit, or past the system's limit
            for _ in range(min(len(pipelines), most_threads - len(threads))):
                threads.append(threading.Thread(None, self._create_queued, runtime.BACKGROUND_THREAD, daemon=True))
                threads[-1].start()

    def _create_queued(self) -> None:
        """Runs a background thread until the queue has nothing for it, the process exits or the device is lost.

        A failure is left for the thread that needs the pipeline, which tries again and raises.
        """
        thread = threading.get_ident()
        with contextlib.suppress(VulkanError):
            while runtime.opened():
                queued = {each: order for each, order in self._queued.copy().items() if each not in self._started}
                pipeline = min(queued, key=queued.__getitem__, default=None)
                if pipeline is None or (queued[pipeline] != _NEEDED and len(self._started) >= _EARLY_THREADS):
                    return
                if self._started.setdefault(pipeline, thread) != thread:
                    continue
                try:
                    if self._queued.pop(pipeline, None) is not None:
                        with contextlib.suppress(VulkanError):
                            self._create_once(pipeline)
                    if queued[pipeline] != _NEEDED:
                        self._early.append(pipeline)
                finally:
                    del self._started[pipeline]

    def _finish(self, pipeline: Pipeline) -> api.Handle:
        """Returns the handle for a launch that is being recorded. If this raises, the whole batch stays queued."""
        try:
            self._await_or_create(pipeline)
        except AllocationError:
            raise
        except VulkanError as error:
            runtime.opened()  # raises if the device is lost
            raise VulkanError(
                f"an earlier call needs a pipeline of the shader {pipeline.shader}, but {error}. The work queued with "
                "it and after it cannot run. With VKOPS_RUN_AHEAD=0 that call raises, and the device stays usable."
            ) from error
        return pipeline.handle

    def _await_or_create(self, pipeline: Pipeline) -> None:
        """Waits for any background thread that has started on `pipeline`, and creates it if it is still missing.

        It polls, since Ctrl-C could leave the lock of an event held.
        """
        self._queued.pop(pipeline, None)
        start = time.perf_counter()
        while runtime.opened() and pipeline in self._started and time.perf_counter() < start + _PATIENCE_SECONDS:
            time.sleep(_POLL_SECONDS)
        self._create_once(pipeline)
        self.seconds += time.perf_counter() - start

    def _create_once(self, pipeline: Pipeline) -> None:
        try:
            if pipeline.handle is None:
                handle = self._create(pipeline.recipe)
                if pipeline.handle is None:  # or else it has lost a race, and a command buffer may hold the winner
                    pipeline.handle = handle
        finally:
            self._stream.awaited.discard(pipeline)

    def save(self) -> None:
        """Writes the driver's cache to disk if it has changed. A cache over the size limit is saved as empty."""
        cache = self._cache
        if self._made and (size := self._size(cache)) != self._stored_bytes:
            data = self._data(cache, size) if size <= disk.MAX_BYTES else b""
            disk.write(self._path, data)
            self._stored_bytes = len(data)

    def _make_room(self, wanted: set[Recipe]) -> None:
        """Evicts old pipelines if `wanted` would exceed the limit, and destroys those no longer in use.

        It evicts down to half the limit, because the caches in `holders` are searched at each eviction.
        """
        kept = list(self._kept)
        if len(wanted.union(kept)) > self._most:
            oldest = [recipe for recipe in kept if recipe not in wanted][: max(0, len(kept) - self._most // 2)]
            evicted = set(filter(None, [self._kept.pop(recipe, None) for recipe in oldest]))
            for forget in list(self.holders):
                forget(evicted)
            evicted.clear()
        with contextlib.suppress(IndexError):
            while self._stream.has_finished((dead := self._dead.popleft())[0]):
                dead[1](self._device, dead[2], ffi.NULL)
            self._dead.appendleft(dead)

    def _owning(self, handle: api.Handle, destroy: Callable[..., None]) -> api.Handle:
        """Wraps a handle so that freeing the wrapper schedules `destroy`, which `_make_room` later calls."""
        # The garbage collector can free a handle anywhere, even in a forked child, so the callback only queues it.
        return ffi.gc(handle, lambda raw: self._dead.append((self._stream.epoch, destroy, raw)))

    def _load(self) -> tuple[api.Handle, int]:
        """Creates the driver's cache from the file on disk, and returns it with the number of bytes loaded.

        Drivers have crashed on another driver's data, so the file must start with the header that this driver writes.
        """
        empty, stored = self._new_cache(b""), disk.read(self._path)
        header = self._data(empty, self._size(empty))[:_HEADER_BYTES]
        if len(header) == _HEADER_BYTES and stored.startswith(header):
            with contextlib.suppress(VulkanError):
                return self._new_cache(stored), len(stored)
        return empty, 0

    def _new_cache(self, data: bytes) -> api.Handle:
        info, initial = vk.VkPipelineCacheCreateInfo(), ffi.from_buffer(data)
        info.initialDataSize, info.pInitialData = len(initial), initial
        cache = api.create("VkPipelineCache", lib.vkCreatePipelineCache, self._device, info)
        return self._owning(cache, lib.vkDestroyPipelineCache)

    def _size(self, cache: api.Handle) -> int:
        size = ffi.new("size_t*")
        return 0 if lib.vkGetPipelineCacheData(self._device, cache, size, ffi.NULL) else size[0]

    def _data(self, cache: api.Handle, most: int) -> bytes:
        """Serializes a cache into at most `most` bytes. The driver returns a valid cache even if not all fits."""
        size, data = ffi.new("size_t*", most), ffi.new("char[]", most)
        failed = lib.vkGetPipelineCacheData(self._device, cache, size, data) < 0
        return b"" if failed else ffi.buffer(data, size[0])[:]

    @contextlib.contextmanager
    def _cache_for(self, code: bytes) -> Iterator[api.Handle]:
        """Lends the driver's cache for creating a pipeline of this shader, or no cache if that would be unsafe.

        MoltenVK's cache has one library for each shader, whose map of specializations has no lock. So only one thread
        at a time gets the cache for a shader. The others do not wait: without it, each module has its own library.
        """
        user = object()
        try:
            safe = not self._cache_races or self._cache_users.setdefault(code, user) is user
            yield self._cache if safe else ffi.NULL
        finally:
            if self._cache_users.get(code) is user:
                del self._cache_users[code]

    def _create(self, recipe: Recipe) -> api.Handle:
        self._made += 1
        if self._made % _SIZE_CHECK_EVERY == 0 and self._size(self._cache) > disk.MAX_BYTES:
            self._cache = self._new_cache(b"")
        with self._cache_for(recipe.code) as cache:
            return self._owning(create(self._device, self.layout, cache, recipe), lib.vkDestroyPipeline)
