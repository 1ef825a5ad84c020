"""Samples for continuing a generator, from its start, from the middle of a block of words, and from the end of one."""

import torch

from ops import oracles
from ops.samples import FIRST, FP32, T, large, samples_of
from torch_vkops.ops.random import exponential


def oracle(state, count, dtype):
    generator = torch.Generator()
    generator.set_state(exponential.with_state(generator.get_state(), state))
    uniform = torch.rand(count, dtype=torch.float64, generator=generator)
    return -torch.log1p(-uniform), exponential.state_of(generator.get_state())


def judge(result, oracle, *args):
    numbers, state = oracle(*args)
    oracles.assert_rounded(result[0], numbers, rtol=3e-7, atol=1e-7 * (args[2] == torch.float16))
    assert result[0].dtype == args[2] and torch.equal(result[1].cpu(), state)


def after(words):
    def state(_):
        generator = torch.Generator().manual_seed(1)
        torch.rand(words, generator=generator)
        return exponential.state_of(generator.get_state())

    return T(view=state)


oracles.ORACLES["_exponential"], oracles.JUDGES["_exponential"] = oracle, judge
draw = samples_of("_exponential", FIRST)
draw("typical", after(0), 20011, torch.float32)
draw("one", after(5), 1, torch.float16, dtypes=FP32)
draw("across_a_block", after(623), 1, torch.float32, dtypes=FP32)
draw("to_the_end_of_a_block", after(624), 624, torch.bfloat16, dtypes=FP32)

large("_exponential", T(625, dtype=torch.int32), exponential.MOST_NUMBERS, torch.float32, dtypes=FP32)
