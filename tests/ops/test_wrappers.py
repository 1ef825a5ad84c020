"""`torch_vkops.functional`: argument forms, devices, gradients and fallbacks."""

import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, call, label, moved, random, shaders

import torch_vkops
import torch_vkops.functional as V
from ops.oracles import ORACLES, assert_right, check_function
from ops.samples import TYPICAL, T, channels_last
from torch_vkops.dispatch import fallback, library

CUDA = [torch.device("cuda", 0)] * torch.cuda.is_available()
devices = pytest.mark.parametrize("device", [torch.device("cpu"), DEVICE, *CUDA], ids=label)
wrappers = pytest.mark.parametrize("name", V.__all__)

SHADERS = {
    "local_response_norm": "lrn",
    "conv2d": "gemm_",
    "prepack_depthwise_weight": "depthwise_pack",
    "depthwise_conv2d": "depthwise",
    "quantized_linear": "few_rows",
    "cumsum": "scan_",
    "sum": "reduce",
}
X, W, PACKED, MATRIX = T(2, 4, 6, 7), T(4, 4, 3, 3), T(1, 3, 3, 4), T(5, 64)


def form(name, *args, **kwargs):
    described = [str(a.shape if isinstance(a, T) else a) for a in args] + [f"{k}={v}" for k, v in kwargs.items()]
    return pytest.param(name, args, kwargs, id="-".join([name, *described]).replace(" ", ""))


@devices
@wrappers
def test_runs_a_shader_and_returns_to_the_inputs_device(name, device):
    for case in TYPICAL[name]:
        args, kwargs = case.make()
        with shaders() as ran:
            check_function(getattr(V, name), ORACLES[name], *args, device=device, **kwargs)
        assert any(shader.startswith(SHADERS[name]) for shader in ran), case


@wrappers
def test_the_operator_on_cpu_tensors_launches_nothing(name):
    args, kwargs = TYPICAL[name][0].make()
    with torch_vkops.profile() as profile:
        getattr(torch.ops.vkops, name)(*args, **kwargs)
    assert (profile.kernels, profile.fallbacks) == ([], {})


@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse] + [torch.Tensor.cuda] * len(CUDA), ids=lambda f: f.__name__
)
def test_the_operator_refuses_other_tensors_by_name(convert):
    x = convert(torch.ones(2, 3))
    with pytest.raises(RuntimeError, match=f"on {x.device} with layout {x.layout}"):
        torch.ops.vkops.cumsum(x, 0)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@devices
@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        form("conv2d", X, W, padding="same"),
        form("conv2d", X, W, padding="valid", stride=[2]),
        form("conv2d", X, W, padding=(1,), dilation=np.int64(1), stride=torch.Size([1, 1])),
        form("conv2d", X, T(4, 4, 2, 3), padding="same"),
        form("conv2d", T(2, 4, 6, 7, view=channels_last), T(4, 4, 2, 4), padding="same", dilation=(2, 3)),
        form("conv2d", T(4, 6, 7), W, padding=1),
        form("conv2d", T(4, 6, 7), W, padding="same"),
        form("conv2d", T(2, 8, 6, 7, view=lambda x: channels_last(x)[:, 2:6]), W, padding=1),
        form("conv2d", T(2, 1, 6, 7, view=lambda x: x.expand(-1, 4, -1, -1)), W, padding=1),
        form("depthwise_conv2d", X, PACKED, padding="same"),
        form("depthwise_conv2d", X, T(1, 2, 2, 4), padding="same"),
        form("cumsum", MATRIX, dim=-1),
        form("cumsum", MATRIX, axis=1),
        form("cumsum", MATRIX, np.int64(1), dtype=torch.float16),
        form("sum", MATRIX),
        form("sum", MATRIX, 1, True),
        form("sum", MATRIX, dim=(0, 1)),
        form("sum", MATRIX, dim=None, keepdim=True),
        form("sum", MATRIX, ()),
        form("sum", MATRIX, axis=-1, keepdims=True),
        form("sum", MATRIX, np.int64(1), dtype=torch.float16),
        form("local_response_norm", X, 3, 1, 2, 3),
        form("local_response_norm", X, size=3, k=2),
    ],
)
def test_argument_forms(name, args, kwargs, device):
    args = [a.make(torch.float32) if isinstance(a, T) else a for a in args]
    check_function(getattr(V, name), ORACLES[name], *args, device=device, **kwargs)


@devices
@pytest.mark.parametrize("name", ["sum", "cumsum"])
def test_dim_may_be_a_tensor_and_dtype_a_python_type(name, device):
    x = random(5, 64, dtype=torch.int16)
    result = getattr(V, name)(x.to(device), torch.tensor(1), dtype=int)
    assert_right(result, ORACLES[name], x, 1, dtype=torch.int64)


