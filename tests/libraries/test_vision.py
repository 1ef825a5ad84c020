"""YOLO, and torchvision's models and transforms, in fp32 and under autocast."""

import copy
import itertools
import types

import pytest
import tiny_models
import torch
import torchvision
import ultralytics.utils.nms
from support import DEVICE, shaders
from torchvision.models import detection, optical_flow, video
from torchvision.transforms import v2

precisions = pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "autocast"])


def images(side):
    return [torch.from_numpy(image[:side, :side]).permute(2, 0, 1) / 255 for image in tiny_models.photographs()]


def on_both(model, device, mixed, *inputs):
    """Returns a model's results on the device, as CPU tensors, and on the CPU."""
    moved = torch.utils._pytree.tree_map(lambda tensor: tensor.to(device), inputs)
    with torch.no_grad():
        with torch.autocast(device, enabled=mixed):
            actual = copy.deepcopy(model).to(device)(*moved)
        return torch.utils._pytree.tree_map(torch.Tensor.cpu, actual), model(*inputs)


def assert_same_detections(actual, expected, mixed):
    """Each is (boxes, scores, labels). Rounding may reorder near ties, and in fp16 change which boxes are kept."""
    overlap = torchvision.ops.box_iou(expected[0], actual[0].float())
    close = (expected[1][:, None] - actual[1]).abs() < (0.05 if mixed else 1e-3)
    found = ((overlap > (0.8 if mixed else 0.99)) & close & (expected[2][:, None] == actual[2])).any(1)
    assert len(found) >= 3 and found.float().mean() >= (0.7 if mixed else 1)
    assert mixed or len(actual[0]) == len(expected[0])


@precisions
def test_yolo_on_a_batch(device, mixed, tmp_path):
    path = tiny_models.yolo(tmp_path / "yolo.pt")

    def detect(device):
        results = ultralytics.YOLO(path).predict(tiny_models.photographs(), imgsz=96, device=device, max_det=10)
        return [(result.boxes.xyxy.cpu(), result.boxes.conf.cpu(), result.boxes.cls.cpu()) for result in results]

    with shaders() as names, torch.autocast(device, enabled=mixed):
        actual = detect(0 if device == "cuda" else device)
    assert names
    for pair in zip(actual, detect("cpu"), strict=True):
        assert_same_detections(*pair, mixed)


def test_a_slow_first_call_loses_no_detections(device, monkeypatch):
    clock = types.SimpleNamespace(time=itertools.count(0, 60).__next__)
    monkeypatch.setattr(ultralytics.utils.nms, "time", clock)
    prediction = torch.tensor([50, 50, 20, 20, 0.9]).view(1, 5, 1).repeat(3, 1, 1).to(device)
    assert [len(boxes) for boxes in ultralytics.utils.nms.non_max_suppression(prediction)] == [1, 1, 1]


def _faster_rcnn(backbone):
    return detection.FasterRCNN(backbone, 4, 96, 96, rpn_post_nms_top_n_test=20, box_detections_per_img=10)


def _retinanet(backbone):
    model = detection.RetinaNet(backbone, 4, 96, 96, score_thresh=0.01, detections_per_img=10)
    for weight in model.head.classification_head.conv.parameters():
        if weight.dim() == 4:
            torch.nn.init.kaiming_normal_(weight)  # with the initial ones, all scores are the same in fp16
    return model


@precisions
@pytest.mark.parametrize("build", [_faster_rcnn, _retinanet])
def test_detectors(device, mixed, build):
    body = tiny_models.with_batch_statistics(torchvision.models.resnet18(), torch.stack(images(96)))
    layers = {f"layer{level + 1}": str(level) for level in range(4)}
    model = build(detection.backbone_utils.BackboneWithFPN(body, layers, [64, 128, 256, 512], 16)).eval()
    for pair in zip(*on_both(model, device, mixed, images(80)), strict=True):
        assert_same_detections(*([found[key] for key in ("boxes", "scores", "labels")] for found in pair), mixed)


@precisions
def test_raft(device, mixed):
    class TwoUpdates(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.raft = optical_flow.raft_small()

        def forward(self, first, second):
            return self.raft(first, second, num_flow_updates=2)[-1]

    first = torch.from_numpy(tiny_models.photographs()[0]).permute(2, 0, 1)[None] / 255
    actual, expected = on_both(TwoUpdates().eval(), device, mixed, first, first.roll(2, -1))
    assert (actual - expected).norm() < (0.03 if mixed else 1e-4) * expected.norm()


@precisions
def test_r3d(device, mixed):
    clip = torch.randn(1, 3, 4, 16, 16)
    actual, expected = on_both(video.r3d_18(num_classes=5).eval(), device, mixed, clip)
    assert actual.dtype == (torch.float16 if mixed else torch.float32)
    assert (actual - expected).norm() < (0.02 if mixed else 1e-4) * expected.norm()


@pytest.mark.parametrize("mode", [v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC])
def test_resize(device, mode):
    resize, image = v2.Resize(40, mode), torch.from_numpy(tiny_models.photographs()[1]).permute(2, 0, 1)
    assert resize(image.to(device)).device == DEVICE
    torch.testing.assert_close(resize((image / 255).to(device)).cpu(), resize(image / 255))
    # As on CUDA, torchvision resizes bytes in fp32. On the CPU it rounds between the two passes.
    assert resize(image.to(device)).cpu().sub(resize(image.float()).clamp(0, 255)).abs().max() <= 0.501
