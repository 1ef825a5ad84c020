"""The single-operator benchmark cases. Each suite's function takes `shrink`, by which it divides batch sizes."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_vkops import functional as V
from torch_vkops.dispatch.library import Operator
from torch_vkops.execution import precision
from torch_vkops.ops.attention.attention import attention as attention_operator
from torch_vkops.ops.conv.conv2d import conv2d
from torch_vkops.ops.gemm.matmul import matmul as matmul_operator

Function = Callable[..., torch.Tensor]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class BenchCase:
    """One operator call to time. `ours` must match `reference`, and each of `peers` is timed on the peer device."""

    name: str
    shapes: tuple[Shape, ...]
    dtype: torch.dtype
    ours: Function
    reference: Function
    peers: dict[str, Function]
    tags: frozenset[str] = frozenset()  # targets select their rows by tag
    channels_last: bool = False
    scale: float = 1.0  # multiplies the first input's random values
    flops: int = 0
    host_to_host: bool = False  # whether to time from CPU inputs to a CPU result
    burst: bool = False  # whether to time host overhead, over many calls, instead of device time
    alternate: bool = False  # whether the sides of a `host_to_host` case take turns, as short calls need
    synchronised: bool = False  # whether to time whole calls on an idle device, as those that use the host need
    make: Callable[[], list[torch.Tensor]] | None = None  # makes CPU inputs, in place of random ones of `shapes`
    tolerance: float | None = None  # the largest relative error that passes, if it is not the dtype's usual one
    high_precision: bool = False  # whether `ours` sets the fp32 precision to "high"
    library: str = ""  # an optional module that it needs
    # Maps a call's number and the inputs to that call's arguments, if no two calls of a `burst` may have the same.
    fresh: Callable[..., tuple[Any, ...]] | None = None
    # Maps the inputs to the `Operator` that `ours` calls and its arguments, so that pipelines can be created early.
    ends_in: Callable[..., tuple[Operator, tuple[Any, ...]]] | None = None


class Layer(NamedTuple):
    """A convolution on square images: the image's side, the input and output channels, and the window."""

    image: int
    inputs: int
    outputs: int
    kernel_size: int
    stride: int = 1
    padding: int | None = None  # `kernel_size // 2` by default
    groups: int = 1


RESNET50 = [
    Layer(224, 3, 64, 7, 2),
    Layer(56, 64, 64, 1),
    Layer(56, 64, 64, 3),
    Layer(56, 64, 256, 1),
    Layer(56, 256, 64, 1),
]
for _image, _width in ((28, 128), (14, 256), (7, 512)):
    RESNET50 += [
        Layer(2 * _image, 2 * _width, _width, 1),
        Layer(2 * _image, _width, _width, 3, 2),
        Layer(2 * _image, 2 * _width, 4 * _width, 1, 2),
        Layer(_image, _width, 4 * _width, 1),
        Layer(_image, 4 * _width, _width, 1),
        Layer(_image, _width, _width, 3),
    ]
ALEXNET = [
    Layer(224, 3, 64, 11, 4, 2),
    Layer(27, 64, 192, 5),
    Layer(13, 192, 384, 3),
    Layer(13, 384, 256, 3),
    Layer(13, 256, 256, 3),
]
# No target covers these: ResNeXt's groups, MobileNetV2's narrow layers, and channel counts not divisible by 8.
AWKWARD = [
    Layer(56, 128, 128, 3, groups=32),
    Layer(28, 256, 256, 3, groups=32),
    Layer(14, 512, 512, 3, groups=32),
    Layer(224, 3, 32, 3, 2),
    Layer(56, 24, 144, 1),
    Layer(28, 58, 58, 1),
    Layer(28, 100, 100, 3),
]
# Layers that arithmetic bounds, with their batch sizes.
LARGE = [
    (Layer(57, 96, 96, 3), 128),
    (Layer(35, 192, 192, 3), 128),
    (Layer(45, 256, 256, 3), 32),
    (Layer(17, 384, 384, 3), 256),
    (Layer(23, 512, 512, 3), 64),
    (Layer(17, 768, 768, 3), 64),
    (Layer(35, 288, 384, 3, 2), 128),
    (Layer(27, 128, 256, 5), 64),
]
# MobileNetV2's depthwise layers, then EfficientNet-B0's first 5x5 with stride 1, and ConvNeXt's first 7x7.
DEPTHWISE = [
    Layer(image, channels, channels, kernel_size, stride, groups=channels)
    for image, channels, kernel_size, stride in (
        *((112, 32, 3, 1), (112, 96, 3, 2), (56, 144, 3, 1), (56, 144, 3, 2), (28, 192, 3, 1), (28, 192, 3, 2)),
        *((14, 384, 3, 1), (14, 576, 3, 1), (14, 576, 3, 2), (7, 960, 3, 1), (28, 240, 5, 1), (56, 96, 7, 1)),
    )
]
ONE_IMAGE = [Layer(56, 64, 64, 3), Layer(28, 128, 512, 1), Layer(14, 256, 256, 3), Layer(7, 512, 512, 3)]
# Attention in ViT-B, Whisper-small, Stable Diffusion's UNet, a 7B Llama and Stable Diffusion's VAE.
_HEADS = (64, 12, 197, 64), (4, 12, 1500, 64), (2, 8, 4096, 40), (1, 32, 2048, 128), (1, 1, 4096, 512)
_IN_PLACE: dict[str, Function] = {"none": lambda y: y, "relu": torch.relu_, "relu6": lambda y: F.relu6(y, inplace=True)}
_NAMES = {torch.float32: "fp32", torch.float16: "fp16"}


