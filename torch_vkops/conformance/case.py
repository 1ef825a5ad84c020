"""One computation on the device, set against PyTorch's on the CPU in float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_vkops.backend.registration import DEVICE

Function = Callable[..., torch.Tensor]


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


class Case(NamedTuple):
    name: str
    dtype: torch.dtype
    ours: Function
    pytorch: Function
    inputs: tuple[torch.Tensor, ...]
    leans_on: str = ""  # a feature of `VKOPS_DISABLE`

    @property
    def title(self) -> str:
        return f"{self.name}, {str(self.dtype).removeprefix('torch.')}"

    @torch.no_grad()
    def compare(self) -> tuple[float, str]:
        """The largest error over the largest value, and what is wrong, if anything. Integers must be exact."""
        actual = self.ours(*(tensor.to(DEVICE) for tensor in self.inputs)).cpu()
        expected = self.pytorch(*map(_widened, self.inputs))
        dtype = self.dtype if expected.dtype == torch.float64 else expected.dtype
        if (actual.shape, actual.dtype) != (expected.shape, dtype):
            return math.inf, f"got {tuple(actual.shape)} of {actual.dtype}, not {tuple(expected.shape)} of {dtype}"
        if dtype.is_floating_point:
            same = (actual == expected) | (actual.isnan() & expected.isnan())
            largest = expected.nan_to_num(0, 0, 0).abs().max()
            errors = ((actual.double() - expected).abs() / largest).masked_fill(same, 0).nan_to_num(math.inf, math.inf)
            wrong = errors > 2 * torch.finfo(dtype).eps + 1e-5
        else:
            errors = (wrong := actual != expected).to(torch.uint8)
        if not wrong.any():
            return float(errors.max()), ""
        worst = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape)))
        return float(errors.max()), (
            f"{int(wrong.sum())} of {wrong.numel()} elements of {tuple(wrong.shape)} are wrong; "
            f"at {worst} is {actual[worst].item()}, and should be {expected[worst].item()}"
        )


class Maker:
    """Makes the cases of one dtype, with the same random inputs in every process."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def random(self, *shape: int) -> torch.Tensor:
        """Integers cover the whole range of their type."""
        if self.dtype.is_floating_point:
            return torch.randn(shape, generator=self._generator).to(self.dtype)
        bits = torch.randint(-(2**63), 2**63 - 1, shape, generator=self._generator)
        return bits < 0 if self.dtype == torch.bool else bits.to(self.dtype)

    def indices(self, bound: int, *shape: int) -> torch.Tensor:
        return torch.randint(bound, shape, generator=self._generator)

    def __call__(
        self,
        name: str,
        ours: Function,
        *inputs: torch.Tensor | tuple[int, ...],
        pytorch: Function | None = None,
        leans_on: str = "",
    ) -> Case:
        """A shape stands for a random input."""
        tensors = tuple(item if isinstance(item, torch.Tensor) else self.random(*item) for item in inputs)
        return Case(name, self.dtype, ours, pytorch or ours, tensors, leans_on)
