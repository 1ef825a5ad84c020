"""Gets a model's graph from `torch.export`, with the model's state, and refuses state that a graph cannot hold."""

import contextlib
import itertools
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule

from torch_vkops import runtime
from torch_vkops.compiler import objects
from torch_vkops.compiler.graph import arguments
from torch_vkops.compiler.objects import Change, Slot, Snapshot
from torch_vkops.plan.operand import extent
from torch_vkops.torch_device import internals, tracing
from torch_vkops.torch_device.patches import encoder

ADVICE = 'use torch.compile(model, backend="vkops")'
_LAYOUT_QUERIES = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_IN_PLACE = {"add_", "sub_", "mul_", "div_", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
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
    keys: list[str | int]  # tell each of `state` in another export: the name of a weight, or else the id of a constant
    constants: list[torch.Tensor]  # of those, the ones that are no parameter or buffer
    slots: list[Slot | None]  # where the model keeps each of `state`
    assigned: list[Slot]  # those that a call puts a new tensor in
    results: Any  # their structure
    modules: dict[torch.nn.Module, str]
    queries: set[str]  # what its Python code has asked about layouts. If anything, it holds for these inputs' alone

    def same_graph(self, other: "Exported") -> bool:
        pairs = zip(self.constants, other.constants, strict=False)
        return _steps(self.graph) == _steps(other.graph) and all(a is b or _equal(a, b) for a, b in pairs)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())


def _steps(graph: GraphModule) -> list[str]:
    """What a graph does. The mode is left out where it only turns on a dropout of 0."""
    steps = []
    for part in (part for part in graph.modules() if isinstance(part, GraphModule)):
        for node in part.graph.nodes:
            given = arguments(node) if isinstance(node.target, tracing.OpOverload) else {"": (node.args, node.kwargs)}
            if "train" in given and given.get("p", given.get("dropout")) == 0:
                del given["train"]
            steps.append(f"{node.target} {given}")
    return steps


def _without_views_apart(graph: GraphModule) -> GraphModule:
    for part in graph.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=_APART):
                if not node.args[1]:
                    node.replace_all_uses_with(node.all_input_nodes[0])
                    part.graph.erase_node(node)
            part.recompile()
    return graph


class _LayoutQueries(torch.overrides.TorchFunctionMode):
    """Notes what a model asks about layouts, and spells as operators what export would leave out of the graph."""

    def __init__(self) -> None:
        super().__init__()
        self.queries: set[str] = set()
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _LAYOUT_QUERIES:
            self.queries.add(name)
        # Export really does such arithmetic on a tensor that is no parameter or buffer, so it has to be taken back.
        if name in _IN_PLACE and not isinstance(args[0], tracing.FakeTensor) and id(args[0]) not in self.saved:
            with tracing.unrecorded():
                self.saved[id(args[0])] = args[0], args[0].detach().clone()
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
    names: set[str] | None  # if not None, it gets those in the code that the call runs
    mode: _LayoutQueries = field(default_factory=_LayoutQueries)
    assigned: list[Change] = field(default_factory=list)  # of one tensor for another
    others: list[Change] = field(default_factory=list)  # of plain values. Another thread may have made these


class _Probe(torch.nn.Module):
    """Calls a model, and notes what that changes. The tensors that it assigns become further results."""

    def __init__(self, model: Callable[..., Any], seen: _Seen) -> None:
        super().__init__()
        self.model, self.seen = model, seen

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        seen, model = self.seen, _snapshot(self.model)
        given = Snapshot({f"argument {index}": item for index, item in enumerate(args)} | kwargs)
        layouts = [(tensor, tensor.shape, tensor.stride()) for tensor in given.tensors]
        try:
            with contextlib.nullcontext() if seen.names is None else objects.names_used() as names, seen.mode:
                results = self.model(*args, **kwargs)
        finally:
            traced: list[Change] = []
            for change in model.changes():
                (traced if _holds_traced(change.new) else seen.others).append(change)
            objects.undo(traced)
        seen.names = names
        for tensor, shape, strides in layouts:
            if tensor.shape != shape:  # in place, which is in the graph, but trips export's check of its inputs
                with tracing.unrecorded():
                    tensor.resize_(extent(shape, strides)).as_strided_(shape, strides)
        if changed := given.changes():
            raise _refusal(f"this model changes {changed[0].slot.name}")
        derived = {(id(vars(module)), name) for module in model.modules for name in _derived(module)}
        objects.undo([change for change in seen.others if (id(change.slot.owner), change.slot.key) in derived])
        seen.others, seen.assigned = (
            [change for change in changes if (id(change.slot.owner), change.slot.key) not in derived]
            for changes in (seen.others, traced)
        )
        for slot, old, new in seen.assigned:
            if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
                raise _refusal(
                    f"this model puts a new tensor in {slot.name}",
                    " If that only fills a cache, call the model once before you compile it.",
                )
        return results, [change.new for change in seen.assigned]


