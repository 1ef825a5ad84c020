"""Computes on the CPU in a wider dtype, for references and for fallbacks whose CPU kernel lacks a dtype."""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch

from torch_vkops.torch_device import internals

_LACKS = re.compile(r"not implemented for|doesn't support tensors of type")
_FLOATING = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_ALSO_ON_CUDA = {
    "aten::histc": dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), torch.float64),
    "aten::abs": {torch.bool: torch.uint8},
    "aten::trace": {torch.bool: torch.uint8},
}


def widened(tensor: Any) -> Any:
    """Casts 16-bit floats to fp32, so that a CPU reference rounds once, as the shaders do. It passes None through."""
    return tensor.float() if tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def call(name: str, run: Callable[[dict[str, Any]], Any], given: dict[str, Any], written: Collection[str]) -> Any:
    """Returns `run(given)`, retrying in a wider dtype if the CPU kernel of operator `name` rejects the dtype.

    Programs written for CUDA rely on such dtypes, fp16 above all. `given` holds the arguments by name, and `written`
    names the ones that the operator writes. The written arguments and the results end up in the original dtype.
    """
    try:
        return run(given)
    except RuntimeError as error:
        wider = _FLOATING | _ALSO_ON_CUDA.get(name, {})
        dtypes = [item.dtype if isinstance(item, torch.Tensor) else item for item in internals.leaves(given)]
        narrow = next((dtype for dtype in dtypes if isinstance(dtype, torch.dtype) and dtype in wider), None)
        if narrow is None or not _LACKS.search(str(error)):
            raise
    wide = wider[narrow]
    copies: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def converted(item: Any) -> Any:
        if isinstance(item, list):
            return list(map(converted, item))
        if isinstance(item, torch.Tensor) and item.dtype == narrow:
            return copies.setdefault(id(item), (item, item.to(wide)))[1]
        return wide if item is narrow else item

    result = run({key: converted(item) for key, item in given.items()})
    originals = {id(item): item for item in internals.leaves([given[key] for key in written if key in given])}
    for key in originals.keys() & copies.keys():
        original, copy = copies[key]
        originals[id(copy)] = original.resize_(copy.shape).copy_(copy)
    narrower = {wide: narrow, wide.to_real(): narrow.to_real()}  # a complex operator may give real results
    return internals.map_tensors(lambda t: originals.get(id(t), t.to(narrower.get(t.dtype, t.dtype))), result)
