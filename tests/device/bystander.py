"""What someone sees who uses torch on the CPU or CUDA. This file does not import torch_vkops until it is told to."""

import copy
import functools
import gc
import hashlib
import inspect
import io
import itertools
import json
import logging
import os
import pickle
import random
import signal
import sys
import traceback
import warnings

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

DEVICES = ["cpu"] + ["cuda"] * torch.cuda.is_available()
OBSERVATIONS = {}


def observation(function):
    """`function` yields what it sees. If it takes a device, it is run on each."""
    if inspect.signature(function).parameters:
        OBSERVATIONS.update({f"{function.__name__}-{name}": functools.partial(function, name) for name in DEVICES})
    else:
        OBSERVATIONS[function.__name__] = function


class Subclass(torch.Tensor):
    pass


def network(device):
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.LocalResponseNorm(2), nn.LayerNorm(3), nn.Linear(3, 2)
    return nn.Sequential(*layers).to(device), torch.randn(2, 2, 3, 3).to(device)


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error), str(error).partition(". ")[0]  # the rest may list the back ends that have a kernel


@observation
def backward_in_a_forked_child():
    """torch itself refuses this beside CUDA, and in some builds once Dynamo has run, so it comes first."""

    def backward():
        torch.ones(2, requires_grad=True).sum().backward()

    backward()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(attempt(backward) is not None)
    yield os.waitpid(child, 0)[1]


@observation
def kinds_of_tensor():
    x = torch.arange(6.0).view(2, 3)
    kinds = [x.to(device) for device in DEVICES] + [x.to("meta"), x.to_sparse(), x.to_mkldnn(), x.as_subclass(Subclass)]
    kinds += [nn.Parameter(x), torch.quantize_per_tensor(x, 0.5, 0, torch.quint8)]
    with torch.inference_mode():
        kinds.append(x.clone())
    yield kinds
    yield [torch._has_compatible_shallow_copy_type(a, b) for a, b in itertools.product(kinds, repeat=2)]


@observation
def sparse_quantized_and_mkldnn(device):
    """These share an autograd key with our device, so they pass through the composites that we take over."""
    weight, ones = torch.arange(16.0, device=device).view(4, 4), torch.ones(4, device=device)
    functions = [
        lambda x: F.linear(x, weight, ones),
        lambda x: F.linear(weight, x),
        lambda x: F.conv2d(x, weight.view(4, 4, 1, 1)),
        lambda x: F.batch_norm(x, ones, ones, ones, ones),
        lambda x: F.layer_norm(x, [4], ones, ones),
        lambda x: F.group_norm(x, 2),
        lambda x: F.max_pool1d(x, 2),
        lambda x: F.max_pool2d(x, 2, ceil_mode=True),
        lambda x: F.adaptive_avg_pool2d(x, 1),
        lambda x: F.interpolate(x, scale_factor=1.5),
        lambda x: F.interpolate(x, size=5, mode="bilinear"),
        lambda x: F.pad(x, (1, 1, 1, 1), "circular"),
        lambda x: x.softmax(1, dtype=torch.float64),
        lambda x: torch.where(ones > 0, x, 2),
        torch.isfinite,
    ]
    conversions = [torch.Tensor.to_sparse, lambda x: x.to_sparse().requires_grad_(), torch.Tensor.to_sparse_csr]
    shapes = [(4, 4)]
    if device == "cpu":
        shapes += [(1, 4, 4, 4)]
        conversions += [torch.Tensor.to_mkldnn, lambda x: x.to_mkldnn().requires_grad_()]
        conversions += [lambda x: torch.quantize_per_tensor(x, 0.1, 64, torch.quint8)]
    for convert, shape in itertools.product(conversions, shapes):
        x = convert(torch.randint(1, 5, shape, device=device).float())
        for function in functions:
            yield (result := attempt(function, x))
            if getattr(result, "requires_grad", False):
                yield attempt(torch.autograd.grad, result.to_dense().sum(), x)
        for function in functions:
            with torch.inference_mode():
                yield attempt(function, x.detach())


