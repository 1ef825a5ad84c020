"""examples/resnet50.py."""

import re
import runpy

import isolation
import pytest
import torch

import torch_vkops

EXAMPLE = isolation.TESTS.parent / "examples" / "resnet50.py"
PRODUCT_SHADERS = ("gemm_plain", "gemm_coopmat", "gemv")


def test_pretrained_resnet50_gives_pytorchs_top_five():
    """Downloads the model."""
    output = isolation.python(EXAMPLE, VKOPS_FALLBACK="error").stdout
    assert "cat" in output.splitlines()[1]
    assert "The top five are PyTorch's." in output
    assert "53 convolutions, 0 CPU fallbacks" in output
    calls = re.findall(r"^\| (\w+) +\| +(\d+) \|", output, re.MULTILINE)
    assert sum(int(count) for name, count in calls if name.startswith(PRODUCT_SHADERS)) == 53


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@torch.no_grad()
def test_every_convolution_of_a_small_random_resnet_runs_a_shader(example):
    model_class = example["ResNetForImageClassification"]
    model = model_class(model_class.config_class(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])).eval()
    image = torch.randn(2, 3, 33, 40)
    expected = model(image).logits
    assert example["convert"](model) == 12
    with torch_vkops.profile() as profile:
        torch.testing.assert_close(model(image).logits, expected, rtol=1e-4, atol=1e-5)
    assert sum(kernel.name.startswith(PRODUCT_SHADERS) for kernel in profile.kernels) == 12


@pytest.mark.parametrize("shape", [(30, 45, 3), (500, 300, 3)])
def test_any_photograph_becomes_a_normalized_square(example, shape):
    image = example["preprocess"](torch.full(shape, 255, dtype=torch.uint8).numpy())
    torch.testing.assert_close(image[0, 0], torch.full((224, 224), (1 - 0.485) / 0.229))
