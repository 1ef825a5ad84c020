"""`torch_vkops.compile`: a model with its weights frozen, for one set of input shapes."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_vkops.compiler import autocast, executable, trace
from torch_vkops.compiler.executable import Settings
from torch_vkops.compiler.export import ADVICE, export
from torch_vkops.compiler.frozen_graph import FrozenGraph, Shared, described, expect, in_words, newest
from torch_vkops.compiler.modes import Modes
from torch_vkops.dispatch import library
from torch_vkops.torch_device import internals, tracing


class _Frozen:
    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
    ) -> None:
        inputs, self._structure = tracing.tree_flatten((args, kwargs))
        self._expected, self._keywords = list(map(described, inputs)), list(kwargs)
        self._flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        self._settings, self._warn = settings, executable.gradient_warning()
        exported = export(model, (args, kwargs))
        self._results, self._single = exported.results, exported.results.is_leaf()
        self._modes, self._shared = Modes(exported.modules), Shared({}, set())
        self._graph = FrozenGraph(exported, inputs, settings, self._shared)
        # The model is needed again only after a change, unless each layout of the inputs needs an export of its own.
        weak = isinstance(model, torch.nn.Module) and not exported.queries
        self._model: Callable[[], Any] = weakref.ref(model) if weak else lambda: model
        self._first = exported._replace(state=[], slots=[], modules={})
        self._first_inputs = trace.describe(inputs)
        self._autocast = autocast.cpu_dtype()
        self._graphs = {self._key(inputs, with_offsets=False): self._graph}
        if self._graph.is_pure:
            self._graph(inputs)  # records it

    def __deepcopy__(self, memo: object) -> "_Frozen":
        """It is shared, as a function would be."""
        return self

    @internals.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        internals.break_graph()
        if torch.is_grad_enabled():
            self._warn()
        inputs: Sequence[Any] = args
        if kwargs or not self._flat or list(map(described, args)) != self._expected:
            inputs = self._flatten(args, kwargs)
        library.refuse_derivatives("a compiled model", inputs)
        if self._first.queries or autocast.cpu_dtype() != self._autocast:
            self._modes.check(self._verify)
            results = self._graph_for(inputs)(inputs)
        elif self._graph.is_pure:  # the check can only raise, so the device need not wait for it
            results = self._graph(inputs)
            self._modes.check(self._verify)
        else:
            self._modes.check(self._verify)
            results = self._graph(inputs)
        return results[0] if self._single else tracing.tree_unflatten(results, self._results)

    def _key(self, inputs: Sequence[Any], with_offsets: bool) -> tuple[Any, ...]:
        given = [item for item in inputs if isinstance(item, torch.Tensor) and self._first.queries]
        layouts = [(item.stride(), item.storage_offset() if with_offsets else 0) for item in given]
        return len(self._shared.thawed), autocast.cpu_dtype(), *layouts

    def _graph_for(self, inputs: Sequence[Any]) -> FrozenGraph:
        """Python code can see strides, and the dtypes that autocast gives, so those may need an export of their own."""
        with_offsets = "storage_offset" in self._first.queries
        found = self._graphs.get(key := self._key(inputs, with_offsets))
        if found is None:
            if (model := self._model()) is None:
                return self._graph
            exported = export(model, tracing.tree_unflatten(inputs, self._structure), with_offsets)
            shared = self._shared._replace(copies=dict(self._shared.copies))  # the ids that this one adds may die
            found = FrozenGraph(exported, inputs, self._settings, shared)
            self._graphs = newest(self._graphs, key, found)
        return found

    def _verify(self, change: str) -> None:
        """Raises unless the model still gives the same graph."""
        inputs = [item.empty() if isinstance(item, trace.Example) else item for item in self._first_inputs]
        refusal = RuntimeError(
            f"{change} since torch_vkops.compile captured the model, and that changes what it does. "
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
        inputs, structure = tracing.tree_flatten(
            (args, {name: kwargs[name] for name in self._keywords if name in kwargs} | kwargs)
        )
        if structure != self._structure:
            before = tracing.tree_unflatten(list(map(in_words, self._expected)), self._structure)
            raise TypeError(f"this model was compiled for other arguments: {before[0]} and the keywords {before[1]}")
        for index, (item, expected) in enumerate(zip(inputs, self._expected, strict=True)):
            expect(item, expected, f"input {index}")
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

    The model and inputs are on the Vulkan device, or on the CPU, where the results then are too.
    `mode="max-autotune"` turns the tuner on, and `options={"skip": [...]}` leaves passes out.
    """
    if not isinstance(example_inputs, torch.Tensor | tuple | list):
        raise TypeError(f"example_inputs must be a tuple of the model's arguments, but got {type(example_inputs)}")
    args = (example_inputs,) if isinstance(example_inputs, torch.Tensor) else tuple(example_inputs)
    return _Frozen(model, args, dict(example_kwargs or {}), executable.settings(mode, options))
