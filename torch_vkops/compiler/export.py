"""Gets a model's graph from `torch.export`, with the model's state, and refuses state that a graph cannot hold."""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule

from torch_vkops import runtime
from torch_vkops.backend import dispatch, tracing
from torch_vkops.backend.patches import encoder
from torch_vkops.compiler import objects
from torch_vkops.compiler.objects import Change, Slot, Snapshot
from torch_vkops.kernels.operand import extent

ADVICE = 'use torch.compile(model, backend="vkops")'
_LAYOUT_QUERIES = {getattr(torch.Tensor, name) for name in ("stride", "is_contiguous", "storage_offset", "dim_order")}
_DATA: Any = torch.Tensor.data
_AS_OPERATORS: dict[Any, Callable[..., Any]] = {
    torch.Tensor.contiguous: torch.ops.aten.contiguous.default,  # where it does nothing for the example's strides
    _DATA.__get__: torch.ops.aten.detach.default,
    _DATA.__set__: lambda tensor, data: (torch.ops.aten.set_.source_Tensor(tensor, data), None)[1],
}
# A step that may copy returns its very argument for some strides, and export then takes the one for the other. So it
# gets this view of the argument, which no model would ask for, and which is taken out of the graph afterwards.
_APART = torch.ops.aten.movedim.intlist


class Exported(NamedTuple):
    """The graph takes `state` and then the flat inputs. It gives the flat results and then a tensor for each of
    `assigned`.
    """

    graph: GraphModule
    state: list[torch.Tensor]
    slots: list[Slot | None]  # where the model keeps each of `state`
    assigned: list[Slot]  # those that a call puts a new tensor in
    results: Any  # their structure
    modules: dict[torch.nn.Module, str]
    reads_layouts: bool  # whether its Python code has asked for strides, and so holds for these alone

    def same_graph(self, other: "Exported") -> bool:
        return _text(self.graph) == _text(other.graph)


def _text(graph: GraphModule) -> list[str]:
    return [part.code for part in graph.modules() if isinstance(part, GraphModule)]


def _without_views_apart(graph: GraphModule) -> GraphModule:
    for part in graph.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=_APART):
                if not node.args[1]:
                    node.replace_all_uses_with(node.all_input_nodes[0])
                    part.graph.erase_node(node)
            part.recompile()
    return graph


class _Layouts(torch.overrides.TorchFunctionMode):
    """Notes whether the model asks for strides, and spells as operators what export would leave out of the graph."""

    asked = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _LAYOUT_QUERIES:
            self.asked = True
        if function is torch.Tensor.contiguous or (function is torch.Tensor.to and "memory_format" in (kwargs or {})):
            args = _APART(args[0], [], []), *args[1:]
        return _AS_OPERATORS.get(function, function)(*args, **kwargs or {})


def _refusal(what: str, more: str = "") -> RuntimeError:
    return RuntimeError(f"{what}, and torch_vkops.compile cannot repeat that. To run it as it is, {ADVICE}.{more}")


