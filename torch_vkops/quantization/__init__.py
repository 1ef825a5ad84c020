"""`quantize`, which gives a model's linear layers 8-bit or 4-bit weights."""

import collections
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from torch_vkops.errors import warn
from torch_vkops.plan.operand import FLOATS
from torch_vkops.quantization import layers, rounding

Model = TypeVar("Model", bound=nn.Module)
_GROUP_OF_4_BITS = 32


class _Holder(NamedTuple):
    """A module that has a certain tensor as its attribute `attribute`. `name` is the module's in the model."""

    name: str
    module: Any
    attribute: str = "weight"


def _is_conv1d(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | layers.QuantizedConv1D) or _is_conv1d(module)


def _matrix(module: Any) -> torch.Tensor:
    """Returns a layer's weight with a row for each output."""
    return module.weight.detach().t() if _is_conv1d(module) else module.weight.detach()


def _obstacle(module: Any) -> str:
    """Returns why a linear layer or an embedding cannot be quantized, or ""."""
    weight = module._parameters.get("weight")
    if isinstance(module, layers.QuantizedLayer):
        return "already quantized"
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.dim() != 2:
        return "the weight is not a plain matrix parameter"
    if isinstance(module, nn.Linear) and type(module) is not nn.Linear:
        return f"{type(module).__name__} is a subclass of nn.Linear, whose weight may have other uses"
    if "forward" in vars(module) or getattr(module, "max_norm", None) is not None:
        return "`forward` has been replaced, or writes to the weight"
    if weight.dtype not in FLOATS:
        return f"the weight is {weight.dtype}"
    return "" if weight.numel() else "the weight is empty"


def _can_share(holder: _Holder, layer: nn.Module, wanted: dict[str, nn.Module]) -> bool:
    """Whether a module that holds `layer`'s weight can use its quantized form too."""
    if holder.attribute != "weight" or not (holder.name in wanted or isinstance(holder.module, nn.Embedding)):
        return False
    return _is_conv1d(holder.module) == _is_conv1d(layer) and not _obstacle(holder.module)


def _choose(model: nn.Module, wanted: dict[str, nn.Module]) -> tuple[list[list[_Holder]], dict[str, list[str]]]:
    """Returns the holders of each weight to quantize, and the names of the layers to leave, by the reason."""
    holders = collections.defaultdict(list)
    for name, module in model.named_modules():
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            holders[id(tensor)].append(_Holder(name, module, attribute))
    chosen, left = {}, collections.defaultdict(list)
    for name, layer in wanted.items():
        if not (reason := _obstacle(layer)):
            sharers = holders[id(layer.weight)]
            other = next((holder for holder in sharers if not _can_share(holder, layer, wanted)), None)
            if other is None:
                chosen[id(layer.weight)] = sharers
                continue
            reason = f"the weight is also {f'{other.name}.{other.attribute}'.lstrip('.')}, which stays as it is"
        left[reason].append(name or "the model itself")
    return list(chosen.values()), left


def _convert(holders: list[_Holder], bits: int, group_size: int | None) -> None:
    """Quantizes one weight. Its modules change class, so hooks and references to them keep working."""
    matrix = _matrix(holders[0].module)
    length = matrix.shape[1]
    group_size = min(group_size or length, length)
    quantized = layers.QuantizedMatrix(*rounding.rounded(matrix, bits, group_size), length, group_size)
    for _, module, _ in holders:
        del module.weight
        module.weight_quantized = quantized.train(module.training)
        if isinstance(module, nn.Embedding):
            module.__class__ = layers.embedding_class(type(module))  # type: ignore[arg-type]
        else:
            module.__class__ = layers.QuantizedConv1D if _is_conv1d(module) else layers.QuantizedLinear


def _check_arguments(model: Any, bits: Any, group_size: Any, filter_fn: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: model must be an nn.Module, but is a {type(model).__name__}")
    if not isinstance(bits, numbers.Integral) or bits not in (8, 4):
        raise ValueError(f"quantize: bits must be 8 or 4, but is {bits!r}")
    is_integer = isinstance(group_size, numbers.Integral) and not isinstance(group_size, bool)
    if group_size is not None and not (is_integer and group_size > 0):
        raise ValueError(f"quantize: group_size must be None or a positive integer, but is {group_size!r}")
    if filter_fn is not None and not callable(filter_fn):
        raise TypeError(f"quantize: filter_fn must be None or a function of a module and its name: {filter_fn!r}")


def quantize(
    model: Model,
    bits: int = 8,
    group_size: int | None = None,
    filter_fn: Callable[[nn.Module, str], bool] | None = None,
) -> Model:
    """Gives the model's linear layers 8-bit or 4-bit weights, in place and a layer at a time. Returns the model.

    `group_size` weights of a row share a scale: by default the whole row at 8 bits, and 32 at 4 bits.
    `filter_fn(module, name)` chooses among the linear layers. An embedding that is tied to one shares its weights.
    A warning names the layers that cannot be quantized. Bad arguments, or weights that are not finite, raise an error
    before anything changes.
    """
    _check_arguments(model, bits, group_size, filter_fn)
    linears = {name: module for name, module in model.named_modules() if _is_linear(module)}
    chosen, left = _choose(model, {name: m for name, m in linears.items() if filter_fn is None or filter_fn(m, name)})
    for (name, module, _), *_ in chosen:
        blocks = () if module.weight.is_meta else rounding.blocks(module.weight.detach())
        if not all(block.cpu().isfinite().all() for block in blocks):
            raise ValueError(f"quantize: {f'{name}.weight'.lstrip('.')} has values that are not finite")
    if left:  # before any change, in case warnings are errors
        reasons = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in left.items())
        warn(f"quantize left these layers as they were: {reasons}")
    group_size = int(group_size) if group_size else _GROUP_OF_4_BITS if bits == 4 else None
    # Tensors that were made in inference mode could not be loaded into later.
    with torch.inference_mode(False), torch.no_grad():
        for holders in chosen:
            _convert(holders, int(bits), group_size)
    return model
