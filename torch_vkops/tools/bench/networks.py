"""The networks to benchmark: torchvision's architectures written in plain `torch.nn`, with seeded random weights."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from torch_vkops.tools.bench import library_models
from torch_vkops.torch_device import internals

_CLASSES = 1000


def _conv_bn(
    inputs: int, outputs: int, kernel_size: int = 1, stride: int = 1, groups: int = 1, gain: float = 1.0
) -> list[nn.Module]:
    """Returns a convolution and a batch norm that together scale the mean square of the input by about `gain`."""
    convolution = nn.Conv2d(inputs, outputs, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.weight, 0.8 * gain**0.5, 1.2 * gain**0.5)
    nn.init.normal_(norm.bias, std=0.1)
    nn.init.normal_(norm.get_buffer("running_mean"), std=0.05)
    nn.init.uniform_(norm.get_buffer("running_var"), 0.25, 0.4)  # default conv weights scale the variance by 1/3
    return [convolution, norm]


def _head(features: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features, _CLASSES)]


def alexnet(small: bool) -> nn.Module:
    a, b, c, d, side, hidden = (16, 24, 32, 32, 1, 64) if small else (64, 192, 384, 256, 6, 4096)

    def rectified(layer: nn.Conv2d | nn.Linear) -> list[nn.Module]:
        layer.weight.detach().mul_(math.sqrt(6))
        return [layer, nn.ReLU(inplace=True)]

    return nn.Sequential(
        *(*rectified(nn.Conv2d(3, a, 11, 4, 2)), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)),
        *(*rectified(nn.Conv2d(a, b, 5, padding=2)), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)),
        *rectified(nn.Conv2d(b, c, 3, padding=1)),
        *rectified(nn.Conv2d(c, d, 3, padding=1)),
        *rectified(nn.Conv2d(d, d, 3, padding=1)),
        *(nn.MaxPool2d(3, 2), nn.AdaptiveAvgPool2d(side), nn.Flatten()),
        *(nn.Dropout(), *rectified(nn.Linear(d * side * side, hidden))),
        *(nn.Dropout(), *rectified(nn.Linear(hidden, hidden))),
        nn.Linear(hidden, _CLASSES),
    )


class _Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(*_conv_bn(inputs, width, gain=2), nn.ReLU(inplace=True)),
            *(*_conv_bn(width, width, 3, stride, gain=2), nn.ReLU(inplace=True)),
            *_conv_bn(width, 4 * width, gain=0.2),
        )
        self.downsample = nn.Sequential(*_conv_bn(inputs, 4 * width, 1, stride)) if inputs != 4 * width else None
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.body(x)
        out += x if self.downsample is None else self.downsample(x)
        return self.relu(out)


def resnet50(small: bool) -> nn.Module:
    stem, depths = (8, (2, 1)) if small else (64, (3, 4, 6, 3))
    layers, channels = [*_conv_bn(3, stem, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], stem
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(_Bottleneck(channels, stem << stage, 2 if stage and not block else 1))
            channels = 4 * stem << stage
    return nn.Sequential(*layers, *_head(channels))


class _InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        hidden = inputs * expansion
        self.residual = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *([*_conv_bn(inputs, hidden), nn.ReLU6(inplace=True)] if expansion > 1 else []),
            *(*_conv_bn(hidden, hidden, 3, stride, hidden, gain=2), nn.ReLU6(inplace=True)),
            *_conv_bn(hidden, outputs, gain=0.3 if self.residual else 1.7),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.residual else self.body(x)


def mobilenet_v2(small: bool) -> nn.Module:
    stages = [(16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    layers, channels, last = [*_conv_bn(3, 32, 3, 2), nn.ReLU6(inplace=True)], 32, 64 if small else 1280
    for stage, (outputs, depth, stride) in enumerate(stages[:2] if small else stages):
        for block in range(depth):
            layers.append(_InvertedResidual(channels, outputs, 1 if block else stride, 6 if stage else 1))
            channels = outputs
    return nn.Sequential(*layers, *_conv_bn(channels, last), nn.ReLU6(inplace=True), *_head(last))


class _Encoder(nn.Module):
    """A transformer encoder layer. Like timm's, it calls attention directly, so that all sides can fuse it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.qkv.get_parameter("1.weight").detach().mul_(2)  # otherwise attention would be nearly uniform

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4).unbind()
        x = x + self.projection(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class _VisionTransformer(nn.Module):
    def __init__(self, small: bool) -> None:
        super().__init__()
        width, depth = (128, 1) if small else (768, 12)
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.token = nn.Parameter(torch.randn(1, 1, width) / 2)
        self.positions = nn.Parameter(torch.randn(1, (_side(small) // 16) ** 2 + 1, width) / 2)
        self.encoder = nn.Sequential(*(_Encoder(width) for _ in range(depth)), nn.LayerNorm(width, 1e-6))
        self.head = nn.Linear(width, _CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.patches(x).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1)
        return self.head(self.encoder(x + self.positions)[:, 0])


def _side(small: bool) -> int:
    return 64 if small else 224


CONVOLUTIONAL: dict[str, Callable[[bool], nn.Module]] = {
    "AlexNet": alexnet,
    "ResNet-50": resnet50,
    "MobileNetV2": mobilenet_v2,
}
NETWORKS = CONVOLUTIONAL | {"ViT-B/16": _VisionTransformer}


@functools.cache
def _seeded(network: str, small: bool) -> nn.Module:
    torch.manual_seed(0)
    return NETWORKS[network](small).eval().requires_grad_(False)


class Workload(NamedTuple):
    """A network, batch size and dtype to benchmark. Every process builds the same weights and images from it."""

    network: str
    batch: int
    small: bool
    dtype: torch.dtype = torch.float16
    tf32: bool = False  # whether cuDNN may use TF32, and our compiled model has the matmul precision "high"
    turns: int = 1  # how many times each side is timed, with the other cases of its round in between

    @property
    def tolerance(self) -> float:
        """The largest `measure.error` that passes."""
        return 1e-4 if self.dtype == torch.float32 and not self.tf32 else 2e-2

    def build(self) -> library_models.Built:
        """Returns a new copy of the model and its argument, such as a batch of images, both in fp32 on the CPU."""
        if self.network in library_models.MODELS:
            torch.manual_seed(0)
            model, argument = library_models.MODELS[self.network].build(self.batch, self.small)
            return model.eval().requires_grad_(False), argument
        side, generator = _side(self.small), torch.Generator().manual_seed(1)
        images = torch.randn(self.batch, 3, side, side, generator=generator)
        images += torch.randn(self.batch, 3, 1, 1, generator=generator)  # pure noise gives every image similar scores
        return copy.deepcopy(_seeded(self.network, self.small)), images / 2


def place(model: nn.Module, argument: Any, device: torch.device, dtype: torch.dtype) -> library_models.Built:
    """Moves `model` (in place) and its argument to `device` and `dtype`. For fp16 it also makes them channels-last."""
    layout = torch.channels_last if dtype == torch.float16 else torch.contiguous_format

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
        return (tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor).to(device)

    model.to(dtype=dtype, memory_format=layout).to(device)  # type: ignore[call-overload]
    return model, internals.map_tensors(moved, argument)
