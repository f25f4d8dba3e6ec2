"""From a word such as file.py:function to the subjects that it names."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from attnfuzz import _families, _shipping
from attnfuzz._no_glue import NoGlue
from attnfuzz._signature import REQUIRED, parameters_of
from attnfuzz._subject import Declaration, declaration_of


class LoadError(Exception):
    """Its words are all that the user needs."""


@dataclass(frozen=True)
class Loaded:
    name: str
    thing: Any
    declaration: Declaration
    no_glue: NoGlue | None = None

    @property
    def is_ready(self) -> bool:
        return str(getattr(self.thing, "__module__", "")).startswith("attnfuzz.ready.")


def import_root(path: Path) -> tuple[Path, str]:
    """The folder from which the file is imported, and its name there: its package's, if it is in one."""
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


def _takes_jax_arrays(function: Any) -> bool:
    homes = (getattr(function, "__module__", ""), type(function).__module__)
    in_jax = any(str(home).partition(".")[0] in ("jax", "jaxlib", "flax") for home in homes)
    return in_jax or ("jax" in sys.modules and "torch" not in sys.modules)


def _recognise(name: str, thing: Any) -> Loaded:
    declaration = declaration_of(thing) or Declaration()
    if declaration.is_merger:
        return Loaded(name, thing, declaration)
    if declaration.is_planner or (hasattr(thing, "run") and not type(thing).__module__.startswith("triton")):
        return Loaded(name, thing, declaration)
    if type(thing).__module__.startswith("triton"):
        raise LoadError("it is a Triton kernel; name the Python function that launches it")
    if not callable(thing):
        raise LoadError(f"it is a {type(thing).__name__}, which cannot be called")
    parameters = parameters_of(thing)
    family = _families.family_of(name, parameters)
    if family is not None and not inspect.isclass(thing):
        if declaration.arrays == "torch" and _takes_jax_arrays(thing):
            raise LoadError(
                "it takes JAX arrays, and a function without glue gets torch tensors. The ready subjects "
                "jax-xla and jax-cudnn check jax.nn.dot_product_attention. To check a function of your own, "
                'wrap it under @attnfuzz.subject(arrays="numpy", device="host", layout=...)'
            )
        try:
            return Loaded(name, thing, declaration, NoGlue(thing, parameters, family, declaration))
        except TypeError as error:
            raise LoadError(f"{error}; wrap it in a function under @attnfuzz.subject") from None
    required = [one for one, parameter in parameters.items() if parameter.default is REQUIRED]
    if len(required) == 1 and (declaration_of(thing) or required == ["call"]):
        return Loaded(name, thing, declaration)
    raise LoadError(
        f"its parameters ({', '.join(parameters)}) are not those of flash_attn_varlen_func, flash_attn_func, "
        "flash_attn_with_kvcache or scaled_dot_product_attention, so the order of its axes is unknown; "
        "wrap it in a function of one attnfuzz.Call under @attnfuzz.subject(layout=...)"
    )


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


def load(target: str) -> list[Loaded]:
    """A file without a name gives all the subjects that it declares."""
    source, name = split_target(target)
    if source.endswith(".pkl"):
        thing = _shipping.unpack(Path(source))
        return [_recognise(getattr(thing, "__name__", Path(source).stem), thing)]
    module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    others = ", ".join(_functions_in(module)) or "no functions"
    if not name:
        declared = [one for one in _functions_in(module) if declaration_of(getattr(module, one))]
        if not declared:
            raise LoadError(
                f"it declares no subject, so name a function, as in {source}:NAME; it has {others}"
            )
        return [_recognise(one, getattr(module, one)) for one in declared]
    try:
        thing = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise LoadError(f"{source} has nothing named {name}; it has {others}") from None
    return [_recognise(name, thing)]
