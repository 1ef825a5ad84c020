"""Calls of the reductions and normalisations."""

import math

import torch
import torch.nn.functional as F
from draws import call
from support import FLOATS
from table import ANY, NUMBERS, Quirk, add, at_least_1, aten, each, itself, largest, magnitudes, mark, one


def over_dims(d):
    return (x := d.input()), d.dims(x), {"keepdim": d.flag()}


def over_dim(d):
    return (x := d.input()), {"dim": d.dim(x), "keepdim": d.flag()}


def along(d):
    return (x := d.input()), d.dim(x)


def spread(d):
    return (x := d.input()), d.dims(x), {"correction": d.one_of(0, 1), "keepdim": d.flag()}


def spread_terms(c):
    """The deviation is relatively accurate, but for float64's own rounding of the mean."""
    size = torch.mean(c.args[0].abs(), c.args[1], c.kwargs["keepdim"])
    result = c.run()
    floor = 1e-9 * size + 1e-13
    floor = floor**2 if c.function in (torch.var, torch.var_mean) else floor
    return (result[0] + floor, size) if isinstance(result, tuple) else result + floor


def short_product(function):
    return lambda d: call(function, x[..., :5] if (x := d.input()).dim() else x, -1)


add(
    "reductions", ANY, magnitudes, 1e30, **each("sum", over_dims), **each("cumsum", along), **each("sum__with_all", one)
)
add("reductions", FLOATS, magnitudes, 1e30, **each("mean nansum", over_dims))
add("reductions", ANY, itself, 1e6, prod=short_product(torch.prod), cumprod=short_product(torch.cumprod))
add("reductions", ANY, **each("amax amin any all", over_dims), **each("max min aminmax", over_dim))
add("reductions", NUMBERS, **each("argmax argmin", over_dim), **each("argmax__with_all max__with_all", one))
add("reductions", ANY, count_nonzero=lambda d: call(torch.count_nonzero, x := d.input(), d.dims(x)))
add("statistics", FLOATS, spread_terms, math.inf, True, **each("var std var_mean std_mean", spread))
add("statistics", FLOATS, at_least_1, **each("logsumexp", over_dims))
add(
    "statistics",
    FLOATS,
    itself,
    1e6,
    vector_norm=lambda d: call(torch.linalg.vector_norm, x := d.input(), d.one_of(2, 1, 0, 3, math.inf), d.dims(x)),
    norm=lambda d: call(aten.norm, x := d.input(), 2, d.dims(x)),
)
add("statistics", FLOATS, lambda c: c.run() + 1e-3, **each("softmax", along))
add("statistics", FLOATS, at_least_1, 1e30, **each("log_softmax", along))


def normalised(c):
    return largest(c._replace(args=c.args[1:])) * 4 + c.run().abs()


def layer_norm(d):
    x = d.input(1)
    shape = list(x.shape[-d.randint(1, x.dim()) :])
    return call(F.layer_norm, x, shape, d.maybe(*shape), d.maybe(*shape))


def group_norm(d):
    channels = (x := d.input(2)).shape[1]
    groups = d.choice([n for n in (1, 2, 3, 4) if channels % n == 0])
    return call(torch.group_norm, x, groups, d.finite(channels), d.finite(channels))


def batch_norm(d):
    channels = (x := d.input(2)).shape[1]
    return call(F.batch_norm, x, d.finite(channels), d.positive(channels), d.finite(channels), d.finite(channels))


def weight_norm(d):
    x = d.input(2, 4)
    x = x if len(x) else d.tensor(2, 0)  # with no rows, the CPU's kernel divides by zero
    return call(torch._weight_norm, x, d.finite(len(x), *[1] * (x.dim() - 1)), 0)


add(
    "norms",
    FLOATS,
    normalised,
    1e6,
    True,
    layer_norm=layer_norm,
    group_norm=group_norm,
    instance_norm=lambda d: call(F.instance_norm, d.input(3)),
    rms_norm=lambda d: call(F.rms_norm, x := d.input(1), [x.shape[-1]], d.maybe(x.shape[-1]), 1e-5),
    batch_norm=batch_norm,
    weight_norm=weight_norm,
)
mark("norms", group_norm=Quirk.REFUSES_EMPTY_SINCE_2_14)
add("norms", FLOATS, itself, 1e6, lrn=lambda d: call(F.local_response_norm, d.input(3, 5), d.randint(1, 9), 0.5))
