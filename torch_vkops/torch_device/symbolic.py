"""Wraps the private symbolic-shape APIs of torch that the compiler needs. They load SymPy, so imports are lazy."""

from collections.abc import Collection
from typing import Any

import torch

Expression = Any  # a SymPy expression
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
python_dispatcher = torch._C._EnablePythonDispatcher  # selects the fake kernels that take symbolic sizes


def python_kernel(operator: Any) -> Any:
    """Returns torch's Python version of a composite kernel whose C++ version cannot take symbolic sizes, or None."""
    needed = operator is torch.ops.aten.matmul.default and torch.__version__ < "2.13"
    return operator.py_kernels[torch._C.DispatchKey.CompositeImplicitAutograd] if needed else None


def new_environment() -> Any:
    """Returns a `ShapeEnv` in which an operator raises if its result's shape depends on values."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)


def new_symbol(environment: Any, example: float, is_size: bool) -> Any:
    """Returns a new `SymInt` or `SymFloat`. A size is assumed to be at least 2."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    source = ConstantSource(f"symbol_{len(environment.var_to_range)}")
    symbol = environment.create_symbol(
        example, source, DimDynamic.DYNAMIC, positive=is_size or None, do_not_specialize_zero_one=not is_size
    )
    wrap = environment.create_symfloatnode if isinstance(example, float) else environment.create_symintnode
    return wrap(symbol, hint=example)


def expression(number: Any) -> Expression:
    """Returns the expression of a symbolic number, simplified by the equalities that guards have established."""
    return number.node.expr


def original_expression(number: Any) -> Expression:
    """Returns the expression with which a symbolic number was created."""
    return number.node._expr


def example(number: Any) -> Any:
    """Returns the value that a number has for the example inputs, without adding a guard."""
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def is_variable(number: Any) -> bool:
    """Whether `number` is symbolic and no guard has fixed its value."""
    return isinstance(number, SYMBOLIC) and bool(expression(number).free_symbols)


def upper_bound(number: Any) -> float:
    """Returns the largest value that a symbolic int has been declared or guarded to have, or infinity."""
    return float(number.node.shape_env.bound_sympy(expression(number)).upper)


def code(formula: Expression) -> str:
    """Returns Python source for an expression. It refers to symbols by name, and to the contents of `namespace()`."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(formula)


def namespace() -> dict[str, Any]:
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return dict(SYMPY_INTERP)


def guards(number: Any, symbols: Collection[Expression]) -> list[str]:
    """Returns, as Python source, all that the environment of the symbolic `number` has assumed about `symbols`."""
    from torch.utils._sympy.numbers import int_oo

    environment, found = number.node.shape_env, []
    for symbol in symbols:
        if symbol.is_integer:
            bounds = environment.var_to_range[symbol]
            found += [f"{symbol} >= {bounds.lower}"] if bounds.lower != -int_oo else []
            found += [f"{symbol} <= {bounds.upper}"] if bounds.upper != int_oo else []
        else:
            found.append(f"math.isfinite({symbol})")
    return found + [code(guard.expr) for guard in environment.guards if guard.expr.free_symbols.issubset(symbols)]
