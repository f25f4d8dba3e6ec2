"""Acts on a library's module when, and if, a subject imports it."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, before: Callable[[], None], change: Callable[[ModuleType], None]) -> None:
        self._name, self._before, self._change = name, before, change

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(fullname, path) if fullname == self._name else None
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_change(module: ModuleType) -> None:
            self._before()
            execute(module)
            self._change(module)

        spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    """Applies the change before any other module can copy a name from this one. Use it once for a module."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, lambda: None, change))


def before_import(name: str, notice: Callable[[], None]) -> None:
    """Calls `notice` when the module is about to run, but not when code only asks whether it exists."""
    sys.meta_path.insert(0, _Finder(name, notice, lambda _: None))
