"""Lets YOLO run a PyTorch model with `device="vulkan"`. Ultralytics keeps that word as a string, for ncnn's models."""

from typing import Any

import torch

from torch_vkops.integrations.calls import names_our_device, rewrite_arguments


def _as_torch_device(given: dict[str, Any]) -> None:
    is_for_torch = isinstance(given["model"], torch.nn.Module) or str(given["model"]).endswith((".pt", ".torchscript"))
    if is_for_torch and names_our_device(given["device"]):
        given["device"] = torch.device(given["device"])


def _patch(backends: Any) -> None:
    rewrite_arguments(backends.AutoBackend, "__init__", ["model", "device"], _as_torch_device)


PATCHES = {"ultralytics.nn.autobackend": _patch}
