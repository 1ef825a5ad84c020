"""Sizes and scalars that change between calls. These tests count traces, pipelines and bytes, and time nothing."""

import copy
import gc
import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, dynamo, places, randomised, to
from support import DEVICE, moved
from test_semantics import FUNCTIONS, sharing
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_vkops
from torch_vkops import runtime
from torch_vkops.compiler import dynamo as front_end
from torch_vkops.compiler import executable, recordings, segment
from torch_vkops.compiler.recordings import RECORDED_AT, SIZES_KEPT, Recordings


def with_dynamo(model, args, dynamic_shapes):
    return dynamo(model, args, dynamic=True)


def frozen(model, args, dynamic_shapes):
    return torch_vkops.compile(model, args, dynamic_shapes=dynamic_shapes)


both = pytest.mark.parametrize("compiler", [with_dynamo, frozen], ids=["dynamo", "frozen"])


class Calls:
    """Counts the calls of an attribute, without keeping their arguments alive as a mock would."""

    def __init__(self, monkeypatch, owner, name):
        self.count, original = 0, getattr(owner, name)

        def counted(*args, **kwargs):
            self.count += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)


@pytest.fixture
def traces(monkeypatch):
    return Calls(monkeypatch, executable, "trace")


@pytest.fixture
def replays(monkeypatch):
    return Calls(monkeypatch, segment, "Replay")


class Block(nn.Module):
    """A transformer block with one head, and an optional key-value cache of the last `window` tokens."""

    def __init__(self, window=None):
        super().__init__()
        self.norm, self.qkv, self.out, self.window = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8), window

    def forward(self, x, cache=None):
        q, k, v = self.qkv(self.norm(x)).view(*x.shape[:2], 3, 1, 8).permute(2, 0, 3, 1, 4)
        if cache is not None:
            k, v = (torch.cat(pair, 2) for pair in zip(cache, (k, v), strict=True))
        if self.window:
            k, v = k[:, :, -self.window :], v[:, :, -self.window :]
        y = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return y * y.sigmoid() + 1, (k, v)


def allocated():
    gc.collect()
    return torch.vulkan.memory_allocated()


@both
def test_many_lengths_share_a_trace_pipelines_and_memory(compiler, traces, monkeypatch):
    model, lengths = Block(), [*range(1, 20), 63, 64, 65, 256, *random.Random(0).sample(range(20, 128), 12)]
    compiled = compiler(copy.deepcopy(model).to(DEVICE), to(DEVICE, (torch.randn(1, 5, 8),)), [{1: Dim("n", max=2048)}])

    def one_pass(*more):
        for length in (*lengths, *more):
            x = torch.randn(1, length, 8)
            assert_close(compiled(x.to(DEVICE)), model(x))
        return allocated()

    after_first = one_pass(2048)
    assert traces.count == 2  # a length of 1 has a graph of its own
    created = Calls(monkeypatch, runtime.context().pipelines, "_create")
    assert one_pass() <= after_first
    assert (traces.count, created.count) == (2, 0)


def test_only_sizes_that_repeat_are_recorded_and_few_are_kept(replays, monkeypatch):
    def alive():
        gc.collect()
        return [type(item).__name__ for item in gc.get_objects()].count("Replay")

    def call(rows, times):
        for _ in range(times):
            x = torch.randn(rows, 16)
            assert_close(compiled(x.to(DEVICE)), model(x))

    model = nn.Sequential(*(nn.Softmax(1) for _ in range(3)))
    compiled, before, memory = dynamo(model, (), dynamic=True), alive(), allocated()
    monkeypatch.setattr(recordings, "SIZES_KEPT", kept := 4)
    sizes = range(100, 100 + kept + 3)
    for rows in sizes:
        call(rows, 1)
    assert replays.count == 0
    for rows in sizes:
        call(rows, RECORDED_AT)
    assert replays.count == kept  # recent recordings are not displaced
    monkeypatch.setattr(recordings, "_IDLE_LOOKUPS", 0)
    for rows in sizes[-3:]:
        call(rows, RECORDED_AT)
    assert (replays.count, alive() - before) == (kept + 3, kept)
    assert allocated() - memory <= 2 * 128 * 16 * 4  # one arena, for two temporaries of the next power of two


@pytest.mark.parametrize(("sizes", "most"), [(1, 1), (20, 20), (60, SIZES_KEPT), (250, 10)])
def test_random_traffic_does_not_keep_recording(sizes, most):
    kept, dice, recorded = Recordings(), random.Random(0), 0
    for size in dice.choices(range(sizes), k=5000):
        if not kept.get(size, False) and kept.wants(size):
            kept.add(size, True)
            recorded += 1
    assert recorded == most or (sizes == 250 and recorded < most)


