"""Whatever sizes and scalars a template accepts, it gives exactly the plan that capturing the call would."""

import contextlib
import math
from unittest import mock

import pytest
from calls import GROUPS
from support import forget_plans, moved
from torch.utils._pytree import tree_leaves, tree_map

from torch_vkops.execution import calls, capture, templates
from torch_vkops.execution.bound import layout_at
from torch_vkops.torch_device import tensors

pytestmark = [pytest.mark.property, pytest.mark.no_device, pytest.mark.filterwarnings("ignore::UserWarning")]
SCALARS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 0.37, 7e4, -1e39, math.inf, math.nan)
WHOLE = (0, 1, 2, 3, -1, 300, 2**31, 2**62)


class Found(Exception):
    """Stops a call at its first kernel that launches anything. Its arguments are those of that kernel's call."""


def first_kernel(call):
    def stop(kernel, args, kwargs, traceable, overlap, bind=templates.bind):
        captured = traceable and not overlap and calls.capture_call(kernel, args, kwargs, False)
        if captured and captured.captured.plan.launches:
            raise Found(kernel, args, kwargs, captured)
        return bind(kernel, args, kwargs, traceable, overlap)

    given = call.map(moved)
    forget_plans()
    try:
        with mock.patch.object(templates, "bind", stop):
            given.run()
    except Found as found:
        return found.args
    except Exception:
        return None


def comparable(value):
    """Nested numbers as lists, with a text for each float, so that NaN equals NaN and 0.0 differs from -0.0."""
    if isinstance(value, tuple | list):
        return list(map(comparable, value))
    return repr(value) if isinstance(value, float) else value


def numbers_of(args, kwargs):
    templates._split((*args, *kwargs.values()), [], numbers := [])
    return numbers


def resized(tensor, old, new):
    """A placeholder with `new` for each size of `old`, and the same memory order, gaps and alignment."""
    shape, strides = [new if size == old else size for size in tensor.shape], list(tensor.stride())
    span = new_span = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], tensor.shape[dim])):
        if stride := strides[dim]:
            strides[dim] = stride // span * new_span + stride % span
            span, new_span = stride * max(tensor.shape[dim], 1), strides[dim] * max(shape[dim], 1)
    layout = layout_at(tensor, tensors.locate(tensor)[1])
    return capture.placeholder_tensor(layout._replace(shape=tuple(shape), strides=tuple(strides)))


def varied(draw, arguments):
    """The same arguments with another size, or another scalar."""
    leaves = tree_leaves(arguments)
    sizes = [size for leaf in leaves if tensors.is_ours(leaf) for size in leaf.shape]
    if sizes and draw.random() < 0.7:
        old, in_scalars = draw.choice(sizes), draw.flag()
        new = draw.one_of(0, 1, old + 1, old + 2, old + 4, old + 8, old + 16, 2 * old, 3 * old, 16 * old)
        new += 4096 * (len(sizes) < 9 and sizes.count(old) < 4 and draw.random() < 0.1)

        def change(leaf):
            if tensors.is_ours(leaf):
                return resized(leaf, old, new)
            return new if in_scalars and type(leaf) is int and leaf == old else leaf

        return tree_map(change, arguments)
    others = {float: SCALARS, int: WHOLE}
    return tree_map(lambda x: draw.choice(others[type(x)]) if type(x) in others and draw.flag() else x, arguments)


@pytest.mark.parametrize("group", [group for group in GROUPS if group != "searchsorted"])  # it cannot be traced
def test_a_template_gives_what_a_capture_does(group, seed):
    accepted = 0
    for index, entry in enumerate(GROUPS[group] * max(1, 24 // len(GROUPS[group]))):
        draw, call = entry.draw(f"{seed} {index}")
        if not (found := first_kernel(call)):
            continue
        kernel, args, kwargs, first = found
        others = [varied(draw, (args, kwargs)) for _ in range(24)]
        numbers, drawn = numbers_of(args, kwargs), [numbers_of(*other) for other in others]
        varying = [len(set(map(repr, column))) > 1 for column in zip(numbers, *drawn, strict=True)]
        if not (arithmetic := templates._trace(kernel, args, kwargs, numbers, varying, first)):
            continue
        for other, its_numbers in zip(others, drawn, strict=True):
            bound = None
            with contextlib.suppress(Exception):
                bound = arithmetic(its_numbers)
            if bound and its_numbers != numbers:
                captured = calls.capture_call(kernel, *other, False)
                where = f"{entry.name}: {call} with {its_numbers} for {numbers}"
                assert captured and captured.form() == first.form(), where
                assert comparable(bound) == comparable(captured.numbers()), where
                accepted += 1
    assert accepted
