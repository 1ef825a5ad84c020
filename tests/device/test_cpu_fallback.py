"""Operators that have no shader run on the CPU, and say so."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE

import torch_vkops
from torch_vkops import fallback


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
    caught = messages(lambda: [x.lgamma(), x.lgamma(), x.digamma(), x.double()])
    assert [str(warning.message).split()[0] for warning in caught] == ["aten::lgamma", "aten::digamma", "aten::copy_"]
    assert {(warning.category, warning.filename) for warning in caught} == {(torch_vkops.FallbackWarning, __file__)}


def test_allow_is_silent():
    assert messages(torch.ones(3, device=DEVICE).lgamma) == []


def test_error_raises_before_anything_is_written(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "error")
    x = torch.ones(3, device=DEVICE)
    with pytest.raises(torch_vkops.FallbackError, match="aten::lgamma"):
        x.lgamma_()
    assert x.tolist() == [1, 1, 1]


CALLS = {
    "unary": lambda x: x.t().lgamma(),
    "two results": lambda x: x.sort(1, descending=True),
    "tensor list": lambda x: torch.cat([x, x[:1]]),
    "python scalars": lambda x: (
        x.remainder(0.3),
        2 - x,
        x.half() * 1.5,
        x.int() + 0.5,
        x.div(0.2, rounding_mode="floor"),
    ),
    "cpu scalar tensor": lambda x: x * torch.tensor(2.0),
    "cpu indices": lambda x: x[torch.tensor([2, 0]), 1:],
    "mask": lambda x: x[x > 0.5],
    "number result": lambda x: torch.tensor(torch.equal(x, x), device=x.device),
    "factories": lambda x: (torch.arange(5, device=x.device), torch.eye(3, device=x.device)),
    "device argument": lambda x: torch.tril_indices(3, 3, device=x.device),
    "float64 sum": lambda x: x.double().sum(1),
    "in place on a view": lambda x: (x[1:, ::2].mul_(3), x),
    "in place on a list": lambda x: (torch._foreach_add_([x[0], x[2]], 1.0), x)[1],
    "assignment by index": lambda x: x.index_put_((torch.tensor([0, 2]),), x[1].clone()),
    "out": lambda x: (torch.lgamma(x[0], out=x[1]), x),
    "resized out": lambda x: torch.lgamma(x, out=x.new_empty(0)),
    "resized out keeps the format": lambda x: torch.lgamma(x.t(), out=x.new_empty(0)),
    "running statistics": lambda x: (F.batch_norm(x[:2], x[2], x[3], training=True), x),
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


def test_in_place_and_out_return_their_argument():
    x, out = torch.ones(3, device=DEVICE), torch.empty(3, device=DEVICE)
    assert x.lgamma_() is x
    assert torch.lgamma(x, out=out) is out


@pytest.mark.filterwarnings("ignore:.*quantized tensor creation")
def test_quantized_tensors_are_refused():
    with pytest.raises(NotImplementedError, match="quantized tensor"):
        torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.quint8).to(DEVICE)


def test_random_numbers_follow_the_cpus_seed():
    torch.manual_seed(3)
    expected = torch.randn(5)
    torch.manual_seed(3)
    assert torch.equal(torch.randn(5, device=DEVICE).cpu(), expected)


def test_gradients_flow_through_fallbacks():
    x = torch.tensor([1.0, 2.0], device=DEVICE, requires_grad=True)
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 4]


@pytest.mark.parametrize("policy", ["allow", "error"])
def test_mixed_devices_are_named_and_are_no_fallback(policy, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", policy)
    x = torch.ones(3, device=DEVICE)
    with torch_vkops.profile() as profile:
        with pytest.raises(RuntimeError, match=f"{DEVICE} and cpu"):
            torch.atan2(x, torch.ones(3))
        with pytest.raises(RuntimeError, match=f"self is on cpu.*{DEVICE}"):
            torch.searchsorted(x, torch.ones(3))
        with pytest.raises(RuntimeError, match=f"out is on cpu.*{DEVICE}"):
            torch.lgamma(x[0], out=torch.tensor(0.0))
    assert not profile.fallbacks
