"""Times llama.cpp's Vulkan back end on a Llama of the same sizes as ours. Its weights are random, so it is not checked.

It needs `llama-bench` on the PATH, and the `gguf` package.
"""

import json
import math
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from torch_vkops import runtime
from torch_vkops.tools.bench import language, library_models, sides
from torch_vkops.tools.bench.networks import Workload
from torch_vkops.tools.bench.workers import Outcome, Turn

_PROGRAM = "llama-bench"
_FORMATS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
_DISTINCT = 1 << 20  # weights, which each tensor repeats


def is_installed() -> bool:
    return shutil.which(_PROGRAM) is not None


def _output(*arguments: object) -> str:
    done = subprocess.run([_PROGRAM, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{_PROGRAM} ended with status {done.returncode}: {done.stderr[-500:].strip()}")
    return done.stdout


def _device() -> str:
    """Returns llama.cpp's name for our Vulkan device. Without one, it would silently run on the CPU or CUDA."""
    name = runtime.adapter().name
    if not (found := re.search(rf"(Vulkan\d+): {re.escape(name)}", _output("--list-devices"))):
        raise RuntimeError(f"llama.cpp does not see {name} through Vulkan")
    return found[1]


def _write(path: Path, sizes: library_models.Decoder, bits: int) -> None:
    """Writes a model in which every matrix has `bits` bits, and the embedding is also the head."""
    import gguf

    width, inner, layers, heads, key_heads, head, vocabulary = sizes
    writer = gguf.GGUFWriter(path, "llama")
    settings = {"embedding_length": width, "feed_forward_length": inner, "block_count": layers, "head_count": heads}
    settings |= {"head_count_kv": key_heads, "rope_dimension_count": head, "vocab_size": vocabulary}
    for key, setting in (settings | {"context_length": 8192, "layer_norm_rms_eps": 1e-5}).items():
        getattr(writer, f"add_{key}")(setting)
    writer.add_tokenizer_model("none")
    block = dict.fromkeys(("attn_q", "attn_output"), (width, width))
    block |= dict.fromkeys(("attn_k", "attn_v"), (key_heads * head, width))
    block |= {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}
    matrices = {f"blk.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    kind = gguf.GGMLQuantizationType[_FORMATS[bits]]
    pool = gguf.quantize(np.random.default_rng(0).standard_normal(_DISTINCT, np.float32) * 0.02, kind).view(np.uint8)
    for name, shape in (matrices | {"token_embd": (vocabulary, width)}).items():
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor(f"{name}.weight", np.resize(pool, math.prod(stored)).reshape(stored), raw_dtype=kind)
    for name in ("output", *(f"blk.{layer}.{part}" for layer in range(layers) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(width, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def run(workload: Workload, bits: int, turn: Turn) -> Outcome:
    """Times what `language.steps` does, with every layer on the GPU and flash attention on."""
    prompt, count = language.lengths(workload)
    with tempfile.TemporaryDirectory() as folder:
        path, device = Path(folder, "model.gguf"), _device()
        _write(path, library_models.SMALL_DECODER if workload.small else library_models.LLAMA, bits)
        options = "-m", path, "-dev", device, "-ngl", 99, "-fa", 1, "-p", prompt, "-n", count, "-r", language.REPEATS

        def once() -> Outcome:
            tests = json.loads(_output(*options, "-o", "json"))
            us = {test["n_gen"]: statistics.median(test["samples_ns"]) / 1e3 for test in tests}
            return Outcome((us[count] / count, us[0]))

        turn()
        return sides.in_turns(once, workload, turn)
