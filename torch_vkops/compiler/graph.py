"""The compiler's IR: a `torch.fx` graph of ATen operators and our own.

The graph is not functionalized, so it contains views and in-place operators. Each value has a `memory`, a token that it
shares with its views, and passes use those tokens to check that a rewrite is safe.

In a dynamic graph a size may be a SymPy expression. Two of those compare equal only if they are equal on every call, so
a pass that needs equal sizes adds no guard. An operator takes such a size from an extra input, given by `Graph.size`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.dispatch.library import DEFINED, TORCH_NAMESPACES
from torch_vkops.execution import capture
from torch_vkops.execution.bound import Layout
from torch_vkops.torch_device import internals
from torch_vkops.torch_device.tracing import OpOverload

aten = torch.ops.aten
Size = Any  # an int, or an expression
# Operators that return the same elements in the same order, in another shape.
RESHAPES = {aten.reshape.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default}
_REARRANGING = {*RESHAPES, aten.permute.default, aten.transpose.int, aten.t.default}
_CASTING_VIEWS = {aten.view.dtype, aten.view_as_complex.default, aten.view_as_real.default}


@dataclass(frozen=True)
class Value:
    """The metadata that a node's tensor has in eager mode. After the passes, its actual strides may differ."""

    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    dtype: torch.dtype
    on_device: bool
    memory: object = field(default_factory=object)

    def resized(self, shape: Sequence[Size]) -> Value:
        """Returns the metadata of a new contiguous tensor with this shape, and the same dtype and device."""
        strides = tuple(math.prod(size or 1 for size in shape[dim + 1 :]) for dim in range(len(shape)))
        return replace(self, shape=tuple(shape), strides=strides, memory=object())


@dataclass(frozen=True, eq=False)
class Untraced:
    """The target of a node that could not be traced, and therefore runs eagerly. Nothing is known about its result."""

    function: Callable[..., Any]
    reason: str
    writes: bool  # whether it may write to its arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def value(node: Any) -> Value:
    return node.meta["value"]


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and "value" in node.meta


def is_size(node: Any) -> bool:
    """Returns whether `node` is an input that holds a size, a stride or a scalar of a dynamic graph."""
    return isinstance(node, Node) and "size" in node.meta


def arguments(node: Node) -> dict[str, Any]:
    """Returns an operator node's arguments by name, defaults included."""
    parameters = internals.schema(node.target).arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | dict(node.kwargs)
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def written(node: Node) -> list[Node]:
    """Returns the argument nodes that `node` writes to."""
    if not isinstance(node.target, OpOverload) or not internals.may_write(node.target):
        return []
    names = internals.written_arguments(node.target, given := arguments(node))
    return [item for name in names for item in internals.leaves(given[name]) if is_tensor(item)]


def is_foreign(target: Any) -> bool:
    """Returns whether `target` is another library's operator, which may rely on eager mode's strides and aliasing."""
    return isinstance(target, OpOverload) and target.namespace not in TORCH_NAMESPACES and target not in DEFINED


def has_effects(node: Node) -> bool:
    """Returns whether `node` must run on every call and in order, even if nothing uses its result."""
    if isinstance(node.target, OpOverload):
        random = torch.Tag.nondeterministic_seeded in node.target.tags
        return random or is_foreign(node.target) or bool(written(node)) or not internals.schema(node.target).returns
    return node.op != "call_function" or isinstance(node.target, Untraced)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def before_reshapes(node: Node, alone: bool = False) -> Node:
    """Returns the node that a run of reshapes turns into `node`. With `alone`, it stops at one with several users."""
    while node.target in RESHAPES and (not alone or only_user(node)):
        node = node.all_input_nodes[0]
    return node


def permutation(node: Node) -> list[int] | None:
    """Returns the order in which a permute or transpose takes its argument's dimensions, or None for another node."""
    dims = list(range(len(value(node).shape)))
    given: Any = node.args[1:]
    if node.target is aten.permute.default:
        return [dims[dim] for dim in given[0]]
    if node.target not in (aten.transpose.int, aten.t.default) or not dims:
        return None
    first, second = given or (0, -1)
    dims[first], dims[second] = dims[second], dims[first]
    return dims


def keeps_order(node: Node | None) -> bool:
    """Returns whether `node` has the same elements as its argument, in the same logical order."""
    if node is None or not is_tensor(node):
        return False
    if node.target in (*RESHAPES, aten.expand.default, aten.clone.default):
        return math.prod(value(node).shape) == math.prod(value(node.args[0]).shape)
    if (dims := permutation(node)) is None:
        return False
    moved = [dim for dim, size in zip(dims, value(node).shape, strict=True) if size != 1]
    return moved == sorted(moved)


