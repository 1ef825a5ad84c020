"""Every family on tensors of nearly 2^31-1 elements, which is 4 GiB in fp16 and 8 GiB in fp32. Run with `-m large`.

An input repeats a short block, so the CPU can say what every element of the result must be. The period is prime, so
an index that wraps at a power of two lands on another value. A process needs up to 26 GiB on the device and 5 on the
host. TEST_LARGEST shrinks every tensor, and a test whose input is more than one allocation can hold is skipped.
"""

import copy
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from jobs import JOBS
from support import DEVICE

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.plan.operand import MAX_INDEX

pytestmark = pytest.mark.large

LARGEST = int(os.environ.get("TEST_LARGEST", MAX_INDEX))
SIDE = math.isqrt(LARGEST)
PERIOD = 13
PIECE = LARGEST // 32  # elements. Tensors are made and checked through views this small, whose indices cannot wrap
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCES = {FP32: 1e-4, FP16: 4e-3, BF16: 2e-2}  # as parts of the largest expected value


@pytest.fixture(autouse=True)
def _without_gradients_or_a_cache():
    with torch.no_grad():
        yield
    torch.vulkan.empty_cache()


def empty(*shape, dtype):
    if math.prod(shape) * dtype.itemsize > runtime.adapter().max_allocation:
        pytest.skip(f"the device allocates at most {runtime.adapter().max_allocation:,} bytes in one piece")
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def small(*shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return (torch.randperm(math.prod(shape)) % 101).view(shape).to(dtype)


def pieces(tensor, block):
    """Views that cover `tensor`, each with what it holds if `block` repeats along the first dimension."""
    block, whole = block.to(DEVICE), len(tensor) // PERIOD * PERIOD
    for piece in tensor[:whole].split(max(PIECE // block.numel(), 1) * PERIOD) if whole else ():
        yield piece.unflatten(0, (-1, PERIOD)), block
    if whole < len(tensor):
        yield tensor[whole:], block[: len(tensor) - whole]


def periodic(block, length):
    tensor = empty(length, *block.shape[1:], dtype=block.dtype)
    for piece, values in pieces(tensor, block):
        piece.copy_(values)
    return tensor


def landmarks(tensor):
    """Ranges of the first dimension: at its ends, and where it passes 2, 4 and 8 GiB."""
    length = len(tensor)
    middles = {0, length // 2, length, *(nbytes * length // tensor.nbytes for nbytes in (2**31, 2**32, 2**33))}
    return [slice(max(middle - 3, 0), min(middle + 3, length)) for middle in sorted(middles) if middle <= length]


def places(tensor):
    return torch.cat([torch.arange(rows.start, rows.stop) for rows in landmarks(tensor)]).unique()


def assert_periodic(result, block):
    """At the landmarks on the CPU, and everywhere on the device."""
    floating = result.is_floating_point()
    tolerance = TOLERANCES[result.dtype] * block.abs().max().item() if floating else 0
    block = block.to(result.dtype)
    for rows in landmarks(result):
        expected = block[torch.arange(rows.start, rows.stop) % PERIOD]
        torch.testing.assert_close(
            result[rows].cpu(), expected, rtol=0, atol=tolerance, msg=lambda text, rows=rows: f"in {rows}: {text}"
        )
    errors = [((a - b).abs_() if floating else a != b).amax() for a, b in pieces(result, block)]
    assert all(error <= tolerance for error in torch.stack(errors).tolist())


class Case(NamedTuple):
    """`function(x, *weights)` treats every `row` of x alike, so its result has the period of x."""

    function: Callable[..., torch.Tensor]
    dtype: torch.dtype
    row: tuple[int, ...] = ()
    weights: tuple[tuple[int, ...], ...] = ()
    growth: float = 1  # of the result, or of the largest intermediate one


def channels_last(function):
    """Rows are (height, width, channels)."""
    return lambda x, *weights: function(x.permute(0, 3, 1, 2), *weights).permute(0, 2, 3, 1)


def one_image(function):
    """Rows are the (width, channels) lines of a single tall image."""
    return lambda x, *weights: channels_last(function)(x[None], *weights)[0]


def picks(x, *values):
    return torch.tensor(values, device=x.device)


def conv(x, weight, bias=None):
    return F.conv2d(x, weight, bias, padding=1, groups=x.shape[1] // weight.shape[1])


def conv_transpose(x, weight):
    return F.conv_transpose2d(x, weight, stride=2, padding=1, output_padding=1)


def attention(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


CASES = {
    "pointwise_uint8": Case(lambda x: x * 3, torch.uint8),
    "pointwise": Case(torch.tanh, FP32),
    "pointwise_int64": Case(lambda x: x.mul_(2**33 + 1), torch.int64),
    "pointwise_broadcast": Case(torch.add, FP16, (7, 3), ((7, 1),)),
    "cast": Case(torch.Tensor.float, torch.uint8),
    "transpose_uint8": Case(lambda x: x.mT.contiguous(), torch.uint8, (16, 48)),
    "transpose": Case(lambda x: x.mT.contiguous(), FP32, (5, 7)),
    "high_rank": Case(lambda x: x.permute(0, *range(8, 0, -1)).contiguous(), FP32, (2,) * 8),
    "cat": Case(lambda x: torch.cat([x, x[:, 1:]], 1), FP32, (5,), growth=9 / 5),
    "tril": Case(torch.tril, FP32, (7, 8)),
    "gather": Case(lambda x: x.index_select(1, picks(x, 2, 0, 1)), FP32, (3, 5)),
    "gather_by_two": Case(lambda x: x[:, picks(x, 2, 0, 1), picks(x, 1, 1, 0)], FP32, (3, 2)),
    "scatter": Case(lambda x: x.clone().index_copy_(1, picks(x, 2, 0, 1), x), FP32, (3, 5)),
    "scatter_with_claims": Case(lambda x: x.clone().index_copy_(1, picks(x, 2, 0, 1), x), FP16, (3,)),
    "sum_rows": Case(lambda x: x.sum(1), FP32, (37,)),
    "sum_columns": Case(lambda x: x.sum(1), FP32, (2, 12)),
    "cumsum_rows": Case(lambda x: x.cumsum(1), FP32, (37,)),
    "cumsum_columns": Case(lambda x: x.cumsum(1), FP32, (37, 12)),
    "cumsum_int64": Case(lambda x: x.cumsum(1), torch.uint8, (1001,)),
    "argmax_rows": Case(lambda x: x.argmax(1), FP32, (37,)),
    "var_columns": Case(lambda x: x.var(1), FP32, (5, 12)),
    "softmax": Case(lambda x: x.softmax(1), FP32, (197,)),
    "softmax_columns": Case(lambda x: x.softmax(1), FP32, (1500, 3)),
    "layer_norm": Case(lambda x, w, b: F.layer_norm(x, (96,), w, b), FP32, (96,), ((96,), (96,))),
    "group_norm": Case(channels_last(lambda x, w: F.group_norm(x, 2, w)), FP32, (9, 7, 8), ((8,),)),
    "lrn": Case(lambda x: F.local_response_norm(x, 5, 1.0), FP32, (7, 3, 5)),
    "lrn_channels_last": Case(channels_last(lambda x: F.local_response_norm(x, 5, 1.0)), FP16, (3, 5, 16)),
    "conv": Case(conv, FP32, (8, 7, 9), ((8, 8, 3, 3), (8,))),
    "conv_channels_last": Case(channels_last(conv), FP32, (7, 9, 16), ((16, 16, 3, 3),)),
    "conv_fp16": Case(conv, FP16, (32, 7, 9), ((32, 32, 3, 3), (32,))),
    "conv_of_one_image": Case(one_image(lambda x, w: F.conv2d(x, w, padding=(0, 1))), FP16, (9, 32), ((32, 32, 3, 3),)),
    "depthwise": Case(conv, FP32, (6, 7, 9), ((6, 1, 3, 3), (6,))),
    "depthwise_of_one_image": Case(
        one_image(lambda x, w: F.conv2d(x, w, padding=(0, 1), groups=8)), FP32, (9, 8), ((8, 1, 3, 3),)
    ),
    "conv_transpose": Case(conv_transpose, FP32, (8, 5, 7), ((8, 8, 3, 3),), growth=4),
    "linear": Case(F.linear, FP32, (40,), ((40, 40), (40,))),
    "linear_bf16": Case(F.linear, BF16, (72,), ((72, 72), (72,))),
    "matrix_times_vector": Case(torch.mv, FP32, (200,), ((200,),)),
    "vector_times_matrix": Case(lambda x, w: (w @ x.T).T, FP32, (3,), ((1, 3),)),
    "bmm": Case(lambda x: x @ x.mT, FP16, (40, 40)),
    "attention": Case(attention, FP32, (3, 21, 16)),
    "attention_fp16": Case(lambda x: attention(x, is_causal=True), FP16, (3, 70, 64)),
    "max_pool": Case(one_image(lambda x: F.max_pool2d(x, 3, 1, (0, 1))), FP32, (9, 8)),
    "max_pool_indices": Case(lambda x: F.max_pool2d(x, 2, return_indices=True)[1], FP32, (3, 6, 10)),
    "adaptive_pool": Case(lambda x: F.adaptive_avg_pool2d(x, (5, 8)), FP32, (3, 7, 9)),
    "pad_uint8": Case(lambda x: F.pad(x, (16, 0), value=7), torch.uint8, (32,), growth=1.5),
    "pad": Case(lambda x: F.pad(x, (1, 1), "reflect"), FP32, (3, 13), growth=15 / 13),
    "resize": Case(lambda x: F.interpolate(x, (7, 10), mode="bilinear"), FP32, (3, 7, 9), growth=10 / 9),
}


@pytest.mark.parametrize("name", CASES)
def test_many_rows(name):
    function, dtype, row, shapes, growth = CASES[name]
    block, weights = small(PERIOD, *row, dtype=dtype), [small(*shape, dtype=dtype) for shape in shapes]
    wide = [x.double() if x.is_floating_point() else x for x in (torch.cat([block, block]), *weights)]
    length = LARGEST // math.ceil(math.prod(row) * growth)
    result = function(periodic(block, length), *(weight.to(DEVICE) for weight in weights))
    assert length - 2 <= len(result) <= length
    assert_periodic(result, function(*wide)[:PERIOD])


def test_a_compiled_model():
    """Its temporaries share an arena of more than 8 GiB."""
    layers = [torch.nn.Conv2d(16, 16, 3, padding=1), torch.nn.ReLU(), torch.nn.Conv2d(16, 16, 3, padding=1, groups=16)]
    layers += [torch.nn.GroupNorm(2, 16), torch.nn.Flatten(), torch.nn.Softmax(1), torch.nn.Linear(16 * 35, 3, False)]
    model, block = torch.nn.Sequential(*layers).eval(), small(PERIOD, 5, 7, 16, dtype=FP32)
    x = periodic(block, LARGEST * 5 // 8 // block[0].numel()).permute(0, 3, 1, 2)
    expected = model(block.permute(0, 3, 1, 2))
    assert_periodic(torch_vkops.compile(model.to(DEVICE), (x,))(x), expected)


def test_reductions_of_one_long_row_of_uint8():
    block = small(PERIOD, dtype=torch.uint8) + 1
    x, (turns, rest) = periodic(block, LARGEST), divmod(LARGEST, PERIOD)
    assert x.sum().item() == turns * block.sum().item() + block[:rest].sum().item()
    x[-2:] = 200
    assert (x.argmax().item(), x.count_nonzero().item()) == (LARGEST - 2, LARGEST)


def test_sums_of_one_long_row():
    """The block adds up to zero, so its running sums repeat too."""
    block = torch.randperm(PERIOD) - PERIOD // 2.0
    x, (turns, rest) = periodic(block, LARGEST), divmod(LARGEST, PERIOD)

    def total(terms):
        return turns * terms.double().sum().item() + terms[:rest].double().sum().item()

    assert x.sum().item() == total(block)
    assert x.var().item() == pytest.approx(total(block**2) / LARGEST, rel=1e-4)
    assert (x @ x).item() == pytest.approx(total(block**2), rel=1e-4)
    assert_periodic(x.cumsum(0), block.cumsum(0))
    assert_periodic(x.log_softmax(0), block - math.log(total(block.exp())))


def test_sums_of_long_columns():
    block = torch.stack([torch.randperm(PERIOD) - PERIOD // 2.0 for _ in range(3)], 1)
    x, (turns, rest) = periodic(block, LARGEST // 3), divmod(LARGEST // 3, PERIOD)
    assert torch.equal(x.sum(0).cpu(), block[:rest].sum(0))
    assert_periodic(x.cumsum(0), block.cumsum(0))
    products = turns * block.T @ block + block[:rest].T @ block[:rest]
    torch.testing.assert_close((x.T @ x).cpu(), products, rtol=3e-4, atol=1e-4 * turns)


def test_lrn_across_the_most_channels():
    block = small(PERIOD, dtype=FP16)
    result = V.local_response_norm(periodic(block, LARGEST).view(1, -1, 1), 3, 1.0).view(-1)
    expected = F.local_response_norm(block.repeat(3).double().view(1, -1, 1), 3, 1.0).view(-1)
    assert_periodic(result[PERIOD:-1], expected[PERIOD : 2 * PERIOD])


def test_attention_to_many_keys():
    """Those at the landmarks outweigh all the others."""
    block = small(PERIOD, 64, dtype=FP32)
    values = periodic(block, LARGEST // 64)
    keys, chosen = torch.zeros_like(values), places(values)
    keys.index_fill_(0, chosen.to(DEVICE), 1)
    result = F.scaled_dot_product_attention(torch.full((3, 64), 5.0, device=DEVICE), keys, values)
    torch.testing.assert_close(result.cpu(), block[chosen % PERIOD].mean(0).expand(3, 64), rtol=0, atol=1e-4)


def test_attention_under_a_large_mask():
    mask, queries, keys = small(PERIOD, SIDE, dtype=FP32), small(PERIOD, 8, dtype=FP32), small(SIDE, 8, dtype=FP32)
    result = F.scaled_dot_product_attention(periodic(queries, SIDE), *[keys.to(DEVICE)] * 2, periodic(mask, SIDE))
    assert_periodic(result, F.scaled_dot_product_attention(*(x.double() for x in (queries, keys, keys, mask))))


@pytest.mark.parametrize("dtype", [torch.uint8, FP32], ids=["uint8", "fp32"])
def test_flipping_and_indexing_reach_the_far_end(dtype):
    block = small(PERIOD, dtype=dtype)
    x = periodic(block, LARGEST)
    assert_periodic(x.flip(0), block[(LARGEST - 1 - torch.arange(PERIOD)) % PERIOD])
    chosen = places(x)
    assert torch.equal(x[chosen].cpu(), block[chosen % PERIOD])
    assert torch.equal(x[chosen - LARGEST].cpu(), block[chosen % PERIOD])
    x.index_fill_(0, chosen.to(DEVICE), 200)
    assert all(x[rows].cpu().eq(200).all() for rows in landmarks(x))


def test_factories():
    empty(LARGEST, dtype=FP32)
    ramp = torch.arange(LARGEST, dtype=torch.int32, device=DEVICE)
    assert all(ramp[rows].tolist() == list(range(rows.start, rows.stop)) for rows in landmarks(ramp))
    assert_periodic(ramp.remainder_(PERIOD), torch.arange(PERIOD))
    assert_periodic(ramp.fill_(7), torch.full((PERIOD,), 7))
    del ramp
    identity = torch.eye(SIDE, device=DEVICE)
    assert (identity.sum().item(), identity.diagonal().sum().item()) == (SIDE, SIDE)


def test_transfers():
    block = small(PERIOD, dtype=FP32)
    length = (LARGEST // 2 + LARGEST // 64) // PERIOD * PERIOD
    host = periodic(block, length).cpu()
    assert torch.equal(host.view(-1, PERIOD), block.expand(length // PERIOD, -1))
    assert_periodic(host.to(DEVICE), block)


def test_a_storage_of_more_bytes_than_can_be_indexed_is_copied_and_grows():
    block = small(PERIOD, dtype=FP32)
    x = periodic(block, LARGEST // 4 + 1)
    assert_periodic(copy.deepcopy(x), block)
    empty(len(x) + 1, dtype=FP32)
    assert_periodic(x.resize_(len(x) + 1)[:-1], block)


def test_views_far_inside_a_larger_storage():
    storage, block = empty(5 * (LARGEST + 1) // 2, dtype=FP16).fill_(1), small(PERIOD, 8, dtype=FP16)
    view = storage[-block.numel() - 1 : -1].view(block.shape).copy_(block)
    torch.testing.assert_close(view.mul_(2).softmax(1).cpu(), (2 * block).softmax(1))
    compiled = torch.compile(lambda x: x.add_(1).sum(1), backend="vkops")
    torch.testing.assert_close(compiled(view).cpu(), (2 * block + 1).sum(1))
    assert storage[-1].item() == storage[0].item() == storage[-block.numel() - 2].item() == 1


def device_us(operator, arguments):
    with torch_vkops.profile() as profile:
        operator(*arguments)
    return sum(kernel.device_us for kernel in profile.kernels)


@pytest.mark.parametrize("job", JOBS, ids=str)
def test_device_time_grows_no_faster_than_the_job(job):
    """Along its longest axis. Others may be using the device, so the longer run gets many tries."""
    if runtime.adapter().limits.software:
        pytest.skip("a software device's times say nothing")
    operator, axis = getattr(torch.ops.vkops, job.operator), max(job.sizes, key=job.sizes.get)
    usual, larger = (job.arguments(DEVICE, FP16, axis, factor) for factor in (1, 10))
    allowed = 4 * job.work(axis, 10) * min(device_us(operator, usual) for _ in range(3)) + 500
    assert any(device_us(operator, larger) < allowed for _ in range(50))
