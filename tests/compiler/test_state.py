"""A compiled model keeps the state that the eager one keeps, or says why it cannot."""

import copy
import dataclasses
import gc
import itertools
import queue
import random
import threading
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, both, dynamo, launches, places, to
from support import DEVICE
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_vkops
from torch_vkops.compiler.passes import batch_norm

REFUSED = r"cannot repeat that.*torch\.compile\("
calls = 0


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("h", torch.zeros(2))

    def forward(self, x):
        return self.h.add_(x) * 1


class Delay(Total):
    def forward(self, x):
        old, self.h = self.h, self.h + x
        return old


class ThroughData(Total):
    def forward(self, x):
        self.h.data = self.h.data + x
        return self.h * 1


class Attribute(Delay):
    def __init__(self):
        nn.Module.__init__(self)
        self.h = torch.zeros(2)

    def _apply(self, function):
        self.h = function(self.h)
        return self


class AttributeInPlace(Attribute):
    forward = Total.forward


class Tied(Total):
    def _apply(self, function):
        self.h = function(self.h)
        self.register_buffer("c", self.h)
        return self

    def forward(self, x):
        self.h, self.c = self.h + x, self.c * 2 - x
        return self.h * self.c


@both
@places
@pytest.mark.parametrize("kind", [Total, Delay, ThroughData, Attribute, AttributeInPlace, Tied])
@pytest.mark.parametrize("reach", ["itself", "submodule", "closure"])
def test_tensors_that_a_call_updates_stay_the_models_own(kind, reach, compiler, device):
    ours, theirs, x = kind().to(device), kind().to("cpu"), torch.tensor([1.0, 2.0])
    outer = {"itself": ours, "submodule": nn.Sequential(ours), "closure": lambda x: ours(x)}[reach]
    if (kind, reach, compiler) == (ThroughData, "closure", torch_vkops.compile):
        with pytest.raises(RuntimeError, match=f"assigns its data.*{REFUSED}"):
            compiler(outer, (x.to(device),))
        return
    compiled = compiler(outer, (x.to(device),))
    for turn in range(4):
        if turn == 2:
            ours.h, theirs.h = torch.full((2,), 7.0).to(device), torch.full((2,), 7.0)
        assert_close([compiled(x.to(device)), ours.h], [theirs(x), theirs.h])


def test_state_of_another_shape_is_refused_by_name():
    model = Total()
    compiled = torch_vkops.compile(model, (torch.ones(2),))
    model.h = torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match=r"compiled for \(2,\).* as model\.h, but got \(3, 2\)"):
        compiled(torch.ones(2))


@both
@places
def test_an_input_may_come_to_alias_a_buffer(compiler, device):
    class Model(Total):
        def forward(self, x):
            x.add_(1)
            return x * (self.h + 1)

    ours, theirs = Model().to(device), Model()
    compiled = compiler(ours, (torch.ones(2, device=device),))
    for pick in (lambda m: torch.ones_like(m.h), lambda m: m.h[:], lambda m: torch.ones_like(m.h), lambda m: m.h[:]):
        assert_close([compiled(pick(ours)), ours.h], [theirs(pick(theirs)), theirs.h])


@both
def test_inputs_may_overlap_through_numpy(compiler):
    def function(a, b):
        a.add_(1)
        return b * 2, b[1:]

    compiled, memory = compiler(function, (torch.ones(3), torch.ones(3))), torch.arange(4.0).numpy()
    doubled, view = compiled(torch.from_numpy(memory[:3]), torch.from_numpy(memory[1:]))
    view.neg_()
    assert (doubled.tolist(), memory.tolist()) == ([4, 6, 6], [1, 2, -3, -3])


def reshapes_an_alias(x):
    h = x * 1
    return h.detach().t_() - h, h[...].resize_(2), h + 1, x.detach().unsqueeze_(0) * 2, x + 1


@both
@places
def test_an_alias_is_a_tensor_of_its_own(compiler, device):
    x = torch.arange(4.0).view(2, 2)
    ours = to(device, x)
    assert_close([compiler(reshapes_an_alias, (ours,))(ours), ours], [reshapes_an_alias(x), x])
    assert not compiler(lambda x: (x.detach(), x * 2), (ours,))(ours.requires_grad_())[0].requires_grad


