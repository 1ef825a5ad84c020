"""Arguments are refused exactly where PyTorch refuses them, alike on every device, and before any launch."""

import contextlib
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import DEVICE, assert_same_layout, call, label, moved, shaders
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_vkops.functional as V
from ops.epilogues import fused
from ops.oracles import ORACLES

ones = torch.ones
X, W, PACKED, A, B = ones(2, 4, 5, 5), ones(6, 4, 3, 3), ones(1, 3, 3, 4), ones(2, 3), ones(3, 4)
REFUSED = (RuntimeError, ValueError, IndexError, TypeError)


class Refusal(NamedTuple):
    operator: str
    message: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: type[Exception]
    as_in_pytorch: bool

    def __str__(self):
        return f"{self.operator}-{self.message}"


def refusal(operator, message, *args, error=RuntimeError, as_in_pytorch=True, **kwargs):
    return Refusal(operator, message, args, kwargs, error, as_in_pytorch)


def own(*args, **kwargs):
    """For a rule that PyTorch has no counterpart of."""
    return refusal(*args, as_in_pytorch=False, **kwargs)


REFUSALS = [
    refusal("local_response_norm", "input must have 3 or more", A, 3, error=ValueError),
    refusal("local_response_norm", "size must be at least 1, but got 0", X, 0),
    refusal("local_response_norm", "size must be at least 1, but got -2", X, -2),
    refusal("local_response_norm", "input.*int32", X.int(), 3),
    refusal("local_response_norm", "input.*complex64", X.cfloat(), 3),
    refusal("conv2d", "input must have", A, W),
    refusal("conv2d", r"input must have.*\(1, 2, 4, 5, 5\)", X[None], W),
    refusal("conv2d", "weight must have", X, W[0]),
    refusal("conv2d", "needs an input with 3 channels", X, W[:, :3]),
    refusal("conv2d", "input is torch.float32 but weight is torch.float16", X, W.half()),
    refusal("conv2d", "bias is torch.float16", X, W, ones(6).half()),
    refusal("conv2d", r"bias must have shape \(6,\), but has \(5,\)", X, W, ones(5)),
    refusal("conv2d", r"bias must have shape \(6,\), but has \(6, 1\)", X, W, ones(6, 1)),
    refusal("conv2d", "input cannot be torch.bool", X.bool(), W.bool()),
    refusal("conv2d", "stride must be at least 1", X, W, stride=(1, 0)),
    refusal("conv2d", "stride must be one integer or two", X, W, stride=(1, 1, 1)),
    refusal("conv2d", "padding must be at least 0", X, W, padding=-1),
    refusal("conv2d", "padding must be one integer or two", X, W, padding=(1, 1, 1)),
    refusal("conv2d", "dilation must be at least 1", X, W, dilation=0),
    refusal("conv2d", "groups must be at least 1", X, W, groups=0),
    refusal("conv2d", "multiple of groups, 4", X, W[:, :1], groups=4),
    refusal("conv2d", "weight's 0 output channels", X, W[:0]),
    refusal("conv2d", "weight has an empty kernel", X, W[:, :, :0]),
    refusal("conv2d", r"kernel spans \(7, 7\)", X, W, dilation=3),
    refusal("conv2d", "only input's batch or channels may be empty", X[:, :, :0], W, padding=2),
    own("conv2d", "activation must be one of.*'tanh'", X, W, activation="tanh", error=ValueError),
    own("conv2d", "activation must be one of.*'silu'", X, W, activation="silu", error=ValueError),
    own("conv2d", "activation 'relu' needs a floating", X.cfloat(), W.cfloat(), activation="relu"),
    own("_conv2d_fused", "does not suit the result", X, W, **fused(torch.float32, ones(2, 6, 3, 2))),
    own("_conv2d_fused", "cannot turn torch.float32 into torch.int64", X, W, **fused(torch.int64, ones(1))),
    own("prepack_depthwise_weight", r"weight must be.*\(6, 4, 3, 3\)", W),
    own("prepack_depthwise_weight", r"weight must be.*\(6, 1, 3\)", ones(6, 1, 3)),
    own("depthwise_conv2d", r"packed_weight must be \(1, KH, KW, 4\)", X, ones(4, 1, 3, 3)),
    own("depthwise_conv2d", r"packed_weight must be \(2, KH, KW, 4\)", X, PACKED, multiplier=2),
    own("depthwise_conv2d", "packed_weight must have 4", X, PACKED[0]),
    own("depthwise_conv2d", "multiplier must be at least 1", X, PACKED, multiplier=0),
    own("depthwise_conv2d", "activation must be one of", X, PACKED, activation="gelu", error=ValueError),
    refusal("depthwise_conv2d", "packed_weight is torch.float16", X, PACKED.half()),
    refusal("depthwise_conv2d", "bias must have shape", X, PACKED, ones(5)),
    refusal("depthwise_conv2d", "stride must be at least 1", X, PACKED, stride=0),
    refusal("depthwise_conv2d", "kernel spans", X, PACKED, dilation=3),
    refusal("cumsum", r"dim must be in \[-2, 1\].*got 2", A, 2, error=IndexError),
    refusal("cumsum", r"dim must be in \[-1, 0\].*got -2", ones(()), -2, error=IndexError),
    refusal("cumsum", "dtype cannot be torch.bool", A, 0, dtype=torch.bool),
    refusal("sum", r"dim must be in \[-2, 1\].*got -3", A, [0, -3], error=IndexError),
    refusal("sum", r"dim must not name a dimension twice, but got \(1, 1\)", A, [1, 1]),
    refusal("sum", r"dim must not name a dimension twice, but got \(1, -1\)", A, [1, -1]),
    refusal("sum", "dtype cannot be torch.uint32", A, dtype=torch.uint32),
    refusal("_matmul", r"shapes \(2, 3\) and \(2, 3\)", A, A),
    refusal("_matmul", r"shapes \(2, 2, 3\) and \(3, 3, 4\)", ones(2, 2, 3), ones(3, 3, 4)),
    refusal("_matmul", "mat1 is torch.float32 but mat2 is torch.float16", A, B.half()),
    refusal("_matmul", "mat1 cannot be torch.bool", A.bool(), B.bool()),
    refusal("_matmul", "bias must have shape", A, B, ones(3)),
    own("_matmul", "does not suit the result", A, B, **fused(torch.float32, ones(4, 2))),
    own("_matmul", "bytecode", A, B, code=[0]),
]


