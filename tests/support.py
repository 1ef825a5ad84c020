"""Tools for testing what shaders do to memory, and how well they add."""

import contextlib
import math
from unittest import mock

import pytest
import torch

import torch_vkops
from torch_vkops import runtime
from torch_vkops.execution import eager, uploaded
from torch_vkops.ops.gemm import gemm
from torch_vkops.runtime import commands, pacing
from torch_vkops.runtime.adapters import Limits
from torch_vkops.runtime.allocator import ALIGNMENT, Buffer
from torch_vkops.torch_device import recycling

DEVICE = torch_vkops.device()
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
POISON = 0xFF  # NaN in every floating type
_GUARD = 16 * ALIGNMENT


def limits():
    """For parametrizing. With no device, collection still succeeds and the tests then fail."""
    return runtime.adapter().limits if runtime.is_available() else Limits()


def label(value):
    """A test id for a dtype, a memory format or a device."""
    return str(value).removeprefix("torch.")


def first_and_exhaustive(values, count=1):
    """For parametrizing. Those after the first `count` run only in `scripts/test --all`."""
    values = list(values)
    return values[:count] + [pytest.param(value, marks=pytest.mark.exhaustive) for value in values[count:]]


# For operators, whose CPU side is their reference.
cpu_and_device = pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.no_device), DEVICE], ids=label
)


def random(*shape, dtype=torch.float32):
    """Integers cover the whole range of their type."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype)
    return torch.randint(-(2**63), 2**63 - 1, shape).to(dtype)


def moved(value, device=DEVICE):
    """Unlike `to`, this keeps a view's strides and offset. Its gaps are poisoned."""
    if isinstance(value, list):
        return [moved(item, device) for item in value]
    if not isinstance(value, torch.Tensor) or value.device == torch.device(device):
        return value
    layout = value.shape, value.stride(), value.storage_offset()
    flat = value.as_strided((value.untyped_storage().nbytes() // value.itemsize,), (1,), 0)
    if flat.numel() > value.numel():
        gaps = torch.ones(flat.shape, dtype=torch.bool)
        gaps[torch.arange(len(flat)).as_strided(*layout)] = False
        flat = flat.clone()
        flat.view(torch.uint8).view(-1, value.itemsize)[gaps] = POISON
    return flat.to(device).as_strided(*layout)


def call(function, device, *args, **kwargs):
    return function(*(moved(a, device) for a in args), **{name: moved(a, device) for name, a in kwargs.items()})


def assert_as_on_cpu(function, *args, **kwargs):
    with guarded():
        actual = call(function, DEVICE, *args, **kwargs)
    torch.testing.assert_close(actual, function(*args, **kwargs), equal_nan=True, check_device=False)


class _Guarded(Buffer):
    """Its size leaves out the guards, since a later model may take all of an earlier one's arena."""

    __slots__ = ()

    @property
    def nbytes(self):
        return self.span.size - 2 * _GUARD


@contextlib.contextmanager
def guarded():
    """Poisons every buffer allocated inside, scratch included, and checks afterwards that none was overrun."""
    context, buffers = runtime.context(), []
    allocate, reuse = context.allocate, context.allocator.reuse

    def poison(memory, _):
        memory[:] = bytes([POISON]) * len(memory)

    def allocate_guarded(nbytes):
        with context.lock, mock.patch.object(context.allocator, "reuse", reuse):
            buffer = allocate(nbytes + 2 * _GUARD)
            context.staging.upload(buffer, 0, nbytes + 2 * _GUARD, poison)
        buffer.__class__ = _Guarded
        buffer.address += _GUARD
        buffer.offset += _GUARD
        buffers.append((buffer, nbytes))
        return buffer

    with (
        mock.patch.object(context, "allocate", allocate_guarded),
        mock.patch.object(context.allocator, "reuse", lambda _: None),  # which cached eager calls try first
    ):
        try:
            yield
        finally:
            recycling._watched.clear()  # a buffer whose address was moved must not be handed on as it is
    for buffer, nbytes in buffers:
        for side, start in (("before", -_GUARD), ("after", nbytes)):
            guard = bytearray()
            with context.lock:
                context.staging.download(buffer, start, _GUARD, lambda memory, _, to=guard: to.extend(memory))
            overwritten = _GUARD - guard.count(POISON)
            assert not overwritten, f"{overwritten} bytes were written {side} a buffer of {nbytes}"


@contextlib.contextmanager
def shaders():
    """Yields a list that afterwards has the name of each shader that ran."""
    names = []
    with torch_vkops.profile() as profile:
        yield names
    names += [kernel.name for kernel in profile.kernels]


def downloads():
    """Gives a mock that counts the reads of device memory inside the block."""
    staging = runtime.context().staging
    return mock.patch.object(staging, "download", wraps=staging.download)


def forget_plans():
    eager.forget()
    uploaded.forget()


@contextlib.contextmanager
def planning_with(owner, name, replacement):
    """Patches something that plans depend on. No plan crosses the block's boundary."""
    forget_plans()
    try:
        with mock.patch.object(owner, name, replacement):
            yield
    finally:
        forget_plans()


@contextlib.contextmanager
def in_smallest_parts():
    """Inside, each submit has at most one launch, and each launch of several workgroups is split a few times."""
    split = commands.Launcher.split

    def in_thirds(launcher, share, least_groups):
        return split(launcher, 1 / 3, max(1, launcher.first_row * launcher.groups[0]))

    with mock.patch.object(pacing, "SUBMIT_SECONDS", 1e-30), mock.patch.object(commands.Launcher, "split", in_thirds):
        yield
        torch.vulkan.synchronize()


def however_long():
    """Inside, no batch is cut for its length, as most would be on a software driver."""
    return mock.patch.object(pacing, "SUBMIT_SECONDS", math.inf)


def plain_path():
    """Inside, GEMMs are planned as for a device with no cooperative matrices."""
    return planning_with(gemm, "fragment", lambda limits, dtype: None)


def assert_within_bound(actual, exact, terms):
    """|actual - exact| <= eps * |exact| + 1e-5 * terms, where `terms` is the sum of the magnitudes that were added."""
    info = torch.finfo(actual.dtype)
    rounded = exact.to(actual.dtype).double()
    exact = torch.where(rounded.isinf(), rounded, exact)
    spacing = info.smallest_normal * info.eps  # of the subnormal numbers
    scale = terms.nan_to_num(0.0, 0.0, 0.0).clamp(min=spacing / 1e-5)
    torch.testing.assert_close(actual.cpu().double() / scale, exact / scale, rtol=info.eps, atol=1e-5, equal_nan=True)


def assert_same_layout(actual, expected):
    """The stride of a dimension of size 1, or of an empty tensor, means nothing."""
    assert actual.shape == expected.shape
    if actual.numel():
        assert actual.squeeze().stride() == expected.squeeze().stride()
