"""PyTorch's reductions on the device, against the CPU."""

import math

import pytest
import torch
from support import DEVICE, guarded, label, random, shaders
from torch.utils._pytree import tree_leaves

from ops.oracles import assert_rounded, assert_rounded_once, check_function
from ops.test_plans import DEVICES, assert_fits
from torch_vkops.ops.reduce.reduce import reduce, reduce_pair

NAN, INF = math.nan, math.inf
SPECIAL = torch.tensor(
    [
        [1.0, NAN, 3.0, NAN, INF],
        [2.0, INF, -1.0, INF, 0.0],
        [-INF, -INF, -INF, -INF, -INF],
        [-0.0, 0.0, -0.0, 0.0, 0.0],
        [-INF, 2.0, 2.0, -3.0, INF],
    ]
)


def check(function, input):
    results = check_function(function, function, input, judge=assert_rounded_once)
    assert [part.dtype for part in tree_leaves(results)] == [part.dtype for part in tree_leaves(function(input))]
    return results


FORMS = {
    "mean": lambda x: (x.mean(), x.mean((0, -1), keepdim=True), x.mean(())),
    "extremes": lambda x: (x.max(), x.min(), x.amax((0, 2)), x.aminmax(dim=1, keepdim=True)),
    "indices": lambda x: (x.max(1), x.min(-1, keepdim=True), x.argmax(), x.argmin(keepdim=True)),
    "spread": lambda x: (x.var(), x.std(1, unbiased=False), torch.var_mean(x, 1, correction=2), torch.std_mean(x)),
    "norms": lambda x: (x.norm(), torch.ops.aten.norm(x, None, [1]), torch.linalg.vector_norm(x, 1, (0, 2))),
    "counts": lambda x: (x.any(), x.all(1), x.any(()), x.count_nonzero(), x.count_nonzero((0, 2))),
    "others": lambda x: (x.prod(1), x.logsumexp((0, 2))),
}


@pytest.mark.parametrize("name", FORMS)
def test_argument_forms_on_a_permuted_view(name):
    check(FORMS[name], random(4, 3, 5).permute(2, 0, 1))


def test_scalars():
    check(lambda x: (x.mean(0), x.max(-1), x.var(correction=0), x.norm(), x.all(), x.logsumexp(0)), torch.tensor(-2.5))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_no_terms():
    check(lambda x: (x.prod(1), x.any(1), x.all(1), x.norm(dim=1), x.logsumexp(1), torch.var_mean(x, 1)), random(3, 0))


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_no_degrees_of_freedom():
    check(lambda x: x.var(1, correction=3), torch.tensor([[1.0, 2.0], [3.0, 3.0]]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.max(1), x.min(1), x.aminmax(dim=1)),
        lambda x: (x.mean(1), x.prod(1), x.logsumexp(1), x.var(1)),
        lambda x: [torch.linalg.vector_norm(x, power, 1) for power in (0, 2, 3, -2.5, INF, -INF)],
        lambda x: (x.any(1), x.all(1)),
    ],
    ids=["extremes", "arithmetic", "norms", "counts"],
)
def test_nan_and_infinities(function):
    check(function, SPECIAL)


def test_extremes_keep_every_bit():
    x = torch.tensor([[-0.0, 0.0, -1.0, -1.0, -1.0], [0.0, -0.0, -1.0, -1.0, -1.0], [1e-45, 4e-45, 0.0, 3e-45, -1.0]])
    values, _ = check(lambda x: x.max(1), x)
    assert torch.equal(values.view(torch.int32), x.max(1).values.view(torch.int32))


def test_int64_is_exact():
    low, high = -(2**63), 2**63 - 1
    x = torch.tensor([[low, low, low], [high, high, high], [2**53, 2**53 + 1, 2**31], [-1, 2**31, 2**31 - 1]])
    check(lambda x: (x.max(1), x.min(1), x.prod(1)), x)


