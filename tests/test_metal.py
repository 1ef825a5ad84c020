"""The rules of scripts/check_metal, on lines like those that SPIRV-Cross writes."""

import runpy
import shutil
from types import SimpleNamespace

import isolation
import pytest

pytestmark = pytest.mark.no_device

metal = SimpleNamespace(**runpy.run_path(str(isolation.TESTS.parent / "scripts" / "platforms" / "metal.py")))

INPUTS = """
#ifndef SPIRV_CROSS_CONSTANT_ID_0
#define SPIRV_CROSS_CONSTANT_ID_0 128
#endif
constant int THREADS = SPIRV_CROSS_CONSTANT_ID_0;
constant int LANES_tmp [[function_constant(1)]];
constant int LANES = is_function_constant_defined(LANES_tmp) ? LANES_tmp : 4;
constant int TEAMS = (THREADS / LANES);
constant uint _7 = (uint(THREADS) + 0u);
constant int SPARE = (THREADS - 32);
"""


@pytest.mark.parametrize(
    ("lines", "faults"),
    [
        ("    threadgroup spvUnsafeArray<spvUnsafeArray<uint2, _7>, 6> tiles;\n    return tiles[TEAMS];", []),
        ("    spvUnsafeArray<spvUnsafeArray<uint2, TEAMS>, 6> sums;", ["size"]),
        ("    threadgroup float4 tiles[2][TEAMS];", ["size"]),
        ("constant bool NAN = (THREADS > 1);", ["macros"]),
        ("constant int _8 = spvSMod(THREADS, 2);", ["calls"]),
        ("constant int _8 = spvSMod(THREADS, 2);\nconstant int _9 = (_8 + 1);\n    float sums[_9];", ["calls", "size"]),
    ],
)
def test_calls_reserved_names_and_unknown_sizes_are_refused(lines, faults):
    found = list(metal.refused_declarations(INPUTS + lines))
    assert len(found) == len(faults) and all(word in fault for word, fault in zip(faults, found, strict=True))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(("values", "culprit"), [(((0, 32),), ""), (((1, 0),), "TEAMS"), (((0, 16),), "SPARE")])
def test_a_pipeline_that_divides_by_zero_or_has_a_negative_size_is_refused(values, culprit):
    found = list(metal.refused_values(INPUTS + "    float sums[SPARE];", {(), values}))
    assert len(found) == bool(culprit) and all(culprit in fault for fault in found)


def test_extended_multiplication_is_allowed_only_in_the_portable_build():
    source = "    ResType _9 = spvMulExtended<ResType, uint>(n, by.y);"
    assert list(metal.unoptimised_calls(source, metal.BUILDS["full"]))
    assert not list(metal.unoptimised_calls(source, metal.BUILDS["portable"]))
