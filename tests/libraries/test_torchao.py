"""torchao's int8 weight-only models."""

import copy
import gc

import pytest
import torch
from support import DEVICE, shaders
from torch import nn
from torchao import quantization as ao

import torch_vkops

WAYS = {
    "eager": lambda model, x: model,
    "dynamo": lambda model, x: torch.compile(model, backend="vkops"),
    "dynamic": lambda model, x: torch.compile(model, backend="vkops", dynamic=True),
    "frozen": lambda model, x: torch_vkops.compile(model, (x,)),
}
GRANULARITIES = {"rows": ao.PerRow(), "groups": ao.PerGroup(32), "tensor": ao.PerTensor()}
WIDTH = 256


def quantized(granularity, dtype=torch.float32):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH, bias=False)).eval().to(dtype)
    ao.quantize_(model, ao.Int8WeightOnlyConfig(granularity=granularity, set_inductor_config=False))
    return model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("granularity", GRANULARITIES)
@torch.no_grad()
def test_the_weights_are_never_expanded(granularity, way, device):
    torch.compiler.reset()
    model, x = quantized(GRANULARITIES[granularity]), torch.randn(2, 3, WIDTH)
    moved = copy.deepcopy(model).to(device)
    gc.collect()
    torch.vulkan.reset_peak_memory_stats()
    before = torch.vulkan.memory_allocated()
    run = WAYS[way](moved, x.to(device))
    torch.testing.assert_close(run(x.to(device)).cpu(), model(x))
    assert torch.vulkan.max_memory_allocated() - before < WIDTH * WIDTH * (4 if way == "frozen" else 2)


@pytest.mark.parametrize("way", ["dynamo", "frozen"])
@pytest.mark.parametrize("granularity", ["rows", "groups"])
@torch.no_grad()
def test_a_model_on_the_cpu(granularity, way):
    model, x = quantized(GRANULARITIES[granularity]), torch.randn(3, WIDTH)
    run = WAYS[way](model, x)
    with shaders() as names:
        torch.testing.assert_close(run(x), model(x))
    assert names


@torch.no_grad()
def test_zero_points_and_fp16():
    layer, x = nn.Linear(64, 8).half(), torch.randn(3, 64).half()
    weight = ao.Int8Tensor.from_hp(layer.weight + 0.1, ao.PerGroup(16), ao.MappingType.ASYMMETRIC)
    layer.weight = nn.Parameter(weight, requires_grad=False)
    expected = layer(x)
    torch.testing.assert_close(layer.to(DEVICE)(x.to(DEVICE)).cpu(), expected, rtol=5e-3, atol=5e-3)
