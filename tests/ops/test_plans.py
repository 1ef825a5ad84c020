"""Plans, candidates included, fit the least that Vulkan guarantees and what real devices offer. No device is needed."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import FLOATS
from torch import nn

from ops import samples
from ops.samples import CASES, Case, T
from torch_vkops import runtime
from torch_vkops.compiler import executable, trace
from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.execution import bound, fragments, planning
from torch_vkops.ops.gemm import gemm, tiles
from torch_vkops.plan.planner import ZEROS, Pointer, divisor
from torch_vkops.runtime.adapters import FragmentLayout, Limits
from torch_vkops.shaders import catalog, spirv
from torch_vkops.shaders.resources import resources
from torch_vkops.torch_device import internals

pytestmark = [pytest.mark.no_device, pytest.mark.never_thinned]

_FULL = Limits(max_invocations=1024, shared_bytes=32768, subgroup_size=32, float16=True, int64=True)
_MATRICES = dataclasses.replace(_FULL, float16_fragment=(16, 16, 16))
DEVICES = {
    "least": Limits(),
    "raspberry_pi": Limits(max_invocations=256, compute_units=2, registers=64),
    "no_cooperative_matrices": dataclasses.replace(_FULL, float16_dot=True, registers=104),
    "large": dataclasses.replace(
        _MATRICES,
        shared_bytes=49152,
        compute_units=132,
        bfloat16_fragment=(16, 16, 16),
        fragment_layout=FragmentLayout(4, 2),
    ),
    "wide_subgroups": dataclasses.replace(_MATRICES, subgroup_size=64, shared_bytes=65536),
    "rdna3": dataclasses.replace(_MATRICES, shared_bytes=65536, registers=256, operand_copies=2),
    "small_fragments": dataclasses.replace(_FULL, subgroup_size=8, float16_fragment=(8, 8, 8)),
    "few_subgroups": dataclasses.replace(_MATRICES, max_subgroups=4, fragment_layout=FragmentLayout(4, 2)),
    "oblong_fragments": dataclasses.replace(_FULL, subgroup_size=16, float16_fragment=(8, 16, 16), registers=128),
    "least_with_cooperative_matrices": dataclasses.replace(_MATRICES, max_invocations=128, shared_bytes=16384),
}
devices = pytest.mark.parametrize("limits", DEVICES.values(), ids=DEVICES)

SUBGROUPS = (4, 8, 16, 32, 64, 128)
# All that the runtime takes. AMD and NVIDIA report 16x16x16, Intel 8x8x16 or 8x16x16, and lavapipe 8x8x8.
FRAGMENTS = list(itertools.product((8, 16), repeat=3))
_BASES = (DEVICES["least_with_cooperative_matrices"], DEVICES["large"])

# These keep any device busy, so they get its largest tiles.
LARGE = samples.LARGE + [
    Case(operator, "large_tiles", args, {}, dtype, False)
    for dtype in FLOATS[:2]
    for operator, *args in [
        ("_matmul", T(4096, 4096), T(4096, 4096, view=lambda b: b.mT)),
        ("_matmul", T(4096, 4096, view=lambda a: a.mT), T(4096, 4096)),
        ("_attention", T(8, 4096, 256), T(8, 4096, 256), T(8, 4096, 512), T(8, 4096, 4096)),
        ("_attention", T(8, 512, 64), T(8, 512, 64), T(8, 512, 64), T(512, 512, dtype=torch.bool)),
        ("_conv2d_fused", T(64, 64, 56, 56), T(256, 64, 3, 3)),
    ]
]


def count_tensors(values):
    return sum(isinstance(value, torch.Tensor) for value in internals.leaves(values))


@functools.cache
def calls_of(name):
    """Each case, with its arguments followed by its results, and the numbers of tensors in the two."""
    calls, operator = [], OPERATORS[name]
    for case in (case for case in CASES + LARGE if case.operator == name):
        with torch.device("meta" if case.name in ("large", "large_tiles") else "cpu"):
            arguments = samples.as_dispatched(operator, *case.make())
        results = operator.check(*arguments)
        calls.append((case, (*arguments, results), count_tensors(arguments), count_tensors(results)))
    return calls


@functools.cache
def module_of(code):
    return spirv.Module(code)


@functools.cache
def resources_of(recipe):
    return resources(module_of(recipe.code), dict(recipe.constants))


def assert_launch_fits(launch, limits):
    interface = catalog.shader(launch.shader, limits).interface
    constants, arguments = dict(launch.constants), dict(launch.arguments)
    assert interface.push_bytes <= limits.push_bytes
    assert arguments.keys() == interface.fields.keys()
    assert constants.keys() <= interface.constants.keys()
    needs = resources_of(bound.recipe(launch, limits))
    assert 1 <= needs.invocations <= limits.max_invocations, launch
    assert needs.shared_bytes <= limits.shared_bytes, launch
    assert all(1 <= groups <= limits.max_groups for groups in launch.groups), planning
    if interface.cooperative:
        assert limits.float16_fragment
        assert constants["SUBGROUP"] == limits.subgroup_size and needs.invocations % limits.subgroup_size == 0
        assert needs.invocations <= limits.max_subgroups * limits.subgroup_size, launch
    for name, field in interface.fields.items():
        value = arguments[name]
        assert isinstance(value, Pointer) == (field.format == "Q"), name
        if field.format not in "Qf":
            words = value if isinstance(value, tuple) else (value,)
            assert len(words) <= len(field.format), name
            assert all(-(2**31) <= word < 2 ** (31 if field.format[0] == "i" else 32) for word in words), name


def assert_fits(plan, limits, given, results=1, written=()):
    """The results are the last operands. `written` are the others that the operator may write to."""
    operands = given + results
    filled, read = set(range(given)), set()
    for slot, temporary in enumerate(plan.temporaries, operands):
        if temporary.packing:
            assert_fits(temporary.packing, limits, 1)
            filled.add(slot)
    for each in plan.launches:
        assert_launch_fits(each, limits)
        reads, writes = catalog.accesses(each, limits)
        assert reads <= filled, "reads memory that nothing has written"
        assert writes <= {*written, *range(given, operands + len(plan.temporaries))}, "writes to an input"
        fields = catalog.shader(each.shader, limits).interface.fields
        targets = [value for name, value in each.arguments if fields[name].writes and name != "fault"]
        assert ZEROS not in targets, "writes to the zeros"
        filled |= writes
        read |= reads
    assert read >= set(range(operands, operands + len(plan.temporaries))), "fills a temporary that nothing reads"
    assert not plan.launches or given in filled, "leaves the result unwritten"


def assert_all_fit(name, calls, limits):
    parameters = OPERATORS[name].overload._schema.arguments
    for case, arguments, *operands in calls:
        written = [count_tensors(arguments[:index]) for index, each in enumerate(parameters) if each.is_write]
        try:
            for plan in planning.plans(OPERATORS[name]._fill, arguments, limits, candidates=True):
                assert_fits(plan, limits, *operands, written)
        except Exception as error:
            raise AssertionError(f"{case} on {limits}: {error!r}") from error


@pytest.mark.exhaustive
@devices
@pytest.mark.parametrize("name", {case.operator: None for case in CASES})
def test_plans_fit_the_device_and_the_shaders(name, limits):
    assert {"large"} < {case.name for case, *_ in calls_of(name)}, "add a call of `large` to its samples"
    assert_all_fit(name, calls_of(name), limits)


@pytest.mark.parametrize("subgroup", SUBGROUPS)
@pytest.mark.parametrize("name", ["_matmul", "_conv2d_fused", "_attention"])
def test_plans_fit_any_cooperative_matrices(name, subgroup):
    """Only plans for cooperative matrices depend on the subgroup size."""
    calls = [call for call in calls_of(name) if call[0].dtype == torch.float16 and call[0].name == "large_tiles"]
    assert calls
    for fragment, base in itertools.product(FRAGMENTS, _BASES):
        assert_all_fit(name, calls, dataclasses.replace(base, subgroup_size=subgroup, float16_fragment=fragment))


class Fusible(nn.Module):
    """Has work for each of the compiler's passes, and a chain that is too long and wide for one pointwise launch."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.SiLU(), nn.LocalResponseNorm(5)
        )
        self.block = nn.Sequential(nn.Conv2d(32, 32, 5, padding=2, groups=32), nn.ReLU6(), nn.Conv2d(32, 32, 1))
        self.encoder = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU())
        self.scales = nn.ParameterList(torch.ones(32, 1, 1) for _ in range(9))

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(self.block(x) + x)
        for step, scale in enumerate(self.scales):
            x = torch.sigmoid(x * scale + step) * x.mT
        tokens = self.encoder(F.max_pool2d(x, 2).flatten(2).mT)
        return F.scaled_dot_product_attention(tokens, tokens, tokens).softmax(-1).mean(1)


