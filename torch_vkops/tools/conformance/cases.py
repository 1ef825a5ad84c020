"""Collects the conformance cases: one set for each family of operators, the wrappers, barriers and the compiler."""

import importlib
import pkgutil
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import torch_vkops.functional as V
from torch_vkops import ops
from torch_vkops.compiler.frozen import compile
from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS

Shape = tuple[int, ...]


def _pack(weight: torch.Tensor) -> torch.Tensor:
    """Computes `prepack_depthwise_weight` in PyTorch, for a channel count that is a multiple of 4."""
    return weight.view(-1, 4, *weight.shape[2:]).permute(0, 2, 3, 1).contiguous()


def core(case: CaseMaker, image: Shape, rows: Shape) -> Iterator[Case]:
    """Yields a case for each function in `torch_vkops.functional`. `image` and `rows` are the inputs' shapes."""
    channels = image[1]
    weight, bias = case.random(channels, 1, 3, 3), (channels,)
    yield case(
        "local_response_norm",
        lambda x: V.local_response_norm(x, 5, alpha=0.1),
        image,
        pytorch=lambda x: F.local_response_norm(x, 5, alpha=0.1),
    )
    yield case(
        "conv2d",
        lambda x, w, b: V.conv2d(x, w, b, padding=1, activation="relu"),
        *(image, (channels, channels, 3, 3), bias),
        pytorch=lambda x, w, b: F.conv2d(x, w, b, padding=1).relu(),
        feature=case.coopmat,
    )
    yield case("prepack_depthwise_weight", V.prepack_depthwise_weight, weight, pytorch=_pack)
    yield case(
        "depthwise_conv2d",
        lambda x, w, packed, b: V.depthwise_conv2d(x, packed, b, padding=1),
        *(image, weight, _pack(weight), bias),
        pytorch=lambda x, w, packed, b: F.conv2d(x, w, b, padding=1, groups=channels),
    )
    yield case("cumsum", lambda x: V.cumsum(x, 1), rows, pytorch=lambda x: x.cumsum(1))
    yield case("sum", lambda x: V.sum(x, 1), rows, pytorch=lambda x: x.sum(1))


def _chain(x: torch.Tensor) -> torch.Tensor:
    """Tests barriers: each step reads what other workgroups have just written, and memory is quickly reused."""
    for _ in range(50):
        x = x.t().contiguous().add_(x)
        x[1:] += x[:-1].clone()
    return x


def _network(x: torch.Tensor, w: torch.Tensor, b: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    y = F.max_pool2d(F.conv2d(x, w, b, padding=1).relu() + x, 2)
    return F.linear((y * torch.sigmoid(y) + 1).mean((2, 3)), head)


def _compiled(*inputs: torch.Tensor) -> torch.Tensor:
    """Compiles the network for other tensors and runs it on `inputs`, so that the replay gets new addresses."""
    network = compile(_network, tuple(tensor * 0 for tensor in inputs))
    return network(*inputs)


def every() -> list[Case]:
    families = [family.name for family in pkgutil.iter_modules(ops.__path__) if family.name != "common"]
    network = (2, 8, 10, 6), (8, 8, 3, 3), (8,), (5, 8)
    return [
        *(case for name in families for case in importlib.import_module(f"{ops.__name__}.{name}.conformance").cases()),
        *(case for dtype in FLOATS for case in core(CaseMaker(dtype), (2, 12, 9, 7), (3, 1003))),
        CaseMaker(torch.int32)("a chain of dependent launches", _chain, (301, 301)),
        CaseMaker(torch.float32)("a compiled network", _compiled, *network, pytorch=_network),
    ]
