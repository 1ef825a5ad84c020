"""Moves the bytes of a dense tensor to or from a CPU tensor with the same layout."""

import torch

from torch_vkops import runtime
from torch_vkops.backend import planning, tensors


def _bytes_of(host: torch.Tensor) -> torch.Tensor:
    raw = torch.empty(0, dtype=torch.uint8, device="cpu")
    return raw.set_(host.untyped_storage(), host.storage_offset() * host.itemsize, (host.nbytes,), (1,))


# torch copies on several threads, which also spreads the page faults of a fresh result.
def upload(target: torch.Tensor, host: torch.Tensor) -> None:
    planning.refuse("it takes values from the host")
    raw = _bytes_of(host)

    def fill(memory: memoryview, start: int) -> None:
        torch.frombuffer(memory, dtype=torch.uint8).copy_(raw[start : start + len(memory)])

    context = runtime.context()
    with context.lock:
        context.staging.upload(*tensors.locate(target), len(raw), fill)


def download(host: torch.Tensor, source: torch.Tensor) -> None:
    planning.refuse("it reads values on the host")
    raw = _bytes_of(host)

    def drain(memory: memoryview, start: int) -> None:
        raw[start : start + len(memory)].copy_(torch.frombuffer(memory, dtype=torch.uint8))

    context = runtime.context()
    with context.lock:
        context.staging.download(*tensors.locate(source), len(raw), drain)
        context.faults.check()