def _shrunk(shape: Shape, shrink: int) -> Shape:
    return max(1, shape[0] // shrink), *shape[1:]


def _size(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _lrn(shape: Shape, dtype: torch.dtype, channels_last: bool, host_to_host: bool = False) -> BenchCase:
    tag = f"{_NAMES[dtype]} {'NHWC' if channels_last else 'NCHW'}"
    ours, theirs = (functools.partial(module.local_response_norm, size=5) for module in (V, F))
    # `F.local_response_norm` does not support 4-D fp16 on the CPU.
    peer = theirs if torch.cuda.is_available() else lambda x: theirs(x.float()).to(dtype)
    return BenchCase(
        f"LRN {_size(shape)} {tag}",
        (shape,),
        dtype,
        ours,
        theirs,
        {"torch": peer},
        frozenset({tag}),
        channels_last,
        30.0,
        host_to_host=host_to_host,
    )


def _convolution(
    layer: Layer, batch: int, dtype: torch.dtype, activation: str, host_to_host: bool = False
) -> BenchCase:
    """Returns the case for a layer with a bias and an activation. Its "bare" peer is `F.conv2d` with neither."""
    padding = layer.kernel_size // 2 if layer.padding is None else layer.padding
    options: dict[str, Any] = {"stride": layer.stride, "padding": padding, "groups": layer.groups}
    weight = (layer.outputs, layer.inputs // layer.groups, layer.kernel_size, layer.kernel_size)
    out = (layer.image + 2 * padding - layer.kernel_size) // layer.stride + 1

    def with_activation(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return _IN_PLACE[activation](F.conv2d(x, w, b, **options))

    def ends_in(*tensors: torch.Tensor) -> tuple[Operator, tuple[Any, ...]]:
        return conv2d, (*tensors, [layer.stride] * 2, [padding] * 2, [1, 1], layer.groups, activation)

    tag = f"{_NAMES[dtype]} batch {batch}"
    groups = f" in {layer.groups} groups" if 1 < layer.groups < layer.inputs else ""
    peers: dict[str, Function] = {} if host_to_host else {"bare": lambda x, w, b: F.conv2d(x, w, **options)}
    return BenchCase(
        f"{layer.image}² {layer.inputs}>{layer.outputs} {_size(weight[2:])}/{layer.stride}{groups} {tag}",
        ((batch, layer.inputs, layer.image, layer.image), weight, weight[:1]),
        dtype,
        functools.partial(V.conv2d, activation=activation, **options),
        with_activation,
        peers | {"torch": with_activation},
        frozenset({tag}),
        channels_last=dtype == torch.float16,
        scale=math.prod(weight[1:]) ** -0.5,
        flops=2 * batch * out * out * math.prod(weight),
        host_to_host=host_to_host,
        ends_in=ends_in,
    )


def lrn(shrink: int) -> Iterator[BenchCase]:
    for shape in ((128, 96, 55, 55), (128, 256, 27, 27)):
        for dtype in _NAMES:
            for channels_last in (False, True):
                yield _lrn(_shrunk(shape, shrink), dtype, channels_last)


def scan(shrink: int) -> Iterator[BenchCase]:
    for name in ("cumsum", "sum"):
        for full_shape in ((64, 256, 56, 56), (4096, 16384), (2**26,)):
            shape = _shrunk(full_shape, shrink)
            for dim in range(len(shape)):
                ours, theirs = (functools.partial(getattr(module, name), dim=dim) for module in (V, torch))
                yield BenchCase(
                    f"{name} {_size(shape)} dim {dim}", (shape,), torch.float32, ours, theirs, {"torch": theirs}
                )


def depthwise(shrink: int) -> Iterator[BenchCase]:
    for layer in DEPTHWISE:
        yield _convolution(layer, max(1, 128 // shrink), torch.float16, "relu6")


def _from_host(layers: list[Layer], batch: int, lrn_batch: int) -> Iterator[BenchCase]:
    yield _lrn((lrn_batch, 96, 55, 55), torch.float32, channels_last=False, host_to_host=True)
    for layer in layers:
        yield _convolution(layer, batch, torch.float32, "none", host_to_host=True)


def dropin(shrink: int) -> Iterator[BenchCase]:
    """Yields the cases that call the wrappers on CPU tensors, so that their times include upload and download."""
    for case in _from_host(ALEXNET, max(1, 64 // shrink), lrn_batch=max(2, 128 // shrink)):
        yield replace(case, tags=frozenset({"large batches"}))
    for case in _from_host(ONE_IMAGE, 1, lrn_batch=1):
        yield replace(case, tags=frozenset({"batch 1"}), alternate=True)


def _at_high_precision(case: BenchCase) -> BenchCase:
    """Returns an fp32 case with the precision set to "high" for our side alone."""
    tags = frozenset({"fp32, high precision"})
    ours = precision.high()(case.ours)
    return replace(case, name=f"{case.name}, high", ours=ours, tags=tags, tolerance=2e-5, high_precision=True)


def conv(shrink: int) -> Iterator[BenchCase]:
    batch = max(1, 64 // shrink)
    for size, dtype in dict.fromkeys(((batch, torch.float16), (1, torch.float16), (batch, torch.float32))):
        for layer in RESNET50 + ALEXNET:
            yield _convolution(layer, size, dtype, "relu")
    for layer in RESNET50 + ALEXNET:
        yield _at_high_precision(_convolution(layer, batch, torch.float32, "relu"))
    for layer, size in LARGE:
        yield replace(_convolution(layer, max(1, size // shrink), torch.float16, "relu"), tags=frozenset({"large"}))
    for layer in AWKWARD:
        yield _convolution(layer, max(1, 32 // shrink), torch.float16, "relu")


def _matmul_call(form: str, a: torch.Tensor, b: torch.Tensor) -> tuple[Operator, tuple[Any, ...]]:
    return matmul_operator, (a, b if form == "mm" else b.t(), None, [], [], [])


def matmul(shrink: int) -> Iterator[BenchCase]:
    for m, k, n, dtype in (
        (4096, 4096, 4096, torch.float16),
        (12608, 768, 3072, torch.float16),
        (4096, 4096, 4096, torch.float32),
        (1, 9216, 4096, torch.float16),
    ):
        tag, rows = "one row" if m == 1 else _NAMES[dtype], max(1, m // shrink)
        for form, function, weight in (("mm", torch.mm, (k, n)), ("linear", F.linear, (n, k))):
            yield BenchCase(
                f"{form} {rows}x{k} by {k}x{n} {_NAMES[dtype]}",
                ((rows, k), weight),
                dtype,
                function,
                function,
                {"torch": function},
                frozenset({tag} if form == "mm" else ()),
                scale=k**-0.5,
                flops=2 * rows * k * n,
                ends_in=functools.partial(_matmul_call, form),
            )


def few_rows(shrink: int) -> Iterator[BenchCase]:
    """Yields the two largest linear layers in a block of the 1B Llama, on as many rows as a batch of tokens has."""
    for n, k in ((8192, 2048), (2048, 8192)):
        n = max(64, n // shrink)
        for rows in (1, 2, 3, 4, 8, 12, 16) if shrink == 1 else (3,):
            yield BenchCase(
                f"linear {rows}x{k} by {k}x{n} fp16",
                ((rows, k), (n, k)),
                torch.float16,
                F.linear,
                F.linear,
                {"torch": F.linear},
                frozenset({"1 to 16 rows"}),
                scale=k**-0.5,
                ends_in=functools.partial(_matmul_call, "linear"),
            )


def attention(shrink: int) -> Iterator[BenchCase]:
    attend = F.scaled_dot_product_attention
    for batch, heads, length, head in _HEADS:
        shape = max(1, batch // shrink), heads, max(16, length // shrink), head
        yield BenchCase(
            f"attention {_size(shape)} fp16",
            (shape,) * 3,
            torch.float16,
            attend,
            attend,
            {"torch": attend},
            flops=4 * math.prod(shape) * shape[2],
            ends_in=lambda *tensors: (attention_operator, (*tensors, None, False, None, False, None, None)),
        )


def small_operators() -> Iterator[BenchCase]:
    """Yields cases on tensors so small that the time is all host overhead."""
    image = (1, 8, 8, 8)
    functions: dict[str, tuple[Function, tuple[Shape, ...]]] = {
        "add": (torch.add, (image, image)),
        "relu": (torch.relu, (image,)),
        "conv2d": (F.conv2d, (image, (8, 8, 3, 3), (8,))),
    }
    for name, (function, shapes) in functions.items():
        title, tags = f"host time of {name} {_size(image)} fp16", frozenset({f"small {name}"})
        yield BenchCase(title, shapes, torch.float16, function, function, {"eager": function}, tags, True, burst=True)


def host(shrink: int) -> Iterator[BenchCase]:
    """Yields a small add whose plan is cached, and adds that have a scalar or a size that no earlier call had."""
    image = (1, 8, 8, 8)
    calls: dict[str, tuple[tuple[Shape, ...], Callable[..., tuple[Any, ...]] | None]] = {
        "cached": ((image, image), None),
        "new scalar": ((image,), lambda number, x: (x, 0.5 + number / 1024)),
        "new size": (((2**14,), (2**14,)), lambda number, x, y: (x[: 512 + number], y[: 512 + number])),
    }
    for tag, (shapes, fresh) in calls.items():
        name = f"small add fp16, {tag}"
        peers: dict[str, Function] = {"eager": torch.add}
        yield BenchCase(
            name, shapes, torch.float16, torch.add, torch.add, peers, frozenset({tag}), True, burst=True, fresh=fresh
        )
