"""Detects when modules are switched between training and eval mode, or gain or lose a forward hook."""

import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from torch_vkops.torch_device import tracing

_training = operator.attrgetter("training")


class Modes:
    """Watches the training flags and forward hooks of some modules, without keeping the modules alive."""

    def __init__(self, modules: Mapping[torch.nn.Module, str]) -> None:
        self._modules = {name: weakref.ref(module) for module, name in modules.items()}
        self._accepted = [self._describe()]
        self.state = 0  # the index in `_accepted` of the state that `check` last found
        self._watch()

    def check(self, verify: Callable[[str], None]) -> None:
        """Calls `verify` with a description of any new change. A state that `verify` accepts is not reported again."""
        try:
            if self._fingerprint() == self._seen:
                return
        except ReferenceError:
            pass
        now = self._describe()
        if not any(now.items() <= accepted.items() for accepted in self._accepted):
            name, (training, _) = next(item for item in now.items() if item not in self._accepted[0].items())
            if training == self._accepted[0][name][0]:
                verify(f"the hooks of {name} have changed")
            else:
                verify(f"{name} has been switched to {'training' if training else 'eval'} mode")
            self._accepted.append(now)
        self.state = next(index for index, accepted in enumerate(self._accepted) if now.items() <= accepted.items())
        self._watch()

    def _living(self) -> dict[str, torch.nn.Module]:
        return {name: module for name, ref in self._modules.items() if (module := ref()) is not None}

    def _describe(self) -> dict[str, tuple[bool, list[list[int]]]]:
        """Returns the training flag and the hook ids of each module, by its name."""
        found = {name: (module.training, tracing.hooks(module)) for name, module in self._living().items()}
        found["all modules"] = False, tracing.global_hooks()
        return {name: (training, list(map(list, hooks))) for name, (training, hooks) in found.items()}

    def _watch(self) -> None:
        """Takes the current state as the baseline for the fast path of `check`."""
        modules = self._living().values()
        self._proxies = list(map(weakref.proxy, modules))
        tables = [*tracing.global_hooks(), *(table for module in modules for table in tracing.hooks(module))]
        self._hooks = [weakref.proxy(table) for table in tables if table]
        self._seen = self._fingerprint()

    def _fingerprint(self) -> tuple[Any, ...]:
        """Returns a cheap value that differs after any change. Any new hook in the process increments `next_id`."""
        return list(map(_training, self._proxies)), RemovableHandle.next_id, list(map(len, self._hooks))
