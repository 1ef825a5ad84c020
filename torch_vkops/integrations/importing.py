"""Runs code after a module is imported, without importing it."""

import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_Action = Callable[[ModuleType], None]
_actions: defaultdict[str, list[_Action]] = defaultdict(list)


class _Loader:
    """Takes the place of a module's loader until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(super().__getattribute__("_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in list(_actions[module.__spec__.name]):  # one that is added meanwhile runs at once
            action(module)


class Finder:
    """Finds the awaited modules as the other finders do, and wraps their loaders."""

    @classmethod
    def find_spec(cls, name: str, *others: Any) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :] if name in _actions else ():
            if spec := hasattr(finder, "find_spec") and finder.find_spec(name, *others):
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def after_import(name: str, action: _Action) -> None:
    """Calls `action` with the module once it has been imported, which may be now."""
    if Finder not in sys.meta_path:
        sys.meta_path.insert(0, Finder)
    _actions[name].append(action)
    if (module := sys.modules.get(name)) is not None:
        action(module)
