"""Runs an exported graph with frozen copies of its weights, and with the model's own state."""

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
from torch_vkops.dispatch import fallback, library
from torch_vkops.errors import NoDeviceError
from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.registration import DEVICE

LAYOUTS_KEPT = 4


def described(item: Any) -> Any:
    return (item.shape, item.dtype, item.device) if isinstance(item, torch.Tensor) else (type(item), item)


def in_words(item: Any) -> str:
    if isinstance(item[0], torch.Size):
        return f"{tuple(item[0])} {item[1]} on {item[2]}"
    return repr(item[1]) if isinstance(item[1], int | float | str | None) else f"an object of type {item[0].__name__}"


def expect(item: Any, expected: Any, what: str) -> None:
    if described(item) != expected:
        raise RuntimeError(
            f"this model was compiled for {in_words(expected)} as {what}, but got {in_words(described(item))}. "
            f"Compile it again for that, or {ADVICE}, which takes any shape."
        )


def newest(kept: dict[Any, Any], key: Any, item: Any) -> dict[Any, Any]:
    return dict(list(kept.items())[1 - LAYOUTS_KEPT :]) | {key: item}


class _Variant(NamedTuple):
    function: Callable[[Sequence[Any]], Sequence[Any]]  # of the live state followed by the inputs
    written: list[int]  # of those


class Shared(NamedTuple):
    """What the exports of one model have in common, by the key of a weight."""

    copies: dict[str | int, torch.Tensor]
    thawed: set[str | int]  # those that a call has written to through an input


