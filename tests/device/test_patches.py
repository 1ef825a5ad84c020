"""Importing the package changes nothing for those who use the CPU or CUDA."""

import isolation
import torch
from device_checks import DEVICE
from torch._subclasses.fake_tensor import FakeTensorMode

# Prints what it sees of everything that backend/patches and the registration touch, before and after the import.
OBSERVE = """
import copy, hashlib, inspect, io, itertools, pickle, warnings
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
warnings.simplefilter("ignore")
devices = ["cpu"] + ["cuda"] * torch.cuda.is_available()

class Subclass(torch.Tensor):
    pass

def casts(x):
    with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
        return x @ x.t(), torch.is_autocast_enabled(), was_enabled("cpu")

was_enabled = torch.is_autocast_enabled

def observe():
    x = torch.arange(6.0).view(2, 3)
    kinds = [x.to(device) for device in devices] + [x.to("meta"), x.to_sparse(), x.to_mkldnn(), x.as_subclass(Subclass)]
    kinds += [torch.nn.Parameter(x), torch.quantize_per_tensor(x, 0.5, 0, torch.quint8)]
    with torch.inference_mode():
        kinds.append(x.clone())
    yield [repr(kind) for kind in kinds]
    yield [torch._has_compatible_shallow_copy_type(a, b) for a, b in itertools.product(kinds, repeat=2)]
    yield torch.accelerator.current_accelerator(), torch._C._get_privateuse1_backend_name()
    yield next(iter(torch.utils.data.DataLoader([1], pin_memory=True))).is_pinned()
    yield casts(x), inspect.signature(torch.autocast), type(copy.copy(torch.autocast("cpu")))
    torch.compiler.reset()
    yield torch.compile(casts, backend="eager", fullgraph=True)(x)
    yield "is_autocast_enabled" in torch.jit.script(torch.nn.MultiheadAttention(2, 1)).code
    yield x.clone().share_memory_().is_shared(), x.untyped_storage().new()
    for device in devices:
        yield pickle.loads(pickle.dumps(x.to(device))), torch.from_dlpack(x.to(device))
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.LocalResponseNorm(2), torch.nn.Linear(3, 1))
        weight, image = model[0].weight, torch.ones(1, 2, 3, 3, device=device)
        yield model.double().to(device).float()[0].weight is weight
        model(image).sum().backward()
        yield weight.grad, torch.jit.script(model)(image).tolist()
        yield torch.nn.functional.linear(x.to(device).to_sparse(), x.to(device))
        file = io.BytesIO()
        torch.save(x.to(device), file)
        yield hashlib.sha256(file.getvalue()).hexdigest(), torch.load(io.BytesIO(file.getvalue()))
        with FakeTensorMode():
            yield torch.empty(2, device=device) + 1

print(repr(repr(list(observe()))))
import torch_vkops
print(repr(repr(list(observe()))))
"""


def test_other_devices_behave_as_before_the_import():
    before, after = isolation.python("-c", OBSERVE).stdout.splitlines()
    assert after == before


def test_fake_tensors_on_vulkan_and_on_vulkan_0_mix():
    with FakeTensorMode():
        total = torch.empty(2, device=DEVICE.type) + torch.empty(2, device=DEVICE)
    assert total.device == DEVICE


def test_a_sparse_tensor_cannot_take_the_place_of_one_of_ours():
    x = torch.ones(2, 2)
    assert torch._has_compatible_shallow_copy_type(x, x.to(DEVICE))
    assert not torch._has_compatible_shallow_copy_type(x.to_sparse(), x.to(DEVICE))
