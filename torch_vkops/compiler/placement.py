"""Removes `cat` and other copies from a captured segment, by computing each source where it would be copied to.

It works below the graph, on the calls of plan functions, where every layout is known and a fused node is like any
other. A source's buffer *moves* into the copy's target: each view of it is replaced by the same elements of the target,
and the calls that use those views are planned again. A move is kept only if none of those needs another launch.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_vkops import runtime
from torch_vkops.dispatch.library import Operator
from torch_vkops.execution import planning
from torch_vkops.execution.bound import layout_at
from torch_vkops.execution.capture import Capture, Place
from torch_vkops.ops.common import walk
from torch_vkops.ops.conv import conv1x1, conv2d, separable
from torch_vkops.ops.conv.conv_transpose import conv_transpose2d
from torch_vkops.ops.copy import strided
from torch_vkops.ops.data import rows
from torch_vkops.ops.data.cat import cat
from torch_vkops.ops.data.gather import gather
from torch_vkops.ops.gemm.linear import linear
from torch_vkops.ops.gemm.matmul import matmul
from torch_vkops.ops.gemm.quantized_linear import quantized_linear
from torch_vkops.ops.pointwise.pointwise import pointwise
from torch_vkops.ops.spatial import pool
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Plan
from torch_vkops.shaders import catalog
from torch_vkops.torch_device import internals, placeholders, tensors
from torch_vkops.torch_device.placeholders import PlaceholderBuffer

# The operators and plan functions that can write a result with any strides.
_ANY_STRIDES = {conv2d.conv2d, conv2d.fused, matmul, pointwise, cat, gather, rows.plan, strided.copy, strided.fill}
_ANY_STRIDES |= {conv1x1.conv1x1, separable.separable, linear, conv_transpose2d, pool.max_pool2d, pool.avg_pool2d}
_ANY_STRIDES |= {quantized_linear}


@dataclass
class _Transfer:
    """A source of a copy or a `cat`, and its part of the target."""

    source: torch.Tensor
    target: torch.Tensor


@dataclass(eq=False)
class _Call:
    """A call of a plan function. `planned` is its plan and its tensors' places, until its arguments change."""

    function: Callable[..., None]
    arguments: Sequence[Any]
    label: str
    planned: tuple[Plan, Sequence[Place]] | None = None

    @property
    def operator(self) -> Any:
        """The `Operator` that is called, or else the function."""
        return getattr(self.function, "__self__", self.function)

    def pieces(self) -> Iterator[_Transfer]:
        """Yields the pieces of a copy or a `cat`. Other calls have none."""
        if self.operator is strided.copy:
            yield _Transfer(self.arguments[1], self.arguments[0])
        elif self.operator is cat:
            sources, dim, target = self.arguments
            sources = [source for source in sources if source.numel()]
            if sources:
                yield from map(_Transfer, sources, target.split([source.shape[dim] for source in sources], dim))


class _CallLog(Capture):
    """A capture that keeps the calls apart."""

    def __init__(self, tuned: bool) -> None:
        super().__init__((), (), tuned)
        self.calls: list[_Call] = []

    def add_call(self, function: Any, arguments: Sequence[Any], plan: Plan, places: Sequence[Place]) -> None:
        self.calls.append(_Call(function, arguments, self.label, (plan, places)))


def _buffer(tensor: torch.Tensor) -> Any:
    return tensors.locate(tensor)[0]


def _operand(tensor: torch.Tensor) -> Operand:
    return layout_at(tensor, tensors.locate(tensor)[1]).operand(0)


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensors.locate(tensor), tensor.shape, tensor.stride(), tensor.dtype


def _joined(sources: Sequence[torch.Tensor], dim: int) -> list[torch.Tensor]:
    """Returns a `cat`'s sources with one view for each run of them that follow each other in memory, as chunks do."""
    found: list[torch.Tensor] = []
    for source in filter(torch.numel, sources):
        if found and _follows(found[-1], source, dim):
            found[-1] = _spanning([found[-1], source], dim)
        else:
            found.append(source)
    return found


def _follows(first: torch.Tensor, second: torch.Tensor, dim: int) -> bool:
    buffer, start = tensors.locate(first)
    end = start + first.shape[dim] * first.stride(dim) * first.itemsize
    return (tensors.locate(second), second.stride(), second.dtype) == ((buffer, end), first.stride(), first.dtype)


def _spanning(parts: Sequence[torch.Tensor], dim: int) -> torch.Tensor:
    """Returns one view of `parts`, each of which follows the one before along `dim`."""
    shape = list(parts[0].shape)
    shape[dim] = sum(part.shape[dim] for part in parts)
    return parts[0].as_strided(shape, parts[0].stride())


