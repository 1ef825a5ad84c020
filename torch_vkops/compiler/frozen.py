"""The front end for `torch_vkops.compile`, which freezes a model's weights and accepts the declared input shapes."""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_vkops.compiler import autocast, executable, trace
from torch_vkops.compiler.baseline import Baseline
from torch_vkops.compiler.executable import Settings
from torch_vkops.compiler.export import ADVICE, Exported, Inputs, export
from torch_vkops.compiler.frozen_graph import (
    LAYOUTS_KEPT,
    FrozenGraph,
    Shared,
    live_ids,
    signature,
    signature_text,
    with_entry,
    wrong_input,
)
from torch_vkops.compiler.modes import Modes
from torch_vkops.compiler.ranges import Ranges
from torch_vkops.dispatch import library
from torch_vkops.errors import warn
from torch_vkops.plan.operand import dense_strides, memory_order
from torch_vkops.torch_device import internals, tracing


def _repeats(inputs: Sequence[Any]) -> tuple[int, ...]:
    """Returns the position at which each tensor first occurs, or () if none occurs twice."""
    ids = [id(item) for item in inputs if isinstance(item, torch.Tensor)]
    return tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else ()


class _Export(NamedTuple):
    """One export of the model, with the inputs for which it is valid."""

    key: tuple[Any, ...]
    accepts: Callable[[Sequence[Any]], bool]
    graph: FrozenGraph
    results: Any  # the pytree spec of the results, or None for a single one


