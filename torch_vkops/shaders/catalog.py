"""Looks up SPIR-V by shader name, among the shaders that ship in spv/, their variants, and those that users add."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

from torch_vkops.plan.planner import Launch, Pointer
from torch_vkops.runtime.adapters import Limits
from torch_vkops.shaders import generate, spirv

FOLDER = Path(__file__).parent / "spv"
_SHADERS_KEPT = 1024
_added: dict[str, bytes] = {}
_variants: dict[str, generate.ShaderVariant] = {}


@dataclass(frozen=True)
class Shader:
    """A shader's SPIR-V as adapted to a device, and its interface."""

    code: bytes
    interface: spirv.Interface


def add(title: str, code: bytes) -> str:
    """Registers a user's shader, and returns the name to launch it by.

    The name includes a hash of the code, because plans and pipelines are looked up by shader name.
    """
    name = f"{title}#{hashlib.sha256(code).hexdigest()[:16]}"
    _added[name] = code
    return name


def add_variant(shader: str, variant: generate.ShaderVariant) -> str:
    """Registers a variant of a shader with hooks, and returns the name to launch it by. Its code is generated later."""
    name = f"{shader}#{hashlib.sha256(repr(variant).encode()).hexdigest()[:16]}"
    _variants[name] = variant
    return name


def variant(name: str) -> generate.ShaderVariant:
    """Returns what `add_variant` registered under a name."""
    return _variants[name]


def is_user_shader(name: str) -> bool:
    """Whether the shader was registered with `add`."""
    return name in _added


def title(name: str) -> str:
    """Returns a shader's display name, without the hash that `add` and `add_variant` append."""
    return name.partition("#")[0]


def _built(name: str, portable: bool) -> bytes:
    return (FOLDER / (f"{name}.portable.spv" if portable else f"{name}.spv")).read_bytes()


@functools.cache
def base(name: str, portable: bool) -> generate.Base:
    """Returns a shader with hooks, ready to generate variants."""
    return generate.Base(_built(name, portable))


@functools.lru_cache(_SHADERS_KEPT)
def shader(name: str, limits: Limits) -> Shader:
    """Loads the build of a shader that suits a device, with the float controls that the device supports."""
    if name in _variants:
        hooked = base(title(name), limits.portable)
        code, interface = hooked.code(variant(name)), hooked.interface(variant(name))
    else:
        code = _added.get(name) or _built(name, limits.portable)
        interface = spirv.reflect(code)
    controls = [spirv.PRESERVE_NAN_32] if limits.preserves_nan else []
    if not limits.portable:
        controls += [(*spirv.ROUND_TO_EVEN, width) for width in limits.rounded_to_even]
    if limits.preserves_float16_denormals and not limits.portable:
        controls.append(spirv.PRESERVE_DENORMALS_16)
    return Shader(spirv.with_float_controls(code, controls), interface)


def accesses(launch: Launch, limits: Limits) -> tuple[set[int], set[int]]:
    """Returns the slots that a launch reads and the slots that it writes, without ZEROS and FAULT."""
    fields = shader(launch.shader, limits).interface.fields
    slots = [(value.slot, fields[name].writes) for name, value in launch.arguments if isinstance(value, Pointer)]
    return {s for s, writes in slots if s >= 0 and not writes}, {s for s, writes in slots if s >= 0 and writes}


@functools.cache
def fingerprint() -> str:
    """Returns a hash that changes whenever a built-in shader does."""
    return hashlib.sha256((FOLDER / "manifest.json").read_bytes()).hexdigest()[:16]
