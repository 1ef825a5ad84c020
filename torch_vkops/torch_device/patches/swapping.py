"""Lets us watch tensor objects through weak references, which `torch.utils.swap_tensors` would otherwise refuse."""

import types
import weakref

import torch

from torch_vkops.torch_device import tensors


class TensorWatch(weakref.ref):
    """A weak reference whose callback also runs when its tensor is about to swap contents with another."""

    __slots__ = ()


def _other_references(tensor: torch.Tensor) -> list[weakref.ref]:
    """Notifies the watches of a tensor that is being swapped, and returns its other weak references."""
    references = weakref.getweakrefs(tensor)
    for reference in references:
        if type(reference) is TensorWatch:
            reference.__callback__(reference)
            tensors.notify_watchers(tensor.untyped_storage())  # the other tensor may be another view of this memory
    return [reference for reference in references if type(reference) is not TensorWatch]


def apply() -> None:
    """Replaces the module that `swap_tensors` uses, since a program may already have imported the function."""
    vars(torch.utils)["weakref"] = types.SimpleNamespace(**vars(weakref) | {"getweakrefs": _other_references})
