"""Reads a function's parameters. For a compiled function they come from its docstring or its schema."""

import ast
import inspect
import re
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
    schema = getattr(getattr(function, "default", function), "_schema", None)
    text = str(schema) if schema is not None else inspect.getdoc(function) or ""
    lines = re.finditer(r"^\s*(?:\d+\. )?[\w.:]+\(", text, re.MULTILINE)
    # Of several overloads, take the one with the most parameters.
    return max((_from_line(text[line.end() :]) for line in lines), key=len, default={})


def parameters_of(function: Callable[..., Any]) -> Parameters:
    """Leaves out *args and **kwargs. For a torch module it returns the parameters of `forward`."""
    try:
        listed = inspect.signature(getattr(function, "forward", function)).parameters.values()
    except (TypeError, ValueError):
        return _from_text(function)
    named = {
        one.name: Parameter(one.default, one.kind is one.POSITIONAL_ONLY)
        for one in listed
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
    }
    return named or _from_text(function)