@both
@pytest.mark.parametrize("window", [None, 9], ids=["growing", "sliding"])
def test_a_key_value_cache(compiler, window, traces):
    model, theirs = Block(window), (torch.randn(1, 1, 3, 8), torch.randn(1, 1, 3, 8))
    ours, shapes = to(DEVICE, theirs), {"x": None, "cache": ({2: Dim.AUTO}, {2: Dim.AUTO})}
    compiled = compiler(copy.deepcopy(model).to(DEVICE), (torch.randn(1, 1, 8).to(DEVICE), ours), shapes)
    counts = []
    for x in torch.randn(20, 1, 1, 8):
        (actual, ours), (expected, theirs) = compiled(x.to(DEVICE), ours), model(x, theirs)
        assert_close((actual, ours), (expected, theirs))
        counts.append(traces.count)
    assert counts[-1] == counts[9] <= (4 if window else 1)  # a window that fills up changes the slice and its strides


@both
@places
def test_a_cache_that_is_written_in_place(compiler, device, traces):
    def step(cache, x, position):
        cache[:, position : position + 1] = x[:, None]
        return cache[:, : position + 1].sum(1)

    theirs = torch.zeros(2, 12, 4)
    ours = to(device, theirs)
    compiled = compiler(step, (ours, torch.randn(2, 4).to(device), 3), (None, None, Dim.DYNAMIC))
    for position in (*range(3, 11), *[5] * (RECORDED_AT + 1)):
        x = torch.randn(2, 4)
        assert_close((compiled(ours, x.to(device), position), ours), (step(theirs, x, position), theirs))
    assert traces.count == 1


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.positions = nn.Linear(8, 8), nn.Parameter(torch.randn(70, 8))

    def forward(self, x, skip, factor):
        length = x.shape[1]
        y = (self.linear(x) + self.positions[:length]).relu() * (1 - factor) / length**0.5 + skip
        return y.flatten(1)[:, skip:] + x.shape[0], y.sum(2), length * 2


@pytest.mark.property
@both
@places
def test_drawn_shapes_and_scalars_match_the_cpu(compiler, device, seed):
    dice, model = random.Random(seed), Scaled()
    shapes = {"x": {0: Dim("batch"), 1: Dim("length", max=70)}, "skip": Dim.AUTO, "factor": None}
    compiled = compiler(copy.deepcopy(model).to(device), (torch.randn(3, 5, 8).to(device), 2, 0.5), shapes)
    for _ in range(12):
        batch, skip = dice.choice([2, 3, 4]), dice.randrange(2, 8)
        length = dice.choice([2 ** dice.randrange(1, 7) + dice.choice([-1, 0, 1]), 4 * dice.randrange(1, 17)])
        factor = 0.5 if compiler is frozen else dice.choice([0.0, 1.0, dice.uniform(-2, 2)])
        for _ in range(dice.choice([1, 1, RECORDED_AT + 1])):
            x = torch.randn(batch, length, 8)
            assert_close(compiled(x.to(device), skip, factor), model(x, skip, factor))


@pytest.mark.parametrize("compiler", [dynamo, frozen])  # Dynamo makes the width alone dynamic, which traces faster
@pytest.mark.parametrize(
    "name", ["mutates through a flat view", "returns views of an input", "writes_a_slice", "returns_views"]
)
def test_aliases_are_as_in_eager_mode_with_and_without_a_replay(name, compiler):
    function, weight = FUNCTIONS[name], torch.randn(4, 4, 3, 3)
    compiled = compiler(function, to(DEVICE, (torch.randn(2, 4, 5, 6), weight)), ({3: Dim.AUTO}, None))
    for width in (6, *[5] * (RECORDED_AT + 1)):
        ours = to(DEVICE, theirs := (torch.randn(2, 4, 5, width), weight))
        actual, expected = tree_leaves(compiled(*ours)), tree_leaves(function(*theirs))
        assert_close([*actual, *ours], [*expected, *theirs])
        assert sharing([*actual, *ours]) == sharing([*expected, *theirs])
        assert [t.stride() for t in actual] == [t.stride() for t in expected]


@both
def test_a_reshape_is_a_view_for_some_sizes_and_a_copy_for_others(compiler):
    def function(x):
        x.reshape(-1).add_(1)
        return x * 2

    compiled = compiler(function, (torch.randn(3, 4).to(DEVICE),), [{1: Dim.AUTO}])
    for columns in (5, 8, 3, 8):
        ours = to(DEVICE, theirs := torch.randn(3, 8))
        assert_close((compiled(ours[:, :columns]), ours), (function(theirs[:, :columns]), theirs))


