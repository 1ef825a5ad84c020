"""Finds the Python objects that a model can reach, and detects changes to them, which tracing would not record."""

from __future__ import annotations

import abc
import array
import contextlib
import ctypes
import functools
import gc
import io
import itertools
import logging
import os
import pickle
import queue
import random
import sys
import sysconfig
import types
import weakref
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

_ABSENT = object()
_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
_NO_STATE = (*_VALUES, types.ModuleType, logging.Filterer, torch.SymInt, torch.SymFloat, torch.SymBool)
_PACKAGES = tuple(os.path.join(folder, "") for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))
_LIBRARIES = ("<frozen", *_PACKAGES, *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_TABLES = ("_parameters", "_buffers", "_modules")  # `nn.Module` exposes the items of these dicts as attributes
_LARGEST_COPY = 1 << 20  # in bytes. A larger NumPy array is compared by checksums, so a change to it cannot be undone


class _NativeIterator(abc.ABC):  # noqa: B024
    """Matches generators and the iterators that are written in C, other than files and weak proxies."""

    @classmethod
    def __subclasshook__(cls, kind: type) -> bool:
        native = isinstance(getattr(kind, "__next__", None), types.WrapperDescriptorType)
        return native and not issubclass(kind, (io.IOBase, *weakref.ProxyTypes))


def _native_state(item: Any) -> tuple[Any, ...]:
    """Returns the state of an object that shows Python none: its C fields, and the objects that it refers to."""
    frame, header = getattr(item, "gi_frame", None), object.__basicsize__
    fields = ctypes.string_at(id(item) + header, type(item).__basicsize__ - header)
    return fields, frame and frame.f_lasti, *gc.get_referents(item, frame)


def _array_state(values: Any) -> Any:
    """Returns an array's bytes, or their checksums. A mapped file counts as data, and is not read."""
    if values.nbytes <= _LARGEST_COPY:
        return values.tobytes()
    parts = np.nditer(values, ["external_loop", "buffered", "refs_ok"], buffersize=1 << 16)
    return None if isinstance(values, np.memmap) else [zlib.crc32(part.tobytes()) for part in parts]  # type: ignore[attr-defined]


# The types that are compared as a whole rather than key by key, each with a function that reads its state.
_STATE_READERS: dict[Any, Any] = {
    list | set | deque: tuple,
    bytearray | array.array: bytes,
    np.ndarray: _array_state,
    random.Random: lambda generator: None if isinstance(generator, random.SystemRandom) else generator.getstate(),
    np.random.RandomState: lambda generator: pickle.dumps(generator.get_state(legacy=False)),
    np.random.Generator: lambda generator: repr(generator.bit_generator.state),
    queue.SimpleQueue: queue.SimpleQueue.qsize,
    _NativeIterator: _native_state,
}


class Slot(NamedTuple):
    """A place that holds an object: item or attribute `key` of `owner`. The key None means the owner's whole state."""

    name: str
    owner: Any
    key: Any
    parent: Slot | None = None  # the slot that holds `owner`
    in_attributes: bool = False  # if True, `parent` holds the object whose `__dict__` is `owner` instead

    def matches(self, other: Slot) -> bool:
        return self.owner is other.owner and self.key == other.key

    def now(self) -> Slot:
        """Looks the slot up again along its path, since a container or object on that path may have been replaced."""
        if self.parent is None:
            return self
        holder = self.parent.now().get()
        return self._replace(owner=getattr(holder, "__dict__", {}) if self.in_attributes else holder)

    def get(self) -> Any:
        if isinstance(self.owner, list | tuple | deque):
            return self.owner[self.key] if self.key < len(self.owner) else None
        return _contents(self.owner).get(self.key)

    def put(self, item: Any) -> None:
        """Stores `item` in the slot, or deletes the key if `item` is `_ABSENT`. It cannot rewind an iterator."""
        owner, key = self.owner, self.key
        if key is None and not isinstance(owner, dict):
            if isinstance(owner, np.ndarray) and isinstance(item, bytes):
                owner[...] = np.frombuffer(item, owner.dtype).reshape(owner.shape)
            elif isinstance(owner, list | set | deque | bytearray):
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
    """Returns the state of a container, class, closure cell or object with `__slots__`, as a mapping."""
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, type):
        return vars(owner)
    if isinstance(owner, types.CellType):
        return {"cell_contents": owner.cell_contents} if owner != types.CellType() else {}
    for kind, read in _STATE_READERS.items():
        if isinstance(owner, kind):
            return {None: read(owner)}
    return {name: getattr(owner, name) for name in _slots(type(owner)) if hasattr(owner, name)}


