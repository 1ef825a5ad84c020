"""A pytest plugin (`-p rolled_loops`) that turns the shaders' `[[unroll]]` hints into `[[dont_unroll]]`.

Hints do not change what a shader computes. LLVM's time grows with the square of a block's length, so lavapipe compiles
the largest tiles about six times faster this way.
"""

from array import array

import pytest

_LOOP_MERGE, _UNROLL, _DONT_UNROLL = 246, 1, 2


def rolled(code):
    from torch_vkops.shaders import spirv

    words = array("I", code)
    for at, opcode, operands in spirv.instructions(words):
        if opcode == _LOOP_MERGE and operands[2] == _UNROLL:
            words[at + 3] = _DONT_UNROLL
    return words.tobytes()


@pytest.hookimpl(trylast=True)  # conftest.py has to set the environment before the package is imported
def pytest_configure():
    from torch_vkops.shaders import spirv

    adapt = spirv.with_float_controls
    spirv.with_float_controls = lambda code, controls: rolled(adapt(code, controls))
