"""Operators that have no shader run on the CPU, and say so."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE

import torch_vkops
from torch_vkops.dispatch import fallback


@pytest.fixture(autouse=True)
def allowed(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    monkeypatch.setattr(fallback, "_warned", set())


def messages(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return caught


def test_the_default_warns_once_for_each_operator_at_the_callers_line(monkeypatch):
    monkeypatch.delenv("VKOPS_FALLBACK")
    x = torch.ones(3, device=DEVICE)
    caught = messages(lambda: [x.i0(), x.i0(), torch.special.i1(x), x.double()])
    assert [str(warning.message).split()[0] for warning in caught] == ["aten::i0", "aten::special_i1", "aten::copy_"]
    assert {(warning.category, warning.filename) for warning in caught} == {(torch_vkops.FallbackWarning, __file__)}


def test_allow_is_silent():
    assert messages(torch.ones(3, device=DEVICE).i0) == []


def test_error_raises_before_anything_is_written(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "error")
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(torch_vkops.FallbackError, match="aten::i0"):
        x.i0_()
    assert x.tolist() == [1, 1, 1]


CALLS = {
    "unary": lambda x: x.t().i0(),
    "two results": lambda x: x.cummax(1),
    "python scalars": lambda x: (x.double().remainder(0.3), 2 - x.double(), torch.special.zeta(x + 2, 1.5)),
    "cpu scalar tensor": lambda x: torch.igamma(x, torch.tensor(2.0)),
    "cpu indices": lambda x: x.double().index_put((torch.tensor([2, 2]),), x[0].double(), accumulate=True),
    "size that depends on values": lambda x: (x * (x > 0.5)).double().nonzero(),
    "number result": lambda x: torch.tensor(torch.equal(x.double(), x.double()), device=x.device),
    "device argument": lambda x: torch.tril_indices(3, 3, device=x.device),
    "float64 sum": lambda x: x.double().sum(1),
    "in place on a view": lambda x: (x[1:, ::2].i0_(), x),
    "in place on a list": lambda x: (torch._foreach_add_([y := x.double(), y[2]], 1.0), y)[1],
    "in place on itself": lambda x: x.igamma_(x),
    "interleaved arguments": lambda x: (x[:, ::2].igamma_(x[:, 1::2]), x),
    "interleaved results": lambda x: (torch.cummax(x[0], 0, out=(x[1], x.view(torch.int64)[2:].view(6))), x)[1],
    "out": lambda x: (torch.i0(x[0], out=x[1]), x),
    "resized out": lambda x: torch.i0(x, out=x.new_empty(0)),
    "resized out keeps the format": lambda x: torch.i0(x.t(), out=x.new_empty(0)),
    "running statistics": lambda x: (F.batch_norm(x[:2], x[2], x[3], training=True), x),
    "statistics alone": lambda x: (*torch.batch_norm_update_stats(x[:2], x[2], x[3], 0.1), x),
    "conjugate views": lambda x: (z := torch.view_as_complex(x.view(4, 3, 2)), z.conj() @ z.t(), z.conj().mul_(2j)),
    "negative views": lambda x: (torch.view_as_complex(x.view(4, 3, 2)).conj().imag.i0_(), x),
}


@pytest.mark.parametrize("name", CALLS)
def test_results_are_the_cpus(name):
    x = torch.rand(4, 6)
    with torch_vkops.profile() as profile:
        actual = CALLS[name](x.to(DEVICE))
    expected = CALLS[name](x)
    assert profile.fallbacks
    assert {tensor.device for tensor in (actual if isinstance(actual, tuple) else [actual])} == {DEVICE}
    torch.testing.assert_close(actual, expected, check_device=False, check_stride=True)


def test_overlapping_arguments_are_refused_as_on_the_cpu():
    x = torch.ones(4, device=DEVICE)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].igamma_(x[:-1])
    assert x.tolist() == [1, 1, 1, 1]


def test_in_place_and_out_return_their_argument():
    x, out = torch.ones(3, device=DEVICE), torch.empty(3, device=DEVICE)
    assert x.i0_() is x
    assert torch.i0(x, out=out) is out


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
def test_quantized_tensors_are_refused():
    with pytest.raises(NotImplementedError, match=r"quantized tensor|QuantizedPrivateUse1"):
        torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.quint8).to(DEVICE)


def test_gradients_flow_through_fallbacks():
    x = torch.tensor([1.0, 2.0], device=DEVICE, requires_grad=True)
    x.i0().sum().backward()
    torch.testing.assert_close(x.grad.cpu(), torch.special.i1(x.detach().cpu()))


@pytest.mark.parametrize("policy", ["allow", "error"])
def test_mixed_devices_are_named_and_are_no_fallback(policy, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", policy)
    x = torch.ones(3, device=DEVICE)
    with torch_vkops.profile() as profile:
        with pytest.raises(RuntimeError, match=f"{DEVICE} and cpu"):
            torch.igamma(x, torch.ones(3))
        with pytest.raises(RuntimeError, match=f"self is on cpu.*{DEVICE}"):
            torch.histogram(torch.ones(3), x)
        with pytest.raises(RuntimeError, match=f"self is on {DEVICE}, out is on cpu"):
            torch.i0(x[0], out=torch.tensor(0.0))
    assert not profile.fallbacks


@torch.library.custom_op("tests::only_wide", mutates_args=(), device_types="cpu")
def only_wide(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As torchvision's `nms`, whose CPU kernel lacks fp16."""
    if x.dtype != torch.float32:
        raise NotImplementedError("\"only_wide\" not implemented for 'Half'")
    return x * 2, x.argsort()


def test_a_dtype_that_only_cuda_takes_is_computed_in_a_wider_one():
    ours = torch.tensor([2, 0, 2, 1], device=DEVICE) << 40  # too wide a range for the shader
    torch.testing.assert_close(torch.histc(ours, 3).cpu(), torch.tensor([1, 1, 2]))
    assert torch.histc(ours, 3, out=(out := ours.new_empty(0))) is out and out.tolist() == [1, 1, 2]
    points = torch.tensor([[0.0, 0], [3, 4]]).half()
    torch.testing.assert_close(torch.pdist(points.to(DEVICE)).cpu(), torch.tensor([5.0]).half())
    doubled, order = only_wide(points[1].flip(0).to(DEVICE))
    torch.testing.assert_close((doubled.cpu(), order.cpu()), (torch.tensor([8.0, 6]).half(), torch.tensor([1, 0])))
    with pytest.raises(RuntimeError, match="Long"):
        torch.linalg.matrix_exp(points.long().to(DEVICE))
