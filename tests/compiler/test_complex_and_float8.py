"""Complex tensors, Fourier transforms and 8-bit floats in compiled graphs."""

import pytest
import torch
from front_ends import assert_close, both, dynamo, launches, to
from support import DEVICE


def rotary(x, turns):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * turns[:, None]).flatten(-2) + 1


def spectral_filter(x, gains):
    return torch.fft.irfft(torch.fft.rfft(x, dim=0, norm="ortho") * gains, dim=0, norm="ortho").reshape(-1)


def power_spectrum(x, window):
    return torch.stft(x, 16, 4, window=window, return_complex=True)[..., :-1].abs() ** 2


@both
def test_rotary_embedding(compiler):
    x, turns = torch.randn(2, 9, 4, 32), torch.randn(9, 16, dtype=torch.complex64)
    assert launches(rotary, x, turns, compiler=compiler) == ["complex", "pointwise"]
    compiled = compiler(rotary, to(DEVICE, (x, turns)))
    for view in (lambda z: z, torch.conj):
        assert_close(compiled(x.to(DEVICE), view(turns.to(DEVICE))), rotary(x, view(turns)))


@both
def test_transforms(compiler):
    launched = launches(spectral_filter, torch.randn(16, 5), torch.randn(9, 1), compiler=compiler)
    assert launched[:3] == ["fft", "complex", "fft"]
    assert "fft" in launches(power_spectrum, torch.randn(2, 100), torch.hann_window(16), compiler=compiler)


@pytest.mark.exhaustive
def test_changing_sizes():
    filtered, rotated = (dynamo(function, (), dynamic=True) for function in (spectral_filter, rotary))
    for length, batch, view in [
        (16, 5, torch.detach),
        (16, 7, torch.detach),
        (16, 11, torch.conj),
        (12, 9, torch.detach),
    ]:
        x, gains = torch.randn(length, batch), torch.randn(length // 2 + 1, 1, dtype=torch.complex64)
        assert_close(filtered(x.to(DEVICE), view(gains.to(DEVICE))), spectral_filter(x, view(gains)))
        x, turns = torch.randn(2, batch, 4, 32), torch.randn(batch, 16, dtype=torch.complex64)
        assert_close(rotated(x.to(DEVICE), view(turns.to(DEVICE))), rotary(x, view(turns)))


@both
def test_float8_casts(compiler):
    def scaled(weight, x):
        return (weight.to(x.dtype) * x).to(torch.float8_e5m2).float()

    launched = launches(scaled, torch.randn(16, 16).to(torch.float8_e4m3fn), torch.randn(16), compiler=compiler)
    assert launched == ["copy_float", "pointwise", "copy_float", "copy_float"]
