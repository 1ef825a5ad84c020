"""Keeps a later export of a frozen model from picking up changes that were made to the model after it was compiled."""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.compiler import export, frozen_graph
from torch_vkops.compiler.export import Exported
from torch_vkops.compiler.frozen_graph import signature
from torch_vkops.compiler.objects import Snapshot
from torch_vkops.torch_device import tensors, tracing


def _has_values(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and not tensor.is_nested and (tensor.is_cpu or tensors.is_ours(tensor))


class Baseline:
    """A model's Python state just after an export. It keeps the model alive.

    Another export may take another path. So the tensors that this one did not use are added to the frozen `copies` too.
    """

    def __init__(self, model: Callable[..., Any], exported: Exported, copies: dict[str | int, torch.Tensor]) -> None:
        self._snapshot = snapshot = Snapshot({"model": model})
        live = frozen_graph.live_ids()
        frozen = {id(tensor): tensor for tensor in snapshot.tensors if _has_values(tensor) and id(tensor) not in live}
        self._signatures = [(tensor, signature(tensor)) for tensor in frozen.values()]
        named = {key: tensor for key, tensor in zip(exported.keys, exported.state, strict=True) if id(tensor) in frozen}
        for tensor in named.values():
            frozen.pop(id(tensor), None)
        for key, tensor in (*named.items(), *frozen.items()):
            if key not in copies:
                copies[key] = tensor.detach().to("cpu", copy=True)

    def renew(self, model: Callable[..., Any]) -> None:
        """Accepts the model's present Python state."""
        self._snapshot = Snapshot({"model": model})

    def change(self) -> str | None:
        """Names something that has changed, if there is any, other than live state, modes and hooks."""
        modules, live = self._snapshot.modules, frozen_graph.live_slots()
        hooks = {id(table) for module in modules for table in tracing.hooks(module)}
        attributes = {(id(vars(m)), name) for m in modules for name in ("training", *export.derived_attributes(m))}
        for slot, _, _ in self._snapshot.changes():
            is_mode = id(slot.owner) in hooks or (id(slot.owner), slot.key) in attributes
            if not is_mode and not any(map(slot.matches, live)):
                return slot.name
        for tensor, before in self._signatures:
            if signature(tensor) != before:
                where = next((slot.name for slot in self._snapshot.slots[id(tensor)]), "a tensor")
                return f"the device, dtype or shape of {where}"
        return None
