"""Makes `torch.compile` with no backend named use our compiler for graphs on our device. Others go to Inductor."""

import functools
import inspect
from types import ModuleType
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.compiler import skipped
from torch_vkops.torch_device import internals, tensors, tracing


def _route_graphs(default: Any) -> None:
    stock = default.__call__

    @functools.wraps(stock)
    def compile_graph(backend: Any, graph: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        values = internals.leaves([inputs, [node.meta.get("example_value") for node in graph.graph.nodes]])
        if not any(map(tensors.is_ours, values)):
            return stock(backend, graph, inputs, *args, **kwargs)
        from torch_vkops.compiler import dynamo

        return dynamo.backend(graph, inputs, mode="max-autotune" if backend.config.get("max_autotune") else None)

    default.__call__ = compile_graph


def _trace_as_for_our_backend(default: type) -> None:
    """Gives frames that work on our device the settings of `tracing.dynamo_settings`."""
    frames = tracing.dynamo_frames()
    stock, signature = frames._compile, inspect.signature(frames._compile)

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        is_default = runtime.is_open() and isinstance(tracing.backend_in(given["compiler_fn"]), default)
        if not (is_default and any(map(tensors.is_ours, skipped.tensors_in(given["locals"])))):
            return stock(*args, **kwargs)
        with tracing.dynamo_settings():
            return stock(*args, **kwargs)

    frames._compile = compile_frame


def _patch(dynamo: ModuleType) -> None:
    _route_graphs(torch._TorchCompileInductorWrapper)
    _trace_as_for_our_backend(torch._TorchCompileInductorWrapper)


PATCHES = {"torch._dynamo": _patch}