@pytest.mark.parametrize(("batch", "dtype"), [(1, torch.float32), (400, torch.float16)], ids=["small", "large"])
def test_what_the_compiler_joins_fits(batch, dtype, monkeypatch):
    x = torch.empty(batch, 3, 384, 384, dtype=dtype)
    with torch.no_grad():
        exported = torch.export.export(Fusible().eval().to(dtype), (x,))
    state = [exported.state_dict[spec.target] for spec in exported.graph_signature.input_specs[:-1]]
    context, untuned = SimpleNamespace(limits=DEVICES["large"]), planning.plans

    def plans(function, arguments, limits, candidates):
        for plan in untuned(function, arguments, limits, candidates=True):
            for each in plan.launches:
                assert_launch_fits(each, limits)
        return untuned(function, arguments, limits)

    def request(recipes):
        for needs in map(resources_of, recipes):
            assert needs.invocations <= context.limits.max_invocations
            assert needs.shared_bytes <= context.limits.shared_bytes

    context.pipelines = SimpleNamespace(request=request)
    monkeypatch.setattr(runtime, "context", lambda: context)
    monkeypatch.setattr(planning, "plans", plans)
    monkeypatch.setattr(fragments, "confirmed", lambda limits: limits)
    settings = executable.settings(None, None)
    compiled = executable.Executable(
        exported.graph_module, trace.describe([*state, x]), range(len(state)), True, settings, {}, {}
    )
    for context.limits in DEVICES.values():
        with torch.no_grad():
            assert [stage.replayed for stage in compiled._dry_run()] == [True]


