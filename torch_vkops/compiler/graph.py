"""The graph that passes rewrite: a `torch.fx` graph of PyTorch's operators and ours, for one set of input shapes.

Views and in-place operators stay in it. What keeps passes right is the `memory` of each value, which views share.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node

from torch_vkops.dispatch.library import DEFINED, TORCH_NAMESPACES
from torch_vkops.execution import capture
from torch_vkops.execution.bound import Layout
from torch_vkops.plan.operand import dense_strides
from torch_vkops.torch_device import internals
from torch_vkops.torch_device.tracing import OpOverload

aten = torch.ops.aten
# These give the same elements in the same order, in another shape.
RESHAPES = {aten.reshape.default, aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default}
_CASTING_VIEWS = {aten.view.dtype, aten.view_as_complex.default, aten.view_as_real.default}


@dataclass(frozen=True)
class Value:
    """A tensor as eager mode would have it. Once passes have run, its real strides may differ."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    on_device: bool
    memory: object = field(default_factory=object)

    def placeholder_tensor(self) -> torch.Tensor:
        return capture.placeholder_tensor(Layout(self.shape, self.strides, self.dtype))

    def resized(self, shape: Sequence[int]) -> Value:
        """For a new tensor."""
        return replace(self, shape=tuple(shape), strides=dense_strides(shape), memory=object())


@dataclass(frozen=True, eq=False)
class Untraced:
    """The target of a node that could not be traced, and so runs eagerly. Nothing is known of its result."""

    function: Callable[..., Any]
    reason: str
    writes: bool  # whether it may write to its arguments

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def value(node: Any) -> Value:
    return node.meta["value"]


def is_tensor(node: Any) -> bool:
    return isinstance(node, Node) and "value" in node.meta


def arguments(node: Node) -> dict[str, Any]:
    """An operator's arguments by name, defaults included."""
    parameters = internals.schema(node.target).arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args, strict=False)) | dict(node.kwargs)
    return {parameter.name: given.get(parameter.name, parameter.default_value) for parameter in parameters}


def written(node: Node) -> list[Node]:
    """The arguments that an operator writes to."""
    if not isinstance(node.target, OpOverload):
        return []
    names = internals.written_arguments(node.target, given := arguments(node))
    return [item for name in names for item in internals.leaves(given[name]) if is_tensor(item)]


def is_foreign(target: Any) -> bool:
    """Whether it is another library's operator, which may assume anything that holds in eager mode."""
    return isinstance(target, OpOverload) and target.namespace not in TORCH_NAMESPACES and target not in DEFINED


def has_effects(node: Node) -> bool:
    """Whether it has to run on every call, in its place, even if nothing uses its result."""
    if isinstance(node.target, OpOverload):
        random = torch.Tag.nondeterministic_seeded in node.target.tags
        return random or is_foreign(node.target) or bool(written(node)) or not internals.schema(node.target).returns
    return node.op != "call_function" or isinstance(node.target, Untraced)


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def name_of(target: Any) -> str:
    name = target if isinstance(target, str) else getattr(target, "__name__", "call")
    return name.partition(".")[0].lstrip("_") if isinstance(target, OpOverload) else name


def title(node: Node) -> str:
    """Names a node, and all that was fused into it."""
    return node.meta.get("title", node.name)


