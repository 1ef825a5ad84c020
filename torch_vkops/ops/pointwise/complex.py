"""The operator for one pointwise operation on complex64 numbers, which bytecode cannot hold.

Its operands `a` and `b` broadcast, and may be real. One that is None stands for `number`, or is not used.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_vkops.dispatch.library import Operator
from torch_vkops.ops.common import layout, walk
from torch_vkops.ops.pointwise import bytecode
from torch_vkops.plan.operand import Operand, dense_strides
from torch_vkops.plan.planner import Planner, ceil_div

OPERAND_DTYPES = (torch.complex64, *bytecode.DTYPES)
# Each operation and its CPU implementation, in the order in which pointwise/complex.comp numbers them.
_OPERATIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "conj": lambda a, b: a.conj_physical(),
    "neg": lambda a, b: a.neg(),
    "exp": lambda a, b: a.exp(),
    "add": torch.add,  # of `alpha` times b
    "mul": torch.mul,
    "div": torch.div,
    "complex": lambda a, b: torch.complex(a.real, b.real),
    "polar": lambda a, b: torch.polar(a.real, b.real),
    "abs": lambda a, b: a.abs(),
    "angle": lambda a, b: a.angle(),
    "eq": torch.eq,
    "ne": torch.ne,
}
_RESULT_DTYPES = {"abs": torch.float32, "angle": torch.float32, "eq": torch.bool, "ne": torch.bool}  # else complex64
_NUMBER, _COMPLEX64 = 0, 8  # the shader's type codes for these
_ITEMS = 2  # elements that an invocation computes


def check(a: torch.Tensor | None, b: torch.Tensor | None, operation: str, number: Any, alpha: Any) -> torch.Tensor:
    given = [tensor for tensor in (a, b) if tensor is not None]
    if operation not in _OPERATIONS:
        raise ValueError(f"_complex: operation must be one of {', '.join(_OPERATIONS)}, but got {operation!r}")
    if not given or any(tensor.dtype not in OPERAND_DTYPES for tensor in given):
        raise RuntimeError(f"_complex: a or b must be a tensor, and each tensor one of {OPERAND_DTYPES}")
    shape = layout.broadcast(operation, [tensor.shape for tensor in given])
    order = layout.result_order(shape, [layout.Strided(tuple(tensor.shape), tensor.stride()) for tensor in given])
    dtype = _RESULT_DTYPES.get(operation, torch.complex64)
    return given[0].new_empty_strided(shape, dense_strides(shape, order), dtype=dtype)


def reference(a: torch.Tensor | None, b: torch.Tensor | None, operation: str, number: Any, alpha: Any) -> torch.Tensor:
    constant = torch.tensor(number, dtype=torch.complex64, device="cpu")
    x, y = (constant if tensor is None else tensor.to(torch.complex64) for tensor in (a, b))
    return torch.add(x, y, alpha=alpha) if operation == "add" else _OPERATIONS[operation](x, y)


def _code(operand: Operand | None) -> int:
    return _NUMBER if operand is None else _COMPLEX64 if operand.dtype == torch.complex64 else operand.code


def plan(
    planner: Planner, result: Operand, a: Operand | None, b: Operand | None, operation: str, number: Any, alpha: Any
) -> None:
    operands = (walk.expanded(operand or result.view(()), result.shape) for operand in (a, b))
    named = walk.arguments(walk.merged(result.order, result, *operands), result.itemsize) | {"nbytes": None}
    planner.launch(
        "complex",
        ceil_div(result.numel, planner.threads * _ITEMS),
        THREADS=planner.threads,
        OPERATION=list(_OPERATIONS).index(operation),
        A_TYPE=_code(a),
        B_TYPE=_code(b),
        IMAGINARY_ALPHA=alpha.imag != 0,
        a=a,
        b=b,
        target=result,
        number_real=1.0 * number.real,
        number_imag=1.0 * number.imag,
        alpha_real=1.0 * alpha.real,
        alpha_imag=1.0 * alpha.imag,
        **named,
    )


complex_pointwise = Operator(
    "_complex(Tensor? a, Tensor? b, str operation, Scalar number=0, Scalar alpha=1) -> Tensor", check, reference, plan
)