STRIDED = {
    "writes to a copy": lambda x: x.contiguous().div_(2),
    "writes beside a copy": lambda x: (x.contiguous(), x.add_(1))[0] * 1,
    "writes to a flat copy": lambda x: x.flatten(1).neg_(),
    "converts": lambda x: x.to(memory_format=torch.channels_last).neg_(),
    "asks": lambda x: (x if x.is_contiguous() else x.clone()).neg_(),
    "makes windows": lambda x: x.as_strided((2, 2), x.stride()[1:3], x.storage_offset() + x.stride(3)) * 1,
}


@places
@pytest.mark.parametrize("name", STRIDED)
@pytest.mark.parametrize("first", [0, 1])
def test_frozen_strides_need_not_be_the_examples(name, first, device):
    layouts = [lambda m: m[:24].view(2, 3, 2, 2), lambda m: m[:24].view(2, 2, 2, 3).permute(0, 3, 1, 2)]
    layouts += [lambda m: m[4:28].view(2, 3, 2, 2)]
    compiled = torch_vkops.compile(STRIDED[name], (layouts[first](torch.ones(28, device=device)),))
    for layout in layouts:
        ours, theirs = torch.arange(28.0).to(device), torch.arange(28.0)
        assert_close([compiled(layout(ours)), ours], [STRIDED[name](layout(theirs)), theirs])


@dataclasses.dataclass(slots=True)
class Position:
    at: int = 0


def changes(step):
    class Model(nn.Module):
        shared = 0

        def __init__(self):
            super().__init__()
            self.count, self.seen, self.position, self.last = 0, [], Position(), None
            self.dice, self.tally, self.ticket = np.random.default_rng(), np.zeros(1), itertools.count()
            self.register_buffer("cache", torch.zeros(1))
            self.turns, self.numbers = itertools.cycle([1, 1]), (n for n in itertools.repeat(1, 99))
            self.table, self.raw, self.jobs = np.zeros(1 << 18), bytearray(), queue.SimpleQueue()
            self.marked, self.noise = torch.zeros(1), torch.Generator()
            list(itertools.islice(self.turns, 3))

        def forward(self, x):
            step(self, x)
            return x + self.cache.sum()

    return Model()


def count_globally(model, x):
    global calls
    calls += 1


STEPS = {
    r"model\.count": lambda model, x: setattr(model, "count", model.count + 1),
    r"model\.seen": lambda model, x: model.seen.append(1),
    r"model\.position\.at": lambda model, x: setattr(model.position, "at", model.position.at + 1),
    r"Model\.shared": lambda model, x: setattr(type(model), "shared", type(model).shared + 1),
    r"new tensor in model\.last": lambda model, x: setattr(model, "last", x + 1),
    r"shape.* of model\.cache": lambda model, x: setattr(model, "cache", torch.cat([model.cache, x])),
    "changes calls": count_globally,
    "Python's random numbers": lambda model, x: random.random() < 0.01 and x.neg_(),
    "NumPy's random numbers": lambda model, x: np.random.rand(),
    r"model\.dice": lambda model, x: model.dice.random(),
    r"model\.tally": lambda model, x: model.tally.__iadd__(1),
    r"model\.ticket": lambda model, x: next(model.ticket),
    r"model\.turns": lambda model, x: next(model.turns),
    r"model\.numbers": lambda model, x: next(model.numbers),
    r"model\.table": lambda model, x: model.table[-1:].__iadd__(1),
    r"model\.raw": lambda model, x: model.raw.append(1),
    r"model\.jobs": lambda model, x: model.jobs.put(1),
    r"model\.marked\.uses": lambda model, x: setattr(model.marked, "uses", getattr(model.marked, "uses", 0) + 1),
    "its own Generator": lambda model, x: x.add_(torch.rand(1, generator=model.noise)),
}


@pytest.fixture(params=["alone", "beside a thread"])
def threads(request):
    stop = threading.Event()
    if request.param != "alone":
        threading.Thread(target=stop.wait).start()
    yield
    stop.set()


