"""Kernels for `torchvision::nms` and `torchvision::roi_align`.

The dispatcher takes a kernel by name before its operator is defined, so torchvision may be imported later or never.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch import checks, fallback
from torch_vkops.execution import eager
from torch_vkops.ops.detection import nms as operators
from torch_vkops.ops.detection.roi_align import roi_align
from torch_vkops.ops.mask import counts as counting
from torch_vkops.ops.mask.aten import select
from torch_vkops.plan.planner import NoShader
from torch_vkops.torch_device import internals
from torch_vkops.torch_device.registration import KEY

aten = torch.ops.aten
_library = torch.library.Library("torchvision", "IMPL")


@eager.cached
def _suppress(boxes: torch.Tensor, scores: torch.Tensor, threshold: float) -> tuple[torch.Tensor, ...]:
    """Returns the boxes' order by score, which of them are kept in that order, and the counts of that mask."""
    checks.same_device("nms", boxes=boxes, scores=scores)
    operators.nms.check(boxes, threshold)
    if scores.shape != boxes.shape[:1]:
        raise RuntimeError(f"nms: scores should be a 1d tensor with one for each box, got {tuple(scores.shape)}")
    checks.needs_shader(boxes.dtype, scores.dtype, integers=True)
    order = aten.sort.stable(scores, stable=True, dim=0, descending=True)[1]
    kept = operators.nms(aten.index_select.default(boxes, 0, order), threshold)
    return order, kept, counting.count(kept)


def nms(dets: torch.Tensor, scores: torch.Tensor, iou_threshold: float) -> torch.Tensor:
    """Returns the indices of the boxes that are kept, by falling score. It waits for the device once."""
    order, kept, counts = _suppress(dets, scores, iou_threshold)
    return select(order, kept, counts, counting.total(counts))


def _register(name: str, kernel: Callable[..., torch.Tensor]) -> None:
    def or_on_cpu(*args: Any) -> Any:
        try:
            return kernel(*args)
        except NoShader as reason:
            why = str(reason)
        return fallback.run_with_reason(why, getattr(torch.ops.torchvision, name).default, *args)

    _library.impl(name, internals.untraced(or_on_cpu), KEY)


_register("nms", nms)
_register("roi_align", eager.cached(lambda *args: roi_align(*args)))