@pytest.mark.parametrize("case", [case for case in REFUSALS if case.as_in_pytorch], ids=str)
def test_pytorch_refuses_these(case):
    with pytest.raises(case.error):
        ORACLES[case.operator](*case.args, **case.kwargs)


@pytest.mark.parametrize("case", REFUSALS, ids=str)
def test_refused_alike_everywhere_and_before_any_launch(case):
    operator = getattr(torch.ops.vkops, case.operator)
    functions = [operator, getattr(V, case.operator)] if case.operator in V.__all__ else [operator]
    messages = set()
    for device in ("cpu", DEVICE):
        args, kwargs = [moved(a, device) for a in case.args], {k: moved(a, device) for k, a in case.kwargs.items()}
        with shaders() as ran:
            for function in functions:
                with pytest.raises(case.error, match=case.message) as raised:
                    function(*args, **kwargs)
                messages.add(str(raised.value))
            with pytest.raises(case.error) as raised, FakeTensorMode(allow_non_fake_inputs=True):
                operator(*args, **kwargs)
            messages.add(str(raised.value))
        assert ran == []
    assert len(messages) == 1


@pytest.mark.parametrize("on_device", [0, 1, 2], ids=["input", "weight", "bias"])
@pytest.mark.parametrize("function", [torch.ops.vkops.conv2d, V.conv2d, F.conv2d], ids=["operator", "wrapper", "aten"])
def test_mixed_devices_are_both_named(function, on_device):
    args = [X, W, ones(6)]
    args[on_device] = args[on_device].to(DEVICE)
    with pytest.raises(RuntimeError, match=f"(?=.*cpu)(?=.*{DEVICE})"):
        function(*args)


@pytest.mark.parametrize("function", [torch.mm, torch.matmul, lambda a, b: F.linear(a, b.T)])
def test_mixed_devices_in_a_matmul_are_both_named(function):
    for args in ((A.to(DEVICE), B), (A, B.to(DEVICE))):
        with pytest.raises(RuntimeError, match=f"(?=.*cpu)(?=.*{DEVICE})"):
            function(*args)


def test_a_tensor_too_large_to_index_is_refused():
    with pytest.raises(RuntimeError, match="the limit on Vulkan is 2,147,483,647"):
        torch.ops.vkops.sum(ones(1).to(DEVICE).expand(2**31))


