"""Modules on the device, deep copies, and `torch.save`."""

import copy
import io
import pickle

import isolation
import pytest
import torch
import torch.nn.functional as F
from checkpoints import RELEASED, WEIGHT, check_checkpoint, checkpoint, saved, tied_model
from device_checks import CASTABLE, DEVICE, assert_same_bits, noise
from torch.package import PackageExporter, PackageImporter

import torch_vkops.functional as V


@torch.no_grad()
def test_moving_a_module_keeps_its_parameters_and_their_ties():
    model, x = tied_model(), torch.randn(3, 4)
    weight, expected = model[0].weight, model(x)
    model.to(DEVICE)
    assert model[0].weight is model[1].weight is weight
    assert weight.device == model.steps.device == DEVICE
    torch.testing.assert_close(model(x.to(DEVICE)).cpu(), expected)
    assert model.half()[1].weight is weight and weight.dtype == torch.float16
    assert model.cpu()[1].weight is weight and weight.is_cpu
    assert (weight + 1).is_cpu


@torch.no_grad()
def test_loading_a_state_dict_changes_what_a_convolution_computes():
    convolution, other = (torch.nn.Conv2d(4, 4, 3, groups=4) for _ in range(2))
    x = torch.randn(1, 4, 5, 5)
    convolution.to(DEVICE)(x.to(DEVICE))
    convolution.load_state_dict(other.state_dict())
    torch.testing.assert_close(convolution(x.to(DEVICE)).cpu(), other(x))


def test_a_deep_copy_is_independent_and_keeps_sharing():
    original = checkpoint(DEVICE)
    duplicate = copy.deepcopy(original)
    original["base"].zero_()
    check_checkpoint(duplicate, DEVICE)


def test_a_deep_copy_of_a_module_keeps_ties():
    model = tied_model().to(DEVICE)
    duplicate = copy.deepcopy(model)
    assert duplicate[0].weight is duplicate[1].weight is not model[0].weight
    assert torch.equal(duplicate[0].weight.cpu(), model[0].weight.cpu())


def test_save_and_load():
    check_checkpoint(torch.load(saved(checkpoint(DEVICE))), DEVICE)
    check_checkpoint(torch.load(saved(checkpoint(DEVICE)), map_location="cpu"), "cpu")
    check_checkpoint(torch.load(saved(checkpoint("cpu")), map_location=DEVICE), DEVICE)


def test_every_dtype_and_an_empty_tensor_are_saved():
    tensors = [noise((5,), dtype) for dtype in [*CASTABLE, torch.float64, torch.complex64]] + [torch.empty(0, 2)]
    for actual, expected in zip(torch.load(saved([x.to(DEVICE) for x in tensors])), tensors, strict=True):
        assert actual.device == DEVICE
        assert_same_bits(actual, expected)


def test_loading_onto_a_second_device_is_refused():
    with pytest.raises(RuntimeError, match="VKOPS_DEVICE"):
        torch.load(saved(torch.ones(2)), map_location="vulkan:1")


def test_a_released_checkpoint_opens_and_its_packed_weight_works():
    loaded = torch.load(RELEASED)
    check_checkpoint(loaded, DEVICE)
    x = torch.randn(1, 6, 5, 5)
    torch.testing.assert_close(V.depthwise_conv2d(x.to(DEVICE), loaded["packed"]).cpu(), F.conv2d(x, WEIGHT, groups=6))


def test_a_checkpoint_opens_without_this_package(tmp_path):
    torch.save(checkpoint(DEVICE), tmp_path / "new.pt")
    script = (
        "import sys; sys.modules['torch_vkops'] = None; import torch\n"
        "for path in sys.argv[1:]: print(torch.load(path, map_location='cpu')['view'].tolist())"
    )
    output = isolation.python("-c", script, tmp_path / "new.pt", RELEASED).stdout
    assert output.splitlines() == [str(checkpoint("cpu")["view"].tolist())] * 2


