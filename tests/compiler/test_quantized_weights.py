"""Weights that a model keeps small stay small: int8 that it casts by hand, and tensor subclasses that wrap it."""

import gc
import random

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, places
from support import DEVICE, first_and_exhaustive, shaders
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing

import torch_vkops
from torch_vkops.compiler import passes

aten = torch.ops.aten


class Scaled(nn.Module):
    """Holds int8 levels and their scales, which `formula` applies to an input."""

    def __init__(self, formula, levels, scales, n):
        super().__init__()
        self.formula = formula
        self.register_buffer("q", torch.randint(-128, 128, levels, dtype=torch.int8))
        self.register_buffer("s", torch.rand(scales) / 512)
        self.register_buffer("b", torch.randn(n))

    def forward(self, x):
        return self.formula(x, self.q, self.s, self.b)


def forms(n, groups, size):
    """Gives each way to write the product, with the shapes of its levels and its scales."""
    k = groups * size
    return [
        (lambda x, q, s, b: F.linear(x, q.to(x.dtype) * s, b).relu(), (n, k), (n, 1)),
        (lambda x, q, s, b: F.linear(x, (q.view(n, groups, size) * s).view(n, k), b), (n, k), (n, groups, 1)),
        (lambda x, q, s, b: x @ q.t().to(x.dtype) * s, (n, k), (n,)),
        (lambda x, q, s, b: x @ (s * q.float()), (k, n), (n,)),
        (lambda x, q, s, b: x @ (q.t().float() * s), (n, k), (1, n)),
        (lambda x, q, s, b: x @ q.float().mul_(s).T, (n, k), ()),
        (lambda x, q, s, b: F.linear(x, q.float() * 0.002), (n, k), ()),
        (lambda x, q, s, b: F.linear(x, (q.float().view(-1, size) * s).view(n, k)), (n, k), (n * groups, 1)),
        (lambda x, q, s, b: F.linear(x, (q.float() * s).flatten(1)), (n, groups, size), (n, 1, 1)),
    ]


@pytest.fixture
def graphs(monkeypatch):
    """Gives a list of the graphs that have been through the passes."""
    found, run = [], passes.run
    monkeypatch.setattr(passes, "run", lambda graph, skip: (run(graph, skip), found.append(graph)))
    return found


def is_quantized(graph):
    return any("quantized_linear" in str(node.target) for node in graph.nodes)


@pytest.mark.property
@pytest.mark.parametrize("example", first_and_exhaustive(range(18), 4))
def test_a_product_by_cast_weights_reads_them_as_int8(example, seed, graphs):
    dice = random.Random(f"{seed} {example}")
    n, groups, size = dice.choice([6, 24]), dice.choice([2, 3]), dice.choice([3, 8])
    model = Scaled(*forms(n, groups, size)[example % 9], n)
    x = torch.randn(*dice.choice([(1,), (2, 3), (20,)]), groups * size)
    launches(model, x, compiler=(dynamo, torch_vkops.compile)[example % 2])
    assert is_quantized(graphs[-1])


@pytest.mark.parametrize(
    ("formula", "scales"),
    [
        (lambda x, q, s, b: F.linear(x, q.float() * s), (8,)),
        (lambda x, q, s, b: x @ (q.float() * s), (8, 1)),
        (lambda x, q, s, b: F.linear(x, (q.float() * s, q.neg_())[0]), (8, 1)),
    ],
    ids=["by input", "by input, transposed", "written"],
)
def test_other_products_are_left_and_explained(formula, scales, graphs):
    model, x = Scaled(formula, (8, 8), scales, 8), torch.randn(1, 8)
    moved = Scaled(formula, (8, 8), scales, 8).to(DEVICE)
    moved.load_state_dict(model.state_dict())
    assert_close(dynamo(moved, ())(x.to(DEVICE)), model(x))
    assert not is_quantized(graphs[-1]) and any("int8 weights are expanded" in note for note in graphs[-1].notes)


