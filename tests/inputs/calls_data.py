"""Calls that move data."""

import torch
from draws import call
from support import FLOATS
from table import ANY, NUMBERS, Quirk, add, alike, aten, each, magnitudes, mark, with_number


def resized(x, dim, size):
    return [size if i == dim % x.dim() else n for i, n in enumerate(x.shape)]


def cat(d):
    dim = d.dim(x := d.input(1))
    return call(torch.cat, [x, *(d.tensor(*resized(x, dim, d.size())) for _ in range(d.one_of(0, 1, 2, 9)))], dim)


def gather(d):
    dim = d.dim(x := d.input(1))
    return call(torch.gather, x, dim, d.indices(x.shape[dim], *resized(x, dim, d.size())))


def scatter(d):
    dim = d.dim(x := d.input(1))
    index = d.laid_out(torch.rand(x.shape).argsort(dim).narrow(dim, 0, min(x.shape[dim], 3)), expand=False)
    return call(torch.scatter, x, dim, index, d.tensor(*x.shape) if d.flag() else d.number())


def index_copy(d):
    index = d.distinct((x := d.input(1)).shape[dim := d.dim(x)])
    return call(torch.index_copy, x, dim, index, d.tensor(*resized(x, dim, len(index))))


def scatter_add(d):
    dim = d.dim(x := d.input(1))
    shape = resized(x, dim, d.size())
    return call(torch.scatter_add, x, dim, d.indices(x.shape[dim], *shape), d.tensor(*shape))


def scatter_reduce(d):
    reduce = d.one_of("sum", "amax", "amin")
    return call(torch.scatter_reduce, *scatter_add(d).args, reduce, include_self=d.flag())


def index_add(d):
    index = d.indices((x := d.input(1)).shape[dim := d.dim(x)], d.size())
    return call(torch.index_add, x, dim, index, d.tensor(*resized(x, dim, len(index))), alpha=d.one_of(1, 1, 2))


def index_put_accumulate(d):
    index = d.indices(len(x := d.input(1)), d.size())
    return call(torch.index_put, x, [index], d.like(x[index]), True)


def index(d):
    x, count = d.input(1), d.size()
    chosen = d.dims(x)
    indices = [d.indices(n, count) if i in chosen else None for i, n in enumerate(x.shape[: max(chosen) + 1])]
    return call(d.one_of(aten.index, aten._unsafe_index), x, indices)


def index_put(d):
    index = d.distinct(len(x := d.input(1)))
    return call(torch.index_put, x, [index], d.like(x[index]))


def masked_scatter(d):
    x = d.input()
    return call(torch.masked_scatter, x, d.like(x, torch.bool), d.tensor(*x.shape))


def roll(d):
    dims = d.dims(x := d.input(1))
    return call(torch.roll, x, [d.randint(-9, 9) for _ in dims], dims)


def bucketize(d):
    boundaries = d.laid_out(d.values([d.size()], d.dtype).sort().values)
    return call(torch.bucketize, d.input(), boundaries, out_int32=d.flag(), right=d.flag())


def searchsorted(d):
    rows = d.tensor(*resized(x := d.input(1), -1, d.size()))
    ascending, sorter = rows.sort()
    rows, sorter = (rows, d.laid_out(sorter)) if d.flag() else (d.laid_out(ascending), None)
    return call(torch.searchsorted, rows, x, side=d.one_of(None, "left", "right"), sorter=sorter)


add(
    "data",
    ANY,
    cat=cat,
    stack=lambda d: call(torch.stack, [x := d.input(), d.tensor(*x.shape)], d.randint(0, x.dim())),
    flip=lambda d: call(torch.flip, x := d.input(), d.dims(x)),
    roll=roll,
    repeat=lambda d: call(torch.Tensor.repeat, x := d.input(), [d.one_of(1, 1, 2) for _ in range(x.dim() + 1)]),
    **each("tril triu", lambda d: (d.input(2), d.randint(-3, 3))),
    clone=lambda d: call(
        torch.clone, d.input(), memory_format=d.one_of(torch.preserve_format, torch.contiguous_format)
    ),
    cast=lambda d: call(torch.Tensor.to, d.input(), d.one_of(*FLOATS, torch.bool), copy=True),
    copy=lambda d: call(aten.copy, *alike(2)(d)),
    fill=lambda d: call(torch.fill, *with_number(d)),
    reshape=lambda d: call(torch.reshape, d.input(), [-1]),
    zero=lambda d: call(aten.zero, d.input()),
)
mark("data", copy=Quirk.ANY_DEVICES)
add(
    "indexing",
    ANY,
    gather=gather,
    scatter=scatter,
    index=index,
    index_put=index_put,
    index_copy=index_copy,
    index_select=lambda d: call(torch.index_select, x := d.input(1), i := d.dim(x), d.indices(x.shape[i], d.size())),
    index_fill=lambda d: call(torch.index_fill, x := d.input(1), i := d.dim(x), d.indices(x.shape[i], 3), d.number()),
    take=lambda d: call(torch.take, x := d.input(), d.indices(x.numel(), d.size(), d.size())),
    embedding=lambda d: call(torch.embedding, x := d.input(2, 2), d.indices(len(x), d.size(), d.size())),
)
add("indexing", ANY, magnitudes, 1e30, scatter_add=scatter_add, index_add=index_add, accumulate=index_put_accumulate)
add(
    "indexing",
    NUMBERS,
    lambda c: magnitudes(c._replace(args=(*c.args[:4], "sum"))),
    1e30,
    scatter_reduce=scatter_reduce,
)
mark("indexing", accumulate=Quirk.INDICES_MAY_BE_ON_THE_CPU)
mark("indexing", index=Quirk.INDICES_MAY_BE_ON_THE_CPU, index_put=Quirk.INDICES_MAY_BE_ON_THE_CPU)
add(
    "masks",
    ANY,
    masked_scatter=masked_scatter,
    nonzero_static=lambda d: call(torch.nonzero_static, d.input(1), size=d.size(), fill_value=d.one_of(-1, 2**40)),
)
add("data", (torch.float32,), histc=lambda d: call(torch.histc, d.input(), d.one_of(1, 7, 3000), -2, d.one_of(2, 2.5)))
add("searchsorted", NUMBERS, bucketize=bucketize, searchsorted=searchsorted)
