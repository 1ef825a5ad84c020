"""Submits batches of commands and waits for them. Each batch signals a timeline semaphore with its number.

A loop over a model produces identical batches, addresses included, so command buffers are cached by their commands. A
hit saves four driver calls per launch. Where a few launches are new, as in each step of a generation, the runs of
commands between those are cached instead.
"""

import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import vulkan as vk
from vulkan import ffi, lib

from torch_vkops.runtime import api, commands
from torch_vkops.runtime.commands import LAUNCH_BARRIER, Command, Launcher, Load
from torch_vkops.runtime.pacing import Pace

_BATCHES_KEPT = 256
_SHORTEST_RUN, _MOST_RUNS = 12, 32  # commands that are worth a command buffer, and command buffers in one submit
_LATELY = 4  # waits
_WAIT_SLICE_NS = 10_000_000  # between slices Python sees Ctrl-C, and `Pace` learns that a batch is still running
_LOST_COUNT = 2**64 - 1  # on device loss, some drivers return this semaphore value and report success


@dataclass(slots=True)
class _CommandBuffer:
    handle: api.Handle
    number: int = 0  # of the last batch that used it


@dataclass(slots=True)
class Batch:
    """The commands of one submit."""

    commands: list[Command]
    result: list[int]  # empty until it is submitted, and then holds vkQueueSubmit's result
    number: int = 0
    repeatable: bool = True  # whether its command buffer may be cached
    loads: Sequence[Load] = ()
    seconds: float = 0.0  # its estimated time
    made: float = 0.0  # when it was submitted, on the host's clock
    waits: int = 0  # how often the host had waited for the device before it

    def runs(self, sequence: Sequence[Command]) -> list[tuple[int, int]]:
        """Returns the start and the end of the commands for each command buffer, so that new launches stand apart.

        A launcher that has not been seen lately is new until the host next waits, as it does after each step.
        """
        count, waits, new = len(sequence), self.waits, []
        for index, (item, _) in enumerate(sequence):
            if type(item) is Launcher:
                if item.last_seen != waits:
                    item.new, item.last_seen = item.last_seen < waits - _LATELY, waits
                if item.new:
                    new.append(index)
        cuts, start = {0, count}, 0
        for end in (*new, count):
            if end - start >= _SHORTEST_RUN and len(cuts) < _MOST_RUNS:
                # The barriers beside a new launch come and go, so they count as new too.
                cuts.add(start + (start > 0 and sequence[start] is LAUNCH_BARRIER))
                cuts.add(end - (sequence[end - 1] is LAUNCH_BARRIER))
            start = end + 1
        return list(itertools.pairwise(sorted(cuts)))


def _ending_with_barrier(sequence: list[Command], start: int, end: int) -> Iterator[Command]:
    """Returns a run's commands. Every command buffer ends with a barrier, so none has to begin with one."""
    run = itertools.dropwhile(LAUNCH_BARRIER.__eq__, itertools.islice(sequence, start, end))
    return itertools.chain(run, (LAUNCH_BARRIER,)) if end < len(sequence) else run


