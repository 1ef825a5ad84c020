"""Plans, rivals included, fit the least that Vulkan guarantees and what real devices offer. No device is needed."""

import dataclasses

import pytest
import torch
from samples import CASES, Case, T
from support import FLOATS

from torch_vkops.backend import dispatch
from torch_vkops.kernels import catalogue
from torch_vkops.kernels.plan import FAULT, ZEROS, Pointer, divisor
from torch_vkops.library import OPERATORS
from torch_vkops.ops import gemm, tiles
from torch_vkops.runtime.adapters import Limits

PUSH_BYTES = 128
_FULL = Limits(max_invocations=1024, shared_bytes=32768, subgroup_size=32, float16=True, int64=True)
_MATRICES = dataclasses.replace(_FULL, float16_fragment=(16, 16, 16))
DEVICES = {
    "least": Limits(),
    "no_matrix_units": _FULL,
    "large": dataclasses.replace(_MATRICES, shared_bytes=49152, compute_units=132, bfloat16_fragment=(16, 16, 16)),
    "wide_subgroups": dataclasses.replace(_MATRICES, subgroup_size=64, shared_bytes=65536),
    "small_fragments": dataclasses.replace(_FULL, subgroup_size=8, float16_fragment=(8, 8, 8)),
    "oblong_fragments": dataclasses.replace(_FULL, subgroup_size=16, float16_fragment=(8, 16, 16)),
    "least_with_matrix_units": dataclasses.replace(_MATRICES, max_invocations=128, shared_bytes=16384),
}
devices = pytest.mark.parametrize("limits", DEVICES.values(), ids=DEVICES)

LARGE = [
    Case(operator, "large", args, {}, dtype, False)
    for dtype in FLOATS[:2]
    for operator, *args in [
        ("conv2d", T(1, 1, 30000, 30000), T(2, 1, 1, 1)),
        ("conv2d", T(256, 3, 1024, 1024), T(4, 3, 3, 3)),
        ("conv2d", T(1, 2048, 7, 7), T(2048, 2048, 3, 3)),
        ("local_response_norm", T(512, 3, 1024, 1024), 5),
        ("cumsum", T(2**31 - 1), 0),
        ("cumsum", T(2**29, 3), 1),
        ("sum", T(2, 2**30 - 1), [0]),
        ("sum", T(2**31 - 1), [0]),
        ("_attention", T(2**23, 2, 64), T(2**23, 2, 64), T(2**23, 2, 64)),
        ("_attention", T(1, 64), T(2**24, 64), T(2**24, 64)),
        ("_attention", T(8, 2**17, 128), T(8, 2**17, 128), T(8, 2**17, 128)),
        ("_matmul", T(46000, 64), T(64, 46000)),
        ("_matmul", T(2, 2**29), T(2**29, 2)),
        ("_matmul", T(1, 2**30), T(2**30, 1)),
        ("_matmul", T(1, 2), T(2, 2**29 + 1)),
        ("_matmul", T(2**24, 2, 2), T(2**24, 2, 2)),
    ]
]


def count_tensors(values):
    return sum(isinstance(value, torch.Tensor) for value in dispatch.leaves(values))


def plans_of(case, limits):
    with torch.device("meta" if case.name == "large" else "cpu"):
        args, kwargs = case.make()
    operator = OPERATORS[case.operator]
    arguments = operator._complete(args, kwargs)
    for index, parameter in enumerate(operator.overload._schema.arguments):
        if parameter.N and isinstance(arguments[index], int):
            arguments[index] = [arguments[index]] * parameter.N
    given, results = (count_tensors(values) for values in (arguments, operator.check(*arguments)))
    return operator.plans(arguments, limits, rivals=True), given, results


def assert_fits(plan, limits, given, results=1):
    """The results are the last operands."""
    operands = given + results
    filled = {ZEROS.slot, *range(given)}
    for slot, temporary in enumerate(plan.temporaries, operands):
        if temporary.packing:
            assert_fits(temporary.packing, limits, 1)
            filled.add(slot)
    for launch in plan.launches:
        interface = catalogue.shader(launch.shader, limits).interface
        constants, arguments = dict(launch.constants), dict(launch.arguments)
        assert interface.push_bytes <= PUSH_BYTES
        assert arguments.keys() == interface.fields.keys()
        assert constants.keys() <= interface.constants.keys()
        assert 1 <= constants["THREADS"] <= limits.max_invocations
        assert all(1 <= groups <= limits.max_groups for groups in launch.groups)
        assert not interface.cooperative or limits.float16_fragment
        reads, writes = set(), set()
        for name, field in interface.fields.items():
            value = arguments[name]
            assert isinstance(value, Pointer) == (field.format == "Q"), name
            if field.format == "Q":
                (writes if field.writes else reads).add(value.slot)
            elif field.format != "f":
                words = value if isinstance(value, tuple) else (value,)
                assert len(words) <= len(field.format), name
                assert all(-(2**31) <= word < 2 ** (31 if field.format[0] == "i" else 32) for word in words), name
        assert reads <= filled, "reads memory that nothing has written"
        assert writes <= {FAULT.slot, *range(given, operands + len(plan.temporaries))}, "writes to an input"
        filled |= writes
    assert not plan.launches or given in filled, "leaves the result unwritten"


@devices
@pytest.mark.parametrize("name", OPERATORS)
def test_plans_fit_the_device_and_the_shaders(name, limits):
    cases = [case for case in CASES + LARGE if case.operator == name]
    assert cases
    for case in cases:
        plans, *operands = plans_of(case, limits)
        for plan in plans:
            try:
                assert_fits(plan, limits, *operands)
            except AssertionError as error:
                raise AssertionError(f"{case}: {error}") from error


@devices
def test_the_first_rival_is_the_untuned_plan(limits):
    operator = OPERATORS["_matmul"]
    for rows in (1, 300):
        a, b = torch.empty(rows, 4096, device="meta"), torch.empty(4096, 200, device="meta")
        signature = operator._complete((a, b), {})
        first, *others = operator.plans(signature, limits, rivals=True)
        assert operator.plans(signature, limits) == [first]
        assert others
        assert first not in others


@devices
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_there_is_a_tile_and_each_fits(dtype, limits):
    fragment = gemm.fragment(limits, dtype)
    available = tiles.available(limits, fragment)
    assert available
    for tile in available:
        assert tiles.shared_bytes(tile, fragment) <= limits.shared_bytes
        assert tile.m % tile.own_m == tile.n % tile.own_n == 0
        if fragment:
            assert tile.own_m % fragment[0] == tile.own_n % fragment[1] == tile.k % (fragment[2] * tile.slices) == 0


@pytest.mark.parametrize("value", [1, 2, 3, 7, 49, 641, 65535, 65536, 2**30 + 1, 2**31 - 1])
def test_a_divisors_multiplier_divides_exactly(value):
    _, multiplier = divisor(value)
    shift, last = (value - 1).bit_length(), (2**31 - 1) // value * value
    assert multiplier < 2**32
    for x in (0, value - 1, value, last - 1, last, 2**31 - 1):
        assert ((x * multiplier >> 32) + x) >> shift == x // value
