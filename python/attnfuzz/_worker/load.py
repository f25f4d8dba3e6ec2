"""Loads the subjects that a word such as file.py:function names."""

import functools
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from attnfuzz._calling import Calling
from attnfuzz._ops.operations import subject_for
from attnfuzz._ops.subject import LoadError, Subject
from attnfuzz._shipping import unpack
from attnfuzz._subject import declaration_of


def import_root(path: Path) -> tuple[Path, str]:
    """Returns the folder to import the file from, and its module's full name, which includes any package."""
    path = path.resolve()
    parts = [] if path.name == "__init__.py" else [path.stem]
    folder = path.parent
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():
        parts.insert(0, folder.name)
        folder = folder.parent
    return folder, ".".join(parts)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise LoadError("there is no such file")
    folder, name = import_root(path)
    sys.path.insert(0, str(folder))
    if folder != path.resolve().parent:
        return importlib.import_module(name)
    # A file named like a module that is already in use must not take its place.
    name = f"attnfuzz_subject_{name}" if name in sys.modules or "." in name else name
    spec = importlib.util.spec_from_file_location(name, path.resolve())
    assert spec is not None and spec.loader is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _functions_in(module: ModuleType) -> list[str]:
    return [
        name
        for name, thing in vars(module).items()
        if callable(thing)
        and not name.startswith("_")
        and getattr(thing, "__module__", "") == module.__name__
    ]


def split_target(target: str) -> tuple[str, str]:
    source, _, name = (target, "", "") if target.endswith((".py", ".pkl")) else target.rpartition(":")
    return source, name


def load(target: str, calling_words: Sequence[str] = ()) -> list[Subject]:
    """If the target names only a file, this returns every subject that the file declares."""
    try:
        calling = Calling.parse(calling_words)
    except ValueError as error:
        raise LoadError(str(error)) from None
    source, name = split_target(target)
    if source.endswith(".pkl"):
        thing = unpack(Path(source))
        return [subject_for(getattr(thing, "__name__", Path(source).stem), thing, calling)]
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    others = ", ".join(_functions_in(module)) or "no functions"
    if not name:
        declared = [one for one in _functions_in(module) if declaration_of(getattr(module, one))]
        if not declared:
            raise LoadError(
                f"it declares no subject, so name a function, as in {source}:NAME; it has {others}"
            )
        return [subject_for(one, getattr(module, one), calling) for one in declared]
    try:
        thing = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise LoadError(f"{source} has nothing named {name}; it has {others}") from None
    return [subject_for(name, thing, calling)]
