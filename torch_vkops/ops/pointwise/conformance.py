"""Conformance cases for pointwise operators."""

import torch
import torch.nn.functional as F

from torch_vkops.ops.common.conformance import Case, CaseMaker
from torch_vkops.plan.operand import FLOATS


def cases() -> list[Case]:
    f16, f32, floats = CaseMaker(torch.float16), CaseMaker(torch.float32), list(map(CaseMaker, FLOATS))
    factors, zeros = torch.tensor([1.0, -1.0, 1.0, -1.0]), torch.tensor([0.0, 0.0, -0.0, -0.0])
    return [
        *(c("add of a view at an odd offset", lambda x, y: x[1:, 3::2] + y.t(), (8, 41), (19, 7)) for c in floats),
        *(c("relu of NaN and infinities", torch.relu, c.non_finite()) for c in floats),
        *(f16(f"{f.__name__} of NaN and infinities", f, f16.non_finite()) for f in (torch.exp, torch.sigmoid)),
        *(f32(f"{f.__name__} of NaN and infinities", f, f32.non_finite()) for f in (torch.rsqrt, torch.floor)),
        f32("division by signed zeros", lambda x, y: x / (x * y), factors, zeros),
        f32("sin of large angles", lambda x: (x * 1024).sin(), (1001,)),
        f32("cosh", torch.cosh, (1001,)),
        f32("asinh", torch.asinh, (1001,)),
        f32("lerp of an expanded view", lambda x, y: x.lerp(y.expand(7, 33), 0.25), (7, 33), (33,)),
        f32("complex division", lambda x, y: (torch.complex(x, y) / torch.complex(y[0], x[1])).imag, (7, 99), (7, 99)),
        CaseMaker(torch.bfloat16)("gelu", F.gelu, (1001,)),
        CaseMaker(torch.int64)("mul", torch.mul, (1001,), (1001,)),
        CaseMaker(torch.bool)("logical_xor", torch.logical_xor, (1001,), (1001,)),
    ]
