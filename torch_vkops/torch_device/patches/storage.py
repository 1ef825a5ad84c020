"""Saving, loading and copying. torch's C++ code would reach a storage by its address, or ask it for an allocator."""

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
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device


def _is_ours(storage: Any) -> bool:
    return (storage if isinstance(storage, torch.UntypedStorage) else internals.untyped(storage)).device.type == NAME


def _replace(owner: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def method(storage: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if _is_ours(storage) else stock)(storage, *args, **kwargs)

    setattr(owner, name, method)


def _empty(nbytes: int) -> torch.UntypedStorage:
    return tensors.empty((nbytes,), (1,), torch.uint8).untyped_storage()


def _tag(storage: Any) -> str | None:
    """Checkpoints say "vulkan:0" on the stand-by too, so that they open wherever this package runs."""
    return "vulkan:0" if _is_ours(storage) else None


def _restore(storage: Any, location: str) -> Any:
    if location.partition(":")[0] not in ("vulkan", NAME):
        return None
    check_device(location)
    if isinstance(storage, torch.UntypedStorage):
        return _empty(storage.nbytes()).copy_(storage)
    moved = _restore(internals.untyped(storage), location)  # for `torch.package`
    return torch.TypedStorage(wrap_storage=moved, dtype=storage.dtype, _internal=True)


def _reduce(storage: Any) -> tuple[Any, ...]:
    """As torch's, in the zip format. The older one names each storage by a host address."""
    file = io.BytesIO()
    torch.save(storage, file)
    return torch.storage._load_from_bytes, (file.getvalue(),)


def _through_the_host(name: str) -> Callable[..., Any]:
    """For a method that overwrites its storage."""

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
    """An error here would end a pool's worker with its task unanswered, and the pool would wait for ever."""
    try:
        return _restore(storage, NAME)
    except VulkanError as error:
        warn(f"A {DEVICE} tensor from another process arrives on the CPU: {error}")
        return storage


def _send(storage: Any) -> tuple[Any, ...]:
    """A queue gets a copy: it drops what it cannot pickle, and its reader, such as a `DataLoader`, waits for ever.

    A new process's arguments are meant to be shared, and refusing them raises in the caller.
    """
    if _is_ours(storage) and get_spawning_popen() is None:
        return _receive, (storage.cpu(),)
    return torch.multiprocessing.reductions.reduce_storage(storage)


def _collate_on_the_device() -> None:
    stock = collate.default_collate_fn_map[torch.Tensor]

    @functools.wraps(stock)
    def stack(batch: Any, **options: Any) -> torch.Tensor:  # in a worker, torch's stacks into shared memory
        return torch.stack(list(batch)) if tensors.is_ours(batch[0]) else stock(batch, **options)

    collate.default_collate_fn_map[torch.Tensor] = stack


def _explain_torchscript(name: str) -> None:
    """TorchScript saves our tensors, but its loader has a fixed list of devices."""
    stock = getattr(torch._C, name)

    @functools.wraps(stock)
    def load(*args: Any, **kwargs: Any) -> Any:
        try:
            return stock(*args, **kwargs)
        except RuntimeError as error:
            if "however got VULKAN" not in str(error):
                raise
            advice = f'torch.jit.load(file, map_location="cpu").to("{NAME}")'
            raise RuntimeError(f"torch.jit.load cannot put tensors on {NAME}. Use {advice}.") from None

    setattr(torch._C, name, load)


def apply() -> None:
    ForkingPickler.register(torch.UntypedStorage, _send)
    _collate_on_the_device()
    _explain_torchscript("import_ir_module")
    _explain_torchscript("import_ir_module_from_buffer")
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
