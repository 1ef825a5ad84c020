"""Samples of the pointwise shader's ways through memory. test_pointwise.py covers its operations."""

import torch
from support import assert_same_layout

from ops import oracles
from ops.samples import FIRST, FP16, FP32, T, large, samples_of
from torch_vkops.ops.pointwise.bytecode import Step, decode, encode

_MEANINGS = {"add": torch.add, "mul": torch.mul, "copy": torch.clone, "lt": torch.lt, "to_float": torch.Tensor.float}


def oracle(inputs, code, scalars, order):
    registers = [*inputs, *map(torch.tensor, scalars)]
    for name, dtype, operands in decode(code, len(registers)):
        registers.append(_MEANINGS[name](*(registers[i].float() for i in operands)).to(dtype))
    result = registers[-1]
    return torch.empty_permuted(result.shape, order, dtype=result.dtype).copy_(result)


def judge(result, oracle, *args):
    expected = oracle(*args)
    assert_same_layout(result, expected)
    torch.testing.assert_close(result.cpu(), expected, rtol=0, atol=0)


oracles.ORACLES["_pointwise"], oracles.JUDGES["_pointwise"] = oracle, judge
_add = samples_of("_pointwise", FIRST)


def total(name, *inputs, order=None, scalars=(), dtypes=FP16, to=torch.float16):
    """Adds up all the inputs and scalars."""
    leaves = len(inputs) + len(scalars)
    steps = [Step("add", to, (k, leaves + k - 2 if k > 1 else 0)) for k in range(1, leaves)]
    order = list(order or range(max(len(input.shape) for input in inputs)))
    _add(name, list(inputs), encode(steps or [Step("copy", to, (0,))]), list(scalars), order, dtypes=dtypes)


def last(x):
    return x.permute(0, 3, 1, 2)


def reverse(x):
    return x.permute(*reversed(range(x.dim())))


CHANNELS_LAST = (0, 2, 3, 1)
total("typical", T(8, 24, 24), T(8, 1, 1), scalars=[0.5], to=torch.float32)
total("scalar", T(), T(), dtypes=FP32)
total("empty", T(3, 0, 2), T(2), dtypes=FP32)
total("small", T(3, 1, 5), T(4, 1))
total("dense", T(4096), T(4096))
total("tail", T(2**18 + 5), T(1))
total("ragged_tail", T(3, 87383), T(3, 1))
total("odd_offsets", T(4096, offset=1), T(4096, offset=2))
total("odd_planes", T(2, 48, 7, 7), *[T(48, 1, 1, dtype=torch.float32)] * 4, scalars=[1.5])
total("odd_rows", T(128, 37), T(37), T(128, 74, view=lambda x: x[:, ::2]))
total("three_channels", T(2, 32, 32, 3, view=last), T(3, 1, 1), order=CHANNELS_LAST)
total("channels_last", T(2, 7, 7, 48, view=last), *[T(48, 1, 1, dtype=torch.float32)] * 4, order=CHANNELS_LAST)
total("mixed_layouts", T(2, 48, 8, 8), T(2, 8, 8, 48, view=last))
total("large_transpose", T(1024, 1024), T(1024, 1024, view=reverse))
total("cropped", T(2, 20, 16, 24, view=lambda x: x[:, 1:-1, 1:-1, 8:]), *[T(18, 1, 1)] * 4, scalars=[1.5])
total("many_strides", *(T(*(1 if d == k else 3 for d in range(6))) for k in range(6)))
total("high_rank", T(*[2] * 8), T(*[2] * 8, view=reverse))
total("many_scalars", T(4, 1, 3), T(5, 1), scalars=[0.1 * k for k in range(12)])
_add("to_bool", [T(64, 80), T(80)], encode([Step("lt", torch.bool, (0, 1))]), [], [0, 1])
_add("from_bytes", [T(5000)], encode([Step("to_float", torch.float32, (0,))]), [], [0], dtypes=(torch.int8, torch.bool))

_SUM = encode([Step("add", torch.float32, (0, 1))])
large("_pointwise", [T(2**31 - 1), T(1)], _SUM, [], [0])
large("_pointwise", [T(46000, 46001), T(46001, 46000, view=lambda x: x.mT)], _SUM, [], [0, 1])
