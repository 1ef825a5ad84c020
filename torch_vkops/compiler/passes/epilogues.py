"""Fuses the pointwise operators that follow a convolution, matmul, pooling, norm or reduction into its epilogue.

The chain may pass through reshapes and permutes. They move after it, and its operands are taken back through them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node, map_arg

from torch_vkops.compiler import factors
from torch_vkops.compiler.factors import View
from torch_vkops.compiler.graph import Graph, arguments, is_disturbed, is_size, is_tensor, title, touches, value
from torch_vkops.compiler.passes.pointwise import LONGEST, is_pointwise
from torch_vkops.dispatch import checks
from torch_vkops.ops.conv import FUSED
from torch_vkops.ops.conv.conv_transpose import conv_transpose2d
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.quantized_linear import quantized_linear
from torch_vkops.ops.norm.normalize import normalize
from torch_vkops.ops.norm.rms_norm import rms_norm
from torch_vkops.ops.pointwise import bytecode, epilogue
from torch_vkops.ops.pointwise.expression import Expression, Lowered
from torch_vkops.ops.pointwise.formulas import FORMULAS
from torch_vkops.ops.reduce.reduce import reduce
from torch_vkops.ops.spatial import pool, pool_plans
from torch_vkops.plan.operand import FLOATS
from torch_vkops.plan.planner import NoShader

_POOLS = pool.max_pool2d.overload, pool.avg_pool2d.overload
# The operators whose schemas end with `epilogue.PARAMETERS`.
_PRODUCERS = (
    *FUSED,
    conv_transpose2d.overload,
    *_POOLS,
    matmul.overload,
    quantized_linear.overload,
    normalize.overload,
    rms_norm.overload,
    reduce.overload,
)
# A GEMM has a copy of its epilogue for each of up to 224 sums, so the code must stay short. Most steps cost 1.
_MOST_COST = 32
_LONG = ("exp", "exp2", "expm1", "tanh", "erf", "log", "log2", "log10", "log1p", "pow", "sin", "cos", "tan", "atan2")
_LOOPS = ("fmod", "remainder", "floor_divide", "int_pow", *bytecode.DIVISIONS)
_GATES = ("gate", "cubic_gate", "normal_gate")
_COSTS = {"copy": 0} | dict.fromkeys(_GATES, 4) | dict.fromkeys(_LONG, 8) | dict.fromkeys(_LOOPS, _MOST_COST + 1)


def cost(code: Sequence[int]) -> int:
    """Returns roughly how much work bytecode is for each element, in simple steps."""
    return sum(_COSTS.get(bytecode.NAMES[number], 1) for number in code[:: bytecode.STEP_LENGTH])


class FusedChain:
    """A producer, and the pointwise operators and views that follow it. `members` are in graph order."""

    def __init__(self, graph: Graph, producer: Node) -> None:
        self.graph, self.producer, self.members = graph, producer, [producer]
        self._views = {producer: factors.original(value(producer).shape)}
        self._expressions = {producer: Expression.of(graph.example_of(producer))}
        self._leaves: dict[tuple[Node, View], Any] = {}  # a placeholder tensor for each operand, in each view

    def _operand(self, node: Node, view: View) -> Any:
        if node in self._expressions:
            return self._expressions[node]
        if (node, view) not in self._leaves:
            self._leaves[node, view] = self.graph.example_of(node)
        return self._leaves[node, view]

    def lowered(self, last: Node) -> Lowered:
        """Returns the epilogue's arguments up to `last`, with a (node, view) or else None for each operand."""
        leaves, code, scalars = epilogue.arguments(self._expressions[last].term, self._expressions[self.producer].term)
        sources = {id(leaf): source for source, leaf in self._leaves.items()}
        return Lowered([sources.get(id(leaf)) for leaf in leaves], code, scalars)

    def add_pointwise(self, node: Node) -> str:
        """Expresses an operator that reads the producer or such an operator. Returns "", or why it cannot."""
        first, *others = (source for source in node.all_input_nodes if source in self._views)
        view = self._views[first]
        if value(node).shape != value(first).shape or any(self._views[other] != view for other in others):
            return "it broadcasts the result, or reads it in two orders"
        if any(map(is_size, node.all_input_nodes)):
            return "one of its scalars is dynamic"
        args, kwargs = map_arg((node.args, node.kwargs), lambda source: self._operand(source, view))
        try:
            self._expressions[node] = FORMULAS[node.target](*args, **kwargs)
        except NoShader as reason:
            return str(reason)
        operands, code, _ = self.lowered(node)
        if None in operands:
            return "it does not broadcast its operands"
        if cost(code) > _MOST_COST:
            return "the fused code would be too long"
        self._views[node] = view
        return ""

    def _add_view(self, node: Node) -> bool:
        source: Any = node.args[0] if node.args else None
        if source not in self.members or (view := factors.through(node, self._views[source])) is None:
            return False
        like = self.graph.example_of(node)
        self._expressions[node] = replace(self._expressions[source], shape=tuple(like.shape), strides=like.stride())
        self._views[node] = view
        return True

    def grow(self, mutated: set[object]) -> None:
        """Adds the members' users in graph order, up to the first that cannot join."""
        members = self.members
        while len(members) <= LONGEST and (users := {u for node in members for u in node.users}.difference(members)):
            node = min(users)
            if not is_pointwise(node):
                if not is_tensor(node) or touches(mutated, node) or not self._add_view(node):
                    return
            elif reason := self.add_pointwise(node):
                self.graph.note(node, f"not fused into {title(self.producer)}: {reason}")
                return
            members.append(node)
            if touches(mutated, node, *node.all_input_nodes):  # the chain is computed where it ends, so it ends here
                return

    def trim(self) -> None:
        """Drops members from the end, until the last is a floating operator and nothing else needs the others."""
        members, first_dropped = self.members, None
        while len(members) > 1:
            last = members[-1]
            if last.target in FORMULAS:
                alone = all(node.users and set(members).issuperset(node.users) for node in members[:-1])
                if alone and value(last).dtype in FLOATS:
                    break
                first_dropped = last, "its result is not floating" if alone else "its input is needed elsewhere too"
            members.pop()
        if first_dropped:
            self.graph.note(first_dropped[0], f"not fused into {title(self.producer)}: {first_dropped[1]}")

    def fuse(self) -> None:
        """Replaces the members with a new producer, followed by the views that lead to the last member."""
        graph, producer, last = self.graph, self.producer, self.members[-1]
        sources, code, scalars = self.lowered(last)
        shape = value(producer).shape
        operands = [factors.taken_back(graph, last, node, view, len(shape)) for node, view in sources]
        given = arguments(producer) | {"operands": operands, "code": code, "scalars": scalars}
        like = replace(value(producer), dtype=value(last).dtype, memory=object())
        result = graph.add(last, producer.target, *given.values(), like=like)
        result.meta["title"] = " + ".join(title(n) for n in self.members if n is producer or n.target in FORMULAS)
        graph.forget_notes(self.members[1:])
        path = [last]
        while path[-1] is not producer:
            path.append(next(source for source in path[-1].all_input_nodes if source in self.members))
        views = [node for node in reversed(path[:-1]) if node.target not in FORMULAS]
        graph.replace(last, factors.repeated(graph, last, result, views))
        for node in reversed(self.members):
            graph.fx.erase_node(node)


