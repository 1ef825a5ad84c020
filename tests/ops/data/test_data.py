"""PyTorch's functions that move data give the CPU's bits and layout, with no fallback."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, guarded, label, random, shaders

from ops.oracles import assert_same, check_function
from ops.samples import SIZES, channels_last
from torch_vkops.errors import FallbackError

I = torch.tensor  # noqa: E741
ROWS, PAIR, GRID = I([2, 0, 2, 1]), I([[1], [-1]]), I([[[0, 2], [1, 0]], [[2, 1], [0, 2]]])


def check(function, *args):
    check_function(function, function, *args, judge=assert_same)


def assigned(x, subscripts, values):
    x = x.clone()
    x[subscripts] = values
    return x


# Each gets a (3, 4, 5, 8) tensor and a function that moves an index to its device.
FUNCTIONS = {
    "cat": lambda x, on: torch.cat([x, x[:, 1:], x], 1),
    "cat_out": lambda x, on: torch.cat([x, x], -1, out=x.new_empty(0)),
    "stack": lambda x, on: torch.stack([x, x.flip(0)], 2),
    "stack_last": lambda x, on: torch.stack(x.unbind(), -1),
    "embedding": lambda x, on: F.embedding(on(GRID).mT, x[0, 0]),
    "index_select": lambda x, on: x.index_select(1, on(ROWS).int()),
    "index_select_out": lambda x, on: torch.index_select(x, -1, on(ROWS), out=x.new_empty(3, 4, 5, 8)[..., ::2]),
    "gather": lambda x, on: x[0].gather(1, on(GRID)),
    "take": lambda x, on: x.take(on(PAIR * 77)),
    "index": lambda x, on: x[:, on(PAIR)],
    "index_adjacent": lambda x, on: x[:, on(PAIR), on(ROWS).int()],
    "index_apart": lambda x, on: x[on(PAIR), :, on(ROWS)],
    "index_all": lambda x, on: x[on(ROWS), on(PAIR), on(ROWS), on(PAIR)],
    "index_from_the_cpu": lambda x, on: x[ROWS, None, 1:, [0, 1, 2, -5]],
    "unsafe_index": lambda x, on: torch.ops.aten._unsafe_index(x, [None, None, on(PAIR), on(ROWS)]),
    "put_rows": lambda x, on: assigned(x, on(I([2, -3])), x[1]),
    "put_apart": lambda x, on: assigned(x, (on(PAIR), slice(None), I([0, 3])), x[0, :, 0]),
    "put_scalar": lambda x, on: assigned(x, (..., on(ROWS)), 1),
    "scatter": lambda x, on: x[0].scatter(1, on(GRID), x[1]),
    "scatter_value": lambda x, on: x[0].clone().scatter_(2, on(GRID), 1),
    "index_copy": lambda x, on: x.index_copy(2, on(ROWS[1:]), x[:, :, 2:]),
    "index_fill": lambda x, on: x.index_fill(1, on(-ROWS), 1),
    "roll": lambda x, on: x.roll((1, -7), (1, 2)),
    "roll_flat": lambda x, on: x.roll(5),
    "tril": lambda x, on: x.tril(1),
    "triu_": lambda x, on: x.clone().triu_(-1),
}
# torch builds these from other operators.
COMPOSITES = {
    "full": lambda x: torch.full((2, 3), 7, device=x.device),
    "ones": lambda x: torch.ones(3, dtype=torch.float64, device=x.device),
    "scalar_tensor": lambda x: torch.scalar_tensor(2.5, device=x.device),
    "like": lambda x: (torch.zeros_like(x), torch.ones_like(x), torch.full_like(x, 3)),
    "new": lambda x: (x.new_zeros(2), x.new_ones(2), x.new_full((2,), 3), x.new_tensor([1, 2])),
    "eye": lambda x: (torch.eye(3, device=x.device), torch.eye(2, 5, dtype=torch.bool, device=x.device)),
    "repeat": lambda x: (x.repeat(2, 1, 3), x.tile(2), x.repeat_interleave(3, 0), x.repeat_interleave(2)),
    "pieces": lambda x: (*x.split(3, 1), *x.chunk(2), *x.unbind(), x.narrow(1, 1, 2), x.diagonal(1)),
    "copies": lambda x: (torch.permute_copy(x, (1, 0)), torch.narrow_copy(x, 1, 1, 2), *torch.unbind_copy(x)),
    "scatters": lambda x: (x.slice_scatter(x[:, :2], 1, 2), x.select_scatter(x[0], 0, 3), x.diagonal_scatter(x[0])),
    "one_hot": lambda x: F.one_hot(ROWS.to(x.device), 5),
    "stacks": lambda x: (torch.hstack([x, x]), torch.vstack([x, x[0]]), x.rot90(), x[0].diag_embed()),
    "take_along_dim": lambda x: x.take_along_dim(ROWS.to(x.device)[None], 0),
    "mask": lambda x: (assigned(x, x > 0, 2), assigned(x, x[0] > 0, 3), assigned(x, (slice(None), x[0].cpu() > 0), 4)),
}
REFUSED = {
    "cat_shapes": lambda x, i: torch.cat([x, x.mT]),
    "cat_ranks": lambda x, i: torch.cat([x, x[0]]),
    "cat_dim": lambda x, i: torch.cat([x, x], 2),
    "cat_into_a_source": lambda x, i: torch.cat([x[:1], x[1:]], out=x),
    "cat_into_integers": lambda x, i: torch.cat([x, x], out=i.new_empty(0)),
    "float_index": lambda x, i: x[i.float()],
    "unbroadcastable": lambda x, i: x[i, i.repeat(2)],
    "nothing_to_choose": lambda x, i: x[:0][i],
    "matrix_index": lambda x, i: x.index_select(0, i[None]),
    "long_index": lambda x, i: x.gather(1, i.expand(4, 2)),
    "vector_weight": lambda x, i: F.embedding(i, x[0]),
    "scatter_dtypes": lambda x, i: x.scatter(0, i[None], x.half()),
    "short_source": lambda x, i: x.scatter(0, i[None], x[:, :1]),
    "scatter_from_itself": lambda x, i: x.scatter_(0, i[None], x),
    "expanded_target": lambda x, i: x[0].expand(3, 4).scatter_(0, i[None], 1),
    "too_many_slices": lambda x, i: x.index_copy(0, i, x),
    "wrong_slices": lambda x, i: x.index_copy(0, i, x[:2, :1]),
    "wrong_values": lambda x, i: x.index_put((i,), x),
    "flip_twice": lambda x, i: x.flip(0, -2),
    "triangle_of_a_vector": lambda x, i: x[0].tril(),
    "no_step": lambda x, i: torch.arange(0, 3, 0, device=x.device),
    "endless": lambda x, i: torch.arange(0, torch.inf, device=x.device),
}


@pytest.mark.parametrize("dtype", SIZES, ids=label)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_matches_the_cpu(name, dtype):
    x = random(3, 4, 5, 8, dtype=dtype)
    for input in (x, channels_last(x)) if dtype == torch.float32 else (x,):
        check(lambda x: FUNCTIONS[name](x, lambda index: index.to(x.device)), input)


@pytest.mark.parametrize("name", COMPOSITES)
def test_composites_need_no_fallback(name):
    x = random(4, 4)
    with guarded():
        torch.testing.assert_close(COMPOSITES[name](x.to(DEVICE)), COMPOSITES[name](x), check_device=False)


@pytest.mark.parametrize("name", REFUSED)
def test_refuses_as_the_cpu_does(name):
    arguments = random(3, 4), I([0, 1])
    with pytest.raises((IndexError, RuntimeError, TypeError)) as expected:
        REFUSED[name](*arguments)
    with pytest.raises(expected.type) as found:
        call(REFUSED[name], DEVICE, *arguments)
    assert found.type is not FallbackError


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: torch.cat([x, x.cpu()]),
        lambda x, i: x.index_select(0, i.cpu()),
        lambda x, i: F.embedding(i, x.cpu()),
        lambda x, i: x.cpu()[i],
        lambda x, i: x.scatter(0, i[None], x.cpu()),
        lambda x, i: x.index_put((i,), x[0].cpu()),
    ],
)
def test_mixed_devices_are_named(function):
    with pytest.raises(RuntimeError, match=f"cpu.*{DEVICE}|{DEVICE}.*cpu"):
        call(function, DEVICE, random(3, 4), I([0, 1]))


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_cat_takes_eight_sources_a_launch(layout):
    tensors = [layout(random(2, 8, 7, 7)).to(DEVICE) for _ in range(24)]
    with shaders() as names:
        torch.cat(tensors, 1)
    assert names == ["cat"] * 3


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.int64, torch.complex128], ids=label)
def test_a_repeated_index_leaves_one_whole_value(dtype):
    values = random(256, 4, dtype.itemsize, dtype=torch.uint8)
    index = torch.arange(256).repeat_interleave(4)
    with guarded():
        result = torch.zeros(256, dtype=dtype, device=DEVICE)
        result[index.to(DEVICE)] = values.view(dtype).flatten().to(DEVICE)
    assert (result.cpu().view(torch.uint8).view(256, 1, -1) == values).all(2).any(1).all()


def test_values_that_interleave_with_the_target_are_read_first():
    def shift(x, index):
        x[::2][index] = x[2::2]
        return x

    x, index = random(4096), torch.arange(2047).flip(0)
    expected = x.clone()
    expected[::2][index] = x[2::2]
    assert torch.equal(call(shift, DEVICE, x, index).cpu(), expected)


@pytest.mark.parametrize(
    ("dtype", "arguments"),
    [
        (None, (7,)),
        (None, (0,)),
        (None, (2**62 + 1, 2**62 + 50, 7)),
        (None, (2**40, -(2**41), -(2**37) - 1)),
        (torch.int32, (-5, 70000, 3)),
        (torch.uint8, (250, 262)),
        (torch.float32, (2**24 - 4, 2**24)),
        (torch.float16, (-8, 8, 0.25)),
        (torch.bfloat16, (200,)),
    ],
)
def test_arange_is_exact(dtype, arguments):
    with guarded():
        assert_same(torch.arange(*arguments, dtype=dtype, device=DEVICE), torch.arange, *arguments, dtype=dtype)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (torch.arange, (0.1, 1000, 0.013)),
        (torch.arange, (3e30, -1e30, -7e28)),
        (torch.arange, (-1, 0.05, 0.1)),
        (torch.linspace, (-1, 1, 11)),
        (torch.linspace, (0.7, 1e-9, 1000)),
        (torch.linspace, (3, 5, 1)),
    ],
)
def test_floating_ranges_round_once(function, arguments):
    exact = function(*arguments, dtype=torch.float64)
    noise = 2**-50 * exact.abs().max().item()
    with guarded():
        torch.testing.assert_close(function(*arguments, device=DEVICE).cpu().double(), exact, rtol=2**-24, atol=noise)


def test_a_range_fills_a_strided_out():
    out = torch.zeros(2, 6, device=DEVICE)
    torch.arange(6, out=out[:, ::2])
    assert out.tolist() == [[0, 0, 1, 0, 2, 0], [3, 0, 4, 0, 5, 0]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.scatter(0, ROWS[None, :1].to(x.device), 2, reduce="multiply"),
        lambda x: torch.linspace(1e-30, 1, 3, device=x.device),
        lambda x: torch.arange(3, dtype=torch.float64, device=x.device),
    ],
)
def test_what_has_no_shader_is_a_reported_fallback(function, monkeypatch):
    x = random(3, 4)
    with pytest.raises(FallbackError):
        function(x.to(DEVICE))
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    check(function, x)


@pytest.mark.parametrize(
    "fill",
    [
        lambda x, index: x.fill_(-1e9),
        lambda x, index: x.index_fill_(0, index, -1e9),
        lambda x, index: x.scatter_(0, index, -1e9),
        lambda x, index: F.pad(x, (1, 0), value=-1e9),
    ],
    ids=["fill", "index_fill", "scatter", "pad"],
)
def test_a_value_beyond_the_dtype_is_refused(fill):
    for device in ("cpu", DEVICE):
        with pytest.raises(RuntimeError, match="overflow"):
            call(fill, device, torch.zeros(3).half(), I([1]))


@pytest.mark.parametrize("padding", [0, (1, 0)])
def test_unfold(padding):
    check(lambda x: F.unfold(x, (2, 3), (1, 2), padding, (2, 1)), channels_last(random(3, 4, 5, 8)))


def test_equal():
    x = torch.arange(6.0).to(DEVICE)
    others = x.clone(), x.long(), x.flip(0), x[None]
    assert [torch.equal(x, other) for other in others] == [True, True, False, False]
    assert not torch.equal(x / x, x / x)


def test_a_search_takes_a_number_in_a_cpu_tensor():
    boundaries = torch.arange(5.0).to(DEVICE)
    assert [torch.bucketize(torch.tensor(x), boundaries).item() for x in (2.5, 0.5)] == [3, 1]
    assert torch.searchsorted(boundaries, torch.tensor(2), right=True).item() == 3
