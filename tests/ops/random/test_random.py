"""A seed gives the CPU's numbers and leaves the generator as the CPU does, with no fallback."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, downloads, first_and_exhaustive, moved, shaders
from torch.utils._pytree import tree_leaves

import torch_vkops
from torch_vkops.torch_device import transfer

# Each takes a tensor of probabilities, which it may overwrite.
CALLS = {
    "rand": lambda x: torch.rand(3, 7, device=x.device, dtype=x.dtype),
    "randn": lambda x: torch.randn(3, 7, device=x.device, dtype=x.dtype),
    "randint": lambda x: (torch.randint(9, (5,), device=x.device), torch.randint(-(2**40), 3, (5,), device=x.device)),
    "randperm": lambda x: (torch.randperm(37, device=x.device), torch.randperm(5, out=x[0, :5]), x),
    "like": lambda x: (torch.rand_like(x), torch.randn_like(x), torch.randint_like(x, 2, 9)),
    "out": lambda x: (torch.rand(x.shape, out=x).clone(), torch.randn(4, 5, out=x.new_empty(0))),
    "wide dtypes": lambda x: [torch.randn(20, device=x.device, dtype=d) for d in (torch.float64, torch.complex64)],
    "uniform_": lambda x: x.uniform_(-2, 3),
    "normal_": lambda x: x.normal_(1, 2),
    "random_": lambda x: (x.random_().clone(), x.random_(7).clone(), x.random_(-3, 7)),
    "exponential_": lambda x: x.exponential_(2),
    "cauchy_": lambda x: x.cauchy_(1, 2),
    "log_normal_": lambda x: x.log_normal_(0, 0.5),
    "geometric_": lambda x: x.geometric_(0.3),
    "own generator": lambda x: x.normal_(generator=torch.Generator().manual_seed(2)),
    "bernoulli of a number": lambda x: (torch.bernoulli(x, 0.3), x.bernoulli_(0.6)),
    "bernoulli": lambda x: (torch.bernoulli(x), torch.bernoulli(x, out=x.new_empty(0, dtype=torch.bool))),
    "bernoulli_ broadcasts": lambda x: x.bernoulli_(x[0].clone()),
    "bernoulli_ of CPU probabilities": lambda x: x.bernoulli_(torch.linspace(0, 1, x.size(1))),
    "normal": lambda x: (torch.normal(x, 2.0), torch.normal(x), torch.normal(0.3, x), torch.normal(x[0], x)),
    "normal into out": lambda x: torch.normal(x.clone(), x.clone(), out=x),
    "dropout": lambda x: (F.dropout(x, 0.5), F.dropout1d(x, 0.3), F.alpha_dropout(x, 0.2, True)),
    "dropout in place": lambda x: F.dropout(x, 0.3, inplace=True),
    "multinomial": lambda x: (torch.multinomial(x, 1), x[0].multinomial(1, True), torch.multinomial(x.float(), 4)),
    "multinomial with replacement": lambda x: torch.multinomial(x.float(), 30, True),
    "multinomial's generator": lambda x: torch.multinomial(x, 1, generator=torch.Generator().manual_seed(2)),
    "native_dropout": lambda x: (torch.native_dropout(x, 0.3, True), torch.native_dropout(x, 0.3, False)),
}
LAYOUTS = {"dense": lambda x: x, "transposed": torch.t, "gaps": lambda x: x[1:, ::2], "both": lambda x: x.t()[1:, ::2]}


def seeded(function, *args):
    torch.manual_seed(5)
    return tree_leaves([function(*args), function(*args)]), torch.get_rng_state()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("dtype", first_and_exhaustive([torch.float32, torch.float16, torch.bfloat16]), ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_numbers_and_state_are_the_cpus(name, dtype):
    def run(pairs):
        return CALLS[name](next(pairs))

    for layout in LAYOUTS.values():
        inputs = [layout(torch.rand(12, 10).to(dtype)) for _ in range(2)]
        given = moved(inputs)
        with downloads() as download:
            actual = seeded(run, iter(given))
        assert not download.called and {tensor.device for tensor in actual[0]} == {DEVICE}
        assert_same(actual, seeded(run, iter(inputs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_vocabulary_is_sampled_on_the_device_with_the_cpus_tokens_and_state(dtype):
    def sample(p):
        own = torch.Generator(p.device).manual_seed(4)
        return torch.randn(3), p.multinomial(1), p[0].multinomial(9, generator=own), own.get_state(), torch.randn(1)

    p = torch.rand(2, 20011).to(dtype)
    with shaders() as names:
        actual = seeded(sample, p.to(DEVICE))
    assert "twister" in names
    assert_same(actual, seeded(sample, p))


def test_numbers_that_another_thread_draws_meanwhile_are_not_drawn_again(monkeypatch):
    p, to_host = torch.rand(20011), transfer.to_host
    expected = seeded(lambda: (torch.rand(1), p.multinomial(3))[1])
    monkeypatch.setattr(transfer, "to_host", lambda state: (torch.rand(1), to_host(state))[1])
    assert_same(seeded(p.to(DEVICE).multinomial, 3), expected)


def test_a_draw_leaves_a_views_gaps_alone():
    x = torch.full((4, 6), 7.0, device=DEVICE)
    x[:, ::2].uniform_()
    assert x[:, 1::2].eq(7).all() and x[:, ::2].lt(1).all()


def test_bad_numbers_are_refused_at_once():
    x = torch.ones(3, device=DEVICE)
    for bad in (lambda: x.uniform_(2, 1), lambda: torch.normal(x, -1.0), lambda: x.expand(2, 3).normal_()):
        with pytest.raises(RuntimeError, match=r"uniform_ expects|std >= 0|single memory location"):
            bad()
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("function", "value"), [(torch.bernoulli, 1.5), (torch.bernoulli, torch.nan), (lambda x: torch.normal(0, x), -1)]
)
def test_a_bad_tensor_is_reported_at_the_next_read(function, value):
    result = function(torch.tensor([0.5, value], device=DEVICE))
    with pytest.raises(RuntimeError, match="probability or a standard deviation"):
        result.cpu()


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("row", [[1, -1e-9, 1], [1, torch.inf, 1], [1, 1, torch.nan], [0, 0, -0.0]], ids=str)
def test_a_bad_distribution_is_reported_at_the_next_read(row, replacement):
    with downloads() as download:
        samples = torch.multinomial(torch.tensor([[1.0, 0, 1], row], device=DEVICE), 2, replacement)
    assert not download.called
    with pytest.raises(RuntimeError, match="invalid multinomial distribution"):
        samples.cpu()
    assert set(samples.flatten().tolist()) <= {0, 1, 2}


class Noisy(torch.nn.Module):
    """Has draws that look alike, draws that depend only on a weight, and one that is not used."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(20))

    def forward(self, x):
        torch.rand_like(x)
        alike = torch.randn_like(x) - torch.randn_like(x), F.dropout(x, 0.5) + F.dropout(x, 0.5)
        chosen = torch.multinomial(self.weight, 3) - torch.multinomial(self.weight, 3) + torch.multinomial(x, 3, True)
        return *alike, x + torch.normal(self.weight, self.weight), x * torch.bernoulli(self.weight), chosen


@torch.no_grad()
@pytest.mark.parametrize("front_end", ["dynamo", "dynamic", "frozen"])
def test_a_compiled_model_draws_on_each_call(front_end):
    model, x = Noisy(), torch.rand(3, 20)
    expected = seeded(model, x)
    model, x = model.to(DEVICE), x.to(DEVICE)
    torch.compiler.reset()
    if front_end == "frozen":
        compiled = torch_vkops.compile(model, (x,))
    else:
        compiled = torch.compile(model, backend="vkops", fullgraph=True, dynamic=front_end == "dynamic")
    torch.testing.assert_close(seeded(compiled, x), expected, check_device=False)
