"""Makes saving, loading, copying and pickling work for Vulkan storages.

torch's C++ code would access such a storage through its data pointer, or ask for its allocator. Neither works.
"""

import functools
import io
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import torch
from torch.utils.data._utils import collate

from torch_vkops.errors import VulkanError, warn
from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device


def _is_ours(storage: Any) -> bool:
    return (storage if isinstance(storage, torch.UntypedStorage) else internals.untyped(storage)).device.type == NAME


def _replace(owner: type, name: str, ours: Callable[..., Any]) -> None:
    """Patches a storage method so that it calls `ours` for Vulkan storages, and the original for others."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if _is_ours(storage) else stock)(storage, *args, **kwargs)

    setattr(owner, name, method)


def _empty(nbytes: int) -> torch.UntypedStorage:
    return tensors.empty((nbytes,), (1,), torch.uint8).untyped_storage()


def _tag(storage: Any) -> str | None:
    """Returns the location that `torch.save` records for a Vulkan storage.

    It is "vulkan:0" on the PrivateUse1 device too, so that checkpoints load wherever this package runs.
    """
    return "vulkan:0" if _is_ours(storage) else None


def _restore(storage: Any, location: str) -> Any:
    """Moves a storage that `torch.load` has read to the Vulkan device, if `location` names that device."""
    if location.partition(":")[0] not in ("vulkan", NAME):
        return None
    check_device(location)
    if isinstance(storage, torch.UntypedStorage):
        return _empty(storage.nbytes()).copy_(storage)
    moved = _restore(internals.untyped(storage), location)  # for `torch.package`
    return torch.TypedStorage(wrap_storage=moved, dtype=storage.dtype, _internal=True)


def _to(stock: Any, storage: Any, device: torch.device, non_blocking: bool) -> Any:
    """Implements `storage.to(device)`."""
    if device.type != NAME:
        return stock(storage, device, non_blocking)
    return storage if _is_ours(storage) else _restore(storage, str(device))


def _reduce(storage: Any) -> tuple[Any, ...]:
    """Pickles a storage as torch does, but in the zip format. The legacy format names storages by host address."""
    file = io.BytesIO()
    torch.save(storage, file)
    return torch.storage._load_from_bytes, (file.getvalue(),)


def _through_the_host(name: str) -> Callable[..., Any]:
    """Returns a version of an in-place storage method that runs on a CPU copy and uploads the result."""

    def method(storage: Any, *args: Any) -> Any:
        host = storage.cpu()
        getattr(host, name)(*args)
        return storage.copy_(host)

    return method


def _refuse_sharing(storage: Any, *args: Any) -> NoReturn:
    raise RuntimeError(
        f"processes cannot share a {DEVICE} tensor. Send tensor.cpu(), and move it in the other process."
    )


def _receive(storage: Any) -> Any:
    """Moves a storage from another process to the Vulkan device. If that fails, warns and leaves it on the CPU.

    Raising here would kill a pool's worker with its task unanswered, and the pool would hang.
    """
    try:
        return _restore(storage, NAME)
    except VulkanError as error:
        warn(f"A {DEVICE} tensor from another process arrives on the CPU: {error}")
        return storage


def _send(storage: Any) -> tuple[Any, ...]:
    """Pickles a storage for `multiprocessing`. A Vulkan storage is sent as a copy, except to a process being spawned.

    A queue drops what it cannot pickle, so refusing would hang its reader, such as a `DataLoader`. A new process's
    arguments are meant to be shared, and refusing those raises in the caller.
    """
    if _is_ours(storage) and get_spawning_popen() is None:
        return _receive, (storage.cpu(),)
    return torch.multiprocessing.reductions.reduce_storage(storage)


def _collate_on_the_device() -> None:
    """Makes `default_collate` stack Vulkan tensors on the device. In a worker it would use shared memory."""
    stock = collate.default_collate_fn_map[torch.Tensor]

    @functools.wraps(stock)
    def stack(batch: Any, **options: Any) -> torch.Tensor:
        return torch.stack(list(batch)) if tensors.is_ours(batch[0]) else stock(batch, **options)

    collate.default_collate_fn_map[torch.Tensor] = stack


def apply() -> None:
    ForkingPickler.register(torch.UntypedStorage, _send)
    _collate_on_the_device()
    replace_function(torch.storage, "_to", _to)
    torch.serialization.register_package(15, _tag, _restore)
    _replace(torch.TypedStorage, "__reduce__", _reduce)
    methods: dict[str, Callable[..., Any]] = {
        "__reduce__": _reduce,
        "clone": lambda storage: _empty(storage.nbytes()).copy_(storage),  # for deepcopy
        "new": lambda storage: _empty(0),
        "_byteswap": _through_the_host("_byteswap"),
        # These two serve the checkpoint format from before torch 1.6, in which many pretrained weights still come.
        "_set_from_file": _through_the_host("_set_from_file"),
        "_write_file": lambda storage, *args: storage.cpu()._write_file(*args),
        "_share_fd_cpu_": _refuse_sharing,
        "_share_filename_cpu_": _refuse_sharing,
    }
    for name, method in methods.items():
        _replace(torch.UntypedStorage, name, method)
