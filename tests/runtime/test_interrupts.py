"""Ctrl-C, signal handlers and finalizers, at every place where they can strike."""

import faulthandler
import functools
import gc
import itertools
import linecache
import signal
import sys
import threading
import weakref
from pathlib import Path

import injection
import pytest
import torch
from injection import Workloads, work  # noqa: F401
from support import DEVICE, forget_plans

import torch_vkops
from torch_vkops import runtime
from torch_vkops.execution.capture import Capture
from torch_vkops.torch_device import placeholders

PACKAGE = Path(torch_vkops.__file__).parent
PATTERNS = "runtime/*.py", "torch_device/[pt][ler]*.py", "compiler/replay.py", "compiler/segment.py"
FILES = {
    str(file) for pattern in (*PATTERNS, "execution/[be]*.py", "execution/capture.py") for file in PACKAGE.glob(pattern)
}
WORKLOADS = [("staged", "eager"), *(("direct", name) for name in ("allocation", "planning", "frozen", "in_parts"))]
each_workload = pytest.mark.parametrize(("work", "name"), WORKLOADS, indirect=["work"])


def is_guarded(frame):
    """Python runs no signal handler between the end of a block and the start of its clean-up."""
    before, line = (linecache.getline(frame.f_code.co_filename, frame.f_lineno - back).strip() for back in (1, 0))
    return line.startswith(("with ", "try:")) or before == "finally:"


def strike_everywhere(run, action, lines):
    """Calls `run` again and again, each time with `action` at a new place, and yields that and the result or None.

    The places are the entry of each function, the return of each built-in, and, with `lines`, the start of each line.
    """
    done = set()

    def hook(frame, event, argument):
        nonlocal place
        if place or frame.f_code.co_filename not in FILES:
            return None
        if event in ("call", "c_return") or (event == "line" and not is_guarded(frame)):
            caller = frame.f_back.f_code.co_name if frame.f_back else ""
            key = f"{frame.f_code.co_filename}:{frame.f_lineno} ({event} at {frame.f_lasti}, from {caller})"
            if key not in done and frame.f_code.co_name not in ("destroy_later", "<lambda>", "<genexpr>"):
                done.add(place := key)
                action()
        return hook

    while True:
        place = result = None
        try:
            sys.setprofile(hook)
            sys.settrace(hook if lines else None)
            result = run()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
            sys.setprofile(None)
        if not place:
            assert len(done) > 50
            return
        yield place, result


def interrupt():
    raise KeyboardInterrupt


def assert_sound(place):
    context = runtime.context()
    held = [context.allocate(size) for size in (256, 512, 768, 768, 1024)]
    extents = sorted((buffer.address, buffer.address + buffer.nbytes) for buffer in context.allocator.buffers())
    assert len(extents) >= len(held) and len({id(buffer.span) for buffer in held}) == len(held), place
    assert all(first[1] <= second[0] for first, second in itertools.pairwise(extents)), place
    assert placeholders.state.capture is None and gc.isenabled(), place
    with pytest.raises(RuntimeError, match="un-acquired"):
        context.lock.release()
    assert not context.stream.held, place
    assert not torch.is_inference_mode_enabled() and not torch._C._len_torch_dispatch_stack(), place


@each_workload
@pytest.mark.exhaustive
def test_ctrl_c_anywhere_leaves_everything_usable(work, name):  # noqa: F811
    run = getattr(work, name)
    assert run()
    for place, result in strike_everywhere(run, interrupt, lines=True):
        assert result is None, place
        assert_sound(place)
        assert work.intact() and (work.frozen() if name == "frozen" else work.wrapper()), place
    assert run()


def test_ctrl_c_anywhere_in_recording_a_model_or_timing():
    torch.compiler.reset()
    with injection.own_memory(staged=False) as context:
        loads = Workloads()

        def timed():
            return context.time_us([loads.x.neg], 2) and loads.wrapper()

        for run in (loads.recording, timed):
            assert run()
            for place, _ in strike_everywhere(run, interrupt, lines=False):
                assert_sound(place)
                assert loads.intact() and (loads.dynamo() if run != timed else timed()), place


@pytest.mark.exhaustive
@each_workload
def test_operators_may_run_in_the_middle_of_others(work, name):  # noqa: F811
    run, other, results, turns = getattr(work, name), Workloads(), [], itertools.cycle([False, True])
    other._compiled, other._m = work._compiled, work._m
    other.m.copy_(work._m)
    inner = other.frozen if name in ("frozen", "in_parts") else other.wrapper
    total = torch.zeros(3, device=DEVICE)
    assert run() and inner()

    def intrude():
        results.append(inner())
        if next(turns):
            torch.vulkan.empty_cache()
        total.add_(torch.ones(3, device=DEVICE))

    for place, result in strike_everywhere(run, intrude, lines=False):
        assert result and results[-1] and work.intact(), place
        assert_sound(place)
    assert total.tolist() == [len(results)] * 3