def name_of(target: Any) -> str:
    """Returns a short name for a node's target, such as "add" for `aten.add.Tensor`."""
    name = target if isinstance(target, str) else getattr(target, "__name__", "call")
    return name.partition(".")[0].lstrip("_") if isinstance(target, OpOverload) else name


def title(node: Node) -> str:
    """Returns the name to show for a node, which lists all the nodes that were fused into it."""
    return node.meta.get("title", node.name)


class Graph:
    """An FX graph with the alias analysis that the passes need."""

    def __init__(self) -> None:
        self.fx = torch.fx.Graph()
        self.weights: set[Node] = set()  # the inputs that rarely change, such as parameters
        self.constants: set[Node] = set()  # the nodes that are computed once, before any call
        self.unfolded: set[object] = set()  # memories that depend only on the weights, but are too large to keep
        self.notes: list[str] = []  # what was not fused, and why
        # Constant nodes with no users, each with the name of a folded batch norm. `batch_norm.fits` reads their values.
        self.fp16_checks: dict[Node, str] = {}
        self.may_fold: Callable[[str], bool] = lambda name: True  # whether the named fp16 batch norm may be folded
        self.sizes: dict[Size, Node] = {}  # the extra input for each expression
        self.example: Callable[[Size], Any] = lambda size: size  # the value of a size for the example inputs

    @property
    def nodes(self) -> list[Node]:
        return list(self.fx.nodes)

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "placeholder"]

    @property
    def output(self) -> Node:
        return next(iter(reversed(self.fx.nodes)))

    def calls(self, *targets: Any) -> Iterator[Node]:
        """Yields the nodes that call one of `targets` and have users. The caller may edit the graph as it iterates."""
        return (node for node in self.nodes if node.target in targets and node.users)

    def add(self, before: Node, target: Any, *args: Any, like: Value | None = None) -> Node:
        """Inserts a call to `target` before the node `before`. `like` is the metadata of the call's result."""
        with self.fx.inserting_before(before):
            node = self.fx.create_node("call_function", target, args, name=name_of(target))
        if like:
            node.meta["value"] = like
        return node

    def view(self, before: Node, target: Any, node: Node, argument: Sequence[Size], shape: Sequence[Size]) -> Node:
        """Inserts `target(node, argument)`, a view of `node` with this shape, before the node `before`."""
        like = replace(value(node).resized(shape), memory=value(node).memory)
        return self.add(before, target, node, tuple(map(self.size, argument)), like=like)

    def reshaped(self, before: Node, node: Node, shape: Sequence[Size]) -> Node:
        """Returns `node` if it has this shape, and otherwise inserts a reshape of it before the node `before`."""
        same = value(node).shape == tuple(shape)
        return node if same else self.view(before, aten.reshape.default, node, shape, shape)

    def size(self, size: Size) -> Any:
        """Returns the argument that passes `size` to an operator: the number itself, or the input for an expression."""
        if isinstance(size, int | float):
            return size
        if size not in self.sizes:
            with self.fx.inserting_after(self.inputs[-1]):
                self.sizes[size] = self.fx.placeholder("size")
            self.sizes[size].meta["size"] = size
        return self.sizes[size]

    def example_of(self, node: Node) -> Any:
        """Returns a placeholder tensor, or a number, like the value that `node` has for the example inputs."""
        if is_size(node):
            return self.example(node.meta["size"])
        shape, strides = (tuple(map(self.example, sizes)) for sizes in (value(node).shape, value(node).strides))
        return capture.placeholder_tensor(Layout(shape, strides, value(node).dtype))

    def replace(self, old: Node, new: Node, *fused: Node) -> None:
        """Replaces all uses of `old` with `new`, which inherits its `Value` and is titled after the `fused` nodes."""
        new.meta["value"] = value(old)
        if fused:
            new.meta["title"] = " + ".join(map(title, fused))
        old.replace_all_uses_with(new)

    def note(self, node: Node, reason: str) -> None:
        """Records why `node` was not optimised, for `torch_vkops.explain`."""
        self.notes.append(f"{title(node)}: {reason}")

    def forget_notes(self, nodes: Sequence[Node]) -> None:
        """Drops the notes about `nodes`, which a later pass has fused after all."""
        titles = set(map(title, nodes))
        self.notes[:] = [note for note in self.notes if note.partition(":")[0] not in titles]

    def prune(self) -> None:
        """Removes dead nodes."""
        for node in reversed(self.nodes):
            if not node.users and not has_effects(node) and node not in self.fp16_checks:
                self.fx.erase_node(node)
                self.constants.discard(node)

    def mutated(self) -> set[object]:
        """Returns the memories that may be written after they are created.

        Inputs may alias each other at run time, so a write to any input counts as a write to all non-weight inputs.
        """
        found = {value(target).memory for node in self.nodes for target in written(node)}
        found |= self._passed_to(_is_set)  # after `set_`, a write to its target changes its source
        untraced = list(filter(_is_untraced, self.nodes))
        if writers := [node for node in untraced if node.target.writes]:  # type: ignore[union-attr]
            # An untraced write may go through a view that another untraced node made. Assume that such a view is of
            # a weight only if the weight is that node's first argument.
            viewed = memories_of([first for node in untraced for first in node.args[:1]])  # type: ignore[misc]
            found |= self._passed_to(_is_untraced) - memories_of(list(self.weights)) | viewed
            found |= self._passed_to(writers.__contains__)
        given = memories_of([node for node in self.inputs if node not in self.weights])
        return found | given if found & memories_of(self.inputs) else found

    def inputs_in(self, memories: set[object]) -> list[int]:
        """Returns the indices of the inputs that have users and lie in one of `memories`."""
        return [index for index, node in enumerate(self.inputs) if node.users and touches(memories, node)]

    def returned(self) -> set[object]:
        """Returns the memories of the graph's results."""
        return memories_of(self.output.all_input_nodes)

    def exposed(self) -> set[object]:
        """Returns the memories whose strides and aliasing are observable: the results, and those of `viewed_raw`."""
        return self.viewed_raw() | self.returned()

    def viewed_raw(self) -> set[object]:
        """Returns the memories passed to operators like `as_strided`, to untraced code or to another library."""
        return self._passed_to(lambda node: _is_untraced(node) or is_foreign(node.target) or reads_raw_memory(node))

    def with_bases(self, memories: set[object]) -> set[object]:
        """Returns `memories`, and those of the tensors that they are reshapes or permutes of.

        The two differ where a pass has replaced a node with a view of a fused one, since the view inherits the `Value`.
        """
        found = set(memories)
        for node in reversed(self.nodes):
            if node.target in _REARRANGING and touches(found, node):
                found |= memories_of(node.all_input_nodes[:1])
        return found

    def _passed_to(self, chosen: Callable[[Node], bool]) -> set[object]:
        """Returns the memories of the arguments of all nodes for which `chosen` is true."""
        return memories_of([source for node in filter(chosen, self.nodes) for source in node.all_input_nodes])

    def foldable(self) -> set[Node]:
        """Returns the nodes that depend only on the weights, and whose memory is not written, returned or large."""
        pinned = self.with_bases(self.mutated() | self.returned()) | self.unfolded
        pinned |= self._passed_to(_is_untraced) - memories_of(self.inputs)  # these may be returned as views
        found: set[Node] = set()
        for node in self.nodes:
            parts = [node, *(user for user in node.users if user.target is operator.getitem)]
            if node.op == "placeholder":
                fixed = node in self.weights
            else:
                fixed = not has_effects(node) and found.issuperset(node.all_input_nodes)
            if fixed and not pinned & memories_of(parts):
                found.add(node)
        return found


