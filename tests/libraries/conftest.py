"""Other libraries' usual calls give the CPU's results with no fallback. `scripts/test_libraries` runs these twice."""

import os
import tempfile

import pytest
import torch

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=tempfile.mkdtemp(prefix="yolo-"))


@pytest.fixture
def device():
    """What a program would call the device: "cuda" under `vkops run`."""
    return "cuda" if torch.device("cuda").type == "vulkan" else "vulkan"
