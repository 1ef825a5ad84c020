"""Runs the steps of a dynamic segment (see `steps`): orders their launches, places their buffers and queues them.

All of that depends only on the steps' forms, so one schedule serves a class of sizes. Temporaries that are never alive
at the same time share a scratch buffer, which each call allocates at the size of the largest.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.compiler import schedule
from torch_vkops.compiler.steps import Binder, BoundStep, Source, Unbindable
from torch_vkops.execution import bound, capture
from torch_vkops.execution.bound import BoundPlan
from torch_vkops.execution.capture import Output
from torch_vkops.plan.planner import FAULT, ZEROS, Pointer, Temporary
from torch_vkops.runtime.allocator import Buffer

# The launches are submitted in parts, so that the device works while the host records. A part has at least this many,
# and half as many as all the earlier ones together.
_LEAST_PART = 16
_Packing = tuple[Temporary, BoundPlan]


class _Slots:
    """Gives a slot to each buffer that the steps use, and to each offset into one. The first are the `given` values.

    A size or an offset is known by its position among all the steps' `numbers`.
    """

    def __init__(self, binder: Binder, steps: Sequence[BoundStep], values: Sequence[Source], given: int) -> None:
        self.owners = list(range(given))  # for each slot, the first slot of its buffer
        self.of_value = list(range(given))
        self.same_as = list(range(given))  # for each value, the first value that is the same tensor
        self.sizes: dict[int, int] = {}  # for the slot of each new buffer
        self.offsets: list[tuple[int, int, int]] = []  # a slot, the slot that it is relative to, and its offset
        self.packed: dict[int, _Packing] = {}
        self.pointers: list[tuple[int, ...]] = []  # for each launch, the slots of its addresses
        self.accesses: list[schedule.Accesses] = []  # for each launch, the first slots of its buffers
        first = 0
        for sources, step in zip(binder.sources, steps, strict=True):
            self._add(step, sources, [source for source in sources if values[source].is_tensor], first)
            first += len(step.numbers)

    def _new(self, owner: int | None = None) -> int:
        self.owners.append(len(self.owners) if owner is None else owner)
        return len(self.owners) - 1

    def _add(self, step: BoundStep, sources: Sequence[int], tensors: Sequence[int], first: int) -> None:
        operands, count = [self.of_value[source] for source in tensors], len(step.numbers) - len(step.outputs)
        packings = step.plan.packings if step.plan else []
        new = [self._new() for _ in range(count)]
        for index, (slot, packing) in enumerate(zip(new, [None] * (count - len(packings)) + packings, strict=True)):
            if packing:
                temporary, plan = packing
                source = Pointer(operands[temporary.source.slot], temporary.source.offset)
                self.packed[slot] = replace(temporary, source=source), plan
            else:
                self.sizes[slot] = first + index
        slots, shared = [*operands, *new, ZEROS.slot, FAULT.slot], [self.owners[slot] for slot in operands]
        for launch in step.launches:
            reads, writes = ({self.owners[slots[s]] for s in own if s >= 0} for own in (launch.reads, launch.writes))
            if any(shared.count(owner) > 1 for owner in writes):  # the kernel has to see how its arguments overlap
                raise Unbindable
            self.pointers.append(launch.select(slots))
            self.accesses.append((reads, writes))
        bases = [*(self.of_value[source] for source in sources), *new]
        for position, (owner, layout, offset) in enumerate(step.outputs, first + count):
            slot = bases[owner]
            if offset:
                self.offsets.append((slot := self._new(self.owners[slot]), bases[owner], position))
            self.same_as.append(len(self.of_value) if layout else self.same_as[sources[owner]])
            self.of_value.append(slot)


def _share(lifetimes: Sequence[schedule.Lifetime]) -> list[list[int]]:
    """Returns the slots in each scratch buffer. Largest first, each joins the first buffer that is free throughout."""
    groups: list[list[int]] = []
    busy: list[int] = []  # for each buffer, a bit for each level
    for slot, _, first, last in sorted(lifetimes, key=lambda lifetime: -lifetime.nbytes):
        levels = (2 << last) - (1 << first)
        index = next((index for index, taken in enumerate(busy) if not taken & levels), len(busy))
        if index == len(busy):
            groups.append([])
            busy.append(0)
        groups[index].append(slot)
        busy[index] |= levels
    return groups


class StepSchedule:
    """How to run any steps with the forms of `steps`. Raises `Unbindable` if only eager mode can.

    `constants` has the buffer and byte offset of each constant on the device, and None for the others.
    """

    def __init__(
        self,
        binder: Binder,
        steps: Sequence[BoundStep],
        values: Sequence[Source],
        constants: Sequence[tuple[Buffer, int] | None],
    ) -> None:
        first, given = len(constants), len(values) - sum(len(step.results) for step in steps)
        slots, context = _Slots(binder, steps, values, given), runtime.context()
        inputs = [slot for slot in range(first, given) if values[slot].is_tensor]
        owners = [slots.owners[slots.of_value[output]] for output in binder.outputs]
        if any(owner < first for owner in owners):  # a result must not be a view of a constant
            raise Unbindable
        results = [owner for owner in dict.fromkeys(owners) if owner >= given]
        order, numbers = schedule.levels(slots.accesses), [number for step in steps for number in step.numbers]
        sizes = {slot: numbers[position] for slot, position in slots.sizes.items() if slot not in results}
        groups = [[slot] for slot in results] + _share(schedule.lifetimes(slots.accesses, order, sizes))
        self._sizes = [bound.selector([slots.sizes[slot] for slot in group]) for group in groups]
        self._result_count, self._offsets, self._packed = len(results), slots.offsets, slots.packed
        self._constants: list[Any] = [place and place[0] for place in constants]
        self._held = list({place[0] for place in constants if place})
        self._fixed = [place[0].address + place[1] if place else 0 for place in constants]
        # Each slot takes its address from a list: the constants, the inputs, the new buffers, ZEROS and FAULT.
        takes = {slot: index for index, group in enumerate([*zip(inputs), *groups], first) for slot in group}
        sources = [slot if slot < first else takes.get(slot, ZEROS.slot) for slot in range(len(slots.owners))]
        self._addresses, self._zeros = operator.itemgetter(*sources, ZEROS.slot, FAULT.slot), context.zeros.address
        written = set().union(*(writes for _, writes in slots.accesses))
        self.written = [index for index, slot in enumerate(inputs) if slot in written]
        self._can_fail = any(FAULT.slot in launch.writes for step in steps for launch in step.launches)
        self._parts = _parts(order, slots.pointers)
        holders = [*inputs, *results]
        self._outputs = [
            (holders.index(owner), None if slots.same_as[output] < given else output, slots.of_value[output], owner)
            for output, owner in zip(binder.outputs, owners, strict=True)
        ]

    def run(
        self,
        steps: Sequence[BoundStep],
        values: Sequence[Any],
        inputs: Sequence[torch.Tensor],
        buffers: Sequence[Buffer],
        addresses: Sequence[int],
    ) -> list[Any]:
        """Submits the steps' launches and returns the results. An input that is written must not overlap another."""
        numbers = [number for step in steps for number in step.numbers]
        launches = [launch for step in steps for launch in step.launches]
        sizes, context = [max(pick(numbers)) for pick in self._sizes], runtime.context()
        stream, count = context.stream, self._result_count
        with context.lock:
            new = list(map(context.allocate, sizes))
            reads, written = [*self._held, *buffers], [buffers[index] for index in self.written]
            report = [context.faults.blank()] if self._can_fail else []
            starts = [*self._fixed, *addresses, *[buffer.address for buffer in new], self._zeros]
            every = list(self._addresses([*starts, report[0].address if report else 0]))
            for slot, packing in self._packed.items():
                reads.append(copy := bound.packed(*packing, self._constants, self._fixed))
                every[slot] = copy.address
            for slot, base, position in self._offsets:
                every[slot] = every[base] + numbers[position]
            writes, barrier = [*written, *new, *report], stream.BARRIER
            for part in self._parts:
                if bound.observers:
                    for index, select in (item for item in part if item[1]):
                        bound.notify_observers(launches[index])
                        stream.extend([barrier, (launches[index].launcher, select(every))], reads, writes)
                        bound.notify_observers(None)
                else:
                    commands = [(launches[i].launcher, select(every)) if select else barrier for i, select in part]
                    stream.extend(commands, reads, writes)
                if report and part is self._parts[-1]:
                    context.faults.expect(report[0], [*written, *new[:count]])
                stream.start()
        if written:
            torch.autograd.graph.increment_version([inputs[index] for index in self.written])
        outputs = [
            Output(holder, None if value is None else values[value].argument[:3], every[slot] - every[owner])
            for holder, value, slot, owner in self._outputs
        ]
        return capture.results(outputs, sizes[:count], inputs, new[:count])


def _parts(order: Sequence[Sequence[int]], pointers: Sequence[Sequence[int]]) -> list[list[tuple[int, Any]]]:
    """Returns the commands of each submit: a launch's index and what selects its addresses, or None for a barrier."""
    parts: list[list[tuple[int, Any]]] = []
    done, enough = 0, 0
    for level in order:
        if not parts or enough <= done <= len(pointers) - _LEAST_PART:
            parts.append([])
            enough = done + max(_LEAST_PART, done // 2)
        parts[-1] += (0, None), *((index, bound.selector(pointers[index])) for index in level)
        done += len(level)
    return parts
