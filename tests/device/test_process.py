"""Importing, threads, forks, workers, a lost device and exit."""

import contextlib
import gc
import os
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import isolation
import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE

import torch_vkops
import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.torch_device.tracing import FakeTensorMode


def in_child(work):
    """The exit status of a forked child that does `work`: 0 if that returned True."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python warns of forking beside threads
        pid = os.fork()
    if pid == 0:
        signal.alarm(60)
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def convolve_on_eight_threads():
    torch.manual_seed(0)
    torch.vulkan.synchronize()
    assert torch.vulkan.memory_allocated() == 0
    assert "vulkan" not in sys.modules and not torch.vulkan.is_initialized()
    start, weight = threading.Barrier(8), torch.randint(-3, 4, (4, 4, 3, 3)).float()
    sys.setswitchinterval(1e-4)

    def work(thread):
        x = torch.randint(-3, 4, (200, 1, 4, 6, 6 + thread % 2)).float()
        expected = F.conv2d(x[:, 0], weight)
        start.wait()
        device = DEVICE if thread < 4 else "cpu"
        on_device = weight.to(device)
        results = [V.conv2d(image.to(device), on_device) for image in x]
        return sum(torch.equal(result.cpu()[0], right) for result, right in zip(results, expected, strict=True))

    with ThreadPoolExecutor(8) as pool:
        print(sum(pool.map(work, range(8))))


def test_importing_opens_no_device_and_eight_threads_may_race_to():
    assert isolation.call(convolve_on_eight_threads).stdout == "1600\n"


def whole(*shape):
    return torch.randint(-3, 4, shape).float()


class Chain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = torch.nn.Parameter(whole(6, 6), requires_grad=False)

    def forward(self, x):
        return (x.cumsum(1) @ self.matrix).cumsum(1)


def test_threads_may_do_everything_at_once(monkeypatch):
    model, start = Chain(), threading.Barrier(7)
    shared = torch_vkops.compile(model, (whole(3, 6),))
    monkeypatch.setattr(torch.vulkan, "benchmark", True)

    def operators(x):
        return torch.equal((x.to(DEVICE) + 1).cumsum(1).cpu(), (x + 1).cumsum(1))

    def large_transfers(x):
        return torch.equal((large := x.repeat(20_000, 1)).to(DEVICE).cpu(), large)

    def compiled(x):
        return torch.equal(shared(x), model(x))

    def tuned(x):
        return torch.equal((x.to(DEVICE) @ x.to(DEVICE).t()).cpu(), x @ x.t())

    def housekeeping(x):
        torch.vulkan.empty_cache()
        with torch_vkops.profile() as profile:
            right = operators(x)
        return right and len(profile.kernels) >= 2 and torch.vulkan.memory_allocated() >= 0

    def repeat(work):
        start.wait()
        with torch.no_grad():
            return all([work(whole(3, 6)) for _ in range(30)])

    interval, works = sys.getswitchinterval(), [operators, large_transfers, compiled, tuned, housekeeping]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(7) as pool:
            assert list(pool.map(repeat, [*works, operators, compiled])) == [True] * 7
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("front_end", ["frozen", "dynamo"])
def test_threads_may_compile_at_once(front_end):
    torch.compiler.reset()
    torch.compile(Chain(), backend="vkops")  # two first look-ups of a back end would race in torch
    with FakeTensorMode():  # with no CUDA device, torch 2.11 crashes once the first thread to enter one has ended
        start = threading.Barrier(2)

    def work(rows):
        model, x = Chain(), whole(rows, 6)
        expected = model(x)
        start.wait()
        with torch.no_grad():
            fast = torch_vkops.compile(model, (x,)) if front_end == "frozen" else torch.compile(model, backend="vkops")
            return torch.equal(fast(x), expected)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [3, 4])) == [True, True]


HOUSEKEEPING = [torch.vulkan.synchronize, torch.vulkan.empty_cache, torch.vulkan.memory_allocated]


def uses_of_the_device():
    """Each has been used before. The tensors and models die with the list."""
    x, host, finished = whole(3, 6).to(DEVICE), whole(3, 6), whole(3).to(DEVICE)
    frozen, dynamo = torch_vkops.compile(Chain(), (host,)), torch.compile(Chain().to(DEVICE), backend="vkops")

    def profile():
        with torch_vkops.profile():
            pass

    uses = [lambda: V.sum(host), x.sum, x.cpu, finished.tolist, lambda: host.to(DEVICE), lambda: x.copy_(host)]
    uses += [lambda: torch.empty(3, device=DEVICE), lambda: frozen(host), lambda: dynamo(x), profile]
    torch.set_grad_enabled(False)
    for use in uses:
        use()
    return uses


def all_refused(uses, words):
    for use in uses:
        with pytest.raises(torch_vkops.VulkanError, match=words):
            use()
    uses.clear()
    torch.compiler.reset()
    gc.collect()
    return torch.ops.vkops.sum(torch.ones(3)).item() == 3


@contextlib.contextmanager
def locks_held_elsewhere():
    """The device's and every compiled model's."""
    owners = [item for item in gc.get_objects() if type(item).__name__ in ("_Compiled", "Segment")]
    locks = runtime._lock, runtime.context().lock, *(owner._lock for owner in owners)
    held, done = threading.Event(), threading.Event()

    def hold():
        with contextlib.ExitStack() as stack:
            for lock in locks:
                stack.enter_context(lock)
            held.set()
            done.wait()

    threading.Thread(target=hold, daemon=True).start()
    held.wait()
    yield
    done.set()


class Sums(torch.utils.data.Dataset):
    """Item 0 needs no device, item 1 uses it, and item 2 is on it."""

    def __getitem__(self, index):
        return torch.ones(2) if index == 0 else V.sum(torch.ones(2)) if index == 1 else torch.ones(2).to(DEVICE)


def load(method, indices, **options):
    options |= {"num_workers": 1, "multiprocessing_context": method, "timeout": 120}
    return torch.utils.data.DataLoader(Sums(), sampler=indices, **options)


def fork_before_and_after_first_use():
    warnings.simplefilter("ignore")
    assert in_child(lambda: V.sum(torch.ones(3)).item() == 3) == 0
    uses = uses_of_the_device()
    unfinished = torch.ones(5).to(DEVICE).sum()
    with locks_held_elsewhere():
        assert in_child(lambda: all_refused(uses, "spawn")) == 0
        assert in_child(lambda: not any(call() for call in HOUSEKEEPING)) == 0
    if (pid := os.fork()) == 0:
        signal.alarm(120)
        print("child")
        sys.exit(7)  # through the exit handlers, which must leave the parent's device alone
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7
    batches = load("fork", [0, 0], persistent_workers=True, pin_memory=True)
    assert [V.sum(batch).item() for _ in range(2) for batch in batches] == [2] * 4
    with pytest.raises(torch_vkops.VulkanError, match="spawn"):
        list(load("fork", [1]))
    for use in uses:
        use()
    print(unfinished.item())


@pytest.mark.posix("fork")
def test_a_forked_child_is_told_to_use_spawn_and_the_parent_goes_on():
    assert isolation.call(fork_before_and_after_first_use).stdout == "child\n5.0\n"


def fork_with_no_usable_device():
    os.environ["VKOPS_FALLBACK"] = "allow"
    assert not torch.vulkan.is_available()

    def work():
        torch.vulkan.synchronize()
        return torch_vkops.compile(torch.neg, (torch.ones(1),))(torch.ones(1)).item() == -1

    assert in_child(work) == 0


@pytest.mark.posix("fork")
def test_a_fork_changes_nothing_where_no_device_is_usable():
    isolation.call(fork_with_no_usable_device, VKOPS_DEVICE="no such card")


def test_a_spawned_worker_may_use_the_device_and_return_its_tensors():
    batches = [(batch.device.type, batch.tolist()) for batch in load("spawn", [0, 1, 2])]
    assert batches == [("cpu", [[1, 1]]), ("cpu", [2]), (DEVICE.type, [[1, 1]])]


def test_a_queue_carries_a_copy_of_a_tensor():
    queue, view = torch.multiprocessing.Queue(), whole(4, 3).to(DEVICE).half()[1:].t()
    queue.put(view)
    received = queue.get(timeout=60)
    assert received.device == DEVICE and torch.equal(received.cpu(), view.cpu())


def described(x):
    return x.device.type, x.tolist()


def send_to_a_forked_pool():
    x = torch.ones(2).to(DEVICE)
    with torch.multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(described, (x,)).get(60))


@pytest.mark.posix("fork")
def test_a_reader_that_cannot_use_the_device_gets_a_tensor_on_the_cpu():
    done = isolation.call(send_to_a_forked_pool)
    assert done.stdout == "('cpu', [1.0, 1.0])\n" and "spawn" in done.stderr


def stalled(library, call):
    """Makes a call take for ever, as the binding sees it, and sends Ctrl-C once it has begun."""
    sent = []

    def answer(name, arguments):
        if name == call and not sent:
            sent.append(threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)))
            sent[0].start()
        if name == "vkCreateComputePipelines" == call:
            released.wait()
        elif name in ("vkGetSemaphoreCounterValue", "vkWaitSemaphores"):
            time.sleep(0.001)
            return 2 * (name == "vkWaitSemaphores")  # a timeout, or success with the count as it was

    released, library.answer = threading.Event(), answer
    return released


def interrupt_waits_and_lose_the_device():
    sys.path.insert(0, str(isolation.TESTS / "runtime"))
    import injection  # it needs the binding, which another test wants to see unloaded

    signal.signal(signal.SIGINT, signal.default_int_handler)
    uses = uses_of_the_device() + HOUSEKEEPING
    x, weight = torch.ones(1, 4, 5, 5).to(DEVICE), torch.ones(4, 1, 3, 3).to(DEVICE)
    with injection.library() as library:
        for call, wait in (
            ("vkWaitSemaphores", lambda: x.sum().item()),
            ("vkCreateComputePipelines", lambda: V.conv2d(x, weight, groups=4).cpu()),
        ):
            released = stalled(library, call)
            with pytest.raises(KeyboardInterrupt):
                wait()
            released.set()
            library.answer = lambda name, arguments: None
        with locks_held_elsewhere(), pytest.raises(KeyboardInterrupt):
            stalled(library, "")
            library.answer("", ())
            x.sum()
        library.answer = lambda name, arguments: None
        assert V.conv2d(x, weight, groups=4).sum().item() == 324
        context = runtime.context()
        for call in ("vkGetQueryPoolResults", "vkGetSemaphoreCounterValue", "vkAllocateMemory", "vkQueueSubmit"):
            runtime._refusal = ""
            context.synchronize()
            library.answer = lambda name, arguments, call=call: injection.LOST if name == call else None
            with pytest.raises(torch_vkops.VulkanError, match="device is lost"), torch_vkops.profile():
                torch.empty(1 << 24, device=DEVICE)[:4].zero_().cpu()
            library.answer = lambda name, arguments: None
            assert all_refused(uses if call == "vkQueueSubmit" else uses.copy(), r"VK_ERROR_DEVICE_LOST.*restart")
            runtime._refusal = ""
            context.empty_cache()
        runtime.lost("at exit")


@pytest.mark.posix("pthread_kill")
def test_ctrl_c_ends_any_wait_and_a_lost_device_fails_every_later_call():
    done = isolation.call(interrupt_waits_and_lose_the_device, VKOPS_DEVICE=torch.vulkan.get_device_name())
    assert done.stderr == ""


@pytest.mark.exhaustive
def test_exit_with_packed_weights_a_compiled_model_unfinished_work_and_busy_threads():
    script = """
