"""Views, lazily conjugated and negated views, resizing and printing."""

import gc
import sys

import pytest
import torch
from device_checks import DEVICE, assert_same_bits

import torch_vkops

VIEWS = {
    "view": lambda x: x.view(6, 20),
    "reshape": lambda x: x.permute(0, 2, 3, 1).reshape(2, 20, 3),
    "slice": lambda x: x[1:, ::2, 1:3],
    "select": lambda x: x[:, 1, :, 4],
    "transpose": lambda x: x.transpose(0, 3),
    "unsqueeze": lambda x: x.unsqueeze(2),
    "diagonal": lambda x: x.diagonal(1, 2, 3),
    "unfold": lambda x: x.unfold(3, 2, 2),
    "split": lambda x: x.split([1, 2], 1)[1],
    "as_strided": lambda x: x.as_strided((3, 3), (7, 2), 5),
    "dtype": lambda x: x.view(torch.int16),
    "complex": lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 2))),
    "detach": lambda x: x.detach(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_shares_memory_and_launches_nothing(name):
    x = torch.randn(2, 3, 4, 5)
    y = x.to(DEVICE)
    with torch_vkops.profile() as profile:
        view = VIEWS[name](y)
    expected = VIEWS[name](x)
    assert not profile.kernels
    assert (view.stride(), view.storage_offset()) == (expected.stride(), expected.storage_offset())
    assert_same_bits(view, expected)
    view.fill_(7)
    expected.fill_(7)
    assert_same_bits(y, x)


def test_a_view_runs_no_python():
    x, called = torch.ones(4, 6).to(DEVICE), []
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    try:
        view = x.view(2, 12).t().narrow(0, 1, 11).select(1, 0).unsqueeze(0).expand(3, 11)
    finally:
        sys.setprofile(None)
    assert view.device == x.device and not called


def test_a_view_keeps_its_memory_alive():
    view = torch.arange(64.0).to(DEVICE)[60:]
    gc.collect()
    others = [torch.zeros(64, device=DEVICE) for _ in range(20)]
    assert view.tolist() == [60, 61, 62, 63]
    assert len({tensor.untyped_storage().data_ptr() for tensor in [view, *others]}) == 21


def test_a_view_beyond_the_storage_is_refused():
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.zeros(4, device=DEVICE).as_strided((5,), (1,))


def test_views_share_a_version_counter_and_other_tensors_do_not():
    x, other = torch.empty(4, device=DEVICE), torch.empty(4, device=DEVICE)
    before = x._version, other._version
    x[1:].zero_()
    assert x._version > before[0] and other._version == before[1]


@pytest.mark.parametrize("lazy", [torch.conj, lambda x: x.conj().imag, torch._neg_view], ids=["conj", "imag", "neg"])
def test_lazy_views(lazy, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x = torch.randn(3, 4, dtype=torch.complex64)
    y = x.to(DEVICE)
    expected = lazy(x).clone()
    for result in (lazy(y), lazy(y).clone(), lazy(x).to(DEVICE), lazy(y).resolve_conj().resolve_neg(), lazy(y) * 1):
        assert torch.equal(result.cpu(), expected)
    assert lazy(y)[1, 2].item() == expected[1, 2].item()
    assert lazy(y).tolist() == expected.tolist()
    torch.testing.assert_close(lazy(y).sum(1).cpu(), expected.sum(1))
    for tensor in (x, y):
        lazy(tensor)[0].copy_(expected[2])
        lazy(tensor)[1].copy_(expected[0].to(tensor.device))
        lazy(tensor)[2].fill_(expected[1, 1].item())
    assert_same_bits(y, x)


def test_resize_keeps_the_leading_elements():
    x = torch.arange(6).to(DEVICE)
    view = x[:]
    assert x.resize_(2, 2).tolist() == [[0, 1], [2, 3]]
    assert x.data_ptr() == view.data_ptr()
    assert x.resize_(1000)[:6].tolist() == [0, 1, 2, 3, 4, 5]
    assert x.fill_(1).sum().item() == 1000


def test_views_follow_a_storage_that_grows():
    x = torch.zeros(2, device=DEVICE)
    view = x[1:]
    x.resize_(1000).fill_(3)
    assert view.add_(1).tolist() == [4] and x[:3].tolist() == [3, 4, 3]
    assert view.untyped_storage() is x.untyped_storage() and view.untyped_storage().nbytes() == 4000
    torch.add(x.clone(), 1, out=view.resize_(0))
    assert view.shape == (1000,) and x[:3].tolist() == [3, 4, 5]


def test_resize_of_an_offset_view_and_to_a_memory_format():
    assert torch.arange(6).to(DEVICE)[4:].resize_(50)[:2].tolist() == [4, 5]
    x = torch.empty(0, device=DEVICE).resize_((2, 3, 4, 5), memory_format=torch.channels_last)
    assert x.stride() == (60, 1, 15, 3)


def test_set():
    x, y = torch.arange(6.0).to(DEVICE), torch.empty(0, device=DEVICE)
    assert y.set_(x).is_set_to(x)
    assert y.set_(x.untyped_storage(), 1, (2,), (3,)).tolist() == [1, 4]
    assert y.set_().shape == (0,)


@pytest.mark.parametrize(
    "create",
    [
        lambda: torch.empty(-1, device=DEVICE),
        lambda: torch.empty_strided((2, 2), (1,), device=DEVICE),
        lambda: torch.empty(2, device=DEVICE).resize_(-3),
        lambda: torch.empty(2, 3, device=DEVICE, memory_format=torch.channels_last),
        lambda: torch.empty(2, device=DEVICE).set_(torch.ones(1).untyped_storage(), 0, (1,), (1,)),
        lambda: torch.empty(2, device=DEVICE).set_(torch.ones(1).untyped_storage(), 0, (9,), (1,)),
    ],
)
def test_impossible_layouts_are_refused(create):
    with pytest.raises(RuntimeError):
        create()


@pytest.mark.parametrize(
    "x",
    [
        torch.tensor([1.5, float("nan"), -float("inf")]),
        torch.tensor([[1, 2], [3, 4]]).t(),
        torch.tensor(True),
        torch.tensor([1e-7, 3.0], dtype=torch.bfloat16),
        torch.tensor([1 + 2j]),
        torch.arange(5000.0).view(50, 100),
        torch.empty(0),
    ],
    ids=lambda x: f"{x.dtype}{tuple(x.shape)}",
)
def test_printing_needs_no_fallback(x):
    with torch_vkops.profile() as profile:
        text = repr(x.to(DEVICE))
    assert not profile.fallbacks
    suffix = f",device='{DEVICE}'"
    assert suffix in "".join(text.split())
    assert "".join(text.split()).replace(suffix, "") == "".join(repr(x).split())


def test_formatting_a_scalar_and_printing_a_parameter():
    assert f"{torch.tensor(2.5, device=DEVICE):.2f}" == "2.50"
    assert "requires_grad=True" in repr(torch.nn.Parameter(torch.ones(2, device=DEVICE)))
