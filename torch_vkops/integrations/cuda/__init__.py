"""`replace_cuda`: gives our device to a program that asks for CUDA."""

import functools
import importlib

from torch_vkops.integrations import diffusers
from torch_vkops.integrations.cuda import arguments, features, loading, modules, refusals, tensor_types
from torch_vkops.integrations.importing import after_import


@functools.cache
def _replace() -> None:
    importlib.import_module("torch._dynamo")  # first, since its import rejects replacements of built-in functions
    arguments.apply()
    tensor_types.apply()
    loading.apply()
    modules.apply()
    features.apply()
    refusals.apply()
    after_import(diffusers.PIPELINES, functools.partial(diffusers.allow_device_map, name="cuda"))


def replace_cuda() -> None:
    """From now on, in this process, gives our device to whatever asks for CUDA or for `torch.accelerator`.

    Call it before importing other libraries, since many look for CUDA when they are imported. It cannot be undone.
    """
    _replace()
