"""Makes `torch.compile` with no backend named use our compiler for graphs on our device. Others go to Inductor."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.compiler import skipped
from torch_vkops.errors import warn
from torch_vkops.torch_device import internals, tensors, tracing
from torch_vkops.torch_device.patches.generator import Generator
from torch_vkops.torch_device.patches.replacing import TensorMethod

_DefaultBackend: Any = torch._TorchCompileInductorWrapper
_inductor = _DefaultBackend.__call__


def _values(nodes: Any) -> list[Any]:
    return internals.leaves([node.meta.get("example_value") for node in nodes])


@functools.wraps(_inductor)
def _compile_graph(backend: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(map(tensors.is_ours, _values(graph.graph.nodes))):
        return _inductor(backend, graph, inputs, *args, **kwargs)
    if any(getattr(result, "requires_grad", False) for result in _values(graph.graph.output_node().all_input_nodes)):
        warn("Our compiler gives no gradients, so this runs uncompiled. For inference, call it under torch.no_grad().")
        return graph.forward
    from torch_vkops.compiler import dynamo

    return dynamo.backend(graph, inputs, mode="max-autotune" if backend.config.get("max_autotune") else None)


def _compile_frame(given: Mapping[str, Any], original: Callable[[], Any]) -> Any:
    """Traces a frame that works on our device with the settings that our own backend gets."""
    is_default = runtime.is_open() and isinstance(tracing.backend_in(given["compiler_fn"]), _DefaultBackend)
    if not (is_default and any(map(tensors.is_ours, skipped.tensors_in(dict(given["locals"]))))):
        return original()
    with tracing.dynamo_settings():
        return original()


def _introduce_our_classes(variables: Any) -> None:
    """Makes Dynamo treat our generators and patched methods as it does torch's, which it knows by their classes."""

    def as_stock(_: Any, method: Any) -> Any:
        return variables.TorchInGraphFunctionVariable(getattr(torch._C.TensorBase, method.__name__))

    builder = variables.builder.VariableBuilder
    builder._type_dispatch().update({Generator: builder.wrap_user_defined, TensorMethod: as_stock})
    variables.builder.SourcelessBuilder._type_handlers[TensorMethod] = as_stock


def _patch(dynamo: Any) -> None:
    _DefaultBackend.__call__ = _compile_graph
    tracing.around_frames(_compile_frame)
    _introduce_our_classes(dynamo.variables)


PATCHES = {"torch._dynamo": _patch}
