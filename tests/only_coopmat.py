"""A pytest plugin (`-p only_coopmat`) that deselects the tests which cannot reach lavapipe's cooperative matrices.

Those multiply fp16 alone, and no other shader uses subgroups, so such a test would only repeat another pass. A test is
kept unless one of the rules in `_may_multiply_fp16` excludes it. To keep one regardless, say "coopmat" in its text.
"""

import functools
import inspect
import re
from pathlib import Path

import pytest
import torch

_OPS = Path(__file__).resolve().parent / "ops"
_NEVER_MULTIPLY = re.compile("copy|data|detection|mask|norm|pointwise|random|reduce|scan|sort|spatial|spectral")
_FP16 = re.compile(r"(?<!b)float16|fp16|half|autocast|floats", re.IGNORECASE)


@functools.cache
def _text(function):
    return inspect.getsource(function)


@functools.cache
def _shared_text(module):
    """Returns a test file without its tests: the imports, helpers and tables that any of them may use."""
    text = inspect.getsource(module)
    for name, function in vars(module).items():
        if name.startswith("test_") and inspect.isfunction(function):
            text = text.replace(_text(function), "")
    return text


def _dtype(item):
    """Returns the test's parameter `dtype`, or that of its parameter `case`, if it has either."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("dtype", getattr(parameters.get("case"), "dtype", None))


def _may_multiply_fp16(item):
    text, path = _text(item.function), item.path.resolve()
    if "coopmat" in text.lower():
        return True
    if path.parent.parent == _OPS and _NEVER_MULTIPLY.fullmatch(path.parent.name):
        return False
    if isinstance(dtype := _dtype(item), torch.dtype) and dtype != torch.float16:
        return bool(_FP16.search(text.partition("def ")[2]))
    return path.is_relative_to(_OPS) or any(map(_FP16.search, (item.name, text, _shared_text(item.module))))


@pytest.hookimpl(trylast=True)  # fewer are left after -k and -m
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _may_multiply_fp16(item)])
    items[:] = filter(_may_multiply_fp16, items)
