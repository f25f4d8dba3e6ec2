"""Reads a subject's code for abilities that no case tests: unused parameters and gradients."""

import ast
import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from attnfuzz._repro.source import names_in, with_needs
from attnfuzz._signature import REQUIRED, parameters_of
from attnfuzz._worker.origins import ARRAY_LIBRARIES

T = TypeVar("T")

_kernels_by_id: dict[int, Callable[[], list[Any]]] = {}
_DIFFERENTIABLE_ATTENTION = re.compile(r"(scaled_)?dot_product_attention|flex_attention|varlen_attn")
_MOST_VISITS = 2000


def adapts(kernels: Callable[[], list[Any]]) -> Callable[[T], T]:
    """Lists the library functions that a ready subject calls. It must pass their options by name."""

    def mark(thing: T) -> T:
        _kernels_by_id[id(thing)] = kernels
        return thing

    return mark


def _optional_parameters(function: Any) -> list[str]:
    return [name for name, one in parameters_of(function).items() if one.default is not REQUIRED]


def _keywords_in(source: str) -> Iterator[str]:
    """Yields the keywords and dictionary keys whose value is not None."""
    for node in ast.walk(ast.parse(source)):
        pairs: list[tuple[object, ast.expr]] = []
        if isinstance(node, ast.keyword):
            pairs = [(node.arg, node.value)]
        elif isinstance(node, ast.Dict):
            pairs = list(zip((getattr(key, "value", None) for key in node.keys), node.values, strict=True))
        yield from (str(name) for name, value in pairs if ast.unparse(value) != "None")


def default_parameters(thing: Any, run: Callable[..., Any]) -> list[str]:
    """Returns a subject's optional parameters, or those that a ready subject never passes to its kernels."""
    if id(thing) not in _kernels_by_id:
        first = next(iter(parameters_of(run)), None)
        return [name for name in _optional_parameters(run) if name != first]
    passed = set(_keywords_in("\n".join(with_needs(thing)[1])))
    optional = (name for kernel in _kernels_by_id[id(thing)]() for name in _optional_parameters(kernel))
    return [name for name in dict.fromkeys(optional) if name not in passed]


def _package_of(thing: object) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _used_by(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        names = names_in(thing.__code__)
        used = [thing.__globals__.get(name) for name in names]
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                used.append(cell.cell_contents)
        modules = [one for one in used if isinstance(one, ModuleType)]
        return used + [vars(module).get(name) for module in modules for name in names]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func]
    return list(vars(thing).values()) if isinstance(thing, type) else [type(thing)]


def _defines_backward(thing: Any) -> bool:
    kind = thing if isinstance(thing, type) else type(thing)
    if kind.__name__ == "CustomOpDef":
        return getattr(thing, "_backward_fn", None) is not None
    if kind.__name__ in ("custom_vjp", "custom_jvp"):
        return True
    return _package_of(kind) not in ARRAY_LIBRARIES and "backward" in vars(kind)


def has_gradients(subject: Any, arrays: str) -> bool:
    """Whether the subject's code reaches a backward pass, a library's differentiable attention, or a softmax
    that PyTorch differentiates. Nothing is run."""
    names = {str(getattr(subject, "__name__", ""))} if _package_of(subject) in ARRAY_LIBRARIES else set()
    waiting, seen = [subject], {id(subject): subject}
    while waiting and len(seen) < _MOST_VISITS:
        thing = waiting.pop(0)
        if _defines_backward(thing):
            return True
        if _package_of(thing) in ARRAY_LIBRARIES:
            continue
        if isinstance(thing, FunctionType):
            names.update(names_in(thing.__code__))
        new = {id(one): one for one in _used_by(thing) if callable(one) and id(one) not in seen}
        seen.update(new)
        waiting += new.values()
    by_autograd = arrays == "torch" and "softmax" in names and not names & {"detach", "no_grad", "numpy"}
    return by_autograd or any(map(_DIFFERENTIABLE_ATTENTION.fullmatch, names))
