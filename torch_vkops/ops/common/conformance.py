"""A conformance case: one computation on the device, compared with PyTorch's on the CPU in float64.

`vkops check` runs the `cases()` of each family's `conformance.py`, which together reach every shader. Each case costs a
pipeline or more, so they are few, and their sizes are not multiples of a tile.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_vkops.torch_device.registration import DEVICE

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

    @property
    def coopmat(self) -> str:
        """For `leans_on`, where 16-bit floats use cooperative matrices."""
        return "coopmat" if self.dtype.itemsize == 2 else ""

    def random(self, *shape: int) -> torch.Tensor:
        """Integers cover the whole range of their type."""
        if self.dtype.is_floating_point:
            return torch.randn(shape, generator=self._generator).to(self.dtype)
        bits = torch.randint(-(2**63), 2**63 - 1, shape, generator=self._generator)
        return bits < 0 if self.dtype == torch.bool else bits.to(self.dtype)

    def nhwc_with_nan(self) -> torch.Tensor:
        image = self.random(2, 16, 9, 7).contiguous(memory_format=torch.channels_last)
        image[0, 1, 4, 4] = math.nan
        return image

    def non_finite(self) -> torch.Tensor:
        rows = self.random(6, 37)
        rows[0, 3], rows[1, 36], rows[2, 0] = math.nan, math.inf, -math.inf
        return rows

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
