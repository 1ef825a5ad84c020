"""Reports the parts of a CPU model that Dynamo gives up on. They never reach our backend, and run on the CPU."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_vkops.compiler import garbage
from torch_vkops.dispatch import fallback
from torch_vkops.torch_device import tensors, tracing
from torch_vkops.torch_device.patches import encoder

# A graph break whose reason contains one of these leaves real computation outside every graph.
_ARITHMETIC = ("RNN", "Dynamic shape operator")


def tensors_in(item: Any, depth: int = 5) -> list[torch.Tensor]:
    """Returns the tensors among a frame's variables, and one parameter of each module.

    The variables may refer to themselves, and a module may still be in its constructor.
    """
    if isinstance(item, torch.nn.Module):
        item = next(item.parameters(), None) if "_modules" in vars(item) else None
    if depth and isinstance(item, list | tuple | dict):
        return [
            found
            for part in (item.values() if isinstance(item, dict) else item)
            for found in tensors_in(part, depth - 1)
        ]
    return [item] if isinstance(item, torch.Tensor) else []


def _is_on_cpu(variables: Mapping[str, Any]) -> bool:
    """Returns whether a frame's variables include tensors or modules on the CPU, and none on our device."""
    found = tensors_in(dict(variables))
    return any(item.is_cpu for item in found) and not any(map(tensors.is_ours, found))


def _report(given: Mapping[str, Any], what: str, reason: str) -> None:
    """Reports a fallback if the frame works on CPU tensors. `given` holds the arguments of Dynamo's `_compile`."""
    if _is_on_cpu(given["locals"]):
        code = given["code"]
        name = f"{what}{code.co_name} ({code.co_filename}:{code.co_firstlineno})"
        fallback.report(name, f"{reason}. Move the model to the device to run this part there too")


def watch(backend: Callable[..., Any]) -> None:
    """Makes Dynamo report the code that it skips for `backend`. Other backends are unaffected."""

    def compile_frame(given: Mapping[str, Any], original: Callable[[], Any]) -> Any:
        if tracing.backend_in(given["compiler_fn"]) is not backend:
            return original()
        if tracing.is_past_limit(given):
            _report(given, "", "it has been compiled as often as torch._dynamo.config.recompile_limit allows")
            return tracing.run_eagerly_this_time()
        breaks = tracing.graph_breaks()
        try:
            with encoder.for_our_compiler(), tracing.dynamo_settings(), garbage.collecting_rarely():
                compiled = original()
        except tracing.unsupported() as error:
            if not given["one_graph"]:  # with fullgraph=True the caller gets the error instead
                _report(given, "", f"Dynamo cannot trace it: {str(error).partition(chr(10))[0]}")
            raise
        for reason in tracing.graph_breaks() - breaks:
            if any(words in (title := reason.partition("\n")[0]) for words in _ARITHMETIC):
                _report(given, "a part of ", f"Dynamo leaves it out of the graph: {title}")
        return compiled

    tracing.around_frames(compile_frame)
