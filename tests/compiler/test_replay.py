"""Recordings, their memory and their barriers, and how a compiled model is called."""

import gc
import itertools
import random
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from front_ends import assert_close, both, places, randomised
from isolation import call, python
from support import DEVICE
from torch import nn

import torch_vkops
from torch_vkops import errors, runtime
from torch_vkops.compiler import garbage, passes, schedule
from torch_vkops.compiler.passes import batch_norm
from torch_vkops.execution import autotune
from torch_vkops.runtime import commands


def layers(count=6):
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.ReLU()) for _ in range(count)))


@both
def test_a_call_is_one_submit_and_records_only_its_edges(compiler):
    x = torch.randn(8, 16).to(DEVICE)
    compiled, stream = compiler(layers(9).to(DEVICE), (x,)), runtime.context().stream
    compiled(x).cpu()
    submits = stream.submits
    with mock.patch.object(stream, "extend", wraps=stream.extend) as extend:
        compiled(x)
    commands = [command for command in extend.call_args.args[0] if command is not stream.BARRIER]
    assert (stream.submits - submits, len(commands)) == (1, 3)


@both
def test_a_recording_holds_whole_levels_between_barriers(compiler):
    """NVIDIA's driver loses a barrier otherwise. Of the second level's two launches, one reads an input."""

    def model(a, b):
        return ((a.cumsum(0) @ b).cumsum(0) + b.cumsum(0).cumsum(1).cumsum(0)).cumsum(1).cumsum(0)

    inputs, recorder = (torch.randn(16, 16), torch.randn(16, 16)), runtime.context().recorder
    ours = tuple(x.to(DEVICE) for x in inputs)
    with mock.patch.object(recorder, "record", wraps=recorder.record) as record:
        torch.testing.assert_close(compiler(model, ours)(*ours).cpu(), model(*inputs), rtol=1e-4, atol=1e-2)
    sequences = [each.args[0] for each in record.call_args_list]
    assert sequences and all(sequence[0] is None and sequence[-1] is None for sequence in sequences)


def test_the_primary_command_buffer_has_barriers_around_a_recording():
    """Without them, compiled models give wrong values on NVIDIA's compute-only queue."""
    recording = commands.Recording([])
    recording.buffer = None
    with mock.patch.object(commands, "lib") as library:
        recording(None)
    names = [name for name, *_ in library.method_calls]
    assert names == ["vkCmdPipelineBarrier", "vkCmdExecuteCommands", "vkCmdPipelineBarrier"]


@both
@pytest.mark.parametrize("inner", [64, 1024])
def test_a_slow_launch_on_an_input_is_awaited_beside_a_quick_one(compiler, inner):
    """Only a GPU can fail this. The inputs change, or the arena would hold the right values from the call before."""

    def model(a, b):
        early = b.cumsum(0)
        slow, quick = a @ early, early[:4].cumsum(1)
        return (slow.cumsum(0) + quick.sum(0)).cumsum(1)

    calls = [(torch.randint(-1, 2, (256, inner)).float(), torch.randint(-1, 2, (inner, 16)).float()) for _ in range(9)]
    ours = [tuple(x.to(DEVICE) for x in inputs) for inputs in calls]
    compiled = compiler(model, ours[0])
    results = [compiled(*inputs) for inputs in ours]
    for result, inputs in zip(results, calls, strict=True):
        torch.testing.assert_close(result.cpu(), model(*inputs), rtol=0, atol=0)


@both
@places
def test_results_outlive_later_calls_and_the_model(compiler, device):
    model, inputs = layers(), [torch.randn(8, 16) for _ in range(5)]
    expected = [model(x) for x in inputs]
    compiled = compiler(model.to(device), (inputs[0].to(device),))
    results = [compiled(x.to(device)) for x in inputs]
    del compiled, model
    torch.compiler.reset()
    gc.collect()
    torch.full((4096,), torch.nan, device=DEVICE)
    assert_close(results, expected)


@both
@places
def test_threads_may_share_a_model_from_its_first_call(compiler, device):
    model, inputs = layers(), [torch.randn(8, 16) for _ in range(120)]
    expected = [model(x) for x in inputs]
    compiled = compiler(model.to(device), (inputs[0].to(device),))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(torch.no_grad()(lambda x: compiled(x.to(device))), inputs))
    assert_close(results, expected)