@pytest.mark.parametrize(
    ("function", "args", "kwargs"),
    [
        (torch.mm, (A, ones(3)), {}),
        (torch.mm, (A[None], B[None]), {}),
        (torch.bmm, (A, B), {}),
        (torch.mv, (A, B), {}),
        (torch.mv, (A, ones(4)), {}),
        (torch.addmm, (ones(3), A, B), {}),
        (torch.addmm, (ones(3), A, B), {"beta": 0}),
        (torch.addmm, (ones(1, 1, 4), A, B), {}),
        (torch.addmm, (ones(4).half(), A, B), {}),
        (torch.addmm, (ones(4), A, B), {"alpha": 1j}),
        (torch.baddbmm, (ones(2, 2, 4), A[None], B[None]), {}),
        (F.linear, (A, B), {}),
        (F.linear, (A, B.T, ones(3)), {}),
        (F.linear, (A, B.T.half()), {}),
        (F.conv2d, (X, W), {"stride": 2, "padding": "same"}),
        (F.conv2d, (X, W), {"groups": 2}),
        (F.conv1d, (X[0], W[0]), {}),
        (F.conv1d, (X[..., 0], W[..., 0]), {"padding": -1}),
        (torch.sum, (A, (1, 1)), {}),
        (torch.cumsum, (A, 2), {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_pytorchs_own_functions_refuse_as_on_the_cpu(function, args, kwargs):
    with pytest.raises(REFUSED) as on_cpu:
        function(*args, **kwargs)
    with shaders() as ran, pytest.raises(on_cpu.type):
        call(function, DEVICE, *args, **kwargs)
    assert ran == []


def outcome(function, *args, **kwargs):
    with contextlib.suppress(*REFUSED):
        return function(*args, **kwargs)
    return None


def assert_agree(ours, theirs):
    assert (ours is None) == (theirs is None), "PyTorch refuses this" if theirs is None else "PyTorch accepts this"
    if theirs is not None:
        assert ours.dtype == theirs.dtype
        assert_same_layout(ours, theirs)


def mostly(usual, *odd):
    return st.sampled_from([*usual] * 4 + [*odd])


@settings(max_examples=600)
@given(st.data())
def test_conv2d_accepts_exactly_what_pytorch_does(data):
    """On meta tensors, which go through the check that all devices share."""
    size, pair = mostly([1, 2, 3, 5], 0), lambda each: st.tuples(each, each)
    groups = data.draw(mostly([1, 2], 0, -1))
    batch, each, outputs = (data.draw(size) for _ in range(3))
    x = ones(batch, each * abs(groups) + data.draw(mostly([0, 0], 1)), *data.draw(pair(mostly([1, 4, 7], 0))))
    w = ones(outputs * abs(groups) + data.draw(mostly([0, 0], 1)), each, *data.draw(pair(mostly([1, 2, 3], 0))))
    bias = data.draw(mostly([None, ones(len(w))], ones(len(w) + 1)))
    window = [data.draw(pair(mostly(usual, odd))) for usual, odd in (([1, 2, 3], 0), ([0, 1, 2], -1), ([1, 1, 2], 0))]
    assume(x.numel() or all((*window[2], *w.shape[2:])))  # for an empty input torch may take a window of no size
    ours = outcome(call, torch.ops.vkops.conv2d, "meta", x, w, bias, *window, groups)
    assert_agree(ours, outcome(F.conv2d, x, w, bias, *window, groups))


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 3), max_size=4),
    st.lists(st.integers(-4, 3), max_size=3),
    st.booleans(),
    st.sampled_from([torch.float32, torch.float16, torch.int8, torch.bool, torch.float64]),
    st.sampled_from([None, torch.float32, torch.bfloat16, torch.int16]),
)
def test_sums_accept_exactly_what_pytorch_does(shape, dims, keepdim, source, dtype):
    x = ones(shape, dtype=source)
    ours = outcome(torch.ops.vkops.sum, x, dims, keepdim, dtype=dtype)
    assert_agree(ours, outcome(torch.sum, x, dims, keepdim, dtype=dtype))
    for dim in dims:
        assert_agree(outcome(torch.ops.vkops.cumsum, x, dim, dtype=dtype), outcome(torch.cumsum, x, dim, dtype=dtype))


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("conv2d", (X[:, :0], W[:, :0], ones(6))),
        ("conv2d", (X[:0, :, :0], W, None, 1, 2)),
        ("conv2d", (X, W, None, [2], [1], [2])),
        ("conv2d", (X.long(), W.long())),
        ("local_response_norm", (X[:0], 0)),
        ("local_response_norm", (X[:0].long(), 3)),
        ("local_response_norm", (X.long(), 3)),
        ("sum", (ones(()), [-1], True)),
        ("cumsum", (ones(()), -1)),
    ],
)
def test_unusual_arguments_that_pytorch_accepts(name, args, device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    expected = getattr(F if hasattr(F, name) else torch, name)(*args)
    torch.testing.assert_close(call(getattr(torch.ops.vkops, name), device, *args).cpu(), expected)
