"""What operators that move data do about a target that shares memory with itself or with an argument."""

from typing import Any

import torch

from torch_vkops.aten import copying
from torch_vkops.aten.registry import implements, resize_out, write_out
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


def _refuse_overlaps(out: torch.Tensor, arguments: Any) -> None:
    refuse_expanded(out)
    for value in dispatch.leaves(arguments):
        if isinstance(value, torch.Tensor):
            _overlaps(out, value)


def write_apart(out: torch.Tensor, result: torch.Tensor, arguments: Any) -> torch.Tensor:
    """As `write_out`, where PyTorch refuses an `out` that overlaps a tensor in `arguments`."""
    _refuse_overlaps(out, arguments)
    if out.shape != result.shape:
        resize_out(out, result.shape)
        _refuse_overlaps(out.as_strided_(result.shape, result.stride()), arguments)
    return write_out(out, result)


def implements_out_apart(
    operator: dispatch.Overload, functional: dispatch.Overload, may_be_first: bool = False
) -> None:
    """Registers an `out=` overload as `functional` followed by `write_apart`."""

    @implements(operator, cached=False)
    def kernel(*args: Any, out: torch.Tensor, **kwargs: Any) -> torch.Tensor:
        return write_apart(out, functional(*args, **kwargs), args[1:] if may_be_first else args)
