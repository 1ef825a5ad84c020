"""Adds `python setup.py build_shaders`, which compiles csrc_shaders/ into the SPIR-V that the package ships."""

import hashlib
import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

from setuptools import Command, setup

ROOT = Path(__file__).resolve().parent
SOURCES = ROOT / "csrc_shaders"
OUTPUT = ROOT / "torch_vkops" / "shaders" / "spv"
MANIFEST = OUTPUT / "manifest.json"
# No -O: it strips the names that the host reflects, and drivers optimise after specialization anyway.
FLAGS = ["--target-env=vulkan1.2", "-Werror"]


def expanded(source: Path) -> str:
    """The text of a shader followed by that of everything it includes."""
    text = source.read_text()
    included = re.findall(r'^#include "(.+)"', text, re.MULTILINE)
    return text + "".join(expanded(SOURCES / name) for name in included)


def variants() -> dict[str, tuple[Path, list[str]]]:
    """Source and flags for each SPIR-V file. A shader that needs 16-bit types has no portable build."""
    found = {}
    for source in sorted(SOURCES.glob("*/*.comp")):
        found[f"{source.stem}.spv"] = (source, [*FLAGS, "-DPORTABLE=0"])
        if "GL_KHR_cooperative_matrix" not in expanded(source) and "types_float16" not in source.read_text():
            found[f"{source.stem}.portable.spv"] = (source, [*FLAGS, "-DPORTABLE=1"])
    return found


def fingerprint(name: str, source: Path, flags: list[str]) -> str:
    """Ties a SPIR-V file to what it was built from, so that checking needs no compiler."""
    binary = (OUTPUT / name).read_bytes() if (OUTPUT / name).exists() else b""
    return hashlib.sha256(" ".join([expanded(source), *flags]).encode() + binary).hexdigest()


class BuildShaders(Command):
    description = "compile the GLSL shaders with shaderc's glslc"
    user_options: ClassVar[list[tuple[str, str | None, str]]] = [
        ("check", None, "compile nothing; fail if the SPIR-V is stale"),
        ("glslc=", None, "the compiler to use [default: glslc on PATH]"),
    ]
    boolean_options: ClassVar = ["check"]

    def initialize_options(self) -> None:
        self.check = False
        self.glslc = "glslc"

    def finalize_options(self) -> None:
        pass

    def run(self) -> None:
        wanted = variants()
        built = json.loads(MANIFEST.read_text())["files"] if MANIFEST.exists() else {}
        stale = [name for name in wanted if built.get(name) != fingerprint(name, *wanted[name])]
        orphans = [path.name for path in OUTPUT.glob("*.spv") if path.name not in wanted]
        if self.check:
            if stale or orphans:
                raise SystemExit(f"stale SPIR-V: {', '.join(stale + orphans)}. Run `python setup.py build_shaders`.")
            print(f"{len(wanted)} SPIR-V files are fresh")
            return
        if not shutil.which(self.glslc):
            raise SystemExit(f"{self.glslc} not found. Install shaderc 2025.2 or later (conda-forge, the Vulkan SDK).")
        with ThreadPoolExecutor() as pool:
            if any(list(pool.map(lambda name: self.compile(name, *wanted[name]), stale))):
                raise SystemExit("shader compilation failed")
        for name in orphans:
            (OUTPUT / name).unlink()
        files = {name: fingerprint(name, *wanted[name]) for name in wanted}
        MANIFEST.write_text(json.dumps({"generated_by": "setup.py build_shaders", "files": files}, indent=1) + "\n")
        print(f"compiled {len(stale)} of {len(wanted)} SPIR-V files")

    def compile(self, name: str, source: Path, flags: list[str]) -> int:
        return subprocess.call([self.glslc, *flags, "-I", str(SOURCES), "-o", str(OUTPUT / name), str(source)])


setup(cmdclass={"build_shaders": BuildShaders})
