"""Defines `torch.ops` operators, each from a schema, an argument check, a CPU reference and a plan function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_vkops.dispatch import checks, fallback
from torch_vkops.errors import warn
from torch_vkops.execution import eager, planning
from torch_vkops.plan.operand import Operand
from torch_vkops.plan.planner import NoShader, Plan, Planner
from torch_vkops.runtime.adapters import Limits
from torch_vkops.torch_device import internals, symbolic_tensor, tensors
from torch_vkops.torch_device.registration import DEVICE, KEY

TORCH_NAMESPACES = ("aten", "prim", "prims")
OPERATORS: dict[str, Operator] = {}  # the operators in `torch.ops.vkops`, by name
DEFINED: set[internals.Overload] = set()  # every operator defined here, including those from `define_operator`
redefinitions = 0  # how often `define_operator` has replaced an operator. Compiled models use it in their cache keys
_library_of = functools.cache(functools.partial(torch.library.Library, kind="FRAGMENT"))


@functools.cache
def warn_no_gradient() -> None:
    warn(
        "torch_vkops operators are for inference: no gradient flows through them. "
        "Run under torch.no_grad() or torch.inference_mode() to silence this."
    )


def no_derivative(what: str) -> NotImplementedError:
    """Returns the error to raise when forward-mode AD or `torch.func` differentiates `what`."""
    return NotImplementedError(
        f"{what} is for inference, and has no derivative for forward-mode AD or torch.func. "
        "PyTorch's own functions have theirs on every device, in eager mode."
    )


def refuse_derivatives(what: str, arguments: Sequence[Any]) -> None:
    """Raises if forward-mode AD or `torch.func` is differentiating an argument, which would silently get zero."""
    if internals.asks_for_derivative(arguments):
        raise no_derivative(what)


def _on_meta(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_on_meta(item) for item in value]
    if isinstance(value, symbolic_tensor.SymbolicTensor):
        return value.new_empty_strided(value.shape, value.stride(), device="meta")
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _map_results(function: Callable[..., torch.Tensor], results: Any, *more: Any) -> Any:
    """Applies `function` to a single result, or to each one in a tuple of results."""
    return tuple(map(function, results, *more)) if isinstance(results, tuple) else function(results, *more)


def _empty_on_device(like: torch.Tensor) -> torch.Tensor:
    return tensors.empty(like.shape, like.stride(), like.dtype)


def _with_layout_of(like: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    """Returns the CPU tensor `result` with the strides and dtype of `like`, copying it only if necessary."""
    if (result.stride(), result.dtype, result.storage_offset()) == (like.stride(), like.dtype, 0):
        return result
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu").copy_(result)


class Operator:
    """Defines a `torch.ops` operator and registers its kernels, given a schema and three functions.

    `check(*arguments)` raises for bad arguments and returns an empty tensor like the result; it is also the fake
    kernel. `reference(*arguments)` computes the result on the CPU. `plan(planner, result, *arguments)` adds the
    launches that compute the result; it gets an `Operand` for each tensor, and is skipped if the result is empty.

    All three get every argument by position, defaults included. An argument may be a list of tensors, and the result
    may be a tuple of tensors.
    """

    def __init__(
        self,
        schema: str,
        check: Callable[..., Any],
        reference: Callable[..., Any],
        plan: Callable[..., None],
        namespace: str = "vkops",
    ) -> None:
        self.namespace, self.name = namespace, schema.partition("(")[0]
        self._check, self._reference, self._plan = check, reference, plan
        library = _library_of(namespace)
        library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(getattr(torch.ops, namespace), self.name).default
        parameters = internals.schema(self.overload).arguments
        self._names = [parameter.name for parameter in parameters]
        self._defaults = [parameter.default_value for parameter in parameters]
        for key, kernel in (
            (KEY, eager.cached(internals.untraced(self._on_vulkan), traceable=namespace == "vkops")),
            ("CPU", self._on_cpu),
            ("CompositeExplicitAutograd", self._on_other_device),
            ("Autograd", self._without_autograd),
        ):
            library.impl(self.name, internals.untraced(kernel), key)
        internals.register_fake(library, self.overload, self._on_fake)
        DEFINED.add(self.overload)
        if namespace == "vkops":
            OPERATORS[self.name] = self
            symbolic_tensor.HANDLERS[self.overload] = self._on_vulkan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.overload(*args, **kwargs)

    def check_via_dispatcher(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Like `check`, but goes through the dispatcher, which first validates the types of a user's arguments."""
        self._on_one_device(args, kwargs)
        return self.overload(*(_on_meta(a) if isinstance(a, torch.Tensor) else a for a in args), **kwargs)

    def check(self, *args: Any, **kwargs: Any) -> Any:
        """Validates the arguments, which may be on any one device, and returns the result as a meta tensor."""
        return self._check(*map(_on_meta, self._on_one_device(args, kwargs)))

    def plans(self, arguments: Sequence[Any], limits: Limits, candidates: bool = False) -> list[Plan]:
        """Returns the plans for a call, as `planning.plans` does. The results are the plans' last operands."""
        return planning.plans(self._fill, (*arguments, self.check(*arguments)), limits, candidates)

    def into(self, result: Any, *args: Any, **kwargs: Any) -> None:
        """Computes the operator into the existing tensor `result`.

        The operator's plan must respect the strides of `result`, and must work if `result` is also an argument.
        """
        planning.run_plan(self._fill, *self._complete(args, kwargs), result)

    def _fill(self, planner: Planner, *arguments: Any) -> None:
        """Calls the plan function, unless the result, which is the last of `arguments`, is empty."""
        result = arguments[-1]
        if any(part.numel for part in ((result,) if isinstance(result, Operand) else result)):
            self._plan(planner, result, *arguments[:-1])

    def _on_vulkan(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self._complete(args, kwargs)
        result = _map_results(_empty_on_device, self.check(*arguments))
        try:
            self.into(result, *arguments)
        except NoShader as reason:
            return fallback.on_cpu(self.overload.name(), str(reason), self._on_cpu, *arguments)
        return result

    def _complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns all the arguments by position, with the defaults that the dispatcher leaves out filled in."""
        arguments = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            arguments[self._names.index(name)] = value
        return arguments

    def _on_one_device(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns all the arguments as `_complete` does, and raises unless their tensors are on the same device."""
        arguments = self._complete(args, kwargs)
        checks.same_device(self.name, **dict(zip(self._names, arguments, strict=True)))
        return arguments

    def _on_cpu(self, *args: Any, **kwargs: Any) -> Any:
        like = self.check(*args, **kwargs)
        with internals.without_autocast():
            return _map_results(_with_layout_of, like, self._reference(*self._complete(args, kwargs)))

    def _on_fake(self, *args: Any, **kwargs: Any) -> Any:
        return self._check(*self._on_one_device(args, kwargs))

    def _on_other_device(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Raises a helpful error. This is the kernel for all unsupported devices and layouts."""
        self._on_one_device(args, kwargs)
        first = next(leaf for leaf in internals.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor))
        advice = ", or use torch_vkops.functional, which does" if self.namespace == "vkops" else ""
        raise RuntimeError(
            f"torch.ops.{self.namespace}.{self.name} takes dense tensors on {DEVICE} or the CPU, but got one on "
            f"{first.device} with layout {first.layout}. Move it{advice}."
        )

    def _without_autograd(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the operator below autograd, and warns once if a gradient was expected. This is the autograd kernel."""
        refuse_derivatives(self.name, args)
        if torch.is_grad_enabled() and internals.any_requires_grad(*args):
            warn_no_gradient()
        with internals.below_autograd():
            return self.overload(*args, **kwargs)
