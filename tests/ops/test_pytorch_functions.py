"""PyTorch's own functions reach our shaders when their tensors are on the device."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracles import assert_right, check_function
from samples import T, channels_last, transposed
from support import DEVICE, FLOATS, call, label, random, shaders

import torch_vkops

A, B, AT, BT = T(16, 24), T(24, 8), T(24, 16, view=transposed), T(8, 24, view=transposed)
AS, BS = T(3, 16, 24), T(3, 24, 8)
PRODUCTS = {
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


@pytest.mark.parametrize("dtype", FLOATS, ids=label)
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_read_their_operands_in_place(name, dtype):
    function, args, kwargs = PRODUCTS[name]
    with shaders() as ran:
        check_function(function, function, *made(args, dtype), **kwargs)
    assert ran
    assert all(shader.startswith(("gemm_", "gemv")) for shader in ran), ran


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
def test_products_that_broadcast(function, args):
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


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (torch.mm, (A, B)),
        (torch.bmm, (AS, BS)),
        (torch.addmm, (T(8), A, BT)),
        (torch.baddbmm, (T(3, 16, 8), AS, BS)),
        (torch.mv, (A, T(24))),
        (torch.sum, (A, 1)),
        (torch.cumsum, (A, 1)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_out_forms(function, args):
    args, out = made(args), torch.empty(0, device=DEVICE)
    assert call(function, DEVICE, *args, out=out) is out
    assert_right(out, function, *args)


def test_an_input_may_be_the_output():
    c, a, b = made((T(16, 8), A, B))
    target = c.to(DEVICE)
    assert_right(torch.addmm(target, a.to(DEVICE), b.to(DEVICE), out=target), torch.addmm, c, a, b)
    target = a.to(DEVICE)
    assert target.cumsum_(1) is target
    assert_right(target, torch.cumsum, a, 1)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64], ids=label)
@pytest.mark.parametrize("name", ["mm", "addmm_bias", "bmm", "mv", "linear"])
def test_products_of_other_types_are_a_reported_fallback(name, dtype, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    function, args, _ = PRODUCTS[name]
    args = made(args, dtype)
    with torch_vkops.profile() as profile:
        result = call(function, DEVICE, *args)
    assert sum(profile.fallbacks.values()) == 1
    torch.testing.assert_close(result.cpu(), function(*args))


@pytest.mark.parametrize(
    ("function", "operator", "args"),
    [
        (F.conv2d, "conv2d", (T(2, 16, 9, 10), T(24, 16, 3, 3), T(24), 2, 1)),
        (F.conv2d, "conv2d", (T(2, 8, 9, 10, view=channels_last), T(8, 1, 3, 3), T(8), 1, 1, 1, 8)),
        (torch.sum, "sum", (T(3, 8, 5, 6),)),
        (torch.sum, "sum", (T(3, 8, 5, 6), (2, 3), True)),
        (torch.cumsum, "cumsum", (T(3, 8, 5, 6), 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_functions_run_the_shaders_of_our_operators(function, operator, args, mode):
    args = made(args, torch.float16)
    with shaders() as theirs, mode():
        check_function(function, function, *args)
    with shaders() as ours:
        call(getattr(torch.ops.vkops, operator), DEVICE, *args)
    assert theirs == ours != []


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (F.conv1d, (T(2, 8, 21), T(6, 8, 3), T(6)), {"stride": 2, "padding": 3, "dilation": 2}),
        (F.conv1d, (T(2, 21, 8, view=transposed), T(8, 1, 3)), {"padding": "same", "groups": 8}),
        (F.conv1d, (T(8, 21), T(6, 8, 1)), {}),
        (F.conv2d, (T(4, 6, 7), T(4, 4, 3, 3)), {"padding": "same"}),
    ],
    ids=["1d", "1d_depthwise", "1d_unbatched", "2d_unbatched"],
)
def test_other_forms_of_convolution(function, args, kwargs):
    with shaders() as ran:
        check_function(function, function, *made(args), **kwargs)
    assert {"gemm_plain", "depthwise"} & set(ran)


@pytest.mark.parametrize("function", [F.conv3d, F.conv_transpose3d])
def test_convolutions_without_a_shader_are_a_reported_fallback(function, monkeypatch):
    args = T(1, 2, 4, 4, 4), T(2, 2, 2, 2, 2)
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with torch_vkops.profile() as profile:
        check_function(function, function, *made(args))
    assert profile.fallbacks == {"aten::convolution": 1}


@pytest.mark.parametrize(("function", "args"), [(F.conv2d, (T(2, 4, 6, 7), T(4, 4, 3, 3))), (F.linear, (A, T(8, 24)))])
def test_pytorchs_functions_keep_their_gradients(function, args, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    args, gradients = made(args), []
    for device in ("cpu", DEVICE):
        leaves = [a.to(device).requires_grad_() for a in args]
        gradients.append(torch.autograd.grad(function(*leaves).sum(), leaves))
    torch.testing.assert_close(*gradients, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_traced_channels_last_convolution_can_be_flattened(dynamic):
    def model(x, w):
        return F.conv2d(x, w, padding=1).flatten(1)

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    with torch.no_grad():
        for batch in (2, 3):
            check_function(compiled, model, channels_last(random(batch, 4, 6, 7)), random(8, 4, 3, 3))
