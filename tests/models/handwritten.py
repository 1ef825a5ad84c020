"""Families that `transformers` lacks. They keep the layers and habits of torchvision's, with few and narrow blocks."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn


def unit(inputs, outputs, kernel=1, stride=1, groups=1, activation=nn.ReLU):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([activation(inplace=True)] if activation else []))


def head(features):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(inplace=True), nn.Linear(features, 24))


class SqueezedBlock(nn.Module):
    def __init__(self, channels, hidden, kernel, activation):
        super().__init__()
        self.expand = nn.Sequential(
            unit(channels, hidden, activation=activation), unit(hidden, hidden, kernel, 1, hidden, activation)
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(hidden, 8, 1), nn.ReLU(), nn.Conv2d(8, hidden, 1), nn.Hardsigmoid()
        )
        self.project = unit(hidden, channels, activation=None)

    def forward(self, x):
        hidden = self.expand(x)
        result = self.project(self.gate(hidden) * hidden)
        result += x
        return result


def mobilenet_v3():
    blocks = SqueezedBlock(16, 32, 3, nn.ReLU), SqueezedBlock(16, 32, 5, nn.Hardswish)
    stem = unit(3, 16, 3, 2, activation=nn.Hardswish)
    return nn.Sequential(stem, *blocks, head(16), nn.Hardswish(inplace=True), nn.Linear(24, 24))


class Inception(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1, ceil_mode=True), unit(inputs, 8))
        wide = (nn.Sequential(unit(inputs, 8), unit(8, 8, 3)) for _ in range(2))
        self.branches = nn.ModuleList([unit(inputs, 8), *wide, pooled])

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


def googlenet():
    pool = nn.MaxPool2d(3, 2, ceil_mode=True)
    return nn.Sequential(unit(3, 32, 7, 2), pool, Inception(32), pool, Inception(32), head(32))


def preactivated(inputs, outputs, kernel):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(inplace=True), convolution)


class DenseBlock(nn.ModuleList):
    def __init__(self, inputs, growth, depth):
        super().__init__(
            nn.Sequential(preactivated(inputs + index * growth, 16, 1), preactivated(16, growth, 3))
            for index in range(depth)
        )

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet():
    stem = unit(3, 16, 7, 2), nn.MaxPool2d(3, 2, 1)
    transition = preactivated(32, 16, 1), nn.AvgPool2d(2)
    last = nn.BatchNorm2d(32), nn.ReLU(inplace=True)
    return nn.Sequential(*stem, DenseBlock(16, 8, 2), *transition, DenseBlock(16, 8, 2), *last, head(32))


class UNet(nn.Module):
    """It goes up by transposed convolution and by bilinear resizing in turn, and pads to meet an odd size."""

    def __init__(self, widths):
        super().__init__()

        def double(inputs, outputs):
            return nn.Sequential(unit(inputs, outputs, 3), unit(outputs, outputs, 3))

        self.down = nn.ModuleList(map(double, (3, *widths), widths))
        self.enlarge = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True), nn.Conv2d(wide, narrow, 1))
            if level % 2
            else nn.ConvTranspose2d(wide, narrow, 2, 2)
            for level, (wide, narrow) in enumerate(itertools.pairwise(widths[::-1]))
        )
        self.up = nn.ModuleList(double(2 * width, width) for width in widths[-2::-1])
        self.classes = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else x))
        x = skips.pop()
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x, skip = enlarge(x), skips.pop()
            x = F.pad(x, (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]))
            x = block(torch.cat([skip, x], 1))
        return self.classes(x)
