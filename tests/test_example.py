"""examples/resnet50.py."""

import re
import runpy

import isolation
import pytest
import torch

EXAMPLE = isolation.TESTS.parent / "examples" / "resnet50.py"
GEMM_SHADERS = ("gemm_plain", "gemm_pairs", "gemm_coopmat", "gemv", "few_rows")


@pytest.mark.pretrained
@pytest.mark.exhaustive
def test_pretrained_resnet50_gives_pytorchs_top_five():
    output = isolation.python(EXAMPLE, VKOPS_FALLBACK="error").stdout
    assert "cat" in output.splitlines()[1]
    assert "The top five are PyTorch's." in output
    assert "\n0 CPU fallbacks" in output
    calls = re.findall(r"^\| (\w+) +\| +(\d+) \|", output, re.MULTILINE)
    assert sum(int(count) for name, count in calls if name.startswith(GEMM_SHADERS)) == 54  # with the classifier


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.mark.parametrize("shape", [(30, 45, 3), (500, 300, 3)])
def test_any_photograph_becomes_a_normalized_square(example, shape):
    image = example["preprocess"](torch.full(shape, 255, dtype=torch.uint8).numpy())
    torch.testing.assert_close(image[0, 0], torch.full((224, 224), (1 - 0.485) / 0.229))