class _Frozen:
    """The callable that `torch_vkops.compile` returns. It checks each call's inputs and runs a `FrozenGraph`."""

    def __init__(
        self,
        model: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        ranges: Ranges | None,
        settings: Settings,
    ) -> None:
        inputs, self._structure = tracing.tree_flatten((args, kwargs))
        self._expected, self._keywords = list(map(signature, inputs)), list(kwargs)
        self._flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        self._settings, self._warn = settings, executable.gradient_warning()
        self._ranges, self._declared = ranges, ranges.declared if ranges else None
        distinct = internals.map_tensors(torch.Tensor.detach, inputs)  # no two are one tensor
        exported = export(model, Inputs(distinct, self._structure, self._declared))
        self._modes, self._shared = Modes(exported.modules), Shared({}, set())
        # Hold a module weakly, since it is exported again only after it changes. Hold it strongly if it queries
        # layouts, is given one tensor twice or has dynamic shapes, because those need further exports.
        weak = isinstance(model, torch.nn.Module) and not exported.queries and not _repeats(inputs) and not ranges
        self._model: Callable[[], Any] = weakref.ref(model) if weak else lambda: model
        self._first = exported._replace(state=[], slots=[], modules={})
        self._first_inputs = trace.describe(inputs)
        self._autocast = autocast.state()
        self._export = self._compiled((*self._key(inputs, with_offsets=False), ()), exported, inputs, self._shared)
        self._exports: list[_Export] = []  # the later ones, whose keys end with the state of `_modes`
        self._baseline = Baseline(model, exported, self._shared.copies) if ranges else None
        if self._export.graph.is_pure:
            self._export.graph(inputs)  # creates its pipelines and any replay now, so that the first real call is fast

    def __deepcopy__(self, memo: object) -> "_Frozen":
        """Returns the same object, as `deepcopy` does for a function."""
        return self

    @internals.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        internals.break_graph()
        if torch.is_grad_enabled():
            self._warn()
        inputs: Sequence[Any] = args
        if kwargs or not self._flat or self._signatures(args) != self._expected:
            inputs = self._flatten(args, kwargs)
        if self._ranges:
            self._ranges.check(inputs)
        library.refuse_derivatives("a compiled model", inputs)
        _, accepts, graph, structure = self._export
        other = self._first.queries or autocast.state() != self._autocast or (len(inputs) > 1 and _repeats(inputs))
        if other or (self._ranges and not accepts(inputs)):
            self._modes.check(self._verify)
            _, _, graph, structure = self._export_for(inputs)
            results = graph(inputs)
        elif not graph.is_pure:
            self._modes.check(self._verify)
            results = graph(inputs)
        elif graph.on_cpu:  # with no side effects, the device can start before the check, which may only raise
            results = graph(inputs, meanwhile=functools.partial(self._modes.check, self._verify))
        else:
            results = graph(inputs)
            self._modes.check(self._verify)
        return results[0] if structure is None else tracing.tree_unflatten(results, structure)

    def _signatures(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns what must equal `_expected`."""
        found = list(map(signature, inputs))
        if self._ranges and len(found) == len(self._expected):
            return list(itertools.starmap(self._ranges.with_example_sizes, enumerate(found)))
        return found

    def _compiled(self, key: tuple[Any, ...], exported: Exported, inputs: Sequence[Any], shared: Shared) -> _Export:
        accepts = exported.size_checker() if self._ranges else lambda inputs: True
        graph = FrozenGraph(exported, inputs, self._settings, shared)
        return _Export(key, accepts, graph, None if exported.results.is_leaf() else exported.results)

    def _key(self, inputs: Sequence[Any], with_offsets: bool) -> tuple[Any, ...]:
        """Returns the key of the export for these inputs. Layouts count only if the model queries them."""
        given = [item for item in inputs if isinstance(item, torch.Tensor) and self._first.queries]
        layouts = [(self._strides(item), item.storage_offset() if with_offsets else 0) for item in given]
        return len(self._shared.unfrozen), autocast.state(), *layouts

    def _strides(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        """Returns a key for a tensor's strides. With dynamic shapes, one export serves all sizes of a dense layout."""
        if self._ranges and tensor.stride() == dense_strides(tensor.shape, order := memory_order(tensor.stride())):
            return (order,)
        return tensor.shape, tensor.stride()

    def _export_for(self, inputs: Sequence[Any]) -> _Export:
        """Returns the export for the inputs' layouts and the current autocast dtype, making it if necessary.

        Python code can branch on strides, on the dtypes that autocast produces, and on whether two inputs are the same
        tensor, so one export may not fit all. It can also branch on sizes, and export assumes that none is 0 or 1.
        """
        with_offsets = "storage_offset" in self._first.queries
        key = *self._key(inputs, with_offsets), _repeats(inputs)
        if self._export.key == key and self._export.accepts(inputs):
            return self._export
        key = *key, self._modes.state  # `_verify` covers only the path of the first export
        found = next((each for each in self._exports if each.key == key and each.accepts(inputs)), None)
        if found is None:
            if (model := self._model()) is None:
                return self._export
            if self._baseline is None:  # with static shapes, a change would show on the first path too
                with autocast.restored(self._autocast):
                    self._verify("the model has changed")
            elif change := self._baseline.change():
                raise RuntimeError(
                    f"{change} has changed since torch_vkops.compile traced the model, which it must trace again for "
                    f"these inputs. Undo that, compile it again, or {ADVICE}, which follows such changes."
                )
            shapes = self._ranges.automatic(inputs) if self._ranges else None
            exported = export(model, Inputs(inputs, self._structure, shapes, with_offsets))
            if self._baseline:  # a first call on this path may have set something up
                self._baseline.renew(model)
            if not exported.queries <= self._first.queries:  # on this path the model asks more, so the key must grow
                self._first = self._first._replace(queries=self._first.queries | exported.queries)
                return self._export_for(inputs)
            # Copy the table: this export's constants are keyed by id, and their ids may be reused once they are freed.
            shared = self._shared._replace(copies=dict(self._shared.copies))
            found = self._compiled(key, exported, inputs, shared)
            if len(self._exports) == LAYOUTS_KEPT:
                warn(f"torch_vkops.compile keeps exporting a model again for other inputs, which is slow: {ADVICE}.")
            self._exports = with_entry(self._exports, found)
        return found

    def _verify(self, change: str) -> None:
        """Exports the model again after the described `change`, and raises unless the graph is the same."""
        inputs = [item.empty() if isinstance(item, trace.Example) else item for item in self._first_inputs]
        refusal = RuntimeError(
            f"{change} since torch_vkops.compile traced the model, and that changes what it does. "
            f"Compile it again, or {ADVICE}, which follows such changes."
        )
        if (model := self._model()) is None:
            raise refusal
        try:
            again = export(model, Inputs(inputs, self._structure, self._declared))
        except RuntimeError as error:
            raise refusal from error
        if not again.same_graph(self._first, live_ids()):
            raise refusal

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the flattened inputs, and raises unless they match the examples."""
        inputs, structure = tracing.tree_flatten(
            (args, {name: kwargs[name] for name in self._keywords if name in kwargs} | kwargs)
        )
        if structure != self._structure:
            before = tracing.tree_unflatten(list(map(signature_text, self._expected)), self._structure)
            raise TypeError(f"this model was compiled for other arguments: {before[0]} and the keywords {before[1]}")
        for index, (found, expected) in enumerate(zip(self._signatures(inputs), self._expected, strict=True)):
            if found != expected:
                raise wrong_input(inputs[index], expected, f"input {index}")
        return inputs


def compile(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | torch.Tensor,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a module or function for inputs like the examples, with a copy of its weights as they are now.

    The model and its inputs must be on the Vulkan device, or all on the CPU, in which case the results are CPU tensors.
    `dynamic_shapes` declares the sizes that may differ from the examples', as it does for `torch.export.export`.
    `mode="max-autotune"` turns the autotuner on, and `options={"skip": [...]}` skips the named passes.
    """
    if not isinstance(example_inputs, torch.Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple of the model's arguments, but got {type(example_inputs)}")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    kwargs, settings = dict(example_kwargs or {}), executable.settings(mode, options)
    ranges = None if dynamic_shapes is None else Ranges(model, args, kwargs, dynamic_shapes)
    return _Frozen(model, args, kwargs, ranges, settings)
