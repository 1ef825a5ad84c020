"""Streams a language model's reply on Vulkan, with 16-bit, 8-bit or 4-bit weights.

    pip install ".[examples]"
    python examples/chat.py --bits 8 "Why is the sky blue?"

The reply goes to stdout, and the speed and memory to stderr. The default model is a download of about 270 MB.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import torch_vkops

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


class TimedStreamer(TextStreamer):
    """Prints a reply as it comes, and notes when the prompt and each new token arrived."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(tokens)

    def speed(self) -> str:
        """Describes the rate of decoding. It leaves out the first two tokens, which read the prompt and compile."""
        count, start = len(self.times) - 1, self.times[:3]
        text = f"{count} token{'s' * (count != 1)}: {start[-1] - start[0]:.1f} s to read the prompt and compile"
        return f"{text}, then {(count - 2) / (self.times[-1] - start[-1]):.1f} tokens a second" if count > 2 else text


def encode(tokenizer: Any, prompt: str) -> Any:
    """Returns the tokens of a user's message or, for a model that does not chat, of a text to continue."""
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Stream a language model's reply on Vulkan.")
    add = parser.add_argument
    add("prompt", nargs="?", default="Why is the sky blue?", help="what to say to the model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hugging Face name or folder (%(default)s)")
    add("--bits", type=int, choices=(16, 8, 4), default=16, help="of a linear layer's weight; 16 is not quantized")
    add("--dtype", choices=DTYPES, default="fp16", help="of all that is not quantized (%(default)s)")
    add("--max-tokens", type=int, default=256, help="the longest reply (%(default)s)")
    add("--temperature", type=float, default=0.0, help="0, the default, always takes the likeliest token")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = argument_parser()
    arguments = parser.parse_args(argv)
    if not arguments.prompt.strip():
        parser.error("the prompt is empty")
    if arguments.max_tokens < 1:
        parser.error(f"--max-tokens must be at least 1, but is {arguments.max_tokens}")
    if not 0 <= arguments.temperature < float("inf"):
        parser.error(f"--temperature must be 0 or a positive number, but is {arguments.temperature}")
    device = torch_vkops.device()
    vulkan = torch.get_device_module(device)
    try:
        vulkan.mem_get_info()
    except torch_vkops.NoDeviceError as error:
        parser.exit(1, f"{error}\n")
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=DTYPES[arguments.dtype])
    except (OSError, ValueError) as error:
        parser.error(f"{arguments.model} cannot be loaded as a language model: {str(error).splitlines()[0]}")
    prompt = encode(tokenizer, arguments.prompt)
    length, limit = prompt.input_ids.shape[1], getattr(model.config, "max_position_embeddings", None)
    if limit and length + arguments.max_tokens > limit:
        parser.error(f"the prompt's {length} tokens and --max-tokens are more than the {limit} that the model takes")

    sampling = {"temperature": arguments.temperature} if arguments.temperature else {}
    streamer = TimedStreamer(tokenizer)
    try:
        if arguments.bits < 16:
            torch_vkops.quantize(model, arguments.bits)  # on the CPU, so that the device never holds the whole weights
        model.to(device).generate(
            **prompt.to(device),
            max_new_tokens=arguments.max_tokens,
            do_sample=bool(sampling),
            **sampling,
            cache_implementation="static",  # which makes transformers compile the step
            streamer=streamer,
        )
    except torch.OutOfMemoryError as error:
        parser.exit(1, f"{error}\nTry fewer --bits, or a smaller --max-tokens.\n")
    peak = vulkan.max_memory_allocated() / 2**20
    print(f"\n{streamer.speed()}. Peak device memory: {peak:.0f} MiB.", file=sys.stderr)


if __name__ == "__main__":
    main()
