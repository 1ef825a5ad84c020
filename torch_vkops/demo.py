"""The `demo` command: each core operator on the device, beside PyTorch on the CPU."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

import torch_vkops.functional as V
from torch_vkops import runtime, tables
from torch_vkops.backend import module
from torch_vkops.backend.registration import DEVICE

_TOLERANCE = 1e-5  # of the largest value in the result
_REPEATS = 5


class _Case(NamedTuple):
    name: str
    ours: Callable[..., torch.Tensor]
    pytorch: Callable[..., torch.Tensor]
    inputs: tuple[torch.Tensor, ...]


def _pack(weight: torch.Tensor) -> torch.Tensor:
    return weight.view(-1, 4, *weight.shape[2:]).permute(0, 2, 3, 1).contiguous()


def _cases() -> list[_Case]:
    random = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    image, dense, depthwise, bias = random(4, 32, 56, 56), random(32, 32, 3, 3), random(32, 1, 3, 3), random(32)
    rows = random(512, 2048)
    return [
        _Case(
            "local_response_norm",
            lambda x: V.local_response_norm(x, 5, alpha=0.1),
            lambda x: F.local_response_norm(x, 5, alpha=0.1),
            (image,),
        ),
        _Case(
            "conv2d",
            lambda x, w, b: V.conv2d(x, w, b, padding=1, activation="relu"),
            lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
            (image, dense, bias),
        ),
        _Case("prepack_depthwise_weight", V.prepack_depthwise_weight, _pack, (depthwise,)),
        _Case(
            "depthwise_conv2d",
            lambda x, w, packed, b: V.depthwise_conv2d(x, packed, b, padding=1),
            lambda x, w, packed, b: F.conv2d(x, w, b, padding=1, groups=32),
            (image, depthwise, _pack(depthwise), bias),
        ),
        _Case("cumsum", lambda x: V.cumsum(x, 1), lambda x: x.cumsum(1), (rows,)),
        _Case("sum", lambda x: V.sum(x, 1), lambda x: x.sum(1), (rows,)),
    ]


def _milliseconds(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        function(*inputs)
        module.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def run() -> int:
    """Returns 1 if a result is wrong."""
    adapter = runtime.adapter()
    print(f"{adapter.name}, {adapter.driver}\n", flush=True)
    rows, wrong = [], []
    for name, ours, pytorch, inputs in _cases():
        on_device = [tensor.to(DEVICE) for tensor in inputs]
        expected = pytorch(*(tensor.double() for tensor in inputs))
        error = float((ours(*on_device).cpu() - expected).abs().max() / expected.abs().max())
        right = error <= _TOLERANCE
        times = (f"{_milliseconds(ours, *on_device):.3f}", f"{_milliseconds(pytorch, *inputs):.3f}")
        rows.append((name, "x".join(map(str, inputs[0].shape)), f"{error:.1e}", *times, "ok" if right else "WRONG"))
        if not right:
            wrong.append(name)
    print(tables.render(("operator", "fp32 input", "error", "Vulkan ms", "PyTorch CPU ms", "result"), rows))
    print("\nThe error is against PyTorch in float64, relative to the largest value.")
    print(f"A time is the best of {_REPEATS} calls, each waited for, with the inputs already on the device.")
    print(f"Wrong: {', '.join(wrong)}." if wrong else "Every operator matches PyTorch.")
    return int(bool(wrong))
