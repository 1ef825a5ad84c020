"""The Python objects that a model can reach, and what a call changes in them. A traced graph holds none of that."""

import functools
import logging
import os
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

_ABSENT = object()
_VALUES = (type(None), bool, int, float, complex, str, bytes, torch.Size, torch.dtype, torch.device)
_NO_STATE = (*_VALUES, types.ModuleType, logging.Filterer)
_LIBRARIES = (
    "<frozen",
    os.path.join(Path(__file__).parents[1], ""),
    *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
)
_TABLES = ("_parameters", "_buffers", "_modules")  # whose items read as a module's attributes


class Slot(NamedTuple):
    """A place that holds an object. A list, set or deque counts as one, whose key is None."""

    name: str
    owner: Any
    key: Any

    def matches(self, other: "Slot") -> bool:
        return self.owner is other.owner and self.key == other.key

    def get(self) -> Any:
        return _contents(self.owner).get(self.key, _ABSENT)

    def put(self, item: Any) -> None:
        owner, key = self.owner, self.key
        if isinstance(owner, list | set | deque):
            owner.clear()
            (owner.update if isinstance(owner, set) else owner.extend)(item)
        elif isinstance(owner, dict):
            owner.pop(key) if item is _ABSENT else owner.__setitem__(key, item)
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
    if isinstance(owner, list | set | deque):
        return {None: tuple(owner)}
    if isinstance(owner, type):
        return vars(owner)
    if isinstance(owner, types.CellType):
        return {"cell_contents": owner.cell_contents} if owner != types.CellType() else {}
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
    return set(code.co_names).union(*inner)


def _is_own(item: Any) -> bool:
    """Whether it is a function or a module of the user's. An installed library's globals are its own affair."""
    if type(item) is types.FunctionType:
        return not item.__code__.co_filename.startswith(_LIBRARIES)
    return type(item) is types.ModuleType and not (vars(item).get("__file__") or "<frozen").startswith(_LIBRARIES)


class Snapshot:
    """The contents of all that `roots` lead to: containers, attributes, closures, and the globals that code names."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.modules: dict[torch.nn.Module, str] = {}
        self.tensors: list[torch.Tensor] = []
        self.slots: defaultdict[int, list[Slot]] = defaultdict(list)  # that hold a tensor, by its id
        # For each owner: the form of its items' names, a copy of its contents, and the only keys that count.
        self._owners: list[tuple[str, Any, dict[Any, Any], set[str] | None]] = []
        seen: dict[int, Any] = {}
        pending = deque(roots.items())
        while pending:
            name, item = pending.popleft()
            if issubclass(type(item), torch.Tensor):
                self.tensors.append(item)
            elif id(item) not in seen and not issubclass(type(item), _NO_STATE):
                seen[id(item)] = item
                pending += self._visit(name, item)

    def _visit(self, name: str, item: Any) -> Iterator[tuple[str, Any]]:
        kind = type(item)
        if issubclass(kind, tuple | frozenset | list | set | deque):
            if not issubclass(kind, tuple | frozenset):
                self._owners.append((name, item, dict(_contents(item)), None))
            yield from ((f"{name}[{index}]", part) for index, part in enumerate(tuple(item)))
        elif issubclass(kind, dict):
            yield from self._keep(name + ("." if name.endswith(_TABLES) else "["), item)
        elif kind is types.FunctionType:
            for variable, cell in zip(item.__code__.co_freevars, item.__closure__ or (), strict=True):
                yield from self._keep(variable, cell)
            if _is_own(item):
                names = _names_in(item.__code__)
                yield from self._keep(".", item.__globals__, names)
                for used in names:
                    if type(module := item.__globals__.get(used)) is types.ModuleType and _is_own(module):
                        yield from self._keep(f"{used}.", vars(module), names)
                yield from self._keep(f"{item.__name__}.", vars(item))
                yield f"the defaults of {item.__name__}", (item.__defaults__, item.__kwdefaults__)
        elif kind is types.MethodType:
            yield from ((name, item.__self__), (name, item.__func__))
        elif kind is types.BuiltinMethodType:
            yield name, item.__self__
        elif kind is functools.partial:
            yield from ((name, item.func), (f"{name}.args", item.args), (f"{name}.keywords", item.keywords))
        elif kind in (staticmethod, classmethod, property):
            yield name, item.fget if kind is property else item.__func__
        elif issubclass(kind, type):
            if any(_is_own(getattr(part, "__wrapped__", part)) for part in vars(item).values() if callable(part)):
                yield from self._keep(f"{item.__name__}.", item)
            yield from ((base.__name__, base) for base in item.__bases__)
        else:
            if issubclass(kind, torch.nn.Module):
                self.modules[item] = name
            if any("__dict__" in vars(base) for base in kind.__mro__):
                yield from self._keep(f"{name}.", object.__getattribute__(item, "__dict__"))
            if _slots(kind):
                yield from self._keep(f"{name}.", item)
            yield kind.__name__, kind

    def _keep(self, prefix: str, owner: Any, keys: set[str] | None = None) -> Iterator[tuple[str, Any]]:
        contents = {key: item for key, item in list(_contents(owner).items()) if keys is None or key in keys}
        self._owners.append((prefix, owner, contents, keys))
        for key, item in contents.items():
            if issubclass(type(item), torch.Tensor):
                slots, slot = self.slots[id(item)], _slot(prefix, owner, key)
                if not any(map(slot.matches, slots)):
                    slots.append(slot)
            if not issubclass(type(item), _VALUES):
                yield _slot(prefix, owner, key).name, item

    def changes(self) -> list[Change]:
        """What differs now."""
        found: dict[tuple[int, Any], Change] = {}
        for prefix, owner, before, keys in self._owners:
            now = dict(_contents(owner))
            for key in before | now if keys is None else keys:
                old, new = before.get(key, _ABSENT), now.get(key, _ABSENT)
                if not _alike(old, new):
                    found.setdefault((id(owner), key), Change(_slot(prefix, owner, key), old, new))
        return list(found.values())


def _slot(prefix: str, owner: Any, key: Any) -> Slot:
    """A prefix that ends in "." or "[" is followed by the key."""
    name = f"{prefix}{key!r}]" if prefix.endswith("[") else f"{prefix}{key}" if prefix.endswith(".") else prefix
    for table in _TABLES:
        name = name.replace(f".{table}.", ".")
    return Slot(name.removeprefix("."), owner, key)


def undo(changes: list[Change]) -> None:
    for change in reversed(changes):
        change.slot.put(change.old)
