"""Matches a schema to a user's shader, and derives the operator's check, CPU reference and plan from the two."""

import ctypes
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_vkops.custom.shader import UserShader
from torch_vkops.ops.copy import strided
from torch_vkops.plan.operand import VECTOR_BYTES, Operand
from torch_vkops.plan.planner import Planner, check_indexable

_RANGES = {"i": ("int", -(2**31), 2**31), "I": ("uint", 0, 2**32)}


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, list | tuple) and not isinstance(result, torch.Size) else (result,)


def _listed(names: Any) -> str:
    return ", ".join(names) or "none"


def _as_uint32(value: Any) -> int:
    """Returns the bits of an int or a float32 as an unsigned integer, the form of a specialization constant."""
    return ctypes.c_uint32.from_buffer(ctypes.c_float(value)).value if isinstance(value, float) else value % 2**32


def _contiguous_meta(value: Any) -> Any:
    """Converts an argument for the user's functions: a tensor or operand becomes a contiguous meta tensor."""
    if isinstance(value, torch.Tensor | Operand):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return list(value) if isinstance(value, tuple) else value


def _aligned(planner: Planner, operand: Operand) -> Operand:
    """Returns `operand`, or a copy if it is not contiguous and 16-byte aligned, as buffer references assume."""
    if not operand.numel or (operand.is_dense() and operand.vector() * operand.itemsize == VECTOR_BYTES):
        return operand
    copy = planner.scratch(operand.shape, operand.dtype)
    strided.copy(planner, copy, operand)
    return copy


