"""What operators that move data do about a target that shares memory with itself or with an argument."""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.aten import copying
from torch_vkops.aten.registry import implements, write_out
from torch_vkops.backend import dispatch, tensors

_REFUSAL = "unsupported operation: {} refer to a single memory location. Please clone() the tensor first."


def refuse_expanded(target: torch.Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True)):
        raise RuntimeError(_REFUSAL.format("several elements of the written-to tensor"))


def _overlaps(target: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether they might. Like PyTorch, it refuses an overlap that is certain."""
    if not (all(tensors.is_ours(t) and t.numel() for t in (target, source)) and copying.overlap(target, source)):
        return False
    if copying.is_dense(target) and copying.is_dense(source):
        raise RuntimeError(_REFUSAL.format("some elements of the input tensor and the written-to tensor"))
    return True


def apart(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """`source`, or a copy of it that writing `target` cannot change."""
    return source.clone() if _overlaps(target, source) else source


def implements_out_apart(
    operator: dispatch.Overload, functional: Callable[..., Any], cast: bool = False, may_be_first: bool = False
) -> None:
    """As `implements_out`, where PyTorch refuses an `out` that overlaps an argument, bar perhaps the first."""

    @implements(operator, cached=False)
    def kernel(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        refuse_expanded(out)
        for value in dispatch.leaves(args[may_be_first:]):
            if isinstance(value, torch.Tensor):
                _overlaps(out, value)
        return write_out(out, functional(*args, **kwargs), cast)
