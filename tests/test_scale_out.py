"""torchrun and torch.distributed, on loopback and offline, and examples/classify_folder.py."""

import os
import runpy
import sys

import isolation
import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import DEVICE
from torch.distributed import _functional_collectives

Image, transformers = pytest.importorskip("PIL.Image"), pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the loopback interface is named as on Linux")

EXAMPLE = isolation.TESTS.parent / "examples" / "classify_folder.py"
UNREADABLE = ["bomb.png", "dangling.png", "empty.png", "large.png", "pipe.png", "text.jpg", "truncated.jpg"]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLE))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a tiny ResNet, whose weights are large enough for images to differ in their probabilities."""
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", num_labels=5)
    network = transformers.ResNetForImageClassification(config)
    torch.nn.init.normal_(network.classifier[1].weight)
    network.save_pretrained(folder)
    processor = '{"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 32}}'
    (folder / "preprocessor_config.json").write_text(processor)
    return folder


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """A folder, and how each readable image in it looks."""
    folder, generator, looks = tmp_path_factory.mktemp("images"), np.random.default_rng(0), {}

    def noise(name, height=40, width=50, channels=3):
        values = generator.integers(0, 256, (height, width, channels)) * np.linspace(0, 1, width)[:, None]
        looks[name] = np.broadcast_to(values.astype(np.uint8), (height, width, 3)).copy()
        return looks[name]

    (folder / "sub").mkdir()
    Image.fromarray(noise("sub/a b.png")).save(folder / "sub/a b.png")
    Image.fromarray(noise("grey.png", channels=1)[..., 0]).save(folder / "grey.png")
    Image.fromarray(noise("grey16.png", channels=1)[..., 0].astype(np.uint16) * 257).save(folder / "grey16.png")
    alpha = np.full((40, 50), 255, np.uint8)
    alpha[:20] = 0
    Image.fromarray(np.dstack([noise("rgba.png"), alpha])).save(folder / "rgba.png")
    looks["rgba.png"][:20] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation: turn clockwise to view
    Image.fromarray(np.rot90(noise("turned.png"))).save(folder / "turned.png", exif=exif)
    Image.fromarray(noise("strip.png", 3, 20_000)).save(folder / "strip.png")
    looks["strip.png"] = looks["strip.png"][:, 9976:10024]

    Image.fromarray(looks["turned.png"]).save(folder / "truncated.jpg")
    os.truncate(folder / "truncated.jpg", (folder / "truncated.jpg").stat().st_size - 200)
    Image.new("1", (10_000, 10_000)).save(folder / "large.png")  # Pillow only warns of this one
    Image.new("1", (14_000, 14_000)).save(folder / "bomb.png")
    (folder / "empty.png").touch()
    (folder / "text.jpg").write_text("not an image")
    (folder / "dangling.png").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.png")
    (folder / ".hidden").touch()
    return folder, looks


def assert_classified_as_on_the_cpu(out, err, model, looks):
    rows = [line.split("\t") for line in out.splitlines() if "\t" in line]  # gloo may print too
    assert [name for name, _, _ in rows] == sorted(looks)
    processor = transformers.AutoImageProcessor.from_pretrained(model)
    network = transformers.AutoModelForImageClassification.from_pretrained(model).eval()
    for name, probability, label in rows:
        expected = network(**processor(Image.fromarray(looks[name]), return_tensors="pt")).logits[0].softmax(0)
        assert label == f"LABEL_{expected.argmax()}"
        assert float(probability) == pytest.approx(expected.max().item(), abs=2e-4)
    assert [line.split()[1].rstrip(":") for line in err.splitlines() if line.startswith("skipped ")] == UNREADABLE
    assert err.count(f"{len(looks)} classified, {len(UNREADABLE)} skipped") == 1


def test_two_processes_share_a_folder(model, images):
    folder, looks = images
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    arguments = [*torchrun.split(), "--local-addr", "127.0.0.1", EXAMPLE, folder, "--model", model]
    done = isolation.python(*arguments, GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE=1)
    assert_classified_as_on_the_cpu(done.stdout, done.stderr, model, looks)


def test_one_process_needs_no_torchrun(example, model, images, capsys, monkeypatch):
    folder, looks = images
    monkeypatch.setitem(example["main"].__globals__, "BATCH", 3)  # the first batch has no readable image
    example["main"]([str(folder), "--model", str(model)])
    assert_classified_as_on_the_cpu(*capsys.readouterr(), model, looks)


def test_images_are_read_as_a_viewer_shows_them(example, images):
    folder, looks = images
    for name, look in looks.items():
        np.testing.assert_array_equal(example["read"](folder / name), look, err_msg=name)


def test_a_folder_with_nothing_to_classify(example, model, tmp_path, capsys):
    example["main"]([str(tmp_path), "--model", str(model)])
    assert capsys.readouterr() == ("", "0 classified, 0 skipped\n")
    with pytest.raises(SystemExit):
        example["main"]([str(tmp_path / "missing")])
    assert "is not a folder" in capsys.readouterr().err


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_collectives_refuse_our_tensors(process_group, monkeypatch):
    """As fallbacks they would fill a copy on the host, later, and leave the tensor as it was."""
    monkeypatch.setenv("VKOPS_FALLBACK", "allow")
    x = torch.ones(4, device=DEVICE)
    refusal = (
        r"torch.distributed cannot .* tensor\.cpu\(\)|No backend .* privateuseone"  # torch's, on the PrivateUse1 device
    )
    for collective in (
        lambda: dist.all_reduce(x),
        lambda: dist.broadcast(x, 0),
        lambda: dist.all_gather([torch.empty_like(x)], x),
        lambda: dist.irecv(x, 0),
        lambda: _functional_collectives.all_reduce(x, "sum", process_group),
    ):
        with pytest.raises(RuntimeError, match=refusal):
            collective()
    gathered = [None]
    dist.all_gather_object(gathered, x)
    dist.barrier()
    assert gathered[0].device == DEVICE and gathered[0].tolist() == [1] * 4
