"""The wrappers on CPU tensors: one submit and one wait, the barriers within it, and checks that are cached."""

import contextlib
import math
from unittest import mock

import isolation
import pytest
import torch
import torch.nn.functional as F
from support import however_long, random

import torch_vkops.functional as V
from ops.oracles import ORACLES, assert_right
from ops.samples import TYPICAL
from torch_vkops import runtime
from torch_vkops.dispatch.library import Operator
from torch_vkops.execution import planning
from torch_vkops.runtime import commands, stream
from torch_vkops.runtime.queue import Queue
from torch_vkops.runtime.staging import CHUNK


@contextlib.contextmanager
def traffic():
    """Yields the commands of each submit, and the mock of the queue's `wait`."""
    submits, submit = [], Queue.submit

    def noting(queue, batch):
        submits.append(list(batch.commands))
        submit(queue, batch)

    torch.vulkan.synchronize()
    with (
        however_long(),
        mock.patch.object(stream, "_BATCH_SECONDS", math.inf),
        mock.patch.object(Queue, "submit", noting),
        mock.patch.object(Queue, "wait", autospec=True, side_effect=Queue.wait) as wait,
    ):
        yield submits, wait


def in_one_submit(function, *args, **kwargs):
    """Returns the result, having checked the counts, and that a full barrier stands on each side of each transfer."""
    planning.current_limits()  # a process's first plan may probe the device
    with traffic() as (submits, wait):
        result = function(*args, **kwargs)
    assert (len(submits), wait.call_count) == (1, 1)
    (batch,) = submits
    copies = [index for index, (record, _) in enumerate(batch) if record is commands.copy]
    assert all(batch[index - 1] == batch[index + 1] == commands.FULL_BARRIER for index in copies)
    assert batch[-1] == commands.FULL_BARRIER  # which shows the result to the host
    if not runtime.adapter().unified_memory:
        launches = [index for index, (record, _) in enumerate(batch) if isinstance(record, commands.Launcher)]
        assert copies[-2] < launches[0] and launches[-1] < copies[-1]
    return result


@pytest.mark.parametrize("name", V.__all__)
def test_a_call_takes_one_submit_and_one_wait(name):
    args, kwargs = TYPICAL[name][0].make()
    assert_right(in_one_submit(getattr(V, name), *args, **kwargs), ORACLES[name], *args, **kwargs)


def through_staging():
    assert not runtime.adapter().unified_memory
    test_a_call_takes_one_submit_and_one_wait("sum")
    # The input is a view with gaps. It is larger than a staging chunk, so the weight and the bias are in the next one.
    x = random(1, 4, 513, CHUNK // 2**13 + 1)[..., 1:]
    w, b = torch.nn.Parameter(random(3, 4, 1, 1), requires_grad=False), random(3)
    for _ in range(5):  # once round the staging ring
        x += 1
        assert_right(in_one_submit(V.conv2d, x, w, b, stride=128), F.conv2d, x, w, b, stride=128)


def test_a_call_takes_one_submit_and_one_wait_without_unified_memory():
    isolation.call(through_staging, VKOPS_DISABLE="unified_memory")


def test_inputs_too_large_for_one_submit_are_right():
    x, w = random(1, 4, 1025, CHUNK // 2**13), random(3, 4, 1, 1)
    assert_right(V.conv2d(x, w, stride=128), F.conv2d, x, w, stride=128)


def test_a_call_is_checked_once_for_each_layout():
    x = random(5, 64)
    V._checks.clear()
    check = Operator.check_via_dispatcher
    with mock.patch.object(Operator, "check_via_dispatcher", autospec=True, side_effect=check) as checked:
        for tensor, count in ((x, 1), (x + 1, 1), (x[:4], 2), (random(5, 128)[:, ::2], 3), (x, 3)):
            assert_right(V.cumsum(tensor, 1), torch.cumsum, tensor, 1)
            assert checked.call_count == count


def test_a_cached_check_lets_no_bad_call_reach_the_device():
    x, w = random(2, 4, 6, 7), random(4, 4, 3, 3)
    V.conv2d(x, w, padding=1)
    for weight, padding, text in ((w, 1.0, "padding"), (w.half(), 1, "float16"), (w.to("meta"), 1, "meta")):
        with traffic() as (submits, _), pytest.raises(RuntimeError, match=text):
            V.conv2d(x, weight, padding=padding)
        assert not submits and not runtime.context().stream._batch


def test_the_cache_of_checks_is_bounded(monkeypatch):
    monkeypatch.setattr(V, "_CHECKS_KEPT", 2)
    V._checks.clear()
    for rows in range(2, 7):
        V.cumsum(random(rows, 64), 1)
        assert 1 <= len(V._checks) <= 2


def test_an_argument_that_changes_behind_its_repr_is_read_again():
    class Dimension:
        def __index__(self):
            return self.value

    x, dim = torch.arange(9.0).view(3, 3), Dimension()
    for dim.value in (0, 1):
        assert torch.equal(V.cumsum(x, dim), x.cumsum(dim.value))
