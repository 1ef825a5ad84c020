"""Compiles our pipelines for the AMD GPU that the process simulates, and fails if one spills registers.

It also fails if a GPU with the fp16 dot product does not halve the GEMM's multiply instructions.
"""

import argparse
import collections
import dataclasses
import re
import sys
from collections.abc import Iterable

import amd_calls
import torch
from amd_compiler import Compiler

from torch_vkops import runtime
from torch_vkops.execution import console
from torch_vkops.execution.bound import recipe
from torch_vkops.plan.planner import Launch
from torch_vkops.runtime.adapters import Limits
from torch_vkops.shaders import catalog

_MULTIPLY_ADD = re.compile(r"v_(dot2|(pk_)?(fma|mac|mad))\w*_f(16|32)")
_MOST_MULTIPLIES = 0.6  # with fp16 pairs, as a share of those on fp32 tiles


def _spills(compiler: Compiler, limits: Limits, wanted: Iterable[Launch], verbose: bool) -> list[str]:
    """Prints the registers of each shader, and returns a line for each pipeline that uses scratch memory."""
    launches = {recipe(launch, limits): launch for launch in wanted}
    registers, faults = collections.defaultdict(list), []
    for pipeline, launch in launches.items():
        if verbose:
            print(launch.shader, dict(launch.constants), flush=True)
        found = compiler.statistics(pipeline)
        registers[catalog.title(launch.shader)].append(found.registers)
        if found.spilled or found.scratch:
            faults.append(f"{launch.shader} {dict(launch.constants)}: {found}")
    rows = [(name, str(len(used)), f"{min(used)} to {max(used)}") for name, used in sorted(registers.items())]
    print(console.table(("shader", "pipelines", "registers"), rows))
    return faults


def _slow_pairs(compiler: Compiler, limits: Limits) -> list[str]:
    """Compares the multiply-adds of an fp16 linear layer, all in its loop over k, with those on fp32 tiles."""
    launch = amd_calls.linear(limits, torch.float16)
    shader = catalog.title(launch.shader)
    on_fp32 = catalog.add_variant("gemm_plain", catalog.variant(launch.shader))
    pairs, plain = (
        sum(bool(_MULTIPLY_ADD.match(name)) for name in compiler.opcodes(recipe(one, limits)))
        for one in (launch, dataclasses.replace(launch, shader=on_fp32))
    )
    print(f"Multiply-adds in a step of an fp16 linear layer: {pairs} in {shader}, and {plain} in gemm_plain")
    return [] if 0 < pairs <= _MOST_MULTIPLIES * plain else [f"{shader} does not multiply pairs"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", help="the family that the GPU must be recognised as")
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--thorough", action="store_true", help="compile many more layouts and sizes")
    depth.add_argument("--quick", action="store_true", help="compile each tile for one heavy call, and not for three")
    parser.add_argument("--verbose", action="store_true", help="name each pipeline first, in case the compiler crashes")
    arguments = parser.parse_args()
    adapter, compiler = runtime.adapter(), Compiler()
    print(f"{adapter.name}, {adapter.driver}: {adapter.family.name}")
    faults = [] if adapter.family.name == arguments.family else [f"the family should be {arguments.family}"]
    launches = amd_calls.every(adapter.limits, arguments.thorough, arguments.quick)
    faults += _spills(compiler, adapter.limits, launches, arguments.verbose)
    if not adapter.limits.float16_fragment:
        faults += _slow_pairs(compiler, adapter.limits)
    for fault in faults:
        print(f"FAILED: {fault}")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
