"""Binds the nodes of a dynamic segment to the sizes of one call, without tensors or the dispatcher.

An *operation* is a node's target with its constant arguments. A *step* is an operation bound to the layouts and sizes
of its sources. Equal operations and equal layouts are one object, so a model's repeated layers share their steps.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import is_size, is_tensor, reads_raw_memory, value
from torch_vkops.dispatch.library import DEFINED
from torch_vkops.execution import precision, templates
from torch_vkops.execution.bound import BoundLaunch, BoundPlan, Layout, selector
from torch_vkops.execution.capture import Output, has_placeholder
from torch_vkops.plan.operand import VECTOR_BYTES
from torch_vkops.plan.planner import Plan
from torch_vkops.torch_device import internals, module, placeholders, symbolic_tensor, tensors
from torch_vkops.torch_device.tracing import OpOverload

_KEPT = 4096  # steps and sources, for one segment. A full cache is cleared, so that hits need no LRU bookkeeping
_META = torch.device("meta")
_SLOTS = range(1 << 20)  # a launch's `select` picks its own slots from this, or the last two for ZEROS and FAULT


class Unbindable(Exception):
    """Raised for a call that has to run on real tensors."""


@dataclass(eq=False, slots=True)
class Source:
    """What a step knows of an argument. It is a `Layout` for a tensor on the device, and otherwise a scalar."""

    argument: Any

    @property
    def is_tensor(self) -> bool:
        return type(self.argument) is Layout


class _Argument(NamedTuple):
    """Marks the place of an operation's source among its constant arguments."""

    position: int


def _filled(item: Any, sources: Sequence[Any]) -> Any:
    if type(item) is _Argument:
        return sources[item.position]
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)([_filled(part, sources) for part in item])
    return item


class Operation:
    """A kernel from a node's sources to the list of its results.

    `taken` picks the results of a target that has several. `varying` has the positions of the tensors that are not
    constants, whose packed copies cannot be cached.
    """

    def __init__(self, target: Any, args: Any, kwargs: Any, taken: Sequence[int] | None, varying: list[int]) -> None:
        self._target, self._args, self._kwargs, self._taken, self._varying = target, args, kwargs, taken, varying
        overload = isinstance(target, OpOverload)
        self.may_view = overload and target.is_view and target.namespace == "aten"
        self.traceable = not (overload and target in DEFINED and target.namespace != "vkops")

    def __call__(self, *sources: Any) -> list[Any]:
        capture, target = placeholders.state.capture, self._target
        if capture:
            capture.pack_on_each_call([tensors.locate(sources[position])[0] for position in self._varying])
            if capture.symbolic:  # the dispatcher would fix the value of a symbol that comes without a tensor
                target = symbolic_tensor.HANDLERS.get(target, target)
        named = {name: _filled(item, sources) for name, item in self._kwargs.items()}
        result = target(*_filled(self._args, sources), **named)
        return [result] if self._taken is None else [result[index] for index in self._taken]


_operations: weakref.WeakValueDictionary[tuple[Any, ...], Operation] = weakref.WeakValueDictionary()


def _operation(node: Node, results: Sequence[Node], constants: dict[Node, Any]) -> Operation:
    """Returns the one operation for all nodes that do the same to sources of the same traced shapes."""
    sources = node.all_input_nodes
    args, kwargs = map_arg((node.args, node.kwargs), lambda source: _Argument(sources.index(source)))
    taken: Any = None if is_tensor(node) else tuple(result.args[1] for result in results)
    varying = [position for position, source in enumerate(sources) if is_tensor(source) and source not in constants]
    traced = [(value(s).shape, value(s).dtype) if is_tensor(s) else s.meta.get("size") for s in sources]
    key = node.target, repr((args, kwargs)), taken, *varying, None, *traced
    return _operations.get(key) or _operations.setdefault(key, Operation(node.target, args, kwargs, taken, varying))


class BoundStep(NamedTuple):
    """An operation bound to its sources. Steps with the same `form` access the same slots in the same way."""

    results: list[Source]
    form: object
    launches: Sequence[BoundLaunch]
    numbers: list[int]  # the byte sizes of the new buffers and of the temporaries, and then the results' offsets
    outputs: Sequence[Any]  # each result's `Output`, whose owner counts the sources and then the new buffers
    plan: BoundPlan | None


