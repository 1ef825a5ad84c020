"""Both ways into the compiler, with one interface."""

import copy

import pytest
import torch
from support import DEVICE, label
from torch.utils._pytree import tree_map_only

import torch_vkops


def dynamo(model, args, kwargs=None, **settings):
    torch.compiler.reset()
    return torch.compile(model, backend="vkops", **settings)


both = pytest.mark.parametrize("compiler", [dynamo, torch_vkops.compile], ids=["dynamo", "frozen"])
places = pytest.mark.parametrize("device", [DEVICE, torch.device("cpu")], ids=label)


def to(device, values):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device, copy=True), values)


def randomised(model):
    """In eval mode, with batch norm that does something."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                    if tensor is not None:
                        tensor.uniform_(0.5, 1.5)
    return model.eval()


def assert_close(actual, expected):
    torch.testing.assert_close(to("cpu", actual), to("cpu", expected), rtol=1e-4, atol=1e-5)


def launches(model, *args, compiler=dynamo, device=DEVICE, **settings):
    """Checks a compiled copy of a CPU model against it, and returns the shaders that one call launches."""
    expected = model(*to("cpu", args))
    moved = copy.deepcopy(model).to(device) if isinstance(model, torch.nn.Module) else model
    compiled = compiler(moved, to(device, args), **settings)
    compiled(*to(device, args))
    inputs = to(device, args)
    with torch_vkops.profile() as profile:
        profiled = compiled(*inputs)
    assert_close(profiled, expected)
    torch.testing.assert_close(to("cpu", compiled(*to(device, args))), to("cpu", profiled), rtol=0, atol=0)
    return [kernel.name.rstrip("_0123456789") for kernel in profile.kernels]
