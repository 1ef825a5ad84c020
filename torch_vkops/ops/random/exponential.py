"""Continues a CPU generator on the device, to draw the exponential numbers that the CPU would, to within rounding.

The host takes milliseconds to draw one for each word of a language model's vocabulary, which is longer than the model
takes to compute their probabilities.
"""

import numpy as np
import torch

from torch_vkops.dispatch import checks
from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import Planner, ceil_div

MOST_NUMBERS = 2**23  # one workgroup makes all their words, in a launch that cannot be split
_BLOCK = 624  # the words of a Mersenne Twister
# The start of what a CPU generator's `get_state` returns. `left` counts down to the next block, at 1.
_SAVED = np.dtype([("seed", "u8"), ("left", "i4"), ("seeded", "i4"), ("next", "u8"), ("words", "u8", _BLOCK)])


def _fields(saved: torch.Tensor) -> np.void:
    return saved.numpy()[: _SAVED.itemsize].view(_SAVED)[0]


def state_of(saved: torch.Tensor) -> torch.Tensor:
    """Returns the operator's state for a generator's: the block of words, and then how many have been used."""
    fields, state = _fields(saved), np.empty(_BLOCK + 1, np.uint32)
    state[:_BLOCK], state[_BLOCK] = fields["words"], _BLOCK + 1 - fields["left"]
    return torch.from_numpy(state.view(np.int32))


def with_state(saved: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """Returns a copy of a generator's saved state, with the operator's `state` in it."""
    fields, words = _fields(saved := saved.clone()), state.numpy().view(np.uint32)
    used = min(int(words[_BLOCK]), _BLOCK)
    fields["words"], fields["left"], fields["next"] = words[:_BLOCK], _BLOCK + 1 - used, used
    return saved


def check(state: torch.Tensor, count: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    if state.shape != (_BLOCK + 1,) or state.dtype != torch.int32:
        raise RuntimeError(f"_exponential: state must be {_BLOCK + 1} int32, but is {state.shape} of {state.dtype}")
    if not 0 < count <= MOST_NUMBERS or not dtype.is_floating_point:
        raise RuntimeError(f"_exponential: it draws 1 to {MOST_NUMBERS:,} floats, but was asked for {count} of {dtype}")
    return state.new_empty(count, dtype=dtype), state.new_empty(state.shape)


def reference(state: torch.Tensor, count: int, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator()
    generator.set_state(with_state(generator.get_state(), state.contiguous()))
    return state.new_empty(count, dtype=dtype).exponential_(generator=generator), state_of(generator.get_state())


def plan(planner: Planner, results: tuple[Operand, Operand], state: Operand, count: int, dtype: torch.dtype) -> None:
    checks.needs_shader(dtype)
    (numbers, next_state), state, blocks = results, strided.dense(planner, state), ceil_div(2 * count, _BLOCK)
    words = planner.scratch((blocks + 1, _BLOCK), torch.int32)
    planner.launch("twister", 1, THREADS=planner.threads, state=state, target=words, blocks=blocks)
    planner.launch_each(
        "exponential",
        max(count, _BLOCK + 1),
        TYPE=numbers.code,
        state=state,
        words=words,
        target=numbers,
        next_state=next_state,
        numbers=count,
    )


exponential = Operator(
    "_exponential(Tensor state, SymInt count, ScalarType dtype) -> (Tensor, Tensor)", check, reference, plan
)
