"""PyTorch's matmul functions reach our shaders."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, FLOATS, call, first_and_exhaustive, label, shaders

import torch_vkops
from ops.oracles import assert_right, check_function
from ops.samples import T, transposed

A, B, AT, BT = T(16, 24), T(24, 8), T(24, 16, view=transposed), T(8, 24, view=transposed)
AS, BS = T(3, 16, 24), T(3, 24, 8)
MATMULS = {
    "mm": (torch.mm, (A, B), {}),
    "mm_a_transposed": (torch.mm, (AT, B), {}),
    "mm_b_transposed": (torch.mm, (A, BT), {}),
    "mm_both_transposed": (torch.mm, (AT, BT), {}),
    "addmm_bias": (torch.addmm, (T(8), A, BT), {}),
    "addmm_row": (torch.addmm, (T(1, 8), A, BT), {"beta": 2, "alpha": -0.5}),
    "addmm_matrix": (torch.addmm, (T(16, 8), A, B), {"beta": -1.5}),
    "bmm": (torch.bmm, (AS, BS), {}),
    "bmm_transposed": (torch.bmm, (T(3, 24, 16, view=transposed), T(3, 8, 24, view=transposed)), {}),
    "bmm_of_heads": (torch.bmm, (T(16, 3, 24, view=lambda x: x.transpose(0, 1)), BS), {}),
    "baddbmm": (torch.baddbmm, (T(3, 16, 8), AS, BS), {"alpha": 3}),
    "mv": (torch.mv, (A, T(24)), {}),
    "mv_transposed": (torch.mv, (AT, T(24)), {}),
    "linear": (F.linear, (A, T(8, 24), T(8)), {}),
    "linear_without_bias": (F.linear, (AS, T(8, 24)), {}),
    "linear_batched": (F.linear, (AS, T(8, 24), T(8)), {}),
    "linear_of_a_vector": (F.linear, (T(24), T(8, 24), T(8)), {}),
    "matmul_vector_matrix": (torch.matmul, (T(24), B), {}),
    "matmul_batch_matrix": (torch.matmul, (AS, B), {}),
    "matmul_rank_4": (torch.matmul, (T(2, 3, 16, 24), T(2, 3, 8, 24, view=transposed)), {}),
}


def made(args, dtype=torch.float32):
    return [a.make(dtype) if isinstance(a, T) else a for a in args]


@pytest.mark.parametrize("dtype", first_and_exhaustive(FLOATS), ids=label)
@pytest.mark.parametrize("name", MATMULS)
def test_matmuls_read_their_operands_in_place(name, dtype):
    function, args, kwargs = MATMULS[name]
    with shaders() as ran:
        check_function(function, function, *made(args, dtype), **kwargs)
    assert ran
    assert all(shader.startswith(("gemm_", "gemv", "few_rows")) for shader in ran), ran


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch.addmm, (T(), A, B)),
        (torch.addmm, (T(16, 1), A, B)),
        (torch.addmm, (T(1, 16, view=lambda x: x[:, ::2]), A, B)),
        (torch.addmm, (T(8, 1), T(8, 24), B)),
        (torch.addmm, (T(), A, T(24, 1))),
        (torch.addmm, (T(8), T(16, 0), T(0, 8))),
        (torch.baddbmm, (T(3, 1, 8), AS, BS)),
        (torch.addbmm, (T(8), AS, BS)),
        (torch.addmv, (T(), A, T(24))),
        (torch.dot, (T(24), T(48, view=lambda x: x[::2]))),
        (torch.matmul, (T(2, 1, 16, 24), BS)),
        (F.linear, (T(16, 3, 24, view=lambda x: x.transpose(0, 1)), T(8, 24), T(8))),
        (F.linear, (A, T(8, 24), T(1))),
        (F.linear, (A, T(24))),
        (F.linear, (T(0, 3, 24), T(8, 24), T(8))),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_matmuls_that_broadcast(function, args):
    check_function(function, function, *made(args))


@pytest.mark.parametrize("shape", [(8,), (16, 8)])
def test_addmm_ignores_nan_in_its_input_if_beta_is_0(shape):
    a, b = made((A, B))
    assert_right(call(torch.addmm, DEVICE, torch.full(shape, math.nan), a, b, beta=0), torch.mm, a, b)


@pytest.mark.parametrize("name", ["addmm", "baddbmm", "addbmm", "addmv"])
def test_nan_in_the_factors_is_ignored_if_alpha_is_0(name):
    shapes = {"addmm": (A, B), "addmv": (A, T(24))}.get(name, (AS, BS))
    a, b = (torch.full_like(factor, math.nan) for factor in made(shapes))
    result = call(getattr(torch, name), DEVICE, torch.tensor(3.0), a, b, beta=2, alpha=0)
    assert result.cpu().eq(6).all()


def test_an_input_may_be_the_output():
    c, a, b = made((T(16, 8), A, B))
    target = c.to(DEVICE)
    assert_right(torch.addmm(target, a.to(DEVICE), b.to(DEVICE), out=target), torch.addmm, c, a, b)
    target = a.to(DEVICE)
    assert target.cumsum_(1) is target
    assert_right(target, torch.cumsum, a, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64], ids=label)
@pytest.mark.parametrize("name", ["mm", "addmm_bias", "bmm", "mv", "linear"])
def test_matmuls_of_other_types_are_a_reported_fallback(name, dtype, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    function, args, _ = MATMULS[name]
    args = made(args, dtype)
    with torch_vkops.profile() as profile:
        result = call(function, DEVICE, *args)
    assert sum(profile.fallbacks.values()) == 1
    torch.testing.assert_close(result.cpu(), function(*args))
