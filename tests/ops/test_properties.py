"""Drawn shapes, layouts and dtypes. The draws are the same on every run, and few, since each costs a pipeline."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support import FLOATS, INTEGERS, assert_same_layout, call, label, plain_path

from ops.epilogues import fused
from ops.oracles import check
from ops.samples import T

# Shrinking would make hundreds of pipelines.
few = settings(max_examples=8, phases=[Phase.generate])
paths = pytest.mark.parametrize(
    ("dtypes", "path"),
    [(FLOATS[1:], contextlib.nullcontext), (FLOATS, plain_path)],
    ids=["cooperative_matrices_if_any", "plain"],
)
channel_counts = st.sampled_from([8, 3, 2, 5, 12, 16, 20, 33, 64])


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@st.composite
def tensors(draw, shape, dtype, channels_last=False):
    """Dense, at an odd offset, or a slice of a longer dimension."""
    torch.manual_seed(draw(st.integers(0, 99)))
    kind = draw(st.sampled_from(["dense", "dense", "dense", "offset", "slice"]))
    if kind != "slice":
        return T(*shape, offset=draw(st.integers(1, 4)) if kind == "offset" else 0).make(dtype, channels_last)
    dim, gap = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([1, 8]))
    longer = [size + gap * (d == dim) for d, size in enumerate(shape)]
    return T(*longer).make(dtype, channels_last).narrow(dim, gap, shape[dim])


@st.composite
def convolutions(draw, dtypes, channels_last, depthwise=False):
    dtype = draw(st.sampled_from(dtypes))
    if depthwise:
        groups, inputs, outputs = draw(channel_counts), 1, draw(st.sampled_from([1, 1, 1, 2, 3, 4]))
    else:
        groups, inputs, outputs = draw(st.sampled_from([1, 1, 2, 3])), draw(channel_counts), draw(channel_counts)
    kernel, stride, padding, dilation = (draw(pairs(*bounds)) for bounds in ((1, 5), (1, 3), (0, 3), (1, 3)))
    least = [max(1, (k - 1) * d + 1 - 2 * p) for k, d, p in zip(kernel, dilation, padding, strict=True)]
    image = [size + draw(st.integers(0, 17)) for size in least]
    x = draw(tensors((draw(st.integers(1, 3)), groups * inputs, *image), dtype, channels_last))
    w = draw(tensors((groups * outputs, inputs, *kernel), dtype, channels_last and draw(st.booleans())))
    bias = draw(st.none() | tensors((groups * outputs,), dtype))
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return (x, w, bias), options | {"activation": draw(st.sampled_from(["none", "relu", "relu1", "relu6"]))}


layouts = pytest.mark.parametrize("channels_last", [False, True], ids=["nchw", "channels_last"])


@pytest.mark.exhaustive
@paths
@layouts
@few
@given(data=st.data())
def test_conv2d(dtypes, path, channels_last, data):
    args, options = data.draw(convolutions(dtypes, channels_last))
    with path():
        check("conv2d", *args, **options)


@layouts
@few
@given(data=st.data())
def test_depthwise_conv2d(channels_last, data):
    args, options = data.draw(convolutions(FLOATS, channels_last, depthwise=True))
    check("conv2d", *args, **options)


@pytest.mark.exhaustive
@paths
@few
@given(data=st.data())
def test_matmul(dtypes, path, data):
    dtype, batch = data.draw(st.sampled_from(dtypes)), data.draw(st.sampled_from([(), (2,), (3,)]))
    m, n, k = (data.draw(st.sampled_from([40, 1, 2, 7, 8, 30, 66, 128, 130, 257])) for _ in range(3))

    def matrix(rows, columns):
        if data.draw(st.booleans()):
            return data.draw(tensors((*batch, columns, rows), dtype)).mT
        return data.draw(tensors((*batch, rows, columns), dtype))

    bias, residual = (data.draw(st.none() | tensors(shape, dtype)) for shape in ((n,), (*batch, m, n)))
    with path():
        check("_matmul", matrix(m, k), matrix(k, n), bias, **fused(dtype, residual, scale=-0.75))


@layouts
@few
@given(data=st.data())
def test_local_response_norm(channels_last, data):
    image = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    shape = (data.draw(st.integers(1, 3)), data.draw(channel_counts), *image)
    x = data.draw(tensors(shape, data.draw(st.sampled_from(FLOATS)), channels_last))
    check("local_response_norm", x, data.draw(st.integers(1, 12)), alpha=0.7, beta=data.draw(st.floats(0.25, 2)))


@pytest.mark.parametrize("dtypes", [FLOATS, INTEGERS], ids=lambda dtypes: label(dtypes[0]))
@few
@given(data=st.data())
def test_sums(dtypes, data):
    shape = data.draw(st.lists(st.sampled_from([3, 1, 2, 8, 13]), min_size=1, max_size=4))
    shape[data.draw(st.integers(0, len(shape) - 1))] = data.draw(st.sampled_from([30, 5, 64, 258, 1030]))
    x = data.draw(tensors(shape, data.draw(st.sampled_from(dtypes))))
    x = x.permute(data.draw(st.permutations(range(len(shape)))))
    dims = data.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, unique=True))
    check("sum", x, dims, data.draw(st.booleans()))
    check("cumsum", x, dims[0])


@st.composite
def permuted(draw, shape):
    order = draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1)]) | st.permutations(range(4)))
    return torch.empty_permuted(shape, order).fill_(1)


@settings(max_examples=300)
@given(data=st.data())
def test_conv2d_chooses_the_memory_format_as_pytorch_does(data):
    """Sizes of 1 make strides ambiguous. This needs no pipeline."""
    batch, inputs, outputs, height, width = (data.draw(st.sampled_from([4, 1])) for _ in range(5))
    kernel = data.draw(st.sampled_from([3, 1]))
    x, w = data.draw(permuted((batch, inputs, height, width))), data.draw(permuted((outputs, inputs, kernel, kernel)))
    assert_same_layout(call(torch.ops.vkops.conv2d, "meta", x, w, padding=1), F.conv2d(x, w, padding=1))
