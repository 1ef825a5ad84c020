"""Traces a model with `torch.export`, and rejects models that change Python state that a graph cannot hold."""

import contextlib
import functools
import itertools
import random
import re
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import GraphModule

from torch_vkops import runtime
from torch_vkops.compiler import garbage, objects, subclasses
from torch_vkops.compiler.graph import arguments
from torch_vkops.compiler.objects import Change, Slot, Snapshot
from torch_vkops.compiler.sizes import Numbers, SizeProgram
from torch_vkops.plan.operand import extent
from torch_vkops.torch_device import internals, tracing
from torch_vkops.torch_device.patches import encoder
from torch_vkops.torch_device.symbolic import SYMBOLIC

ADVICE = 'use torch.compile(model, backend="vkops")'
_LAYOUT_QUERIES = {"stride", "is_contiguous", "storage_offset", "dim_order"}
_IN_PLACE = re.compile(r"__i\w+__|\w*[^_]_(\.\w+)?")  # such as __iadd__, add_ and add_.Tensor
_DATA: Any = torch.Tensor.data
# Calls that export would leave out of the graph, and the operators to record in their place.
_AS_OPERATORS: dict[Any, Callable[..., Any]] = {
    torch.Tensor.contiguous: torch.ops.aten.contiguous.default,  # left out if the example is already contiguous
    _DATA.__get__: torch.ops.aten.detach.default,
    _DATA.__set__: lambda tensor, data: (torch.ops.aten.set_.source_Tensor(tensor, data), None)[1],
}
# For some strides, `contiguous` and `to(memory_format=...)` return their argument itself, and export then confuses
# the result with the argument. To keep the two distinct, such a call gets the view `movedim(x, [], [])` in place of
# `x`. No model would write that view, so it can be recognised and removed from the graph afterwards.
_MARKER_VIEW = torch.ops.aten.movedim.intlist


class Inputs(NamedTuple):
    """The example inputs of an export."""

    leaves: Sequence[Any]
    structure: Any  # the pytree spec of (args, kwargs)
    dynamic_shapes: tuple[Any, ...] | None  # an entry for each leaf, as `torch.export` takes it
    with_offsets: bool = False  # whether tensors keep their storage offsets


class Exported(NamedTuple):
    """A model's exported graph and its state.

    The graph takes `state` followed by the flattened inputs. It returns the flattened results followed by the new
    tensor for each slot in `assigned`.
    """

    graph: GraphModule
    state: list[torch.Tensor]
    keys: list[str | int]  # identify each tensor of `state` across exports: a weight's name, or a constant's id
    constants: list[torch.Tensor]  # the tensors of `state` that are neither parameters nor buffers
    slots: list[Slot | None]  # where the model keeps each tensor of `state`
    assigned: list[Slot]  # the slots to which a call assigns a new tensor
    results: Any  # the pytree spec of the results
    modules: dict[torch.nn.Module, str]  # every module that the model can reach, with its name
    queries: set[str]  # the `_LAYOUT_QUERIES` that the model called. If any, the graph is valid for one layout only
    is_dynamic: bool

    def fake_inputs(self) -> list[Any]:
        """Returns the fake value of each input, in which dynamic sizes are symbolic."""
        return [node.meta.get("val") for node in self.graph.graph.find_nodes(op="placeholder")[len(self.state) :]]

    def size_checker(self) -> Callable[[Sequence[Any]], bool]:
        """Returns a function that tells whether the model's Python code would take the same path for other inputs."""
        fakes = self.fake_inputs()
        indices = [index for index, fake in enumerate(fakes) if isinstance(fake, torch.Tensor | torch.SymInt | int)]

        def sizes(items: Sequence[Any]) -> Numbers:
            return [size for index in indices for size in getattr(items[index], "shape", (items[index],))]

        holds = SizeProgram(sizes(fakes)).checker()
        return lambda inputs: holds(sizes(inputs))

    def same_graph(self, other: "Exported", live: Collection[int] = ()) -> bool:
        """Returns whether two exports have the same operations and equal constant tensors, apart from `live` ids."""
        pairs = (pair for pair in zip(self.constants, other.constants, strict=False) if id(pair[0]) not in live)
        return _steps(self.graph) == _steps(other.graph) and all(a is b or _equal(a, b) for a, b in pairs)


