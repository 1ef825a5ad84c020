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
def test_rotary_embedding_is_one_replay(compiler):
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
    compiled = dynamo(spectral_filter, (), dynamic=True)
    for length, batch in [(16, 5), (16, 7), (12, 9)]:
        args = torch.randn(length, batch), torch.randn(length // 2 + 1, 1)
        assert_close(compiled(*to(DEVICE, args)), spectral_filter(*args))


@both
def test_float8_casts(compiler):
    def scaled(weight, x):
        return (weight.to(x.dtype) * x).to(torch.float8_e5m2).float()

    launched = launches(scaled, torch.randn(16, 16).to(torch.float8_e4m3fn), torch.randn(16), compiler=compiler)
    assert launched == ["copy_float", "pointwise", "copy_float", "copy_float"]
