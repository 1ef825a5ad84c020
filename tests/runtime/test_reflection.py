"""Shader interfaces, read from the SPIR-V that ships."""

import struct

import pytest

from torch_vkops.runtime.adapters import PUSH_BYTES
from torch_vkops.shaders import catalog, spirv
from torch_vkops.shaders.resources import resources
from torch_vkops.shaders.spirv import Field

pytestmark = pytest.mark.no_device

FILES = sorted(path.name for path in catalog.FOLDER.glob("*.spv"))
CAPABILITY, EXECUTION_MODE = 17, 16
SHADER, PHYSICAL_ADDRESSES = 1, 5347


def code(name):
    return (catalog.FOLDER / name).read_bytes()


def instructions(binary, opcode):
    words, found = struct.unpack(f"<{len(binary) // 4}I", binary), []
    at = 5
    while at < len(words):
        length, kind = divmod(words[at], 1 << 16)
        found += [words[at + 1 : at + length]] * (kind == opcode)
        at += length
    return found


def test_an_interface_has_the_names_and_offsets_of_its_source():
    interface = spirv.reflect(code("fill.spv"))
    assert interface.fields == {
        "target": Field(0, "Q", writes=True),
        "pattern": Field(16, "I" * 4),
        "sizes": Field(32, "I" * 12),
        "target_strides": Field(80, "i" * 6),
        "count": Field(104, "I"),
    }
    slow = {f"SLOW{k}_{part}": 100 + 4 * k + i for k in range(26) for i, part in enumerate(("SIZE", 0, 1, 2))}
    assert interface.constants == {"THREADS": 0, "SIZE": 1, "RANK": 2, "VECTOR": 3, "SLICE": 99} | slow
    assert interface.push_bytes == 108


def test_sources_are_read_and_targets_written():
    fields = spirv.reflect(code("lrn.spv")).fields
    assert (fields["source"].writes, fields["target"].writes, fields["beta"].format) == (False, True, "f")


@pytest.mark.parametrize("name", FILES)
def test_every_shader_fits_the_runtime(name):
    interface = spirv.reflect(code(name))
    assert interface.push_bytes <= PUSH_BYTES
    assert any(field.writes for field in interface.fields.values()) or name.startswith("pointwise.")  # it adds them
    assert interface.cooperative == ("coopmat" in name)


@pytest.mark.parametrize("name", [name for name in FILES if ".portable." in name])
def test_a_portable_build_has_the_same_interface_and_needs_no_optional_feature(name):
    assert spirv.reflect(code(name)) == spirv.reflect(code(name.replace(".portable", "")))
    assert set(instructions(code(name), CAPABILITY)) == {(SHADER,), (PHYSICAL_ADDRESSES,)}


def test_float_controls_are_added_and_the_interface_kept():
    plain = code("copy.spv")
    controlled = spirv.with_float_controls(plain, [spirv.PRESERVE_NAN_32])
    capability, *mode = spirv.PRESERVE_NAN_32
    assert instructions(controlled, CAPABILITY) == [(capability,), *instructions(plain, CAPABILITY)]
    assert list(instructions(controlled, EXECUTION_MODE)[0][1:]) == mode
    assert spirv.reflect(controlled) == spirv.reflect(plain)
    assert spirv.with_float_controls(plain, []) == plain


def test_a_workgroups_size_and_shared_memory_follow_the_constants():
    module = spirv.Module(code("gemm_plain.spv"))
    ids = module.interface().constants
    tile = {"THREADS": 64, "TILE_M": 32, "TILE_N": 32, "OWN_M": 4, "OWN_N": 4}
    small, large = (resources(module, {ids[n]: v for n, v in (tile | {"TILE_K": k}).items()}) for k in (8, 16))
    assert small.shape == (64, 1, 1)
    assert 2 * 32 * 8 * 4 <= small.shared_bytes == large.shared_bytes // 2 < 2 * 32 * 16 * 4
    assert resources(spirv.Module(code("fill.spv")), {}).shared_bytes == 0
