"""What the samples cannot show of `nms` and `roi_align`. tests/libraries compares them with torchvision's."""

import math

import pytest
import torch
from support import DEVICE, downloads, guarded, in_smallest_parts, moved, random

from ops.detection.samples import boxes, nms_oracle
from torch_vkops.ops.detection import torchvision_kernels
from torch_vkops.ops.detection.roi_align import reference as roi_align_reference

roi_align = torch.ops.vkops._roi_align


@pytest.mark.parametrize("count", [0, 1, 150])
def test_nms_gives_indices_by_falling_score_after_one_read(count):
    given, scores = boxes(count, 1).make(torch.float32), random(count).round()  # with ties, which keep their order
    scores[5::50] = math.nan
    order = scores.argsort(descending=True, stable=True)
    with guarded(), downloads() as download:
        kept = torchvision_kernels.nms(moved(given), moved(scores), 0.4)
        assert download.call_count == min(count, 1)
    torch.testing.assert_close(kept.cpu(), order[nms_oracle(given[order], 0.4)])


def test_an_overlap_must_exceed_the_threshold_after_rounding():
    for _ in range(8):
        sides = torch.rand(2) + 1
        pair = torch.tensor([[0, 0, 2, 2], [0, 0, *sides]])
        overlap = (sides.prod() / (4 + sides.prod() - sides.prod())).item()
        for threshold, kept in ((overlap, True), (math.nextafter(overlap, 0), False)):
            assert torch.ops.vkops._nms(moved(pair), threshold).tolist() == [True, kept]


def test_a_chain_of_overlaps_keeps_every_other_box():
    left = torch.arange(4200.0)[:, None]
    chain = torch.cat([left, left * 0, left + 2, left * 0 + 1], 1)
    assert torch.ops.vkops._nms(moved(chain), 0.3).tolist() == [True, False] * 2100


def test_nms_refuses_bad_shapes():
    for shapes in (((3, 5), (3,)), ((4,), (4,)), ((3, 4), (2,)), ((3, 4), (3, 1))):
        with pytest.raises(RuntimeError, match="should"):
            torchvision_kernels.nms(*(torch.zeros(shape, device=DEVICE) for shape in shapes), 0.5)


@pytest.mark.parametrize("index", [2, -1, 1e20, math.nan])
def test_a_bad_image_index_is_reported_at_the_next_read(index):
    rois = torch.tensor([[0.0, 0, 0, 2, 2], [index, 0, 0, 2, 2]])
    with guarded():
        result = roi_align(torch.ones(2, 3, 4, 4, device=DEVICE), moved(rois), 1.0, 1, 1, 2, False)
        with pytest.raises(IndexError, match="out of range for a dimension of size 2"):
            result.cpu()
    assert result.nan_to_num(7).flatten().tolist() == [1, 1, 1, 7, 7, 7]


@pytest.mark.parametrize(("sampling_ratio", "side"), [(0, 4), (2, 4), (0, 300)])
def test_a_region_of_any_size_ends_and_reads_only_the_image(sampling_ratio, side):
    rois = torch.tensor([[0, -far, -far, far, far] for far in (1e8, 1e30, 3e38, math.inf, math.nan)])
    with guarded():
        result = roi_align(torch.ones(1, 3, side, side, device=DEVICE), moved(rois), 1.0, 2, 2, sampling_ratio, True)
    assert result.abs().max() < 1e-9


@pytest.mark.parametrize(
    ("size", "region"), [((1, 1), (-9, 3, 330, 290)), ((2, 3), (5, -40, 420, 310)), ((9, 9), (-800, -800, 250, 280))]
)
def test_a_bin_may_cover_a_whole_large_image(size, region):
    """One invocation's loop over so many samples would be cut short by lavapipe, and could reset a GPU."""
    image, rois = random(2, 9, 300, 320) + 1, torch.tensor([[0, 2.5, 3, 40, 31], [1, *region]])
    with guarded(), in_smallest_parts():
        result = roi_align(moved(image), moved(rois), 1.0, *size, 0, True)
    torch.testing.assert_close(result.cpu(), roi_align_reference(image, rois, 1.0, *size, 0, True))
