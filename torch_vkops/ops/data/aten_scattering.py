"""Kernels that write through integer indices. Where an index repeats, any one value is stored, or all are added."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out_no_overlap
from torch_vkops.dispatch.overlap import clone_if_overlapping, refuse_expanded
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution.planning import run_plan
from torch_vkops.ops.data import gather, selections
from torch_vkops.ops.data.accumulate import plan_accumulate
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals, tensors

aten = torch.ops.aten


def _write(
    operator: str,
    input: torch.Tensor,
    selection: selections.Selection,
    values: torch.Tensor,
    wrap: bool = False,
    alpha: Any = None,
) -> torch.Tensor:
    """Stores `values` in the selected elements of `input`, or adds `alpha` times them, and returns `input`."""
    shape = gather.scattered_shape(operator, *selection, values)
    indices, values = (
        [clone_if_overlapping(input, index) for index in selection.indices],
        clone_if_overlapping(input, values),
    )
    if 0 in shape:
        return input
    if alpha is None:
        run_plan(gather.plan_scatter, selection.view, indices, wrap, values)
    else:
        checks.arithmetic(operator, "input", input.dtype, allow_bool=True)
        run_plan(plan_accumulate, selection.view, indices, wrap, values, alpha)
    return input


def _scalar(like: torch.Tensor, value: Any) -> torch.Tensor:
    """Returns `value` as a 0-dim tensor with the dtype and device of `like`.

    It fills two elements, because a fill of one does not refuse a value that the dtype cannot hold.
    """
    return like.new_empty(2).fill_(value)[0]


def scattered_values(input: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor) -> torch.Tensor | None:
    """Checks a scatter's arguments, and returns the part of `src` that `index` covers, or None if that is empty."""
    checks.dimension("scatter", dim, input.dim())
    checks.same_device("scatter", input=input, index=index, src=src)
    checks.same_dtype("scatter", input=input, src=src)
    refuse_expanded(input)
    if index.numel() == 0:
        return None
    selections.check_index("scatter", input, index)
    index, src = torch.atleast_1d(index, clone_if_overlapping(input, src))
    if index.dim() != src.dim() or any(size > most for size, most in zip(index.shape, src.shape, strict=True)):
        raise RuntimeError(
            "scatter: index must have as many dimensions as src and be no larger, "
            f"but their shapes are {tuple(index.shape)} and {tuple(src.shape)}"
        )
    return src.as_strided(index.shape, src.stride())


@implements(aten.scatter_.src, deterministic=False)
def scatter_(input: torch.Tensor, dim: int, index: torch.Tensor, src: torch.Tensor, alpha: Any = None) -> torch.Tensor:
    if (values := scattered_values(input, dim, index, src)) is None:
        return input
    return _write("scatter", input, selections.elements("scatter", input, dim, index), values, alpha=alpha)