class Binding:
    """The three functions that `Operator` needs, for a user's shader.

    The constructor raises `ValueError` if the schema and the shader disagree.
    """

    def __init__(
        self,
        schema: Any,
        shader: UserShader,
        shape: Callable[..., Any],
        reference: Callable[..., Any],
        parameters: Callable[..., Mapping[str, Any]] | None,
    ) -> None:
        self._title, self._shader = schema.name, shader
        self._shape, self._reference, self._parameters = shape, reference, parameters
        self._names = [argument.name for argument in schema.arguments]
        self._inputs = [argument.name for argument in schema.arguments if "Tensor" in str(argument.type)]
        self._outputs = [name for name, buffer in shader.buffers.items() if buffer.writes]
        readable = [name for name in shader.buffers if name not in self._outputs]
        if set(readable) != set(self._inputs):
            raise ValueError(
                f"{self._title}: each tensor needs a `readonly` buffer of its name in the push constants, "
                f"but the tensors are {_listed(self._inputs)}, and those buffers are {_listed(readable)}"
            )
        if len(self._outputs) != len(schema.returns):
            raise ValueError(
                f"{self._title}: the schema has {len(schema.returns)} results, "
                f"but the buffers that the shader can write are {_listed(self._outputs)}"
            )
        self._formats = shader.values | shader.constants
        if parameters is None:
            self._check_given({"count", *self._names})
            if unused := [name for name in self._names if name not in self._formats and name not in self._inputs]:
                raise ValueError(
                    f"{self._title}: the shader has no constant for {_listed(unused)}; it has "
                    f"{_listed(self._formats)}. Pass `parameters` if that is intended."
                )

    def check(self, *arguments: Any) -> Any:
        """Checks the dtypes against the shader's buffers, and returns empty tensors like the results."""
        named = dict(zip(self._names, arguments, strict=True))
        given = {name: named[name] for name in self._inputs if named[name] is not None}
        results = self._checked_results("shape", self._shape(*arguments))
        for name, tensor in (given | dict(zip(self._outputs, results, strict=True))).items():
            buffer = self._shader.buffers[name]
            if tensor.dtype not in buffer.dtypes:
                raise RuntimeError(
                    f"{self._title}: {name} is {tensor.dtype}, but the shader's buffer holds {buffer.element}, "
                    f"which takes {' or '.join(map(str, buffer.dtypes))}"
                )
        first = next(iter(given.values()))
        return self._tensor_or_tuple([first.new_empty(result.shape, dtype=result.dtype) for result in results])

    def reference(self, *arguments: Any) -> Any:
        """Calls the user's `reference`, and checks that its results have the shapes that `shape` gives."""
        metas = [_contiguous_meta(argument) for argument in arguments]
        wanted = _as_tuple(self.check(*metas))
        if any(like.numel() for like in wanted):
            self._constant_values(wanted[0].numel(), metas)  # raises for the same arguments as on the device
        results = self._checked_results("reference", self._reference(*arguments))
        for result, like in zip(results, wanted, strict=True):
            if result.shape != like.shape:
                raise RuntimeError(
                    f"{self._title}: `reference` gave the shape {tuple(result.shape)}, and `shape` {tuple(like.shape)}"
                )
        return self._tensor_or_tuple([result.clone() for result in results])  # they may be views of arguments

    def plan(self, planner: Planner, result: Any, *arguments: Any) -> None:
        """Adds the shader's launch. A result is zeroed first if the shader can read it, or if `count` is 0."""
        shader, named = self._shader, dict(zip(self._names, arguments, strict=True))
        results = (result,) if isinstance(result, Operand) else result
        values = self._constant_values(results[0].numel, [_contiguous_meta(argument) for argument in arguments])
        constants = {name: _as_uint32(values[name]) for name in shader.constants if name in values}
        groups = shader.groups(values["count"], constants, planner.limits)
        pushed = {name: named[name] and _aligned(planner, named[name]) for name in self._inputs}
        for name, output in zip(self._outputs, results, strict=True):
            pushed[name] = output
            if output.numel and (shader.buffers[name].reads or not groups):
                strided.fill(planner, output, bytes(output.itemsize))
        if groups:
            planner.add(shader.name, groups, constants, pushed | {name: values[name] for name in shader.values})

    def _tensor_or_tuple(self, results: Sequence[torch.Tensor]) -> Any:
        return tuple(results) if len(results) > 1 else results[0]

    def _checked_results(self, function: str, returned: Any) -> tuple[torch.Tensor, ...]:
        """Returns what the user's `function` returned as a tuple, and raises unless that is one tensor per result."""
        results = _as_tuple(returned)
        if len(results) != len(self._outputs) or not all(isinstance(item, torch.Tensor) for item in results):
            raise TypeError(
                f"{self._title}: `{function}` must return a tensor for each of {_listed(self._outputs)}, "
                f"but returned {_listed(type(item).__name__ for item in results)}"
            )
        return results

    def _check_given(self, names: Any) -> None:
        """Raises unless `names` includes every push constant that is not a buffer."""
        if missing := [name for name in self._shader.values if name not in names]:
            raise ValueError(
                f"{self._title}: nothing gives a value to the push constant {_listed(missing)}. "
                "Add an argument of that name, or return the value from `parameters`."
            )

    def _constant_values(self, count: int, arguments: Sequence[Any]) -> dict[str, Any]:
        """Returns the shader's push and specialization constants by name, from the arguments and `parameters`."""
        derived = self._parameters(*arguments) if self._parameters else {}
        if not isinstance(derived, Mapping):
            raise TypeError(f"{self._title}: `parameters` must return a dict, but returned {type(derived).__name__}")
        if unknown := [str(name) for name in derived if name not in self._formats]:
            raise ValueError(
                f"{self._title}: `parameters` returned {_listed(unknown)}, but the shader has {_listed(self._formats)}"
            )
        given = dict(zip(self._names, arguments, strict=True)) | {"count": count} | dict(derived)
        self._check_given(given)
        values = {name: self._converted(name, given[name]) for name in self._formats if name in given}
        if values["count"] < 0:
            raise ValueError(f"{self._title}: count is {values['count']}")
        check_indexable(f"the launch of {self._title}", values["count"])
        return values

    def _converted(self, name: str, value: Any) -> Any:
        """Converts `value` to the type that the shader declares for `name`, and raises if it does not fit."""
        format = self._formats[name]
        items = tuple(value) if isinstance(value, list | tuple) else (value,)
        kind, low, high = _RANGES.get(format[0], ("float", 0, 0))
        declared = kind if len(format) == 1 else f"{len(format)} of {kind}"
        number = numbers.Real if kind == "float" else numbers.Integral
        if len(items) != len(format) or not all(isinstance(item, number) for item in items):
            raise TypeError(f"{self._title}: {name} is {value!r}, but the shader declares {declared}")
        if kind != "float" and not all(low <= item < high for item in items):
            raise ValueError(f"{self._title}: {name} is {value!r}, which does not fit the shader's {declared}")
        items = tuple(map(float if kind == "float" else int, items))
        return items if len(items) > 1 else items[0]