def test_only_dependent_launches_have_a_barrier_between_them():
    def branches(x):
        return torch.cat([x.cumsum(0).cumsum(1), x.cumsum(1).cumsum(0), x.cumprod(1).cumsum(1)])

    x = torch.randn(4, 4).to(DEVICE)
    with mock.patch.object(schedule, "levels", wraps=schedule.levels) as levels:
        torch_vkops.compile(branches, (x,))
    assert list(map(len, schedule.levels(*levels.call_args.args))) == [3, 3, 1]


def test_memory_is_reused_by_lifetime():
    x = torch.randn(1024, 256).to(DEVICE)
    model = nn.Sequential(*(nn.Softmax(1) for _ in range(12)))
    gc.collect()
    before = torch.vulkan.memory_allocated()
    compiled = torch_vkops.compile(model, (x,))
    gc.collect()
    assert torch.vulkan.memory_allocated() - before <= 2 * x.nbytes
    assert_close(compiled(x), model(x.cpu()))


@pytest.mark.parametrize("most_bytes", [1 << 30, 6000])
def test_live_temporaries_never_overlap(most_bytes):
    dice = random.Random(0)
    starts = [dice.randrange(40) for _ in range(100)]
    spans = [schedule.Lifetime(i, 256 * dice.randint(1, 12), s, s + dice.randrange(8)) for i, s in enumerate(starts)]
    arenas = schedule.arenas(spans, most_bytes)
    assert sorted(slot for arena in arenas for slot in arena.offsets) == list(range(100))
    assert (len(arenas) == 1) == (most_bytes > 6000)
    for size, offsets in arenas:
        assert all(offset + spans[slot].nbytes <= size <= most_bytes for slot, offset in offsets.items())
        for a, b in itertools.permutations((spans[slot] for slot in offsets), 2):
            assert a.last < b.first or b.last < a.first or not 0 <= offsets[b.slot] - offsets[a.slot] < a.nbytes


@both
@places
def test_grad_mode_warns_once_and_gives_no_gradient(compiler, device):
    x = torch.randn(8, 16).to(device).requires_grad_()
    with torch.enable_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = compiler(layers(1).to(device), (x,))
        results = [compiled(x) for _ in range(3)]
        assert torch.is_grad_enabled()
    assert not any(result.requires_grad for result in results)
    assert ["no gradient" in str(warning.message) for warning in caught].count(True) == 1


def test_a_frozen_model_refuses_other_inputs():
    def function(x, *, scale, shift):
        return {"y": x * scale + shift}

    x = torch.randn(2, 3).to(DEVICE)
    compiled = torch_vkops.compile(function, (x,), {"scale": 2, "shift": x})
    assert_close(compiled(x, shift=x * 3, scale=2), {"y": x * 5})
    for bad, message in (
        (x[:1], r"\(2, 3\).*\(1, 3\)"),
        (x.half(), "float32.*float16"),
        (x.cpu(), "on cpu"),
        (1, "got 1"),
        (x.cpu().numpy(), "got an object of type ndarray"),
    ):
        with pytest.raises(RuntimeError, match=f"compiled for.*{message}"):
            compiled(bad, scale=2, shift=x)
    with pytest.raises(RuntimeError, match="compiled for 2 as input 1, but got 3"):
        compiled(x, scale=3, shift=x)
    with pytest.raises(TypeError, match="other arguments"):
        compiled(x, scale=2)
    with pytest.raises(RuntimeError, match=r"depends on the values.*torch\.compile"):
        torch_vkops.compile(lambda x: x if x.sum() > 0 else -x, (x,))
    with pytest.raises(RuntimeError, match="found meta"):
        torch_vkops.compile(torch.sin, (x.to("meta"),))


@both
def test_max_autotune_runs_the_tuner(compiler):
    model, x = layers(1), torch.randn(8, 16)
    for mode, tuned in ((None, False), ("max-autotune", True)):
        with mock.patch.object(autotune, "fastest", side_effect=lambda title, plans, places: plans[-1]) as fastest:
            assert_close(compiler(model, (x,), mode=mode)(x), model(x))
        assert fastest.called == tuned


