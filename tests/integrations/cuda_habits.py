"""What programs written for CUDA do. `test_replace_cuda.py` runs these after `replace_cuda`, which cannot be undone."""

import io
import json
import os
import pickle
import threading
import traceback
import zipfile
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import torch_vkops

DEVICE = torch_vkops.device()
HABITS = {}
MADE_EARLIER = torch.device("cuda", 0)


def habit(function):
    HABITS[function.__name__] = function


@habit
def devices_by_every_name():
    for name in ("cuda", "cuda:0", 0, torch.device("cuda"), torch.device("cuda", 0), torch.device(0), MADE_EARLIER):
        x = torch.ones(2).to(name)
        made = [x, torch.ones(2).cuda(name), torch.ones(2).to(device=name, dtype=torch.half, non_blocking=True)]
        made += [torch.zeros(2, device=name), torch.tensor([1], device=name), torch.as_tensor([1], device=name)]
        made += [torch.randn(2, device=name), torch.arange(2, device=name), torch.eye(2, device=name)]
        made += [torch.zeros_like(x.cpu(), device=name), x.cpu().new_ones(1, device=name), torch.Generator(name)]
        made += [nn.Linear(1, 1, device=name).weight, nn.Linear(1, 1).to(name).bias, nn.Linear(1, 1).cuda(name).bias]
        assert {item.device for item in made} == {DEVICE}
        assert x.to(name) is x and x.cuda() is x and x.is_cuda and not x.cpu().is_cuda
    assert torch.device(type="cuda", index=0) == DEVICE == pickle.loads(pickle.dumps(MADE_EARLIER))
    assert torch.ones(2, device="cpu").to(torch.device("meta")).device.type == "meta"


@habit
def other_threads():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(torch.ones(1, device="cuda").device))
    thread.start()
    thread.join()
    assert seen == [DEVICE]


@habit
def a_second_device_is_refused_unless_it_is_the_rank():
    with pytest.raises(RuntimeError, match="a process has one Vulkan device"):
        torch.ones(1).to("cuda:1")
    with mock.patch.dict(os.environ, LOCAL_RANK="1"):
        torch.cuda.set_device(1)
        assert torch.ones(1).to("cuda:1").device == torch.device("cuda", 1) == DEVICE


@habit
def default_devices():
    with torch.device("cuda"):
        assert torch.ones(1).device == nn.Linear(1, 1).weight.device == DEVICE
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert torch.ones(1).device == DEVICE
    torch.set_default_tensor_type(torch.FloatTensor)
    assert torch.ones(1).is_cpu


@habit
def tensor_types():
    x = torch.cuda.FloatTensor([1, 2])
    assert (x.device, x.tolist(), x.type()) == (DEVICE, [1, 2], "torch.cuda.FloatTensor")
    assert isinstance(x, torch.cuda.FloatTensor) and not isinstance(x.cpu(), torch.cuda.FloatTensor)
    assert torch.cuda.LongTensor(2, 3).shape == (2, 3)
    for kind in (torch.cuda.HalfTensor, "torch.cuda.HalfTensor"):
        assert torch.ones(1).type(kind).type() == "torch.cuda.HalfTensor"


@habit
def the_cuda_module():
    assert torch.cuda.is_available() and (torch.cuda.device_count(), torch.cuda.current_device()) == (1, 0)
    assert torch.cuda.get_device_name(0) == torch.cuda.get_device_properties("cuda").name
    assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory
    torch.cuda.reset_peak_memory_stats()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device("cuda:0"), torch.cuda.stream(torch.cuda.Stream("cuda")), torch.cuda.nvtx.range("work"):
        start.record()
        x = torch.ones(1 << 18, device="cuda")
        end.record(torch.cuda.current_stream())
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    assert start.elapsed_time(end) >= 0 and torch.cuda.max_memory_allocated("cuda") >= x.nbytes
    assert "allocated" in torch.cuda.memory_summary()
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="-1"):
        assert not torch.cuda.is_available()


@habit
def the_accelerator_module():
    device = torch.accelerator.current_accelerator(check_available=True)
    assert torch.accelerator.is_available() and torch.ones(1, device=device).device == DEVICE
    assert torch.Stream().device == torch.accelerator.current_stream().device == DEVICE
    assert torch.Event().device.type == DEVICE.type
    with torch.accelerator.device_index(0):
        torch.accelerator.synchronize()
    assert torch.accelerator.memory_allocated() == torch.vulkan.memory_allocated()
    assert torch.get_device_module("cuda").get_device_name() == torch.cuda.get_device_name()


@habit
def seeds():
    torch.cuda.manual_seed_all(1)
    expected = torch.randn(3, generator=torch.Generator().manual_seed(1))
    torch.cuda.set_rng_state(torch.zeros(16, dtype=torch.uint8))  # as CUDA saves it
    with torch.random.fork_rng():
        assert torch.randn(3, device="cuda").cpu().equal(expected)
    assert torch.randn(3, device="cuda").cpu().equal(expected)
    assert torch.randn(3, device=0, generator=torch.Generator(device="cuda").manual_seed(1)).cpu().equal(expected)