class Graph:
    def __init__(self) -> None:
        self.fx = torch.fx.Graph()
        self.weights: set[Node] = set()  # inputs that seldom change
        self.constants: set[Node] = set()  # what is computed ahead of the calls
        self.notes: list[str] = []  # what was not fused, and why
        # Constants that nothing uses, but that tell whether the fold of a batch norm, by name, holds for the weights.
        self.evidence: dict[Node, str] = {}
        self.may_fold: Callable[[str], bool] = lambda name: True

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
        """The graph may be edited meanwhile."""
        return (node for node in self.nodes if node.target in targets and node.users)

    def add(self, before: Node, target: Any, *args: Any, like: Value | None = None) -> Node:
        with self.fx.inserting_before(before):
            node = self.fx.create_node("call_function", target, args, name=name_of(target))
        if like:
            node.meta["value"] = like
        return node

    def replace(self, old: Node, new: Node, *fused: Node) -> None:
        """`new` takes over the users and the memory of `old`, and the names of `fused`."""
        new.meta["value"] = value(old)
        if fused:
            new.meta["title"] = " + ".join(map(title, fused))
        old.replace_all_uses_with(new)

    def note(self, node: Node, reason: str) -> None:
        self.notes.append(f"{title(node)}: {reason}")

    def prune(self) -> None:
        for node in reversed(self.nodes):
            if not node.users and not has_effects(node) and node not in self.evidence:
                self.fx.erase_node(node)
                self.constants.discard(node)

    def mutated(self) -> set[object]:
        """The memories that something writes to once they are made. Inputs may overlap, so all count if one does."""
        found = {value(target).memory for node in self.nodes for target in written(node)}
        found |= self._given_to(_is_set)  # whoever has the target can write to the source from then on
        untraced = list(filter(_is_untraced, self.nodes))
        if writers := [node for node in untraced if node.target.writes]:  # type: ignore[union-attr]
            # They may write through a view, and a weight can be seen through one only as an operator's first argument.
            viewed = _memories([first for node in untraced for first in node.args[:1]])  # type: ignore[misc]
            found |= self._given_to(_is_untraced) - _memories(list(self.weights)) | viewed
            found |= self._given_to(writers.__contains__)
        given = _memories([node for node in self.inputs if node not in self.weights])
        return found | given if found & _memories(self.inputs) else found

    def inputs_in(self, memories: set[object]) -> list[int]:
        """The indices of the inputs that are used, and lie in one of these."""
        return [index for index, node in enumerate(self.inputs) if node.users and touches(memories, node)]

    def returned(self) -> set[object]:
        return _memories(self.output.all_input_nodes)

    def exposed(self) -> set[object]:
        """The memories whose strides and identity can be seen, by the caller or as in `viewed_raw`."""
        return self.viewed_raw() | self.returned()

    def viewed_raw(self) -> set[object]:
        """The memories that `as_strided`, untraced code or another library gets."""
        return self._given_to(lambda node: _is_untraced(node) or is_foreign(node.target) or reads_raw_memory(node))

    def _given_to(self, chosen: Callable[[Node], bool]) -> set[object]:
        return _memories([source for node in filter(chosen, self.nodes) for source in node.all_input_nodes])

    def known(self) -> set[Node]:
        """The nodes whose values follow from the weights alone, and that nobody changes or takes away."""
        pinned = self.mutated() | self.returned()
        pinned |= self._given_to(_is_untraced) - _memories(self.inputs)  # the caller may get a view of these
        found: set[Node] = set()
        for node in self.nodes:
            parts = [node, *(user for user in node.users if user.target is operator.getitem)]
            if node.op == "placeholder":
                fixed = node in self.weights
            else:
                fixed = not has_effects(node) and found.issuperset(node.all_input_nodes)
            if fixed and not pinned & _memories(parts):
                found.add(node)
        return found


def _is_untraced(node: Node) -> bool:
    return isinstance(node.target, Untraced)


def _schema_name(node: Node) -> str:
    return internals.schema(node.target).name if isinstance(node.target, OpOverload) else ""


def _is_set(node: Node) -> bool:
    return _schema_name(node) == "aten::set_"


def changes_metadata(node: Node) -> bool:
    """Whether it changes an argument's shape, strides or storage, as `t_` does, or an `out=` that is resized."""
    return "resizes" in node.meta or (
        isinstance(node.target, OpOverload) and torch.Tag.inplace_view in node.target.tags
    )


def reads_raw_memory(node: Node) -> bool:
    """Whether its result depends on where its argument lies in its storage."""
    by_name = _schema_name(node).startswith(("aten::as_strided", "aten::set_", "aten::resize_"))
    return by_name or node.target in _CASTING_VIEWS or "resizes" in node.meta


def _memories(nodes: Sequence[Node]) -> set[object]:
    return {value(node).memory for node in nodes if is_tensor(node)}


def ancestors(nodes: Sequence[Node], after: Node) -> list[Node]:
    """These nodes and all that they come from, as far as they lie after a node, in the graph's order."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if node > after and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def touches(memories: set[object], *nodes: Node) -> bool:
    return not memories.isdisjoint(_memories(nodes))
