"""Cache files, and the pipeline cache that is kept in one."""

import errno
import os
import time
from pathlib import Path
from unittest import mock

import filelock
import isolation
import pytest
import torch
from vulkan import ffi, lib

import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.runtime import disk, pipelines
from torch_vkops.runtime.adapters import Recipe
from torch_vkops.shaders import catalog


def test_a_file_is_read_back_and_leaves_no_draft(tmp_path):
    path = tmp_path / "new" / "folder" / "cache.bin"
    assert disk.read(path) == b""
    for data in (b"first", b"second"):
        disk.write(path, data)
        assert disk.read(path) == data
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:5], lambda b: b"", lambda b: b[:-1] + b"?"])
def test_a_damaged_file_reads_as_empty(tmp_path, damage):
    path = tmp_path / "cache.bin"
    disk.write(path, b"pipelines")
    path.write_bytes(damage(path.read_bytes()))
    assert disk.read(path) == b""


def test_another_devices_file_reads_as_empty(tmp_path):
    disk.write(tmp_path / "one.bin", b"pipelines")
    assert disk.read((tmp_path / "one.bin").rename(tmp_path / "other.bin")) == b""


def test_a_huge_file_is_not_read(tmp_path, monkeypatch):
    disk.write(tmp_path / "cache.bin", bytes(101))
    monkeypatch.setattr(disk, "MAX_BYTES", 100)
    assert disk.read(tmp_path / "cache.bin") == b""


@pytest.mark.parametrize(
    ("maker", "replaced"), [("mkdir", False), pytest.param("mkfifo", True, marks=pytest.mark.posix("a FIFO"))]
)
def test_what_is_no_file_is_not_opened(tmp_path, maker, replaced):
    path, make = tmp_path / "cache.bin", getattr(os, maker)
    make(path)
    make(tmp_path / disk._LOCK)
    with disk.locked(path):
        assert disk.read(path) == b""
        assert disk.write(path, b"data") == replaced
    assert disk.read(path) == b"data" * replaced
    assert not list(tmp_path.glob("*.draft"))


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES], ids=errno.errorcode.get)
def test_a_failed_write_keeps_the_old_file_and_leaves_no_draft(tmp_path, code):
    def write_a_part(draft, data):
        draft.touch()
        raise error

    path, error = tmp_path / "cache.bin", OSError(code, os.strerror(code))
    disk.write(path, b"old")
    with mock.patch.object(Path, "write_bytes", write_a_part), mock.patch("os.utime", side_effect=error):
        with mock.patch.object(filelock.FileLock, "acquire", side_effect=error), disk.locked(path):
            assert not disk.write(path, b"new")
        assert disk.read(path) == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_is_replaced_once_its_reader_has_closed_it(tmp_path):
    """Only Windows makes the writer wait."""
    disk.write(path := tmp_path / "cache.bin", b"old")
    with path.open("rb") as reader, mock.patch.object(disk, "time", wraps=time) as clock:
        clock.sleep = lambda seconds: reader.close()
        assert disk.write(path, b"new")
        assert reader.closed == (os.name == "nt")
    assert disk.read(path) == b"new"


def test_a_lock_that_is_never_released_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_LOCK_SECONDS", 0.01)
    with filelock.FileLock(tmp_path / disk._LOCK), disk.locked(tmp_path / "cache.bin"):
        assert disk.write(tmp_path / "cache.bin", b"data")


def test_unused_files_and_old_drafts_make_way(tmp_path):
    def aged(name, hours):
        disk.write(path := tmp_path / name, b"data")
        os.utime(path, (time.time() - 3600 * hours,) * 2)
        return path

    drivers = [aged(f"pipelines-{index:016x}.bin", 100 + index) for index in range(disk._FILES_KEPT)]
    spared = [aged("mine.bin", 999), aged(f"tuning-{0:016x}-{0:016x}.bin", 999)]
    spared.append(aged(f"{drivers[0].name}.{1:016x}.draft", 0))
    aged(f"{drivers[0].name}.{2:016x}.draft", 2)
    assert disk.read(drivers[-1])
    disk.write(new := tmp_path / f"pipelines-{'f' * 16}.bin", b"data")
    assert set(tmp_path.iterdir()) == {new, *spared, *drivers} - {drivers[-2]}


@pytest.fixture
def path(tmp_path, monkeypatch):
    runtime.context()  # the process's own pipelines keep their folder
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(tmp_path))
    return tmp_path / f"pipelines-{runtime.adapter().cache_id}.bin"