def _derived(module: torch.nn.Module) -> set[str]:
    """The attributes in which torch keeps what it computes from a module's weights before each use."""
    hooks = [hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.utils")]
    names = {getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in hooks}
    return names | {"_flat_weights", "_flat_weight_refs"} if isinstance(module, torch.nn.RNNBase) else names


def _holds_traced(item: Any) -> bool:
    return any(isinstance(found, tracing.FakeTensor) for found in Snapshot({"": item}).tensors)


@dataclass
class _Seen:
    layouts: _Layouts = field(default_factory=_Layouts)
    assigned: list[Change] = field(default_factory=list)  # of one tensor for another
    others: list[Change] = field(default_factory=list)


class _Probe(torch.nn.Module):
    """Calls a model, and notes and undoes what that changes. The tensors that it assigns become further results."""

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.seen = model, _Seen()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        seen, model = self.seen, _snapshot(self.model)
        arguments = Snapshot({f"argument {index}": item for index, item in enumerate(args)} | kwargs)
        layouts = [(tensor, tensor.shape, tensor.stride()) for tensor in arguments.tensors]
        try:
            with seen.layouts:
                results = self.model(*args, **kwargs)
        finally:
            changes = model.changes()
            objects.undo(changes)
        for tensor, shape, strides in layouts:
            if tensor.shape != shape:  # in place, which is in the graph, but trips export's check of its inputs
                with tracing.unrecorded():
                    tensor.resize_(extent(shape, strides)).as_strided_(shape, strides)
        if changed := arguments.changes():
            raise _refusal(f"this model changes {changed[0].slot.name}")
        derived = {(id(vars(module)), name) for module in model.modules for name in _derived(module)}
        for change in changes:
            if (id(change.slot.owner), change.slot.key) in derived:
                continue
            if isinstance(change.old, torch.Tensor) and isinstance(change.new, torch.Tensor):
                seen.assigned.append(change)
            elif _holds_traced(change.new):
                raise _refusal(
                    f"this model puts a new tensor in {change.slot.name}",
                    " If that only fills a cache, call the model once before you compile it.",
                )
            else:
                seen.others.append(change)
        return results, [change.new for change in seen.assigned]


def _snapshot(model: Callable[..., Any]) -> Snapshot:
    return Snapshot({"model": model, "a global hook": tracing.global_hooks()})


def _like(tensor: torch.Tensor, with_offset: bool) -> torch.Tensor:
    """A new tensor, since export would take one that is passed twice for one input."""
    offset = int(tensor.storage_offset()) if with_offset else 0
    memory = torch.empty(offset + extent(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _run_export(probe: _Probe, arguments: Any, with_offsets: bool) -> Any:
    # Export takes parameters that were made in inference mode only in that mode.
    inference = any(weight.is_inference() for weight in probe.parameters())
    attributes = [(module, dict(vars(module))) for module in probe.modules()]
    try:
        with torch.inference_mode(inference), torch.no_grad(), encoder.for_our_compiler():
            examples = dispatch.map_tensors(lambda tensor: _like(tensor, with_offsets), arguments)
            return torch.export.export(probe, *examples, strict=False)
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise RuntimeError(
            "what this model does depends on the values in a tensor, so torch.export cannot trace it. "
            'Use torch.compile(model, backend="vkops"), which can.'
        ) from error
    except AssertionError as error:
        if "metadata mutating ops on non-Fake" not in str(error):
            raise
        raise _refusal("this model reshapes a tensor in place, or assigns its data, that is no buffer of it") from error
    finally:
        for module, before in attributes:  # export leaves copies of their lists and dicts in place of the originals
            vars(module).update(before)


def _once(model: Callable[..., Any], arguments: Any, with_offsets: bool) -> tuple[Exported, list[Change]]:
    """Also returns the changes to plain Python objects, which it has undone."""
    probe, before = _Probe(model), _snapshot(model)
    program, seen = _run_export(probe, arguments, with_offsets), probe.seen
    assigned = [change.slot for change in seen.assigned]
    if tied := [slot for slot in assigned if len(before.slots[id(slot.get())]) > 1]:
        for slot in tied:  # a call parts them, so each has to be an input of its own
            slot.put(slot.get().detach())
        return _once(model, arguments, with_offsets)
    tensors = program.state_dict | program.constants
    state = [tensors[spec.target] for spec in program.graph_signature.input_specs if spec.target is not None]
    slots = [next(iter(before.slots[id(tensor)]), None) for tensor in state]
    read = [slot for slot, node in zip(slots, program.graph.nodes, strict=False) if slot and node.users]
    for slot, old, new in seen.assigned:
        if any(map(slot.matches, read)) and (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            raise _refusal(f"this model changes the shape, dtype or device of {slot.name}")
    results, asked = program.call_spec.out_spec.child(0), seen.layouts.asked
    graph = _without_views_apart(program.graph_module)
    return Exported(graph, state, slots, assigned, results, before.modules, asked), seen.others


def _generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def export(model: Callable[..., Any], arguments: Any, with_offsets: bool = False) -> Exported:
    """`arguments` are the positional ones and the keywords.

    A first call may set things up. That is let pass if a second call changes nothing more, and does the same.
    """
    runtime.opened()  # raises in a forked child, where the lock may never be released
    with tracing.alone():
        generators = _generators()
        first, changes = _once(model, arguments, with_offsets)
        if not changes and _generators() == generators:
            return first
        try:
            for change in changes:
                change.slot.put(change.new)
            second, more = _once(model, arguments, with_offsets)
            if more or (changes and not second.same_graph(first)):
                raise _refusal(f"a call of this model changes {(more or changes)[0].slot.name}")
            if not second.same_graph(first):
                raise _refusal("this model draws random numbers in Python")
        except BaseException:
            objects.undo(changes)
            raise
        return second
