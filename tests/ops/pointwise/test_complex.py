"""PyTorch's functions on complex64 run in shaders, and give the CPU's results."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, assert_same_layout, guarded, moved, random, shaders

import torch_vkops

ONE_LAUNCH = {
    "abs of a slice": lambda z, w, x: z[:, :-1].abs(),
    "sub with alpha": lambda z, w, x: torch.sub(z, w, alpha=2),
    "from a number": lambda z, w, x: 2 - z,
    "by a CPU scalar": lambda z, w, x: z / torch.tensor(3 - 1j),
    "real by a number": lambda z, w, x: x * 2j,
    "square": lambda z, w, x: z.square(),
    "equal to a number": lambda z, w, x: z == 0,
    "resolve_conj": lambda z, w, x: z.conj().resolve_conj(),
    "conj_physical of a lazy one": lambda z, w, x: z.conj().conj_physical(),
    "to complex": lambda z, w, x: x.t().to(torch.complex64),
    "to real": lambda z, w, x: z.to(torch.float16),
    "sum": lambda z, w, x: z.sum(0),
    "mean": lambda z, w, x: z.mean(-1, keepdim=True),
    "real angle": lambda z, w, x: x.angle(),
}
OTHERS = {
    "by a conjugate": lambda z, w, x: z * w.conj(),
    "imag of a conjugate": lambda z, w, x: z.conj().imag + x,
    "into a conjugate": lambda z, w, x: z.conj().copy_(x),
    "in place": lambda z, w, x: z.mul_(w).add_(1j).conj_physical_(),
    "out": lambda z, w, x: torch.mul(z.t(), 2, out=z.new_empty(0)),
    "out is an input": lambda z, w, x: torch.div(z, w, out=z),
    "whole reductions": lambda z, w, x: z.mean() + z[0, 0].mean(0) + z[:0].sum(),
    "moving": lambda z, w, x: F.pad(torch.cat([z, w[None]]).flip(0), [1, 2], value=3)[torch.tensor([4, 0])],
    "fill": lambda z, w, x: z[:, ::2].fill_(1 - 2j),
}


def arguments():
    return [random(5, 6, dtype=torch.complex64), random(6, dtype=torch.complex64), random(5, 6)]


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
@pytest.mark.parametrize("name", ONE_LAUNCH | OTHERS)
def test_matches_the_cpu(name):
    function = (ONE_LAUNCH | OTHERS)[name]
    for _ in ("captured", "cached"):
        given = moved(args := arguments())
        with guarded(), shaders() as launched:
            actual = function(*given)
        expected = function(*args)
        torch.testing.assert_close([tensor.cpu() for tensor in (actual, *given)], [expected, *args])
        assert_same_layout(actual, expected)
        assert name in OTHERS or len(launched) == 1


def test_a_lazy_conjugate_never_gets_the_plan_of_a_plain_tensor():
    """After a few sizes, a template serves the plain ones."""
    for size in (5, 7, 9, 11, 13, 5):
        z = random(size, dtype=torch.complex64)
        for view in (lambda z: z, torch.conj):
            assert torch.equal(view(moved(z)).clone().cpu(), view(z))
            assert torch.equal(torch.empty_like(z, device=DEVICE).copy_(view(moved(z))).cpu(), view(z))


@pytest.mark.parametrize("function", [torch.abs, torch.angle])
def test_extreme_values(function):
    sizes = torch.tensor([0, 1e-30, 1e-20, 1, 1e20, 2e38, math.inf, math.nan])
    z = torch.complex(*torch.meshgrid([torch.cat([sizes, -sizes])] * 2, indexing="ij"))
    exact = torch.hypot(z.real.double(), z.imag.double()) if function is torch.abs else z.cdouble().angle()
    torch.testing.assert_close(function(moved(z)).cpu(), exact.float(), rtol=4e-7, atol=1.2e-38, equal_nan=True)


def test_division_and_exp_do_not_overflow_early():
    a = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j, 1 - 1j, 0j])
    b = torch.tensor([1e30 - 2e30j, 2e-30 + 1e-30j, 0j, 0j])
    z = torch.tensor([88.9 + 0.8j, 200 + 0j, complex(-math.inf, 1), 1j])
    for actual, exact in [(moved(a) / moved(b), a.cdouble() / b.cdouble()), (moved(z).exp(), z.cdouble().exp())]:
        torch.testing.assert_close(torch.view_as_real(actual.cpu()), torch.view_as_real(exact).float(), equal_nan=True)


REFUSED = {
    "a real target": lambda z, w, x: x.mul_(z),
    "a target that is too small": lambda z, w, x: w.add_(z),
    "a real out": lambda z, w, x: torch.mul(z, w, out=x),
    "rounding": lambda z, w, x: torch.div(z, w, rounding_mode="floor"),
    "parts of two dtypes": lambda z, w, x: torch.complex(x, x.half()),
    "shapes": lambda z, w, x: z * w[:4],
    "a repeated dimension": lambda z, w, x: z.mean([0, 0]),
}


@pytest.mark.parametrize("function", REFUSED.values(), ids=REFUSED)
def test_refuses_what_the_cpu_does(function):
    for args in (arguments(), moved(arguments())):
        with pytest.raises(RuntimeError) as raised:
            function(*args)
        assert not isinstance(raised.value, torch_vkops.FallbackError)


def test_wider_and_narrower_results_are_reported_fallbacks(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    z, w, x = arguments()
    with torch_vkops.profile() as profile:
        torch.testing.assert_close((moved(z) * moved(x.double())).cpu(), z * x.double())
        torch.testing.assert_close((moved(w.cdouble()) + 1).cpu(), w.cdouble() + 1)
    assert profile.fallbacks == {"aten::mul": 1, "aten::add": 1}
