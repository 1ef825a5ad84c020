"""Cache files, and the pipeline cache that is kept in one."""

import isolation
import pytest
import torch

import torch_vkops.functional as V
from torch_vkops import runtime
from torch_vkops.kernels import catalogue
from torch_vkops.runtime import disk
from torch_vkops.runtime.adapters import Recipe
from torch_vkops.runtime.pipelines import Pipelines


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


def make_a_pipeline_and_save(path):
    context = runtime.context()
    pipelines = Pipelines(context._device, path, runtime.instance().raise_reports)
    shader = catalogue.shader("fill", context.limits)
    recipe = Recipe(shader.code, ((shader.interface.constants["THREADS"], 64),), 0)
    pipeline = pipelines.get(recipe)
    assert pipeline and pipelines.get(recipe) is pipeline
    pipelines.save()


def test_saved_pipelines_are_loaded_and_not_written_again(tmp_path):
    path = tmp_path / "pipelines.bin"
    make_a_pipeline_and_save(path)
    assert disk.read(path)
    inode = path.stat().st_ino
    make_a_pipeline_and_save(path)
    assert path.stat().st_ino == inode


def test_a_corrupt_pipeline_cache_is_replaced(tmp_path):
    path = tmp_path / "pipelines.bin"
    path.write_bytes(b"\xff" * 1000)
    make_a_pipeline_and_save(path)
    assert disk.read(path)


def test_a_folder_that_cannot_be_written_costs_only_the_cache(tmp_path):
    (tmp_path / "file").write_text("not a folder")  # permissions would not stop root
    make_a_pipeline_and_save(tmp_path / "file" / "pipelines.bin")
    assert (tmp_path / "file").read_text() == "not a folder"


def use_the_device():
    assert V.sum(torch.ones(3)).item() == 3


def test_a_process_saves_its_pipelines_in_the_cache_folder_at_exit(tmp_path):
    isolation.call(use_the_device, VKOPS_CACHE_DIR=tmp_path)
    assert disk.read(tmp_path / f"pipelines-{runtime.adapter().cache_id}.bin")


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