def _pools_widely(node: Node) -> bool:
    """Returns whether `node` pools with a shader that would leave its epilogue to a launch of its own."""
    return node.target in _POOLS and not pool_plans.is_small(
        checks.per_axis(title(node), "kernel_size", arguments(node)["kernel_size"], 1, 2)
    )


def fuse(graph: Graph) -> None:
    mutated, foldable = graph.mutated(), graph.foldable()
    depth: dict[Node, int] = {}
    for node in graph.nodes:
        depth[node] = 0 if node in foldable else 1 + max((depth[source] for source in node.all_input_nodes), default=0)
    # Where two results meet, the one that ends the longer path takes the chain, so the other can overlap that path.
    for producer in sorted(graph.calls(*_PRODUCERS), key=lambda node: -depth[node]):
        own = value(producer)
        if (
            producer in foldable
            or own.dtype not in FLOATS
            or not own.on_device
            or 0 in own.shape
            or _pools_widely(producer)
        ):
            continue
        chain = FusedChain(graph, producer)
        chain.grow(mutated)
        chain.trim()
        if len(chain.members) == 1:
            continue
        if arguments(producer)["code"]:
            graph.note(chain.members[-1], f"not fused into {title(producer)}: it already has an activation")
        elif touches(mutated, producer) or is_disturbed([producer], chain.members[-1], mutated):
            graph.note(chain.members[-1], f"not fused into {title(producer)}: its tensors are written to later")
        else:
            chain.fuse()