def _launch_count(function: Callable[..., None], arguments: Sequence[Any]) -> int:
    (plan,) = planning.plans(function, arguments, planning.current_limits())
    return len(plan.launches) + sum(temporary.packing is not None for temporary in plan.temporaries)


def _suits_results(operator: Any, arguments: Sequence[Any]) -> bool:
    """Returns whether `operator` can write the results that end `arguments`. Most need the layout that they chose."""
    if operator in _ANY_STRIDES or not isinstance(operator, Operator):
        return True
    pairs = zip(internals.leaves(operator.check(*arguments[:-1])), internals.leaves(arguments[-1]), strict=True)
    return all(n == 1 or a == b for x, y in pairs for n, a, b in zip(x.shape, x.stride(), y.stride(), strict=True))


class _Move:
    """Maps the views of the buffer that `source` covers to the same elements of `target`."""

    def __init__(self, source: torch.Tensor, target: torch.Tensor) -> None:
        self._buffer, self._source, self._target = _buffer(source), _operand(source), target
        self._dims = walk.merged(self._source.order, self._source, _operand(target))

    def obstacle(self) -> str:
        """Returns why the buffer cannot move, whatever uses it, or ""."""
        source, (first, *others) = self._source, self._dims
        if source.dtype != self._target.dtype:
            return "it changes the dtype"
        if source.itemsize == 1:  # launches that run together must not mix atomic and plain stores to a word
            return "its elements are single bytes"
        if not source.is_dense(source.order) or source.numel * source.itemsize != self._buffer.nbytes:
            return "its source is only part of a tensor, or repeats elements"
        widest = source.vector(first.size)
        if first.strides != (1, 1) or _operand(self._target).vector(widest, *(d.strides[1] for d in others)) < widest:
            return "its source would have to be written in narrow accesses"
        return ""

    def __call__(self, item: Any) -> Any:
        """Returns an argument with its views of the buffer moved. Raises `NoShader` if strides cannot describe one."""
        if isinstance(item, list | tuple):
            return [self(part) for part in item]
        if not isinstance(item, torch.Tensor) or _buffer(item) is not self._buffer:
            return item
        # `reached` has the view's largest index in each dimension of the walk.
        reached = [int(item.storage_offset()) // dim.strides[0] % dim.size for dim in self._dims]
        offset = sum(index * dim.strides[1] for index, dim in zip(reached, self._dims, strict=True))
        strides = []
        for size, stride in zip(item.shape, item.stride(), strict=True):
            which = max((k for k, dim in enumerate(self._dims) if dim.strides[0] <= stride), default=0)
            steps, rest = divmod(stride, self._dims[which].strides[0])
            reached[which] += (size - 1) * steps
            if item.dtype != self._target.dtype or (size > 1 and rest) or reached[which] >= self._dims[which].size:
                raise NoShader("a view of its source would not be a view of its target")
            strides.append(steps * self._dims[which].strides[1])
        start = int(self._target.storage_offset()) + offset
        return tensors.view_of(self._target.untyped_storage(), item.shape, strides, item.dtype, start)


class _Placer:
    """Rewrites the calls of one segment. `given` are the buffers of its inputs, and `returned` those of its results."""

    def __init__(self, calls: Sequence[_Call], given: set[Any], returned: set[Any]) -> None:
        self._calls, self._given, self._returned = calls, given, returned
        self._writers: defaultdict[Any, list[_Call]] = defaultdict(list)
        self._users: defaultdict[Any, set[_Call]] = defaultdict(set)
        self.shared: set[PlaceholderBuffer] = set()  # the buffers that others have moved into
        self.notes: list[str] = []
        limits = runtime.context().limits
        for call in calls:
            assert call.planned
            plan, places = call.planned
            written = {slot for launch in plan.launches for slot in catalog.accesses(launch, limits)[1]}
            for slot, (buffer, _) in enumerate(places):
                self._users[buffer].add(call)
                if slot in written:
                    self._writers[buffer].append(call)

    def _never_changes(self, tensor: torch.Tensor) -> bool:
        return len(self._writers[_buffer(tensor)]) == (0 if _buffer(tensor) in self._given else 1)

    def _forget(self, call: _Call, sources: Iterable[torch.Tensor]) -> None:
        for source in sources:
            self._users[_buffer(source)].discard(call)

    def _note_reads(self, call: _Call, sources: Iterable[torch.Tensor]) -> None:
        for source in sources:
            self._users[_buffer(source)].add(call)

    def nest_cats(self) -> None:
        """Has a `cat` take the result of an earlier one in place of its first or last sources, if they are the same.

        That result can then move like any other source, so a series of growing cats shares the widest one's buffer.
        """
        earlier: dict[tuple[Any, ...], torch.Tensor] = {}
        counts: set[int] = set()  # of the sources of those cats
        for call in self._calls:
            if call.operator is not cat:
                continue
            sources, dim, result = call.arguments
            if not result.numel() or not all(map(self._never_changes, (*sources, result))):
                continue
            nested = _joined(sources, dim)
            kind, keys = (dim % result.dim(), result.dtype), list(map(_identity, nested))
            ends = (end for count in sorted(counts, reverse=True) for end in (slice(0, count), slice(-count, None)))
            if end := next((end for end in ends if (kind, *keys[end]) in earlier), None):
                nested[end] = [earlier[(kind, *keys[end])]]
            if end or len(nested) < len(sources):
                self._forget(call, sources)
                self._note_reads(call, nested)
                call.arguments, call.planned = (nested, dim, result), None
            earlier[(kind, *keys)] = result
            counts.add(len(keys))

    def _move(self, copy: _Call, piece: _Transfer, sharing: Sequence[_Transfer]) -> str:
        """Moves the buffer of a piece's source into its target. Returns "", or why it cannot.

        `sharing` are all the pieces of `copy` that read that buffer.
        """
        source, target = piece.source, piece.target
        buffer, into, move = _buffer(source), _buffer(target), _Move(source, target)
        if buffer in self._given or buffer in self._returned or buffer in self.shared:
            return "its source is an input, a result, or already in another copy's place"
        if not self._never_changes(source) or not self._never_changes(target):
            return "its source or its target is written in place"
        if reason := move.obstacle():
            return reason
        (writer,), users = self._writers[buffer], self._users[buffer] - {copy}
        if writer.operator not in _ANY_STRIDES:
            return f"{writer.label} writes only dense results"
        if into in self._returned and len(users) > 1:  # each would have to be recorded again on every call
            return "its target is a result, and its source is needed elsewhere too"
        try:
            moved = {user: move(user.arguments) for user in users}
            sources = [move(each.source) for each in sharing]
            for user in sorted(users, key=lambda user: user.label):
                if not _suits_results(user.operator, moved[user]):
                    return f"{user.label} would lay its result out differently"
                if _launch_count(user.function, moved[user]) > _launch_count(user.function, user.arguments):
                    return f"{user.label} would need a copy instead"
        except NoShader as reason:
            return str(reason)
        for user, arguments in moved.items():
            user.arguments, user.planned = arguments, None
        for each, view in zip(sharing, sources, strict=True):
            each.source = view
        self.shared.add(into)
        return ""

    def _remaining(self, call: _Call) -> list[_Call]:
        """Moves as many of a call's sources as possible, and returns the calls that do the rest of its work."""
        pieces, sharing = list(call.pieces()), defaultdict(list)
        for piece in pieces:
            sharing[_buffer(piece.source)].append(piece)
        reasons = [self._move(call, piece, sharing[_buffer(piece.source)]) for piece in pieces]
        self.notes += [f"{call.label}: {reason}" for reason in reasons if reason]
        if all(reasons):
            return [call]
        self._forget(call, (piece.source for piece in pieces))
        rest = []
        for copied, run in itertools.groupby(zip(reasons, pieces, strict=True), lambda item: bool(item[0])):
            if copied:
                sources, targets = zip(*((piece.source, piece.target) for _, piece in run), strict=True)
                dim = call.arguments[1]
                rest.append(_Call(call.function, (sources, dim, _spanning(targets, dim)), call.label))
                self._note_reads(rest[-1], sources)
        return rest

    def placed(self) -> list[_Call]:
        """Returns the calls that are left. It goes backwards, so a target has moved before anything moves into it."""
        groups = [self._remaining(call) for call in reversed(self._calls)]
        return [call for group in reversed(groups) for call in group]


def run(notes: list[str], function: Callable[[], list[Any]], given: Sequence[torch.Tensor]) -> list[Any]:
    """Adds the launches of `function` to the current capture, less the copies that can go, and returns its results.

    `given` are the placeholder tensors that it uses. The reason for each copy that stays is added to `notes`.
    """
    capture = placeholders.state.capture
    results = placeholders.with_capture(log := _CallLog(capture.tuned), function)
    placer = _Placer(log.calls, set(map(_buffer, given)), set(map(_buffer, filter(tensors.is_ours, results))))
    placer.nest_cats()
    for call in placer.placed():
        capture.label = call.label
        if call.planned:
            capture.add(*call.planned)
        else:
            planning.run_plan(call.function, *call.arguments)
    capture.written_once |= placer.shared
    notes += [note for note in dict.fromkeys(placer.notes) if note not in notes]
    return results
