"""Translates the shaders to Metal as MoltenVK does, and reports the constants that Metal would refuse.

Metal runs no code at program scope, so a `constant` must be a constant expression, in which only function constants
may be unknown. An array's size may not depend even on those. SPIRV-Cross makes a `constant` of every expression on
specialization constants, even one in a branch that is not taken. Metal's own compiler needs a Mac, so a C++ compiler
evaluates them here, with the values of each pipeline that the operators' samples need.

scripts/check_metal runs this. Its arguments are the command that runs SPIRV-Cross.
"""

import collections
import dataclasses
import importlib
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence

from torch_vkops.dispatch.library import OPERATORS
from torch_vkops.execution import bound, planning
from torch_vkops.runtime import families
from torch_vkops.runtime.adapters import MOST_PUSH_BYTES, Limits
from torch_vkops.shaders import catalog, spirv

Values = tuple[tuple[int, int], ...]  # a pipeline's specialization ids, each with its value

APPLE = Limits(
    max_invocations=1024,
    shared_bytes=32768,
    push_bytes=MOST_PUSH_BYTES,
    compute_units=families.APPLE.compute_units,
    subgroup_size=32,
    float16=True,
    int64=True,
    registers=families.APPLE.registers,
    float16_tiles=families.APPLE.float16_tiles,
    preserves_nan=True,
)
BUILDS = {"full": APPLE, "portable": dataclasses.replace(APPLE, float16=False, int64=False)}
# The options that MoltenVK sets for a compute pipeline without descriptors, on macOS 15.
OPTIONS = ["--msl", "--msl-version", "30200", "--msl-dispatch-base", "--msl-fixed-subgroup-size", "32"]
# SPIR-V capabilities that MoltenVK lacks: cooperative matrices, and fp16 dot products with fp32 sums.
MISSING = {spirv.COOPERATIVE_MATRIX, 6912}

CONSTANT = re.compile(r"^constant (.+?) (\w+)(?: \[\[\w+\]\])? = (.*);$", re.MULTILINE)
# A specialization constant becomes a macro if it sizes an array, and otherwise a function constant.
MACRO = re.compile(
    r"#define SPIRV_CROSS_CONSTANT_ID_(?P<id>\d+) (?P<default>.*)\n#endif\nconstant (?P<type>\w+) (?P<name>\w+) ="
)
FUNCTION_CONSTANT = re.compile(
    r"\[\[function_constant\((?P<id>\d+)\)\]\];\nconstant (?P<type>\w+) (?P<name>\w+) = .* : (?P<default>.*);"
)
# The macros of Metal's standard library. SPIRV-Cross renames a variable that has such a name, but not a constant.
RESERVED = re.compile(
    r"NAN|INFINITY|MAX(FLOAT|HALF)|HUGE_VAL[FH]?|CHAR_BIT|(FLT|HALF|DBL|FP|METAL)_\w+"
    r"|[SU]?(CHAR|SHRT|INT|LONG)_(MIN|MAX)|M_([12]_)?(E|PI|LN|LOG|SQRT|SQRTPI)(\d+E?)?(_\d)?(_[FH])?"
)
CALL = re.compile(r"(\w+)(?:<[\w<>, ]+>)?\(")
NOT_A_FUNCTION = re.compile(r"(bool|u?(short|int|long)|half|float)[234]?|spvUnsafeArray|is_function_constant_defined")


def translate(spirv_cross: Sequence[str], code: bytes) -> str:
    return subprocess.run([*spirv_cross, "-", *OPTIONS], input=code, stdout=subprocess.PIPE, check=True).stdout.decode()


def derived_from(names: Collection[str], source: str) -> set[str]:
    """Returns `names`, and the constants that are computed from them."""
    found = set(names)
    for _, name, value in CONSTANT.findall(source):
        if found.intersection(re.findall(r"\w+", value)):
            found.add(name)
    return found


def array_sizes(source: str) -> set[str]:
    """Returns the names and numbers that size arrays, whether those are SPIRV-Cross's wrappers or plain arrays."""
    wrapped = re.findall(r"spvUnsafeArray<[\w<>, ]+>", source)
    plain = re.findall(r"^ +(?!return )(?:\w+ )+\w+((?:\[\w+\])+)(?: = .*)?;$", source, re.MULTILINE)
    return set(re.findall(r"(?:, |\[)(\w+)[>\]]", " ".join(wrapped + plain)))