def test_conv2d_takes_every_argument_by_position_or_by_name():
    named = {"input": random(1, 4, 9, 9), "weight": random(4, 2, 2, 2), "bias": random(4)}
    named |= {"stride": 3, "padding": 1, "dilation": 2, "groups": 2}
    assert_right(V.conv2d(**named), F.conv2d, *named.values())
    assert_right(V.conv2d(*named.values()), F.conv2d, *named.values())


@devices
@pytest.mark.parametrize("name", ["sum", "cumsum"])
def test_out_is_resized_and_sets_the_dtype(name, device):
    x, out = random(5, 64, dtype=torch.float16), torch.empty(0, device=device)
    assert getattr(V, name)(x.to(device), 1, out=out) is out
    assert_right(out, ORACLES[name], x, 1, dtype=torch.float32)
    with pytest.raises(RuntimeError, match=r"out must be torch\.float16"):
        getattr(V, name)(x.to(device), 1, dtype=torch.float16, out=out)


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        form("conv2d", X, W, padding="full"),
        form("conv2d", X, W, padding="same", stride=2),
        form("conv2d", X, W, padding="same", dilation=0),
        form("conv2d", X, T(4, 3, 2, 2), padding="same"),
        form("conv2d", X, T(4, 4, 2), padding="same"),
        form("conv2d", X, W, stride=1.5),
        form("conv2d", X, W, stride=()),
        form("conv2d", X, None),
        form("conv2d", [1.0], W),
        form("cumsum", MATRIX),
        form("cumsum", MATRIX, 0, axis=1),
        form("cumsum", MATRIX, 0.5),
        form("sum", MATRIX, 0, axis=1),
        form("sum", [1.0]),
        form("local_response_norm", X, 2.5),
    ],
)
@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
def test_bad_forms_are_refused_before_any_launch(name, args, kwargs, device):
    args = [a.make(torch.float32) if isinstance(a, T) else a for a in args]
    with pytest.raises((RuntimeError, TypeError)):
        ORACLES[name](*args, **kwargs)
    with shaders() as ran, pytest.raises((RuntimeError, TypeError)):
        call(getattr(V, name), device, *args, **kwargs)
    assert ran == []


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
@pytest.mark.parametrize("namespace", [V, torch.ops.vkops], ids=["wrapper", "operator"])
def test_no_gradient_flows_and_one_warning_says_so(namespace, device):
    calls = []
    for name in V.__all__:
        args, kwargs = TYPICAL[name][0].make()
        args = [a.to(device).requires_grad_(a.is_floating_point()) if isinstance(a, torch.Tensor) else a for a in args]
        calls.append((getattr(namespace, name), args, kwargs))
    for mode, count in ((torch.no_grad, 0), (torch.inference_mode, 0), (torch.enable_grad, 1)):
        library.warn_no_gradient.cache_clear()
        with warnings.catch_warnings(record=True) as caught, mode():
            warnings.simplefilter("always")
            results = [function(*args, **kwargs) for function, args, kwargs in calls]
        assert not any(result.requires_grad or result.grad_fn for result in results)
        assert ["no gradient flows" in str(warning.message) for warning in caught] == [True] * count


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in V.__all__ if name != "prepack_depthwise_weight"]
    + [(name, torch.complex64) for name in ("conv2d", "cumsum")],
    ids=label,
)
def test_wide_types_are_a_reported_fallback(name, dtype, device, monkeypatch):
    args, kwargs = TYPICAL[name][0]._replace(dtype=dtype).make()
    kwargs.pop("activation", None)
    with pytest.raises(torch_vkops.FallbackError, match=f"vkops::{name}.*{dtype}"):
        call(getattr(V, name), device, *args, **kwargs)
    monkeypatch.setenv("VKOPS_FALLBACK", "warn")
    monkeypatch.setattr(fallback, "_warned", set())
    with torch_vkops.profile() as profile, pytest.warns(torch_vkops.FallbackWarning, match=name):
        result = call(getattr(V, name), device, *args, **kwargs)
    assert profile.fallbacks == {f"vkops::{name}": 1}
    assert result.device == torch.device(device)
    torch.testing.assert_close(result.cpu(), ORACLES[name](*args, **kwargs))


@wrappers
def test_meta_tensors_give_the_shape(name):
    args, kwargs = TYPICAL[name][0].make()
    result = getattr(V, name)(*(moved(a, "meta") for a in args), **kwargs)
    assert (result.is_meta, result.shape) == (True, ORACLES[name](*args, **kwargs).shape)


def test_a_cpu_weight_is_read_afresh_on_every_call():
    x, w = random(2, 4, 6, 7), random(4, 4, 3, 3)
    V.conv2d(x, w, padding=1)
    w.numpy()[:] *= -2  # unseen by torch's version counter
    assert_right(V.conv2d(x, w, padding=1), F.conv2d, x, w, padding=1)


def test_lazily_negated_inputs_are_read_as_their_values(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    z = random(5, 64, dtype=torch.complex64)
    for device in ("cpu", DEVICE):
        assert_right(V.sum(z.to(device).conj().imag, 1), torch.sum, -z.imag, 1)
