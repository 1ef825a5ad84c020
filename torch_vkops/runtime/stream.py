"""The asynchronous command stream: records launches, places barriers and submits in batches.

Commands between two barriers share an *epoch* and may overlap. A launch starts a new epoch only if it
touches a buffer that this epoch wrote, or writes one that this epoch read. A batch signals a timeline
semaphore with its last epoch, so an epoch also tells the host how long to wait.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.errors import VulkanError
from torch_vkops.runtime import api
from torch_vkops.runtime.allocator import Buffer

_BATCH_LAUNCHES = 32
_BATCH_BYTES = 64 << 20  # this much traffic takes longer than a submit, so the device should start on it
_MAX_IN_FLIGHT = 64
_SPIN_SECONDS = 300e-6  # sleeping in the driver adds about 30 microseconds to a wait
_WAIT_SLICE_NS = 100_000_000  # Python sees Ctrl-C between slices

_COMPUTE = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_DEVICE_STAGES = _COMPUTE | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_SHADER_ACCESS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT
_TRANSFER_ACCESS = vk.VK_ACCESS_TRANSFER_READ_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_BETWEEN_LAUNCHES = vk.VkMemoryBarrier(srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT, dstAccessMask=_SHADER_ACCESS)
_BETWEEN_ANYTHING = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT,
    dstAccessMask=_SHADER_ACCESS | _TRANSFER_ACCESS | vk.VK_ACCESS_HOST_READ_BIT | vk.VK_ACCESS_HOST_WRITE_BIT,
)
_NO_OTHERS = (0, ffi.NULL, 0, ffi.NULL)
LAUNCH_BARRIER = (_COMPUTE, _COMPUTE, 0, 1, ffi.addressof(_BETWEEN_LAUNCHES), *_NO_OTHERS)
_ALL_STAGES = _DEVICE_STAGES | vk.VK_PIPELINE_STAGE_HOST_BIT
_FULL_BARRIER = (_DEVICE_STAGES, _ALL_STAGES, 0, 1, ffi.addressof(_BETWEEN_ANYTHING), *_NO_OTHERS)
_BEGIN = vk.VkCommandBufferBeginInfo(flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_BIND_POINT, _STAGE = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
_bind, _push, _dispatch = lib.vkCmdBindPipeline, lib.vkCmdPushConstants, lib.vkCmdDispatch
_barrier = lib.vkCmdPipelineBarrier


class Stream:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, device: api.Handle, family: int, layout: api.Handle, validate: Callable[[], None]) -> None:
        self._device, self._layout, self._validate = device, layout, validate
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, queue)
        self._queue = queue[0]
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool_info = vk.VkCommandPoolCreateInfo(flags=resettable, queueFamilyIndex=family)
        self._pool = api.create("VkCommandPool", lib.vkCreateCommandPool, device, pool_info)
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        semaphore_info = vk.VkSemaphoreCreateInfo(pNext=timeline)
        self._semaphore = api.create("VkSemaphore", lib.vkCreateSemaphore, device, semaphore_info)
        self._signal = vk.VkTimelineSemaphoreSubmitInfo(pSignalSemaphoreValues=[0])
        self._submit = vk.VkSubmitInfo(
            pNext=self._signal, pCommandBuffers=[ffi.NULL], pSignalSemaphores=[self._semaphore]
        )
        self._await = vk.VkSemaphoreWaitInfo(pSemaphores=[self._semaphore], pValues=[0])
        self._counter = ffi.new("uint64_t*")
        self._region = ffi.new("VkBufferCopy*")
        self._open: api.Handle | None = None
        self._bound: api.Handle | None = None  # the open command buffer's pipeline
        # A batch that is being submitted: its last epoch, its commands, and the results of the calls so far.
        self._closed: tuple[int, api.Handle, list[int]] | None = None
        self._in_flight: deque[tuple[int, api.Handle]] = deque()
        self._launches = self._bytes = self._submitted = self._finished = 0
        self._failure = ""
        self.epoch = 1
        self.submits = self.barriers = 0
        self.held = False  # while set, only `flush` and `wait` submit

    def commands(self) -> api.Handle:
        """The command buffer being recorded."""
        if self._open is None:
            if self._failure:
                raise VulkanError(self._failure)
            self.flush()
            commands = self._idle_commands()
            api.check(lib.vkBeginCommandBuffer(commands, ffi.addressof(_BEGIN)), "vkBeginCommandBuffer")
            self._bound, self._open = None, commands
        return self._open

    def order(self, buffers: Sequence[Buffer], reads: Sequence[int], writes: Sequence[int]) -> api.Handle:
        """Notes the accesses of the next command, after a barrier if they need one. Returns the command buffer."""
        commands = self._open or self.commands()
        epoch = self.epoch
        for index in reads:
            if buffers[index].written == epoch:
                self.barrier()
                break
        else:
            for index in writes:
                if buffers[index].used == epoch:
                    self.barrier()
                    break
        epoch = self.epoch
        for index in reads:
            buffers[index].used = epoch
        for index in writes:
            buffer = buffers[index]
            buffer.used = buffer.written = epoch
            buffer.version += 1
            buffer.packed = None
        return commands

    def launch(
        self,
        pipeline: api.Handle,
        arguments: bytes,
        groups: tuple[int, int],
        buffers: Sequence[Buffer],
        reads: Sequence[int],
        writes: Sequence[int],
    ) -> None:
        """`reads` and `writes` are indices into `buffers`."""
        commands = self.order(buffers, reads, writes)
        if pipeline is not self._bound:
            self._bound = None  # in case of an interrupt
            _bind(commands, _BIND_POINT, pipeline)
            self._bound = pipeline
        _push(commands, self._layout, _STAGE, 0, len(arguments), arguments)
        _dispatch(commands, groups[0], groups[1], 1)
        self._launches += 1

    def execute(self, recorded: api.Handle) -> None:
        """Runs a secondary command buffer. The caller places the barriers around it, and calls `note`."""
        self._bound = None
        lib.vkCmdExecuteCommands(self.commands(), 1, [recorded])

    def note(self, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        """For commands up to now that did not go through `order`."""
        epoch = self.epoch
        for buffer in reads:
            buffer.used = epoch
        for buffer in writes:
            buffer.used = buffer.written = epoch
            buffer.version += 1
            buffer.packed = None

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, nbytes: int) -> None:
        """A transfer. It has a full barrier on each side, which lets launches use the cheaper kind."""
        self.barrier(full=True)
        region = self._region
        region.srcOffset, region.dstOffset = source.offset + source_offset, target.offset + target_offset
        region.size = nbytes
        source.used = target.used = target.written = self.epoch
        target.version += 1
        target.packed = None
        lib.vkCmdCopyBuffer(self._open, source.block.handle, target.block.handle, 1, region)
        self.barrier(full=True)
        self._launches += 1

    def barrier(self, full: bool = False) -> None:
        _barrier(self._open or self.commands(), *(_FULL_BARRIER if full else LAUNCH_BARRIER))
        self.epoch += 1
        self.barriers += 1

    def recorded(self, nbytes: int) -> None:
        """Ends an operation that moves about `nbytes`, and submits if the batch is now worth it."""
        self._bytes += nbytes
        if (self._launches >= _BATCH_LAUNCHES or self._bytes >= _BATCH_BYTES) and not self.held:
            self.flush()

    def flush(self) -> None:
        """Submits the open batch. If Ctrl-C interrupts that, the next use of the stream finishes it."""
        if self._open is not None:
            last = self.epoch
            self.barrier(full=True)
            self._closed, self._open, self._launches, self._bytes = (last, self._open, []), None, 0, 0
        if self._closed is None:
            return
        last, commands, results = self._closed
        self._submit.pCommandBuffers[0] = commands
        self._signal.pSignalSemaphoreValues[0] = last
        # `extend` makes each call and notes its result in one step, which no signal handler can come between.
        if not results:
            results.extend(map(lib.vkEndCommandBuffer, [commands]))
        self._check(results[0], "vkEndCommandBuffer")
        if len(results) == 1:
            results.extend(map(lib.vkQueueSubmit, [self._queue], [1], [ffi.addressof(self._submit)], [ffi.NULL]))
        self._check(results[1], "vkQueueSubmit")
        self._submitted, self._closed = last, None
        self._in_flight.append((last, commands))
        self.submits += 1
        self._validate()

    def wait(self, epoch: int) -> None:
        """Returns when the commands of `epoch` have finished and the host can see their writes."""
        if epoch <= self._finished:
            return
        if self._failure:
            raise VulkanError(self._failure)
        if epoch > self._submitted:
            self.flush()
        epoch = min(epoch, self._submitted)
        deadline = time.perf_counter() + _SPIN_SECONDS
        while self._poll() < epoch:
            if time.perf_counter() > deadline:
                self._await.pValues[0] = epoch
                result = lib.vkWaitSemaphores(self._device, ffi.addressof(self._await), _WAIT_SLICE_NS)
                self._check(result, "vkWaitSemaphores")
        self._validate()

    def synchronize(self) -> None:
        self.wait(self.epoch)

    def _poll(self) -> int:
        self._check(lib.vkGetSemaphoreCounterValue(self._device, self._semaphore, self._counter), "waiting")
        self._finished = min(self._counter[0], self._submitted)
        return self._finished

    def _idle_commands(self) -> api.Handle:
        if len(self._in_flight) >= _MAX_IN_FLIGHT:
            self.wait(self._in_flight[0][0])
        if self._in_flight and (self._in_flight[0][0] <= self._finished or self._in_flight[0][0] <= self._poll()):
            return self._in_flight.popleft()[1]
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        commands = ffi.new("VkCommandBuffer*")
        api.check(lib.vkAllocateCommandBuffers(self._device, ffi.addressof(info), commands), "allocating commands")
        return commands[0]

    def _check(self, result: int, call: str) -> None:
        """After a failed submit or wait nothing on the device can be trusted, so every later call fails too."""
        if result < 0:
            try:
                api.check(result, call)
            except VulkanError as error:
                self._failure = f"the Vulkan device is lost and its tensors with it ({error}); restart the process"
                self._open = None
                raise VulkanError(self._failure) from None
