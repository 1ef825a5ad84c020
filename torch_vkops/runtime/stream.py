"""The asynchronous command stream, which collects launches, places barriers and submits in batches.

Commands between two barriers share an *epoch* and may overlap. A launch starts a new epoch only if it touches a buffer
that this epoch wrote, or writes one that this epoch read. A batch's number is its last epoch, so an epoch also tells
the host which batch to wait for. A batch that would run too long is submitted in parts, which take their numbers from a
gap left before its first epoch.

A signal handler or a finalizer may raise, or run operators, at any call, loop or creation of a container. So lines that
must run together have none of those between them, and buffers are marked with the epoch before their commands are
added, and again afterwards if the epoch has changed.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from torch_vkops import errors
from torch_vkops.runtime import api, commands, pacing
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.runtime.commands import FULL_BARRIER, LAUNCH_BARRIER, Command, Load, Pipeline
from torch_vkops.runtime.queue import Batch, Queue

# A batch is submitted after this many operations, or the device would start on a model's last ones too late. If they
# move few bytes it will be quick, so there may be more.
_BATCH_OPERATIONS, _QUICK_BATCH_OPERATIONS, _QUICK_BATCH_BYTES = 32, 128, 4 << 20
_BATCH_SECONDS = pacing.SUBMIT_SECONDS / 2  # so that the last operation added seldom makes a batch too long
# While its pipelines are being created, a batch may grow to this, so that the calls that follow can ask for theirs. It
# is enough for one call of a large model, at the cautious costs of shaders that have not run yet.
_AHEAD_OPERATIONS, _AHEAD_SECONDS = 4096, 20.0
# Numbers left free between batches, enough for weeks of parts. Multiplied by the most batches in flight, it stays
# below 2^31, the most by which a timeline semaphore's pending values may be ahead of its current one.
_GAP = 1 << 24
# A batch is submitted once it moves this many bytes. The first amount takes longer than a submit does, so an idle
# device should start on it. The threshold doubles, up to the second amount, until the host next waits.
_FIRST_BATCH_BYTES, _LARGEST_BATCH_BYTES = 64 << 20, 1 << 30
_LAUNCH_BARRIER, _FULL_BARRIER = (LAUNCH_BARRIER,), (FULL_BARRIER,)  # for `+=`, which unlike `append` is not a call


class CommandStream:
    """Collects commands into batches and submits them to the queue.

    Hold `lock` for every method except `wait`, `synchronize`, `has_finished`, `query` and `destroy_later`.
    """

    BARRIER = LAUNCH_BARRIER

    def __init__(self, queue: Queue, compute_units: int, validate: Callable[[], None]) -> None:
        self._queue, self._compute_units, self._validate = queue, compute_units, validate
        self.lock = threading.RLock()
        self._batch: list[Command] = []  # the open batch
        self._repeatable = True
        self._closed: Batch | None = None  # a closed batch, or what is left of one after `_next`
        self._next: Batch | None = None  # the batch being submitted, kept until that has succeeded
        self._seconds, self._operations = 0.0, 0
        self._bytes, self._enough_bytes = 0, _FIRST_BATCH_BYTES
        self._waits = 0
        self._dead: deque[tuple[int, Callable[[], None]]] = deque()
        self.epoch = _GAP
        self.submits = 0
        self.held = False  # while set, only `flush` and `wait` submit
        self.awaited: set[Pipeline] = set()  # being created for the open batch; `Pipelines` updates it, with no lock

    def launch(self, command: Command, buffers: Sequence[Buffer], reads: Sequence[int], writes: Sequence[int]) -> None:
        """Adds a launch, after a barrier if it conflicts with the current epoch's commands.

        `reads` and `writes` are indices into `buffers`.
        """
        epoch = self.epoch
        hazard = False
        for index in reads:
            if buffers[index].written == epoch:
                hazard = True
        for index in writes:
            if buffers[index].span.used == epoch:
                hazard = True
        if hazard:
            self._batch += _LAUNCH_BARRIER
            self.epoch = epoch = self.epoch + 1
        for index in reads:
            buffers[index].span.used = epoch
        for index in writes:
            buffer = buffers[index]
            buffer.span.used = buffer.written = epoch
            buffer.packed = buffer.token = None
        self._batch.append(command)
        if self.epoch != epoch:
            self._mark([buffers[index] for index in reads], [buffers[index] for index in writes])

    def add(self, command: Command) -> None:
        """Adds a command that touches no buffer.

        The batch's command buffer is then not cached, because the command's Vulkan objects may not outlive the batch.
        """
        self._repeatable = False
        self._batch.append(command)

    def extend(self, sequence: Sequence[Command], reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        """Adds all of `sequence` atomically. The sequence must contain its own barriers, and begin with one."""
        epoch = self.epoch
        self._mark(reads, writes)
        self._batch += sequence
        if self.epoch != epoch:
            self._mark(reads, writes)

    def copy(self, source: Buffer, source_offset: int, target: Buffer, target_offset: int, nbytes: int) -> None:
        """Adds a buffer copy. It has a full barrier on each side, so that launches can use cheaper barriers."""
        region = source.offset + source_offset, target.offset + target_offset, nbytes
        sequence = (commands.copy, (source.block, target.block, *region)), FULL_BARRIER
        target.packed = target.token = None
        self._batch += _FULL_BARRIER
        self.epoch += 1
        source.span.used = target.span.used = target.written = self.epoch
        self._batch += sequence
        self.epoch += 1

    def barrier(self) -> None:
        self._batch += _LAUNCH_BARRIER
        self.epoch += 1

    def recorded(self, nbytes: int, load: Load = ()) -> None:
        """Counts an operation's traffic and load, and submits the batch if it is now large enough.

        A submit would wait for the `awaited` pipelines, so while there are any it takes a much larger batch.
        """
        self._bytes += nbytes
        self._operations = operations = self._operations + 1
        for cost, work in load:
            self._seconds += cost.seconds * work
        most = _QUICK_BATCH_OPERATIONS if self._bytes < _QUICK_BATCH_BYTES else _BATCH_OPERATIONS
        if operations >= most or self._bytes >= self._enough_bytes or self._seconds >= _BATCH_SECONDS:
            if self.awaited and operations < _AHEAD_OPERATIONS and self._seconds < _AHEAD_SECONDS:
                return
            self._enough_bytes = min(2 * self._enough_bytes, _LARGEST_BATCH_BYTES)
            self.start()

    def start(self) -> None:
        """Submits the open batch, unless `held` is set.

        Running out of memory is ignored here: the work stays queued, and whoever waits for it gets the error.
        """
        if not self.held:
            try:  # noqa: SIM105 (contextlib.suppress is slower)
                self.flush()
            except errors.OutOfMemoryError:
                pass

    def flush(self) -> None:
        """Submits the open batch, waiting for its pipelines and while the queue is full.

        The next flush resumes one that was interrupted or has failed.
        """
        if self.awaited:
            self.awaited.clear()
        epoch = self.epoch
        while self._next or self._closed or (self._batch and self._queue.submitted < epoch):
            new = Batch([], [])
            if self._batch and not self._closed and not self._next:
                new.number, new.repeatable, new.waits = self.epoch, self._repeatable, self._waits
                self._batch += _FULL_BARRIER
                self.epoch += _GAP
                self._closed, new.commands, self._batch = new, self._batch, new.commands
                self._repeatable, self._bytes, self._seconds, self._operations = True, 0, 0.0, 0
            if (closed := self._closed) and not self._next:
                if self._queue.finished < self._queue.submitted:
                    api.retrying(self._queue.make_room)
                first, rest = self._cut(closed)
                if self._closed is closed and not self._next:
                    self._next, self._closed = first, rest
            if batch := self._next:
                api.retrying(self._queue.submit, batch)
                if self._next is batch:
                    self._next = None
                    self.submits += 1
                self._validate()

    def _cut(self, batch: Batch) -> tuple[Batch, Batch | None]:
        """Returns the part of `batch` to submit now, with its time estimated, and the rest if there is any."""
        loads = commands.loads_of(batch.commands)
        seconds = pacing.seconds_of(loads)
        if seconds <= pacing.SUBMIT_SECONDS:
            batch.loads, batch.seconds = loads, seconds
            return batch, None
        first, rest = pacing.cut(batch.commands, self._compute_units)
        loads, number = commands.loads_of(first), self._queue.submitted + 1 if rest else batch.number
        part = Batch(first, [], number, False, loads, pacing.seconds_of(loads))
        return part, Batch(rest, [], batch.number, False) if rest else None

    def wait(self, epoch: int) -> None:
        """Waits until the commands of `epoch` have finished and the host can see their writes.

        Other threads can use the stream meanwhile, unless the caller holds the lock.
        """
        queue = self._queue
        if epoch > queue.finished:
            if epoch > queue.submitted:
                with self.lock:
                    self.flush()
            self._enough_bytes, self._waits = _FIRST_BATCH_BYTES, self._waits + 1
            api.retrying(queue.wait, min(epoch, queue.submitted))

    def has_finished(self, epoch: int) -> bool:
        """Whether `epoch` had finished when the device was last polled."""
        return epoch <= self._queue.finished

    def query(self, epoch: int) -> bool:
        """Polls the device, and returns whether `epoch` has finished."""
        return epoch <= api.retrying(self._queue.poll)

    @property
    def submitted(self) -> int:
        """The last epoch that has been submitted to the device."""
        return self._queue.submitted

    def synchronize(self) -> None:
        self.wait(self.epoch)

    def destroy_later(self, destroy: Callable[[], None]) -> None:
        """Schedules the destruction of a Vulkan object that the commands so far may use.

        This only appends to a list, so a finalizer may call it.
        """
        self._dead.append((self.epoch, destroy))

    def destroy_dead(self) -> None:
        """Runs the callbacks given to `destroy_later`, each once its commands have finished."""
        for dead in list(self._dead):
            self.wait(dead[0])
            if dead in self._dead:  # a finalizer may have destroyed it meanwhile
                self._dead.remove(dead)
                dead[1]()

    def _mark(self, reads: Sequence[Buffer], writes: Sequence[Buffer]) -> None:
        """Marks buffers as read or written in the current epoch."""
        epoch = self.epoch
        for buffer in reads:
            buffer.span.used = epoch
        for buffer in writes:
            buffer.span.used = buffer.written = epoch
            buffer.packed = buffer.token = None