class Binder:
    """Binds a segment's nodes. Values are numbered: first the constants, then the inputs, then each node's results.

    `sources` has the numbers of each node's sources, and `outputs` those of the segment's results.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], constants: dict[Node, Any]
    ) -> None:
        """Raises `Unbindable` if the nodes depend on more than the layouts of their sources."""
        self._interned: dict[Any, Source] = {}  # the one source for each layout and scalar
        self._forms: dict[Any, object] = {}
        self._steps: dict[tuple[Any, ...], BoundStep] = {}
        self._settings: tuple[Any, ...] = ()
        self._constants = list(map(self.source, constants.values()))
        self._calls: list[tuple[Operation, Callable[[Sequence[Source]], Any]]] = []
        self.sources: list[list[int]] = []
        number = {node: index for index, node in enumerate((*constants, *inputs))}
        for node in nodes:
            if node in number:  # an item of an earlier node's results
                continue
            results = [node] if is_tensor(node) else list(node.users)
            unpacked = is_tensor(node) or all(user.target is operator.getitem for user in results)
            if reads_raw_memory(node) or not unpacked or not all(is_tensor(r) and value(r).on_device for r in results):
                raise Unbindable
            self.sources.append([number[source] for source in node.all_input_nodes])
            self._calls.append((_operation(node, results, constants), selector(self.sources[-1])))
            number |= {result: index for index, result in enumerate(results, len(number))}
        if not all(node in number for node in outputs) or not all(is_tensor(n) or is_size(n) for n in inputs):
            raise Unbindable
        self.outputs = [number[node] for node in outputs]

    def source(self, item: Any) -> Source:
        """Returns the source for a tensor, a `Layout` or a scalar."""
        if type(item) is Layout:
            return self._tensor(item)
        if not isinstance(item, torch.Tensor):
            return self._interned.get(key := repr(item)) or self._interned.setdefault(key, Source(item))
        if not has_placeholder(item) or (item.is_cpu and item.dim()):
            raise Unbindable
        if item.is_cpu:
            return Source(item)
        return self._tensor((item.shape, item.stride(), item.dtype, tensors.locate(item)[1] % VECTOR_BYTES))

    def _tensor(self, fields: tuple[Any, ...]) -> Source:
        return self._interned.get(fields) or self._interned.setdefault(fields, Source(Layout._make(fields)))

    def bind(self, inputs: Iterable[Any]) -> tuple[list[BoundStep], list[Source]]:
        """Returns each node's step, and the source for each value. Raises `Unbindable` if a node needs the host."""
        deterministic = torch.are_deterministic_algorithms_enabled()
        settings = torch.get_default_dtype(), deterministic, module.benchmark, precision.current()
        if settings != self._settings or len(self._steps) + len(self._interned) > _KEPT:
            self._settings, self._steps, self._interned = settings, {}, {}
            if len(self._forms) > _KEPT:
                self._forms = {}
        values, steps, known = [*self._constants, *map(self.source, inputs)], [], self._steps
        with torch.no_grad(), internals.below_autograd(), internals.without_autocast():
            for operation, pick in self._calls:
                if (step := known.get(key := (operation, pick(values)))) is None:
                    step = known[key] = self._step(operation, key[1])
                steps.append(step)
                values += step.results
        return steps, values

    def _step(self, operation: Operation, sources: Sequence[Source]) -> BoundStep:
        arguments = tuple([source.argument for source in sources])
        if outputs := _views(operation, arguments):
            offsets = [output.offset for output in outputs]
            form: Any = tuple(map(bool, offsets))
            return BoundStep(
                self._results(sources, outputs), self._forms.setdefault(form, object()), (), offsets, outputs, None
            )
        call = templates.bind(operation, arguments, {}, operation.traceable)
        if call is None or None in call.outputs:
            raise Unbindable
        plan, found = call.bound, cast(list[Output], call.outputs)
        form = (
            tuple([(launch.select(_SLOTS), launch.reads, launch.writes) for launch in plan.launches]),
            tuple([(output.owner, output.layout is None, not output.offset) for output in found]),
            len(call.sizes),
            *plan.packings,
        )
        numbers = [*call.sizes, *plan.sizes, *[output.offset for output in found]]
        results = self._results(sources, found)
        return BoundStep(results, self._forms.setdefault(form, object()), plan.launches, numbers, found, plan)

    def _results(self, sources: Sequence[Source], outputs: Sequence[Any]) -> list[Source]:
        results = []
        for owner, layout, offset in outputs:
            base: Any = sources[owner] if owner < len(sources) else None
            start = base.argument.misalignment if base else 0
            results.append(self._tensor((*layout, (start + offset) % VECTOR_BYTES)) if layout else base)
        return results

    def dry_run(self, inputs: Iterable[Any], seen: dict[Any, list[Source]]) -> list[Plan]:
        """Makes the templates for a call, and returns the plans that it had to capture. It creates no pipeline.

        `seen` collects the results of operations, for later dry runs.
        """
        values = [*self._constants, *map(self.source, inputs)]
        plans: list[Plan] = []
        with torch.no_grad(), internals.below_autograd(), internals.without_autocast():
            for operation, pick in self._calls:
                if (key := (operation, pick(values))) not in seen:
                    arguments = tuple([source.argument for source in key[1]])
                    outputs = _views(operation, arguments)
                    if (
                        outputs := outputs or templates.anticipate(operation, arguments, operation.traceable, plans)
                    ) is None:
                        raise Unbindable
                    seen[key] = self._results(key[1], outputs)
                values += seen[key]
        return plans


def _views(operation: Operation, arguments: Sequence[Any]) -> list[Output] | None:
    """Returns where the results are if they are all views. PyTorch's meta tensors tell that faster than a template."""
    if not operation.may_view:
        return None
    shape, strides, dtype, _ = arguments[0]
    base = torch.empty_strided(shape, strides, dtype=dtype, device=_META)
    results, storage = operation(base, *arguments[1:]), base.untyped_storage()
    if any(result.untyped_storage() is not storage for result in results):
        return None
    return [Output(0, (t.shape, t.stride(), dtype), t.storage_offset() * dtype.itemsize) for t in results]
