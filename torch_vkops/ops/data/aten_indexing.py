"""Kernels that read through indices: `embedding`, `index_select`, `gather`, `take` and `x[indices]`."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.out import implements_out_no_overlap
from torch_vkops.dispatch.registry import implements
from torch_vkops.execution import eager
from torch_vkops.ops.common.layout import Strided, result_order
from torch_vkops.ops.data import gather as operators
from torch_vkops.ops.data import selections

aten = torch.ops.aten


@implements(aten.embedding.default)
def embedding(weight: torch.Tensor, indices: torch.Tensor, *_: int, **_for_backward: int) -> torch.Tensor:
    if weight.dim() != 2:
        raise RuntimeError(f"embedding: 'weight' must be 2-D, but has shape {tuple(weight.shape)}")
    selections.check_index("embedding", weight, indices)
    return operators.gather(*selections.slices("embedding", weight, 0, indices))


@implements(aten.index_select.default)
def index_select(input: torch.Tensor, dim: int, index: torch.Tensor) -> torch.Tensor:
    selections.check_vector("index_select", index)
    selections.check_index("index_select", input, index)
    if input.dim() == 0 and index.numel() != 1:
        raise RuntimeError(f"index_select: Index to scalar can have only 1 value, got {index.numel()} value(s)")
    return operators.gather(*selections.slices("index_select", input, dim, index.view(-1 if input.dim() else ())))


@implements(aten.gather.default)
def gather(input: torch.Tensor, dim: int, index: torch.Tensor, *, sparse_grad: bool = False) -> torch.Tensor:
    if index.numel() == 0:
        checks.dimension("gather", dim, input.dim())
        checks.same_device("gather", input=input, index=index)
        return input.new_empty(index.shape)
    selections.check_index("gather", input, index)
    result = operators.gather(*selections.elements("gather", input, dim, index))
    return result if index.dim() else result.squeeze()


@implements(aten.take.default)
def take(input: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    selections.check_index("take", input, index, [torch.int64])
    return operators.gather(input.reshape(-1), [index], True)


@eager.cached
def _index(input: torch.Tensor, indices: Sequence[torch.Tensor | None], *counted: Any) -> torch.Tensor:
    """Returns `input[indices]`. If there are masks, `counted` is the result of `count_masks`."""
    if counted:
        input, indices = selections.without_masks(input, indices, *counted)
    view, given = selections.subscripts(input, indices)
    rest = Strided(view.shape[len(given) :], view.stride()[len(given) :])
    layouts = [rest, *(Strided(each.shape, each.stride()) for each in given)]
    return operators.gather(view, given, True, result_order(operators.indexed_shape(view, given), layouts))


@implements(aten.index.Tensor, cached=False)
@implements(aten._unsafe_index.Tensor, cached=False)
def index(input: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> torch.Tensor:
    indices = selections.uploaded(input, indices) or indices
    return _index(input, indices, *selections.count_masks(indices) if selections.has_mask(indices) else ())


implements_out_no_overlap(aten.index_select.out, aten.index_select.default)
implements_out_no_overlap(aten.gather.out, aten.gather.default)
implements_out_no_overlap(aten.take.out, aten.take.default)
implements_out_no_overlap(aten.index.Tensor_out, aten.index.Tensor)
