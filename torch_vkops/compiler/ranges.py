"""Reads the `dynamic_shapes` argument of `torch_vkops.compile`, and checks a call's sizes against it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim

from torch_vkops.torch_device import tracing

Spec = dict[int, Any]  # the `Dim` of each dynamic dimension of an input. An int counts as having the dimension 0


def _by_argument(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], given: Any) -> Any:
    """Returns `dynamic_shapes` as a pair like (args, kwargs). It is given by the model's parameters, as in export."""
    if isinstance(given, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        given = given.dynamic_shapes(model, args, kwargs)
    signature = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
    names = list(signature.bind(*args, **kwargs).arguments)
    if isinstance(given, tuple | list) and len(given) == len(names):
        given = dict(zip(names, given, strict=True))
    if not isinstance(given, Mapping) or set(given) != set(names):
        raise ValueError(f"dynamic_shapes must be a dict or tuple with an entry for each of {names}, but got {given}")
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for name in names:
        kind = signature.parameters[name].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            positional += given[name] or [None] * (len(args) - len(positional))
        elif kind is inspect.Parameter.VAR_KEYWORD:
            named |= given[name] or dict.fromkeys(kwargs.keys() - named.keys())
        elif len(positional) < len(args):
            positional.append(given[name])
        else:
            named[name] = given[name]
    return positional, named


def _specs(item: Any, given: Any) -> list[Spec]:
    """Returns a `Spec` for each leaf of the nested inputs `item`. `given` is nested in the same way."""
    children, structure = tracing.tree_flatten(item, is_leaf=lambda part: part is not item)
    if structure.is_leaf():
        return [_spec(item, given)]
    if given is None:
        given = [None] * len(children)
    elif isinstance(given, Mapping) and isinstance(item, Mapping) and given.keys() == item.keys():
        given = [given[key] for key in item]
    if not isinstance(given, tuple | list) or len(given) != len(children):
        raise ValueError(f"dynamic_shapes has {given} for a {type(item).__name__} of {len(children)} inputs")
    return [spec for pair in zip(children, given, strict=True) for spec in _specs(*pair)]


def _spec(item: Any, given: Any) -> Spec:
    if given is None:
        return {}
    sizes = _sizes(item)
    if not isinstance(item, torch.Tensor):
        given = [given]
    dims = dict(enumerate(given)) if isinstance(given, tuple | list) and len(given) == len(sizes) else given
    if not isinstance(dims, Mapping) or not all(dim in range(-len(sizes), len(sizes)) for dim in dims):
        what = f"a tensor of shape {tuple(sizes)}" if isinstance(item, torch.Tensor) else repr(item)
        raise ValueError(f"dynamic_shapes has {given} for {what}, which does not fit its dimensions")
    for dim, declared in dims.items():
        if not isinstance(declared, Dim | type(Dim.AUTO) | None) and declared != sizes[dim]:
            raise ValueError(f"dynamic_shapes has {declared!r} for a size of {sizes[dim]}. Use a torch.export.Dim")
    return {
        dim % len(sizes): each for dim, each in dims.items() if not isinstance(each, int | None) and each != Dim.STATIC
    }


def _sizes(item: Any) -> Sequence[int]:
    return item.shape if isinstance(item, torch.Tensor) else (item,) if type(item) is int else ()


def _for_export(inputs: Sequence[Any], specs: Sequence[Spec]) -> tuple[Any, ...]:
    pairs = zip(inputs, specs, strict=True)
    return tuple(dict(spec) if isinstance(item, torch.Tensor) else spec.get(0) for item, spec in pairs)


class Ranges:
    """The dynamic dimensions of a model's flattened inputs. `declared` is `dynamic_shapes` for those inputs."""

    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], given: Any) -> None:
        self._specs = _specs((args, kwargs), _by_argument(model, args, kwargs, given))
        self.declared = _for_export(inputs := tracing.tree_flatten((args, kwargs))[0], self._specs)
        self._examples = list(map(_sizes, inputs))

    def automatic(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        """Returns a `dynamic_shapes` with which any valid inputs can be exported, as dynamic as the model allows."""
        pairs = zip(inputs, self._specs, strict=True)
        return _for_export(inputs, [{dim: Dim.AUTO for dim in spec if _sizes(item)[dim] > 1} for item, spec in pairs])

    def with_example_sizes(self, index: int, found: tuple[Any, ...]) -> tuple[Any, ...]:
        """Returns the signature `found` of an input, with the example's sizes in its dynamic dimensions."""
        spec, example = self._specs[index], self._examples[index]
        if spec and isinstance(example, torch.Size):
            if isinstance(found[0], torch.Size) and len(found[0]) == len(example):
                return torch.Size([example[d] if d in spec else size for d, size in enumerate(found[0])]), *found[1:]
        elif spec and found[0] is int:
            return int, example[0]
        return found

    def check(self, inputs: Sequence[Any]) -> None:
        """Raises unless each dynamic size is in its range, and sizes that are declared with the same `Dim` agree."""
        roots: dict[str, tuple[int, int, int]] = {}  # each named Dim's value, and the input and dimension that gave it
        for index, spec in enumerate(self._specs):
            for dim, declared in spec.items():
                size, low, high = _sizes(inputs[index])[dim], declared.min, declared.max
                if low is not None and size < low:
                    raise _outside(inputs, index, dim, f"be at least {low}")
                if isinstance(high, int) and size > high:
                    raise _outside(inputs, index, dim, f"be at most {high}")
                if not isinstance(declared, Dim):
                    continue
                root, function = getattr(declared, "root", declared), getattr(declared, "fn", int)  # as for 2 * n + 1
                number, rest = divmod(size - function(0), function(1) - function(0))
                if rest:
                    raise _outside(inputs, index, dim, f"have the form {declared.__name__}")
                known, *place = roots.setdefault(root.__name__, (number, index, dim))
                if known != number:
                    cause = f"since {_named(inputs, *place)} makes {root.__name__} {known}"
                    raise _outside(inputs, index, dim, f"be {function(known)}, {cause}")


def _named(inputs: Sequence[Any], index: int, dim: int) -> str:
    return f"dimension {dim} of input {index}" if isinstance(inputs[index], torch.Tensor) else f"input {index}"


def _outside(inputs: Sequence[Any], index: int, dim: int, rule: str) -> RuntimeError:
    return RuntimeError(
        f"{_named(inputs, index, dim)} is {_sizes(inputs[index])[dim]}, but by the dynamic_shapes that this model was "
        f"compiled with it must {rule}."
    )
