"""PyTorch's own `local_response_norm` reaches our shader, and is unchanged for everyone else."""

import isolation
import pytest
import torch
import torch.nn.functional as F
from device_checks import DEVICE, only_shader
from torch._dynamo.backends.common import aot_autograd

OURS = torch.ops.vkops.local_response_norm.default
LAYER = torch.nn.LocalResponseNorm(3, alpha=0.5)


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


def test_the_function_and_the_module_are_one_launch():
    x = torch.randn(2, 5, 3, 3)
    there = x.to(DEVICE)
    with only_shader("lrn"):
        results = LAYER(there), F.local_response_norm(input=there, size=3, alpha=0.5)
        with torch.device("cpu"):
            results += (LAYER(there),)
    for result in results:
        torch.testing.assert_close(result.cpu(), LAYER(x))


def test_fp16_does_not_overflow_inside():
    x = torch.full((1, 8, 3, 3), 400.0, dtype=torch.float16, device=DEVICE)
    assert F.local_response_norm(x, 5)[0, 4, 0, 0].item() == pytest.approx(47.78, abs=0.02)


def test_a_name_that_was_imported_before_us_reaches_the_shader():
    script = """
from torch.nn.functional import local_response_norm
import torch, torch_vkops
x = torch.ones(1, 4, 2).to(torch_vkops.device())
with torch_vkops.profile() as profile:
    local_response_norm(x, 3)
print(*(kernel.name for kernel in profile.kernels))
"""
    assert isolation.python("-c", script).stdout.split() == ["lrn"]


def test_a_call_that_needs_a_gradient_keeps_it(monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x = torch.randn(2, 5, 3, requires_grad=True)
    actual, expected = (torch.autograd.grad(LAYER(x.to(device)).sum(), x) for device in (DEVICE, "cpu"))
    torch.testing.assert_close(actual, expected)


def test_cpu_models_are_still_scripted_traced_compiled_and_exported():
    x = torch.randn(2, 5, 3, 3)
    traced, exported = torch.fx.symbolic_trace(LAYER), torch.export.export(LAYER, (x,))
    assert targets(traced) == [F.local_response_norm]
    assert OURS not in targets(exported)
    compiled = [torch.compile(f, backend="aot_eager", fullgraph=True) for f in (LAYER, F.local_response_norm)]
    for model in (torch.jit.script(LAYER), traced, exported.module(), compiled[0], lambda x: compiled[1](x, 3, 0.5)):
        torch.testing.assert_close(model(x), LAYER(x))


@torch.no_grad()
def test_tracing_sees_our_operator():
    x, graphs = torch.randn(2, 5, 3, 3).to(DEVICE), []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(torch.compile(LAYER, backend=backend, fullgraph=True)(x).cpu(), LAYER(x.cpu()))
    assert [targets(graph) for graph in (*graphs, torch.export.export(LAYER, (x,)))] == [[OURS], [OURS]]
