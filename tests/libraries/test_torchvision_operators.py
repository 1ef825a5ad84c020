"""torchvision's operators on the device, against its own CPU kernels."""

import math
import subprocess
import sys

import pytest
import torch
from support import DEVICE, moved
from torchvision import ops

import torch_vkops


def random_boxes(count, spread=100):
    corners = torch.rand(count, 2) * spread
    return torch.cat([corners, corners + torch.rand(count, 2) * 30], 1)


def random_regions(count, images):
    return torch.cat([torch.randint(images, (count, 1)), random_boxes(count, 40) - 8], 1)


def assert_as_on_cpu(function, *args, **tolerances):
    actual = function(*moved(list(args)))
    assert actual.device == DEVICE
    torch.testing.assert_close(actual.cpu(), function(*args), **tolerances)


@pytest.mark.parametrize("count", [0, 1, 1000, 9000])
def test_nms(count):
    assert_as_on_cpu(ops.nms, random_boxes(count), torch.rand(count), 0.5)


@pytest.mark.parametrize("threshold", [-1.0, 0.0, 0.1, 1 / 3, 0.5, 0.7, 1.0])
def test_nms_of_ties_and_degenerate_boxes(threshold):
    boxes, scores = (random_boxes(700, 20) / 5).round(), torch.rand(700).round(decimals=1)
    assert_as_on_cpu(ops.nms, boxes, scores, threshold)
    special = torch.tensor([math.nan, math.inf, -math.inf, 0, 9])[torch.randint(5, boxes.shape)]
    scores[::90] = math.nan
    assert_as_on_cpu(ops.nms, torch.where(torch.rand(boxes.shape) < 0.1, special, boxes), scores, threshold)


@pytest.mark.parametrize("way", ["_batched_nms_coordinate_trick", "_batched_nms_vanilla"])
def test_batched_nms(way):
    assert_as_on_cpu(getattr(ops.boxes, way), random_boxes(600), torch.rand(600), torch.randint(4, (600,)), 0.4)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("sampling_ratio", [-1, 2])
def test_roi_align(sampling_ratio, aligned, memory_format):
    image, regions = torch.randn(2, 16, 20, 23).contiguous(memory_format=memory_format), random_regions(200, 2)
    for rois in (regions, regions.round()):
        assert_as_on_cpu(ops.roi_align, image, rois, (7, 3), 0.5, sampling_ratio, aligned)


def test_roi_align_computes_half_in_fp32():
    image, rois = torch.randn(2, 16, 20, 23).half(), random_regions(20, 2)
    for given in (rois, rois.half()):
        expected = ops.roi_align(image.float(), given.float(), 7, 0.5, 2).half()
        torch.testing.assert_close(ops.roi_align(moved(image), moved(given), 7, 0.5, 2).cpu(), expected)


def test_doubles_are_a_reported_fallback(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        assert_as_on_cpu(ops.nms, random_boxes(50).double(), torch.rand(50).double(), 0.2)
        assert_as_on_cpu(ops.roi_align, torch.randn(1, 2, 9, 9).double(), random_regions(5, 1).double(), 2)
    assert len(profile.fallbacks) == 2


@torch.no_grad()
@pytest.mark.parametrize("front_end", ["dynamo", "frozen"])
def test_both_compile(front_end):
    def head(image, boxes, scores):
        kept = ops.nms(boxes * 0.5, scores.sigmoid(), 0.3)
        return ops.roi_align(image.relu(), [boxes], 2, 0.25).flatten(1)[kept] + 1

    def inputs():
        return [torch.randn(1, 8, 30, 30), random_boxes(60), torch.randn(60)]

    if front_end == "frozen":
        compiled = torch_vkops.compile(head, tuple(moved(inputs())))
    else:
        compiled = torch.compile(head, backend="vkops")
    for given in (inputs(), inputs()):
        torch.testing.assert_close(compiled(*moved(given)).cpu(), head(*given))


@pytest.mark.parametrize("packages", ["torchvision, torch_vkops", "torch_vkops, torchvision"])
def test_either_package_may_be_imported_first(packages):
    code = f"""import torch, {packages}
boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 3]], device=torch_vkops.device())
assert torchvision.ops.nms(boxes, boxes[:, 3], 0.5).tolist() == [1]"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