@pytest.mark.parametrize("name", STEPS)
def test_state_that_a_graph_cannot_hold_is_refused_by_name_and_left_alone(name, threads):
    model = changes(STEPS[name])
    seen = model.seen
    with pytest.raises(RuntimeError, match=f"{name}.*{REFUSED}"):
        torch_vkops.compile(model, (torch.ones(1),))
    assert (model.count, model.position.at, model.shared, model.last, calls) == (0, 0, 0, None, 0)
    assert model.seen is seen and not seen and not model.tally.any() and model.cache.tolist() == [0]


def test_what_another_thread_changes_meanwhile_is_no_state_and_is_kept():
    class Server:
        def __init__(self):
            self.net, self.jobs, self.sent, self.running = nn.Linear(2, 2), queue.Queue(), 0, True

        def send(self):
            self.jobs.put(torch.ones(1))
            self.sent += 1

        def infer(self, x):
            (other := threading.Thread(target=sender)).start()
            other.join()
            return self.net(x)

    server, x = Server(), torch.ones(2)
    sender = server.send
    with ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(torch_vkops.compile, server.infer, (x,)).result()(x), server.net(x))
    assert server.jobs.qsize() == server.sent > 0


@places
@pytest.mark.parametrize("reach", ["itself", "closure"])
def test_compiling_leaves_state_as_it_was(reach, device):
    class Steps(Total):
        def forward(self, x):
            self.h += 1
            return x * self.h + self.plain.add_(1)

    model, x = Steps().to(device), torch.ones(2, device=device)
    model.plain = torch.zeros(2, device=device)
    compiled = torch_vkops.compile(model if reach == "itself" else model.forward, (x,))
    assert (model.h.tolist(), model.plain.tolist(), compiled(x).tolist()) == ([0, 0], [0, 0], [2, 2])


UPDATES = {
    "out": lambda t: torch.mul(t, 3, out=t),
    "alias": lambda t: t.multiply_(3),
    "overload": lambda t: torch.ops.aten.mul_.Tensor(t, 3),
    "operator": lambda t: t.__imul__(3),
}


@places
@pytest.mark.parametrize("update", UPDATES)
def test_compiling_does_not_update_a_tensor_attribute(update, device):
    model, x = nn.Module(), torch.ones(2, device=device)
    model.scale = torch.ones(2, device=device)
    compiled = torch_vkops.compile(lambda x: UPDATES[update](model.scale) * x, (x,))
    assert (model.scale.tolist(), compiled(x).tolist(), compiled(x).tolist()) == ([1, 1], [3, 3], [9, 9])


def test_an_iterator_that_a_call_leaves_alone_is_no_state(threads):
    model = nn.Linear(2, 2)
    model.batches, model.turns = (n for n in range(9)), itertools.cycle([1, 2])
    assert_close(torch_vkops.compile(model, (x := torch.ones(2),))(x), model(x))
    assert (next(model.batches), next(model.turns)) == (0, 1)


@places
@pytest.mark.parametrize("order", [("write", "read"), ("read", "write"), ("replace", "read"), ("read", "replace")])
def test_what_one_compiled_function_stores_reaches_another(order, device):
    class Cache(Total):
        def write(self, x):
            return self.h.copy_(x) + 1

        def replace(self, x):
            self.h = x * 1
            return x + 1

        def read(self, x):
            return x + self.h * 2

    model, x = Cache().to(device), torch.ones(2, device=device)
    compiled = {name: torch_vkops.compile(getattr(model, name), (x,)) for name in order}
    read, store = compiled.pop("read"), compiled.popitem()[1]
    for value in (3, 5):
        store(x * value)
        assert read(x).tolist() == [1 + 2 * value] * 2


@both
@pytest.mark.parametrize("same_at_first", [True, False])
def test_a_model_may_ask_whether_two_inputs_are_one_tensor(same_at_first, compiler):
    def function(query, key):
        return query * 2 if query is key else query - key

    x, y = torch.ones(2), torch.full((2,), 5.0)
    compiled = compiler(function, (x, x if same_at_first else y))
    for inputs in ((x, x), (x, y), (y, y)):
        assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.filterwarnings("ignore:Using `torch.compile:UserWarning")
