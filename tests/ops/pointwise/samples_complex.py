"""Samples for `_complex`."""

import functools

import torch
from support import assert_same_layout

from ops import oracles
from ops.samples import FIRST, FP32, T, large, samples_of, transposed

Z = functools.partial(T, dtype=torch.complex64)


def complex_oracle(a, b, operation, number=0, alpha=1):
    operands = [torch.tensor(number, dtype=torch.complex128) if x is None else x for x in (a, b)]
    if operation in ("conj", "neg", "exp", "abs", "angle"):
        return getattr(torch, operation.replace("conj", "conj_physical"))(a)
    return torch.add(*operands, alpha=alpha) if operation == "add" else getattr(torch, operation)(*operands)


def assert_near_in_magnitude(result, oracle, *args, **kwargs):
    """Each part's error is small beside the whole number, or for a sum, beside its terms."""
    wide = [a.to(torch.promote_types(a.dtype, torch.float64)) if isinstance(a, torch.Tensor) else a for a in args]
    exact = oracle(*wide, **kwargs)
    assert result.dtype == {torch.complex128: torch.complex64, torch.float64: torch.float32}.get(
        exact.dtype, torch.bool
    )
    assert_same_layout(result, exact)
    torch.testing.assert_close(result.cpu().to(exact.dtype), exact, rtol=5e-7, atol=1e-6 if "add" in args[2:] else 0)


oracles.ORACLES["_complex"], oracles.JUDGES["_complex"] = complex_oracle, assert_near_in_magnitude
add = functools.partial(samples_of("_complex", FIRST), dtypes=FP32)
add("typical", Z(2, 9, 4, 16), T(9, 1, 16), operation="mul")
for operation in ("conj", "neg", "exp", "abs", "angle"):
    add(operation, Z(7, 99, scale=9), None, operation)
for operation in ("add", "mul", "div", "eq", "ne"):
    add(operation, Z(7, 99), Z(99, offset=1), operation)
for operation in ("complex", "polar"):
    add(operation, T(99, 7, view=transposed), T(7, 1, scale=1000), operation)
add("complex_alpha", Z(5), T(5, dtype=torch.int8, view=lambda x: x.remainder_(3)), "add", 0, 0.5 - 1j)
add("number_first", None, Z(3, 8, view=lambda x: x[:, 1::2]), "div", 2 + 1j)
add("high_rank", Z(*[3] * 6, view=lambda x: x[1:, 1:, 1:, 1:, 1:, 1:]), None, "mul", 1j)
add("scalar", Z(), None, "abs")
add("empty", Z(3, 0), Z(1), "mul")
large("_complex", Z(2**16, 2**15 - 1), T(2**15 - 1), "mul")
