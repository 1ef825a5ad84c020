"""A pytest plugin (`-p rolled_loops`) that turns the shaders' `[[unroll]]` hints into `[[dont_unroll]]`.

Hints do not change what a shader computes. LLVM's time grows with the square of a block's length, so lavapipe compiles
the largest tiles about six times faster this way.
"""

import functools
from array import array

import pytest

_LOOP_MERGE, _UNROLL, _DONT_UNROLL = 246, 1, 2


@functools.lru_cache(256)
def rolled(code):
    from torch_vkops.shaders import spirv

    words = array("I", code)
    for at, opcode, operands in spirv.instructions(words):
        if opcode == _LOOP_MERGE and operands[2] == _UNROLL:
            words[at + 3] = _DONT_UNROLL
    return words.tobytes()


@pytest.hookimpl(trylast=True)  # conftest.py has to set the environment before the package is imported
def pytest_configure():
    from torch_vkops.runtime import pipelines

    create = pipelines.create
    pipelines.create = lambda device, layout, cache, recipe: create(
        device, layout, cache, recipe._replace(code=rolled(recipe.code))
    )
