"""Reports the parts of a CPU model that Dynamo gives up on, which then run on the CPU and never reach our backend."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_vkops.dispatch import fallback
from torch_vkops.torch_device import internals, tensors, tracing
from torch_vkops.torch_device.patches import encoder

# Words in the reasons for those graph breaks that leave arithmetic outside every graph.
_ARITHMETIC = ("RNN", "Dynamic shape operator")


def _is_on_cpu(variables: Mapping[str, Any]) -> bool:
    """Whether a frame starts with tensors or modules on the CPU, and with none on our device."""
    items = internals.leaves(list(variables.values()))
    firsts = [next(item.parameters(), None) if isinstance(item, torch.nn.Module) else item for item in items]
    found = [item for item in firsts if isinstance(item, torch.Tensor)]
    return any(item.is_cpu for item in found) and not any(map(tensors.is_ours, found))


def _report(given: Mapping[str, Any], what: str, reason: str) -> None:
    if _is_on_cpu(given["locals"]):
        code = given["code"]
        name = f"{what}{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
        fallback.report(name, f"{reason}. A model that is on the device runs there even then")


def watch(backend: Callable[..., Any]) -> None:
    """Wraps the step in which Dynamo compiles one frame. Other backends' frames pass straight through."""
    frames = tracing.dynamo_frames()
    stock, signature = frames._compile, inspect.signature(frames._compile)

    @functools.wraps(stock)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if tracing.backend_in(given["compiler_fn"]) is not backend:
            return stock(*args, **kwargs)
        if tracing.is_past_limit(given):
            _report(given, "", "it has been compiled as often as torch._dynamo.config.recompile_limit allows")
            return tracing.run_eagerly_this_time()
        breaks = tracing.graph_breaks()
        try:
            with encoder.for_our_compiler(), tracing.guarding_hooks():
                compiled = stock(*args, **kwargs)
        except tracing.unsupported() as error:
            if not given["one_graph"]:  # else the caller gets the error
                _report(given, "", f"Dynamo cannot trace it: {str(error).partition(chr(10))[0]}")
            raise
        for reason in tracing.graph_breaks() - breaks:
            if any(words in (title := reason.partition("\n")[0]) for words in _ARITHMETIC):
                _report(given, "a part of ", f"Dynamo leaves it out of the graph: {title}")
        return compiled

    frames._compile = compile_frame