@pytest.mark.parametrize("kind", ["forward", "forward_pre"])
def test_torch_compile_follows_global_hooks(kind):
    def hook(factor):
        return lambda module, *given: given[0][0] * factor if isinstance(module, nn.ReLU) else None

    register, x = getattr(nn.modules.module, f"register_module_{kind}_hook"), torch.ones(1)
    compiled = dynamo(nn.Sequential(nn.ReLU()), (x,))
    assert compiled(x).item() == 1
    for factor in (2, 3):
        with register(hook(factor)):
            assert compiled(x).item() == factor
    assert compiled(x).item() == 1


def test_state_in_a_list_or_a_helper_object_can_be_replaced_with_it():
    class Model(nn.Module):
        def reset(self):
            self.layers, self.cache = [(torch.zeros(1),)], types.SimpleNamespace(k=torch.zeros(1))
            return self

        def forward(self, x):
            self.cache.k = self.cache.k + x
            return self.layers[0][0].add_(x) * self.cache.k

    model, x = Model().reset(), torch.ones(1)
    compiled = torch_vkops.compile(model, (x,))
    for _ in range(2):
        assert [compiled(x).item(), compiled(x).item(), model.cache.k.item()] == [1, 4, 2]
        model.reset()


def test_a_change_to_an_argument_is_refused():
    def function(state, *, log):
        state["h"] = state["h"] + 1
        return state["h"]

    with pytest.raises(RuntimeError, match=rf"argument 0\['h'\].*{REFUSED}"):
        torch_vkops.compile(function, ({"h": torch.zeros(1)},), {"log": []})
    with pytest.raises(RuntimeError, match=f"changes log.*{REFUSED}"):
        torch_vkops.compile(lambda x, log: log.append(x) or x, (torch.zeros(1),), {"log": []})


def test_a_first_call_may_set_things_up():
    class Model(nn.Module):
        width = table = None

        def forward(self, x):
            self.width, self.sizes = x.shape[-1], {"all": list(x.shape)}
            if self.table is None:
                self.table = torch.arange(self.width)
            return x * self.table

    model, x = Model(), torch.ones(3)
    with pytest.raises(RuntimeError, match=r"model\.table.*call the model once"):
        torch_vkops.compile(model, (x,))
    model(x)
    model.width = None
    assert torch_vkops.compile(model, (x,))(x).tolist() == [0, 1, 2] and model.width == 3


@pytest.mark.parametrize("kind", ["weight norm", "LSTM"])
def test_what_torch_derives_from_weights_is_no_state(kind, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model = nn.LSTM(4, 4) if kind == "LSTM" else nn.utils.weight_norm(nn.Linear(4, 4))
    x = torch.randn(3, 4)
    assert_close(torch_vkops.compile(model, (x,))(x), model(x))


def test_hooks_are_traced_or_refused():
    model, x, seen = nn.Sequential(nn.ReLU()), torch.ones(1), []
    doubling = model[0].register_forward_hook(lambda module, inputs, output: output * 2)
    compiled = torch_vkops.compile(model, (x,))
    assert compiled(x).item() == 2
    with model[0].register_forward_hook(lambda *_: seen.append(1)):
        with pytest.raises(RuntimeError, match=f"changes seen.*{REFUSED}"):
            torch_vkops.compile(model, (x,))
        with pytest.raises(RuntimeError, match=r"hooks of model\.0 have changed.*torch\.compile\("):
            compiled(x)
    assert compiled(x).item() == 2 and not seen
    doubling.remove()
    with pytest.raises(RuntimeError, match=r"hooks of model\.0 have changed"):
        compiled(x)


@places
def test_a_switch_of_mode_is_refused_if_it_matters(device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model, x = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2)).to(device), torch.randn(2, 2, 2, 2).to(device)
    compiled, plain = torch_vkops.compile(model, (x,)), torch_vkops.compile(model[0], (x,))
    before = copy.deepcopy(model.eval().state_dict())
    with pytest.raises(RuntimeError, match=r"switched to eval mode.*torch\.compile\("):
        compiled(x)
    assert_close([plain(x), model.state_dict()], [model[0](x), before])
    compiled = torch_vkops.compile(model, (x,))
    model[1].train()
    with pytest.raises(RuntimeError, match=r"model\.1 has been switched to training mode"):
        compiled(x)
    model.eval()
    assert_close(compiled(x), model(x))


