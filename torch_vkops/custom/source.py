"""Loads a user's shader as SPIR-V, and compiles it with glslc if it is GLSL."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

MAGIC = b"\x03\x02\x23\x07"
FLAGS = ("-fshader-stage=compute", "--target-env=vulkan1.2")
_STDIN = "<stdin>"

Source = str | bytes | os.PathLike[str]


def _glslc() -> str:
    """Returns the path of glslc, looking on PATH, beside the Python interpreter and in the Vulkan SDK."""
    folders = [os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)]
    folders += [os.path.join(sdk, "bin")] if (sdk := os.environ.get("VULKAN_SDK")) else []
    if found := shutil.which("glslc", path=os.pathsep.join(folders)):
        return found
    raise RuntimeError(
        "Compiling GLSL needs shaderc's glslc, which is not on PATH. Install it (`glslc` on Debian, Ubuntu and Fedora; "
        "`shaderc` from conda-forge or Homebrew; or the Vulkan SDK), or pass SPIR-V that was built elsewhere with "
        f"`glslc {' '.join(FLAGS)} FILE -o FILE.spv`."
    )


def _with_lines(messages: str, text: str) -> str:
    """Adds the offending source line below each of glslc's `messages`. `text` is the source, if it came from stdin."""

    def quote(match: re.Match[str]) -> str:
        file, number = match["file"], int(match["line"])
        if file != _STDIN and not os.path.isfile(file):
            return match[0]
        lines = (text if file == _STDIN else Path(file).read_text(encoding="utf-8", errors="replace")).split("\n")
        quoted = "".join(f"\n    {line.strip()}" for line in lines[number - 1 : number])
        return match[0].replace(f"{_STDIN}:", "line ") + quoted

    return re.sub(r"^(?P<file>.+?):(?P<line>\d+): (error|warning).*$", quote, messages.strip(), flags=re.MULTILINE)


def _compile(title: str, file: str, text: str = "") -> bytes:
    """Compiles the GLSL in `file` to SPIR-V, or the GLSL in `text` if `file` is "-"."""
    done = subprocess.run([_glslc(), *FLAGS, "-o", "-", file], input=text.encode(), capture_output=True)
    if done.returncode:
        messages = done.stderr.decode(errors="replace").replace("\r\n", "\n")
        raise ValueError(f"{title}: the shader does not compile.\n{_with_lines(messages, text)}")
    return done.stdout


def load(title: str, shader: Source) -> bytes:
    """Returns the SPIR-V of `shader`, which is GLSL text, SPIR-V bytes, or the path of a file that holds either."""
    if isinstance(shader, str):
        if "main" not in shader or "\n" not in shader:
            raise ValueError(f"{title}: a string must be GLSL with a main function. Give a file as a pathlib.Path.")
        return _compile(title, "-", shader)
    if isinstance(shader, os.PathLike):
        code = Path(shader).read_bytes()
        binary = code.startswith(MAGIC) or Path(shader).suffix == ".spv"
        return code if binary else _compile(title, os.path.abspath(shader))
    if isinstance(shader, bytes | bytearray | memoryview):
        return bytes(shader)
    raise TypeError(f"{title}: shader must be GLSL text, SPIR-V bytes or a path, but is {type(shader).__name__}")
