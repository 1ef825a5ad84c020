"""Finds the Python objects that a model can reach, and what a call changes in them. A traced graph holds none of it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import os
import pickle
import random
import sys
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

_ABSENT = object()
_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
_NO_STATE = (*_VALUES, types.ModuleType, logging.Filterer)
_PACKAGES = tuple(os.path.join(folder, "") for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_LIBRARIES = ("<frozen", *_PACKAGES, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_TABLES = ("_parameters", "_buffers", "_modules")  # whose items read as a module's attributes
_LARGEST_ARRAY = 1 << 20  # bytes. A larger one is data, and not a counter
# How to read the state of each kind of object that is compared as a whole.
_WHOLES: dict[Any, Any] = {
    list | set | deque: tuple,
    np.ndarray: lambda array: array.tobytes() if array.nbytes <= _LARGEST_ARRAY else None,
    random.Random: lambda generator: None if isinstance(generator, random.SystemRandom) else generator.getstate(),
    np.random.RandomState: lambda generator: pickle.dumps(generator.get_state(legacy=False)),
    np.random.Generator: lambda generator: repr(generator.bit_generator.state),
    itertools.count: repr,
}


class Slot(NamedTuple):
    """A place that holds an object: `key` in `owner`. The key None stands for all that a list or an array holds."""

    name: str
    owner: Any
    key: Any
    parent: Slot | None = None  # holds the owner, or the object whose `__dict__` that is
    in_attributes: bool = False  # the latter

    def matches(self, other: Slot) -> bool:
        return self.owner is other.owner and self.key == other.key

    def now(self) -> Slot:
        """The slot at the same path, since a list or a helper object on the way may have been replaced."""
        if self.parent is None:
            return self
        holder = self.parent.now().get()
        return self._replace(owner=getattr(holder, "__dict__", {}) if self.in_attributes else holder)

    def get(self) -> Any:
        if isinstance(self.owner, list | tuple | deque):
            return self.owner[self.key] if self.key < len(self.owner) else None
        return _contents(self.owner).get(self.key)

    def put(self, item: Any) -> None:
        owner, key = self.owner, self.key
        if key is None and not isinstance(owner, dict):
            if isinstance(owner, np.ndarray):
                owner[...] = np.frombuffer(item, owner.dtype).reshape(owner.shape)
            elif isinstance(owner, list | set | deque):
                owner.clear()
                (owner.update if isinstance(owner, set) else owner.extend)(item)
        elif isinstance(owner, dict):
            owner.pop(key, None) if item is _ABSENT else owner.__setitem__(key, item)
        else:
            delattr(owner, key) if item is _ABSENT else setattr(owner, key, item)


class Change(NamedTuple):
    slot: Slot
    old: Any
    new: Any


def _contents(owner: Any) -> Mapping[Any, Any]:
    """Of a container, a class, a closure's cell, or an object with `__slots__`."""
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, type):
        return vars(owner)
    if isinstance(owner, types.CellType):
        return {"cell_contents": owner.cell_contents} if owner != types.CellType() else {}
    for kind, read in _WHOLES.items():
        if isinstance(owner, kind):
            return {None: read(owner)}
    return {name: getattr(owner, name) for name in _slots(type(owner)) if hasattr(owner, name)}


def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _alike(a: Any, b: Any) -> bool:
    """Whether they are one object, or equal plain values."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (tuple, list):
        return len(a) == len(b) and all(map(_alike, a, b))
    if type(a) is dict:
        return a.keys() == b.keys() and all(_alike(a[key], b[key]) for key in a)
    return isinstance(a, _VALUES) and a == b


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)


@contextlib.contextmanager
def names_used() -> Iterator[set[str]]:
    """Yields a set that afterwards has the names in all code that this thread has run, other than torch's and ours."""
    codes: set[types.CodeType] = set()
    names = {"forward", "__call__"}  # which only torch names
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: codes.add(frame.f_code))
    try:
        yield names
    finally:
        sys.setprofile(before)
    names.update(*(_names_in(code) for code in codes if not code.co_filename.startswith(_PACKAGES)))


def _is_own(item: Any) -> bool:
    """Whether it is a function or a module of the user's. An installed library's globals are its own affair."""
    if type(item) is types.FunctionType:
        return not item.__code__.co_filename.startswith(_LIBRARIES)
    return type(item) is types.ModuleType and not (vars(item).get("__file__") or "<frozen").startswith(_LIBRARIES)


class _Found(NamedTuple):
    name: str
    item: Any
    slot: Slot | None = None