class Queue:
    """The device's compute queue. `submitted` and `finished` are the numbers of the last batches in those states.

    Only `wait` and `poll` are thread-safe: hold the context's lock for the rest.
    """

    def __init__(
        self, device: api.Handle, family: int, pace: Pace, spin_seconds: float, validate: Callable[[], None]
    ) -> None:
        self._device, self._pace, self._spin_seconds, self._validate = device, pace, spin_seconds, validate
        queue = ffi.new("VkQueue*")
        lib.vkGetDeviceQueue(device, family, 0, queue)
        self._queue = queue[0]
        resettable = vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT
        pool_info = vk.VkCommandPoolCreateInfo(flags=resettable, queueFamilyIndex=family)
        self._pool = api.create("VkCommandPool", lib.vkCreateCommandPool, device, pool_info)
        timeline = vk.VkSemaphoreTypeCreateInfo(semaphoreType=vk.VK_SEMAPHORE_TYPE_TIMELINE)
        semaphore_info = vk.VkSemaphoreCreateInfo(pNext=timeline)
        self._semaphore = api.create("VkSemaphore", lib.vkCreateSemaphore, device, semaphore_info)
        self._no_wait = self._wait_info(0)
        self._signal = vk.VkTimelineSemaphoreSubmitInfo(pSignalSemaphoreValues=[0])
        self._submit = vk.VkSubmitInfo(
            pNext=self._signal, pCommandBuffers=[ffi.NULL] * _MOST_RUNS, pSignalSemaphores=[self._semaphore]
        )
        self._submit_arguments = [(self._queue, 1, ffi.addressof(self._submit), ffi.NULL)]
        self._kept: OrderedDict[tuple[Command, ...], _CommandBuffer] = OrderedDict()  # least recently used first
        self._spent: deque[_CommandBuffer] = deque()  # not cached, and free to record again once finished
        self.submitted = self.finished = 0
        self.synchronous = False  # whether `submit` waits for the batch to finish

    def make_room(self) -> None:
        """Waits until the queue is short enough for another submit."""
        if not self._pace.light and self.poll() < self.submitted:
            while number := self._pace.must_wait_for(self.finished):
                self.wait(number)

    def submit(self, batch: Batch) -> None:
        """Submits a batch exactly once, even if the call is interrupted and repeated, or is reentered."""
        while not batch.result:
            handles = self._handles(batch)
            call, count = itertools.starmap(lib.vkQueueSubmit, self._submit_arguments), len(handles)
            made = time.perf_counter()
            if not batch.result:
                batch.made = made
                self._submit.pCommandBuffers[0:count], self._submit.commandBufferCount = handles, count
                self._signal.pSignalSemaphoreValues[0] = batch.number
                # `extend` makes the call and stores its result in one step, which no signal handler can interrupt.
                batch.result.extend(call)
        if batch.result[0] < 0:
            api.check(batch.result.pop(), "vkQueueSubmit", vital=True)  # an out-of-memory failure can be retried
        batch.commands.clear()  # if this call interrupted another `submit`, that one must stop recording them
        if batch.number > self.submitted:
            self.submitted = batch.number
            self._pace.submitted(batch.number, batch.made, batch.seconds, batch.loads, whole=batch.repeatable)
        if self.synchronous:
            self.wait(batch.number)

    def wait(self, number: int) -> None:
        """Waits for a submitted batch to finish, spinning at first and then sleeping."""
        if number <= self.finished:
            return
        unfinished_at, deadline = 0.0, time.perf_counter() + self._spin_seconds
        while True:
            now = time.perf_counter()
            if self.poll(number, unfinished_at) >= number:
                break
            unfinished_at = now
            if now > deadline:
                self._sleep(self._wait_info(number), _WAIT_SLICE_NS)
        self._validate()

    def release(self) -> None:
        """Frees the command buffers that the device has finished with."""
        kept, self._kept = self._kept, OrderedDict()
        spent, self._spent = self._spent, deque()
        for buffer in (*spent, *kept.values()):
            if buffer.number <= self.finished:
                self._free(buffer)
            else:
                self._spent.append(buffer)

    def _handles(self, batch: Batch) -> list[api.Handle]:
        """Returns the command buffers that hold the batch's commands."""
        # Before Python 3.12, `tuple(commands)` would read freed memory if a finalizer submitted the batch meanwhile.
        key = (*batch.commands,) if batch.repeatable else ()
        if (found := self._kept.pop(key, None)) or not key:
            return [self._recorded(batch, key, found, 0, len(batch.commands)).handle]
        runs = [(key[start:end], start, end) for start, end in batch.runs(key)]
        return [self._recorded(batch, run, self._kept.pop(run, None), start, end).handle for run, start, end in runs]

    def _recorded(
        self, batch: Batch, key: tuple[Command, ...], buffer: _CommandBuffer | None, start: int, end: int
    ) -> _CommandBuffer:
        """Returns a command buffer that holds a run of the batch's commands. `buffer` is the cached one, if any."""
        if buffer is None:
            buffer = self._idle()
            try:
                commands.record(buffer.handle, _ending_with_barrier(batch.commands, start, end))
            except BaseException:
                self._free(buffer)
                raise
        buffer.number = max(buffer.number, batch.number)
        if batch.result or not key:
            self._spent.append(buffer)
            return buffer
        self._kept[key] = buffer
        if len(self._kept) > _BATCHES_KEPT:
            self._spent.append(self._kept.popitem(last=False)[1])
        return buffer

    def _idle(self) -> _CommandBuffer:
        """Returns a command buffer that is free to record into."""
        if self._spent and self._spent[0].number > self.finished:
            self.poll()
        if self._spent and self._spent[0].number <= self.finished:
            return self._spent.popleft()
        return _CommandBuffer(commands.allocate(self._device, self._pool, vk.VK_COMMAND_BUFFER_LEVEL_PRIMARY))

    def _free(self, buffer: _CommandBuffer) -> None:
        lib.vkFreeCommandBuffers(self._device, self._pool, 1, [buffer.handle])

    def _wait_info(self, number: int) -> Any:
        return vk.VkSemaphoreWaitInfo(pSemaphores=[self._semaphore], pValues=[number])

    def _sleep(self, info: Any, nanoseconds: int) -> None:
        if (result := lib.vkWaitSemaphores(self._device, ffi.addressof(info), nanoseconds)) < 0:
            api.check(result, "vkWaitSemaphores", vital=True)

    def poll(self, awaited: int = 0, unfinished_at: float = 0.0) -> int:
        """Asks the device for the number of the last finished batch, and returns it.

        `unfinished_at` is a time at which batch `awaited` was still running, which helps `Pace` to learn costs.
        """
        counter = ffi.new("uint64_t*")  # per call: the validation layer learns the value only when the call returns
        result = lib.vkGetSemaphoreCounterValue(self._device, self._semaphore, counter)
        if result < 0 or counter[0] == _LOST_COUNT:
            api.check(result or vk.VK_ERROR_DEVICE_LOST, "vkGetSemaphoreCounterValue", vital=True)
        finished = min(counter[0], self.submitted)
        if finished > self.finished:
            self._sleep(self._no_wait, 0)  # a device reset signals every semaphore, and Mesa reports it only to a wait
            if finished > self.finished:
                self.finished = finished
                self._pace.finished(finished, unfinished_at if awaited <= finished else 0.0)
        return self.finished
