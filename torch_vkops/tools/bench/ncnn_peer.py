"""Converts a CNN to ncnn's format and times it on Vulkan, with the folding and fusion of ncnn's own converter."""

import importlib
import operator
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.fx.experimental.optimization import fuse
from torch.fx.passes.shape_prop import ShapeProp

from torch_vkops import runtime
from torch_vkops.tools.bench import measure, sides
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.workers import Outcome, Turn

# In ncnn's text format a layer's parameters are numbered. Parameter n is written as -23300 - n if it is an array.
_FUSED = {nn.ReLU: "9=1", nn.ReLU6: "9=3 -23310=2,0.0,6.0"}
_MAGIC = "7767517"
_FP32_TAG = bytes(4)


def _layer(layer: Any) -> tuple[str, str]:
    """Returns the ncnn layer type and parameter text for a module or function."""
    match layer:
        case nn.Conv2d(kernel_size=(size, _), stride=(stride, _), padding=(padding, _)):
            text = f"0={layer.out_channels} 1={size} 3={stride} 4={padding} 5=1 6={layer.weight.numel()}"
            return ("ConvolutionDepthWise", f"{text} 7={layer.groups}") if layer.groups > 1 else ("Convolution", text)
        case nn.Linear():
            return "InnerProduct", f"0={layer.out_features} 1=1 2={layer.weight.numel()}"
        case nn.LocalResponseNorm():
            return "LRN", f"0=0 1={layer.size} 2={layer.alpha:e} 3={layer.beta:e} 4={layer.k:e}"
        case nn.MaxPool2d():
            return "Pooling", f"0=0 1={layer.kernel_size} 2={layer.stride} 3={layer.padding} 5=1"
        case nn.AdaptiveAvgPool2d(output_size=1):
            return "Pooling", "0=1 4=1"
        case nn.Flatten():
            return "Flatten", ""
        case nn.ReLU():
            return "ReLU", ""
        case operator.add:
            return "BinaryOp", "0=0"
    raise TypeError(f"{layer} cannot be converted to an ncnn layer")


def _convert(model: nn.Module, images: torch.Tensor, hints: bool) -> tuple[str, bytes, str]:
    """Returns the network in ncnn's text format, its weights, and the name of its result. The input is "images".

    With `hints`, each layer also declares the shapes of its outputs.
    """
    traced: Any = fuse(fx.symbolic_trace(model), inplace=True, no_trace=True)
    ShapeProp(traced).propagate(images)
    layers: list[tuple[str, list[str], list[str], str]] = []
    weights: list[bytes] = []
    shapes: dict[str, tuple[int, ...]] = {}
    unread: dict[fx.Node, list[str]] = {}  # each node's unused blobs. ncnn allows only one reader per blob

    def add(kind: str, inputs: list[str], outputs: list[str], text: str, shape: tuple[int, ...]) -> list[str]:
        layers.append((kind, inputs, outputs, text))
        shapes.update(dict.fromkeys(outputs, shape))
        return list(outputs)

    *nodes, output = traced.graph.nodes
    for node in nodes:
        layer = traced.get_submodule(node.target) if node.op == "call_module" else node.target
        inputs = [unread[source].pop() for source in node.all_input_nodes]
        shape = tuple(node.meta["tensor_meta"].shape[1:])
        if not inputs:
            blobs = add("Input", [], ["images"], "0={2} 1={1} 2={0}".format(*shape), shape)
        elif isinstance(layer, nn.Dropout | nn.AdaptiveAvgPool2d | nn.Flatten) and shape == shapes[inputs[0]]:
            blobs = inputs
        elif type(layer) in _FUSED and layers[-1][0].startswith(("Convolution", "InnerProduct")):
            layers[-1] = (*layers[-1][:3], f"{layers[-1][3]} {_FUSED[type(layer)]}")
            blobs = inputs
        else:
            kind, text = _layer(layer)
            blobs = add(kind, inputs, [node.name], text, shape[:1] if type(layer) is nn.AdaptiveAvgPool2d else shape)
            if isinstance(layer, nn.Conv2d | nn.Linear):
                weights += [_FP32_TAG, *(p.detach().numpy().tobytes() for p in layer.parameters())]
        if len(node.users) > 1:
            blobs = add("Split", blobs, [f"{node.name}.{user.name}" for user in node.users], "", shape)
        unread[node] = blobs

    lines = [_MAGIC, f"{len(layers)} {len(shapes)}"]
    for index, (kind, inputs, outputs, text) in enumerate(layers):
        sizes = [size for name in outputs for size in (len(shapes[name]), *shapes[name][::-1], 1, 1)[:4]]
        hint = f"-23330={len(sizes)},{','.join(map(str, sizes))}" if hints else ""
        lines.append(f"{kind} layer{index} {len(inputs)} {len(outputs)} {' '.join(inputs + outputs)} {hint} {text}")
    return "\n".join(lines) + "\n", b"".join(weights), unread[output.args[0]][0]


def _load(workload: Workload, hints: bool) -> sides.Call:
    """Loads the workload into ncnn on our Vulkan device, and returns a function that runs it on the first image."""
    ncnn = importlib.import_module("ncnn")
    names = [ncnn.get_gpu_info(index).device_name() for index in range(ncnn.get_gpu_count())]
    if runtime.adapter().name not in names:
        raise RuntimeError(f"ncnn does not see {runtime.adapter().name}, only {names}")
    model, images = workload.build()
    text, weights, result = _convert(model, images, hints)
    net, half = ncnn.Net(), workload.dtype == torch.float16
    net.opt.use_vulkan_compute, net.opt.num_threads = True, 4
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = half
    net.opt.use_bf16_packed = net.opt.use_bf16_storage = False
    net.set_vulkan_device(names.index(runtime.adapter().name))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "weights").write_bytes(weights)
        if net.load_param_mem(text) or net.load_model(str(Path(folder, "weights"))) or not net.opt.use_vulkan_compute:
            raise RuntimeError("ncnn could not load the network for Vulkan")
    pixels = images[0].numpy()
    source = ncnn.Mat(pixels).clone()

    def call() -> torch.Tensor:
        with net.create_extractor() as extractor:
            extractor.input("images", source)
            status, scores = extractor.extract(result)
            if status:
                raise RuntimeError(f"ncnn's extract returned {status}")
            return torch.from_numpy(np.array(scores))

    call()
    return call


def run(workload: Workload, turn: Turn) -> Outcome:
    """Times ncnn from CPU input to CPU result, with and without shape hints, and reports the faster that is right."""
    calls = [_load(workload, hints) for hints in (False, True)]
    expected = turn()
    right = [call for call in calls if measure.error(call().reshape(expected.shape), expected) <= workload.tolerance]
    outcome = sides.timed_on_host(right or calls, expected, workload, turn)
    return outcome._replace(figures=tuple(sorted(outcome.figures)[:1]))
