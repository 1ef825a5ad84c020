"""Records a plan's launches once, and replays them as one batch on each call.

Levels (see `schedule`) that use an input, a result or the call's index-error report are recorded again on each call
with that call's addresses, so nothing is copied in or out. Each run of levels between those is recorded once, as a
secondary command buffer.

A decoder's key-value cache is an input that every layer uses, at addresses that seldom change. So where many launches
would be recorded again, the operands that several levels use are its *state*, and one that recurs is recorded.
"""

import collections
import itertools
import weakref
from collections.abc import Iterable, Sequence

from torch_vkops import runtime
from torch_vkops.compiler import schedule
from torch_vkops.compiler.recordings import Recordings
from torch_vkops.execution import bound
from torch_vkops.execution.bound import BoundLaunch
from torch_vkops.plan.planner import FAULT, Plan
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.shaders import catalog
from torch_vkops.torch_device import tensors

_MANY_PARTS = 32
_FEW_LEVELS = 4  # an input that no more than these read is not state
# Replays can share arenas, because they run one after another and keep nothing in an arena between calls.
_arenas: weakref.WeakSet[Buffer] = weakref.WeakSet()


def _arena(nbytes: int, taken: Sequence[Buffer]) -> Buffer:
    """Returns an arena of at least `nbytes` that is not in `taken`. It reuses one that is at most 4 times as large."""
    fitting = (arena for arena in _arenas if nbytes <= arena.nbytes <= 4 * nbytes and arena not in taken)
    arena = min(fitting, key=lambda arena: arena.nbytes, default=None) or tensors.allocate(nbytes)
    _arenas.add(arena)
    return arena


def _slots(launches: Iterable[BoundLaunch]) -> set[int]:
    return {slot for launch in launches for slot in (*launch.reads, *launch.writes)}


class Replay:
    """A recorded plan. The plan's operands are `constants`, followed by `varying` more that each call supplies.

    With `rounded`, an arena's size is a power of two, so that the replays for neighbouring sizes share one.
    """

    def __init__(self, plan: Plan, constants: Sequence[tuple[Buffer, int]], varying: int, rounded: bool) -> None:
        context = runtime.context()
        limits, operands = context.limits, len(constants) + varying
        context.pipelines.prepare(bound.recipes(plan, limits))
        accesses = [catalog.accesses(launch, limits) for launch in plan.launches]
        order = schedule.levels(accesses, plan.written_once)
        self._varying = slice(len(constants), operands)
        self._levels = [[BoundLaunch(plan.launches[index], limits) for index in level] for level in order]
        launches = list(itertools.chain(*self._levels))
        written = {slot for launch in launches for slot in launch.writes}
        self.written = sorted(slot - len(constants) for slot in written if 0 <= slot < operands)
        self._can_fail = FAULT.slot in written
        used = collections.Counter(slot for launch in launches for slot in _slots([launch]))
        self.written_by_sole_user = {index for index in self.written if used[index + len(constants)] == 1}
        with context.lock:
            buffers = [buffer for buffer, _ in constants]
            self._addresses = [buffer.address + offset for buffer, offset in constants]
            self._addresses += [0] * (varying + len(plan.temporaries)) + [context.zeros.address, 0]
            self._held = [buffer for slot, buffer in enumerate(buffers) if slot in used]
            for slot, temporary in enumerate(plan.temporaries, operands):
                if temporary.packing:
                    packing = bound.shared_binding(temporary.packing)
                    self._held.append(bound.packed(temporary, packing, buffers, self._addresses))
                    self._addresses[slot] = self._held[-1].address
            sizes = {slot: each.nbytes for slot, each in enumerate(plan.temporaries, operands) if not each.packing}
            for arena in schedule.arenas(schedule.lifetimes(accesses, order, sizes), context.adapter.max_allocation):
                nbytes = 1 << (arena.nbytes - 1).bit_length() if rounded else arena.nbytes
                self._held.append(_arena(min(nbytes, max(arena.nbytes, context.adapter.max_allocation)), self._held))
                for slot, offset in arena.offsets.items():
                    self._addresses[slot] = self._held[-1].address + offset
            varying_slots = {*range(len(constants), operands), FAULT.slot}
            self._parts = self._record(varying_slots, self._addresses)
        uses = collections.Counter(slot for level in self._levels for slot in _slots(level) & varying_slots)
        state = {slot for slot in uses if uses[slot] > (1 if slot in written else _FEW_LEVELS)}
        state = state if len(self._parts) >= _MANY_PARTS else set()
        self._state_of, self._outside_state = bound.selector(sorted(state)), varying_slots - state
        self._states = Recordings()  # of parts
        # Keep these reachable for as long as `self` exists. If the model is part of a garbage cycle, the collector
        # would otherwise release them before it runs the cycle's finalizers, which may still call the model.
        weakref.finalize(self, len, (self._held, self._levels, self._parts, self._states)).atexit = False

    def _record(self, varying: set[int], addresses: Sequence[int]) -> list:
        """Returns the parts of a call: recordings, and bound launches and barriers for the levels with `varying` slots.

        A recording holds whole levels and has a barrier at each end. On NVIDIA's driver, a barrier that follows a
        launch inside a recording does not wait for the launches before that recording.
        """
        parts: list = []
        context = runtime.context()
        for is_fixed, group in itertools.groupby(self._levels, lambda level: varying.isdisjoint(_slots(level))):
            launches = [launch for level in group for launch in (None, *level)]
            if is_fixed:
                sequence = [(s.launcher, s.select(addresses)) if s else None for s in (*launches, None)]
                parts.append(context.recorder.record(sequence))
            else:
                parts += [launch or context.stream.BARRIER for launch in (launches[1:] if parts else launches)]
        return parts

    def _parts_for(self, addresses: Sequence[int]) -> list:
        """Returns the parts for a call with these addresses in its slots."""
        if not (state := self._state_of(addresses)):
            return self._parts
        if (parts := self._states.get(state, None)) is None and self._states.wants(state):
            self._states.add(state, parts := self._record(self._outside_state, addresses))
        return parts or self._parts

    def run(self, buffers: Sequence[Buffer], addresses: Sequence[int]) -> None:
        """Submits the launches, given the varying operands. An operand that is written must not overlap another."""
        every = self._addresses.copy()
        every[self._varying] = addresses
        reads, results = [*self._held, *buffers], [buffers[index] for index in self.written]
        context = runtime.context()
        stream, writes = context.stream, results
        with stream.lock:
            if self._can_fail:
                report = context.faults.blank()
                every[FAULT.slot], writes = report.address, [*results, report]
            if bound.observers:
                for launch in itertools.chain(*self._levels):
                    bound.notify_observers(launch)
                    stream.extend([stream.BARRIER, (launch.launcher, launch.select(every))], reads, writes)
                    bound.notify_observers(None)
            else:
                parts = self._parts_for(every)
                commands = [(x.launcher, x.select(every)) if type(x) is BoundLaunch else x for x in parts]
                stream.extend(commands, reads, writes)  # in one step, since other replays share the arenas
            try:
                stream.start()
            finally:
                if self._can_fail:
                    context.faults.expect(report, results)
