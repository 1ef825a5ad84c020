"""Records a plan once, and replays it as one batch.

The levels that touch an input, a result or the call's report of faults are recorded anew on each call, with that call's
addresses, so nothing is copied in or out. Every run of levels between them is a secondary command buffer.
"""

import itertools
import weakref
from collections.abc import Sequence

from torch_vkops import runtime
from torch_vkops.compiler import schedule
from torch_vkops.execution import bound
from torch_vkops.execution.bound import BoundLaunch
from torch_vkops.plan.planner import FAULT, Plan
from torch_vkops.runtime.allocator import Buffer
from torch_vkops.torch_device import tensors

# Replays run one after another and keep nothing in their arenas, so they can share them.
_arenas: weakref.WeakSet[Buffer] = weakref.WeakSet()


def _arena(nbytes: int, taken: Sequence[Buffer]) -> Buffer:
    fitting = (arena for arena in _arenas if nbytes <= arena.nbytes <= 4 * nbytes and arena not in taken)
    arena = min(fitting, key=lambda arena: arena.nbytes, default=None) or tensors.allocate(nbytes)
    _arenas.add(arena)
    return arena


class Replay:
    """The plan's operands are `constants`, followed by the `varying` ones of each call."""

    def __init__(self, plan: Plan, constants: Sequence[tuple[Buffer, int]], varying: int) -> None:
        context = runtime.context()
        limits, operands = context.limits, len(constants) + varying
        context.pipelines.prepare(bound.recipes(plan, limits))
        order = schedule.levels(plan, limits)
        self._varying = slice(len(constants), operands)
        self._levels = [[BoundLaunch(plan.launches[index], limits) for index in level] for level in order]
        steps = list(itertools.chain(*self._levels))
        written = {slot for step in steps for slot in step.writes}
        self.written = sorted(slot - len(constants) for slot in written if 0 <= slot < operands)
        self._can_fail = FAULT.slot in written
        used = {slot for step in steps for slot in (*step.reads, *step.writes)}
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
            spans = schedule.spans(plan, order, operands, limits)
            for arena in schedule.arenas(spans, context.adapter.max_allocation):
                self._held.append(_arena(arena.nbytes, self._held))
                for slot, offset in arena.offsets.items():
                    self._addresses[slot] = self._held[-1].address + offset
            self._parts = self._record({*range(len(constants), operands), FAULT.slot})
        # The collector would free these before it runs the finalizers of a cycle, which may yet call its model.
        weakref.finalize(self, len, (self._held, self._levels, self._parts)).atexit = False

    def _record(self, varying: set[int]) -> list:
        """Commands, and the steps that each call turns into commands.

        A recording holds whole levels, with a barrier at each end. On NVIDIA's driver, a barrier that follows a launch
        in a recording does not wait for the launches before that recording.
        """
        parts: list = []
        context = runtime.context()

        def fixed(level: list[BoundLaunch]) -> bool:
            return not any(slot in varying for step in level for slot in (*step.reads, *step.writes))

        for is_fixed, group in itertools.groupby(self._levels, fixed):
            steps = [step for level in group for step in (None, *level)]
            if is_fixed:
                sequence = [(s.launcher, s.select(self._addresses)) if s else None for s in (*steps, None)]
                parts.append(context.recorder.record(sequence))
            else:
                parts += [step or context.stream.BARRIER for step in (steps[1:] if parts else steps)]
        return parts

    def run(self, buffers: Sequence[Buffer], addresses: Sequence[int]) -> None:
        """Takes the varying operands. Those that are written must overlap no other."""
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
                for step in itertools.chain(*self._levels):
                    bound.announce(step)
                    stream.extend([stream.BARRIER, (step.launcher, step.select(every))], reads, writes)
                    bound.announce(None)
            else:
                commands = [
                    (part.launcher, part.select(every)) if type(part) is BoundLaunch else part for part in self._parts
                ]
                stream.extend(commands, reads, writes)  # at once, so that no other replay comes into its arenas
            if self._can_fail:
                context.faults.expect(report, results)
            stream.start()