def test_any_of_bytes_gives_bytes():
    check(lambda x: (x.any(1), x.all(1)), torch.tensor([[0, 0], [0, 200], [2, 4]], dtype=torch.uint8))


def test_the_first_nan_wins_across_passes():
    x = random(300007)
    x[[123456, 299999]] = NAN
    assert check(torch.argmin, x) == 123456


def test_a_given_dtype():
    x = torch.arange(-6, 9).view(3, 5)
    assert_rounded(x.to(DEVICE).mean(1, dtype=torch.float32), x.double().mean(1))
    assert_rounded(x.to(DEVICE).logsumexp(1), x.double().logsumexp(1))
    assert x.to(DEVICE).prod(1, dtype=torch.bool).tolist() == [True, False, True]


def test_means_of_equal_numbers():
    assert torch.full((1, 3, 200, 200), 3.0, dtype=torch.float16, device=DEVICE).mean().item() == 3
    assert torch.ones(49, device=DEVICE).mean().item() == 1
    assert torch.full((10**6,), 0.1, device=DEVICE).mean().item() == pytest.approx(0.1, rel=1e-6)


@pytest.mark.parametrize("shape", [(37, 4), (300007,)], ids=str)
def test_variance_of_numbers_far_from_zero(shape):
    check(lambda x: torch.var_mean(x, 0), random(*shape) + 1e6)


def test_out_forms():
    x = random(4, 3, 5)
    on_device, indices = x.to(DEVICE), torch.empty(0, dtype=torch.int64, device=DEVICE)
    with guarded():
        values = torch.empty(5, 4, device=DEVICE).t()
        torch.max(on_device, 1, out=(values, indices))
        torch.testing.assert_close((values.cpu(), indices.cpu()), tuple(x.max(1)))
        assert torch.mean(on_device, 1, out=values) is values
        torch.testing.assert_close(values.cpu(), x.mean(1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean((1, -2)),
        lambda x: x.amax(3),
        lambda x: x.long().mean(),
        lambda x: x.long().var(),
        lambda x: x.bool().argmax(),
        lambda x: x[:0].max(),
        lambda x: x[:0].argmin(0),
        lambda x: torch.linalg.vector_norm(x[:0], INF),
        lambda x: torch.linalg.vector_norm(x, dtype=torch.float16),
    ],
)
def test_refuses_as_the_cpu_does(function):
    x = random(4, 3, 5)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(x)
    with pytest.raises(expected.type) as raised:
        function(x.to(DEVICE))
    assert str(raised.value) == str(expected.value)


def test_global_pooling_launches_nothing_else():
    x = random(3, 24, 7, 7, dtype=torch.float16).to(DEVICE, memory_format=torch.channels_last)
    with shaders() as names:
        x.mean((2, 3), keepdim=True)
    assert names == ["reduce"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=label)
@pytest.mark.parametrize("shape", [(64, 2048, 7, 7), (1, 1280, 7, 7), (64, 96, 56, 56), (1, 96, 56, 56)], ids=str)
def test_global_pooling_is_one_launch_on_a_large_device(shape, layout):
    x = torch.empty(shape, dtype=torch.float16, device="meta", memory_format=layout)
    (plan,) = reduce.plans([x, "mean", [2, 3], True, x.dtype, 0.0], DEVICES["large"])
    assert len(plan.launches) == 1


@pytest.mark.parametrize("limits", DEVICES.values(), ids=DEVICES)
@pytest.mark.parametrize(("shape", "dim"), [((2**31 - 1,), 0), ((2, 2**30 - 1), 0), ((2**29, 3), 1)], ids=str)
def test_the_largest_plans_fit(shape, dim, limits):
    x = torch.empty(shape, device="meta")
    (plan,) = reduce_pair.plans([x, "max", [dim], False, x.dtype, 0.0], limits)
    assert_fits(plan, limits, 1, 2)
