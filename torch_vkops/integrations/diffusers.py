"""Lets diffusers take our device as a pipeline's `device_map`, and load large models onto it."""

from typing import Any

import torch

from torch_vkops.integrations.calls import skip_warmup
from torch_vkops.torch_device.registration import NAME

PIPELINES = "diffusers.pipelines.pipeline_utils"


def allow_device_map(pipelines: Any, name: str = NAME) -> None:
    if isinstance(allowed := getattr(pipelines, "SUPPORTED_DEVICE_MAP", None), list) and name not in allowed:
        allowed.append(name)


def _skip_warmup(loading: Any) -> None:
    skip_warmup(loading, "_caching_allocator_warmup")


def _avoid_float64(utilities: Any) -> None:
    """Makes models such as Flux compute their rotary embeddings in fp32, as they do on Apple's GPUs."""
    lacking = utilities._DTYPE_UNSUPPORTED_DEVICES
    lacking[torch.float64] = {*lacking.get(torch.float64, ()), NAME}


PATCHES = {
    PIPELINES: allow_device_map,
    "diffusers.loaders.single_file_model": _skip_warmup,
    "diffusers.models.modeling_utils": _skip_warmup,
    "diffusers.utils.torch_utils": _avoid_float64,
}
