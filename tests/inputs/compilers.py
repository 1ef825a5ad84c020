"""Runs many calls as one graph, which costs little more to compile than one of them."""

import dataclasses

import torch
from support import guarded, moved

import torch_vkops


def _dynamo(model, _):
    torch.compiler.reset()
    return torch.compile(model, backend="vkops", fullgraph=True, dynamic=False)


FRONT_ENDS = {"dynamo": _dynamo, "frozen": torch_vkops.compile}


@dataclasses.dataclass(frozen=True)
class Slot:
    index: int


def _filled(value, tensors):
    if isinstance(value, list):
        return [_filled(item, tensors) for item in value]
    return tensors[value.index] if isinstance(value, Slot) else value


def perform(step, tensors):
    """Runs a call whose tensors are slots, in a way that Dynamo can trace."""
    function, args, kwargs = step
    return function(*_filled(list(args), tensors), **{name: _filled(value, tensors) for name, value in kwargs.items()})


def run_together(front_end, calls):
    """`front_end` is "eager" or a compiler."""
    steps = [tuple(call.given(map(Slot, range(len(call.tensors))))) for call in calls]
    groups = tuple(moved(call.tensors) for call in calls)

    def together(*groups):
        return [perform(steps[i], tensors) for i, tensors in enumerate(groups)]

    with torch.no_grad(), guarded():
        return (together if front_end == "eager" else FRONT_ENDS[front_end](together, groups))(*groups)
