"""An operator is declared once, as a check, a CPU reference and a plan. This makes it a `torch.ops.vkops` operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_vkops import fallback, runtime, tuning
from torch_vkops.backend import dispatch, module, tensors
from torch_vkops.backend.registration import DEVICE, KEY
from torch_vkops.errors import warn
from torch_vkops.kernels.operand import Operand, extent
from torch_vkops.kernels.plan import NoShader, Plan, Planner
from torch_vkops.program import PLANS_KEPT, Layout, Program, layout_at
from torch_vkops.runtime.adapters import Limits
from torch_vkops.runtime.allocator import Buffer

_library = torch.library.Library("vkops", "DEF")
OPERATORS: dict[str, Operator] = {}

Signature = tuple[Any, ...]  # an operator's arguments, with a Layout for each tensor and a tuple for each list


@functools.cache
def warn_no_gradient() -> None:
    warn(
        "torch_vkops operators are for inference: no gradient flows through them. "
        "Run under torch.no_grad() or torch.inference_mode() to silence this."
    )


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@dataclass
class _Prepared:
    """What is kept for a signature."""

    result: Layout
    nbytes: int
    programs: dict[bool, Program] = field(default_factory=dict)  # by whether it is tuned


class Operator:
    """`check(*arguments)` refuses bad arguments and returns an empty tensor like the result; it is the fake kernel.
    `reference(*arguments)` computes on the CPU. `plan(planner, result, *arguments)` gets an `Operand` for each
    tensor, and adds the launches that fill a result that is not empty. All three get every argument, by position.
    """

    def __init__(
        self,
        schema: str,
        check: Callable[..., torch.Tensor],
        reference: Callable[..., torch.Tensor],
        plan: Callable[..., None],
    ) -> None:
        self.name = schema.partition("(")[0]
        self._check, self._reference, self._plan = check, reference, plan
        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.vkops, self.name).default
        parameters = dispatch.schema(self.overload).arguments
        self._names = [parameter.name for parameter in parameters]
        self._defaults = [parameter.default_value for parameter in parameters]
        self._prepared = functools.lru_cache(PLANS_KEPT)(self._prepare)
        for key, kernel in (
            (KEY, self.on_vulkan),
            ("CPU", self._on_cpu),
            ("CompositeExplicitAutograd", self._on_other_device),
            ("Autograd", self._without_autograd),
        ):
            _library.impl(self.name, dispatch.untraced(kernel), key)
        torch.library.register_fake(self.overload, self._on_fake, lib=_library)
        OPERATORS[self.name] = self

    def check_anywhere(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """As `check`, for a user's arguments, whose types the dispatcher has yet to see. Returns a meta tensor."""
        self._check_devices(self._complete(args, kwargs))
        return self.overload(*(_on_meta(a) if isinstance(a, torch.Tensor) else a for a in args), **kwargs)

    def check(self, *args: Any, **kwargs: Any) -> Layout:
        """Refuses what the operator would refuse, on any device, and returns the result's layout."""
        arguments = self._complete(args, kwargs)
        self._check_devices(arguments)
        return self._prepared(self.signature(arguments)).result

    @staticmethod
    def signature(arguments: Sequence[Any]) -> Signature:
        """For tensors that start on a vector boundary."""
        return tuple(
            layout_at(a, 0) if isinstance(a, torch.Tensor) else tuple(a) if isinstance(a, list) else a
            for a in arguments
        )

    def plans(self, signature: Signature, limits: Limits, rivals: bool = False) -> list[Plan]:
        """The plan that runs untuned, followed, if `rivals`, by the others that the tuner may choose."""
        operands: list[Operand] = []
        arguments = list(signature)
        for index, layout in enumerate(signature):
            if isinstance(layout, Layout):
                arguments[index] = layout.operand(len(operands))
                operands.append(arguments[index])
        operands.append(result := self._prepared(signature).result.operand(len(operands)))
        plans: list[Plan] = []
        while True:
            planner = Planner(limits, operands, choice=len(plans))
            if result.numel:
                self._plan(planner, result, *arguments)
            plans.append(planner.finish())
            if not rivals or len(plans) == planner.rivals:
                return plans

    def on_vulkan(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The Vulkan kernel. Other kernels for that device may call it without going through the dispatcher."""
        arguments = self._complete(args, kwargs)
        parts, places = [], []
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                if argument.device != DEVICE:
                    self._check_devices(arguments)
                places.append(place := tensors.locate(argument))
                argument = layout_at(argument, place[1])
            parts.append(tuple(argument) if type(argument) is list else argument)
        signature = tuple(parts)
        prepared = self._prepared(signature)
        buffer = tensors.allocate(prepared.nbytes)
        places.append((buffer, 0))
        tuned = bool(module.benchmark)
        if tuned not in prepared.programs:
            try:
                prepared.programs[tuned] = self._program(signature, places, tuned)
            except NoShader as reason:
                return fallback.on_cpu(f"vkops::{self.name}", str(reason), self._on_cpu, *arguments)
        prepared.programs[tuned].run(places)
        return tensors.wrap(buffer, prepared.nbytes, *prepared.result[:3])

    def _complete(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The dispatcher leaves out arguments that have their default value."""
        arguments = [*args, *self._defaults[len(args) :]]
        for name, value in kwargs.items():
            arguments[self._names.index(name)] = value
        return arguments

    def _prepare(self, signature: Signature) -> _Prepared:
        result = self._check(
            *(
                torch.empty_strided(a.shape, a.strides, dtype=a.dtype, device="meta") if isinstance(a, Layout) else a
                for a in signature
            )
        )
        return _Prepared(layout_at(result, 0), extent(result.shape, result.stride()) * result.itemsize)

    def _program(self, signature: Signature, places: Sequence[tuple[Buffer, int]], tuned: bool) -> Program:
        plans = self.plans(signature, runtime.context().limits, rivals=tuned)
        title = f"{self.name} {tuple(signature[0].shape)}"
        return Program(tuning.fastest(title, plans, places) if len(plans) > 1 else plans[0])

    def _check_devices(self, arguments: Sequence[Any]) -> None:
        devices = {n: a.device for n, a in zip(self._names, arguments, strict=True) if isinstance(a, torch.Tensor)}
        if len(set(devices.values())) > 1:
            found = ", ".join(f"{name} is on {device}" for name, device in devices.items())
            raise RuntimeError(f"{self.name} expected all tensors on one device, but {found}")

    def _on_cpu(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        layout = self.check(*args, **kwargs)
        with dispatch.without_autocast():
            result = self._reference(*self._complete(args, kwargs))
        if (result.stride(), result.dtype, result.storage_offset()) == (layout.strides, layout.dtype, 0):
            return result
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu").copy_(result)

    def _on_fake(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        arguments = self._complete(args, kwargs)
        self._check_devices(arguments)
        return self._check(*arguments)

    def _on_other_device(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._check_devices(self._complete(args, kwargs))
        raise RuntimeError(
            f"torch.ops.vkops.{self.name} takes dense tensors on {DEVICE} or the CPU, but got one on {args[0].device} "
            f"with layout {args[0].layout}. Move it, or use torch_vkops.functional, which does."
        )

    def _without_autograd(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if torch.is_grad_enabled() and dispatch.any_requires_grad(*args):
            warn_no_gradient()
        with dispatch.below_autograd():
            return self.overload(*args, **kwargs)
