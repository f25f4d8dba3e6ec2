"""Finds the globals that a subject uses, and digests them, to compare this process with a fresh one.

A worker imports the subject's modules anew. It would otherwise miss what a test has changed in them, and see
edits on disk that this process has not loaded.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import importlib
import inspect
import os
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from importlib.machinery import PathFinder
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from attnfuzz._repro.source import codes_in

_SCALARS = (type(None), int, float, complex, str, bytes, bytearray, range, slice, enum.Enum, os.PathLike)
# A library's objects hold caches that differ between processes, so only these attributes are compared.
_COMPARED = ("fn", "func", "__wrapped__", "__func__", "__self__", "args", "keywords", "kwargs", "configs")


class Slot(NamedTuple):
    """A global of a module that a worker can import, or an attribute of a class there."""

    module: str
    path: str

    def __str__(self) -> str:
        return f"{self.module}.{self.path}"

    def owner(self) -> Any:
        return functools.reduce(getattr, self.path.split(".")[:-1], importlib.import_module(self.module))

    def get(self) -> Any:
        return vars(self.owner())[self.path.rpartition(".")[2]]

    def set(self, value: object) -> None:
        setattr(self.owner(), self.path.rpartition(".")[2], value)


def _is_installed(file: object) -> bool:
    return "site-packages" in str(file) or "dist-packages" in str(file)


def is_importable(module: str) -> bool:
    top = module.partition(".")[0]
    spec = None if top == "__main__" else PathFinder.find_spec(top)
    loaded = getattr(sys.modules.get(top), "__spec__", None)
    if loaded is not None and _is_installed(loaded.origin):
        return True
    return spec is not None and loaded is not None and spec.origin == loaded.origin


def _is_standard_or_ours(module: str) -> bool:
    top = module.partition(".")[0]
    return top == "attnfuzz" or top in sys.stdlib_module_names


def _is_users(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return not _is_standard_or_ours(str(module)) and not _is_installed(file)


def _home_of(function: FunctionType) -> str:
    """Names the defining module by the function's globals, because `functools.wraps` changes `__module__`."""
    return str(function.__globals__.get("__name__", function.__module__))


def _class_attributes(kind: type) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(kind).items()
        if not name.startswith(("__", "_abc_")) or isinstance(value, FunctionType)
        if not inspect.ismemberdescriptor(value)
    }


def _parts_of(value: Any, compare_code: bool) -> tuple[object, Iterable[Any]]:
    """Returns a label that describes the value itself, and the objects that it holds."""
    kind = type(value)
    if isinstance(value, _SCALARS) or kind.__name__ == "dtype":
        return repr(value), ()
    if isinstance(value, ModuleType):
        return value.__name__, ()
    if isinstance(value, type):
        return (value.__module__, value.__qualname__), ()
    if isinstance(value, property):
        return "property", [value.fget]
    if isinstance(value, CodeType):
        return (value.co_code, value.co_names), value.co_consts
    if isinstance(value, FunctionType):
        cells = inspect.getclosurevars(value).nonlocals if value.__closure__ else {}
        if not _is_users(_home_of(value)):
            return value.__qualname__, [getattr(value, "__wrapped__", None)]
        code = value.__code__ if compare_code else None
        return value.__qualname__, [code, value.__defaults__, value.__kwdefaults__, cells, vars(value)]
    if isinstance(value, Mapping) and value is not os.environ:
        return "mapping", [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | deque):
        return kind.__name__, value
    if isinstance(value, set | frozenset):
        return "set", sorted(value, key=repr)
    if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
        return (value.shape, str(value.dtype), hashlib.sha256(value.tobytes()).digest()), ()
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return str(value.dtype), [value.detach().cpu().double().numpy()]
    is_plain = kind.__name__.endswith("Namespace") or dataclasses.is_dataclass(value)
    if is_plain or _is_users(kind.__module__) or kind.__module__.startswith("torch.nn."):
        names = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[0] != "_"]
        return "object", [kind, *(getattr(value, one, None) for one in ("__dict__", *names))]
    names = [name for name in _COMPARED if inspect.getattr_static(value, name, None) is not None]
    # A Triton kernel's class depends on whether this process compiles or interprets, so it is left out.
    label = "triton" if kind.__module__.startswith("triton") else kind.__qualname__
    return (label, value.__name__ if inspect.isbuiltin(value) else ""), [
        getattr(value, one, None) for one in names
    ]


