"""Holds the results of a drawn call to the CPU's."""

import contextlib

import pytest
import torch
from torch.utils._pytree import tree_leaves

REFUSED = (RuntimeError, ValueError, IndexError, TypeError)
_FLUSHED = 1e-30  # a step on the way to a smaller result may be denormal


def cast(call, dtype):
    return call.map(lambda t: t.to(dtype) if t.is_floating_point() else t)


def on_cpu(call):
    """The results as a list, or None if the CPU refuses the call."""
    try:
        return tree_leaves(call.run())
    except REFUSED as error:
        if "not implemented for 'Half'" in str(error) or "not implemented for 'BFloat16'" in str(error):
            with contextlib.suppress(*REFUSED):
                return [cast(call, torch.float32).run().to(call.tensors[0].dtype)]
    return None


@contextlib.contextmanager
def _in_float64():
    """Functions of integers give the default dtype."""
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def assert_right(entry, call, results, expected):
    """An element is right if it is near float64's, or else near the CPU's in its own dtype."""
    results = [result.cpu() for result in tree_leaves(results)]
    assert [(r.dtype, r.shape) for r in results] == [(e.dtype, e.shape) for e in expected]
    if all(_same(result, native).all() for result, native in zip(results, expected, strict=True)):
        return
    wide = cast(call, torch.float64)
    with _in_float64():
        exacts = tree_leaves(wide.run()) if entry.terms else expected
    for i, (result, native, exact) in enumerate(zip(results, expected, exacts, strict=True)):
        right = _same(result, native)
        if entry.terms and result.is_floating_point():
            info, terms = torch.finfo(result.dtype), torch.as_tensor(tree_leaves(entry.terms(wide))[i]).double()
            slack = 1e-5 * terms.abs().nan_to_num(0, 0, 0) + max(_FLUSHED, info.smallest_normal * info.eps)
            for reference in (exact.double(), native.double()):
                bound = slack + info.eps * reference.abs().nan_to_num(0, 0, 0)
                least, most = ((reference + side * bound).to(result.dtype) for side in (-1, 1))
                right |= _same(result, reference) | ((least <= result) & (result <= most))
            if entry.any_nonfinite:
                right |= ~result.isfinite() & ~exact.isfinite()
        if not right.all():
            at = tuple((~right).nonzero()[0].tolist())
            given = [t.expand(result.shape)[at].item() for t in call.tensors if t.shape == result.shape]
            raise AssertionError(
                f"{(~right).sum()} of {right.numel()} elements of result {i} are wrong. At {at}, from {given}, it has "
                f"{result[at].item()}, the CPU {native[at].item()}, and float64 {exact[at].item()}"
            )


@contextlib.contextmanager
def naming(*parts):
    try:
        yield
    except (Exception, pytest.fail.Exception) as error:
        raise AssertionError(f"{' '.join(map(str, parts))}: {type(error).__name__}: {error}") from error