def _slots(kind: type) -> list[str]:
    """Returns the names of the `__slots__` attributes of a class, including inherited ones."""
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).values())
    return [member.__name__ for member in members if isinstance(member, types.MemberDescriptorType)]


def _same_value(a: Any, b: Any) -> bool:
    """Returns whether `a` and `b` are the same object, equal plain values, or containers of such items."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (tuple, list):
        return len(a) == len(b) and all(map(_same_value, a, b))
    if type(a) is dict:
        return a.keys() == b.keys() and all(_same_value(a[key], b[key]) for key in a)
    return isinstance(a, _VALUES) and a == b


def _names_in(code: types.CodeType) -> set[str]:
    """Returns the global names, attribute names and string constants in `code` and in the code nested in it."""
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return {*code.co_names, *(constant for constant in code.co_consts if isinstance(constant, str))}.union(*inner)


@contextlib.contextmanager
def names_used() -> Iterator[set[str]]:
    """Yields a set that, on exit, holds the names used by all code that this thread ran, except torch's and ours."""
    codes: set[types.CodeType] = set()
    names = {"forward", "__call__"}  # always needed, but often named only by torch's own code
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: codes.add(frame.f_code))
    try:
        yield names
    finally:
        sys.setprofile(before)
    names.update(*(_names_in(code) for code in codes if not code.co_filename.startswith(_PACKAGES)))


def _is_users(item: Any) -> bool:
    """Returns whether `item` is a function or Python module of the user's, rather than of an installed library."""
    if type(item) is types.FunctionType:
        return not item.__code__.co_filename.startswith(_LIBRARIES)
    return type(item) is types.ModuleType and not (vars(item).get("__file__") or "<frozen").startswith(_LIBRARIES)


class _Found(NamedTuple):
    """An object that a `Snapshot` has reached, its name for error messages, and the slot that holds it."""

    name: str
    item: Any
    slot: Slot | None = None


