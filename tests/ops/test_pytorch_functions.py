"""PyTorch's own functions reach our shaders when their tensors are on the device."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, shaders

from ops.oracles import assert_right, check_function
from ops.samples import T, channels_last, transposed

A, B, AT, BT = T(16, 24), T(24, 8), T(24, 16, view=transposed), T(8, 24, view=transposed)
AS, BS = T(3, 16, 24), T(3, 24, 8)


def made(args, dtype=torch.float32):
    return [a.make(dtype) if isinstance(a, T) else a for a in args]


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


@pytest.mark.parametrize(("function", "args"), [(F.conv2d, (T(2, 4, 6, 7), T(4, 4, 3, 3))), (F.linear, (A, T(8, 24)))])
def test_pytorchs_functions_keep_their_gradients(function, args, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    args, gradients = made(args), []
    for device in ("cpu", DEVICE):
        leaves = [a.to(device).requires_grad_() for a in args]
        gradients.append(torch.autograd.grad(function(*leaves).sum(), leaves))
    torch.testing.assert_close(*gradients, check_device=False, rtol=1e-4, atol=1e-4)
