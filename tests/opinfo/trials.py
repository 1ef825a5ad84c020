"""Calls a function on the CPU and on the device, and notes how the two differ."""

import contextlib
import re
from unittest import mock

import torch
from database import is_pointwise
from support import DEVICE, guarded, label
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from torch_vkops.dispatch import fallback

CPU = torch.device("cpu")
# Fallbacks that need no excuse: an operator that has no shader at all, and the dtypes that no shader computes in.
NO_SHADER = re.compile(f"{fallback.NO_SHADER}|float64|complex|conjugate")
RTOL = {torch.float16: 4e-3, torch.bfloat16: 3.2e-2}


def placed(arguments, device):
    """Copies whole storages, so that strides, offsets and overlaps are kept."""
    storages = {}

    def place(value):
        if isinstance(value, str | torch.device) and str(value) == "cpu":
            return device if isinstance(value, torch.device) else str(device)
        if not (isinstance(value, torch.Tensor) and value.is_cpu):  # a few samples use CUDA where there is one
            return value
        if value.layout != torch.strided:
            return value.to(device, copy=True)
        storage = value.untyped_storage()
        if storage not in storages:
            storages[storage] = torch.empty(0, dtype=torch.uint8).set_(storage).to(device, copy=True).untyped_storage()
        result = torch.empty(0, dtype=value.dtype, device=device)
        result.set_(storages[storage], value.storage_offset(), value.shape, value.stride())
        result = result.conj() if value.is_conj() else result
        return torch._neg_view(result) if value.is_neg() else result

    return tree_map(place, arguments, is_leaf=lambda value: isinstance(value, torch.Size))


@contextlib.contextmanager
def fallbacks():
    """Yields a list of (operator, reason)."""
    seen, report = [], fallback.report
    with mock.patch.object(fallback, "report", lambda *what: (report(*what), seen.append(what))):
        yield seen


def outcome(function, arguments, device):
    """The result and the arguments as the call left them, or an exception."""
    try:
        args, kwargs = placed(arguments, device)
        torch.default_generator.manual_seed(0)
        result = function(*args, **kwargs)
        torch.vulkan.synchronize()  # a bad index is reported late
        return result, args, kwargs
    except Exception as error:
        return error


def describe(arguments):
    return tree_map_only(torch.Tensor, lambda tensor: f"{label(tensor.dtype)}{list(tensor.shape)}", arguments)


def assert_matches(entry, actual, expected, dtype):
    if not isinstance(expected, torch.Tensor):
        if isinstance(expected, int | float | complex):
            torch.testing.assert_close(actual, expected, equal_nan=True)
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), (
        f"{describe(actual)} is not {describe(expected)}"
    )
    if "empty" in entry.name:
        return
    expected = expected.cpu()
    rtol = atol = 0
    if expected.is_floating_point() or expected.is_complex():
        rtol = max(RTOL.get(dtype, 0), RTOL.get(expected.dtype, 5e-5))
        # Where terms cancel, the error follows their size and not the result's.
        sizes = expected.to(torch.complex128).abs().nan_to_num(0, 0, 0)
        atol = rtol / 4 * (1 if is_pointwise(entry) or not sizes.numel() else max(1, sizes.max().item()))
    torch.testing.assert_close(actual.cpu(), expected, rtol=rtol, atol=atol, equal_nan=True)


def without_tiny_divisors(tensor):
    """The CPU's vector code gives NaN where the quotient overflows. test_pointwise.py has the right value."""
    tiny = tensor.is_floating_point() and tensor == torch.finfo(tensor.dtype).tiny
    return tensor.masked_fill(tiny, 1) if torch.as_tensor(tiny).any() else tensor


def rounding_once(function):
    """The CPU's `grid_sample` rounds positions to the input's 16 bits. CUDA's keeps them in fp32, as ours does."""
    return lambda input, grid, *args, **kwargs: function(input.float(), grid.float(), *args, **kwargs).to(input.dtype)


class Trials:
    """`wrong` has the differences in value, which nothing excuses, and `refusals` those that a user is told of."""

    def __init__(self, entry, dtype):
        self.entry, self.dtype = entry, dtype
        self.wrong, self.refusals = [], []

    def run(self, function, sample, error_type=None, **more):
        """Returns whether the call stayed among operators and types that have shaders."""
        arguments = (sample.input, *sample.args), sample.kwargs | more
        if self.entry.name in ("fmod", "remainder"):
            arguments = tree_map_only(torch.Tensor, without_tiny_divisors, arguments)
        widened = "grid_sample" in self.entry.name and self.dtype in RTOL
        expected = outcome(rounding_once(function) if widened else function, arguments, CPU)
        with guarded(), fallbacks() as seen:
            actual = outcome(function, arguments, DEVICE)
        declined = [f"{operator} fell back: {why}" for operator, why in seen if not NO_SHADER.search(why)]
        differences, where = list(declined), f"\n  for {describe(arguments)}"
        if isinstance(expected, Exception):
            if not isinstance(actual, error_type or type(expected)):
                got = repr(actual) if isinstance(actual, Exception) else "a result"
                differences.append(f"gave {got} where the CPU raises {expected!r}")
        elif isinstance(actual, Exception):
            differences.append(f"raised {actual!r}")
        else:
            try:
                for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
                    assert_matches(self.entry, ours, theirs, self.dtype)
            except AssertionError as error:
                self.wrong.append(f"{error}{where}")
        self.refusals += [difference + where for difference in differences]
        return len(declined) == len(seen)

    def run_with_out(self, sample, resized):
        """`out` is either empty, or of the right shape with gaps."""

        def like(tensor):
            return tensor.new_empty(0) if resized else tensor.new_zeros(*tensor.shape, 2)[..., 1]

        expected = outcome(self.entry, ((sample.input, *sample.args), sample.kwargs), CPU)
        result = None if isinstance(expected, Exception) else expected[0]
        parts = result if isinstance(result, tuple | list) else [result]
        if all(isinstance(part, torch.Tensor) and part.layout == torch.strided for part in parts):
            self.run(self.entry, sample, out=tuple(map(like, parts)) if parts is result else like(result))
