"""Lets `torch.jit.load` put a module on the Vulkan device. Its loader has a fixed list of device types."""

import functools
import io
import pickletools
import zipfile
from typing import Any

import torch

from torch_vkops.torch_device import internals, tensors
from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device

_C: Any = torch._C
LOADERS = ("import_ir_module", "import_ir_module_from_buffer")


def saved_words(source: str | bytes, *pickles: str) -> set[str]:
    """Returns the strings in some pickles of a saved module, which include its tensors' devices."""
    try:
        with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
            data = [archive.read(name) for name in archive.namelist() if name.partition("/")[2] in pickles]
        return {word for part in data for _, word, _ in pickletools.genops(part) if isinstance(word, str)}
    except (zipfile.BadZipFile, ValueError):  # torch's loader reports a damaged file
        return set()


def saved_device(source: str | bytes) -> torch.device:
    """Returns where to load a module that was saved from a GPU. All its tensors can only go to one place."""
    if "cpu" in saved_words(source, "data.pkl"):
        raise RuntimeError(
            "this TorchScript module has tensors on both the CPU and a GPU, and torch.jit.load cannot keep them apart "
            f'with {DEVICE}. Pass map_location="{NAME}" or map_location="cpu".'
        )
    return DEVICE


def _move(module: Any, unit: Any) -> None:
    """Moves a module's tensors: `Module.to` would miss its plain attributes and the constants in its code."""
    move_storage = functools.cache(lambda storage: storage.to(device=DEVICE))

    @functools.cache  # so that tied weights stay tied
    def move(tensor: torch.Tensor) -> torch.Tensor:
        layout = tensor.shape, tensor.stride(), tensor.dtype, int(tensor.storage_offset())
        return tensors.view_of(move_storage(tensor.untyped_storage()), *layout).requires_grad_(tensor.requires_grad)

    for part in torch.jit._recursive.wrap_cpp_module(module).modules():
        for name in part._concrete_type.get_attributes():
            value = part._c.getattr(name)
            if any(isinstance(leaf, torch.Tensor) for leaf in internals.leaves(value)):
                part._c.setattr(name, internals.map_tensors(move, value))
    for function in unit.get_functions():  # methods too
        for node in function.graph.findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                node.t_("value", move(node.t("value")))


def _load(stock: Any, unit: Any, source: Any, location: torch.device | None, *others: Any) -> Any:
    if location is None or location.type != NAME:
        try:
            return stock(unit, source, location, *others)
        except RuntimeError as error:
            if "however got VULKAN" not in str(error):
                raise
        unit, location = _C.CompilationUnit(), saved_device(source)  # the failed attempt has defined classes in `unit`
    check_device(location)
    module = stock(unit, source, torch.device("cpu"), *others)
    _move(module, unit)
    return module


def apply() -> None:
    for name in LOADERS:
        replace_function(_C, name, _load)