class FrozenGraph:
    """An exported graph, traced for each set of strides: they decide which of its steps copy and which give a view.

    The state that a call writes or replaces is *live*, as are the buffers that it returns: each call takes that from
    the model. Of the rest it keeps copies.
    """

    def __init__(self, exported: Exported, inputs: Sequence[Any], settings: Settings, shared: Shared) -> None:
        self._graph, self._assigned, self._settings = exported.graph, exported.assigned, settings
        self._store, self._lock = constants.Store(), threading.RLock()
        state, nodes = exported.state, list(self._graph.graph.nodes)
        self._examples, self._keys, self._thawed = trace.describe(state), exported.keys, shared.thawed
        self._on_cpu = executable.is_on_cpu([*state, *inputs, *internals.leaves([n.meta.get("val") for n in nodes])])
        used = [index for index in range(len(state)) if nodes[index].users]
        replaced = {i for i in used if (slot := exported.slots[i]) and any(map(slot.matches, self._assigned))}
        replaced |= {index for index in used if self._keys[index] in shared.thawed}
        traced = self._trace(self._examples + trace.describe(inputs, len(state)), set(used) - replaced)
        returned = {index for index in traced.returned if index in used and not isinstance(state[index], Parameter)}
        live = {
            i: exported.slots[i] or _holding(state[i]) for i in used if i in {*replaced, *traced.written, *returned}
        }
        originals = {index: state[index] for index in used if index not in live}
        self._regions = Regions(originals.values())
        self._places = {i: (weakref.ref(t.untyped_storage()), t.storage_offset()) for i, t in originals.items()}
        self._copies = {index: shared.copies[key] for index in originals if (key := self._keys[index]) in shared.copies}
        variant = self._bind(traced, list(live), originals)
        shared.copies.update({self._keys[index]: copy for index, copy in self._copies.items()})
        # One pair, since the variants take the live state in its order.
        self._current = live, {self._key([*(slot.get() for slot in live.values()), *inputs]): variant}
        self.is_pure = traced.is_pure and not self._assigned

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        live, variants = self._current
        given = [*map(self._fetch, live.items()), *inputs] if live else inputs
        function, written = variants.get(key := self._key(given)) or self._add(key, live, given)
        if written and self._thaw([given[index] for index in written]):
            return self(inputs)
        results = function(given)
        if not self._assigned:
            return results
        count = len(results) - len(self._assigned)
        for slot, item in zip(self._assigned, results[count:], strict=True):
            slot.now().put(item)
        return results[:count]

    def _fetch(self, live: tuple[int, Slot]) -> torch.Tensor:
        (shape, _, dtype, device, _), item = self._examples[live[0]], live[1].now().get()
        expect(item, (torch.Size(shape), dtype, device), live[1].name)
        return item

    def _key(self, given: Sequence[Any]) -> tuple[Any, ...]:
        strides = [item.stride() for item in given if isinstance(item, torch.Tensor)]
        return *strides, self._on_cpu and autocast.cpu_dtype(), library.redefinitions

    def _thaw(self, written: Sequence[torch.Tensor]) -> bool:
        """Makes live the weights that a call is about to write to through another tensor. Returns whether any are."""
        if all(self._regions.find(tensor) is None for tensor in written):
            return False
        with self._lock:
            live, targets, thawed = self._current[0], Regions(written), {}
            for index, (reference, offset) in self._places.items():
                if index not in live and (storage := reference()) is not None:
                    shape, strides, dtype, device, _ = self._examples[index]
                    weight = torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)
                    if targets.find(weight) is not None:
                        thawed[index] = _holding(weight)
            if thawed:
                self._current = live | thawed, {}
                self._thawed.update(self._keys[index] for index in thawed)
            return bool(thawed)

    def _add(self, key: tuple[Any, ...], live: dict[int, Slot], given: Sequence[Any]) -> _Variant:
        runtime.opened()  # raises in a forked child, where the lock may never be released
        with self._lock:
            if self._current[0] is live and key in self._current[1]:
                return self._current[1][key]
            layouts = trace.describe(given, len(self._examples))
            state = dict(enumerate(self._examples)) | dict(zip(live, layouts, strict=False))
            traced = self._trace([*state.values(), *layouts[len(live) :]], self._copies.keys() - live.keys())
            variant = self._bind(traced, list(live), {})
            if self._current[0] is live:
                self._current = live, newest(self._current[1], key, variant)
            return variant

    def _trace(self, examples: Sequence[Any], weights: set[int]) -> "Executable | _WithoutDevice":
        try:
            runtime.adapter()
        except NoDeviceError as error:
            return _WithoutDevice(self._graph, examples, sorted(weights), str(error))
        return Executable(self._graph, examples, sorted(weights), self._on_cpu, self._settings)

    def _bind(
        self, traced: "Executable | _WithoutDevice", live: list[int], originals: dict[int, torch.Tensor]
    ) -> _Variant:
        """Copies the `originals` that have no copy yet. What folding replaces on the device is kept on the host."""
        uploaded: dict[int, tuple[weakref.ref[Any], tuple[Any, ...]]] = {}

        def weight(index: int, moving: bool = self._on_cpu) -> torch.Tensor:
            known = self._copies.get(index)
            source = originals[index].detach() if known is None else known
            copy = source.to(DEVICE if moving else self._examples[index].device, copy=known is None)
            if tensors.is_ours(copy):
                uploaded[index] = weakref.ref(copy.untyped_storage()), (copy.shape, copy.stride(), copy.dtype, 0)
            return copy

        function, order = traced.bind(weight, self._store), [*live, *range(len(self._examples), traced.input_count)]
        kept = {index: weight(index, moving=False) for index in traced.varying if index not in order}
        for index in originals.keys() - self._copies.keys():
            if index in kept:
                self._copies[index] = kept[index]
            elif index in uploaded and (storage := uploaded[index][0]()) is not None:
                self._copies[index] = tensors.view_of(storage, *uploaded[index][1])
            else:
                self._copies[index] = originals[index].detach().to("cpu", copy=True)
        picks = [kept[index] if index in kept else order.index(index) for index in traced.varying]
        return _Variant(
            lambda given: function(*[given[pick] if type(pick) is int else pick for pick in picks]),
            [order.index(index) for index in traced.written if index in order],
        )


def _holding(tensor: torch.Tensor) -> Slot:
    """For a tensor of which we do not know where the model keeps it."""
    return Slot("a tensor that it writes to", {0: tensor}, 0)


class _WithoutDevice:
    """As an `Executable`, on the CPU."""

    is_pure = False

    def __init__(self, graph: Any, examples: Sequence[Any], weights: Sequence[int], reason: str) -> None:
        self._graph, self._reason, self.input_count = graph, reason, len(examples)
        traced = trace.trace(graph, examples, weights, moving=False)
        self.written, self.returned = traced.inputs_in(traced.mutated()), traced.inputs_in(traced.returned())
        self.varying = [
            index for index, node in zip(range(len(examples)), graph.graph.nodes, strict=False) if node.users
        ]

    def bind(self, weight: object, store: object) -> Callable[..., Sequence[Any]]:
        def run(*given: Any) -> Sequence[Any]:
            fallback.report_no_device("the compiled model", self._reason)
            with torch.no_grad():
                return self._graph(*map(dict(zip(self.varying, given, strict=True)).get, range(self.input_count)))

        return run
