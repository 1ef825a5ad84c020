"""Calls of a dynamic graph that have no replay: their barriers, their memory, and what is prepared for them."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from front_ends import assert_close, dynamo, to
from support import DEVICE, guarded
from test_dynamic import Block, Calls, both, frozen
from torch import nn
from torch.export import Dim

from torch_vkops import runtime
from torch_vkops.compiler import samples, segment, step_schedule, steps
from torch_vkops.compiler.recordings import RECORDED_AT
from torch_vkops.errors import OutOfRangeError
from torch_vkops.execution import calls
from torch_vkops.plan.planner import FAULT


def branches(x, state):
    """Has independent launches, views at offsets, several results of one node, and writes after reads."""
    for _ in range(3):
        left, right = x.cumsum(0).chunk(2, 1)
        before = state.cumsum(0)
        state[1:].mul_(0.5).add_(left[:-1])
        x = torch.cat([left.cumsum(1) + before, right.cumsum(0) * 0.01], 1) * 0.1
    return x, x[1:, 2:], state[1]


def arguments(rows):
    return torch.randn(rows, 8), torch.randn(rows, 4)


@pytest.fixture
def interpreted(monkeypatch):
    return Calls(monkeypatch, segment, "interpret")


def test_launches_that_share_a_buffer_have_a_barrier_between_them(monkeypatch, interpreted):
    compiled = frozen(branches, to(DEVICE, arguments(5)), [{0: Dim.AUTO}] * 2)
    stream, launches, sizes = runtime.context().stream, {}, []
    run, extend = step_schedule.StepSchedule.run, stream.extend

    def remember(schedule, bound, *rest):
        launches.update({launch.launcher: launch for step in bound for launch in step.launches})
        return run(schedule, bound, *rest)

    def check(commands, reads, writes):
        def buffers(command, slots):
            pairs = zip(launches[command[0]].select(range(64)), command[1], strict=True)
            addresses = [address for slot, address in pairs if slot in slots and slot != FAULT.slot]
            return {next(b for b in (*reads, *writes) if 0 <= address - b.address < b.nbytes) for address in addresses}

        assert commands[0] is stream.BARRIER
        for is_barrier, level in itertools.groupby(commands, lambda command: command is stream.BARRIER):
            if not is_barrier:
                used = [(buffers(c, launches[c[0]].reads), buffers(c, launches[c[0]].writes)) for c in level]
                assert all(written and written <= set(writes) for _, written in used)
                assert not any(a[1] & (b[0] | b[1]) for a, b in itertools.permutations(used, 2))
                sizes.append((len(used), len(writes)))
        extend(commands, reads, writes)

    monkeypatch.setattr(step_schedule, "_LEAST_PART", 4)
    for rows in (6, 9, 33):
        ours, interpreted.count = to(DEVICE, theirs := arguments(rows)), 0
        with guarded(), monkeypatch.context() as patch:
            patch.setattr(step_schedule.StepSchedule, "run", remember)
            patch.setattr(stream, "extend", check)
            actual = compiled(*ours)
        assert_close((actual, ours), (branches(*theirs), theirs))
        assert not interpreted.count
    assert max(width for width, _ in sizes) > 1  # some launches overlap
    assert max(buffers for _, buffers in sizes) < 10  # and some 20 temporaries share a few buffers


def test_repeated_layers_are_bound_once_and_give_the_bits_of_a_replay(monkeypatch, interpreted):
    class Stack(nn.ModuleList):
        def forward(self, x):
            for block in self:
                x = block(x)[0]
            return x

    x, counts = torch.randn(1, 7, 8).to(DEVICE), []
    for layers in (3, 4):
        model = Stack(Block() for _ in range(layers)).to(DEVICE)
        compiled = frozen(model, (x[:, :5].clone(),), [{1: Dim.AUTO}])
        bound, interpreted.count = Calls(monkeypatch, steps.Binder, "_step"), 0
        first = compiled(x)
        counts.append(bound.count)
        assert not interpreted.count
    assert counts[0] == counts[1] > 0
    replays = Calls(monkeypatch, segment, "Replay")
    assert all(torch.equal(compiled(x).cpu(), first.cpu()) for _ in range(RECORDED_AT))
    assert replays.count == 1


def test_a_weight_that_is_an_input_or_a_temporary_is_packed_on_each_call(interpreted):
    def function(x, weight):
        return F.conv2d(F.conv2d(x, weight), weight * 0.5)

    weight = torch.randn(3, 3, 3, 3)
    compiled = frozen(function, to(DEVICE, (torch.randn(1, 3, 6, 6), weight)), [{3: Dim.AUTO}, None])
    ours, interpreted.count = weight.to(DEVICE), 0
    for x in (torch.randn(1, 3, 6, width) for width in (7, 7, 9)):
        assert_close(compiled(x.to(DEVICE), ours.mul_(-0.5)), function(x, weight.mul_(-0.5)))
    assert not interpreted.count


def test_arguments_that_overlap_a_written_one_are_read_first():
    def shifted(x):
        y = x * 2
        y[:, 1:] = y[:, :-1].clone()
        return y[:, :2].add_(y[:, 2:4])

    def two(x, y):
        return x.add_(1) + y

    for function, count in ((shifted, 1), (two, 2)):
        compiled = frozen(function, to(DEVICE, tuple(torch.randn(count, 3, 6))), [{0: Dim.AUTO}] * count)
        ours = to(DEVICE, theirs := torch.randn(5, 6))
        assert_close(compiled(*(ours[:] for _ in range(count))), function(*(theirs[:] for _ in range(count))))


def test_a_tensor_that_the_model_creates_does_not_split_the_graph(monkeypatch):
    def function(x):
        return torch.cat([torch.tensor([], device=x.device), x * 2]) + 1

    runs, x = Calls(monkeypatch, step_schedule.StepSchedule, "run"), torch.randn(5)
    segments = Calls(monkeypatch, segment, "Binder")
    assert_close(dynamo(function, (), dynamic=True)(x.to(DEVICE)), function(x))
    assert (segments.count, runs.count) == (1, 1)


def test_an_index_out_of_range_is_reported():
    model = nn.Embedding(4, 8)
    compiled = frozen(copy.deepcopy(model).to(DEVICE), (torch.arange(3).to(DEVICE),), [[Dim.AUTO]])
    with pytest.raises(OutOfRangeError, match="index 4"):
        compiled(torch.arange(5).to(DEVICE)).cpu()
    assert_close(compiled(torch.arange(4).to(DEVICE)), model(torch.arange(4)))


@both
def test_the_first_call_prepares_the_templates_and_pipelines_of_other_sizes(compiler, monkeypatch):
    def function(x):
        return (x * 3 + 0.25)[1:].tanh().sum(0)

    monkeypatch.setattr(samples, "wanted", lambda: True)
    monkeypatch.setattr(samples, "_LARGEST", 32)
    monkeypatch.setattr(samples, "_COLLECTION_SECONDS", 60)
    monkeypatch.setattr(samples, "_SECONDS", 60)
    compiled = compiler(function, (x := torch.randn(5).to(DEVICE),), [[Dim("n", min=3, max=32)]])
    compiled(x)
    inputs = [(x := torch.randn(size), x.to(DEVICE)) for size in (3, 11, 22, 27, 32)]
    created = Calls(monkeypatch, runtime.context().pipelines, "_create")
    captures = Calls(monkeypatch, calls, "capture_call")
    results = [compiled(ours) for _, ours in inputs]
    assert (created.count, captures.count) == (0, 0)
    assert_close(results, [function(theirs) for theirs, _ in inputs])


def test_samples_keep_to_the_declared_range_and_their_errors_are_not_raised(monkeypatch):
    def failing(binder, inputs, seen):
        sampled.append(inputs[0].shape[0])
        raise RuntimeError("no plan")

    sampled = []
    monkeypatch.setattr(samples, "wanted", lambda: True)
    monkeypatch.setattr(steps.Binder, "dry_run", failing)
    compiled = frozen(lambda x: -x, (torch.ones(5).to(DEVICE),), [[Dim("n", max=40)]])
    assert (sampled[0], max(sampled)) == (5, 40)
    assert_close(compiled(torch.ones(9).to(DEVICE)), -torch.ones(9))
