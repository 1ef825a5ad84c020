"""The SPIR-V that ships in the package, by the name of its source file, and that which users add."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from torch_vkops.plan.planner import Launch, Pointer
from torch_vkops.runtime.adapters import Limits
from torch_vkops.shaders import spirv

FOLDER = Path(__file__).parent / "spv"
_added: dict[str, bytes] = {}


@dataclass(frozen=True)
class Shader:
    code: bytes
    interface: spirv.Interface


def add(title: str, code: bytes) -> str:
    """Returns the name to launch it by. Plans are cached by such names, so other code gets another."""
    name = f"{title}#{hashlib.sha256(code).hexdigest()[:16]}"
    _added[name] = code
    return name


def is_users(name: str) -> bool:
    return name in _added


def title(name: str) -> str:
    return name.partition("#")[0]


@functools.cache
def shader(name: str, limits: Limits) -> Shader:
    """The build of a shader that suits a device."""
    code = _added.get(name) or (FOLDER / (f"{name}.portable.spv" if limits.portable else f"{name}.spv")).read_bytes()
    controls = [spirv.PRESERVE_NAN_32] if limits.preserves_nan else []
    if limits.rounds_float16_to_even and not limits.portable:
        controls.append(spirv.ROUND_TO_EVEN_16)
    if limits.preserves_float16_denormals and not limits.portable:
        controls.append(spirv.PRESERVE_DENORMALS_16)
    return Shader(spirv.with_float_controls(code, controls), spirv.reflect(code))


def accesses(launch: Launch, limits: Limits) -> tuple[set[int], set[int]]:
    """The slots that a launch reads, and those that it writes."""
    fields = shader(launch.shader, limits).interface.fields
    slots = [(value.slot, fields[name].writes) for name, value in launch.arguments if isinstance(value, Pointer)]
    return {s for s, writes in slots if s >= 0 and not writes}, {s for s, writes in slots if s >= 0 and writes}


@functools.cache
def fingerprint() -> str:
    """Changes whenever a shader does."""
    return hashlib.sha256((FOLDER / "manifest.json").read_bytes()).hexdigest()[:16]
