"""The front end for `torch_vkops.compile`, which freezes a model's weights and accepts one set of input shapes."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_vkops.compiler import autocast, executable, trace
from torch_vkops.compiler.executable import Settings
from torch_vkops.compiler.export import ADVICE, export
from torch_vkops.compiler.frozen_graph import FrozenGraph, Shared, check_input, signature, signature_text, with_entry
from torch_vkops.compiler.modes import Modes
from torch_vkops.dispatch import library
from torch_vkops.torch_device import internals, tracing


def _repeats(inputs: Sequence[Any]) -> tuple[int, ...]:
    """Returns the position at which each tensor first occurs, or () if none occurs twice."""
    ids = [id(item) for item in inputs if isinstance(item, torch.Tensor)]
    return tuple(map(ids.index, ids)) if len(set(ids)) < len(ids) else ()


class _Frozen:
    """The callable that `torch_vkops.compile` returns. It checks each call's inputs and runs a `FrozenGraph`."""

    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
    ) -> None:
        inputs, self._structure = tracing.tree_flatten((args, kwargs))
        self._expected, self._keywords = list(map(signature, inputs)), list(kwargs)
        self._flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        self._settings, self._warn = settings, executable.gradient_warning()
        exported = export(model, internals.map_tensors(torch.Tensor.detach, (args, kwargs)))  # no two are one tensor
        self._results, self._single = exported.results, exported.results.is_leaf()
        self._modes, self._shared = Modes(exported.modules), Shared({}, set())
        self._graph = FrozenGraph(exported, inputs, settings, self._shared)
        # Hold a module weakly, since it is exported again only after it changes. Hold it strongly if it queries layouts
        # or is given one tensor twice, because those need further exports.
        weak = isinstance(model, torch.nn.Module) and not exported.queries and not _repeats(inputs)
        self._model: Callable[[], Any] = weakref.ref(model) if weak else lambda: model
        self._first = exported._replace(state=[], slots=[], modules={})
        self._first_inputs = trace.describe(inputs)
        self._autocast = autocast.cpu_dtype()
        self._graphs = {(*self._key(inputs, with_offsets=False), ()): self._graph}
        if self._graph.is_pure:
            self._graph(inputs)  # records the replay now, so that the first real call is fast

    def __deepcopy__(self, memo: object) -> "_Frozen":
        """Returns the same object, as `deepcopy` does for a function."""
        return self

    @internals.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        internals.break_graph()
        if torch.is_grad_enabled():
            self._warn()
        inputs: Sequence[Any] = args
        if kwargs or not self._flat or list(map(signature, args)) != self._expected:
            inputs = self._flatten(args, kwargs)
        library.refuse_derivatives("a compiled model", inputs)
        if self._first.queries or autocast.cpu_dtype() != self._autocast or (len(inputs) > 1 and _repeats(inputs)):
            self._modes.check(self._verify)
            results = self._graph_for(inputs)(inputs)
        elif self._graph.is_pure:  # with no side effects, the device can start before the check, which may only raise
            results = self._graph(inputs)
            self._modes.check(self._verify)
        else:
            self._modes.check(self._verify)
            results = self._graph(inputs)
        return results[0] if self._single else tracing.tree_unflatten(results, self._results)

    def _key(self, inputs: Sequence[Any], with_offsets: bool) -> tuple[Any, ...]:
        """Returns the key in `_graphs` for these inputs. Layouts count only if the model queries them."""
        given = [item for item in inputs if isinstance(item, torch.Tensor) and self._first.queries]
        layouts = [(item.stride(), item.storage_offset() if with_offsets else 0) for item in given]
        return len(self._shared.unfrozen), autocast.cpu_dtype(), *layouts

    def _graph_for(self, inputs: Sequence[Any]) -> FrozenGraph:
        """Returns the graph for the inputs' layouts and the current autocast dtype, exporting it if necessary.

        Python code can branch on strides, on the dtypes that autocast produces, and on whether two inputs are the same
        tensor, so one export may not fit all.
        """
        with_offsets = "storage_offset" in self._first.queries
        found = self._graphs.get(key := (*self._key(inputs, with_offsets), _repeats(inputs)))
        if found is None:
            if (model := self._model()) is None:
                return self._graph
            exported = export(model, tracing.tree_unflatten(inputs, self._structure), with_offsets)
            # Copy the table: this export's constants are keyed by id, and their ids may be reused once they are freed.
            shared = self._shared._replace(copies=dict(self._shared.copies))
            found = FrozenGraph(exported, inputs, self._settings, shared)
            self._graphs = with_entry(self._graphs, key, found)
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
            again = export(model, tracing.tree_unflatten(inputs, self._structure))
        except RuntimeError as error:
            raise refusal from error
        if not again.same_graph(self._first):
            raise refusal

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the flattened inputs, and raises unless they match the examples."""
        inputs, structure = tracing.tree_flatten(
            (args, {name: kwargs[name] for name in self._keywords if name in kwargs} | kwargs)
        )
        if structure != self._structure:
            before = tracing.tree_unflatten(list(map(signature_text, self._expected)), self._structure)
            raise TypeError(f"this model was compiled for other arguments: {before[0]} and the keywords {before[1]}")
        for index, (item, expected) in enumerate(zip(inputs, self._expected, strict=True)):
            check_input(item, expected, f"input {index}")
        return inputs


def compile(
    model: Callable[..., Any],
    example_inputs: Sequence[Any] | torch.Tensor,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a module or function for inputs like the examples, with a copy of its weights as they are now.

    The model and its inputs must be on the Vulkan device, or all on the CPU, in which case the results are CPU tensors.
    `mode="max-autotune"` turns the autotuner on, and `options={"skip": [...]}` skips the named passes.
    """
    if not isinstance(example_inputs, torch.Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple of the model's arguments, but got {type(example_inputs)}")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    return _Frozen(model, args, dict(example_kwargs or {}), executable.settings(mode, options))
