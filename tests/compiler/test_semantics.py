"""A compiled function does to memory what the eager one does, wherever its tensors are."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, places, to
from support import DEVICE, moved
from torch.utils._pytree import tree_leaves

import torch_vkops
import torch_vkops.functional as V


def writes_a_slice(x, w):
    y = F.conv2d(x, w)
    y[:, 1:3] = 7
    y.view(-1)[0] += 1
    return y + 1


def writes_through_a_view(x, w):
    y = x + 1
    z = y.flatten(1)
    y.relu_()
    return z * 2


def reads_before_a_write(x, w):
    y = F.conv2d(x, w)
    before = y.clone()
    y.mul_(0)
    return before + y


def returns_views(x, w):
    y = F.conv2d(x, w).relu()
    return y, y[1], y.view(2, -1).t(), y


FUNCTIONS = {
    "mutates an input": lambda x, w: F.conv2d(x.add_(1), w),
    "mutates part of an input": lambda x, w: x[:, 1].mul_(2).sum() + x,
    "mutates through a flat view": lambda x, w: x.view(-1)[3:9].zero_() + 1,
    "returns the input that it mutates": lambda x, w: x.relu_(),
    "returns an input": lambda x, w: (x, F.conv2d(x, w)),
    "returns views of an input": lambda x, w: (x[1, 2:], x.transpose(1, 2), x + 1),
    "returns a copy of an input": lambda x, w: x.clone(),
    "returns a constant": lambda x, w: (torch.arange(4, device=x.device), x + torch.tensor(2.0, device=x.device)),
    "fills a constant": lambda x, w: torch.tensor([1.0, 2.0], device=x.device).add_(x[0, 0, 0, :2]),
    "reads raw memory": lambda x, w: F.conv2d(x, w).as_strided((3, 3), (2, 5), 4) + 1,
    "reads an input's raw memory": lambda x, w: x.as_strided((3, 3), (2, 5), 4) + 1,
    "changes strides in place": lambda x, w: F.conv2d(x, w).transpose_(1, 2).flatten(1) + 1,
    "makes a tensor like its input": lambda x, w: x.new_tensor([1, 2, 3, 4, 5]) + x,
    "is empty": lambda x, w: F.conv2d(x[:0], w).relu(),
    **{f.__name__: f for f in (writes_a_slice, writes_through_a_view, reads_before_a_write, returns_views)},
}


def sharing(tensors):
    storages = [tensor.untyped_storage() for tensor in tensors]
    return [[a is b for a in storages] for b in storages]


@both
@places
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_inputs_and_aliases_are_as_in_eager_mode(name, compiler, device):
    function, examples = FUNCTIONS[name], (torch.randn(2, 4, 5, 5), torch.randn(4, 4, 3, 3))
    compiled = compiler(function, given := to(device, examples))
    assert_close(given, examples)
    for _ in range(2):
        theirs = tuple(map(torch.randn_like, examples))
        ours = to(device, theirs)
        actual, expected = tree_leaves(compiled(*ours)), tree_leaves(function(*theirs))
        assert_close([*actual, *ours], [*expected, *theirs])
        assert sharing([*actual, *ours]) == sharing([*expected, *theirs])
        assert [(t.device, t.stride()) for t in actual if t.numel()] == [
            (device, t.stride()) for t in expected if t.numel()
        ]
        for result in actual:
            result.fill_(99)


@both
@places
def test_inputs_may_be_any_view(compiler, device):
    def function(x, y):
        return F.max_pool2d(x, 2).flatten(1).sum(1) + y, x[1]

    compiled = compiler(function, to(device, (torch.randn(2, 4, 4, 4), torch.randn(2))))
    flat = torch.randn(600)
    for x in (
        flat[:128].view(2, 4, 4, 4),
        flat[3:131].view(2, 4, 4, 4),
        flat[132:260].view(2, 4, 4, 4).permute(0, 3, 1, 2),
        flat[1:513:4].view(2, 4, 4, 4),
        flat[7:71].view(4, 4, 4).expand(2, 4, 4, 4),
    ):
        assert_close(compiled(moved(x, device), moved(flat[5:7], device)), function(x, flat[5:7]))


@both
@places
@pytest.mark.parametrize("views", [lambda x: (x[:4], x[:4]), lambda x: (x[:4], x[2:])], ids=["same", "overlapping"])
def test_a_mutated_input_may_overlap_another(compiler, device, views):
    def function(a, b):
        before = b * 2
        a.add_(1)
        return before + b

    compiled = compiler(function, to(device, (torch.randn(4), torch.randn(4))))
    theirs = torch.randn(6)
    ours = to(device, theirs)
    assert_close(compiled(*views(ours)), function(*views(theirs)))
    assert_close(ours, theirs)


def test_only_the_part_of_a_cpu_storage_that_is_given_goes_up_and_comes_back():
    rows = torch.zeros(4096, 256)
    compiled = torch_vkops.compile(lambda x: x.add_(1)[1:], (rows[0],))
    torch.vulkan.reset_peak_memory_stats()
    result = compiled(rows[7])
    assert torch.vulkan.max_memory_allocated() - torch.vulkan.memory_allocated() < rows.nbytes / 4
    assert (result.data_ptr(), rows[7].sum(), rows.sum()) == (rows[7, 1:].data_ptr(), 256, 256)


def test_threads_may_write_to_their_own_columns_of_a_cpu_tensor():
    table = torch.zeros(64, 4)
    compiled = torch_vkops.compile(lambda x: x.add_(1), (table[:, 0],))
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(lambda column: [compiled(column) for _ in range(50)]), table.unbind(1)))
    assert_close(table, torch.full((64, 4), 50.0))


LAYOUTS = {
    "convolution": lambda x: F.conv2d(x, x[:, :, :3, :3]),
    "transposed convolution": lambda x: F.conv_transpose2d(x[:, :2], x),
    "group norm": lambda x: F.group_norm(x, 2),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.mT.contiguous().transpose(1, 2)] * 3).permute(0, 3, 2, 1),
}


@both
@pytest.mark.parametrize("name", LAYOUTS)
def test_views_that_eager_mode_takes_can_be_traced(name, compiler):
    def function(x):
        y = LAYOUTS[name](x)
        return y.permute(0, 2, 3, 1).view(2, -1), y.contiguous().view(2, -1)

    x = torch.randn(2, 5, 5, 4).to(DEVICE).permute(0, 3, 1, 2)
    assert_close(compiler(function, (x,))(x), function(x))


@both
def test_a_traced_convolution_has_the_strides_of_a_real_one(compiler):
    def function(x):
        y = F.conv2d(x, x[:, :, :3, :3])
        return y.as_strided((2, 2), y.stride()[:2]) + 1

    x = torch.randn(2, 5, 5, 4).to(DEVICE).permute(0, 3, 1, 2)
    assert_close(compiler(function, (x,))(x), function(x))


@both
@places
def test_lazy_and_complex_views(compiler, device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")

    def function(pairs, negated):
        z = torch.view_as_complex(pairs.mT.contiguous())
        return torch.view_as_real(z.conj().resolve_conj()) + 1, negated + 1, negated

    pairs, z = torch.randn(2, 3), torch.randn(4, dtype=torch.complex64)
    compiled = compiler(function, to(device, (pairs, z.imag)))
    assert_close(compiled(pairs.to(device), z.to(device).conj().imag), function(pairs, z.conj().imag))


@torch.library.custom_op("tests::flat", mutates_args=())
def flat(x: torch.Tensor) -> torch.Tensor:
    """Relies on eager mode's strides, and on the CPU for the CPU's tensors."""
    flat.devices.append(x.device)
    return x.view(-1) * 2


flat.register_fake(lambda x: x.new_empty(x.numel()))


@both
@places
def test_another_librarys_operator_gets_what_it_would_in_eager_mode(compiler, device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    conv, x = torch.nn.Conv2d(4, 6, 3).to(device), torch.randn(2, 4, 5, 5).to(device)
    compiled = compiler(lambda x: flat(conv(x)) + 1, (x,))
    flat.devices = []
    assert_close(compiled(x), conv(x).view(-1) * 2 + 1)
    assert flat.devices == [device]


@both
@places
def test_cond_may_make_tensors(compiler, device):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones(4, device=x.device), lambda x: x.cos(), (x,)) * 2

    compiled = compiler(function, to(device, (torch.ones(4),)))
    for x in (torch.ones(4), -torch.ones(4)):
        assert_close(compiled(x.to(device)), (x + 1 if x[0] > 0 else x.cos()) * 2)


@places
def test_slices_that_depend_on_values(device):
    def function(x, count):
        torch._check((end := count.item()) >= 0)
        torch._check(end <= 4)
        before = (y := x * 9).sin()
        F.hardtanh(y[:end], 0.0, 1.0, True)
        return torch.zeros(8, device=x.device)[:end], before + y

    given = torch.randn(4), torch.tensor(2)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for compiled in (dynamo(function, (), fullgraph=True), torch_vkops.compile(function, to(device, given))):
            compiled(*to(device, given))[0].fill_(7)
            assert_close(compiled(*to(device, given)), function(*given))


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 8, 1), torch.nn.BatchNorm2d(8).eval()
        self.layer = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()

    def forward(self, x):
        y = self.norm(self.conv(x)).relu().flatten(2).mT
        with torch.autocast("cpu", enabled=False):
            exact = x @ x
        with torch.autocast("cpu", torch.float16):
            half = torch.einsum("bchw,bcwk->bchk", x, x)
        return (
            y,
            self.layer.linear1(y).softmax(-1),
            y + x[:, 0, 0, :1, None],
            exact,
            half,
            F.mse_loss(y, y * 2),
            x.to(y.dtype),
        )


@both
@pytest.mark.parametrize("on", [False, True])
def test_a_cpu_model_follows_the_cpus_autocast(compiler, on, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model, x = Mixed(), torch.randn(2, 4, 3, 3)
    compiled = compiler(model, (x,))
    for enabled in (on, not on):
        with torch.autocast("cpu", enabled=enabled):
            actual, expected = compiled(x), model(x)
        torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03)
        assert_close(actual[3], expected[3])


class MixedOnDevice(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(4, 8, 1), torch.nn.BatchNorm2d(8).eval()

    def forward(self, x):
        y = self.norm(self.conv(x)).relu()
        with torch.autocast(DEVICE.type, enabled=False):
            exact = x @ x
        with torch.autocast(DEVICE.type, torch.bfloat16):
            picked = x[x > 0]
            unknown_size = picked[None] @ picked[:, None]
        composites = F.normalize(y), F.interpolate(y, scale_factor=2.0), F.local_response_norm(y, 2)
        return exact, unknown_size, x.to(y.dtype), y.softmax(1), *composites


@both
@places
@pytest.mark.parametrize("dtypes", [(None, torch.float16, torch.bfloat16), (torch.float16, None)], ids=["off", "on"])
def test_our_autocast_applies_as_in_eager_mode(compiler, device, dtypes, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model, x, compiled = MixedOnDevice().to(device), torch.randn(2, 4, 3, 3).to(device), None
    for dtype in dtypes:
        with torch.autocast(DEVICE.type, dtype, enabled=dtype is not None):
            compiled = compiler(model, (x,)) if compiled is None else compiled
            actual, expected = compiled(x), model(x)
        torch.testing.assert_close(to("cpu", actual), to("cpu", expected), rtol=0.03, atol=0.03)
        assert_close(actual[0], expected[0])


@both
def test_weights_that_autocast_casts_are_cast_only_once(compiler):
    model, x = torch.nn.Linear(8, 8).to(DEVICE), torch.randn(4, 8).to(DEVICE).half()
    with torch.autocast(DEVICE.type):
        compiled = compiler(model, (x,))
        compiled(x)
        with torch_vkops.profile() as profile:
            assert compiled(x).dtype == torch.float16
    assert len(profile.kernels) == 1


@both
@places
def test_an_operator_with_no_shader_splits_the_graph(compiler, device, monkeypatch):
    def function(x):
        values, order = (x * 2 + 1).cummax(1)
        return torch.lgamma(values.abs() + 1).exp() + order + x

    x = torch.randn(3, 5)
    with pytest.raises(Exception, match="aten::_cummax_helper would run on the CPU"):
        compiler(function, to(device, (x,)))(x.to(device))
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    compiled = compiler(function, to(device, (x,)))
    for _ in range(2):
        with torch_vkops.profile() as profile:
            assert_close(compiled(x.to(device)), function(x))
        assert profile.fallbacks == {"aten::_cummax_helper": 1, "aten::lgamma": 1}
        assert len(profile.kernels) == 3


@both
@places
def test_shapes_may_depend_on_values(compiler, device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "error" if device == DEVICE else "allow")  # Dynamo leaves it to the CPU

    def function(x):
        return (x * 2)[x > 0].relu().sum() + torch.ones(2, device=x.device)

    compiled = compiler(function, to(device, (torch.randn(9),)))
    for x in (torch.randn(9), -torch.ones(9)):
        assert_close(compiled(x.to(device)), function(x))


@both
@places
def test_random_numbers_are_drawn_on_each_call(compiler, device):
    compiled = compiler(lambda x: x + torch.rand(4, device=x.device), (zeros := torch.zeros(4, device=device),))
    torch.manual_seed(3)
    actual = [compiled(zeros), compiled(zeros)]
    torch.manual_seed(3)
    assert_close(actual, [torch.rand(4), torch.rand(4)])


@places
@pytest.mark.parametrize("dynamic", [None, True])
def test_dynamo_takes_new_shapes_and_numbers(device, dynamic):
    def function(x, count, factor):
        return x.view(x.shape[0], -1)[:, :count] * factor + x.shape[0]

    compiled = dynamo(function, (), dynamic=dynamic)
    for rows, count, factor in ((2, 2, 0.5), (3, 3, 1.5), (5, 2, -2.0), (1, 4, 0.5), (3, 3, 2.5)):
        x = torch.randn(rows, 2, 3)
        assert_close(compiled(x.to(device), count, factor), function(x, count, factor))


def test_a_graph_may_cross_devices():
    def function(x, scale):
        return (x.to(DEVICE) * scale + 1).cpu() * 2

    compiled = dynamo(function, ())
    for scale in (2.0, 3.0):
        x = torch.randn(4)
        result = compiled(x, torch.tensor(scale))
        assert result.is_cpu
        assert_close(result, (x * scale + 1) * 2)


@both
def test_an_index_out_of_range_is_raised(compiler):
    table, indices = torch.randn(4, 8, device="cpu").to(DEVICE), torch.tensor([0, 3]).to(DEVICE)
    compiled = compiler(lambda table, indices: table[indices] + 1, (table, indices))
    with pytest.raises(IndexError, match="out of range"):
        compiled(table, indices + 2).cpu()
    assert_close(compiled(table, indices), table.cpu()[[0, 3]] + 1)


@both
@places
def test_inference_mode(compiler, device):
    with torch.inference_mode():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
        assert len(launches(model, torch.randn(2, 4), compiler=compiler, device=device)) == 1


@both
@places
def test_a_model_may_call_the_wrappers(compiler, device):
    def model(x, w):
        return V.cumsum(V.conv2d(x + 1, w, padding="same", activation="relu"), 1) * 2

    assert launches(model, torch.randn(1, 4, 5, 5), torch.randn(4, 4, 2, 2), compiler=compiler, device=device)
