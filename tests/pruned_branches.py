"""A pytest plugin (`-p pruned_branches`) that removes the branches which a cooperative-matrix pipeline never takes.

Mesa inlines and optimises them before it drops them, which takes over a second for a GEMM and leaves the same code.
The plugin needs `TEST_SPIRV_OPT` to name a spirv-opt that knows cooperative matrices, and otherwise does nothing.
"""

import os
import subprocess
from array import array

import pytest

_SPEC_FALSE, _SPEC_CONSTANT, _PARAMETER, _LOAD, _STORE, _AT_LEAST = 49, 50, 55, 61, 62, 175
_SELECTION, _LABEL, _BRANCH_IF, _RETURN = 247, 248, 250, 253
_GUARD = _LABEL, _LOAD, _AT_LEAST, _SELECTION, _BRANCH_IF, _LABEL, _RETURN
_PASSES = "freeze-spec-const", "fold-spec-const-op-composite", "eliminate-dead-branches", "eliminate-dead-functions"


def _specialized(recipe):
    """Returns the recipe's code, with its constants as the defaults."""
    from torch_vkops.shaders import spirv

    words, given, values = array("I", recipe.code), dict(recipe.constants), {}
    for at, opcode, operands in spirv.instructions(words):
        if opcode == spirv.DECORATE and operands[1] == spirv.SPEC_ID and operands[2] in given:
            values[operands[0]] = given[operands[2]]
        elif opcode in (spirv.SPEC_TRUE, _SPEC_FALSE) and operands[1] in values:
            words[at] += (spirv.SPEC_TRUE if values[operands[1]] else _SPEC_FALSE) - opcode
        elif opcode == _SPEC_CONSTANT and operands[1] in values:
            words[at + 3] = values[operands[1]]
    return words.tobytes()


def _guards(found):
    """Yields each function that starts `if (parameter >= bound) return;`, that parameter's position, and the bound."""
    from torch_vkops.shaders import spirv

    found = [(opcode, operands) for _, opcode, operands in found if opcode != spirv.VARIABLE]
    for index, (opcode, function) in enumerate(found):
        if opcode == spirv.FUNCTION:
            parameters = []
            while found[index := index + 1][0] == _PARAMETER:
                parameters.append(found[index][1][1])
            opcodes, operands = zip(*found[index : index + len(_GUARD)], strict=True)
            if opcodes == _GUARD:
                _, load, comparison, _, branch, taken, _ = operands
                if load[2] in parameters and (comparison[2], *branch[:2]) == (load[1], comparison[1], taken[0]):
                    yield function[1], parameters.index(load[2]), comparison[3]


def _without_idle_calls(code):
    """Removes the calls that return at once, as most in a written-out loop do. spirv-opt would have to inline them."""
    from torch_vkops.shaders import spirv

    words = array("I", code)
    found, signed = list(spirv.instructions(words)), array("i", code)
    numbers = {operands[1]: signed[at + 3] for at, opcode, operands in found if opcode == spirv.CONSTANT}
    guards = {function: (position, numbers[bound]) for function, position, bound in _guards(found) if bound in numbers}
    kept, stored = words[: spirv.HEADER_WORDS], {}
    for at, opcode, operands in found:
        if opcode == spirv.CALL and operands[2] in guards:
            position, bound = guards[operands[2]]
            if numbers.get(stored.get(operands[3 + position]), bound - 1) >= bound:
                continue
        if opcode == _STORE:  # glslang passes each argument in a variable that it has just filled
            stored[operands[0]] = operands[1]
        elif opcode != _LOAD:
            stored.clear()
        kept += words[at : at + 1 + len(operands)]
    return kept.tobytes()


def pruned(recipe):
    program = os.environ.get("TEST_SPIRV_OPT")
    if not program or not recipe.subgroup_size:
        return recipe
    command = [program, "--skip-validation", *(f"--{name}" for name in _PASSES), "-", "-o", "-"]
    # AMD's check runs on a shim that intercepts `close`, which a forked child must not call.
    code = subprocess.check_output(command, input=_specialized(recipe), close_fds=False)
    return recipe._replace(code=_without_idle_calls(code), constants=())


@pytest.hookimpl(trylast=True)  # conftest.py has to set the environment before the package is imported
def pytest_configure():
    from torch_vkops.runtime import pipelines

    create = pipelines.create
    pipelines.create = lambda device, layout, cache, recipe: create(device, layout, cache, pruned(recipe))