@observation
def dispatch_tables():
    """A kernel of ours for a composite operator would make torch refuse it for all who share our autograd key."""
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    yield [name for name in names if "ambiguous" in torch._C._dispatch_dump_table(name)]


@observation
def training(device):
    for optimizer_type, options in [(torch.optim.SGD, {"foreach": True}), (torch.optim.AdamW, {"fused": True})]:
        model, x = network(device)
        weight = model[0].weight
        yield model.double().to(device).float()[0].weight is weight
        optimizer = optimizer_type(model.parameters(), lr=0.01, **options)
        for _ in range(3):
            optimizer.zero_grad()
            checkpoint(model, F.dropout(x), use_reentrant=False).square().mean().backward()
            optimizer.step()
        yield model[4].state_dict()
    yield torch.func.vmap(torch.func.grad(lambda x: F.local_response_norm(x, 2).sum()))(x[None])


@observation
def accelerator_and_pinned_memory():
    yield torch.accelerator.current_accelerator(), torch.accelerator.is_available(), torch.accelerator.device_count()
    yield torch._C._get_privateuse1_backend_name(), torch.get_default_device(), torch.get_device_module().__name__
    yield torch.cuda.is_available() and torch.ones(2).pin_memory().is_pinned()
    for workers in (0, 1):
        loader = torch.utils.data.DataLoader([1, 2, 3], shuffle=True, pin_memory=True, num_workers=workers)
        yield [(batch, batch.is_pinned()) for batch in loader]


_was_enabled = torch.is_autocast_enabled


def casts(x):
    with torch.autocast("cpu", enabled=not torch.is_autocast_enabled("cpu")):
        return x @ x.t(), torch.is_autocast_enabled(), _was_enabled("cpu")


