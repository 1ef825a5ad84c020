"""Lets transformers load large models onto our device, and compile `generate` with a static cache as on CUDA."""

import types
from typing import Any

from torch_vkops.integrations.calls import names_our_device, rewrite_arguments, skip_warmup


class _AsIfOnCuda:
    """Stands in for a model, and says that it is on CUDA."""

    device = types.SimpleNamespace(type="cuda")

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _compile_generation(generation: Any) -> None:
    def as_if_on_cuda(given: dict[str, Any]) -> None:
        if names_our_device(given["self"].device):
            given["self"] = _AsIfOnCuda(given["self"])

    rewrite_arguments(generation.GenerationMixin, "_valid_auto_compile_criteria", ["self"], as_if_on_cuda)


PATCHES = {
    "transformers.generation.utils": _compile_generation,
    "transformers.modeling_utils": lambda loading: skip_warmup(loading, "caching_allocator_warmup"),
}
