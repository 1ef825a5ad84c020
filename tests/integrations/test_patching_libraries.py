"""When other libraries are patched. tests/libraries runs the libraries themselves."""

import isolation
import pytest

pytestmark = pytest.mark.no_device


def with_packages(folder, files, script):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return isolation.python("-c", f"import sys; sys.path.insert(0, {str(folder)!r})\n{script}").stdout.split()


@pytest.mark.parametrize("order", ["torch_vkops, kernels.layer.kernelize", "kernels.layer.kernelize, torch_vkops"])
def test_a_library_is_patched_whichever_is_imported_first(order, tmp_path):
    files = {"kernels/__init__.py": "", "kernels/layer/kernelize.py": "def _validate_device_type(name): return name"}
    script = f"""
import {order}
module = kernels.layer.kernelize
print(module._validate_device_type("vulkan"), module._validate_device_type("cuda"), type(module.__loader__).__name__)
"""
    assert with_packages(tmp_path, files, script) == ["None", "cuda", "SourceFileLoader"]


def test_a_library_that_has_changed_is_left_alone(tmp_path):
    files = {f"{name}/__init__.py": "" for name in ("safetensors", "transformers", "diffusers", "ultralytics")}
    files |= {
        "transformers/modeling_utils.py": "",
        "diffusers/pipelines/pipeline_utils.py": "SUPPORTED_DEVICE_MAP = ()",
    }
    files["ultralytics/nn/autobackend.py"] = "class AutoBackend:\n def __init__(self, weights, device): print(device)"
    script = """
import torch_vkops, safetensors, transformers.modeling_utils, diffusers.pipelines.pipeline_utils
from ultralytics.nn.autobackend import AutoBackend
AutoBackend("a.pt", "vulkan")
"""
    assert with_packages(tmp_path, files, script) == ["vulkan"]


def test_a_missing_library_is_still_missing():
    script = """
import importlib.util, sys, torch_vkops
sys.path[:] = []
print(importlib.util.find_spec("ultralytics"))
"""
    assert isolation.python("-c", script).stdout.split() == ["None"]