def digest_of(value: object, rewritten: frozenset[str]) -> bytes:
    """pytest has changed the code of the `rewritten` modules, so that code cannot be compared."""
    digest = hashlib.sha256()
    seen: dict[int, object] = {}
    pending = [value]
    while pending:
        one = pending.pop()
        if not isinstance(one, (*_SCALARS, tuple, frozenset, CodeType)):
            if id(one) in seen:
                continue
            seen[id(one)] = one
        label, parts = _parts_of(one, not (isinstance(one, FunctionType) and _home_of(one) in rewritten))
        held = list(parts)
        digest.update(repr((label, len(held))).encode(errors="backslashreplace"))
        pending += held
    return digest.digest()


class Survey:
    """Collects every global and class attribute that a subject's code can reach by name."""

    def __init__(self, subject: object) -> None:
        self.slots: dict[Slot, Any] = {}
        self.unimportable: set[str] = set()
        """The user's modules that only this process has, such as `__main__`."""
        self._modules: dict[str, ModuleType] = {}
        self._names: set[str] = set()
        self._seen: dict[int, object] = {}
        self._pending = [subject]
        self._add_own_name(subject)
        if isinstance(subject, FunctionType):
            self._add_globals(subject)
        while self._pending:
            while self._pending:
                self._visit(self._pending.pop())
            for name in self._names & sys.modules.keys():
                self._modules.setdefault(name, sys.modules[name])
            for name, module in self._modules.items():
                for attribute in self._names & getattr(module, "__dict__", {}).keys():
                    self._add(name, attribute, vars(module)[attribute])

    def _add(self, module: str, path: str, value: object) -> None:
        # pytest adds globals whose names start with @ to the modules whose assertions it rewrites.
        if module.partition(".")[0] == "attnfuzz" or path[:1] == "@" or path[:2] == path[-2:] == "__":
            return
        # In a library, only upper-case settings and the functions that the user has replaced are compared.
        is_setting = path.isupper() and isinstance(value, int | float | str | dict | list)
        is_patch = isinstance(value, FunctionType) and _is_users(_home_of(value))
        is_mock = type(value).__module__ == "unittest.mock"
        if _is_users(module) or is_patch or is_mock or (is_setting and not _is_standard_or_ours(module)):
            if module in sys.modules and (is_importable(module) or _is_standard_or_ours(module)):
                self.slots[Slot(module, path)] = value
            else:
                self.unimportable.add(module)
        elif not isinstance(value, ModuleType):
            return
        if id(value) not in self._seen:
            self._pending.append(value)

    def _add_globals(self, function: FunctionType) -> None:
        for code in codes_in(function.__code__):
            # A name in a string may be passed to getattr() or looked up in globals().
            quoted = {one for one in code.co_consts if isinstance(one, str) and one.isidentifier()}
            loaded = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
            self._names |= quoted | set(code.co_names)
            for name in (quoted | loaded) & function.__globals__.keys():
                self._add(_home_of(function), name, function.__globals__[name])

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        self._pending += _parts_of(value, compare_code=False)[1]
        if isinstance(value, ModuleType):
            self._modules[value.__name__] = value
        elif isinstance(value, FunctionType) and _is_users(_home_of(value)):
            self._add_own_name(value)
            self._add_globals(value)
        elif isinstance(value, type) and _is_users(value.__module__):
            self._pending += value.__bases__
            attributes = {} if issubclass(value, enum.Enum) else _class_attributes(value)
            self._pending += attributes.values()
            if self._add_own_name(value):
                for name, attribute in attributes.items():
                    self._add(value.__module__, f"{value.__qualname__}.{name}", attribute)

    def _add_own_name(self, value: Any) -> bool:
        """Adds a function or class under its own name, because pickle sends it as that name."""
        module, name = str(getattr(value, "__module__", "")), str(getattr(value, "__qualname__", ""))
        is_named = getattr(sys.modules.get(module), name, None) is value
        if is_named:
            self._add(module, name, value)
        return is_named
