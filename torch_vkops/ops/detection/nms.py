"""The operator for non-maximum suppression, which marks the boxes that a greedy pass in their given order keeps.

Boxes are taken in bands. One launch finds the overlapping pairs in a band, one workgroup then makes the greedy pass
over it, and a third launch drops the later boxes that its survivors overlap. So memory does not grow with the square of
the number of boxes, and a dropped box is never compared with those of later bands.
"""

import math
import struct

import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.dispatch.widening import widened
from torch_vkops.ops.copy import strided
from torch_vkops.ops.mask.counts import aligned
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Planner, ceil_div, divisor, round_up
from torch_vkops.plan.symbols import computed

_BLOCK, _BLOCKS = 32, 128  # as in detection/band.glsl
_BAND = _BLOCK * _BLOCKS
_MOST_BOXES = 1 << 22
_PAIR_BYTES = 2  # comparing two boxes takes about as long as reading this much


def check(boxes: torch.Tensor, threshold: float) -> torch.Tensor:
    if boxes.dim() != 2:
        raise RuntimeError(f"nms: boxes should be a 2d tensor, got {boxes.dim()}D")
    if boxes.size(1) != 4:
        raise RuntimeError(f"nms: boxes should have 4 elements in dimension 1, got {boxes.size(1)}")
    if not boxes.is_floating_point() and boxes.size(0):
        raise NotImplementedError(f"nms: boxes cannot be {boxes.dtype}")
    return boxes.new_empty(boxes.size(0), dtype=torch.bool)


def reference(boxes: torch.Tensor, threshold: float) -> torch.Tensor:
    low, high = widened(boxes).split(2, 1)
    areas, kept = (high - low).prod(1), torch.ones(len(boxes), dtype=torch.bool, device="cpu")
    for box in range(len(boxes)):
        if kept[box]:
            later = slice(box + 1, None)
            common = (high[later].minimum(high[box]) - low[later].maximum(low[box])).clamp(min=0).prod(1)
            kept[later] &= ~((common / (areas[box] + areas[later] - common)).double() > threshold)
    return kept


@computed
def _midpoint(threshold: float) -> tuple[int, int]:
    """Returns the quotient above which an fp32 overlap exceeds `threshold`, in the form of detection/overlap.glsl."""
    if threshold < 0:
        return 0, 0
    threshold = abs(threshold) if threshold < 1 else 1.0  # no overlap exceeds 1, or NaN
    (bits,) = struct.unpack("<I", struct.pack("<f", threshold))
    bits -= struct.unpack("<f", struct.pack("<I", bits))[0] > threshold
    fraction, exponent = math.frexp(sum(struct.unpack("<2f", struct.pack("<2I", bits, bits + 1))) / 2)
    return int(fraction * 2**25), exponent - 25


def plan(planner: Planner, result: Operand, boxes: Operand, threshold: float) -> None:
    checks.needs_shader(boxes.dtype)
    if result.numel > _MOST_BOXES:
        raise NoShader(f"its shaders take up to {_MOST_BOXES:,} boxes")
    boxes = aligned(planner, boxes, boxes.dtype)
    matrix = planner.scratch((min(round_up(result.numel, _BLOCK), _BAND), _BLOCKS), torch.int32)
    bands = ceil_div(result.numel, _BAND)
    if bands > 1:
        strided.fill(planner, result.view((result.numel - _BAND,), skip=_BAND), b"\1")
    for start in range(0, bands * _BAND, _BAND):
        rest = result.numel - start
        count, kept = min(rest, _BAND), result.view((rest,), skip=start)
        blocks = ceil_div(count, _BLOCK)
        compared = {"THREADS": _BLOCKS, "TYPE": boxes.code, "midpoint": _midpoint(threshold)}
        compared["boxes"] = boxes.view((rest, 4), skip=4 * start)
        planner.launch(
            "nms_pairs",
            ceil_div(count, _BLOCKS) * blocks,
            accessed=count * count * _PAIR_BYTES // 2,
            matrix=matrix,
            blocks=divisor(blocks),
            count=count,
            **compared,
        )
        planner.launch(
            "nms_greedy",
            1,
            THREADS=_BLOCKS,
            matrix=matrix,
            candidates=kept if start else None,
            kept=kept,
            count=count,
            first_band=int(start == 0),
        )
        if rest > _BAND:
            planner.launch(
                "nms_later",
                _BAND // _BLOCKS * ceil_div(rest - _BAND, _BLOCKS),
                accessed=_BAND * (rest - _BAND) * _PAIR_BYTES,
                settled=kept,
                kept=kept,
                count=rest,
                **compared,
            )


# A box is (x1, y1, x2, y2). It is dropped if its intersection over union with an earlier kept one exceeds `threshold`.
nms = Operator("_nms(Tensor boxes, float threshold) -> Tensor", check, reference, plan)
