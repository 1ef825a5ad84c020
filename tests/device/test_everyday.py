"""Idioms that models use, and advice where one cannot work."""

import isolation
import numpy as np
import pytest
import torch
from device_checks import DEVICE

IDIOMS = {
    "new_zeros": lambda x: x.new_zeros(2, 1),
    "new_ones": lambda x: x.new_ones(3, dtype=torch.int32),
    "new_full": lambda x: x.new_full((2,), 7),
    "new_tensor": lambda x: x.new_tensor([[1, 2]]),
    "new_empty_strided": lambda x: x.new_empty_strided((2, 3), (1, 2)).copy_(x),
    "type_as": lambda x: torch.ones(2).type_as(x),
    "type": lambda x: x.type(torch.float32),
    "tensor": lambda x: torch.tensor([x[0, 1], 2], device=x.device.type),
    "as_tensor": lambda x: torch.as_tensor(np.arange(3), device=x.device),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", IDIOMS)
def test_ways_to_make_a_tensor(name, mode):
    x = torch.arange(6.0).view(2, 3).half()
    with mode():
        torch.testing.assert_close(IDIOMS[name](x.to(DEVICE)), IDIOMS[name](x), check_device=False)
        assert IDIOMS[name](x.to(DEVICE)).device == DEVICE


def test_ways_to_read_a_tensor():
    x = torch.tensor([[0.5, 2.0]], device=DEVICE)
    assert x.tolist() == x.numpy(force=True).tolist() == [[0.5, 2.0]]
    assert f"{x[0, 0]:.2f} {int(x[0, 1])} {x}" == f"0.50 2 tensor([[0.5000, 2.0000]], device='{DEVICE}')"


def test_storage_methods_that_torch_would_run_on_the_address():
    x = torch.tensor([1, 2], dtype=torch.int16, device=DEVICE)
    x.untyped_storage().byteswap(torch.int16)
    assert x.tolist() == [256, 512]
    assert x.untyped_storage().new().device == DEVICE


def without_autocast(x):
    """As the rotary embeddings of transformers do."""
    with torch.autocast(device_type=x.device.type, enabled=torch.is_autocast_enabled(x.device.type)):
        return x @ x


class WithoutAutocast(torch.nn.Module):
    @torch.autocast(DEVICE.type, enabled=False)
    def forward(self, x):
        return without_autocast(x)


def test_autocast_can_be_turned_off():
    x, model = torch.ones(2, 2, device=DEVICE), WithoutAutocast()
    compiled = torch.compile(without_autocast, backend="aot_eager", fullgraph=True)
    for function in (model, compiled, torch.export.export(model, (x,)).module()):
        assert function(x).tolist() == [[2, 2], [2, 2]]


def test_dynamo_asks_about_autocast_when_it_is_imported_after_us():
    script = """
import sys, torch, torch_vkops
assert "torch._dynamo" not in sys.modules
ask = lambda x: x + torch.is_autocast_enabled("cpu") + torch._C.is_autocast_enabled("cpu")
with torch.autocast("cpu"):
    print(torch.compile(ask, backend="eager", fullgraph=True)(torch.zeros(())).item())
"""
    assert isolation.python("-c", script).stdout.split() == ["2.0"]


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        pytest.param(torch.Tensor.numpy, r"Tensor\.cpu\(\)", id="numpy"),
        pytest.param(lambda x: torch.autocast(x.device.type), r"\.half\(\)", id="autocast"),
        pytest.param(torch.from_dlpack, r"tensor\.cpu\(\)", id="DLPack to torch"),
        pytest.param(np.from_dlpack, r"tensor\.cpu\(\)", id="DLPack to numpy"),
        pytest.param(lambda x: torch.multiprocessing.spawn(print, (x,)), r"Send tensor\.cpu\(\)", id="sharing"),
        pytest.param(torch.Tensor.to_sparse, "Keep it on the CPU", id="sparse"),
    ],
)
def test_what_cannot_work_says_what_to_do(work, advice, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with pytest.raises((RuntimeError, TypeError, BufferError), match=advice):
        work(torch.ones(2, device=DEVICE))
