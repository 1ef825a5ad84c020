"""torchvision's operators for object detection: `nms` and `roi_align`."""

from torch_vkops.ops.detection import torchvision_kernels
