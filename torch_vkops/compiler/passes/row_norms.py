"""Moves the RMS norm of a single row into the joined linear layers that alone read it.

They read the whole row anyway, so they add its squares as they go. The normalised row is then not rounded.
"""

from typing import Any

import torch
from torch.fx import Node

from torch_vkops.compiler.graph import Graph, arguments, before_reshapes, is_disturbed, only_user, title, value
from torch_vkops.ops.gemm.projections import projections
from torch_vkops.ops.norm.rms_norm import rms_norm
from torch_vkops.ops.pointwise import bytecode
from torch_vkops.plan.operand import FLOATS


def _gain(norm: Node) -> Node | None:
    """Returns the norm's weight, if its epilogue does nothing but multiply by that, and cast."""
    input, _, operands, code, scalars = arguments(norm).values()
    if len(operands or ()) != 1 or scalars or value(norm).dtype != value(input).dtype:
        return None
    steps, gain = bytecode.decode(code, 2), value(operands[0])
    for index, step in enumerate(steps):
        previous = index + 1 if index else 0
        if (step.operation, set(step.operands)) not in (("copy", {previous}), ("mul", {previous, 1})):
            return None
        if step.dtype not in (value(input).dtype, torch.float32):
            return None
    once = sum(step.operation == "mul" for step in steps) == 1
    return operands[0] if once and gain.dtype in FLOATS and gain.shape[-1:] == value(input).shape[-1:] else None


def fuse(graph: Graph) -> None:
    mutated = graph.mutated()
    for node in graph.calls(projections.overload):
        given: Any = arguments(node)
        norm = before_reshapes(given["input"])
        if norm.target is not rms_norm.overload or value(norm).shape != value(given["input"]).shape:
            continue
        alone = only_user(norm) and before_reshapes(given["input"], alone=True) is norm
        if not alone or is_disturbed([norm], node, mutated):
            graph.note(norm, "not fused into the layers of its row: it is needed elsewhere, or its tensors are written")
        elif not (gain := _gain(norm)):
            graph.note(norm, "not fused into the layers of its row: it ends with more than a weight and casts")
        else:
            input, eps = norm.args[:2]
            given |= {"input": input, "gain": graph.reshaped(node, gain, value(norm).shape[-1:]), "eps": eps}
            node.args, node.kwargs = tuple(given.values()), {}
            node.meta["title"] = f"{title(norm)} + {title(node)}"
