"""Runs an exported graph with frozen copies of its weights, while sharing its mutable state with the model."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from torch_vkops import runtime
from torch_vkops.compiler import autocast, constants, executable, trace
from torch_vkops.compiler.aliasing import Regions
from torch_vkops.compiler.executable import Executable, Settings
from torch_vkops.compiler.export import ADVICE, Exported
from torch_vkops.compiler.objects import Slot
from torch_vkops.compiler.sizes import Numbers
from torch_vkops.compiler.symbols import DynamicInputs, Symbols, numbers_of
from torch_vkops.dispatch import library
from torch_vkops.errors import NoDeviceError
from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.registration import DEVICE

LAYOUTS_KEPT = 4
_graphs: "weakref.WeakSet[FrozenGraph]" = weakref.WeakSet()
_graphs_lock = threading.RLock()


def signature(item: Any) -> Any:
    """Returns what an input must match on every call: a tensor's shape, dtype and device, or the value itself."""
    return (item.shape, item.dtype, item.device) if isinstance(item, torch.Tensor) else (type(item), item)


def signature_text(item: Any) -> str:
    if isinstance(item[0], torch.Size):
        return f"{tuple(item[0])} {item[1]} on {item[2]}"
    return repr(item[1]) if isinstance(item[1], int | float | str | None) else f"an object of type {item[0].__name__}"


def wrong_input(item: Any, expected: Any, what: str) -> RuntimeError:
    """Returns the error for an `item`, which the message calls `what`, that lacks the `expected` signature."""
    return RuntimeError(
        f"this model was compiled for {signature_text(expected)} as {what}, but got {signature_text(signature(item))}. "
        f"Compile it again for that, or {ADVICE}, which takes any shape."
    )


def with_entry(kept: list[Any], entry: Any) -> list[Any]:
    """Returns a copy of the cache `kept` with a new first entry, without the oldest ones beyond `LAYOUTS_KEPT`."""
    return [entry, *kept][:LAYOUTS_KEPT]


class _Specialised(NamedTuple):
    """A graph compiled for one set of strides or, if it is dynamic, for all the sizes and strides that it accepts."""

    key: tuple[Any, ...]
    accepts: Callable[[Numbers], bool]
    function: Callable[..., Sequence[Any]]  # takes the live state followed by the inputs, and then their numbers
    written: list[int]  # the indices of the arguments that `function` writes


class Shared(NamedTuple):
    """What all exports of one model share. Weights are identified by `Exported.keys`."""

    copies: dict[str | int, torch.Tensor]  # the frozen copy of each weight
    unfrozen: set[str | int]  # the weights that a call has written through an input that aliases them


def live_slots() -> list[Slot]:
    """Returns where the live state of every frozen graph is kept."""
    with _graphs_lock:
        graphs = list(_graphs)
    return [slot for graph in graphs for slot in (*graph._assigned, *graph._current[0].values())]


def live_ids() -> set[int]:
    """Returns the ids of the tensors that are now in the `live_slots`."""
    return {id(slot.now().get()) for slot in live_slots()}


def _find(variants: Sequence[_Specialised], key: tuple[Any, ...], numbers: Numbers) -> _Specialised | None:
    for variant in variants:
        if variant.key == key and (not numbers or variant.accepts(numbers)):
            return variant
    return None


