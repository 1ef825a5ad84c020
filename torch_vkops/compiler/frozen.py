"""`torch_vkops.compile`: a model with its weights frozen, for one set of input shapes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_vkops import fallback, runtime
from torch_vkops.backend import dispatch, tracing
from torch_vkops.backend.registration import DEVICE
from torch_vkops.compiler import constants, executable
from torch_vkops.compiler.executable import Executable, Settings
from torch_vkops.errors import NoDeviceError


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _described(item: Any) -> Any:
    return (item.shape, item.dtype, item.device) if isinstance(item, torch.Tensor) else (type(item), item)


def _in_words(item: Any) -> str:
    if isinstance(item[0], torch.Size):
        return f"{tuple(item[0])} {item[1]} on {item[2]}"
    return repr(item[1]) if isinstance(item[1], int | float | str | None) else f"an object of type {item[0].__name__}"


class _KeepingContiguous(torch.overrides.TorchFunctionMode):
    """Export would leave out `contiguous` wherever its guess at the strides says that it does nothing."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.contiguous:
            function = torch.ops.aten.contiguous.default
        return function(*args, **kwargs or {})


def _export(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    runtime.opened()  # raises in a forked child, where the lock may never be released
    # Export takes parameters that were made in inference mode only in that mode.
    inference = any(weight.is_inference() for weight in model.parameters())
    try:
        with tracing.alone(), torch.inference_mode(inference), torch.no_grad(), _KeepingContiguous():
            # Export would take one tensor that is passed twice for one input.
            return torch.export.export(model, *dispatch.map_tensors(torch.clone, (args, kwargs)), strict=False)
    except torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise RuntimeError(
            "what this model does depends on the values in a tensor, so torch.export cannot trace it. "
            'Use torch.compile(model, backend="vkops"), which can.'
        ) from error


def _build(program: Any, inputs: list[Any], settings: Settings) -> Callable[..., Sequence[Any]]:
    """A function of the flat inputs."""
    tensors = program.state_dict | program.constants
    state = [tensors[spec.target] for spec in program.graph_signature.input_specs if spec.target is not None]
    examples = [*state, *inputs]
    values = dispatch.leaves([node.meta.get("val") for node in program.graph.nodes])
    on_cpu = executable.is_on_cpu([*examples, *values])
    try:
        runtime.adapter()
    except NoDeviceError as error:
        reason, copies, graph = str(error), [item.detach().clone() for item in state], program.graph_module

        def without_vulkan(*given: Any) -> Any:
            fallback.report_no_device("the compiled model", reason)
            with torch.no_grad():
                return graph(*copies, *given)

        return without_vulkan
    variant = Executable(program.graph_module, examples, range(len(state)), on_cpu, settings)

    def copy_of(index: int) -> torch.Tensor:
        return state[index].detach().to(DEVICE if on_cpu else state[index].device, copy=True)

    function = variant.bind(copy_of, constants.Store())
    # Buffers that the model writes to stay the model's own.
    kept = [
        state[index] if position in variant.mutated else state[index].detach().clone()
        for position, index in enumerate(variant.varying)
        if index < len(state)
    ]
    used = [index - len(state) for index in variant.varying[len(kept) :]]

    def run(*given: Any) -> Sequence[Any]:
        return function(*kept, *[given[index] for index in used])

    if variant.is_pure:
        run(*inputs)  # records it
    return run


class _Frozen:
    def __init__(
        self, model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
    ) -> None:
        inputs, self._structure = tracing.tree_flatten((args, kwargs))
        self._expected, self._keywords = list(map(_described, inputs)), list(kwargs)
        self._flat = not kwargs and all(isinstance(item, torch.Tensor) for item in args)
        program = _export(model, args, kwargs)
        self._results = program.call_spec.out_spec
        self._single = self._results.is_leaf()
        self._run = _build(program, inputs, settings)
        self._warn = executable.gradient_warning()

    @dispatch.untraced
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        dispatch.break_graph()
        if torch.is_grad_enabled():
            self._warn()
        inputs: Sequence[Any] = args
        if kwargs or not self._flat or list(map(_described, args)) != self._expected:
            inputs = self._flatten(args, kwargs)
        results = self._run(*inputs)
        return results[0] if self._single else tracing.tree_unflatten(results, self._results)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        inputs, structure = tracing.tree_flatten(
            (args, {name: kwargs[name] for name in self._keywords if name in kwargs} | kwargs)
        )
        if structure != self._structure:
            before = tracing.tree_unflatten(list(map(_in_words, self._expected)), self._structure)
            raise TypeError(f"this model was compiled for other arguments: {before[0]} and the keywords {before[1]}")
        for index, (item, expected) in enumerate(zip(map(_described, inputs), self._expected, strict=True)):
            if item != expected:
                raise RuntimeError(
                    f"this model was compiled for {_in_words(expected)} as input {index}, but got {_in_words(item)}. "
                    'Compile it again for that, or use torch.compile(model, backend="vkops"), which takes any shape.'
                )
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
    module = model if isinstance(model, torch.nn.Module) else _Function(model)
    return _Frozen(module, args, dict(example_kwargs or {}), executable.settings(mode, options))
