"""Calls code on tensors that have no memory, and joins all that it launches into one plan.

Eager mode does this once for each signature of a kernel, and the compiler once for a whole graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.backend import tensors
from torch_vkops.backend.planning import Placeholder
from torch_vkops.kernels import catalogue
from torch_vkops.kernels.operand import extent
from torch_vkops.kernels.plan import Launch, Plan, Pointer, Temporary
from torch_vkops.program import Layout, layout_at

Place = tuple[Any, int]  # a placeholder, and an offset in bytes


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    return stand_in(layout_at(tensor, tensors.locate(tensor)[1]))


def stand_in(layout: Layout) -> torch.Tensor:
    """A tensor on a placeholder of its own, which starts `layout.misalignment` bytes into that."""
    nbytes = layout.misalignment + extent(layout.shape, layout.strides) * layout.dtype.itemsize
    return tensors.wrap(Placeholder(nbytes), nbytes, *layout[:3], layout.misalignment // layout.dtype.itemsize)


class Capture:
    """`given` are the places of the caller's tensors. Those in `lasting` keep packed copies from call to call."""

    def __init__(self, given: Sequence[Place], lasting: Sequence[Place], tuned: bool) -> None:
        self._limits, self._given, self.tuned = runtime.context().limits, list(given), tuned
        self._unwritten = {placeholder for placeholder, _ in lasting}
        self._launches: list[tuple[Launch, list[Place]]] = []
        self._packed: dict[tuple[Place, Plan], Placeholder] = {}
        self._traffic = 0
        self.label = ""  # goes on the launches that follow

    def add(self, plan: Plan, places: Sequence[Place]) -> None:
        slots = list(places)
        for temporary in plan.temporaries:
            placeholder = Placeholder(temporary.nbytes)
            if temporary.packing:
                owner, start = places[temporary.source.slot]
                source = (owner, start + temporary.source.offset)
                if owner in self._unwritten:
                    placeholder = self._packed.setdefault((source, temporary.packing), placeholder)
                else:
                    self.add(temporary.packing, [source, (placeholder, 0)])
            slots.append((placeholder, 0))
        for launch in plan.launches:
            self._launches.append((replace(launch, label=self.label), slots))
            self._unwritten -= {slots[slot][0] for slot in catalogue.accesses(launch, self._limits)[1]}
        self._traffic += plan.traffic

    def finish(self, results: Sequence[Placeholder]) -> Plan:
        """The plan's operands are the given places, followed by `results`."""
        operands = [*self._given, *((placeholder, 0) for placeholder in results)]
        found = {placeholder: Pointer(slot, -start) for slot, (placeholder, start) in enumerate(operands)}
        packings = {placeholder: key for key, placeholder in self._packed.items()}
        temporaries: list[Temporary] = []

        def pointer(placeholder: Placeholder, offset: int) -> Pointer:
            if placeholder not in found:
                temporary = Temporary(placeholder.nbytes)
                if placeholder in packings:
                    source, packing = packings[placeholder]
                    temporary = Temporary(placeholder.nbytes, pointer(*source), packing)
                found[placeholder] = Pointer(len(operands) + len(temporaries))
                temporaries.append(temporary)
            return Pointer(found[placeholder].slot, found[placeholder].offset + offset)

        def moved(value: Any, slots: list[Place]) -> Any:
            if not isinstance(value, Pointer) or value.slot < 0:
                return value
            return pointer(slots[value.slot][0], slots[value.slot][1] + value.offset)

        launches = tuple(
            replace(launch, arguments=tuple((name, moved(value, slots)) for name, value in launch.arguments))
            for launch, slots in self._launches
        )
        return Plan(launches, tuple(temporaries), self._traffic)
