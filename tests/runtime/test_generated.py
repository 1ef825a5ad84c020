"""Variants of shaders are valid SPIR-V with the interface that the host expects, and keep only what they call."""

import dataclasses
import shutil
import subprocess

import pytest
import torch
from ops.test_plans import DEVICES, calls_of

from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.execution import planning
from torch_vkops.ops.pointwise.bytecode import DIVISIONS, OPERATIONS, Step, encode
from torch_vkops.ops.pointwise.pointwise import pointwise
from torch_vkops.shaders import catalog, spirv

pytestmark = pytest.mark.no_device

BUILDS = {"portable": DEVICES["least"], "full": dataclasses.replace(DEVICES["large"], push_bytes=256)}
BUILDS["full"] = dataclasses.replace(BUILDS["full"], float16_fragment=None, bfloat16_fragment=None)
builds = pytest.mark.parametrize("limits", BUILDS.values(), ids=BUILDS)
needs_validator = pytest.mark.skipif(not shutil.which("spirv-val"), reason="spirv-val is not installed")


def validated(code):
    return subprocess.run(["spirv-val", "--target-env", "vulkan1.2", "-"], input=code, capture_output=True)


def assert_valid(name, limits):
    shader = catalog.shader(name, limits)
    assert spirv.reflect(shader.code) == shader.interface
    done = validated(shader.code)
    assert done.returncode == 0, f"{name}: {done.stderr.decode()}"


def variants_of_samples(limits):
    calls = ((name, call[1]) for name in OPERATORS for call in calls_of(name) if call[0].name != "large")
    hooked = (call for call in calls if "code" in OPERATORS[call[0]]._names)
    plans = (plan for name, arguments in hooked for plan in planning.plans(OPERATORS[name]._fill, arguments, limits))
    return sorted({launch.shader for plan in plans for launch in plan.launches if "#" in launch.shader})


def variant_of(steps, dtypes, limits):
    inputs = [torch.empty(5, dtype=dtype, device="meta") for dtype in dtypes]
    (launch,) = pointwise.plans((inputs, encode(steps), [], [0]), limits)[0].launches
    return launch.shader


@needs_validator
@builds
def test_the_variants_of_the_samples_are_valid(limits):
    names = variants_of_samples(limits)
    assert set(map(catalog.title, names)) >= {"pointwise", "gemm_plain", "gemv", "gemm_reduce", "depthwise"}
    for name in names:
        assert_valid(name, limits)


@needs_validator
def test_variants_on_cooperative_matrices_are_valid():
    limits = DEVICES["large"]
    names = {catalog.title(name): name for name in variants_of_samples(limits) if "coopmat" in name}
    known = [name for base, name in names.items() if not validated(catalog.shader(base, limits).code).returncode]
    if not known:
        pytest.skip("this spirv-val is older than cooperative matrices")
    for name in known:
        assert_valid(name, limits)


@needs_validator
@builds
def test_every_operation_gives_a_valid_variant(limits):
    floats, integers = (0, 0, 0), (1, 1, 1)
    unary = "neg abs floor ceil round trunc sqrt rsqrt erf log log2 log10 log1p exp exp2 expm1 tanh sin cos tan"
    counts = dict.fromkeys(f"{unary} relu relu6 signbit to_integer to_float copy".split(), 1)
    counts |= {"mul_add": 3, "clamp": 3}
    steps = [Step("where", torch.float16, (1, 0, 0)), Step("where", torch.int8, integers)]
    for name in OPERATIONS.keys() - {"where"}:
        operands = (integers if name.startswith("int_") or name == "to_float" else floats)[: counts.get(name, 2)]
        result = OPERATIONS[name](*([torch.ones(1), torch.ones(1, dtype=torch.int64)][k] for k in operands))
        steps.append(Step(name, result.dtype, operands))
    name = variant_of(steps, (torch.float16, torch.int32), limits)
    assert {step.operation for step in steps} > DIVISIONS and "fault" in catalog.shader(name, limits).interface.fields
    assert_valid(name, limits)


@builds
def test_a_variant_keeps_only_the_functions_that_it_calls(limits):
    code = catalog.shader(variant_of([Step("neg", torch.float32, (0,))], [torch.float32], limits), limits).code
    names = {name.partition("(")[0] for name, _ in spirv.Module(code).names}
    assert {name for name in names if name.startswith("op_")} == {"op_neg"}
    assert spirv.is_complete(code) and len(code) < len(catalog.shader("pointwise", limits).code) / 4


def test_a_value_of_the_wrong_kind_never_reaches_the_driver():
    name = variant_of([Step("sin", torch.float32, (0,))], [torch.int32], BUILDS["full"])
    with pytest.raises(TypeError, match="wrong type to op_sin"):
        catalog.shader(name, BUILDS["full"])
