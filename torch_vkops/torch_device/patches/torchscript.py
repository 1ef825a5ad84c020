"""Lets `torch.jit.load` put a module on the Vulkan device. Its loader has a fixed list of device types."""

from typing import Any

import torch

from torch_vkops.torch_device import internals
from torch_vkops.torch_device.patches.replacing import replace_function
from torch_vkops.torch_device.registration import DEVICE, NAME, check_device

_C: Any = torch._C
LOADERS = ("import_ir_module", "import_ir_module_from_buffer")


def _move(module: Any) -> None:
    """Moves every tensor of a module: `Module.to` would miss its plain attributes and the constants in its code."""
    moved: dict[torch.Tensor, torch.Tensor] = {}  # so that tied weights stay tied

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in moved:
            moved[tensor] = tensor.detach().to(DEVICE).requires_grad_(tensor.requires_grad)
        return moved[tensor]

    for part in torch.jit._recursive.wrap_cpp_module(module).modules():
        for name in part._concrete_type.get_attributes():
            value = part._c.getattr(name)
            if any(isinstance(leaf, torch.Tensor) for leaf in internals.leaves(value)):
                part._c.setattr(name, internals.map_tensors(move, value))
        for name in part._c._method_names():
            for node in part._c._get_method(name).graph.findAllNodes("prim::Constant"):
                if node.hasAttribute("value") and node.kindOf("value") == "t":
                    node.t_("value", move(node.t("value")))


def _load(stock: Any, unit: Any, source: Any, location: torch.device | None, *others: Any) -> Any:
    if location is None or location.type != NAME:
        try:
            return stock(unit, source, location, *others)
        except RuntimeError as error:
            if "however got VULKAN" not in str(error):
                raise
        unit = _C.CompilationUnit()  # the failed attempt has defined the module's classes
    check_device(location)
    module = stock(unit, source, torch.device("cpu"), *others)
    _move(module)
    return module


def apply() -> None:
    for name in LOADERS:
        replace_function(_C, name, _load)
