"""Idioms that models use, and advice where one cannot work."""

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
    "new": lambda x: x.new(),
    "new sizes": lambda x: x.new(2, 3).zero_(),
    "new NumPy size": lambda x: x.new(np.prod(x.shape)).zero_(),
    "new Size": lambda x: x.new(x.shape).fill_(2),
    "new data": lambda x: x.new([[1, 2]]),
    "new tuple": lambda x: x.new((2, 3)),
    "new array": lambda x: x.float().new(np.ones(2, np.float32)),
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


def test_type_names_the_device_and_the_dtype():
    x = torch.tensor([1.5, 2.0]).half().vulkan()
    assert x.type() == f"torch.{DEVICE.type}.HalfTensor"
    moved = torch.tensor([3]).type(x.type())
    assert (moved.device, moved.dtype, moved.tolist()) == (DEVICE, torch.float16, [3])
    assert x.type(x.type()) is x and x.vulkan(0) is x
    assert x.type(torch.LongTensor).equal(torch.tensor([1, 2]))


def test_new_shares_a_tensor_or_a_storage():
    x = torch.arange(3.0).vulkan()
    x.new(x).add_(1)
    x.new(x.untyped_storage()).mul_(2)
    assert x.tolist() == [2, 4, 6]
    with pytest.raises(TypeError, match="FloatTensor"):
        x.new(x.long())
    for args, kwargs in (((1.5,), {}), ((2,), {"dtype": torch.half})):
        with pytest.raises(TypeError):
            x.new(*args, **kwargs)


def test_a_module_moves_with_its_weights_tied():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    assert model.vulkan() is model
    assert model[1].weight is model[0].weight and model[0].weight.device == DEVICE


def test_pinning_gives_a_copy_that_uploads():
    x = torch.arange(3.0)
    pinned = x.pin_memory()
    x.zero_()
    assert pinned.to(DEVICE, non_blocking=True).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("work", "advice"),
    [
        pytest.param(torch.Tensor.numpy, r"Tensor\.cpu\(\)", id="numpy"),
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