@habit
def autocast():
    x = torch.ones(2, 2).cuda()
    for block in (torch.autocast("cuda"), torch.cuda.amp.autocast(), torch.amp.autocast("cuda", torch.bfloat16)):
        with block:
            assert torch.is_autocast_enabled() and (x @ x).dtype == torch.get_autocast_gpu_dtype() != torch.float32
    assert (x @ x).dtype == torch.float32


class Square(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
    def forward(context, x):
        return x * x


@habit
def a_function_that_leaves_autocast():
    with torch.autocast("cuda"):
        assert Square.apply(torch.tensor([300.0]).half().cuda()).item() == 90_000


@habit
def lazy_modules():
    assert nn.LazyLinear(2).to("cuda").cuda()(torch.ones(3, device=np.int64(0))).device == DEVICE


@habit
def banners_and_profiles():
    assert torch.backends.cudnn.version() is None and isinstance(torch.cuda.current_stream(), torch.cuda.Stream)
    activities = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[activities.CPU, activities.CUDA]) as profile:
        torch.ones(2).cuda().neg()
    assert "aten::neg" in profile.key_averages().table()


def _from_cuda(save):
    """Returns a file like one that `save` writes on a CUDA machine."""
    with io.BytesIO() as ours, zipfile.ZipFile(file := io.BytesIO(), "w") as changed:
        save(ours)
        archive = zipfile.ZipFile(ours)
        for name in archive.namelist():
            changed.writestr(name, archive.read(name).replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:3"))
    return io.BytesIO(file.getvalue())


@habit
def checkpoints():
    x, layer, file = torch.arange(3.0), nn.Linear(3, 1), io.BytesIO()
    torch.save(x, file)
    loaded = [torch.load(io.BytesIO(file.getvalue()), to) for to in ("cuda", "cuda:0", MADE_EARLIER, {"cpu": "cuda"})]
    loaded.append(torch.load(io.BytesIO(file.getvalue()), lambda storage, location: storage.cuda(0)))
    loaded.append(torch.load(_from_cuda(lambda file: torch.save(x, file))))
    assert all(item.device == DEVICE and item.cpu().equal(x) for item in loaded)
    for location in (None, "cuda"):
        scripted = torch.jit.load(_from_cuda(lambda file: torch.jit.save(torch.jit.script(layer), file)), location)
        torch.testing.assert_close(scripted(x.cuda()).cpu(), layer(x))


@habit
def pinned_loaders():
    for workers in (0, 1):
        loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True, num_workers=workers)
        assert [batch.cuda(non_blocking=True).tolist() for batch in loader] == [[0, 1], [2, 3]]
    assert torch.zeros(2, pin_memory=True).pin_memory().tolist() == [0, 0]


@habit
def data_parallel():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    expected = layer(x)
    with torch.no_grad():
        torch.testing.assert_close(nn.DataParallel(layer).cuda()(x).cpu(), expected)


@habit
def a_training_step():
    layer, scaler = nn.Linear(2, 1, bias=False).cuda(), torch.amp.GradScaler("cuda", init_scale=4)
    before, optimizer = layer.weight.detach().cpu(), torch.optim.SGD(layer.parameters(), lr=1, fused=True)
    with mock.patch.dict(os.environ, VKOPS_FALLBACK="allow"):
        with torch.autocast("cuda"):
            loss = layer(torch.ones(1, 2).cuda()).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(layer.weight.cpu(), before - 1)


class HardCoded(nn.Module):
    def forward(self, x):
        with torch.autocast("cuda"):
            y = x @ torch.eye(2, device="cuda") + torch.ones(2).cuda() + torch.tensor([1.0, 2.0]).to("cuda:0")
        return y + torch.zeros(2, device=torch.device("cuda")) if x.is_cuda and torch.cuda.is_available() else x


@habit
def compiling():
    model, x = HardCoded(), torch.ones(2, 2).cuda()
    with torch.no_grad():
        for compiled in (torch.compile(model, fullgraph=True, mode="reduce-overhead"), torch_vkops.compile(model, x)):
            assert compiled(x).tolist() == model(x).tolist() == [[3, 4], [3, 4]]


def _zeros(x):
    return x + torch.zeros(2)


@habit
def torchscript():
    assert torch.jit.script(_zeros)(torch.ones(2)).tolist() == [1, 1]


@habit
def what_only_cuda_can_do_is_refused():
    from torch.utils import cpp_extension

    for work in (
        torch.cuda.CUDAGraph,
        torch.cuda.current_blas_handle,
        lambda: torch.distributed.init_process_group("nccl"),
        lambda: cpp_extension.include_paths("cuda"),
        lambda: torch._C._VariableFunctions.ones(1, device="cuda"),
    ):
        with pytest.raises(RuntimeError, match="needs CUDA itself"):
            work()
    assert not hasattr(torch.ones(1).cuda(), "__cuda_array_interface__")
    with torch.library._scoped_library("extension", "DEF") as library:
        library.define("fused(Tensor x) -> Tensor")
        library.impl("fused", torch.clone, "CUDA")
        with pytest.raises(NotImplementedError, match="extension::fused has a kernel only for CUDA"):
            torch.ops.extension.fused(torch.ones(1).cuda())


def report():
    """Prints the traceback of each habit, or None if it passes."""
    torch_vkops.replace_cuda()
    torch_vkops.replace_cuda()
    results = dict.fromkeys(HABITS)
    for name, function in HABITS.items():
        try:
            function()
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc()
    print(json.dumps(results))
