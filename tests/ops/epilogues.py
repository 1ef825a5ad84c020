"""Epilogues for the tests of convolutions and matmuls, and what they mean in terms of PyTorch alone."""

import torch
import torch.nn.functional as F

from torch_vkops.ops.pointwise.bytecode import Step, decode, encode

# The operation of each activation, and its operands: "x", or a scalar.
STEPS = {
    "relu": ("relu", "x"),
    "relu1": ("clamp", "x", -1.0, 1.0),
    "relu6": ("relu6", "x"),
    "silu": ("gate", "x", "x"),
    "gelu": ("normal_gate", "x", "x"),
    "gelu_tanh": ("cubic_gate", "x", "x"),
    "hardswish": ("hard_gate", "x", "x"),
    "sigmoid": ("gate", "x", 1.0),
}
NAMES = ("none", *STEPS)
_LINEAR = {"add": torch.add, "mul": torch.mul, "copy": torch.clone}
_MEANINGS = {
    "relu": torch.relu,
    "relu6": F.relu6,
    "clamp": torch.clamp,
    "gate": lambda a, b: torch.sigmoid(a) * b,
    "normal_gate": lambda a, _: F.gelu(a),
    "cubic_gate": lambda a, _: F.gelu(a, approximate="tanh"),
    "hard_gate": lambda a, _: F.hardswish(a),
}


class Code:
    """Bytecode whose steps have the dtype of the sample that it is in."""

    def __init__(self, steps):
        self.steps = steps

    def make(self, dtype):
        return encode([Step(name, dtype, operands) for name, operands in self.steps])


def fused(dtype=None, residual=None, activation="none", scale=None):
    """The arguments for activation(result * scale + residual). `scale` is a number or a tensor."""
    chain = [(name, "x", term) for name, term in (("mul", scale), ("add", residual)) if term is not None]
    chain += [STEPS[activation]] if activation != "none" else []
    terms = [term for _, *operands in chain for term in operands if not isinstance(term, str)]
    operands, scalars = ([term for term in terms if isinstance(term, float) == wanted] for wanted in (False, True))
    registers = {id(term): register for register, term in enumerate(operands + scalars, 1)}
    steps = [
        (name, tuple(registers.get(id(term), len(terms) + k if k else 0) for term in inputs))
        for k, (name, *inputs) in enumerate(chain)
    ]
    return {"operands": operands, "code": Code(steps).make(dtype) if dtype else Code(steps), "scalars": scalars}


def applied(sums, operands=(), code=(), scalars=(), linear=False):
    """Applies an epilogue without rounding. With `linear` it skips activations and signs, to bound the error."""
    registers = [sums, *(o.reshape(sums.shape) if o.dim() > sums.dim() else o for o in operands)]
    registers += map(abs, scalars) if linear else scalars
    for name, _, inputs in decode(code, len(registers)) if code else ():
        function = _LINEAR.get(name) or ((lambda x, *_: x) if linear else _MEANINGS[name])
        registers.append(function(*(registers[register] for register in inputs)))
    return sums.copy_(registers[-1]) if code else sums
