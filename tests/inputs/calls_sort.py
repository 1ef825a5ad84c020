"""Calls that sort. Where the CPU's order of equal elements is unspecified, only the values are compared."""

import torch
from draws import call
from table import ANY, NUMBERS, add


def topk_values(*args):
    return torch.topk(*args).values


def kthvalue_values(*args):
    return torch.kthvalue(*args).values


def with_rank(function):
    def build(d):
        dim = d.dim(x := d.input(1))
        return call(function, x, d.randint(min(x.shape[dim], 1), x.shape[dim]), dim, d.flag())

    return build


add(
    "sort",
    ANY,
    sort=lambda d: call(torch.sort, x := d.input(), dim=d.dim(x), descending=d.flag(), stable=True),
    argsort=lambda d: call(torch.argsort, x := d.input(), dim=d.dim(x), descending=d.flag(), stable=True),
    msort=lambda d: call(torch.msort, d.input()),
)
add(
    "sort",
    NUMBERS,
    topk=with_rank(topk_values),
    kthvalue=with_rank(kthvalue_values),
    median=lambda d: call(torch.median, x := d.input(), d.dim(x), d.flag()),
    nanmedian=lambda d: call(torch.nanmedian, x := d.input(), d.dim(x), d.flag()),
)
