"""Reads a function's parameters. For a compiled function they come from its docstring or its schema."""

import ast
import contextlib
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

REQUIRED = inspect.Parameter.empty
UNKNOWN = object()


class Parameter(NamedTuple):
    default: object
    """This is REQUIRED if there is no default, and UNKNOWN if a docstring shows one that is not a literal."""
    positional: bool = False
    """Whether the parameter is positional-only."""


Parameters = dict[str, Parameter]


def _split(text: str) -> list[str]:
    """Splits `text` at its top-level commas, and stops at the first unmatched closing parenthesis."""
    parts, depth = [""], 0
    for token in re.findall(r"""'[^']*'|"[^"]*"|->|.""", text, re.DOTALL):
        depth += (token in "([{<") - (token in ")]}>")
        if depth < 0:
            break
        if token == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts if part.strip()]


def _from_line(text: str) -> Parameters:
    """Reads `q: Tensor, causal: bool = False)` as pybind11 and nanobind write it, or a torch schema's
    `Tensor(a!) q, bool causal=False)`."""
    found: Parameters = {}
    for part in _split(text):
        if part == "/":
            found = {name: one._replace(positional=True) for name, one in found.items()}
        head, equals, default = part.partition("=")
        name = re.search(r"\w+$", head.partition(":")[0].strip())
        if name is None or part.startswith("*"):
            continue
        try:
            value = ast.literal_eval(default.strip()) if equals else REQUIRED
        except (ValueError, SyntaxError):
            value = UNKNOWN
        found[name.group()] = Parameter(value)
    return found


def _from_text(function: object) -> Parameters:
    operator = getattr(function, "_opoverload", None) or getattr(function, "default", function)
    schema = getattr(operator, "_schema", None)
    text = str(schema) if schema is not None else inspect.getdoc(function) or ""
    lines = re.finditer(r"^\s*(?:\d+\. )?[\w.:]+\(", text, re.MULTILINE)
    # Of several overloads, take the one with the most parameters.
    return max((_from_line(text[line.end() :]) for line in lines), key=len, default={})


def is_autograd_function(thing: object) -> bool:
    bases = thing.__mro__ if isinstance(thing, type) else ()
    return any((one.__module__, one.__name__) == ("torch.autograd.function", "Function") for one in bases)


def _of_autograd_function(kind: Any) -> Parameters:
    """`apply` takes no keywords. The context comes first, unless the class has its own `setup_context`."""
    listed = list(parameters_of(kind.forward).items())
    has_context = kind.setup_context.__module__.startswith("torch.autograd")
    return {name: one._replace(positional=True) for name, one in listed[has_context:]}


def _of_partial(partial: functools.partial[Any]) -> Parameters:
    left = dict(list(parameters_of(partial.func).items())[len(partial.args) :])
    return left | {name: Parameter(value) for name, value in partial.keywords.items()}


def _value_of(node: ast.expr, scope: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, scope), node.attr, None)
    return scope.get(node.id) if isinstance(node, ast.Name) else None


def _passed_on(function: Any, listed: list[inspect.Parameter], depth: int) -> Parameters:
    """Returns the parameters that a wrapper's *args and **kwargs reach in the function that it calls."""
    stars = {one.kind: one.name for one in listed if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)}
    plain = getattr(function, "__func__", function)
    calls: list[ast.Call] = []
    scope: dict[str, Any] = {}
    with contextlib.suppress(
        OSError, TypeError, SyntaxError, ValueError
    ):  # It has no source, or is no function.
        variables = inspect.getclosurevars(plain)
        scope = {**plain.__globals__, **variables.nonlocals, "self": getattr(function, "__self__", None)}
        tree = ast.parse(textwrap.dedent(inspect.getsource(plain)))
        calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in calls:
        callee = _value_of(call.func, scope)
        by_position = [one for one in call.args if isinstance(one, ast.Starred)]
        by_name = [one.value for one in call.keywords if one.arg is None]
        has_args = stars.get(inspect.Parameter.VAR_POSITIONAL, "") in (
            ast.unparse(one.value) for one in by_position
        )
        has_kwargs = stars.get(inspect.Parameter.VAR_KEYWORD, "") in map(ast.unparse, by_name)
        if not callable(callee) or not (has_args or has_kwargs):
            continue
        given = {one.arg for one in call.keywords}
        rest = list(parameters_of(callee, depth - 1).items())[len(call.args) - len(by_position) :]
        return {
            name: one._replace(positional=one.positional or not has_kwargs)
            for name, one in rest
            if name not in given and (has_args or not one.positional)
        }
    return {}


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    try:
        listed = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return False
    return any(one.kind is one.VAR_KEYWORD for one in listed)


def parameters_of(function: Callable[..., Any], depth: int = 4) -> Parameters:
    """For a torch module, these are the parameters of `forward`. *args and **kwargs stand for the parameters
    that they are passed on to, through at most `depth` wrappers."""
    if isinstance(function, functools.partial):
        return _of_partial(function)
    if is_autograd_function(getattr(function, "__self__", None)):
        return _of_autograd_function(function.__self__)  # type: ignore[attr-defined]
    inner = getattr(function, "forward", function)
    try:
        listed = list(inspect.signature(inner).parameters.values())
    except (TypeError, ValueError):
        return _from_text(function)
    named = {
        one.name: Parameter(one.default, one.kind is one.POSITIONAL_ONLY)
        for one in listed
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    if not named and (from_text := _from_text(function)):
        return from_text
    if len(named) == len(listed):
        return named
    wrapper = inspect.unwrap(inner if inspect.isroutine(inner) else inner.__call__)  # type: ignore[operator]
    passed = _passed_on(wrapper, listed, depth) if depth > 0 else {}
    if any(one.positional for one in passed.values()):
        named = {name: one._replace(positional=True) for name, one in named.items()}
    return named | {name: one for name, one in passed.items() if name not in named}


def name_of(function: object) -> str:
    """Returns the name of the function itself, inside any partial application."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
