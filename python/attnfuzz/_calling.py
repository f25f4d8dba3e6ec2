"""What the user has said about how to call a function: --layout, --bind and --set."""

import argparse
import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

LAYOUTS = ("thd", "bshd", "bhsd")
LIBRARY_OF = {"torch": "torch", "tl": "triton.language", "jnp": "jax.numpy"}
"""An argument's expression may use these names for modules."""


def _expression(text: str) -> str:
    """Takes a Python literal or a name such as torch.float16. Anything else is a string."""
    if re.fullmatch(rf"({'|'.join(LIBRARY_OF)})\.[a-z]\w*", text, re.ASCII):
        return text
    try:
        value = ast.literal_eval({"true": "True", "false": "False", "none": "None"}.get(text, text))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return repr(text)
    return repr(value)


def _pairs(flag: str, words: Sequence[str], value: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, equals, text = (part.strip() for part in word.partition("="))
        if not equals or not name.isidentifier():
            raise ValueError(f'--{flag} must be PARAMETER={value}, not "{word}"')
        if pairs.setdefault(name, text) != text:
            raise ValueError(f"--{flag} gives {name} twice")
    return pairs


@dataclass(frozen=True)
class Calling:
    layout: str | None = None
    roles: dict[str, str] = field(default_factory=dict)
    """For a parameter, the usual name that it stands for."""
    fixed: dict[str, str] = field(default_factory=dict)
    """For a parameter, the expression that it always gets."""

    @staticmethod
    def parse(words: Sequence[str]) -> "Calling":
        """Raises ValueError with a message for the user."""
        parser = argparse.ArgumentParser()
        parser.add_argument("--layout")
        parser.add_argument("--bind", action="append", default=[])
        parser.add_argument("--set", action="append", default=[])
        given = parser.parse_args(words)
        if given.layout is not None and given.layout.lower() not in LAYOUTS:
            raise ValueError(f'--layout must be one of {", ".join(LAYOUTS)}, not "{given.layout}"')
        roles, values = _pairs("bind", given.bind, "ROLE"), _pairs("set", given.set, "VALUE")
        if both := roles.keys() & values.keys():
            raise ValueError(f"both --bind and --set name {', '.join(sorted(both))}")
        fixed = {name: _expression(text) for name, text in values.items()}
        return Calling(given.layout and given.layout.lower(), roles, fixed)