def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())


def _steps(graph: GraphModule) -> list[str]:
    """Describes each node as a string, for comparing graphs. The `train` flag of a dropout with p=0 is ignored."""
    steps = []
    for part in (part for part in graph.modules() if isinstance(part, GraphModule)):
        for node in part.graph.nodes:
            given = arguments(node) if isinstance(node.target, tracing.OpOverload) else {"": (node.args, node.kwargs)}
            if "train" in given and given.get("p", given.get("dropout")) == 0:
                del given["train"]
            steps.append(f"{node.target} {given}")
    return steps


def _without_marker_views(graph: GraphModule) -> GraphModule:
    for part in graph.modules():
        if isinstance(part, GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=_MARKER_VIEW):
                if not node.args[1]:
                    node.replace_all_uses_with(node.all_input_nodes[0])
                    part.graph.erase_node(node)
            part.recompile()
    return graph


class _ExportMode(torch.overrides.TorchFunctionMode):
    """A function mode that is active while the model is exported.

    It records the model's layout queries, turns calls that export would drop into operators, and saves the real tensors
    that export is about to modify.
    """

    def __init__(self) -> None:
        super().__init__()
        self.queries: set[str] = set()
        self.saved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each tensor and its original value, by id

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _LAYOUT_QUERIES:
            self.queries.add(name)
        if isinstance((kwargs or {}).get("generator"), torch.Generator):
            raise _refusal("this model passes an operator its own Generator")
        # Export really runs in-place arithmetic on tensors other than parameters and buffers, so it must be undone.
        for item in internals.leaves([(kwargs or {}).get("out"), args[:1] if _IN_PLACE.fullmatch(name) else ()]):
            if isinstance(item, torch.Tensor) and not isinstance(item, tracing.FakeTensor):
                with tracing.without_tracing():
                    self.saved.setdefault(id(item), (item, item.detach().clone()))
        if function is torch.Tensor.contiguous or (function is torch.Tensor.to and "memory_format" in (kwargs or {})):
            args = _MARKER_VIEW(args[0], [], []), *args[1:]
        return _AS_OPERATORS.get(function, function)(*args, **kwargs or {})


def _refusal(what: str, more: str = "") -> RuntimeError:
    """Returns the error for a model that does `what`, which a frozen graph cannot reproduce."""
    return RuntimeError(f"{what}, and torch_vkops.compile cannot repeat that. To run it as it is, {ADVICE}.{more}")


def derived_attributes(module: torch.nn.Module) -> set[str]:
    """Returns the attributes that PyTorch recomputes from a module's weights, as `weight_norm` and RNNs do."""
    hooks = [hook for hook in module._forward_pre_hooks.values() if type(hook).__module__.startswith("torch.nn.utils")]
    names = {getattr(hook, "name", None) or getattr(hook, "_tensor_name", "") for hook in hooks}
    return names | {"_flat_weights", "_flat_weight_refs"} if isinstance(module, torch.nn.RNNBase) else names


def _holds_fake_tensor(item: Any) -> bool:
    return any(isinstance(found, tracing.FakeTensor) for found in Snapshot({"": item}).tensors)


def _holds_dynamic_size(item: Any) -> bool:
    parts = (part for leaf in internals.leaves(item) for part in (leaf if isinstance(leaf, torch.Size) else (leaf,)))
    return any(isinstance(part, SYMBOLIC) for part in parts)


@dataclass
class _Observations:
    """What one export saw the model do."""

    names: set[str] | None  # the names used by the code that ran, or None if they are not being collected
    mode: _ExportMode = field(default_factory=_ExportMode)
    assigned: list[Change] = field(default_factory=list)  # changes that replace one tensor with another
    others: list[Change] = field(default_factory=list)  # all other changes, possibly made by another thread


