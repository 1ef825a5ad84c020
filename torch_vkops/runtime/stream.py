"""The asynchronous command stream: collects launches, places barriers and submits in batches.

Commands between two barriers share an *epoch* and may overlap. A launch starts a new epoch only if it
touches a buffer that this epoch wrote, or writes one that this epoch read. A batch's number is its last epoch,
so an epoch also tells the host how long to wait.
"""

from collections.abc import Callable, Sequence

from torch_vkops.errors import VulkanError
from torch_vkops.runtime import commands
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.runtime.commands import FULL_BARRIER, LAUNCH_BARRIER, Command
from torch_vkops.runtime.queue import Queue

_BATCH_COMMANDS = 64
# This much traffic takes longer than a submit, so an idle device should start on it. A busy one can wait for more.
_FIRST_BATCH_BYTES, _LARGEST_BATCH_BYTES = 64 << 20, 1 << 30


class Stream:
    """Not thread-safe: the context's lock guards it."""

    def __init__(self, queue: Queue, validate: Callable[[], None]) -> None:
        self._queue, self._validate = queue, validate
        self._batch: list[Command] = []
        self._repeatable = True
        self._closed: tuple[list[Command], int, bool, list[int]] | None = None  # the arguments of a submit under way
        self._bytes, self._enough_bytes = 0, _FIRST_BATCH_BYTES
        self.epoch = 1
        self.submits = 0
        self.held = False  # while set, only `flush` and `wait` submit

    def launch(self, command: Command, buffers: Sequence[Buffer], reads: Sequence[int], writes: Sequence[int]) -> None:
        """`reads` and `writes` are indices into `buffers`."""
        epoch = self.epoch
        hazard = False
        for index in reads:
            if buffers[index].written == epoch:
                hazard = True
        for index in writes:
            if buffers[index].used == epoch:
                hazard = True
        if hazard:
            self._batch.append(LAUNCH_BARRIER)
            self.epoch = epoch = epoch + 1
        for index in reads:
            buffers[index].used = epoch
        for index in writes:
            buffer = buffers[index]
            buffer.used = buffer.written = epoch
            buffer.version += 1
            buffer.packed = None
        self._batch.append(command)

    def add(self, command: Command, repeatable: bool = False) -> None:
        """The caller places the barriers, and calls `note`. A `repeatable` command equals none made later
        for other Vulkan objects, even if those get the same handles.
        """
        self._repeatable &= repeatable
        self._batch.append(command)

    def note(self, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        """For commands up to now that did not go through `launch`."""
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
        self.note([source], [target])
        region = source.offset + source_offset, target.offset + target_offset, nbytes
        self.add((commands.copy, (source.block, target.block, *region)), repeatable=True)
        self.barrier(full=True)

    def barrier(self, full: bool = False) -> None:
        self._batch.append(FULL_BARRIER if full else LAUNCH_BARRIER)
        self.epoch += 1

    def recorded(self, nbytes: int) -> None:
        """Ends an operation that moves about `nbytes`, and submits if the batch is now worth it."""
        self._bytes += nbytes
        worth_it = len(self._batch) >= _BATCH_COMMANDS or self._bytes >= self._enough_bytes
        if (worth_it and not self.held) or self._queue.failure:
            self._enough_bytes = min(2 * self._enough_bytes, _LARGEST_BATCH_BYTES)
            self.flush()

    def flush(self) -> None:
        """Submits the open batch. If Ctrl-C interrupts that, the next flush finishes it."""
        if self._queue.failure:
            self._batch.clear()
            raise VulkanError(self._queue.failure)
        while self._closed or self._batch:
            if not self._closed:
                last = self.epoch
                self.barrier(full=True)
                self._closed, self._batch = (self._batch, last, self._repeatable, []), []
                self._repeatable, self._bytes = True, 0
            self._queue.submit(*self._closed)
            self._closed = None
            self.submits += 1
            self._validate()

    def wait(self, epoch: int) -> None:
        """Returns when the commands of `epoch` have finished and the host can see their writes."""
        queue = self._queue
        if epoch > queue.finished:
            if epoch > queue.submitted or queue.failure:
                self.flush()
            self._enough_bytes = _FIRST_BATCH_BYTES
            queue.wait(min(epoch, queue.submitted))

    def has_finished(self, epoch: int) -> bool:
        """As far as the host knows."""
        return epoch <= self._queue.finished

    def synchronize(self) -> None:
        self.wait(self.epoch)