import atexit, itertools, threading, torch
atexit.register(lambda: (threads[0].join(), print(V.sum(packed).item()), [V.sum(x) for _ in range(100)]))
import torch_vkops, torch_vkops.functional as V
device = torch_vkops.device()
x, weight = torch.ones(4, 32, 128, 128).to(device), torch.ones(32, 1, 3, 3).to(device)
packed, small = V.prepack_depthwise_weight(weight), torch.ones(1, 64, 2, 2).to(device)
compiled = torch_vkops.compile(lambda x: x.cumsum(1) + 1, (small,))
started = threading.Barrier(5)

def forever(work):
    with torch.no_grad():
        work(1)
        started.wait()
        for turn in itertools.count(2):
            work(turn)

works = small.add, lambda _: small.cpu(), lambda _: compiled(small), lambda turn: V.local_response_norm(small, turn)
threads = [threading.Thread(target=forever, args=(work,), daemon=True) for work in works]
[thread.start() for thread in threads]
started.wait()
results = [V.conv2d(x, weight, groups=32) for _ in range(20)]
unsubmitted = V.sum(packed)
"""
    done = isolation.python("-c", script, VKOPS_DEVICE=torch.vulkan.get_device_name())
    assert (done.stdout, done.stderr) == ("288.0\n", "")


def test_an_executors_work_may_outlast_the_script():
    script = """
import concurrent.futures, contextlib, time, torch, torch_vkops.functional as V

def work():
    with contextlib.suppress(RuntimeError):
        while pool.submit(int):  # until the interpreter has begun to end
            time.sleep(0.01)
    print(V.conv2d(torch.ones(1, 4, 3, 3), torch.ones(4, 1, 3, 3), groups=4).sum().item())

pool = concurrent.futures.ThreadPoolExecutor(1)
pool.submit(work)
"""
    assert isolation.python("-c", script).stdout == "36.0\n"
