"""Confirms on the device the layout of cooperative matrices that its driver is expected to use.

Vulkan does not say which elements of a fragment each lane holds. Shaders that know it are faster, and would give wrong
values if a driver changed it. So a probe runs before the first plan, and if it disagrees, plans assume no layout.
"""

import functools
from dataclasses import replace

import torch

from torch_vkops import runtime
from torch_vkops.execution.bound import BoundLaunch, recipe
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner
from torch_vkops.runtime.adapters import FragmentLayout, Limits


@functools.cache
def _is_right(layout: FragmentLayout) -> bool:
    """Runs the probe. It is queued directly, so that no capture or profile has it."""
    context = runtime.context()
    limits, lanes = context.limits, context.limits.subgroup_size
    assert limits.float16_fragment
    rows, columns, _ = limits.float16_fragment
    target = Operand(0, (lanes,), (1,), torch.int32)
    planner = Planner(limits, [target])
    sizes = {"THREADS": lanes, "SUBGROUP": lanes, "FRAGMENT_M": rows, "FRAGMENT_N": columns}
    planner.launch("coopmat_probe", 1, target=target, **sizes, **layout.constants)
    (launch,) = planner.finish().launches
    context.pipelines.prepare([recipe(launch, limits)])
    bound, answers = BoundLaunch(launch, limits), bytearray()
    with context.lock:
        buffer = context.allocate(4 * lanes)
        context.stream.launch((bound.launcher, bound.select([buffer.address])), [buffer], bound.reads, bound.writes)
        context.staging.download(buffer, 0, 4 * lanes, lambda memory, _: answers.extend(memory))
    return all(answers[::4])


def confirmed(limits: Limits) -> Limits:
    """Returns the limits without their `fragment_layout` if the device has another."""
    wrong = limits.fragment_layout and not _is_right(limits.fragment_layout)
    return replace(limits, fragment_layout=None) if wrong else limits