@places
def test_dynamo_follows_a_hook_that_is_added_later(device):
    model, x = nn.Sequential(nn.ReLU()), torch.ones(1, device=device)
    compiled = dynamo(model, ())
    assert compiled(x).item() == 1
    with model[0].register_forward_hook(lambda module, inputs, output: output * 2):
        assert compiled(x).item() == 2
    assert compiled(x).item() == 1


def test_a_hook_or_a_mode_that_changes_only_a_constant_is_noticed():
    class Model(nn.Module):
        def forward(self, x):
            return x * torch.tensor(2.0 if self.training else 3.0)

    compiled = torch_vkops.compile(model := Model(), (torch.ones(1),))
    model.eval()
    with pytest.raises(RuntimeError, match="switched to eval"):
        compiled(torch.ones(1))


def test_changes_that_do_not_matter_are_let_pass(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model, x = nn.Sequential(nn.Dropout(0.0), nn.GRU(4, 4)), torch.randn(3, 4)
    compiled = torch_vkops.compile(model, (x,))
    assert_close(copy.deepcopy(compiled)(x), model.eval()(x))
    with FlopCounterMode(display=False):
        assert_close(compiled(x), model(x))


def test_a_model_that_asks_for_strides_stays_frozen_and_is_exported_once_for_each():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.is_contiguous() else x.contiguous())

    model, rows = Model(2, 2), torch.randn(6, 2)
    compiled, original = torch_vkops.compile(model, (rows[:2],)), copy.deepcopy(model)
    model.load_state_dict(Model(2, 2).state_dict(), assign=True)
    with mock.patch.object(torch.export, "export", wraps=torch.export.export) as export:
        for x in (*rows.split(2), rows[:2].t(), rows[2:4].t()):
            assert_close(compiled(x), original(x))
    assert export.call_count == 2  # the other checks that the model has not changed


def test_a_frozen_model_does_not_keep_the_original():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)).eval().to(DEVICE), torch.ones(1, 4, 2, 2).to(DEVICE)
    compiled, expected = torch_vkops.compile(model, (x,)), model(x)
    weight = weakref.ref(model[0].weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None
    assert_close([compiled(x), compiled(x.mT)], [expected, expected])


@places
def test_no_work_is_done_with_old_weights(device):
    class Paged(nn.Module):
        def forward(self, i):
            return self.table[i - self.page * 4]

    model = Paged()
    model.register_buffer("table", torch.arange(4.0))
    model.register_buffer("page", torch.tensor([0]))
    compiled = dynamo(model.to(device), ())
    assert compiled(torch.tensor([1, 2]).to(device)).tolist() == [1, 2]
    model.page.fill_(2)
    assert compiled(torch.tensor([9, 10]).to(device)).tolist() == [1, 2]


@places
def test_a_bad_index_among_the_weights_raises_on_every_call(device):
    class Model(nn.Embedding):
        def forward(self, x):
            return x + super().forward(self.positions)

    model = Model(4, 2)
    model.register_buffer("positions", torch.tensor([4]))
    compiled = dynamo(model.to(device), ())
    for _ in range(3):
        with pytest.raises(IndexError, match="index 4 is out of range"):
            compiled(torch.ones(2, device=device)).cpu()


@both
@places
@pytest.mark.parametrize(
    ("weight", "variance", "mean", "x"),
    [(300, 0, 0, 1e-3), (1, 0, 300, 301), (1e-3, 6e4, 0, 6e4)],
    ids=["large weight", "large bias", "small weight"],
)
def test_a_layer_that_fp16_cannot_hold_folded_stays_unfolded(weight, variance, mean, x, compiler, device):
    pairs = [nn.Sequential(nn.Conv2d(1, 1, 1, bias=False), nn.BatchNorm2d(1)) for _ in range(2)]
    model = nn.Sequential(*pairs).eval()
    model[0][0].weight.fill_(weight)
    model[0][1].running_var.fill_(variance)
    model[0][1].running_mean.fill_(mean)
    model[1][0].weight.fill_(1)
    x = torch.full((1, 1, 1, 1), x).half()
    expected = model.half()(x)
    compiled = compiler(model.to(device), (x.to(device),), options={"skip": ["epilogues", "prologues"]})
    compiled(x.to(device))
    with torch_vkops.profile() as profile:
        torch.testing.assert_close(compiled(x.to(device)).cpu(), expected, rtol=2e-3, atol=0)
    assert sum("pointwise" in kernel.name for kernel in profile.kernels) == 1


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)])
@pytest.mark.parametrize("channels", [3, 64])
def test_each_channel_is_checked_for_fp16_by_its_own_largest_weight(channels, order):
    def fits(weight):
        weight = weight.half().permute(order).contiguous().permute(*map(order.index, range(4)))
        given = weight, torch.full((2,), 2.0), torch.zeros(2), torch.full((2,), 1e4)
        return batch_norm.fits(batch_norm._fp16_statistics(*(each.to("vulkan") for each in given)))

    weight = torch.full((2, channels, 3, 3), 1e-3)
    weight[0] = 1
    assert not fits(weight)
    weight[1, -1, 1, 2] = -1
    assert fits(weight)
    weight[1, 0, 2, 1] = -4e4
    assert not fits(weight)