def _snapshot(model: Callable[..., Any], names: set[str] | None = None) -> Snapshot:
    roots = {"model": model, "a global hook": tracing.global_hooks()}
    if names is None or "random" in names:
        roots["the state of Python's random numbers"] = random.random
        roots["the state of NumPy's random numbers"] = np.random.random.__self__  # type: ignore[attr-defined]
    return Snapshot(roots, names)


def _like(tensor: torch.Tensor, with_offset: bool) -> torch.Tensor:
    """A new tensor, since export would take one that is passed twice for one input."""
    offset = int(tensor.storage_offset()) if with_offset else 0
    memory = torch.empty(offset + extent(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _run_export(probe: _Probe, given: Any, with_offsets: bool) -> Any:
    # Export takes parameters that were made in inference mode only in that mode.
    inference = any(weight.is_inference() for weight in probe.parameters())
    attributes = [(module, dict(vars(module))) for module in probe.modules()]
    try:
        with torch.inference_mode(inference), torch.no_grad(), encoder.for_our_compiler():
            examples = internals.map_tensors(lambda tensor: _like(tensor, with_offsets), given)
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
        for tensor, before in probe.seen.mode.saved.values():
            with torch.inference_mode(tensor.is_inference()):
                tensor.detach().copy_(before)
        # Export sets the modules' attributes back, with copies in place of their lists and dicts.
        for module, contents in attributes:
            vars(module).update(contents)
        owners = {id(vars(module)) for module, _ in attributes}
        for slot, _, new in probe.seen.others:
            if id(slot.owner) in owners:
                slot.put(new)


def _once(model: Callable[..., Any], given: Any, with_offsets: bool, seen: _Seen) -> Exported:
    before = _snapshot(model)
    program = _run_export(_Probe(model, seen), given, with_offsets)
    assigned = [change.slot for change in seen.assigned]
    if tied := [slot for slot in assigned if len(before.slots[id(slot.get())]) > 1]:
        for slot in tied:  # a call parts them, so each has to be an input of its own
            slot.put(slot.get().detach())
        return _once(model, given, with_offsets, seen)
    weights, constants = program.state_dict, program.constants
    specs = [spec for spec in program.graph_signature.input_specs if spec.target is not None]
    state = [weights[spec.target] if spec.target in weights else constants[spec.target] for spec in specs]
    lifted = [spec.kind == torch.export.graph_signature.InputKind.CONSTANT_TENSOR for spec in specs]
    slots = [next(iter(before.slots[id(tensor)]), None) for tensor in state]
    read = [slot for slot, node in zip(slots, program.graph.nodes, strict=False) if slot and node.users]
    for slot, old, new in seen.assigned:
        if any(map(slot.matches, read)) and (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            raise _refusal(f"this model changes the shape, dtype or device of {slot.name}")
    return Exported(
        _without_views_apart(program.graph_module),
        state,
        [id(tensor) if constant else spec.target for spec, tensor, constant in zip(specs, state, lifted, strict=True)],
        list(itertools.compress(state, lifted)),
        slots,
        assigned,
        program.call_spec.out_spec.child(0),
        before.modules,
        seen.mode.queries,
    )


def export(model: Callable[..., Any], given: Any, with_offsets: bool = False) -> Exported:
    """`given` are the positional arguments and the keywords.

    A first call may set things up. That is let pass if a second call changes nothing more, and does the same.
    """
    runtime.opened()  # raises in a forked child, where the lock may never be released
    alone = threading.active_count() == 1
    first, second = _Seen(None), _Seen(None if alone else set())

    def own(changes: list[Change]) -> list[Change]:
        """Without those that other threads may have made, to what the call's code does not name."""
        if alone or not changes:
            return changes
        reach = _snapshot(model, second.names or set())
        return [change for change in changes if reach.covers(change.slot)]

    with tracing.alone(), tracing.unrecorded():
        try:
            exported = _once(model, given, with_offsets, first)
            if first.others:
                same = exported.same_graph(_once(model, given, with_offsets, second))
                if changed := own(second.others) or (not same and (own(first.others) or first.others)):
                    raise _refusal(f"a call of this model changes {changed[0].slot.name}")
            return exported
        except BaseException:
            objects.undo(own(first.others + second.others))
            raise