@both
@places
def test_a_model_may_ask_for_strides_and_offsets(compiler, device):
    def function(x):
        return x.as_strided((2, 2), x.stride(), x.storage_offset() + 1) * 2

    memory = torch.arange(40.0)
    compiled = compiler(function, (to(device, memory)[4:16].view(3, 4),), [{1: Dim.AUTO}])
    for start, columns in ((4, 4), (8, 5), (6, 5)):
        ours, theirs = (each[start : start + 3 * columns].view(3, -1) for each in (to(device, memory), memory))
        assert_close(compiled(ours), function(theirs))


@both
def test_fusion_and_folding_are_those_of_a_static_graph(compiler, capsys):
    model = randomised(nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU6()))
    ours = copy.deepcopy(model).to(DEVICE)
    compiled = compiler(ours, (torch.randn(2, 4, 3, 5).to(DEVICE),), [{3: Dim.AUTO}])
    for width in (5, 7):
        assert_close(compiled((x := torch.randn(2, 4, 3, width)).to(DEVICE)), model(x))
    torch_vkops.explain(compiled, x.to(DEVICE))
    assert "conv2d + batch_norm + hardtanh" in " ".join(capsys.readouterr().out.split())


def test_a_batched_matmul_is_traced_once(traces):
    compiled = dynamo(lambda x: x @ x.mT, (), dynamic=True)
    for x in (torch.randn(2, rows, 4) for rows in (5, 6)):
        assert_close(compiled(x.to(DEVICE)), x @ x.mT)
    assert traces.count == 1


def test_a_change_of_weights_is_seen_at_a_new_size(traces):
    model = nn.Linear(8, 8).to(DEVICE)
    compiled = dynamo(model, (), dynamic=True)
    for rows in (2, 3, 3):
        x = torch.randn(rows, 8).to(DEVICE).requires_grad_()
        assert_close(compiled(x), model(x))
        model.weight.neg_()
    assert traces.count == 1


def test_a_float_that_changes_is_an_argument(traces):
    def function(x, exponent):
        return (x + (1 - exponent) * (1 - exponent)).pow(exponent)

    compiled, x = dynamo(function, (), dynamic=True), torch.rand(4) + 1
    for exponent in (0.7, 1.3, 2.5, -1.5):
        assert_close(compiled(x.to(DEVICE), exponent), function(x, exponent))
    assert traces.count == 2
    for exponent in (2.0, 0.5, 0.0):  # `pow` has other formulas for these
        assert_close(compiled(x.to(DEVICE), exponent), function(x, exponent))


def test_a_float_attribute_is_an_input_only_once_it_has_changed(monkeypatch):
    model, floats = nn.Sequential(nn.LeakyReLU(0.5), nn.LeakyReLU(0.25)), []
    unwrap = front_end._unwrap_floats
    monkeypatch.setattr(front_end, "_unwrap_floats", lambda graph: floats.append(unwrap(graph)) or floats[-1])
    compiled, x = dynamo(model, (), dynamic=True), torch.randn(6)
    for model[0].negative_slope in (0.5, 0.3, 0.2, 0.1):
        assert_close(compiled(x.to(DEVICE)), model(x))
    assert list(map(len, floats)) == [0, 1]


def test_a_float_attribute_may_change_the_sign_of_its_zero():
    model, x = nn.LeakyReLU(), -torch.ones(6)
    compiled = dynamo(model, (), dynamic=True)
    for model.negative_slope in (0.0, -0.0):
        assert torch.equal(compiled(x.to(DEVICE)).cpu().signbit(), model(x).signbit())


def test_float_arithmetic_on_sizes_rounds_as_in_python():
    def function(x):
        return x + math.floor(x.shape[0] * 0.7 * 0.1)  # 0.7 * 0.1 * 100 is less than 7

    compiled = dynamo(function, (), dynamic=True)
    for x in map(torch.zeros, (104, 100)):
        assert_close(compiled(x.to(DEVICE)), function(x))