@devices
def test_the_first_candidate_is_the_untuned_plan(limits):
    operator = OPERATORS["_matmul"]
    for rows in (1, 300):
        a, b = torch.empty(rows, 4096, device="meta"), torch.empty(4096, 200, device="meta")
        signature = operator._complete((a, b), {})
        first, *others = operator.plans(signature, limits, candidates=True)
        assert operator.plans(signature, limits) == [first]
        assert others
        assert first not in others


@devices
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_there_is_a_tile_and_each_fits(dtype, limits):
    fragment = gemm.fragment(limits, dtype)
    available = tiles.available(limits, fragment, patches=True)
    assert available
    for tile in available:
        assert tiles.shared_bytes(tile, fragment) <= limits.shared_bytes
        sums = tile.own_m * tile.own_n // (limits.subgroup_size if fragment else 1)
        assert sums <= (limits.registers // 2 if limits.registers else 144)
        assert tile.m % tile.own_m == tile.n % tile.own_n == 0
        if fragment:
            assert tile.own_m % fragment[0] == tile.own_n % fragment[1] == tile.k % (fragment[2] * tile.slices) == 0
            assert tile.own_m // fragment[0] <= (7 if tile.own_n % 3 else 3)  # the bands that gemm/bands.glsl stores


@pytest.mark.parametrize("value", [1, 2, 3, 7, 49, 641, 65535, 65536, 2**30 + 1, 2**31 - 1])
def test_a_divisors_multiplier_divides_exactly(value):
    _, multiplier = divisor(value)
    shift, last = (value - 1).bit_length(), (2**31 - 1) // value * value
    assert multiplier < 2**32
    for x in (0, value - 1, value, last - 1, last, 2**31 - 1):
        assert ((x * multiplier >> 32) + x) >> shift == x // value
