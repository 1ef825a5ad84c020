"""Lets YOLO run a PyTorch model with `device="vulkan"`. Ultralytics keeps that word as a string, for ncnn's models."""

import inspect
import math
from typing import Any

import torch

from torch_vkops.integrations.calls import names_our_device, rewrite_arguments
from torch_vkops.torch_device import internals, tensors


def _as_torch_device(given: dict[str, Any]) -> None:
    is_for_torch = isinstance(given["model"], torch.nn.Module) or str(given["model"]).endswith((".pt", ".torchscript"))
    if is_for_torch and names_our_device(given["device"]):
        given["device"] = torch.device(given["device"])


def _patch_backend(backends: Any) -> None:
    rewrite_arguments(backends.AutoBackend, "__init__", ["model", "device"], _as_torch_device)


def _without_time_limit(given: dict[str, Any]) -> None:
    """Past that limit, the rest of a batch gets no detections. A first call takes that long to create its pipelines."""
    if any(map(tensors.is_ours, internals.leaves(given["prediction"]))):
        given["max_time_img"] = math.inf


def _patch_suppression(nms: Any) -> None:
    if "max_time_img" in inspect.signature(nms.non_max_suppression).parameters:
        rewrite_arguments(nms, "non_max_suppression", ["prediction"], _without_time_limit)


PATCHES = {"ultralytics.nn.autobackend": _patch_backend, "ultralytics.utils.nms": _patch_suppression}