class FrozenGraph:
    """Runs an exported graph. It compiles once for each set of strides, which decide what is a copy and what a view.

    State that a call writes or replaces, and buffers that it returns, are *live*: each call reads them from the model.
    So is state that another `FrozenGraph` writes or replaces. All the rest is *frozen*: the graph keeps its own copies.
    """

    def __init__(self, exported: Exported, inputs: Sequence[Any], settings: Settings, shared: Shared) -> None:
        self._graph, self._assigned, self._settings = exported.graph, exported.assigned, settings
        self._store, self._lock = constants.Store(), threading.RLock()
        state, nodes = exported.state, list(self._graph.graph.nodes)
        self._examples, self._keys, self._unfrozen = trace.describe(state), exported.keys, shared.unfrozen
        self.on_cpu = executable.is_on_cpu([*state, *inputs, *internals.leaves([n.meta.get("val") for n in nodes])])
        used = [index for index in range(len(state)) if nodes[index].users]
        replaced = {i for i in used if (slot := exported.slots[i]) and any(map(slot.matches, self._assigned))}
        replaced |= {index for index in used if self._keys[index] in shared.unfrozen}
        self._dynamic = DynamicInputs(exported.fake_inputs() if exported.is_dynamic else (), any_strides=True)
        self._input_count = len(inputs) if self._dynamic.indices else 0  # of the inputs that `_key` leaves out
        traced = self._trace(self._examples + trace.describe(inputs, len(state)), set(used) - replaced)
        returned = {index for index in traced.returned if index in used and not isinstance(state[index], Parameter)}
        mutable = {*replaced, *traced.written, *returned}
        live = {index: exported.slots[index] or _detached_slot(state[index]) for index in used if index in mutable}
        originals = {index: state[index] for index in used if index not in live}
        self._regions = Regions(originals.values())
        self._places = {i: (weakref.ref(t.untyped_storage()), t.storage_offset()) for i, t in originals.items()}
        self._copies = {index: shared.copies[key] for index in originals if (key := self._keys[index]) in shared.copies}
        layouts = self._key([*(slot.get() for slot in live.values()), *inputs])
        variant = self._bind(traced, layouts, list(live), originals)
        shared.copies.update({self._keys[index]: copy for index, copy in self._copies.items()})
        # These two are always replaced together, since the variants take the live state in the order of `live`.
        self._current = live, [variant]
        self.is_pure = traced.is_pure and not self._assigned
        self._changed = [*self._assigned, *(slot for index, slot in live.items() if index in traced.written)]
        with _graphs_lock:
            others = list(_graphs)
            _graphs.add(self)
        for other in others:
            other._follow(self._changed)
            self._follow(other._changed)

    def _follow(self, slots: Sequence[Slot]) -> None:
        """Makes live any frozen weights that share memory with the tensors in `slots`."""
        found = [(item, slot) for slot in slots if isinstance(item := slot.now().get(), torch.Tensor)]
        self._unfreeze([item for item, _ in found], found)

    def __call__(self, inputs: Sequence[Any], **options: Any) -> Sequence[Any]:
        """Runs the graph. A pure graph that is `on_cpu` takes the keywords of `host.round_trip`."""
        live, variants = self._current
        given = [*map(self._fetch, live.items()), *inputs] if live else inputs
        key, numbers = self._key(given), numbers_of(self._dynamic.indices, given)
        _, _, function, written = _find(variants, key, numbers) or self._add_variant(key, numbers, live, given)
        if written and self._unfreeze([given[index] for index in written]):
            return self(inputs, **options)
        results = function(given, numbers, **options)
        if not self._assigned:
            return results
        count = len(results) - len(self._assigned)
        for slot, item in zip(self._assigned, results[count:], strict=True):
            slot.now().put(item)
        return results[:count]

    def _fetch(self, live: tuple[int, Slot]) -> torch.Tensor:
        """Reads one live tensor from the model, and raises if its shape, dtype or device has changed."""
        (shape, _, dtype, device, _), item = self._examples[live[0]], live[1].now().get()
        if signature(item) != (expected := (torch.Size(shape), dtype, device)):
            raise wrong_input(item, expected, live[1].name)
        return item

    def _key(self, given: Sequence[Any]) -> tuple[Any, ...]:
        strides = [item.stride() for item in given[: len(given) - self._input_count] if isinstance(item, torch.Tensor)]
        return *strides, autocast.state(), torch.get_default_dtype(), library.redefinitions

    def _unfreeze(self, written: Sequence[torch.Tensor], slots: Sequence[tuple[torch.Tensor, Slot]] = ()) -> bool:
        """Makes live any frozen weights that share memory with `written`, and returns whether there were any.

        A weight that is one of the tensors in `slots` is from then on read from that tensor's slot.
        """
        if all(self._regions.find(tensor) is None for tensor in written):
            return False
        with self._lock:
            live, targets, unfrozen = self._current[0], Regions(written), {}
            for index, (reference, offset) in self._places.items():
                if index not in live and (storage := reference()) is not None:
                    shape, strides, dtype, device, _ = self._examples[index]
                    weight = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)
                    if targets.find(weight) is not None:
                        own = (slot for item, slot in slots if item.dtype == dtype and weight.is_set_to(item))
                        unfrozen[index] = next(own, None) or _detached_slot(weight)
            if unfrozen:
                self._current = live | unfrozen, []
                self._unfrozen.update(self._keys[index] for index in unfrozen)
            return bool(unfrozen)

    def _add_variant(
        self, key: tuple[Any, ...], numbers: Numbers, live: dict[int, Slot], given: Sequence[Any]
    ) -> _Specialised:
        """Compiles the graph for the strides of `given`, and caches the result under `key`."""
        runtime.opened()  # raises in a forked child, where the lock may never be released
        with self._lock:
            if self._current[0] is live and (found := _find(self._current[1], key, numbers)):
                return found
            layouts = trace.describe(given, len(self._examples))
            state = dict(enumerate(self._examples)) | dict(zip(live, layouts, strict=False))
            traced = self._trace([*state.values(), *layouts[len(live) :]], self._copies.keys() - live.keys())
            variant = self._bind(traced, key, list(live), {})
            if self._current[0] is live:
                self._current = live, with_entry(self._current[1], variant)
            return variant

    def _trace(self, examples: Sequence[Any], weights: set[int]) -> "Executable | _WithoutDevice":
        try:
            runtime.adapter()
        except NoDeviceError as error:
            return _WithoutDevice(self._graph, examples, sorted(weights), str(error))
        names, bounds = self._dynamic.names(examples), self._dynamic.bounds
        made = Executable(self._graph, examples, sorted(weights), self.on_cpu, self._settings, names, bounds)
        self._dynamic.learn(made.fixed)
        return made

    def _bind(
        self,
        traced: "Executable | _WithoutDevice",
        key: tuple[Any, ...],
        live: list[int],
        originals: dict[int, torch.Tensor],
    ) -> _Specialised:
        """Binds `traced` to the frozen weights, and copies any of `originals` that has no frozen copy yet.

        If folding has replaced a weight on the device, its copy is kept in host memory, for compiling later variants.
        """
        uploaded: dict[int, tuple[weakref.ref[Any], tuple[Any, ...]]] = {}

        def weight(index: int, to_device: bool = self.on_cpu) -> torch.Tensor:
            known = self._copies.get(index)
            source = originals[index].detach() if known is None else known
            copy = source.to(DEVICE if to_device else self._examples[index].device, copy=known is None)
            if tensors.is_ours(copy):
                uploaded[index] = weakref.ref(copy.untyped_storage()), (copy.shape, copy.stride(), copy.dtype, 0)
            return copy

        function, order = traced.bind(weight, self._store), [*live, *range(len(self._examples), traced.input_count)]
        kept = {index: weight(index, to_device=False) for index in traced.varying if index not in order}
        for index in originals.keys() - self._copies.keys():
            if index in kept:
                self._copies[index] = kept[index]
            elif index in uploaded and (storage := uploaded[index][0]()) is not None:
                self._copies[index] = tensors.view_of(storage, *uploaded[index][1])
            else:
                self._copies[index] = originals[index].detach().to("cpu", copy=True)
        picks = [kept[index] if index in kept else order.index(index) for index in traced.varying]

        def run(given: Sequence[Any], numbers: Numbers, **options: Any) -> Sequence[Any]:
            return function(*[given[pick] if type(pick) is int else pick for pick in picks], *numbers, **options)

        return _Specialised(
            key, traced.accepts, run, [order.index(index) for index in traced.written if index in order]
        )


def _detached_slot(tensor: torch.Tensor) -> Slot:
    """Returns a slot outside the model, for a live tensor whose place in the model is unknown."""
    return Slot("a tensor that it writes to", {0: tensor}, 0)


class _WithoutDevice:
    """Takes the place of `Executable` when there is no Vulkan device, and runs the graph on the CPU."""

    is_pure = False

    def __init__(self, graph: Any, examples: Sequence[Any], weights: Sequence[int], reason: str) -> None:
        self._run, self.input_count = executable.without_device(graph, reason), len(examples)
        traced = trace.trace(graph, Symbols(examples, {}), weights, to_device=False)
        self.written, self.returned = traced.inputs_in(traced.mutated()), traced.inputs_in(traced.returned())
        nodes = list(graph.graph.nodes)
        self.varying = [index for index in range(len(examples)) if nodes[index].users]

    def accepts(self, numbers: Numbers) -> bool:
        return True

    def bind(self, weight: object, store: object) -> Callable[..., Sequence[Any]]:
        return lambda *given: self._run(*map(dict(zip(self.varying, given, strict=False)).get, range(self.input_count)))