def test_finalizers_that_run_operators_and_free_tensors(work):  # noqa: F811
    other, results, total, left = Workloads(), [], torch.zeros(3, device=DEVICE), 0
    runs = work.eager, work.allocation, work.planning, work.frozen

    def finalize(pause):
        """Leaves garbage whose finalizer is this again, so that it runs every few collections."""
        nonlocal left
        if left and not pause:
            left -= 1
            total.add_(torch.ones(3, device=DEVICE))
            results.append(other.wrapper())
        if left:
            cycle = Workloads.__new__(Workloads)
            cycle.itself, cycle.tensor = cycle, None if pause else other.x.clone()
            weakref.finalize(cycle, finalize, pause - 1 if pause else left % 7)

    assert all(run() for run in runs) and other.wrapper()
    thresholds = gc.get_threshold()
    try:
        gc.set_threshold(1, 1, 1)
        for run in runs * 3:
            left = 60
            finalize(1)
            assert run()
            left = 0
    finally:
        left = 0
        gc.set_threshold(*thresholds)
    assert results and all(results) and total.tolist() == [len(results)] * 3
    assert work.intact()


@pytest.mark.parametrize("intruder", ["signal", "finalizer"])
def test_what_interrupts_planning_is_no_part_of_the_plan(intruder, monkeypatch):
    total, seen, garbage, add = torch.zeros(3, device=DEVICE), [], [], Capture.add

    def intrude(*ignored):
        seen.append(total.add_(torch.ones(3, device=DEVICE)).tolist())

    def interrupted(*arguments):
        monkeypatch.setattr(Capture, "add", add)  # the intruder plans its own calls
        if intruder == "signal":
            signal.raise_signal(signal.SIGINT)
        else:
            cycle = Workloads.__new__(Workloads)
            cycle.itself = cycle
            weakref.finalize(cycle, intrude)
            del cycle
            garbage.extend([] for _ in range(10 * gc.get_threshold()[0]))  # enough to start a collection
        add(*arguments)

    forget_plans()
    x, handler = torch.arange(4.0).to(DEVICE), signal.signal(signal.SIGINT, functools.partial(intrude, None))
    try:
        monkeypatch.setattr(Capture, "add", interrupted)
        assert [(x + x).tolist() for _ in range(2)] == [[0, 2, 4, 6]] * 2
    finally:
        signal.signal(signal.SIGINT, handler)
    gc.collect()
    assert seen == [[1, 1, 1]] and total.tolist() == [1, 1, 1]


@pytest.mark.posix("faulthandler.register")
def test_planning_keeps_a_native_signal_handler(tmp_path):
    seen = []
    handler = signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    with open(tmp_path / "stack", "w") as file:
        faulthandler.register(signal.SIGUSR1, file, chain=True)
        try:
            forget_plans()
            assert (torch.ones(3, device=DEVICE) * 2).tolist() == [2, 2, 2]
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, handler)
    assert seen == [1] and "test_planning_keeps" in (tmp_path / "stack").read_text()


def test_a_finalizer_may_run_a_model_that_is_garbage_too(work):  # noqa: F811
    """The collector reports the death of all that only a cycle holds before it runs that cycle's finalizers."""
    seen = []

    class Owner:
        def __del__(self):
            torch.vulkan.empty_cache()
            bystanders = [torch.full((144,), 7.0, device=DEVICE) for _ in range(8)]
            seen.append(self.work.frozen() and all(t.tolist() == [7] * 144 for t in bystanders))

    owner = Owner()
    owner.work, owner.cycle = Workloads(), owner
    assert owner.work.frozen()
    torch.vulkan.empty_cache()
    runtime.context()._queue.release()  # whose command buffers would keep the recordings alive
    del owner
    gc.collect()
    assert seen == [True]


def test_freeing_a_tensor_runs_no_python_code_in_which_ctrl_c_would_be_lost():
    tensor, calls = torch.ones(3, device=DEVICE), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    del tensor
    sys.setprofile(None)
    assert not calls


def test_a_wait_blocks_no_other_thread(work):  # noqa: F811
    waiting, go, results, main = threading.Event(), threading.Event(), [], threading.get_ident()

    def stall(name, arguments):
        if name == "vkGetSemaphoreCounterValue" and threading.get_ident() != main:
            waiting.set()
            results.append(go.wait(60))

    for wait in (torch.vulkan.synchronize, torch.vulkan.empty_cache, None):
        waiting.clear()
        go.clear()
        assert work.eager()
        result = work.x + work.x
        with injection.library() as library:
            library.answer = stall
            thread = threading.Thread(target=wait or result.cpu)
            thread.start()
            assert waiting.wait(60) and work.eager()
            go.set()
            thread.join()
    assert all(results)
