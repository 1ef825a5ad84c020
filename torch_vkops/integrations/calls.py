"""Recognises and changes a library's calls that name our device."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import NAME


def names_our_device(device: Any) -> bool:
    """Whether torch takes this for our device. After `replace_cuda`, it takes "cuda" and 0 for it too."""
    if not isinstance(device, str | int | torch.device):
        return False
    try:
        return torch.device(device).type == NAME
    except RuntimeError:  # a library's own word, such as "disk"
        return False


def rewrite_arguments(
    owner: Any, name: str, needed: Collection[str], rewrite: Callable[[dict[str, Any]], None]
) -> None:
    """Lets `rewrite` edit a function's arguments, by name, in each call that passes all the `needed` ones."""
    signature = inspect.signature(getattr(owner, name))

    def call(stock: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError:  # the function reports this better
            return stock(*args, **kwargs)
        if given.arguments.keys() >= set(needed):
            rewrite(given.arguments)
        return stock(*given.args, **given.kwargs)

    replace_function(owner, name, call)


def skip_warmup(owner: Any, name: str) -> None:
    """Keeps a Hugging Face loader from allocating a whole model as one tensor, to warm up CUDA's allocator.

    Many drivers allow only 2 or 4 GiB in one allocation.
    """

    def without_our_device(given: dict[str, Any]) -> None:
        places = given["expanded_device_map"].items()
        given["expanded_device_map"] = {key: device for key, device in places if not names_our_device(device)}

    rewrite_arguments(owner, name, ["expanded_device_map"], without_our_device)