@both
@pytest.mark.parametrize("first", [False, True])
def test_a_cpu_encoder_layer_runs_on_the_device(compiler, first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu" if first else F.relu, batch_first=True)
    layer.norm_first, padding = first, torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    for masks in ((), (torch.ones(3, 3).triu(1).bool(),), (torch.eye(3).roll(1, 0).bool(), padding)):
        assert launches(layer.eval(), torch.randn(2, 3, 8), *masks, compiler=compiler, device="cpu")


@pytest.mark.parametrize("options", [{}, {"need_weights": False}, {"average_attn_weights": False}])
def test_the_fused_attention_of_a_cpu_model_runs_on_the_device(options):
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    assert launches(lambda x, padding: attention(x, x, x, padding, **options), x, padding, device="cpu")


@places
@pytest.mark.parametrize("compiler", [lambda model, *_: model, dynamo, torch_vkops.compile])
@pytest.mark.parametrize("check", [True, False])
def test_an_encoder_zeroes_padded_positions_as_on_the_cpu(compiler, device, check):
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    theirs, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8), mask_check=check).eval(), torch.randn(2, 4, 8)
    theirs.norm.bias.fill_(1)
    paddings = [torch.tensor([[0, 0, 0, 0], row]).bool() for row in ([0, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0])]
    ours = compiler(copy.deepcopy(theirs).to(device), to(device, (x, None, paddings[0])))
    for padding in paddings:
        assert_close(ours(*to(device, (x, None, padding))), theirs(x, None, padding))


def test_what_dynamo_gives_up_on_is_reported(monkeypatch):
    torch.compiler.reset()
    models, x = [nn.Sequential(*(nn.ReLU() for _ in range(count))) for count in range(1, 5)], torch.ones(1)
    with torch._dynamo.config.patch(recompile_limit=2):
        for model in models[:2]:
            torch.compile(model, backend="vkops")(x)
        assert torch.compile(models[2], backend="vkops")(x.to(DEVICE)).item() == 1
        with pytest.raises(torch_vkops.FallbackError, match="recompile_limit"):
            torch.compile(models[3], backend="vkops")(x)
        monkeypatch.setenv("VKOPS_FALLBACK", "allow")
        with torch_vkops.profile() as profile:
            assert [torch.compile(model, backend="vkops")(x).item() for model in models] == [1] * 4
    assert (len(profile.kernels), sum(profile.fallbacks.values())) == (2, 2)


def breaks_in_a_loop(x):
    for _ in range(2):
        x = x * 2
        torch._dynamo.graph_break()
    return x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2)

    def forward(self, x):
        return self.lstm(x + 1)[0] * 2


@pytest.mark.parametrize("model", [breaks_in_a_loop, Recurrent(), nn.GRU(2, 2), lambda x: (x + 1).nonzero() * 2])
def test_arithmetic_that_dynamo_leaves_out_of_a_cpu_model_is_reported(model):
    with pytest.raises(torch_vkops.FallbackError, match="Dynamo"):
        dynamo(model, ())(torch.ones(3, 2))


def test_a_model_may_hold_a_weak_proxy_of_something_that_is_gone():
    model, owner, x = nn.ReLU(), nn.Identity(), torch.randn(4)
    model._others = [weakref.proxy(owner)]
    del owner
    assert torch_vkops.compile(model, (x,))(x).equal(x.relu())