def test_an_operator_that_needs_constant_sizes_is_traced_for_each(capsys):
    def needs_sizes(x):
        if isinstance(x.shape[0], torch.SymInt):
            raise RuntimeError("no symbols")
        return x.sin()

    compiled = dynamo(lambda x: x.sin() + 1, (), dynamic=True)
    with mock.patch.dict("torch_vkops.compiler.trace.OVERRIDES", {torch.ops.aten.sin.default: needs_sizes}):
        for size in range(2, 7):
            assert_close(compiled(moved(x := torch.randn(size))), x.sin() + 1)
    torch_vkops.explain(compiled, moved(torch.randn(2)))
    assert "no symbols), so each size is traced" in capsys.readouterr().out


def test_python_branches_on_sizes_are_followed():
    def function(x):
        return x + 1 if len(x.shape) and x.shape[0] > 4 else (x * 2, x) if x.shape[0] > 1 else -x

    for example, dim, sizes in ((6, Dim.AUTO, (7, 3, 1, 0, 2, 5)), (3, Dim("n", max=4), (4, 1))):
        compiled = frozen(function, (torch.randn(example).to(DEVICE),), [[dim]])
        for x in map(torch.randn, sizes):
            assert_close(compiled(x.to(DEVICE)), function(x))


def test_sizes_outside_the_declared_ranges_are_refused():
    def function(x, *rest, y):
        return x.sum(0) + rest[0].sum(0) + y["z"].sum(0)

    def call(*sizes, columns=2):
        x, rest, z = (torch.ones(size, columns).to(DEVICE) for size in sizes)
        return compiled(x, rest, y={"z": z})

    n = Dim("n", min=3, max=8)
    x, rest, z = (torch.ones(size, 2).to(DEVICE) for size in (4, 4, 9))
    shapes = {"x": {0: n}, "rest": ([n, None],), "y": {"z": {0: 2 * n + 1}}}
    compiled = torch_vkops.compile(function, (x, rest), {"y": {"z": z}}, dynamic_shapes=shapes)
    assert_close(call(8, 8, 17), torch.full((2,), 33.0))
    for sizes, message in (
        ((2, 2, 5), "dimension 0 of input 0 is 2, .* at least 3"),
        ((9, 9, 19), "dimension 0 of input 0 is 9, .* at most 8"),
        ((4, 5, 9), "dimension 0 of input 1 is 5, .* must be 4, since dimension 0 of input 0 makes n 4"),
        ((4, 4, 10), r"input 2 is 10, .* the form 2\*n \+ 1"),
        ((4, 4, 11), "input 2 is 11, .* must be 9"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call(*sizes)
    with pytest.raises(RuntimeError, match=r"compiled for \(4, 2\).*but got \(4, 3\)"):
        call(4, 4, 9, columns=3)


def test_a_frozen_model_may_not_store_a_dynamic_size():
    class Model(nn.Module):
        first = None

        def forward(self, x):
            self.first = self.first or x.shape
            return x + self.first[0]

    with pytest.raises(RuntimeError, match=r"stores a dynamic size in model\.first"):
        frozen(model := Model(), (torch.ones(3),), [[Dim.AUTO]])
    assert model.first is None


def test_the_forms_of_dynamic_shapes():
    x, collection = torch.randn(3, 2).to(DEVICE), torch.export.ShapesCollection()
    collection[x] = {0: Dim("n")}
    assert_close(frozen(nn.ReLU(), (x,), collection)(x[:2]), x[:2].relu())
    for bad, message in (
        ({"y": None}, r"an entry for each of \['input'\]"),
        ([{2: Dim("n")}], r"for a tensor of shape \(3, 2\)"),
        ([{0: "n"}], "Use a torch.export.Dim"),
    ):
        with pytest.raises(ValueError, match=message):
            frozen(nn.ReLU(), (x,), bad)


@torch.no_grad()
def test_a_bool_in_a_cpu_tensor_stays_a_constant():
    fast, x = torch.compile(lambda x, on: x * on.item(), backend="vkops", fullgraph=True), torch.ones(4).to(DEVICE)
    assert [fast(x, torch.tensor(on))[0].item() for on in (True, False, True)] == [1, 0, 1]


@torch.no_grad()
def test_recording_a_size_changes_neither_type_nor_dtype():
    class Subclass(torch.Tensor):
        pass

    x = torch.ones(5, dtype=torch.int32).to(DEVICE)
    fast = frozen(lambda x: x * 0.5, (x,), [[Dim.AUTO]])
    assert {type(fast(x[:4].as_subclass(Subclass))) for _ in range(RECORDED_AT + 1)} == {torch.Tensor}
    torch.set_default_dtype(torch.float16)
    try:
        assert {fast(x).dtype for _ in range(RECORDED_AT + 1)} == {torch.float16}
    finally:
        torch.set_default_dtype(torch.float32)
    assert fast(x).dtype == torch.float32