class _Probe(torch.nn.Module):
    """Wraps a model for export, and records what a call changes. Newly assigned tensors become extra results.

    It takes the flattened inputs, whose pytree spec is `structure`.
    """

    def __init__(self, model: Callable[..., Any], seen: _Observations, structure: Any) -> None:
        super().__init__()
        self.model, self.seen, self.structure = model, seen, structure

    def forward(self, *inputs: Any) -> Any:
        args, kwargs = tracing.tree_unflatten(inputs, self.structure)
        seen, model = self.seen, _snapshot(self.model)
        given = Snapshot({f"argument {index}": item for index, item in enumerate(args)} | kwargs)
        layouts = [(tensor, tensor.shape, tensor.stride()) for tensor in given.tensors]
        try:
            with contextlib.nullcontext() if seen.names is None else objects.names_used() as names, seen.mode:
                results = self.model(*args, **kwargs)
        finally:
            traced: list[Change] = []
            for change in model.changes():
                is_traced = _holds_fake_tensor(change.new) or _holds_dynamic_size(change.new)
                (traced if is_traced else seen.others).append(change)
            objects.undo(traced)
        seen.names = names
        for tensor, shape, strides in layouts:
            if tensor.shape != shape:  # reshaped in place. The graph has that, but export's input check would fail
                with tracing.without_tracing():
                    tensor.resize_(extent(shape, strides)).as_strided_(shape, strides)
        if changed := given.changes():
            raise _refusal(f"this model changes {changed[0].slot.name}")
        derived = {(id(vars(module)), name) for module in model.modules for name in derived_attributes(module)}
        objects.undo([change for change in seen.others if (id(change.slot.owner), change.slot.key) in derived])
        seen.others, seen.assigned = (
            [change for change in changes if (id(change.slot.owner), change.slot.key) not in derived]
            for changes in (seen.others, traced)
        )
        for slot, old, new in seen.assigned:
            if _holds_dynamic_size(new):
                raise _refusal(f"this model stores a dynamic size in {slot.name}")
            if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
                raise _refusal(
                    f"this model puts a new tensor in {slot.name}",
                    " If that only fills a cache, call the model once before you compile it.",
                )
        return results, [change.new for change in seen.assigned]


def _snapshot(model: Callable[..., Any], names: set[str] | None = None) -> Snapshot:
    """Takes a snapshot of the model, the global module hooks, and Python's and NumPy's random generators."""
    roots = {"model": model, "a global hook": tracing.global_hooks()}
    if names is None or "random" in names:
        roots["the state of Python's random numbers"] = random.random
        roots["the state of NumPy's random numbers"] = np.random.random.__self__  # type: ignore[attr-defined]
    return Snapshot(roots, names)


def _empty_like(tensor: torch.Tensor, with_offset: bool) -> torch.Tensor:
    """Returns a new tensor with the same layout."""
    offset = int(tensor.storage_offset()) if with_offset else 0
    memory = torch.empty(offset + extent(tensor.shape, tensor.stride()), dtype=tensor.dtype, device=tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride(), offset)


def _run_export(probe: _Probe, given: Inputs) -> Any:
    """Calls `torch.export.export` on `probe`, and then undoes export's side effects on the model."""
    # Parameters that were created in inference mode can only be exported in inference mode.
    inference = any(weight.is_inference() for weight in probe.parameters())
    attributes = [(module, dict(vars(module))) for module in probe.modules()]
    try:
        with torch.inference_mode(inference), torch.no_grad(), encoder.for_our_compiler():
            example_of = functools.cache(lambda tensor: _empty_like(tensor, given.with_offsets))  # keeps `a is b` true
            examples = tuple(internals.map_tensors(example_of, list(given.leaves)))
            shapes = (given.dynamic_shapes,) if given.dynamic_shapes else None
            return torch.export.export(probe, examples, dynamic_shapes=shapes, strict=False)
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise RuntimeError(
            "what this model does depends on the values in a tensor, so torch.export cannot trace it. "
            'Use torch.compile(model, backend="vkops"), which can.'
        ) from error
    except AssertionError as error:
        if given.dynamic_shapes and "sources must not be empty" in str(error):
            raise _refusal("this model reshapes an input with dynamic sizes in place") from error
        if "metadata mutating ops on non-Fake" not in str(error):
            raise
        raise _refusal("this model reshapes a tensor in place, or assigns its data, that is no buffer of it") from error
    finally:
        for tensor, before in reversed(probe.seen.mode.saved.values()):  # they may be views of each other
            if not torch.equal(tensor, before):
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(before)
        # Export resets the modules' attributes, but leaves copies of their lists and dicts. Put the originals back,
        # and then redo the changes to plain attributes that the reset discarded.
        for module, contents in attributes:
            vars(module).update(contents)
        owners = {id(vars(module)) for module, _ in attributes}
        for slot, _, new in probe.seen.others:
            if id(slot.owner) in owners:
                slot.put(new)


