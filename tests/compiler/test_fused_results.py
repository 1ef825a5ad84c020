"""The result of a fused operator has memory of its own, and a wrapper subclass has the sizes of each call."""

import pytest
import torch
from front_ends import assert_close, dynamo, launches
from support import DEVICE
from test_decoder import rotated
from test_passes import Module
from torch import nn
from torch.utils._pytree import tree_map_only


def normed(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def test_a_write_to_one_of_two_equal_norms_leaves_the_other():
    def forward(self, x):
        first, second = normed(x), normed(x)
        first[..., 0] = 0
        return first + second

    assert "normalize" in launches(Module(forward), torch.randn(2, 3, 8))


@pytest.mark.parametrize("function", [normed, lambda x: rotated(x, x[0, :, :1], x[0, :, 1:2])], ids=["norm", "rotary"])
def test_a_write_to_a_result_of_the_weights_alone_is_not_kept(function):
    def forward(self, x):
        result = function(self.learned)
        result[:, 0] += x
        return result * 2

    launches(Module(forward, learned=nn.Parameter(torch.randn(1, 2, 4, 8))), torch.randn(4, 8))


def test_returned_layers_of_one_row_share_no_storage():
    def forward(self, x):
        return self.first(x).relu(), self.second(x).relu()

    model = Module(forward, first=nn.Linear(8, 8), second=nn.Linear(8, 8)).to(DEVICE)
    first, second = dynamo(model, ())(torch.randn(1, 1, 8).to(DEVICE))
    assert first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()


def test_keys_and_values_may_go_to_one_cache():
    def forward(self, x, places):
        cache, values, angles = x.new_zeros(1, 2, 6, 8), x * 4, x[0, 0].cos()
        queries, keys = rotated(x * 2, angles, angles), rotated(x * 3, angles, angles)
        return queries, cache.index_copy_(2, places, keys).index_copy_(2, places, values)

    assert "rotary" in launches(Module(forward), torch.randn(1, 2, 4, 8), torch.tensor([1, 2, 4, 5]))


class Boxed(torch.Tensor):
    """Takes its sizes from the caller of `__tensor_unflatten__`, and computes a mean from them."""

    def __new__(cls, inner, shape, strides):
        return torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner, shape, strides):
        self.inner = inner

    def __repr__(self):
        return "Boxed"

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, strides):
        return Boxed(parts["inner"], shape, strides)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mean.default:
            return args[0].inner.sum() / args[0].numel()
        result = function(*tree_map_only(cls, lambda boxed: boxed.inner, args), **kwargs or {})
        return Boxed(result, result.shape, result.stride())


def test_a_wrapper_whose_size_changes():
    compiled = dynamo(lambda x: (x.mean(), x * 2), ())
    for rows in (2, 3, 5):
        x = torch.randn(rows, 4)
        mean, doubled = compiled(Boxed(x.to(DEVICE), x.shape, x.stride()))
        assert_close((mean, doubled.inner), (x.mean(), x * 2))
        assert str(doubled.shape) == str(x.shape)  # a symbol could compare equal
