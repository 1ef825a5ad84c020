"""Makes one gather of each chain of operators that only move rows, and reorders rows so that fewer gathers are left.

A *row* runs along the last dimension. A *base* is a value whose rows are contiguous, such as a matmul's result. What
reshapes, permutes, rolls, slices and cats make of one base is a table of its rows, found by running them on indices.

Matmuls, norms and pointwise operators treat all rows alike, so they can compute them in any *order*. If a model
permutes rows, transforms them, permutes them back and adds a residual, as windowed attention does, the sum and what
follows it stay in the permuted order. One gather of the residual is then all that remains.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import Node, map_arg

from torch_vkops.compiler.graph import RESHAPES, Graph, arguments, has_effects, is_tensor, touches, value
from torch_vkops.ops.data.rows import take_rows
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.norm.normalize import normalize
from torch_vkops.plan.operand import is_dense
from torch_vkops.torch_device.registration import DEVICE
from torch_vkops.torch_device.tracing import OpOverload

aten = torch.ops.aten
_LEAST_ROW_BYTES = 32  # shorter rows would waste accesses, and their table would be as large as the data
_MOVES = {
    aten.permute.default,
    aten.transpose.int,
    aten.slice.Tensor,
    aten.select.int,
    aten.roll.default,
    aten.flip.default,
}
Orders = dict[Node, torch.Tensor]  # row i of such a base is row order[i] of the original. Others keep their order


class _Rows(NamedTuple):
    """A value as rows of a base. `table` has the value's shape, with the last size counted in the base's rows."""

    base: Node
    table: torch.Tensor
    views: tuple[Node, ...]  # the last node of the chain that copies, or else the base; and then the views after it
    copies: int  # about how many launches the chain takes


class _Link(NamedTuple):
    """An input of `user`, as the rows `indices` of a reordered base. `changed` is false if its chain can stay."""

    user: Node
    input: Node
    indices: torch.Tensor
    changed: bool


def _keeps_rows(node: Node) -> bool:
    """Returns whether `node` moves data only along dimensions other than the last."""
    if node.target not in _MOVES:
        return False
    given, last = arguments(node), (-1, len(value(node.args[0]).shape) - 1)
    if node.target is aten.permute.default:
        return given["dims"][-1] in last
    dims = given["dims"] if "dims" in given else [given[name] for name in ("dim", "dim0", "dim1") if name in given]
    return bool(dims) and all(dim not in last for dim in dims)


def _is_pointwise(node: Node) -> bool:
    tagged = isinstance(node.target, OpOverload) and torch.Tag.pointwise in node.target.tags
    return (tagged and not has_effects(node)) or node.target is aten._to_copy.default


def _is_identity(index: torch.Tensor, count: int) -> bool:
    return len(index) == count and bool((index.diff() == 1).all())


def _count(node: Node) -> int:
    """Returns the number of rows of a value."""
    return math.prod(value(node).shape[:-1])


class _Analysis:
    """Finds the bases of a graph, the values that are their rows, and the bases that can be computed in any order."""

    def __init__(self, graph: Graph) -> None:
        self.rows: dict[Node, _Rows] = {}
        self.operands: dict[Node, list[Node]] = {}  # for a base that can be reordered, the inputs that it follows
        self._family: dict[Node, list[Node]] = {}  # the values that are rows of each base
        mutated, exposed, foldable = graph.mutated(), graph.exposed(), graph.foldable()
        for node in filter(is_tensor, graph.nodes):
            own = value(node)
            static = all(isinstance(size, int) and size for size in own.shape)
            if not (static and own.on_device and len(own.shape) > 1) or node in foldable or touches(mutated, node):
                continue
            if rows := (not touches(exposed, node) and self._moved(node)) or self._base(node, touches(exposed, node)):
                self.rows[node] = rows
                self._family.setdefault(rows.base, []).append(node)

    def _moved(self, node: Node) -> _Rows | None:
        """Returns the rows of a node that only moves those of one base."""
        sources = node.all_input_nodes
        if not all(source in self.rows for source in sources) or len({self.rows[s].base for s in sources}) != 1:
            return None
        first, shape = self.rows[sources[0]], value(node).shape
        count, rest = divmod(shape[-1], value(first.base).shape[-1])
        if node.target in RESHAPES and not rest:
            table = first.table.reshape(*shape[:-1], count)
        elif node.target is aten.cat.default or _keeps_rows(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: self.rows[source].table)
            table = node.target(*args, **kwargs)  # type: ignore[operator]
        else:
            return None
        if table.untyped_storage().data_ptr() == first.table.untyped_storage().data_ptr():
            return first._replace(table=table, views=(*first.views, node))
        launches = len(arguments(node)["dims"]) if node.target is aten.roll.default else len(sources)
        return _Rows(first.base, table.contiguous(), (node,), first.copies + launches)

    def _base(self, node: Node, pinned: bool) -> _Rows | None:
        """Returns the rows of a node that is a base. Unless it is `pinned`, notes whether it can be reordered."""
        own = value(node)
        if own.shape[-1] * own.dtype.itemsize < _LEAST_ROW_BYTES:
            return None
        if node.target in (matmul.overload, normalize.overload) and len(own.shape) == 2:
            given, (first, *others) = arguments(node), node.all_input_nodes
            operands = [first]
            others = others[1:] if node.target is matmul.overload else others  # all rows share a matmul's second factor
            once = sum(item is first for item in given.values()) == 1
            plain = not given["code"]  # an epilogue's inputs may differ from row to row
            free = once and plain and self._broadcast(others) and self._in_order(operands)
        elif _is_pointwise(node):
            operands = [item for item in node.all_input_nodes if is_tensor(item) and value(item).shape == own.shape]
            others = [item for item in node.all_input_nodes if item not in operands]
            if not (free := self._broadcast(others) and self._in_order(operands)):
                return None
        elif node.op == "placeholder" and is_dense(own.shape, own.strides):
            free = False
        else:
            return None
        if free and not pinned:
            self.operands[node] = operands
        return _Rows(node, torch.arange(_count(node), device="cpu").view(*own.shape[:-1], 1), (node,), 0)

    def _broadcast(self, nodes: list[Node]) -> bool:
        """Returns whether each of `nodes` is the same for every row."""
        return all(not is_tensor(node) or _count(node) == 1 for node in nodes)

    def _in_order(self, nodes: list[Node]) -> bool:
        """Returns whether there are `nodes`, and all have contiguous rows."""
        return bool(nodes) and all(node in self.rows and self.rows[node].table.is_contiguous() for node in nodes)

    def _uses(self, base: Node) -> Iterator[tuple[Node, Node, Node | None]]:
        """Yields each user at the end of a chain from `base`, its input, and the user again if it can be reordered."""
        for node in self._family[base]:
            for user in node.users:
                if user not in self.rows or self.rows[user].base is user:
                    yield user, node, user if node in self.operands.get(user, ()) else None

    def _wanted(self, node: Node, order: torch.Tensor | None) -> torch.Tensor:
        """Returns the original rows of its base that a user takes from `node`, when it computes them in `order`."""
        if order is None:  # the views at the end of the chain cost nothing, and stay
            return self.rows[self.rows[node].views[0]].table.flatten()
        return self.rows[node].table.flatten(0, -2)[order].flatten()

    def _is_permutation(self, index: torch.Tensor, base: Node) -> bool:
        return _is_identity(index.sort().values, _count(base))

    def orders(self) -> Orders:
        """Chooses orders. A base with one operand takes the one that all its users want, if there is one.

        Any other takes that of its latest operand, so that a residual is reordered to suit the branch that it joins.
        """
        chosen: Orders = {}
        for base, operands in reversed(self.operands.items()):
            uses = [(node, result) for _, node, result in self._uses(base)]
            if len(operands) == 1 and all(result is None or result in chosen for _, result in uses):
                first, *others = (self._wanted(node, self._reordered(chosen, result)) for node, result in uses)
                if self._is_permutation(first, base) and all(map(first.equal, others)):
                    chosen[base] = first
        for base, operands in self.operands.items():
            if base not in chosen:
                rows = max((self.rows[operand] for operand in operands), key=lambda rows: rows.base)
                if rows.table.shape[-1] == 1 and self._is_permutation(index := rows.table.flatten(), rows.base):
                    chosen[base] = index.argsort()[chosen.get(rows.base, slice(None))]
        return {base: order for base in chosen if (order := self._reordered(chosen, base)) is not None}

    def _reordered(self, orders: Orders, base: Node | None) -> torch.Tensor | None:
        """Returns the order of `base`, or None if it is the original one."""
        return None if base not in orders or _is_identity(orders[base], _count(base)) else orders[base]

    def links(self, orders: Orders) -> list[_Link]:
        """Returns what the users of all chains take from their bases, in the order of the graph."""
        found = {}
        for base in self._family:
            for user, node, result in self._uses(base):
                order = orders.get(result) if result else None
                index = self._wanted(node, order)
                if order is None:
                    node, user = (*self.rows[node].views, user)[:2]
                changed = order is not None or base in orders or self.rows[node].copies > 1
                index = orders[base].argsort()[index] if base in orders else index
                found[user, node] = _Link(user, node, index, changed)
        return sorted(found.values(), key=lambda link: link.user)

    def cost(self, links: list[_Link]) -> int:
        """Returns the bytes that have to be gathered."""
        sizes = {}
        for link in links:
            base = self.rows[link.input].base
            if not _is_identity(link.indices, _count(base)):
                sizes[base, _digest(link.indices)] = (
                    len(link.indices) * value(base).shape[-1] * value(base).dtype.itemsize
                )
        return sum(sizes.values())


def _digest(index: torch.Tensor) -> str:
    return hashlib.sha256(index.numpy().tobytes()).hexdigest()


def _add_gather(graph: Graph, before: Node, base: Node, index: torch.Tensor) -> Node:
    """Inserts a gather of the rows `index` of `base`, with a constant for its table."""
    kept, own = index.int().to(DEVICE), value(base)
    table = graph.add(before, lambda: kept, like=replace(own.resized(kept.shape), dtype=kept.dtype))
    table.meta["identity"] = _digest(index)
    graph.constants.add(table)
    matrix = graph.reshaped(before, base, (_count(base), own.shape[-1]))
    return graph.add(before, take_rows, matrix, table, like=own.resized((len(index), own.shape[-1])))


def gather(graph: Graph) -> None:
    analysis = _Analysis(graph)
    if not any(rows.copies for rows in analysis.rows.values()):
        return
    links = min(analysis.links({}), analysis.links(analysis.orders()), key=analysis.cost)
    gathered: dict[tuple[Node, str], Node] = {}
    replaced: dict[Node, dict[Node, Node]] = {}
    for user, input, index, changed in links:
        if not changed:
            continue
        rows = base = analysis.rows[input].base
        if not _is_identity(index, _count(base)):
            if (key := (base, _digest(index))) not in gathered:
                gathered[key] = _add_gather(graph, user, base, index)
                graph.note(gathered[key], f"it is all that is left of moving the rows of {base.name}")
            rows = gathered[key]
        replaced.setdefault(user, {})[input] = graph.reshaped(user, rows, value(input).shape)
    for user, inputs in replaced.items():  # all at once, since a base may be both an old input and a new one
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda node: inputs.get(node, node))  # noqa: B023
