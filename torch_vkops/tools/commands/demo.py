"""Run each core operator, and compare its result and time with PyTorch's."""

import argparse
import time
from collections.abc import Callable

import torch

from torch_vkops import runtime
from torch_vkops.execution import console
from torch_vkops.ops.common.conformance import CaseMaker
from torch_vkops.tools.conformance import cases
from torch_vkops.torch_device import module
from torch_vkops.torch_device.registration import DEVICE

_REPEATS = 5


def _milliseconds(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> float:
    times = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        function(*inputs)
        module.synchronize()
        times.append(time.perf_counter() - start)
    return min(times) * 1e3


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a result is wrong."""
    adapter = runtime.adapter()
    print(f"{adapter.name}, {adapter.driver}\n", flush=True)
    rows, wrong = [], []
    for case in cases.core(CaseMaker(torch.float32), (4, 32, 56, 56), (512, 2048)):
        error, failure = case.compare()
        ours = _milliseconds(case.ours, *(tensor.to(DEVICE) for tensor in case.inputs))
        times = f"{ours:.3f}", f"{_milliseconds(case.pytorch, *case.inputs):.3f}"
        shape = "x".join(map(str, case.inputs[0].shape))
        rows.append((case.name, shape, f"{error:.1e}", *times, "WRONG" if failure else "ok"))
        if failure:
            wrong.append(case.name)
    print(console.table(("operator", "fp32 input", "error", "Vulkan ms", "PyTorch CPU ms", "result"), rows))
    print("\nThe error is against PyTorch in float64, relative to the largest value.")
    print(f"A time is the best of {_REPEATS} synchronised calls, with the inputs already on the device.")
    print(f"Wrong: {', '.join(wrong)}." if wrong else "Every operator matches PyTorch.")
    return int(bool(wrong))