def test_the_rows_may_be_dynamic_and_the_weights_may_change(graphs):
    model = Scaled(*forms(6, 2, 8)[0], 6).to(DEVICE)
    compiled = dynamo(model, (), dynamic=True)
    for rows in (2, 3, 3):
        x = torch.randn(rows, 16)
        assert_close(compiled(x.to(DEVICE)), model.formula(x, model.q.cpu(), model.s.cpu(), model.b.cpu()))
        model.q.copy_(model.q.cpu().flip(0))
    assert len(graphs) == 1 and is_quantized(graphs[0])


@pytest.mark.parametrize(
    "formula",
    [lambda x, q, s, b: F.linear(x, q.float() * s), lambda x, q, s, b: F.linear(x, (q.float() - 3) * s)],
    ids=["recognised", "with a zero point"],
)
def test_no_expanded_copy_of_each_layer_is_kept(formula):
    model = nn.Sequential(*(Scaled(formula, (128, 128), (128, 1), 128) for _ in range(16)))
    expected = model(x := torch.randn(1, 128) / 8)
    compiled = dynamo(model.to(DEVICE), ())
    gc.collect()
    before = torch.vulkan.memory_allocated()
    torch.testing.assert_close(compiled(x.to(DEVICE)).cpu(), expected, rtol=1e-3, atol=1e-3)
    assert torch.vulkan.memory_allocated() - before < 8 * 128 * 128 * 4  # the arena holds a few at a time


@pytest.mark.parametrize(
    ("formula", "folded"),
    [
        (lambda x, q, s, b: x * torch.outer(b, b), False),
        (lambda x, q, s, b: x * torch.outer(b, b).sum(0), True),
        (lambda x, q, s, b: x * torch.outer(b[:8], b[:8]), True),
        (lambda x, q, s, b: x * b.exp().expand(1024, 1024), True),
    ],
    ids=["large", "a large step", "small", "a large view"],
)
def test_only_a_large_result_is_left_unfolded(formula, folded, graphs):
    launches(Scaled(formula, (), (), 1024), torch.randn(1))
    assert bool(graphs[-1].unfolded) != folded


class Wrapper(torch.Tensor):
    """A quantized matrix, built as torchao builds its own."""

    def __new__(cls, q, s):
        return torch.Tensor._make_wrapper_subclass(cls, q.shape, dtype=s.dtype, device=q.device)

    def __init__(self, q, s):
        self.q, self.s = q, s

    def __repr__(self):
        return "Wrapper"

    def __tensor_flatten__(self):
        return ["q", "s"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Wrapper(parts["q"], parts["s"])

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].q.to(args[0].dtype) * args[1].s, *args[2:])
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        q, s = args[0].q, args[0].s
        if function is aten.embedding.default:
            return q[args[1]] * s[args[1]]
        assert function in (aten.detach.default, aten.clone.default), function
        return return_and_correct_aliasing(function, args, kwargs or {}, Wrapper(function(q), function(s)))


def wrapped(device):
    """Gives an embedding and a linear layer that share a wrapped weight."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 16), nn.Linear(16, 6)).to(device)
    weight = Wrapper(torch.randint(-128, 128, (6, 16), dtype=torch.int8).to(device), torch.rand(6, 1).to(device) / 128)
    model[0].weight = model[1].weight = nn.Parameter(weight, requires_grad=False)
    return model


@both
@places
def test_a_wrapper_subclass_is_compiled_through_its_inner_tensors(compiler, device, graphs):
    model, ids, reference = wrapped(device), torch.tensor([4, 1]), wrapped("cpu")
    compiled = compiler(model, (ids.to(device),))
    assert_close(compiled(ids.to(device)), reference(ids))
    model[1].weight.s.mul_(2)
    if compiler is dynamo:
        reference[1].weight.s.mul_(2)
    with shaders() as names:
        actual = compiled(ids.to(device))
    assert_close(actual, reference(ids))
    assert names and is_quantized(graphs[-1])


def test_a_wrapper_may_be_an_argument_and_a_result():
    weight, x = wrapped(DEVICE)[1].weight.detach(), torch.randn(2, 16)
    product, copy = dynamo(lambda x, weight: (F.linear(x, weight), weight.clone()), ())(x.to(DEVICE), weight)
    assert_close(product, F.linear(x, wrapped("cpu")[1].weight))
    assert type(copy) is Wrapper and torch.equal(copy.q.cpu(), weight.q.cpu()) and copy.q is not weight.q
