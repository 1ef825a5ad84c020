"""Notices when the weights that constants were computed from have changed."""

import ctypes
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.backend import tensors, tracing
from torch_vkops.backend.registration import DEVICE
from torch_vkops.compiler.constants import Store
from torch_vkops.kernels.operand import extent

_SAMPLE_BYTES = 64
_version_of = operator.attrgetter("version")


def _samples(tensor: torch.Tensor) -> list[Any]:
    """Windows on the start, the middle and the end of a CPU tensor. They do not keep it alive.

    A buffer that was made in inference mode has no count of writes, so it is compared whole.
    """
    nbytes = extent(tensor.shape, tensor.stride()) * tensor.itemsize
    if nbytes <= 3 * _SAMPLE_BYTES or (tensor.is_inference() and not isinstance(tensor, torch.nn.Parameter)):
        return [(ctypes.c_char * nbytes).from_address(tensor.data_ptr())] if nbytes else []
    starts = (0, nbytes // 2, nbytes - _SAMPLE_BYTES)
    return [(ctypes.c_char * _SAMPLE_BYTES).from_address(tensor.data_ptr() + start) for start in starts]


def detached(weight: torch.Tensor, on_cpu: bool) -> torch.Tensor:
    """The result shares a weight's memory if that is on the device, but never keeps its storage alive."""
    if not tensors.is_ours(weight):
        return weight.detach().to(DEVICE if on_cpu else "cpu", copy=True)
    storage = tensors.new_storage(tensors.locate(weight)[0], weight.untyped_storage().nbytes())
    return tensors.view_of(storage, weight.shape, weight.stride(), weight.dtype, int(weight.storage_offset()))


class Weights:
    """One state of the weights at certain addresses. `on_death` is called when one of their storages is freed.

    A device buffer counts every write. A CPU tensor counts only those through itself and its views, so samples of
    its bytes are compared too, which shows a change to the whole of it through `.data` or NumPy.
    """

    def __init__(self, weights: Sequence[torch.Tensor], on_death: Callable[[], None]) -> None:
        self.store = Store()
        self._watchers = [weakref.ref(weight.untyped_storage(), lambda _: on_death()) for weight in weights]
        self._buffers = [tensors.locate(weight)[0] for weight in weights if tensors.is_ours(weight)]
        self._on_cpu = [index for index, weight in enumerate(weights) if weight.is_cpu]
        self._samples = [sample for index in self._on_cpu for sample in _samples(weights[index])]
        self._stamp = self._now(weights)

    def _now(self, weights: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        versions = [tracing.version(weights[index]) for index in self._on_cpu]
        return list(map(_version_of, self._buffers)), versions, b"".join(self._samples)

    def unchanged(self, weights: Sequence[torch.Tensor]) -> bool:
        """`weights` must be at the same addresses as before."""
        return self._now(weights) == self._stamp
