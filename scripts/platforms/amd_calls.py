"""The launches whose pipelines are compiled for AMD: every tile under the heaviest calls, and the tests' samples."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from ops import epilogues, samples

from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.ops.gemm import gemm, tiles
from torch_vkops.plan.planner import Launch, NoShader, Planner
from torch_vkops.runtime.adapters import Limits

_HEADS, _ALL_HEADS = (64, 80, 128, 256), (*range(8, 265, 8), 33, 63, 100, 127, 512)


def _launches(limits: Limits, name: str, *args: Any, candidates: bool = True, **kwargs: Any) -> Iterator[Launch]:
    operator = OPERATORS[name]
    try:
        plans = operator.plans(samples.as_dispatched(operator, args, kwargs), limits, candidates)
    except NoShader:
        return
    for plan in plans:
        for part in (plan, *(temporary.packing for temporary in plan.temporaries if temporary.packing)):
            yield from part.launches


def linear(limits: Limits, dtype: torch.dtype) -> Launch:
    """Returns the launch of a large linear layer."""
    x = torch.empty(4096, 4096, dtype=dtype, device="meta")
    return next(_launches(limits, "_matmul", x, x.mT, candidates=False))


def _gemm_calls(dtype: torch.dtype, thorough: bool) -> Iterator[tuple[Any, ...]]:
    """Yields calls with a full epilogue. Those with odd sizes load single elements, and need the most registers."""

    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def matmul(size: int, k: int, a_along: bool, b_along: bool) -> tuple[Any, ...]:
        a, b = (empty(size, k) if along else empty(k, size).mT for along in (a_along, b_along))
        return "_matmul", a, b.mT, empty(size), *epilogues.fused(dtype, empty(size, size), "gelu", empty(size)).values()

    def conv(channels: int, outputs: int, window: int, layout: torch.memory_format) -> tuple[Any, ...]:
        x, residual = (empty(64, count, 55, 55).contiguous(memory_format=layout) for count in (channels, outputs))
        weight = empty(outputs, channels, window, window)
        return (
            "_conv2d_fused",
            x,
            weight,
            empty(outputs),
            1,
            window // 2,
            1,
            1,
            *epilogues.fused(dtype, residual, "gelu").values(),
        )

    yield from (matmul(4097, 517, True, True), matmul(4097, 517, False, False), conv(68, 255, 3, torch.channels_last))
    if thorough:
        for extra, a_along, b_along in itertools.product((0, 1, 2, 4), (True, False), (True, False)):
            yield matmul(4096 + extra, 520 + extra, a_along, b_along)
        for layout in (torch.contiguous_format, torch.channels_last):
            yield from (conv(*sizes, layout) for sizes in ((64, 256, 3), (67, 255, 3), (3, 64, 17), (515, 255, 1)))


def _patched_call(dtype: torch.dtype) -> tuple[Any, ...]:
    x = torch.empty(64, 128, 55, 55, dtype=dtype, device="meta").contiguous(memory_format=torch.channels_last)
    weight, bias = x.new_empty(128, 128, 3, 3), x.new_empty(128)
    return "_conv2d_fused", x, weight, bias, 1, 1, 1, 1, *epilogues.fused(dtype, x, "gelu").values()


def _gemm(limits: Limits, dtype: torch.dtype, thorough: bool, quick: bool) -> Iterator[Launch]:
    for index, tile in enumerate(tiles.available(limits, gemm.fragment(limits, dtype), patches=True)):
        calls = [_patched_call(dtype)] if tile.patch else list(_gemm_calls(dtype, thorough))
        for call in [calls[index % len(calls)]] if quick else calls:
            with mock.patch.object(Planner, "choose", return_value=(tile, 1)):
                launches = list(_launches(limits, *call, candidates=False))
            yield from launches


def _attention(limits: Limits, dtype: torch.dtype, thorough: bool, quick: bool) -> Iterator[Launch]:
    """Yields every tiling, for each head size with and without a mask, and for rows that are not aligned."""
    masks = {None: None, torch.bool: torch.empty(512, 512, dtype=torch.bool, device="meta")}
    masks[torch.float32] = torch.empty(512, 513, device="meta")[:, :512]
    usual = [(0, None, False), (0, torch.float32, False), (1, torch.float32, False)]
    rare = [(0, None, True), (0, torch.bool, False), (1, None, True), (4, None, False), (4, torch.float32, False)]
    calls = usual[-1:] if quick else usual + rare * thorough
    for head, (padding, mask, causal) in itertools.product(_ALL_HEADS if thorough else _HEADS, calls):
        x = torch.empty(64, 512, head + padding, dtype=dtype, device="meta")[..., :head]
        yield from _launches(limits, "_attention", x, x, x, masks[mask], causal)


def _few_rows(limits: Limits, dtype: torch.dtype, thorough: bool) -> Iterator[Launch]:
    """Yields the teams that have the most sums, for plain and quantized weights. With `thorough`, all candidates."""
    x = torch.empty(8, 4096, dtype=dtype, device="meta")
    weights = x.new_empty(4096, 4096)
    levels, scales = x.new_empty(4096, 2048, dtype=torch.uint8), x.new_empty(4096, 128, 2)
    for rows in (1, 2, 4, 8) if thorough else (4, 8):
        for call in (("_matmul", x[:rows], weights.t()), ("quantized_linear", x[:rows], levels, scales, None, 32)):
            teams = {launch: dict(launch.constants) for launch in _launches(limits, *call) if "few" in launch.shader}
            yield from (launch for launch, own in teams.items() if thorough or own["ROWS"] * own["COLUMNS"] == 32)


def _samples(limits: Limits, thorough: bool) -> Iterator[Launch]:
    """Yields the launches of the operators' samples: the typical and the large ones, or with `thorough` all of them."""
    for case in samples.CASES if thorough else itertools.chain(*samples.TYPICAL.values()):
        args, kwargs = case.make()
        yield from _launches(limits, case.operator, *args, candidates=thorough, **kwargs)
    for case in samples.LARGE:
        with torch.device("meta"):
            args, kwargs = case.make()
        yield from _launches(limits, case.operator, *args, candidates=False, **kwargs)


def every(limits: Limits, thorough: bool, quick: bool) -> Iterator[Launch]:
    """Yields the launches to compile.

    `thorough` adds many more layouts and sizes, and takes ten times as long. `quick` gives each tile only one call.
    """
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        yield from _gemm(limits, dtype, thorough, quick)
        yield from _attention(limits, dtype, thorough, quick)
        yield from _few_rows(limits, dtype, thorough)
    if limits.bfloat16_fragment:
        yield from _gemm(dataclasses.replace(limits, splits_float32=True), torch.float32, thorough, quick)
    yield from _samples(limits, thorough)