def _is_untraced(node: Node) -> bool:
    return isinstance(node.target, Untraced)


def _schema_name(node: Node) -> str:
    return internals.schema(node.target).name if isinstance(node.target, OpOverload) else ""


def _is_set(node: Node) -> bool:
    return _schema_name(node) == "aten::set_"


def changes_metadata(node: Node) -> bool:
    """Returns whether `node` changes an argument's shape, strides or storage, as `t_` or a resized `out=` does."""
    return "resizes" in node.meta or (
        isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags
    )


def reads_raw_memory(node: Node) -> bool:
    """Returns whether the result of `node` depends on how its argument is laid out in its storage."""
    by_name = _schema_name(node).startswith(("aten::as_strided", "aten::set_", "aten::resize_"))
    return by_name or node.target in _CASTING_VIEWS or "resizes" in node.meta


def memories_of(nodes: Sequence[Node]) -> set[object]:
    return {value(node).memory for node in nodes if is_tensor(node)}


def ancestors(nodes: Sequence[Node], after: Node) -> list[Node]:
    """Returns `nodes` and their ancestors in graph order, limited to those that come later than `after`."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node > after and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def touches(memories: set[object], *nodes: Node) -> bool:
    """Returns whether any of `nodes` lies in one of `memories`."""
    return not memories.isdisjoint(memories_of(nodes))


def between(first: Node, last: Node) -> Iterator[Node]:
    """Yields the nodes after `first` and before `last`."""
    while first is not last and (first := first.next) is not last:
        yield first


def is_disturbed(steps: Sequence[Node], until: Node, mutated: set[object]) -> bool:
    """Returns whether a write may change what `steps` read or give, between the first of them and the node `until`."""
    sources = (source for node in steps for source in node.all_input_nodes)
    return touches(mutated, *steps, *sources) and any(map(has_effects, between(min(steps), until)))