def _unwrapped(exported: Exported) -> Exported:
    """Replaces each wrapper subclass in the model's state with the plain tensors inside it."""
    graph = subclasses.with_inner_inputs(exported.graph, exported.state, "val")
    parts = [
        (part, f"{key}{path}" if path else key, None if path else slot)
        for tensor, key, slot in zip(exported.state, exported.keys, exported.slots, strict=True)
        for path, part in subclasses.inner_tensors(tensor)
    ]
    state, keys, slots = map(list, zip(*parts, strict=True))
    constants = subclasses.unwrapper(exported.constants)(exported.constants)
    return exported._replace(graph=graph, state=state, keys=keys, slots=slots, constants=constants)


def _export_once(model: Callable[..., Any], given: Inputs, seen: _Observations) -> Exported:
    """Exports the model, finds where it keeps each tensor of its state, and records its changes in `seen`."""
    before = _snapshot(model)
    exported = _run_export(_Probe(model, seen, given.structure), given)
    assigned = [change.slot for change in seen.assigned]
    if tied := [slot for slot in assigned if len(before.slots[id(slot.get())]) > 1]:
        for slot in tied:  # the assignment unties this slot from the others, so it needs its own graph input
            slot.put(slot.get().detach())
        return _export_once(model, given, seen)
    weights, constants = exported.state_dict, exported.constants
    specs = [spec for spec in exported.graph_signature.input_specs if spec.target is not None]
    state = [weights[spec.target] if spec.target in weights else constants[spec.target] for spec in specs]
    lifted = [spec.kind == torch.export.graph_signature.InputKind.CONSTANT_TENSOR for spec in specs]
    slots = [next(iter(before.slots[id(tensor)]), None) for tensor in state]
    read = [slot for slot, node in zip(slots, exported.graph.nodes, strict=False) if slot and node.users]
    for slot, old, new in seen.assigned:
        if any(map(slot.matches, read)) and (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            raise _refusal(f"this model changes the shape, dtype or device of {slot.name}")
    made = Exported(
        _without_marker_views(exported.graph_module),
        state,
        [id(tensor) if constant else spec.target for spec, tensor, constant in zip(specs, state, lifted, strict=True)],
        list(itertools.compress(state, lifted)),
        slots,
        assigned,
        exported.call_spec.out_spec.child(0),
        before.modules,
        seen.mode.queries,
        given.dynamic_shapes is not None,
    )
    return _unwrapped(made) if any(map(tracing.is_wrapper, state)) else made


@garbage.collecting_rarely()
def export(model: Callable[..., Any], given: Inputs) -> Exported:
    """Exports `model` for the inputs `given`. Raises if a call changes Python state.

    A first call is allowed to initialise state, provided that a second call changes nothing and gives the same graph.
    """
    runtime.opened()  # raises in a forked child, where the lock may never be released
    alone = threading.active_count() == 1
    first, second = _Observations(None), _Observations(None if alone else set())

    def by_model(changes: list[Change]) -> list[Change]:
        """Keeps the changes to state that the model's code names. Other threads may have made the rest."""
        if alone or not changes:
            return changes
        reachable = _snapshot(model, second.names or set())
        return [change for change in changes if reachable.covers(change.slot)]

    with tracing.compile_lock(), tracing.without_tracing():
        try:
            exported = _export_once(model, given, first)
            if first.others:
                same = exported.same_graph(_export_once(model, given, second))
                if changed := by_model(second.others) or (not same and (by_model(first.others) or first.others)):
                    raise _refusal(f"a call of this model changes {changed[0].slot.name}")
            return exported
        except BaseException:
            objects.undo(by_model(first.others + second.others))
            raise
