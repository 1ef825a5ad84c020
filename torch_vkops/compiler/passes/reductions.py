"""Replaces PyTorch's floating reductions with the operator that they call, which can take an epilogue."""

import torch

from torch_vkops.compiler.graph import Graph, arguments, value
from torch_vkops.ops.reduce.reduce import reduce
from torch_vkops.ops.reduce.sum import sum as public_sum
from torch_vkops.plan.operand import FLOATS

aten = torch.ops.aten
_KINDS = {
    "sum": (aten.sum.default, aten.sum.dim_IntList, public_sum.overload),
    "mean": (aten.mean.default, aten.mean.dim),
    "prod": (aten.prod.default, aten.prod.dim_int),
    "amax": (aten.amax.default, aten.max.default),
    "amin": (aten.amin.default, aten.min.default),
    "logsumexp": (aten.logsumexp.default,),
    "norm": (aten.linalg_vector_norm.default,),
    "var": (aten.var.correction,),
    "std": (aten.std.correction,),
}


def canonicalise(graph: Graph) -> None:
    for kind, targets in _KINDS.items():
        for node in graph.calls(*targets):
            given, (input, *sizes), own = arguments(node), node.all_input_nodes, value(node)
            if sizes or not own.on_device or not {own.dtype, value(input).dtype}.issubset(FLOATS):
                continue
            rank, dim = len(value(input).shape), given.get("dim")
            chosen = [dim] if isinstance(dim, int) else dim or range(rank)
            dims = [d for d in range(rank) if d in chosen or d - rank in chosen]
            parameter = given.get("ord", given.get("correction", 0))
            options = given.get("keepdim", False), own.dtype, float(1 if parameter is None else parameter)
            node.target, node.args, node.kwargs = reduce.overload, (input, kind, dims, *options), {}