@both
def test_explain_lists_launches_and_what_was_not_fused(compiler, capsys, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model = randomised(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), nn.FractionalMaxPool2d(2, 2), nn.BatchNorm2d(4)))
    x = torch.randn(1, 4, 4, 4)
    torch_vkops.explain(compiler(model, (x,)), x)
    printed = capsys.readouterr().out
    for words in ("conv2d + relu", "gemm", "batch_norm: no convolution comes right before it", "splits the graph"):
        assert words in printed


def test_explain_gives_a_reason_for_every_pointwise_launch_and_copy(capsys):
    x = torch.randn(4, 4).vulkan()
    torch_vkops.explain(torch_vkops.compile(lambda x: torch.cat([x.cumsum(0).sin() * 2, x]), x), x)
    reasons = capsys.readouterr().out.partition("Not fused:")[2]
    assert "sin + mul: the launch before" in reasons and "cat: its source is an input" in reasons


def test_the_backend_needs_no_import_and_no_device():
    script = """
        import torch
        model, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
        torch.testing.assert_close(torch.compile(model, backend="vkops")(x), model(x))
        import torch_vkops
        torch.testing.assert_close(torch_vkops.compile(model, x)(x), model(x))
    """
    assert "runs on the CPU" in python("-c", textwrap.dedent(script), VKOPS_DEVICE="none", VKOPS_FALLBACK="warn").stderr


def a_round_trip_records_nothing():
    model, inputs = layers(3), torch.randn(12, 8, 16)
    compiled = torch_vkops.compile(model, (inputs[0],))
    with torch.no_grad():
        for x in inputs[:4]:
            compiled(x)
        with mock.patch.object(commands, "record") as record:
            assert_close([compiled(x) for x in inputs], list(model(inputs)))
    assert not record.called


def test_a_cpu_model_repeats_its_batches_through_staging_memory():
    call(a_round_trip_records_nothing, VKOPS_DISABLE="unified_memory")


def small_results_are_written_to_the_host():
    def twice(x):
        return (first := x.cumsum(0)), first.softmax(1)

    cases = [  # a function, its input's rows, and a call's submits: for a large upload, the launches and a download
        (torch.sin, 8, 1),
        (lambda x: x > 0, 8, 2),
        (torch.sin, 512, 2),
        (twice, 8, 2),
        (lambda x: x[:8].sin(), 8192, 2),
    ]
    for function, rows, submits in cases:
        inputs, stream = torch.randn(3, rows, 16), runtime.context().stream
        compiled = torch_vkops.compile(function, (inputs[0],))
        before = stream.submits
        with torch.no_grad():
            results = [compiled(x) for x in inputs]
        assert stream.submits - before == 3 * submits
        assert_close(results, [function(x) for x in inputs])


def test_a_cpu_models_small_result_needs_no_download():
    call(small_results_are_written_to_the_host, VKOPS_DISABLE="unified_memory")


@pytest.mark.parametrize("threshold", [700, 0, 10**6])
def test_the_collector_runs_rarely_during_a_compile_and_is_left_as_it_was(threshold):
    def fail(*_):
        seen.append(gc.get_threshold()[0])
        raise KeyboardInterrupt

    seen, usual = [], gc.get_threshold()
    gc.set_threshold(threshold)
    try:
        with mock.patch.object(passes, "run", fail), pytest.raises(KeyboardInterrupt):
            torch_vkops.compile(torch.relu, torch.ones(2))
        assert gc.get_threshold() == (threshold, *usual[1:])
    finally:
        gc.set_threshold(*usual)
    assert seen == [threshold and max(threshold, garbage._THRESHOLD)]


def test_a_warning_from_a_step_that_collects_rarely_points_at_the_caller():
    with pytest.warns(UserWarning, match="slow") as caught:
        garbage.collecting_rarely()(errors.warn)("slow")
    assert caught[0].filename == __file__


def test_equal_layers_are_folded_once_in_the_dry_run_and_each_with_its_own_weights():
    blocks = (nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)) for _ in range(4))
    model, x = randomised(nn.Sequential(*blocks)), torch.randn(1, 8, 4, 4)
    with mock.patch.object(batch_norm, "_weight", autospec=True, side_effect=batch_norm._weight) as fold:
        compiled = torch_vkops.compile(model, x)
    with torch.no_grad():
        assert_close(compiled(x), model(x))
    assert fold.call_count == 1 + 4
