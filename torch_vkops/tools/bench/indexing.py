"""The `indexing` suite: the operators that sampling, detectors, video and audio models need beside their layers."""

import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from torch_vkops.tools.bench.cases import BenchCase, Function

_Make = Callable[[], list[torch.Tensor]]
_VOCABULARY = 151_936
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-3}  # fp32 coordinates and long products lose more than sums do


def _case(name: str, function: Function, make: _Make, dtype: torch.dtype = torch.float32, **more: Any) -> BenchCase:
    peers = {"torch": function}
    return BenchCase(name, (), dtype, function, function, peers, make=make, tolerance=_TOLERANCE[dtype], **more)


def _normal(*shapes: tuple[int, ...]) -> _Make:
    return lambda: [torch.randn(shape) for shape in shapes]


def _sorting(shrink: int) -> Iterator[BenchCase]:
    logits, rows, count = (1, _VOCABULARY // shrink), 4096 // shrink, 2**20 // shrink

    def one_likely() -> list[torch.Tensor]:
        """Probabilities whose sample is the same with any random numbers."""
        return [torch.zeros(logits).index_fill_(1, torch.tensor([7]), 1)]

    yield _case(f"topk 50 of {logits[1]}", lambda x: x.topk(50).values, _normal(logits))
    yield _case(f"topk 1000 of {count}", lambda x: x.topk(1000).values, _normal((count,)))
    yield _case(f"topk 2 of {rows}x8", lambda x: x.topk(2).values, _normal((rows, 8)))
    yield _case(f"sort {logits[1]}", lambda x: x.sort(descending=True).values, _normal(logits))
    yield _case(f"sort {rows}x256 fp16", lambda x: x.sort().values, _normal((rows, 256)), torch.float16)
    yield _case(f"argsort {count} int64", lambda x: x.argsort(stable=True), lambda: [torch.randint(2**40, (count,))])
    yield _case(f"multinomial 1 of {logits[1]}", lambda p: p.multinomial(1), one_likely, synchronised=True)


def _counting(shrink: int) -> Iterator[BenchCase]:
    count, rows = 2**22 // shrink, 4096 // shrink

    def integers() -> list[torch.Tensor]:
        return [torch.randint(256, (count,))]

    yield _case(f"cumprod {rows}x1024", lambda x: x.cumprod(1), lambda: [1 + torch.randn(rows, 1024) / 100])
    yield _case(f"histc {count} in 256 bins", lambda x: x.histc(256, 0, 256), lambda: [integers()[0] + 0.5])
    yield _case(f"bincount {count} in 256 bins", torch.bincount, integers, synchronised=True)


def _masks(shrink: int) -> Iterator[BenchCase]:
    count, boxes, tokens = 2**22 // shrink, 100_000 // shrink, 2048 // shrink

    def masked(*shape: int) -> _Make:
        return lambda: [torch.randn(shape), torch.rand(shape[0]) < 0.3]

    def with_image_tokens() -> list[torch.Tensor]:
        return [torch.randn(tokens, 4096), torch.arange(tokens)[:, None] % 4 == 0, torch.randn(tokens // 4, 4096)]

    yield _case(f"nonzero {count}", torch.nonzero, lambda: masked(count)()[1:], synchronised=True)
    yield _case(f"x[mask] of {boxes}x4", lambda x, mask: x[mask], masked(boxes, 4), synchronised=True)
    yield _case(f"masked_select {count}", torch.masked_select, masked(count), synchronised=True)
    yield _case(f"masked_scatter {tokens}x4096 fp16", torch.masked_scatter, with_image_tokens, torch.float16)


def _accumulating(shrink: int) -> Iterator[BenchCase]:
    rows, count = 1024 // shrink, 2**20 // shrink

    def operands(targets: int, sources: int, *width: int) -> _Make:
        return lambda: [torch.randn(targets, *width), torch.randint(targets, (sources,)), torch.randn(sources, *width)]

    yield _case(
        f"index_add {rows}x4096 fp16",
        lambda x, index, rows: x.index_add(0, index, rows),
        operands(4 * rows, rows, 4096),
        torch.float16,
    )
    yield _case(f"scatter_add {count} into 10000", lambda x, i, y: x.scatter_add(0, i, y), operands(10_000, count))
    yield _case(
        f"accumulating index_put {8 * rows}x768",
        lambda x, index, rows: x.index_put((index,), rows, accumulate=True),
        operands(32 * rows, 8 * rows, 768),
        synchronised=True,  # CUDA's kernel reads the range of the indices
    )


def _images(shrink: int) -> Iterator[BenchCase]:
    batch, lookups = max(1, 8 // shrink), 7040 // shrink
    clip = batch, 64, max(2, 16 // shrink), 56, 56

    def sample(x: torch.Tensor, grid: torch.Tensor) -> torch.Tensor:
        return F.grid_sample(x, grid, align_corners=True)

    def warp() -> list[torch.Tensor]:
        shape = [batch, 64, 256, 256]
        theta = torch.tensor([[0.9, 0.1, 0], [-0.1, 0.9, 0]]).expand(batch, 2, 3)
        return [torch.randn(shape), F.affine_grid(theta, shape, align_corners=True)]

    yield _case(f"grid_sample {lookups} windows of 9x9", sample, _normal((lookups, 1, 55, 128), (lookups, 9, 9, 2)))
    yield _case(f"grid_sample {batch}x64x256x256", sample, warp)
    yield _case(
        f"affine_grid {batch}x512x512",
        lambda theta: F.affine_grid(theta, [batch, 3, 512, 512], align_corners=False),
        _normal((batch, 2, 3)),
        synchronised=True,  # CUDA's kernel uploads its coordinates
    )
    yield _case(
        f"antialiased resize {batch}x3x1080x1920 to 224x224",
        lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True),
        lambda: [torch.rand(batch, 3, 1080, 1920)],
    )
    size, half = "x".join(map(str, clip)), torch.float16
    yield _case(
        f"conv3d {size} 3x3x3 fp16", lambda x, w: F.conv3d(x, w, padding=1), _normal(clip, (64, 64, 3, 3, 3)), half
    )
    yield _case(f"max_pool3d {size} fp16", lambda x: F.max_pool3d(x, 2), _normal(clip), half)
    yield _case(f"trilinear x2 {size}", lambda x: F.interpolate(x, scale_factor=2.0, mode="trilinear"), _normal(clip))


def _detection(shrink: int) -> Iterator[BenchCase]:
    count, regions = 5000 // shrink, 1000 // shrink

    def boxes(count: int) -> torch.Tensor:
        corners = torch.randint(700, (count, 2))
        return torch.cat([corners, corners + torch.randint(20, 100, (count, 2))], 1).float()

    def nms(boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return importlib.import_module("torchvision.ops").nms(boxes, scores, 0.5)

    def roi_align(features: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        return importlib.import_module("torchvision.ops").roi_align(features, boxes, 7, 0.25, 2)

    yield _case(
        f"nms of {count} boxes",
        nms,
        lambda: [boxes(count), torch.randperm(count).float()],
        synchronised=True,
        library="torchvision",
    )
    yield _case(
        f"roi_align of {regions} boxes",
        roi_align,
        lambda: [torch.randn(1, 256, 200, 304), F.pad(boxes(regions), (1, 0))],
        library="torchvision",
    )


def _signals(shrink: int) -> Iterator[BenchCase]:
    rows, samples = 4096 // shrink, 480_000 // shrink
    real = _normal((rows, 1024))

    def rfft(x: torch.Tensor) -> torch.Tensor:
        return torch.view_as_real(torch.fft.rfft(x))

    def power(audio: torch.Tensor, window: torch.Tensor) -> torch.Tensor:
        return torch.stft(audio, 400, 160, window=window, return_complex=True).abs() ** 2

    yield _case(f"rfft {rows}x1024", rfft, real)
    yield _case(f"irfft {rows}x1024", lambda x: torch.fft.irfft(torch.view_as_complex(x)), lambda: [rfft(*real())])
    yield _case(f"stft power of 8x{samples}", power, lambda: [torch.randn(8, samples), torch.hann_window(400)])
    yield _case(
        f"fp8 to fp16 {rows}x4096",
        lambda x: x.view(torch.float8_e4m3fn).half(),
        lambda: [torch.randint(120, (rows, 4096), dtype=torch.uint8)],
    )


def cases(shrink: int) -> Iterator[BenchCase]:
    for group in (_sorting, _counting, _masks, _accumulating, _images, _detection, _signals):
        yield from group(shrink)
