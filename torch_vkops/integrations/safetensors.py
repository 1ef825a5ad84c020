"""Lets `safe_open`, and so `load_file` and `load_model`, take our device. They read to the CPU, a tensor at a time."""

from types import ModuleType
from typing import Any

from torch_vkops.integrations.calls import names_our_device
from torch_vkops.torch_device.patches.replacing import replace_constructor


class _Uploading:
    """Stands in for an open file or a slice of one, and moves the tensors that it gives to `device`."""

    def __init__(self, source: Any, device: Any) -> None:
        self._source, self._device = source, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    def __enter__(self) -> "_Uploading":
        self._source.__enter__()
        return self

    def __exit__(self, *error: Any) -> Any:
        return self._source.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._source[index].to(self._device)

    def get_slice(self, name: str) -> "_Uploading":
        return _Uploading(self._source.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._source.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._source.offset_keys()}


def _open(stock: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("filename", "framework", "device"), args, strict=False)) | kwargs
    if given.get("framework") not in ("pt", "torch", "pytorch") or not names_our_device(given.get("device")):
        return stock(*args, **kwargs)
    return _Uploading(stock(**given | {"device": "cpu"}), given["device"])


def _patch(safetensors: ModuleType) -> None:
    if isinstance(safetensors.safe_open, type):
        replace_constructor(safetensors.safe_open, _open)


PATCHES = {"safetensors": _patch}
