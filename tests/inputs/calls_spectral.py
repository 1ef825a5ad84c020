"""Calls of Fourier transforms and complex arithmetic. Each takes and returns real tensors, as the table needs."""

import torch
from draws import call
from table import Quirk, add, mark

SINGLE = (torch.float32,)


def spectrum(x, n, dim, norm):
    return torch.view_as_real(torch.fft.rfft(x, n, dim, norm))


def signal(real, imag, n, dim, norm):
    return torch.fft.irfft(torch.complex(real, imag), n, dim, norm)


def complex_product(real, imag, other):
    return torch.view_as_real(torch.complex(real, imag) * torch.complex(other, real))


def finite(d):
    """Which parts of its row's transform a NaN reaches depends on the algorithm."""
    return d.finite(*d.shape(1))


def options(d, x):
    """Each length costs a pipeline."""
    return d.one_of(12, 15), d.dim(x), d.one_of("backward", "ortho", "forward")


def every_term(c):
    return sum(t.abs().sum() for t in c.tensors)


add(
    "spectral",
    SINGLE,
    every_term,
    spectrum=lambda d: call(spectrum, x := finite(d), *options(d, x)),
    signal=lambda d: call(signal, x := finite(d), d.finite(*x.shape), *options(d, x)),
)
add(
    "spectral",
    SINGLE,
    lambda c: (c.args[0].abs() + c.args[1].abs()).mul(c.args[0].abs() + c.args[2].abs())[..., None],
    1e15,
    complex_product=lambda d: call(complex_product, x := d.input(), d.like(x), d.like(x)),
)
mark("spectral", spectrum=Quirk.REFUSES_EMPTY_BATCH, signal=Quirk.REFUSES_EMPTY_BATCH)