def scripted_cast(x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return torch.mm(x, x)


@observation
def autocast(device):
    model, x = network(device)
    with torch.autocast(device):
        yield model(x), torch.is_autocast_enabled(device)
    yield casts(x[0, 0]), torch.compile(casts, backend="eager", fullgraph=True)(x[0, 0])
    yield inspect.signature(torch.autocast), type(copy.copy(torch.autocast(device)))
    yield torch.cpu.amp.autocast(False)._enabled, attempt(torch.autocast)


@observation
def generators_and_legacy_methods(device):
    generator, x = torch.Generator(device).manual_seed(1), torch.ones(2, device=device)
    yield type(generator), torch.Generator.__doc__, pickle.dumps(generator)[:80], attempt(torch.Generator, "abacus")
    yield x.type(), x.type(torch.int8), x.type("torch.LongTensor"), x.new([1]), attempt(x.type, "abacus")

    def legacy(x):
        return x.type(torch.half).type(x.type()) + x.new(2).zero_() + x.new([1, 2])

    yield [torch.compile(legacy, backend="eager", fullgraph=True)(y) for y in (x, x.as_subclass(Subclass))]
    yield pickle.loads(pickle.dumps(torch.Tensor.type))(x), pickle.loads(pickle.dumps(torch.get_autocast_dtype))("cpu")


@observation
def torchscript(device):
    model, x = network(device)
    yield torch.jit.script(model)(x).tolist(), torch.jit.trace(model.eval(), x)(x).tolist()
    yield "is_autocast_enabled" in torch.jit.script(nn.MultiheadAttention(2, 1)).code
    yield torch.jit.script(scripted_cast).code


@observation
def export(device):
    model, x = network(device)
    program = torch.export.export(model.eval(), (x,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    yield program.graph_module.code, program.run_decompositions().graph_module.code
    yield torch.fx.symbolic_trace(lambda x: F.local_response_norm(x, 2)).code
    with torch._subclasses.FakeTensorMode():
        yield torch.empty(2, device=device) + 1, torch.empty(2, device=device).new_tensor([1])


@observation
def dynamo():
    """The graphs that it makes of code which reaches our patches, as after a graph break."""
    graphs = []

    def work(x, sparse):
        y = F.local_response_norm(x + 1, 2)
        torch._dynamo.graph_break()
        y.data = y.double()
        torch.compiler.disable(lambda: None)()
        return repr(y), copy.deepcopy(y), pickle.dumps(y) and torch.from_dlpack(y), F.linear(sparse, x[0])

    x = torch.randn(1, 2, 2)
    yield torch.compile(work, backend=lambda graph, _: graphs.append(graph.code) or graph)(x, x[0].to_sparse())
    yield graphs


@observation
def inductor(device):
    """On the CPU it writes its code and stops, as the C++ compiler would take half a minute."""
    from torch._inductor import config, utils

    model, x = network(device)
    compiled = torch.compile(model[2:].eval(), fullgraph=True)
    with torch.no_grad(), config.patch({"force_disable_caches": True, "compile_threads": 1, "cpp.vec_isa_ok": False}):
        if device == "cpu":
            yield [line for line in utils.get_code(compiled, x)[0].splitlines() if "tmp" in line and "=" in line]
        else:
            yield torch.allclose(compiled(x), model[2:](x), rtol=1e-2, atol=1e-2)


@observation
def saving_and_sharing(device):
    x, file = torch.randn(2, 3, device=device), io.BytesIO()
    torch.save(x, file)
    yield hashlib.sha256(file.getvalue()).hexdigest(), torch.load(io.BytesIO(file.getvalue()))
    yield pickle.loads(pickle.dumps(x)), copy.deepcopy(x), torch.from_dlpack(x)
    yield x.cpu().clone().share_memory_().is_shared(), x.untyped_storage().new()


def observe(names):
    """For each name a list of what was seen, or a traceback."""
    seen = {}
    torch.backends.cudnn.deterministic = True
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                seen[name] = [repr(value) for value in OBSERVATIONS[name]()]
            except Exception:
                seen[name] = traceback.format_exc()
    return seen


def process_state():
    finders = [finder for finder in sys.meta_path if "torch_vkops" not in repr(finder)]  # ours only waits for imports
    return {
        "environment": dict(os.environ),
        "warning filters": repr(warnings.filters),
        "signal handlers": {int(number): repr(signal.getsignal(number)) for number in signal.valid_signals()},
        "hooks": repr((sys.excepthook, finders, sys.path, warnings.formatwarning, logging.root.handlers)),
        "interpreter": (gc.isenabled(), gc.get_threshold(), sys.getswitchinterval(), sys.getrecursionlimit()),
        "random numbers": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "torch": (torch.get_num_threads(), str(torch.get_default_dtype()), torch.is_grad_enabled()),
        "CUDA is initialized": torch.cuda.is_initialized(),
        "denormals": (torch.tensor(1e-40) * 2).item(),
    }


def use_the_device(device):
    x = torch.ones(1, 2, 4, 4, device=device, requires_grad=True)
    F.conv2d(x, torch.ones(2, 2, 3, 3).to(device)).relu().sum().backward()
    assert x.grad.max().item() == 8


def import_last():
    """Dynamo and others make tables of torch's functions when they are imported, so the order matters."""
    without = observe(OBSERVATIONS)
    import torch_vkops

    again = observe(name for name in OBSERVATIONS if not name.startswith(("backward_in", "inductor", "export")))
    use_the_device(torch_vkops.device())  # with an autograd engine that started without it
    print(json.dumps({"without": without, "imported last": again}))


def import_first():
    states = [process_state()]
    import torch_vkops

    states.append(process_state())
    use_the_device(torch_vkops.device())
    states.append(process_state())
    print(json.dumps({"states": states, "imported first and used": observe(OBSERVATIONS)}))
