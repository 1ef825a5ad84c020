"""Runs checks in a fresh interpreter, for what a process decides once: its device, its features, its exit."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).resolve().parent


def python(*arguments, status=0, **settings):
    """Runs the interpreter with `settings` added to the environment; a setting of None is removed from it."""
    path = os.pathsep.join(filter(None, [str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | settings
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def call(function, before="", **settings):
    """Calls a top-level function of a test file. The code in `before` runs ahead of that file's imports."""
    file = Path(inspect.getfile(function))
    script = f"{before}\nimport sys\nsys.path.insert(0, {str(file.parent)!r})\n"
    script += f"import {file.stem}\n{file.stem}.{function.__name__}()"
    return python("-c", script, **settings)


def drivers(path):
    """Settings that make the loader see only the driver manifest at `path`."""
    return {"VK_DRIVER_FILES": path, "VK_ICD_FILENAMES": path, "VK_ADD_DRIVER_FILES": None}
