"""The `VKOPS_*` settings. Device settings are read when the device opens, `VKOPS_FALLBACK` at each fallback."""

import os
from pathlib import Path

FEATURES = ("coopmat", "subgroups", "float16", "int64", "unified_memory")


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _one_of(name: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise ValueError(f"{name} has the unknown value {value!r}; choose from {', '.join(allowed)}")
    return value


def device() -> str:
    """An index, part of a name, `none`, or empty for the best device."""
    return _text("VKOPS_DEVICE").lower()


def local_rank() -> int | None:
    """This process's number on its machine, from torchrun. The variable is not ours, so a bad value counts as none."""
    try:
        rank = int(_text("LOCAL_RANK"))
    except ValueError:
        return None
    return rank if rank >= 0 else None


def fallback() -> str:
    return _one_of("VKOPS_FALLBACK", _text("VKOPS_FALLBACK").lower() or "warn", ("warn", "error", "allow"))


def disabled() -> frozenset[str]:
    names = (name.strip() for name in _text("VKOPS_DISABLE").lower().split(","))
    return frozenset(_one_of("VKOPS_DISABLE", name, FEATURES) for name in names if name)


def validate() -> bool:
    return _one_of("VKOPS_VALIDATE", _text("VKOPS_VALIDATE") or "0", ("0", "1")) == "1"


def cache_dir() -> Path:
    import platformdirs  # deferred, to keep our own import quick

    return Path(_text("VKOPS_CACHE_DIR") or platformdirs.user_cache_dir("torch_vkops", appauthor=False)).expanduser()


def check() -> None:
    """Raises `ValueError` for a bad value now, and not when the setting is first needed."""
    for read in (fallback, disabled, validate):
        read()
