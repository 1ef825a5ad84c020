"""`torch.autocast` on our device follows CUDA's rules."""

import threading

import isolation
import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE
from support import shaders
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from torch_vkops.torch_device import autocast

SINCE_2_14 = "aten::linalg_matrix_sqrth"
# Each takes an fp32 and an fp16 tensor of shape (2, 4, 4, 4).
CALLS = {
    "linear": lambda x, h: F.linear(x, x.mean((0, 1)), x.mean((0, 1, 2))),
    "conv2d": lambda x, h: F.conv2d(h, x),
    "matmul": lambda x, h: x @ h,
    "einsum": lambda x, h: torch.einsum("bchw,bcwk->bchk", x, x),
    "attention": lambda x, h: F.scaled_dot_product_attention(x, x, h),
    "softmax": lambda x, h: h.softmax(-1),
    "softmax with a dtype": lambda x, h: x.softmax(-1, torch.float16),
    "layer_norm": lambda x, h: F.layer_norm(h, [4], x.mean((0, 1, 2))),
    "group_norm": lambda x, h: F.group_norm(h, 2),
    "instance_norm": lambda x, h: F.instance_norm(h),
    "local_response_norm": lambda x, h: F.local_response_norm(h, 2),
    "sum": lambda x, h: h.sum(),
    "sum of integers": lambda x, h: (h > 0).sum(1),
    "mean": lambda x, h: h.mean(1),
    "cumsum": lambda x, h: h.cumsum(1),
    "normalize": lambda x, h: F.normalize(h),
    "square": lambda x, h: h.square(),
    "relu": lambda x, h: h.relu(),
    "interpolate": lambda x, h: F.interpolate(h, scale_factor=2.0, mode="bilinear"),
    "pool": lambda x, h: F.adaptive_avg_pool2d(h, 1),
    "addcmul": lambda x, h: torch.addcmul(h, h, x),
    "dot": lambda x, h: torch.dot(x.flatten(), h.flatten()),
    "out": lambda x, h: torch.matmul(x, x, out=torch.empty_like(x)),
}


def operands():
    x = torch.randn(2, 4, 4, 4)
    return x, x.half()


def dtype_on_cuda(function):
    """Runs CUDA's own autocast kernels, which need no GPU on fake tensors."""
    metas = [tensor.to("meta") for tensor in operands()]
    with FakeTensorMode() as mode:
        fakes = [FakeTensor(mode, meta, torch.device("cuda", 0)) for meta in metas]
        try:
            torch.set_autocast_enabled("cuda", True)
            return function(*fakes).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize("name", CALLS)
def test_results_have_cudas_dtypes(name):
    function, (x, h) = CALLS[name], operands()
    with torch.autocast(DEVICE.type):
        actual = function(x.to(DEVICE), h.to(DEVICE))
    assert actual.dtype == dtype_on_cuda(function)
    torch.testing.assert_close(actual.cpu().float(), function(x, h.float()).float(), rtol=0.01, atol=0.03)


@pytest.mark.no_device
def test_every_operator_that_cuda_casts_has_a_rule():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    theirs = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "AutocastCUDA")}
    only_on_cuda = ("cudnn", "miopen", "_thnn_fused", "flash_attention", "Dimname", "names_", "dimname")
    assert all(any(word in name for word in only_on_cuda) for name in theirs - autocast.RULES.keys())
    assert {name for name in autocast.RULES if name.startswith("aten::")} <= {*names, SINCE_2_14}


def test_it_reaches_only_this_thread_and_device_and_ends_with_its_block():
    x, seen = torch.ones(2, 2, device=DEVICE), []
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert torch.is_autocast_enabled(DEVICE.type) and torch.get_autocast_dtype(DEVICE.type) == torch.bfloat16
        assert not torch.is_autocast_enabled() and not torch.is_autocast_enabled("cpu")
        thread = threading.Thread(target=lambda: seen.append((x @ x).dtype))
        thread.start()
        thread.join()
        with torch.autocast(DEVICE.type, enabled=False):
            seen.append((x @ x).dtype)
        seen += [(x.cpu() @ x.cpu()).dtype, (x @ x).dtype]
    assert [*seen, (x @ x).dtype] == [torch.float32] * 3 + [torch.bfloat16, torch.float32]
    assert torch.amp.is_autocast_available(DEVICE.type) and torch.get_autocast_dtype(DEVICE.type) == torch.float16


def test_it_does_not_reach_inside_our_kernels():
    """`addbmm_` has no rule, and its kernel calls operators that have. Its plan is cached for later calls."""
    x = torch.rand(3, 5, 5) + 1e-4
    with torch.autocast(DEVICE.type):
        actual = torch.zeros(5, 5, device=DEVICE).addbmm_(x.to(DEVICE), x.to(DEVICE))
    torch.testing.assert_close(actual.cpu(), torch.zeros(5, 5).addbmm_(x, x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_cast_once_and_again_after_a_write(mode):
    model, x = torch.nn.Linear(4, 4).to(DEVICE), torch.ones(2, 4, device=DEVICE).half()

    def call(**options):
        with mode(), torch.autocast(DEVICE.type, **options), shaders() as names:
            result = model(x)
        return result.cpu(), len(names)

    (first, launches), (second, fewer) = call(), call()
    assert torch.equal(first, second) and fewer == launches - 2
    assert call(cache_enabled=False)[1] == launches
    torch.vulkan.empty_cache()
    assert [call()[1], call()[1]] == [launches, fewer]
    model.weight.data.zero_()
    assert torch.equal(call()[0], model.bias.detach().cpu().half().expand(2, 4))


def test_gradients_reach_the_fp32_weights(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    model, x = torch.nn.Linear(3, 2).to(DEVICE), torch.ones(4, 3, device=DEVICE)
    with torch.autocast(DEVICE.type):
        with torch.no_grad():
            model(x)
        loss = model(x).sum()
    loss.backward()
    assert model.weight.grad.dtype == torch.float32 and model.weight.grad.tolist() == [[4] * 3] * 2


def without_autocast(x):
    """As the rotary embeddings of transformers do."""
    with torch.autocast(device_type=x.device.type, enabled=torch.is_autocast_enabled(x.device.type)):
        return x @ x


class WithoutAutocast(torch.nn.Module):
    @torch.autocast(DEVICE.type, enabled=False)
    def forward(self, x):
        return without_autocast(x)


def test_autocast_can_be_turned_off():
    x, model = torch.ones(2, 2, device=DEVICE), WithoutAutocast()
    compiled = torch.compile(without_autocast, backend="aot_eager", fullgraph=True)
    for function in (model, compiled, torch.export.export(model, (x,)).module()):
        assert function(x).tolist() == [[2, 2], [2, 2]]


def test_dynamo_asks_about_autocast_when_it_is_imported_after_us():
    script = """
import sys, torch, torch_vkops
assert "torch._dynamo" not in sys.modules
ask = lambda x: x + torch.is_autocast_enabled("cpu") + torch._C.is_autocast_enabled("cpu")
with torch.autocast("cpu"):
    print(torch.compile(ask, backend="eager", fullgraph=True)(torch.zeros(())).item())
"""
    assert isolation.python("-c", script).stdout.split() == ["2.0"]
