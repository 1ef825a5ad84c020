"""Reads the `VKOPS_*` environment variables: `VKOPS_FALLBACK` at each fallback, the others when the device opens."""

import os
from pathlib import Path

FEATURES = ("coopmat", "subgroups", "float16", "float16_dot", "int64", "unified_memory")


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _one_of(name: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise ValueError(f"{name} has the unknown value {value!r}; choose from {', '.join(allowed)}")
    return value


def _some_of(name: str, allowed: tuple[str, ...]) -> frozenset[str]:
    values = (value.strip() for value in _text(name).lower().split(","))
    return frozenset(_one_of(name, value, allowed) for value in values if value)


def device() -> str:
    """Returns `VKOPS_DEVICE`: an index, part of a name, `none`, or empty for the best device."""
    return _text("VKOPS_DEVICE").lower()


def local_rank() -> int | None:
    """Returns torchrun's `LOCAL_RANK`, or None. Other tools own the variable, so a bad value is ignored."""
    try:
        rank = int(_text("LOCAL_RANK"))
    except ValueError:
        return None
    return rank if rank >= 0 else None


def fallback() -> str:
    return _one_of("VKOPS_FALLBACK", _text("VKOPS_FALLBACK").lower() or "warn", ("warn", "error", "allow"))


def disabled() -> frozenset[str]:
    return _some_of("VKOPS_DISABLE", FEATURES)


def enabled() -> frozenset[str]:
    """Returns `VKOPS_ENABLE`: features to use where they are offered, even if the device's family goes without."""
    return _some_of("VKOPS_ENABLE", ("coopmat",))


def validate() -> bool:
    return _one_of("VKOPS_VALIDATE", _text("VKOPS_VALIDATE") or "0", ("0", "1")) == "1"


def run_ahead(default: bool = True) -> bool:
    """Returns `VKOPS_RUN_AHEAD`: whether eager calls are queued while their pipelines are still being created."""
    return _one_of("VKOPS_RUN_AHEAD", _text("VKOPS_RUN_AHEAD") or str(int(default)), ("0", "1")) == "1"


def cache_dir() -> Path:
    import platformdirs  # deferred, to keep our own import quick

    return Path(_text("VKOPS_CACHE_DIR") or platformdirs.user_cache_dir("torch_vkops", appauthor=False)).expanduser()


def check() -> None:
    """Reads the settings now, so that a bad value raises `ValueError` before it is first needed."""
    for read in (fallback, disabled, enabled, validate, run_ahead):
        read()
