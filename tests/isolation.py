"""Runs checks in a process of their own, for what a process decides once: its device, its features, its exit."""

import functools
import inspect
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

TESTS = Path(__file__).resolve().parent
_SECONDS = 600
_lock = threading.Lock()


def _environment(settings):
    path = os.pathsep.join(filter(None, [str(TESTS.parent), str(TESTS), os.environ.get("PYTHONPATH")]))
    merged = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": 1} | settings
    return {name: str(value) for name, value in merged.items() if value is not None}


@functools.cache
def _fork_server():
    command = [sys.executable, "-c", "import fork_server; exec(fork_server.serve())"]
    environment = _environment({"MALLOC_CONF": None})  # .ci/run asks for huge pages, which each fork would copy
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True)


def _run_forked(arguments, environment):
    with _lock, tempfile.TemporaryDirectory() as folder:
        server, outputs = _fork_server(), [os.path.join(folder, name) for name in ("stdout", "stderr")]
        print(json.dumps([arguments, environment, outputs]), file=server.stdin, flush=True)
        timeout = threading.Timer(_SECONDS, os.kill, (int(server.stdout.readline()), signal.SIGKILL))
        timeout.daemon = True
        timeout.start()
        status = int(server.stdout.readline())
        timeout.cancel()
        return subprocess.CompletedProcess(arguments, status, *(Path(output).read_text() for output in outputs))


def python(*arguments, status=0, fresh=False, **settings):
    """Runs the interpreter with `settings` added to the environment; a setting of None is removed from it.

    On Linux a `-c` script starts with torch already imported, unless `fresh`.
    """
    arguments, environment = list(map(str, arguments)), _environment(settings)
    if arguments[0] == "-c" and sys.platform == "linux" and not fresh:
        done = _run_forked(arguments[1:], environment)
    else:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SECONDS)
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def call(function, before="", **settings):
    """Calls a top-level function of a test file. The code in `before` runs ahead of that file's imports."""
    folder, module = str(Path(inspect.getfile(function)).parent), function.__module__
    script = f"{before}\nimport sys\nsys.path.append({folder!r})\nimport {module}\n{module}.{function.__name__}()"
    return python("-c", script, **settings)


def drivers(path):
    """Settings that make the loader see only the driver manifest at `path`."""
    return {"VK_DRIVER_FILES": path, "VK_ICD_FILENAMES": path, "VK_ADD_DRIVER_FILES": None}