def make_a_pipeline_and_save(refuse_data=False):
    """Returns the data that the driver was given."""
    context, given = runtime.context(), []

    def create_cache(device, info, *rest):
        if info.initialDataSize:
            given.append(ffi.buffer(info.pInitialData, info.initialDataSize)[:])
            if refuse_data:
                return lib.VK_ERROR_INITIALIZATION_FAILED
        return lib.vkCreatePipelineCache(device, info, *rest)

    with mock.patch.object(pipelines, "lib", mock.Mock(wraps=lib, vkCreatePipelineCache=create_cache)):
        made = pipelines.Pipelines(context._device, context.adapter, context.stream, runtime.instance().raise_reports)
    shader = catalog.shader("fill", context.limits)
    recipe = Recipe(shader.code, ((shader.interface.constants["THREADS"], 64),), 0)
    made.prepare([recipe])
    pipeline = made.get(recipe)
    assert pipeline.handle and made.get(recipe) is pipeline
    made.save()
    return b"".join(given)


def test_saved_pipelines_are_loaded_and_not_written_again(path):
    make_a_pipeline_and_save()
    stored, inode = disk.read(path), path.stat().st_ino
    assert stored and make_a_pipeline_and_save() == stored
    assert path.stat().st_ino == inode


def test_a_corrupt_pipeline_cache_is_replaced(path):
    path.write_bytes(b"\xff" * 1000)
    assert not make_a_pipeline_and_save()
    assert disk.read(path)


def test_a_wrong_header_with_a_right_checksum_never_reaches_the_driver(path):
    make_a_pipeline_and_save()
    right = disk.read(path)
    fields = (0, 4, 8, 12, 16, 31)  # length, version, vendor, device, and both ends of the UUID
    for wrong in (right[:31], *(right[:at] + bytes([right[at] ^ 1]) + right[at + 1 :] for at in fields)):
        disk.write(path, wrong)
        assert not make_a_pipeline_and_save()
        assert disk.read(path)[:32] == right[:32]


def test_data_that_the_driver_refuses_is_left_out(path):
    make_a_pipeline_and_save()
    assert make_a_pipeline_and_save(refuse_data=True)


def test_the_drivers_cache_starts_again_when_it_is_too_large(path, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 31)
    monkeypatch.setattr(pipelines, "_SIZE_CHECK_EVERY", 1)
    new_cache = pipelines.Pipelines._new_cache
    with mock.patch.object(pipelines.Pipelines, "_new_cache", autospec=True, side_effect=new_cache) as caches:
        make_a_pipeline_and_save()
    assert caches.call_count == 2
    assert path.stat().st_size == disk._DIGEST


def test_a_folder_that_cannot_be_written_costs_only_the_cache(path, monkeypatch):
    path.write_text("not a folder")  # permissions would not stop root
    monkeypatch.setenv("VKOPS_CACHE_DIR", str(path / "cache"))
    make_a_pipeline_and_save()
    assert path.read_text() == "not a folder"


@pytest.mark.posix("the password database")
def test_no_home_folder_costs_only_the_cache(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    for name in ("VKOPS_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    with mock.patch("pwd.getpwuid", side_effect=KeyError):  # as in a container run under an unknown user
        make_a_pipeline_and_save()
    assert not list(path.parent.iterdir())


def use_the_device():
    assert V.sum(torch.ones(3)).item() == 3


def test_a_process_saves_its_pipelines_in_the_cache_folder_at_exit(tmp_path):
    isolation.call(use_the_device, VKOPS_CACHE_DIR=tmp_path)
    assert disk.read(tmp_path / f"pipelines-{runtime.adapter().cache_id}.bin")


@pytest.mark.posix("symbolic links without privileges")
def test_only_our_own_files_are_listed_and_cleared(tmp_path):
    ours = {
        f"pipelines-{'a' * 16}.bin": "pipelines",
        f"pipelines-{'a' * 16}.bin.{'0' * 16}.draft": "draft",
        f"tuning-{'a' * 16}-{'b' * 16}.bin": "tuning",
    }
    others = ["notes.txt", "pipelines-mine.bin", "tuning.bin", f"pipelines-{'a' * 16}.bin.bak"]
    for name in (*ours, *others):
        (tmp_path / name).write_bytes(b"12345")
    (tmp_path / f"pipelines-{'c' * 16}.bin").mkdir()
    (tmp_path / f"pipelines-{'d' * 16}.bin").symlink_to(tmp_path / "notes.txt")
    listed = disk.entries(tmp_path)
    assert [(entry.path.name, entry.kind, entry.nbytes) for entry in listed] == [(*item, 5) for item in ours.items()]
    assert disk.clear(tmp_path) == listed
    assert disk.entries(tmp_path) == [] and len(list(tmp_path.iterdir())) == len(others) + 2
    assert disk.entries(tmp_path / "missing") == disk.clear(tmp_path / "notes.txt") == []
