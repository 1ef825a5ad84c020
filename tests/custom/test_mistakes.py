"""What `define_operator` and its operators refuse, and what they then say."""

import subprocess

import pytest
import torch
from own import define, fresh_name, glsl
from support import DEVICE, label

import torch_vkops
from torch_vkops.custom import source

devices = pytest.mark.parametrize("device", ["cpu", DEVICE], ids=label)


def built(text, *flags):
    command = ["glslc", *source.FLAGS, *flags, "-o", "-", "-"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


def test_a_compile_error_shows_the_line(tmp_path):
    shader = glsl("y.at[i] = x.at[i] * typo;")
    line = r"11: error: 'typo' : undeclared identifier\n    if \(i < count\) \{ y.at\[i\] = x.at\[i\] \* typo; \}"
    with pytest.raises(ValueError, match=f"does not compile.\nline {line}"):
        define(shader)
    (tmp_path / "bad.comp").write_text(shader)
    with pytest.raises(ValueError, match=f"bad.comp:{line}"):
        define(tmp_path / "bad.comp")


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("nonsense", "expected a schema"),
        ("scale(Tensor x) -> Tensor", "with a namespace"),
        ("vkops::scale(Tensor x) -> Tensor", "namespace of your own"),
        ("aten::relu(Tensor self) -> Tensor", "namespace of your own"),
        ("load_library::a(Tensor x, float by) -> Tensor", "no attribute of torch.ops"),
        ("own::name(Tensor x, float by) -> Tensor", "no attribute of a namespace"),
        ("own::a.b(Tensor x) -> Tensor", "no overload"),
        ("own::a(int n) -> Tensor", "a Tensor argument"),
        ("own::a(Tensor x, Tensor[] more) -> Tensor", "no lists"),
        ("own::a(Tensor x, int count) -> Tensor", "named count"),
        ("own::a(Tensor x) -> ()", "all Tensors"),
        ("own::a(Tensor(a!) x) -> Tensor(a!)", "no written"),
        ("own::a(Tensor input, float by) -> Tensor", "tensors are input, and those buffers are x"),
        (
            "own::a(Tensor x, float by) -> (Tensor, Tensor)",
            "2 results, but the buffers that the shader can write are y",
        ),
        ("own::a(Tensor x) -> Tensor", "nothing gives a value to the push constant by"),
        ("own::a(Tensor x, float by, int extra) -> Tensor", "no constant for extra"),
    ],
)
def test_a_bad_schema_defines_nothing(schema, message):
    with pytest.raises(ValueError, match=message):
        define(name=schema, signature="")
    assert not hasattr(torch.ops.own, "a")


@pytest.mark.parametrize(
    ("shader", "message"),
    [
        (lambda: "scale.comp", "Give a file as a pathlib.Path"),
        (lambda: glsl().encode(), "not whole SPIR-V"),
        (lambda: built(glsl(), "--target-env=vulkan1.3"), "newer than Vulkan 1.2"),
        (lambda: built(glsl(), "-O"), "without -O"),
        (lambda: glsl("z[i] = by;", head="layout(binding = 0) buffer B { float z[]; };"), "no descriptors"),
        (lambda: glsl("y.at[i] = float(double(by) * x.at[i]);"), "64-bit floats"),
        (lambda: glsl("y.at[i] = x.at[i];", element="uint8_t"), "8-bit types"),
        (lambda: glsl("y.at[i] = x.at[i];", element="vec3"), "buffer x must hold one array"),
        (lambda: glsl(pushed="In x; float by; Out y;"), "all buffers first.* y breaks"),
        (lambda: glsl(pushed="In x; Out y; float by; mat2 turn;"), "push constant turn must be"),
        (lambda: glsl(pushed="In x; Out y; float by; int many[30];"), "take 144 bytes; the limit is 128"),
        (lambda: glsl().replace("count", "n"), "needs the push constant `uint count`"),
        (lambda: glsl().replace("readonly ", ""), "needs a `readonly` buffer"),
    ],
)
def test_a_shader_that_cannot_be_launched(shader, message):
    with pytest.raises(ValueError, match=message):
        define(shader())


def test_truncated_spirv_never_reaches_the_driver():
    code, name = built(glsl("y.at[i] = f(by);", head="float f(float x) { return x; }")), fresh_name()
    for length in range(4, len(code), 2):
        with pytest.raises(ValueError, match="SPIR-V"):
            define(code[:length], name=name)


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="GLSL text, SPIR-V bytes or a path, but is int"):
        define(3)
    with pytest.raises(TypeError, match="`reference` must be a function"):
        define(reference=None)


@devices
def test_dtypes_are_checked_against_the_buffers(device):
    with pytest.raises(RuntimeError, match=r"x is torch.float16, but the shader's buffer holds float"):
        define()(torch.ones(2, dtype=torch.float16, device=device))
    with pytest.raises(RuntimeError, match=r"y is torch.int64, but the shader's buffer holds float"):
        define(shape=lambda x, by: x.long())(torch.ones(2, device=device))


@devices
@pytest.mark.parametrize(
    ("derived", "error", "message"),
    [
        ({}, ValueError, "nothing gives a value to the push constant n"),
        ({"n": 1, "m": 1}, ValueError, "`parameters` returned m"),
        ({"n": 1.5}, TypeError, "n is 1.5, but the shader declares uint"),
        ({"n": [1, 2]}, TypeError, r"n is \[1, 2\]"),
        ({"n": -1}, ValueError, "does not fit the shader's uint"),
        ({"n": 2**32}, ValueError, "does not fit"),
        ({"n": 1, "count": 2**31}, RuntimeError, "the limit on Vulkan"),
        (None, TypeError, "must return a dict"),
    ],
)
def test_values_are_checked_against_the_constants(derived, error, message, device):
    operator = define(glsl(pushed="In x; Out y; float by; uint n;"), parameters=lambda x, by: derived)
    with pytest.raises(error, match=message):
        operator(torch.ones(2, device=device))


def test_the_functions_must_agree():
    with pytest.raises(TypeError, match="`shape` must return a tensor for each of y, but returned Size"):
        define(shape=lambda x, by: x.shape)(torch.ones(2, device=DEVICE))
    with pytest.raises(RuntimeError, match=r"`reference` gave the shape \(1,\), and `shape` \(2,\)"):
        define(reference=lambda x, by: x[:1])(torch.ones(2))


def test_tensors_must_share_a_device():
    both = define(glsl("y.at[i] = x.at[i] * by.at[i];", "In x; In by; Out y;"), "(Tensor x, Tensor by) -> Tensor")
    with pytest.raises(RuntimeError, match=f"x is on {torch_vkops.device()}, by is on cpu"):
        both(torch.ones(2, device=DEVICE), torch.ones(2))


def test_a_workgroup_has_one_axis():
    with pytest.raises(ValueError, match=r"must be \(n, 1, 1\), but are \(8, 8, 1\)"):
        define(glsl(threads="8, local_size_y = 8"))(torch.ones(2, device=DEVICE))
