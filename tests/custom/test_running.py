"""Users' shaders, eagerly and compiled."""

import dataclasses
import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from own import define, fresh_name, glsl
from support import DEVICE, guarded, in_smallest_parts, label, limits, moved, planning_with, shaders
from torch.testing import assert_close

import torch_vkops
from torch_vkops import runtime
from torch_vkops.custom import source


@pytest.fixture(scope="module")
def scale():
    return define(name="own::scale")


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_shader.py"))
    row = next(line for line in capsys.readouterr().out.splitlines() if "example::swiglu" in line)
    assert row.split("|")[2].strip() == "2"


def test_it_is_a_torch_operator_with_a_shader_and_a_reference(scale):
    x = torch.randn(5, 67)
    assert scale is torch.ops.own.scale
    with guarded(), shaders() as ran:
        assert_close(scale(x.to(DEVICE)).cpu(), x * 2)
        assert_close(scale(by=-3, x=x.to(DEVICE)).cpu(), x * -3)
        assert_close(scale(x, 0.5), x * 0.5)
    assert ran == ["own::scale"] * 2


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
def test_opcheck(scale, device, monkeypatch):
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    assert set(torch.library.opcheck(scale.default, (torch.randn(3, 4).to(device).t(), 1.5)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[1:5], lambda x: x[:, ::2], lambda x: x[:1].expand(4, 7), lambda x: x[:0]],
    ids=["transposed", "misaligned", "strided", "expanded", "empty"],
)
def test_the_shader_sees_contiguous_aligned_tensors(view):
    vectors = define(glsl(element="vec4"), parameters=lambda x, by: {"count": x.numel() // 4})
    x = view(torch.randn(8, 7))
    with guarded():
        result = vectors(moved(x))
    assert result.is_contiguous() and vectors(x).is_contiguous()
    assert_close(result.cpu(), x * 2)


@pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)
@pytest.mark.parametrize("frozen", [False, True])
def test_it_is_part_of_a_compiled_replay(scale, frozen, device):
    class Model(torch.nn.Conv2d):
        def forward(self, x):
            return scale(super().forward(x).relu(), 3.0).flatten(1) + scale(self.bias).sum()

    model, x = Model(4, 8, 3), torch.randn(2, 4, 6, 6)
    torch.compiler.reset()
    with torch.no_grad():
        expected = model(x)
        model, x = model.to(device), x.to(device)
        fast = torch_vkops.compile(model, (x,)) if frozen else torch.compile(model, backend="vkops", fullgraph=True)
        fast(x)
        with torch_vkops.profile() as profile:
            result = fast(x)
        assert_close(result.cpu(), expected, rtol=1e-4, atol=1e-4)
        assert_close(fast(x), result, rtol=0, atol=0)
    assert [kernel.name for kernel in profile.kernels].count("own::scale") == 1  # the other call is folded
    assert device == "cpu" or profile.submits <= 2


def test_a_compiled_model_takes_new_shapes():
    rolled = define(
        glsl("y.at[i] = x.at[i - i % width + (i + 1) % width];", "In x; Out y; uint width;"),
        "(Tensor x) -> Tensor",
        reference=lambda x: x.roll(-1, -1),
        parameters=lambda x: {"width": x.size(-1)},
    )
    fast = torch.compile(lambda x: rolled(x) + 1, backend="vkops", dynamic=True, fullgraph=True)
    for x in (torch.randn(3, 5), torch.randn(4, 9)):
        with torch.no_grad():
            assert_close(fast(x.to(DEVICE)).cpu(), x.roll(-1, -1) + 1)


def test_constants_of_every_type_reach_the_shader():
    head = """layout(constant_id = 3) const float GAIN = 0; layout(constant_id = 1) const int shift = 0;
              layout(constant_id = 2) const bool negate = false; layout(constant_id = 7) const int KEPT = 100;"""
    body = "y.at[i] = (negate ? -x.at[i] : x.at[i]) * GAIN + shift + KEPT + pair[i % 2] + (flag ? shader : 0);"
    operator = define(
        glsl(body, "In x; Out y; ivec2 pair; bool flag; float shader;", head=head),
        "(Tensor x, int shift, bool negate, int[] pair, *, bool flag=False, Scalar shader=0) -> Tensor",
        parameters=lambda *_: {"GAIN": 0.5},
    )
    result = operator(torch.tensor([2.0, 4.0], device=DEVICE), -7, True, [10, -20], flag=True, shader=1000)
    assert result.tolist() == [-1 + 93 + 10 + 1000, -2 + 93 - 20 + 1000]


def test_several_results_and_an_optional_tensor():
    head = "layout(buffer_reference) writeonly buffer Signs { int at[]; };"
    body = "y.at[i] = x.at[i] + (has_bias ? bias.at[i] : 0); signs.at[i] = int(sign(x.at[i]));"
    operator = define(
        glsl(body, "Out y; In bias; In x; Signs signs; bool has_bias;", head=head),
        "(Tensor x, Tensor? bias=None) -> (Tensor, Tensor)",
        shape=lambda x, bias: (x, x.int()),
        reference=lambda x, bias: (x if bias is None else x + bias, x.sign()),
        parameters=lambda x, bias: {"has_bias": bias is not None},
    )
    for given in (torch.randn(2, 70).unbind(), (torch.randn(70),)):
        with guarded():
            assert_close(operator(*(x.to(DEVICE) for x in given)), operator(*given), check_device=False)
    assert operator(*given)[0].data_ptr() != given[0].data_ptr()


@pytest.mark.parametrize("length", [0, 1000])
def test_a_result_that_the_shader_can_read_starts_as_zeros(length):
    histogram = define(
        glsl(
            "atomicAdd(y.at[x.at[i]], 1);", "In x; Bins y;", "int", "layout(buffer_reference) buffer Bins {int at[];};"
        ),
        "(Tensor x, int bins) -> Tensor",
        shape=lambda x, bins: x.new_empty(bins),
        parameters=lambda x, bins: {"count": x.numel()},
    )
    x = torch.randint(5, (length,), dtype=torch.int32)
    with guarded():
        assert histogram(x.to(DEVICE), 5).tolist() == x.bincount(minlength=5).tolist()


def test_ready_spirv_needs_no_compiler(tmp_path, monkeypatch):
    (tmp_path / "scale.comp").write_text(glsl())
    subprocess.run(["glslc", *source.FLAGS, "scale.comp", "-o", "scale.spv"], cwd=tmp_path, check=True)
    monkeypatch.setattr(shutil, "which", lambda *args, **kwargs: None)
    for shader in (tmp_path / "scale.spv", (tmp_path / "scale.spv").read_bytes()):
        assert define(shader)(torch.ones(2, device=DEVICE)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match=r"needs shaderc's glslc.*or pass SPIR-V"):
        define(glsl())


def test_a_file_may_include_its_neighbours(tmp_path):
    (tmp_path / "twice.glsl").write_text("float twice(float x) { return x + x; }\n")
    (tmp_path / "a shader.glsl").write_text(glsl("y.at[i] = twice(x.at[i]) * by;", head='#include "twice.glsl"'))
    assert define(tmp_path / "a shader.glsl")(torch.ones(1, device=DEVICE)).item() == 4


def test_defining_again_replaces_the_shader():
    name, x = fresh_name(), torch.ones(3, device=DEVICE)
    first = define(name=name)
    fast = torch.compile(lambda x: first(x), backend="vkops")
    frozen = torch_vkops.compile(lambda y: first(y).maximum(first(x)), (x,))
    with torch.no_grad():
        assert first(x)[0].item() == fast(x)[0].item() == frozen(x)[0].item() == 2
        with pytest.raises(ValueError, match="does not compile"):
            define(glsl("nonsense"), name=name)
        with pytest.raises(ValueError, match="a schema cannot change"):
            define(signature="(Tensor x, float by) -> Tensor", name=name)
        assert first(x)[0].item() == 2
        assert define(glsl("y.at[i] = x.at[i] + by;"), name=name, reference=torch.add) is first
        assert first(x)[0].item() == fast(x)[0].item() == first(x.cpu())[0].item() == frozen(x)[0].item() == 3


def on_a_device_with(**changes):
    return planning_with(runtime.context(), "limits", dataclasses.replace(limits(), **changes))


def test_a_large_launch_folds_into_two_axes(scale):
    x = torch.randn(64 * 7 + 1)
    with on_a_device_with(max_groups=3), guarded():
        assert_close(scale(x.to(DEVICE)).cpu(), x * 2)


def test_a_long_launch_is_never_split():
    """The shader may use the grid's size."""
    width, x = define(glsl("y.at[i] = gl_NumWorkGroups.x;")), torch.ones(64 * 7, device=DEVICE)
    with in_smallest_parts():
        assert width(x).tolist() == [7] * len(x)


SUBGROUPS = "#extension GL_KHR_shader_subgroup_arithmetic : require"
SHARED = "layout(constant_id = 0) const int N = 5; shared vec4 tile[N * 8 + 1];"


@pytest.mark.parametrize(
    ("shader", "lacking", "message"),
    [
        (glsl("y.at[i] = float(float16_t(x.at[i])) * by;"), {"float16": False}, "16-bit types"),
        (glsl("y.at[i] = float(int64_t(x.at[i])) * by;"), {"int64": False}, "64-bit integers"),
        (glsl("y.at[i] = subgroupMax(x.at[i]) * by;", head=SUBGROUPS), {"subgroup_operations": 3}, "subgroup"),
        (glsl(), {"max_invocations": 32}, "needs 64 invocations"),
        (glsl("tile[i % 41].x = 0; y.at[i] = 2 * x.at[i];", head=SHARED), {"shared_bytes": 600}, "656 bytes"),
        (glsl().replace("gl_WorkGroupID.y * gl_NumWorkGroups.x + ", ""), {"max_groups": 1}, "two axes"),
    ],
    ids=["float16", "int64", "subgroups", "invocations", "shared", "grid"],
)
def test_what_a_device_lacks_is_a_reported_fallback(shader, lacking, message, monkeypatch):
    operator, x = define(shader), torch.ones(100, device=DEVICE)
    with on_a_device_with(**lacking):
        with pytest.raises(torch_vkops.FallbackError, match=message):
            operator(x)
        monkeypatch.setenv("VKOPS_FALLBACK", "allow")
        with torch_vkops.profile() as profile:
            assert operator(x).tolist() == [2] * 100
        assert profile.fallbacks == {operator.default.name(): 1}
    present = limits().float16 and limits().int64 and limits().subgroup_operations
    with shaders() as ran:
        assert operator(x).tolist() == [2] * 100
    assert ran or not present