def test_plain_pickle_keeps_values_and_ties():
    model = tied_model().to(DEVICE)
    duplicate = pickle.loads(pickle.dumps(model))
    assert duplicate[0].weight is duplicate[1].weight
    assert duplicate[0].weight.device == DEVICE
    torch.testing.assert_close(duplicate.cpu().state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


def test_a_pickle_holds_no_address():
    first, second = (torch.arange(6.0).to(DEVICE)[1::2] for _ in range(2))
    assert pickle.dumps(first) == pickle.dumps(second)


def test_the_checkpoint_format_from_before_torch_1_6():
    for device in ("cpu", DEVICE):
        file = saved(checkpoint(device), _use_new_zipfile_serialization=False)
        check_checkpoint(torch.load(file, map_location=DEVICE), DEVICE)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_crosses_devices(assign):
    source, target = tied_model().to(DEVICE), tied_model()
    target.load_state_dict(source.state_dict(), assign=assign)
    assert target[0].weight.device == (DEVICE if assign else torch.device("cpu"))
    torch.testing.assert_close(target.cpu().state_dict(), source.cpu().state_dict())


def test_inference_tensors_are_copied_and_saved():
    with torch.inference_mode():
        original = checkpoint(DEVICE)
        check_checkpoint(copy.deepcopy(original), DEVICE)
    check_checkpoint(torch.load(saved(original)), DEVICE)


def test_a_released_pickle_opens():
    """The file is `pickle.dumps(checkpoint(DEVICE))`. Every later version must open it, so never write it again."""
    loaded = pickle.loads(RELEASED.with_name("pickle-0.1.0.pkl").read_bytes())
    assert {tensor.device for tensor in loaded.values()} == {DEVICE}
    torch.testing.assert_close(loaded, checkpoint("cpu"), rtol=0, atol=0, check_device=False)


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_torch_package():
    x, file = torch.arange(4.0).to(DEVICE), io.BytesIO()
    with PackageExporter(file) as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "tensors", [x, x[2:]])
    file.seek(0)
    whole, part = PackageImporter(file).load_pickle("model", "tensors")
    assert whole.device == DEVICE and part.add_(1).tolist() == [3, 4] and whole.tolist() == [0, 1, 3, 4]


@pytest.mark.skipif(DEVICE.type != "vulkan", reason="TorchScript knows PrivateUse1")
def test_a_scripted_model_is_saved_and_loaded(tmp_path):
    model, x, path = torch.nn.Linear(3, 2).to(DEVICE), torch.ones(3).to(DEVICE), tmp_path / "model.pt"
    model.weight.data = model.weight.data.t().contiguous().t()
    torch.jit.save(torch.jit.script(model), path)
    for file in (path, io.BytesIO(path.read_bytes())):
        assert torch.jit.load(file)(x).equal(model(x))
    torch.testing.assert_close(torch.jit.load(path, map_location="cpu").to(DEVICE)(x).cpu(), model(x).cpu())


with_a_constant = torch.jit.trace(lambda x, offsets=torch.arange(3.0): x + offsets, torch.ones(3))  # noqa: B008


class WithAttributes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift, self.scales = torch.nn.Linear(3, 3), torch.randn(3), [torch.randn(3)]
        self.tied, self.part = self.layer.weight, self.shift[1:]

    def forward(self, x):
        return with_a_constant(self.layer(x) + self.shift) * self.scales[0] @ self.tied


@pytest.mark.parametrize("script", ["script", "trace", "freeze"])
def test_torchscript_loads_onto_the_device_with_its_attributes_and_constants(script, tmp_path):
    model, x, path = WithAttributes().eval(), torch.randn(2, 3), tmp_path / "model.pt"
    scripted = torch.jit.trace(model, x) if script == "trace" else torch.jit.script(model)
    torch.jit.save(torch.jit.freeze(scripted) if script == "freeze" else scripted, path, {"note": "kept"})
    extra = {"note": ""}
    loaded = torch.jit.load(path, map_location=DEVICE.type, _extra_files=extra)
    with torch.no_grad():
        for _ in range(3):  # the executor optimises the graph after two calls
            torch.testing.assert_close(loaded(x.to(DEVICE)).cpu(), model(x))
    assert extra == {"note": b"kept"}
    assert script == "freeze" or (loaded.tied is loaded.layer.weight and loaded.tied.requires_grad)
    if script == "script":
        loaded.part.zero_()
        assert loaded.shift.tolist() == [model.shift[0], 0, 0]


@pytest.mark.skipif(DEVICE.type != "vulkan", reason="TorchScript knows PrivateUse1")
def test_torchscript_with_tensors_on_two_devices_needs_a_location(tmp_path):
    torch.jit.save(torch.jit.script(WithAttributes().to(DEVICE)), path := tmp_path / "model.pt")
    with pytest.raises(RuntimeError, match=r"both the CPU and a GPU.*map_location"):
        torch.jit.load(path)
