"""`torch_vkops.define_operator`, which turns a user's shader into an operator by the same route as our own."""

import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_vkops.custom import source
from torch_vkops.custom.binding import Binding
from torch_vkops.custom.shader import UserShader
from torch_vkops.dispatch import library
from torch_vkops.dispatch.library import TORCH_NAMESPACES, Operator
from torch_vkops.execution import eager
from torch_vkops.torch_device import internals

_FORM = 'such as "mine::scale(Tensor x, float by) -> Tensor"'
_lock = threading.Lock()
_defined: dict[str, tuple[Any, Binding]] = {}  # the schema and the newest binding, by qualified name


def _is_taken(owner: object, name: str, kind: type) -> bool:
    """Returns whether `owner` has an attribute `name` that is not a `kind`, and so would hide the new operator."""
    try:
        return not isinstance(inspect.getattr_static(owner, name), kind)
    except AttributeError:
        return False


def _parse_schema(text: str) -> Any:
    """Parses a schema, and raises `ValueError` if `define_operator` does not support it."""
    try:
        schema = internals.parse_schema(text)
    except RuntimeError as error:
        raise ValueError(f"expected a schema, {_FORM}, but got {text!r}: {error}") from None
    types = [str(argument.type) for argument in schema.arguments if "Tensor" in str(argument.type)]
    namespace, _, name = schema.name.rpartition("::")
    for broken, rule in (
        (not namespace, "a namespace"),
        (namespace in ("vkops", *TORCH_NAMESPACES), "a namespace of your own"),
        (_is_taken(torch.ops, namespace, type(torch.ops.aten)), "a namespace that is no attribute of torch.ops"),
        (_is_taken(torch.ops.vkops, name, type(torch.ops.aten.add)), "a name that is no attribute of a namespace"),
        (schema.overload_name, "a name with no overload"),
        ("Tensor" not in types, "a Tensor argument"),
        (set(types) - {"Tensor", "Optional[Tensor]"}, "no lists of tensors"),
        (any(argument.name == "count" for argument in schema.arguments), "no argument named count"),
        ({str(result.type) for result in schema.returns} != {"Tensor"}, "results that are all Tensors"),
        (any(item.alias_info for item in (*schema.arguments, *schema.returns)), "no written or aliased tensors"),
    ):
        if broken:
            raise ValueError(f"expected a schema with {rule}, {_FORM}, but got {text!r}")
    return schema


def define_operator(
    schema: str,
    shader: source.Source,
    *,
    shape: Callable[..., Any],
    reference: Callable[..., Any],
    parameters: Callable[..., Mapping[str, Any]] | None = None,
) -> Callable[..., Any]:
    """Defines the operator `torch.ops.<namespace>.<name>` from a compute shader, and returns the operator.

    `shader` is GLSL text, SPIR-V bytes, or the `Path` of a file that holds either. Its push constants must list a
    `readonly` buffer named after each tensor argument, a writable buffer for each result, and then the other values,
    which include `uint count`.

    The three functions get all of the operator's arguments by position. `shape` returns empty tensors like the results,
    and `reference` computes the results on the CPU. `parameters` returns a dict of the shader's constants that are not
    arguments of the operator. `count` is the number of invocations, and defaults to the number of elements in the first
    result.
    """
    parsed = _parse_schema(schema)
    qualified = parsed.name
    functions = {"shape": shape, "reference": reference} | ({} if parameters is None else {"parameters": parameters})
    for role, function in functions.items():
        if not callable(function):
            raise TypeError(f"{qualified}: `{role}` must be a function, but is {function!r}")
    binding = Binding(parsed, UserShader(qualified, source.load(qualified, shader)), shape, reference, parameters)
    namespace, _, name = qualified.partition("::")
    with _lock:
        before = _defined.get(qualified)
        if before is None:
            Operator(
                schema.partition("::")[2].strip(),
                lambda *arguments: _defined[qualified][1].check(*arguments),
                lambda *arguments: _defined[qualified][1].reference(*arguments),
                lambda *arguments: _defined[qualified][1].plan(*arguments),
                namespace,
            )
        elif str(before[0]) != str(parsed):
            raise ValueError(f"{before[0]} is defined already, and a schema cannot change. Choose another name.")
        _defined[qualified] = parsed, binding
        if before:
            eager.forget()
            library.redefinitions += 1
            if "torch._dynamo" in sys.modules:
                torch.compiler.reset()
    return getattr(getattr(torch.ops, namespace), name)