class Snapshot:
    """A shallow copy of all state reachable from `roots`: containers, attributes, closures and the globals in use.

    If `names` is given, it follows only the attributes and globals with those names, and the private attributes of each
    `nn.Module`. It never follows the globals of installed libraries.
    """

    def __init__(self, roots: Mapping[str, Any], names: set[str] | None = None) -> None:
        self.modules: dict[torch.nn.Module, str] = {}
        self.tensors: list[torch.Tensor] = []
        self.slots: defaultdict[int, list[Slot]] = defaultdict(list)  # the slots that hold each tensor, by its id
        self._names = names
        # For each owner: a slot to pass to `_at`, a copy of its contents, and the keys to compare, or None for all.
        self._owners: list[tuple[Slot, dict[Any, Any], set[str] | None]] = []
        seen: dict[int, Any] = {}
        pending = deque(itertools.starmap(_Found, roots.items()))
        while pending:
            _, item, slot = found = pending.popleft()
            if issubclass(type(item), torch.Tensor):
                self.tensors.append(item)
                if slot and not any(map(slot.matches, self.slots[id(item)])):
                    self.slots[id(item)].append(slot)
                if type(item) in (torch.Tensor, torch.nn.Parameter) and id(item) not in seen:
                    seen[id(item)] = item
                    pending += self._watch(Slot(f"{found.name}.", vars(item), None), self._names)
            elif id(item) not in seen and not issubclass(type(item), _NO_STATE):
                seen[id(item)] = item
                pending += self._visit(*found)

    def _visit(self, name: str, item: Any, slot: Slot | None) -> Iterator[_Found]:
        """Records the state of one object, and yields the objects that it refers to."""
        kind = type(item)
        if issubclass(kind, tuple(_STATE_READERS)):
            self._owners.append((Slot(name, item, None), dict(_contents(item)), None))
        if issubclass(kind, tuple | list | deque):
            for index, part in enumerate(tuple(item)):
                if not issubclass(type(part), _VALUES):
                    yield _Found(f"{name}[{index}]", part, Slot(f"{name}[{index}]", item, index, slot))
        elif issubclass(kind, set | frozenset):
            yield from (_Found(f"an item of {name}", part) for part in tuple(item))
        elif issubclass(kind, _NativeIterator):
            yield from (_Found(name, part) for part in _native_state(item) if issubclass(type(part), _NativeIterator))
        elif issubclass(kind, dict):
            yield from self._watch(Slot(name + ("." if name.endswith(_TABLES) else "["), item, None, slot))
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
            if any(_is_users(getattr(part, "__wrapped__", part)) for part in vars(item).values() if callable(part)):
                yield from self._watch(Slot(f"{item.__name__}.", item, None), self._keys(item))
            yield from (_Found(base.__name__, base) for base in item.__bases__)
        else:
            if issubclass(kind, torch.nn.Module):
                self.modules[item], slot = name, None  # paths restart here, so slots keep no parent module alive
            if any("__dict__" in vars(base) for base in kind.__mro__):
                attributes = object.__getattribute__(item, "__dict__")
                yield from self._watch(Slot(f"{name}.", attributes, None, slot, True), self._keys(attributes, item))
            if _slots(kind):
                yield from self._watch(Slot(f"{name}.", item, None, slot), self._keys(item))
            yield _Found(kind.__name__, kind)

    def _visit_function(self, function: Any) -> Iterator[_Found]:
        """Records a function's closure and, for the user's functions, its globals, attributes and defaults."""
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from self._watch(Slot(variable, cell, None))
        if _is_users(function):
            names = _names_in(function.__code__)
            names = names if self._names is None else names & self._names
            yield from self._watch(Slot(".", function.__globals__, None), names)
            for used in names:
                if type(module := function.__globals__.get(used)) is types.ModuleType and _is_users(module):
                    yield from self._watch(Slot(f"{used}.", vars(module), None), names)
            yield from self._watch(Slot(f"{function.__name__}.", vars(function), None))
            yield _Found(f"the defaults of {function.__name__}", (function.__defaults__, function.__kwdefaults__))

    def _keys(self, owner: Any, holder: Any = None) -> set[str] | None:
        """Returns which attributes of `owner` to follow, or None for all. `owner` may be the `__dict__` of `holder`."""
        if self._names is None:
            return None
        if isinstance(holder, torch.nn.Module):  # torch's code uses the private names, and `setattr` may use any
            return self._names | {key for key in owner if key.startswith("_") or "setattr" in self._names}
        return self._names

    def _watch(self, base: Slot, keys: set[str] | None = None) -> Iterator[_Found]:
        """Copies the contents of `base.owner`, or only its `keys`, and yields those that are not plain values."""
        contents = {key: item for key, item in list(_contents(base.owner).items()) if keys is None or key in keys}
        self._owners.append((base, contents, keys))
        for key, item in contents.items():
            if not issubclass(type(item), _VALUES):
                yield _Found((slot := _at(base, key)).name, item, slot)

    def covers(self, slot: Slot) -> bool:
        """Returns whether this snapshot watches `slot`."""
        return any(base.owner is slot.owner and (keys is None or slot.key in keys) for base, _, keys in self._owners)

    def changes(self) -> list[Change]:
        """Returns all that has changed since the snapshot was taken."""
        found: dict[tuple[int, Any], Change] = {}
        for base, before, keys in self._owners:
            now = dict(_contents(base.owner))
            for key in before | now if keys is None else keys:
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if not _same_value(old, new):
                    found.setdefault((id(base.owner), key), Change(_at(base, key), old, new))
        return list(found.values())


def _at(base: Slot, key: Any) -> Slot:
    """Returns the slot for `key` in the owner of `base`. A name that ends in "." or "[" gets the key appended."""
    name = base.name + {"[": f"{key!r}]", ".": str(key)}.get(base.name[-1:], "")
    for table in _TABLES:
        name = name.replace(f".{table}.", ".")
    return base._replace(name=name.removeprefix("."), key=key)


def undo(changes: list[Change]) -> None:
    for change in reversed(changes):
        change.slot.put(change.old)
