"""PyTorch's spectral functions on the device: accuracy, the short-time transforms, windows, and compiling."""

import functools

import pytest
import torch
from support import DEVICE, first_and_exhaustive, guarded, in_smallest_parts, planning_with, random, shaders

import torch_vkops
from ops.oracles import check_function
from ops.spectral.samples import assert_near_in_norm, fft_oracle
from torch_vkops.ops.spectral import passes

check = functools.partial(check_function, torch.ops.vkops._fft, fft_oracle, judge=assert_near_in_norm)


def relative_error(actual, exact):
    return ((actual.cpu() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("length", first_and_exhaustive([400, 97, 1024, 2187, 4096, 44100, 65537, 1 << 20], 2))
def test_is_about_as_accurate_as_the_cpu(length):
    x = random(max(1, 4096 // length), length)
    exact = torch.fft.rfft(x.double())
    spectrum = torch.fft.rfft(x.to(DEVICE))
    assert relative_error(spectrum, exact) < 2 * relative_error(torch.fft.rfft(x), exact)
    assert relative_error(torch.fft.irfft(spectrum, length), x.double()) < 6 * torch.finfo().eps


@pytest.mark.exhaustive
@pytest.mark.parametrize("length", range(1, 41))
def test_every_short_length(length):
    check(random(3, length), "forward", [1])
    check(random(3, length // 2 + 1, dtype=torch.complex64), "from_half", [1], 0, length)


def test_a_transform_in_three_passes():
    with planning_with(passes, "_MAX_POINTS", 12), shaders() as launched:
        check(random(2, 720, dtype=torch.complex64), "inverse", [1])
    assert launched == ["fft"] * 3


def test_a_launch_may_be_split():
    with in_smallest_parts():
        check(random(3, 21, 400), "to_half", [1, 2])


def test_the_ends_of_a_real_spectrum_have_the_phase_of_a_real_number():
    phases = torch.fft.rfft(random(63, 400).to(DEVICE)).angle()[:, [0, -1]].cpu()
    assert set(phases.flatten().tolist()) == {0.0, torch.tensor(torch.pi).item()}


def test_a_nan_stays_in_its_own_row():
    x = random(63, 400)
    x[5, 7] = torch.nan
    assert torch.fft.rfft(x.to(DEVICE)).cpu().isnan().any(1).nonzero().tolist() == [[5]]


STFT_OPTIONS = [
    {},
    {"pad_mode": "constant", "normalized": True},
    {"pad_mode": "replicate", "onesided": False},
    {"pad_mode": "circular"},
    {"center": False},
]


@pytest.mark.parametrize("options", first_and_exhaustive(STFT_OPTIONS), ids=str)
def test_stft_and_istft(options):
    def there_and_back(x):
        window = torch.hamming_window(400, device=x.device)
        spectrum = torch.stft(x, 400, 160, window=window, return_complex=True, **options)
        shared = {name: value for name, value in options.items() if name != "pad_mode"}
        return spectrum, torch.istft(spectrum, 400, 160, window=window, **shared)

    x = random(2, 3000)
    with guarded():
        results = there_and_back(x.to(DEVICE))
    for actual, expected in zip(results, there_and_back(x), strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=2e-6 * expected.abs().max())


@pytest.mark.parametrize(("dim", "size", "step"), [(0, 5, 2), (1, 2, 3), (-1, 9, 1)])
def test_overlap_add(dim, size, step):
    x = random(10, 9, 11)
    frames = x.unfold(dim, size, step)
    actual = torch.ops.aten.unfold_backward(frames.to(DEVICE), x.shape, dim, size, step)
    torch.testing.assert_close(actual.cpu(), torch.ops.aten.unfold_backward(frames, x.shape, dim, size, step))


@pytest.mark.parametrize("name", first_and_exhaustive(["kaiser", "hann", "hamming", "blackman", "bartlett"]))
def test_windows(name):
    window = getattr(torch, f"{name}_window")
    betas = [(400, True, 0.0), (400, False, 80.0)] if name == "kaiser" else []
    for args in [(0,), (1,), (400,), (51, False), *betas]:
        exact = window(*args, dtype=torch.float64).float()
        torch.testing.assert_close(window(*args, device=DEVICE).cpu(), exact, rtol=0, atol=1e-5 if betas else 1e-6)


def test_fp64_is_a_reported_fallback_and_fp16_is_refused_as_on_the_cpu(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x = random(3, 10, dtype=torch.float64)
    with torch_vkops.profile() as profile:
        torch.testing.assert_close(torch.fft.rfft(x.to(DEVICE)).cpu(), torch.fft.rfft(x))
    assert profile.fallbacks == {"vkops::_fft": 1}
    with pytest.raises(RuntimeError, match="Unsupported dtype Half"):
        torch.fft.rfft(x.half().to(DEVICE))


def test_a_gradient_flows_back():
    x = random(63, 400).requires_grad_()
    y = x.detach().to(DEVICE).requires_grad_()
    for leaf in (x, y):
        torch.view_as_real(torch.fft.rfft(leaf)).sum().backward()
    torch.testing.assert_close(y.grad.cpu(), x.grad, rtol=0, atol=1e-3)
