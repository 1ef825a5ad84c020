"""Conformance cases, which compare one computation on the device with PyTorch's on the CPU in float64.

`vkops check` runs the `cases()` of each family's `conformance.py`, which together reach every shader. There are few
cases because each compiles at least one pipeline. Their sizes are not multiples of a tile, so that edges are tested.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_vkops.torch_device.registration import DEVICE

Function = Callable[..., torch.Tensor]


def _float64_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor, and casts it to float64 if it is floating."""
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


class Case(NamedTuple):
    """One computation to check: `ours` runs on the device, and `pytorch` gives the expected result on the CPU."""

    name: str
    dtype: torch.dtype
    ours: Function
    pytorch: Function
    inputs: tuple[torch.Tensor, ...]
    feature: str = ""  # the optional device feature that the case uses, by its name in `VKOPS_DISABLE`

    @property
    def title(self) -> str:
        return f"{self.name}, {str(self.dtype).removeprefix('torch.')}"

    @torch.no_grad()
    def compare(self) -> tuple[float, str]:
        """Runs the case. Returns its error and a description of the failure, which is empty if the case passes.

        The error is the largest difference divided by the largest expected magnitude. Integers must match exactly.
        """
        actual = self.ours(*(tensor.to(DEVICE) for tensor in self.inputs)).cpu()
        expected = self.pytorch(*map(_float64_copy, self.inputs))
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


class CaseMaker:
    """Makes the cases of one dtype, with the same random inputs in every process."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    @property
    def coopmat(self) -> str:
        """The `feature` value for a case that uses cooperative matrices in 16-bit dtypes only."""
        return "coopmat" if self.dtype.itemsize == 2 else ""

    def random(self, *shape: int) -> torch.Tensor:
        """Returns normally distributed floats, or integers from the whole range of the dtype."""
        if self.dtype.is_floating_point:
            return torch.randn(shape, generator=self._generator).to(self.dtype)
        bits = torch.randint(-(2**63), 2**63 - 1, shape, generator=self._generator)
        return bits < 0 if self.dtype == torch.bool else bits.to(self.dtype)

    def nhwc_with_nan(self) -> torch.Tensor:
        image = self.random(2, 16, 9, 7).contiguous(memory_format=torch.channels_last)
        image[0, 1, 4, 4] = math.nan
        return image

    def non_finite(self) -> torch.Tensor:
        """Returns a random matrix with a NaN, an inf and a -inf in different rows."""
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
        feature: str = "",
    ) -> Case:
        """Makes a case. An input that is given as a shape becomes a random tensor, and `pytorch` defaults to `ours`."""
        tensors = tuple(item if isinstance(item, torch.Tensor) else self.random(*item) for item in inputs)
        return Case(name, self.dtype, ours, pytorch or ours, tensors, feature)