def refused_declarations(source: str) -> Iterator[str]:
    """Yields the faults that do not depend on the values of the specialization constants."""
    unknown = set(re.findall(r"(\w+) \[\[function_constant", source))
    for _, name, value in CONSTANT.findall(source):
        if RESERVED.fullmatch(name):
            yield f"a constant has the name of one of Metal's macros: {name}"
        if not all(map(NOT_A_FUNCTION.fullmatch, CALL.findall(value))):
            unknown.add(name)
            yield f"a constant calls a function: {name} = {value}"
    for size in sorted(array_sizes(source) & derived_from(unknown, source)):
        yield f"an array's size is not a constant expression: {size}"


def refused_values(source: str, pipelines: Collection[Values]) -> Iterator[str]:
    """Yields the C++ compiler's errors in the scalar constants, such as a division by zero or a negative size."""
    inputs = [*MACRO.finditer(source), *FUNCTION_CONSTANT.finditer(source)]
    given, constants = {each["name"] for each in inputs}, CONSTANT.findall(source)
    others = {name for kind, name, value in constants if kind not in ("bool", "int", "uint") or "_tmp" in value}
    skipped = given | derived_from(others - given, source)
    lines = ["using uint = unsigned;"]
    lines.append("template <" + ", ".join(f"{each['type']} {each['name']}" for each in inputs) + "> void pipeline() {")
    lines += [f"constexpr {kind} {name} = {value};" for kind, name, value in constants if name not in skipped]
    lines += [f'static_assert({size} >= 0, "{size} is a negative size");' for size in sorted(array_sizes(source))]
    lines.append("}")
    for values in map(dict, pipelines):
        words = (f"{each['type']}({values.get(int(each['id']), each['default'])})".lower() for each in inputs)
        lines.append(f"template void pipeline<{', '.join(words)}>();")
    command = ["c++", "-std=c++14", "-fsyntax-only", "-w", "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(dict.fromkeys(lines)), capture_output=True, text=True)
    if done.returncode:
        errors = re.findall(r"^<stdin>:(\d+):\d+: error: (.*)", done.stderr, re.MULTILINE)
        yield from [f"{error}, in: {lines[int(line) - 1]}" for line, error in errors[:1]] or [done.stderr]


def unoptimised_calls(source: str, limits: Limits) -> Iterator[str]:
    """Yields the `optnone` helpers that have come back where the shaders take care to avoid them."""
    if not limits.portable and "spvMulExtended<" in source:
        yield "umulExtended and imulExtended become unoptimised calls: use wide_product"
    if re.search(r"^float rounded_product\([^}]*spvFMul\(", source, re.MULTILINE):
        yield "rounded_product has become an unoptimised call, which loses the sign of a zero"


def sample_pipelines(limits: Limits) -> dict[str, set[Values]]:
    """Plans the tests' samples with all their autotuning candidates. Returns the pipelines of each shader."""
    test_plans = importlib.import_module("ops.test_plans")
    found = collections.defaultdict(set)
    for name in {case.operator for case in test_plans.CASES}:
        for _, arguments, *_ in test_plans.calls_of(name):
            for plan in planning.plans(OPERATORS[name]._fill, arguments, limits, candidates=True):
                for part in (plan, *(temporary.packing for temporary in plan.temporaries if temporary.packing)):
                    for launch in part.launches:
                        found[launch.shader].add(bound.recipe(launch, limits).constants)
    return found


def shader_names(limits: Limits) -> Iterator[str]:
    """Yields the shaders that have a build for these limits, and that need nothing which MoltenVK lacks."""
    for path in sorted(catalog.FOLDER.glob("*.spv")):
        name, _, build = path.stem.partition(".")
        if (build == "portable") == limits.portable and not spirv.Module(path.read_bytes()).capabilities & MISSING:
            yield name


def main(spirv_cross: Sequence[str]) -> int:
    translated = evaluated = failed = 0
    for build, limits in BUILDS.items():
        planned = sample_pipelines(limits)
        built = list(shader_names(limits))  # with its stubs, a shader with hooks has the whole library
        for name in (*built, *sorted(planned.keys() - set(built))):
            code = catalog.shader(name, limits).code
            source, pipelines = translate(spirv_cross, code), planned[name] or {()}
            faults = list(refused_declarations(source)) or list(refused_values(source, pipelines))
            faults += unoptimised_calls(source, limits)
            for fault in faults:
                print(f"{name}, {build} build: {fault}")
            translated += 1
            evaluated += len(pipelines)
            failed += bool(faults)
    print(f"Translated {translated} shaders, which have {evaluated} pipelines. {failed} have faults.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