@implements(aten.scatter_.value)
def scatter_value_(input: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    return scatter_(input, dim, index, _scalar(input, value).expand(index.shape))


@implements(aten.scatter_add_.default)
@implements(aten.scatter_.reduce)
@implements(aten.scatter_.value_reduce)
def scatter_add_(input: torch.Tensor, dim: int, index: torch.Tensor, src: Any, *, reduce: str = "add") -> torch.Tensor:
    if reduce == "multiply":
        raise NoShader("no shader multiplies through indices")
    if reduce != "add":
        raise RuntimeError(f"scatter: reduce argument must be either add or multiply, but is {reduce!r}")
    src = src if isinstance(src, torch.Tensor) else _scalar(input, src).expand(index.shape)
    return scatter_(input, dim, index, src, alpha=1)


def check_slices(operator: str, input: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> int:
    """Checks that `source` has one slice of `input` for each index, and returns `dim` as a non-negative index."""
    dim = checks.dimension(operator, dim, input.dim())
    selections.check_vector(operator, index)
    selections.check_index(operator, input, index)
    shape = tuple(index.numel() if d == dim else size for d, size in enumerate(input.shape))
    if source.dim() == 0 and index.numel() != 1:
        raise IndexError(f"{operator}: a source with no dimensions takes 1 index, but got {index.numel()}")
    if source.shape != shape:
        raise RuntimeError(
            f"{operator}: source must have shape {shape} for these indices, but has {tuple(source.shape)}"
        )
    return dim


@implements(aten.index_add_.default)
def index_add_(
    input: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, *, alpha: Any = 1
) -> torch.Tensor:
    dim = check_slices("index_add", input, dim, index, source)
    refuse_expanded(input)
    return _write("index_add", input, selections.slices("index_add", input, dim, index.view(-1)), source, alpha=alpha)


@implements(aten.index_copy_.default, deterministic=False)
def index_copy_(input: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    selections.check_vector("index_copy", index)
    selections.check_index("index_copy", input, index, [torch.int64])
    refuse_expanded(input)
    selection = selections.slices("index_copy", input, dim, index.view(-1))
    shape, values = gather.indexed_shape(*selection), torch.atleast_1d(source)
    if values.shape != shape:
        error = IndexError if values.dim() != len(shape) or values.size(dim) != index.numel() else RuntimeError
        raise error(f"index_copy: source must have shape {shape} for these indices, but has {tuple(source.shape)}")
    return _write("index_copy", input, selection, values)


@implements(aten.index_fill_.int_Scalar)
@implements(aten.index_fill_.int_Tensor)
def index_fill_(input: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    selections.check_index("index_fill", input, index, [torch.int64], IndexError)
    selections.check_vector("index_fill", index, RuntimeError)
    if torch.result_type(input, value).is_complex and not input.is_complex():
        raise RuntimeError(f"index_fill: value is complex, but input is {input.dtype}")
    if input.numel() == 0:
        checks.dimension("index_fill", dim, input.dim())
        return input
    selection = selections.slices("index_fill", input, dim, index)
    return _write("index_fill", input, selection, _scalar(input, value), wrap=True)


def _accumulates(input: torch.Tensor, indices: Any, values: torch.Tensor, accumulate: bool = False, *_: int) -> bool:
    return accumulate


@implements(aten.index_put_.default, deterministic=_accumulates)
@implements(aten._index_put_impl_.default, deterministic=_accumulates)
def index_put_(
    input: torch.Tensor, indices: Sequence[torch.Tensor | None], values: torch.Tensor, accumulate: bool = False, *_: int
) -> torch.Tensor:
    if tensors.is_ours(input) and values.is_cpu and values.dim() == 0:
        return aten.index_put_(input, indices, values.to(input.device), accumulate)
    if on_device := selections.uploaded(input, indices):
        return aten.index_put_(input, on_device, values, accumulate)
    if not accumulate and values.numel() == 1 and (mask := selections.only_mask(input, indices)) is not None:
        checks.same_device("index_put", input=input, mask=mask, values=values)
        return input.masked_fill_(mask, values.view(()).to(input.dtype))
    if selections.has_mask(indices):
        aten.index_put_(*selections.without_masks(input, indices, *selections.count_masks(indices)), values, accumulate)
        return input
    selection = selections.subscripts(input, indices)
    return _write("index_put", input, selection, values, wrap=True, alpha=1 if accumulate else None)


def on_a_copy(in_place: internals.Overload) -> Callable[..., torch.Tensor]:
    """Makes a functional kernel that runs the in-place operator on a contiguous copy of its input."""
    return lambda input, *args, **named: in_place(input.clone(memory_format=torch.contiguous_format), *args, **named)


for _functional, _in_place, _out in (
    (aten.scatter.src, aten.scatter_.src, aten.scatter.src_out),
    (aten.scatter.value, aten.scatter_.value, aten.scatter.value_out),
    (aten.index_copy.default, aten.index_copy_.default, aten.index_copy.out),
    (aten.scatter.reduce, aten.scatter_.reduce, aten.scatter.reduce_out),
    (aten.scatter.value_reduce, aten.scatter_.value_reduce, aten.scatter.value_reduce_out),
    (aten.scatter_add.default, aten.scatter_add_.default, aten.scatter_add.out),
    (aten.index_add.default, aten.index_add_.default, aten.index_add.out),
):
    _any_writer_wins = _functional in (aten.scatter.src, aten.index_copy.default)
    implements(_functional, deterministic=not _any_writer_wins)(on_a_copy(_in_place))
    implements_out_no_overlap(_out, _functional, may_overlap_first=True)
