"""Moving tensors between the host and the device."""

import os

import pytest
import torch
from device_checks import CASTABLE, DEVICE, STORED_ONLY, assert_same_bits, noise

import torch_vkops
from torch_vkops.runtime import staging


@pytest.mark.parametrize("dtype", CASTABLE + STORED_ONLY, ids=str)
def test_round_trip_keeps_every_bit(dtype):
    for shape in [(), (1,), (3, 5, 7), (1025,)]:
        x = noise(shape, dtype)
        y = x.to(DEVICE)
        assert (type(y), y.device) == (torch.Tensor, DEVICE)
        assert_same_bits(y, x)


def test_the_device_is_named_vulkan():
    name = "privateuseone" if os.environ.get("TEST_PRIVATEUSE1") == "1" else "vulkan"
    assert torch.ones(1).to(name).device == torch.device(name, 0) == torch_vkops.device()


def test_empty_tensors_move():
    assert torch.empty(3, 0, 5).to(DEVICE).cpu().shape == (3, 0, 5)


def test_dense_layouts_are_kept_and_need_no_shader():
    x = torch.randn(2, 3, 4, 5)
    for view in (x.contiguous(memory_format=torch.channels_last), x.permute(3, 0, 2, 1), x[1]):
        with torch_vkops.profile() as profile:
            y = view.to(DEVICE)
            back = y.cpu()
        assert y.stride() == back.stride() == view.stride()
        assert torch.equal(back, view) and not profile.kernels


def test_transfers_between_strided_tensors_leave_the_gaps_alone():
    source, expected = torch.randn(6, 9), torch.zeros(12, 11, dtype=torch.float16)
    on_device, on_host = expected.to(DEVICE), expected.clone()
    on_device[1::2, 2:5].copy_(source[:, ::3])
    on_host[1::2, 2:5].copy_(source.to(DEVICE)[:, ::3])
    expected[1::2, 2:5].copy_(source[:, ::3])
    assert_same_bits(on_device, expected)
    assert_same_bits(on_host, expected)


def test_an_upload_broadcasts():
    y = torch.empty(4, 3, device=DEVICE).copy_(torch.arange(3))
    assert y.tolist() == [[0.0, 1.0, 2.0]] * 4


def test_a_transfer_longer_than_the_staging_ring():
    x = noise((5 * staging.CHUNK + 13,), torch.uint8)
    assert torch.equal(x.to(DEVICE)[3:].cpu(), x[3:])


def test_the_host_tensor_may_change_as_soon_as_an_upload_returns():
    x, uploaded = torch.zeros(70_000), []
    for step in range(50):
        uploaded.append(x.fill_(step).to(DEVICE, non_blocking=True))
    assert [y.cpu().unique().tolist() for y in uploaded] == [[step] for step in range(50)]


def test_an_upload_waits_for_work_that_reads_the_old_values():
    x = torch.ones(1 << 20).to(DEVICE)
    total = x.sum()
    x.copy_(torch.zeros(1 << 20))
    assert (total.item(), x.sum().item()) == (1 << 20, 0)


def test_item_and_tolist():
    x = torch.arange(6).view(2, 3).to(DEVICE)
    assert x.t().tolist() == [[0, 3], [1, 4], [2, 5]]
    assert (x[1, 2].item(), float(x[1, 0]), bool(x[0, 0])) == (5, 3.0, False)
    assert torch.tensor(1 + 2j, device=DEVICE).item() == 1 + 2j
    with pytest.raises(RuntimeError, match="6 elements"):
        x.item()


def test_numpy_says_to_move_the_tensor_first():
    with pytest.raises(TypeError, match=r"cpu\(\)"):
        torch.ones(2, device=DEVICE).numpy()


def test_a_gradient_flows_through_transfers():
    x = torch.ones(3, requires_grad=True)
    x.to(DEVICE).cpu().backward(torch.tensor([1.0, 2.0, 3.0]))
    assert x.grad.tolist() == [1, 2, 3]


def test_inference_tensors_and_ordinary_ones_alternate():
    with torch.inference_mode():
        inside = torch.ones(2).to(DEVICE)
    outside = inside.clone()
    assert inside.is_inference() and not outside.is_inference()
    assert outside.tolist() == [1, 1]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_round_trip_from_cuda():
    x = torch.randn(5, 7, device="cuda").t()
    assert torch.equal(x.to(DEVICE).to("cuda"), x)


def test_the_device_can_be_torchs_default():
    with DEVICE:
        x = torch.full((2, 3), 2.0)
        assert x.device == DEVICE and x.t().sum(1).tolist() == [4, 4, 4]
        assert "2., 2." in repr(x)
