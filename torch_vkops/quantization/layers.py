"""The classes that quantized layers take on. Pickles name them, so they must keep their names and this module."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from torch_vkops.ops.gemm.quantized_linear import BITS, dequantize
from torch_vkops.torch_device import internals


class QuantizedMatrix(nn.Module):
    """Holds a quantized matrix with rows of `length` weights. Tied layers share one, so they stay tied when moved."""

    levels: torch.Tensor
    scales: torch.Tensor
    group_size: torch.Tensor

    def __init__(self, levels: torch.Tensor, scales: torch.Tensor, length: int, group_size: int) -> None:
        super().__init__()
        self.length, self.group_length = length, group_size
        self.register_buffer("levels", levels)
        self.register_buffer("scales", scales)
        self.register_buffer("group_size", torch.tensor(group_size, device=levels.device))  # for checkpoints only

    def dequantized(self, levels: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        """Returns the values of some of the rows."""
        return dequantize(levels, scales, self.length, self.group_length).to(scales.dtype)

    def extra_repr(self) -> str:
        return f"bits={BITS.get(self.levels.dtype)}, group_size={self.group_length}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Refuses another group size, which may give tensors of the same shapes."""
        stored = state.get(f"{prefix}group_size")
        if stored is None or stored.is_meta or int(stored) == self.group_length:
            super()._load_from_state_dict(state, prefix, *others)
        else:
            errors = others[-1]
            errors.append(
                f"{prefix}group_size is {int(stored)} in the checkpoint, but {self.group_length} in the model"
            )


_PROPERTIES = "dtype", "device", "shape", "ndim", "layout", "requires_grad", "is_cpu", "is_cuda", "is_meta"
_METADATA = {getattr(torch.Tensor, name).__get__ for name in _PROPERTIES}
_METADATA |= {torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point}


class _LazyWeight(torch.Tensor):
    """A layer's `weight`, dequantized for each use of its values. Most code asks only for its dtype or device."""

    compute: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _METADATA:
            return super().__torch_function__(function, types, args, kwargs)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = internals.map_tensors(lambda t: t.compute() if isinstance(t, cls) else t, (args, kwargs or {}))
        return function(*args, **kwargs)


class QuantizedLayer(nn.Module):
    """A layer whose weight is quantized."""

    weight_quantized: QuantizedMatrix
    transposed = False  # whether `weight` has a column for each output

    def _dequantized(self) -> torch.Tensor:
        matrix = self.weight_quantized
        values = matrix.dequantized(matrix.levels, matrix.scales)
        return (values.t() if self.transposed else values).contiguous()

    @property
    def weight(self) -> torch.Tensor:
        """The dequantized weight, for code that reads it. Writing to it changes nothing."""
        if torch.compiler.is_compiling():
            return self._dequantized()
        matrix = self.weight_quantized
        shape, scales = (len(matrix.levels), matrix.length), matrix.scales
        weight = _LazyWeight._make_wrapper_subclass(
            _LazyWeight, shape[::-1] if self.transposed else shape, dtype=scales.dtype, device=scales.device
        )
        weight.compute = self._dequantized
        return weight


class _Projection(QuantizedLayer):
    """A quantized layer that multiplies by its weight."""

    bias: torch.Tensor | None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        matrix, bias = self.weight_quantized, self.bias
        if bias is not None and bias.dtype != input.dtype:  # as under the CPU's autocast
            bias = bias.to(input.dtype)
        return torch.ops.vkops.quantized_linear.default(input, matrix.levels, matrix.scales, bias, matrix.group_length)


class QuantizedLinear(_Projection, nn.Linear):  # type: ignore[misc, override]
    """A quantized `nn.Linear`."""


class QuantizedConv1D(_Projection):
    """A quantized `Conv1D` of transformers, which is GPT-2's linear layer."""

    transposed = True


class QuantizedEmbedding(QuantizedLayer, nn.Embedding):  # type: ignore[override]
    """An `nn.Embedding` that is tied to a quantized layer. It dequantizes only the rows that it looks up."""

    original: type = nn.Embedding

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        matrix = self.weight_quantized
        scales = F.embedding(input, matrix.scales.flatten(1)).unflatten(-1, matrix.scales.shape[1:])
        return matrix.dequantized(F.embedding(input, matrix.levels), scales)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles by the original class, since those from `embedding_class` cannot be imported."""
        return new_embedding, (self.original,), self.__getstate__()


@functools.cache
def embedding_class(original: type) -> type[QuantizedEmbedding]:
    """Returns the quantized form of an embedding's class. A subclass keeps its `forward`, which may scale the rows."""
    if original is nn.Embedding:
        return QuantizedEmbedding
    return type(f"Quantized{original.__name__}", (original, QuantizedEmbedding), {"original": original})


def new_embedding(original: type) -> QuantizedEmbedding:
    return object.__new__(embedding_class(original))