class Snapshot:
    """The contents of all that `roots` lead to: containers, attributes, closures, and the globals that code names.

    With `names`, it follows no other attributes than those, and the private ones of modules.
    """

    def __init__(self, roots: Mapping[str, Any], names: set[str] | None = None) -> None:
        self.modules: dict[torch.nn.Module, str] = {}
        self.tensors: list[torch.Tensor] = []
        self.slots: defaultdict[int, list[Slot]] = defaultdict(list)  # that hold a tensor, by its id
        self._names = names
        # For each owner: a slot in it whose name lacks the key, a copy of its contents, and the only keys that count.
        self._owners: list[tuple[Slot, dict[Any, Any], set[str] | None]] = []
        seen: dict[int, Any] = {}
        pending = deque(itertools.starmap(_Found, roots.items()))
        while pending:
            _, item, slot = found = pending.popleft()
            if issubclass(type(item), torch.Tensor):
                self.tensors.append(item)
                if slot and not any(map(slot.matches, self.slots[id(item)])):
                    self.slots[id(item)].append(slot)
            elif id(item) not in seen and not issubclass(type(item), _NO_STATE):
                seen[id(item)] = item
                pending += self._visit(*found)

    def _visit(self, name: str, item: Any, slot: Slot | None) -> Iterator[_Found]:
        kind = type(item)
        if issubclass(kind, tuple(_WHOLES)):
            self._owners.append((Slot(name, item, None), dict(_contents(item)), None))
        if issubclass(kind, tuple | list | deque):
            for index, part in enumerate(tuple(item)):
                if not issubclass(type(part), _VALUES):
                    yield _Found(f"{name}[{index}]", part, Slot(f"{name}[{index}]", item, index, slot))
        elif issubclass(kind, set | frozenset):
            yield from (_Found(f"an item of {name}", part) for part in tuple(item))
        elif issubclass(kind, dict):
            yield from self._keep(Slot(name + ("." if name.endswith(_TABLES) else "["), item, None, slot))
        elif kind is types.FunctionType:
            yield from self._visit_function(item)
        elif kind is types.MethodType:
            yield from (_Found(name, item.__self__), _Found(name, item.__func__))
        elif kind is types.BuiltinMethodType:
            yield _Found(name, item.__self__)
        elif kind is functools.partial:
            yield from (_Found(name, item.func), _Found(f"the arguments of {name}", (item.args, item.keywords)))
        elif kind in (staticmethod, classmethod, property):
            yield _Found(name, item.fget if kind is property else item.__func__)
        elif issubclass(kind, type):
            if any(_is_own(getattr(part, "__wrapped__", part)) for part in vars(item).values() if callable(part)):
                yield from self._keep(Slot(f"{item.__name__}.", item, None), self._named(item))
            yield from (_Found(base.__name__, base) for base in item.__bases__)
        else:
            if issubclass(kind, torch.nn.Module):
                self.modules[item], slot = name, None  # paths start here, so that they keep no parent alive
            if any("__dict__" in vars(base) for base in kind.__mro__):
                attributes = object.__getattribute__(item, "__dict__")
                yield from self._keep(Slot(f"{name}.", attributes, None, slot, True), self._named(attributes, item))
            if _slots(kind):
                yield from self._keep(Slot(f"{name}.", item, None, slot), self._named(item))
            yield _Found(kind.__name__, kind)

    def _visit_function(self, function: Any) -> Iterator[_Found]:
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from self._keep(Slot(variable, cell, None))
        if _is_own(function):
            names = _names_in(function.__code__)
            names = names if self._names is None else names & self._names
            yield from self._keep(Slot(".", function.__globals__, None), names)
            for used in names:
                if type(module := function.__globals__.get(used)) is types.ModuleType and _is_own(module):
                    yield from self._keep(Slot(f"{used}.", vars(module), None), names)
            yield from self._keep(Slot(f"{function.__name__}.", vars(function), None))
            yield _Found(f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__))

    def _named(self, owner: Any, holder: Any = None) -> set[str] | None:
        if self._names is None:
            return None
        if isinstance(holder, torch.nn.Module):  # whose attributes torch's code reaches, and `setattr` by any name
            return self._names | {key for key in owner if key.startswith("_") or "setattr" in self._names}
        return self._names

    def _keep(self, stem: Slot, keys: set[str] | None = None) -> Iterator[_Found]:
        contents = {key: item for key, item in list(_contents(stem.owner).items()) if keys is None or key in keys}
        self._owners.append((stem, contents, keys))
        for key, item in contents.items():
            if not issubclass(type(item), _VALUES):
                yield _Found((slot := _at(stem, key)).name, item, slot)

    def covers(self, slot: Slot) -> bool:
        return any(stem.owner is slot.owner and (keys is None or slot.key in keys) for stem, _, keys in self._owners)

    def changes(self) -> list[Change]:
        """What differs now."""
        found: dict[tuple[int, Any], Change] = {}
        for stem, before, keys in self._owners:
            now = dict(_contents(stem.owner))
            for key in before | now if keys is None else keys:
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if not _alike(old, new):
                    found.setdefault((id(stem.owner), key), Change(_at(stem, key), old, new))
        return list(found.values())


def _at(stem: Slot, key: Any) -> Slot:
    """A name that ends in "." or "[" is followed by the key."""
    name = stem.name + {"[": f"{key!r}]", ".": str(key)}.get(stem.name[-1:], "")
    for table in _TABLES:
        name = name.replace(f".{table}.", ".")
    return stem._replace(name=name.removeprefix("."), key=key)


def undo(changes: list[Change]) -> None:
    for change in reversed(changes):
        change.slot.put(change.old)
