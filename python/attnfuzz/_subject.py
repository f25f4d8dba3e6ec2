"""The decorators that make a function or a class a subject."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from attnfuzz import _core
from attnfuzz._arrays import short_type_name

T = TypeVar("T")
MARK = "__attnfuzz__"


@dataclass(frozen=True)
class Declaration:
    contract: dict[str, Any] = field(default_factory=dict)
    arrays: str = "torch"
    device: str | None = None
    is_planner: bool = False
    is_merger: bool = False


def declaration_of(thing: object) -> Declaration | None:
    found = getattr(thing, MARK, None)
    return found if isinstance(found, Declaration) else None


def contract_text(contract: dict[str, Any]) -> str:
    """Lists may be any iterable, and types those of torch or NumPy."""

    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset | range):
            return sorted(value, key=lambda one: one if isinstance(one, int) else str(one))
        if (name := short_type_name(value)) is None:
            raise TypeError(f"a contract cannot hold {value!r}")
        return name

    return json.dumps(contract, default=plain)


def _marking(declaration: Declaration) -> Callable[[T], T]:
    def mark(thing: T) -> T:
        setattr(thing, MARK, declaration)
        return thing

    return mark


def subject(
    *,
    layout: Literal["thd", "bshd", "bhsd"] | None = None,
    arrays: Literal["torch", "numpy", "dlpack"] = "torch",
    device: Literal["cpu", "cuda", "host"] | None = None,
    **contract: Any,
) -> Callable[[T], T]:
    """Declares a subject, and leaves it as it is.

    It is a function of a `Call`; a class with `run(call)` and, if it needs them, `setup(capacities)`,
    `plan(call)` and `teardown()`; or a function with one of the usual signatures.

    `device` is the only one that it runs on; "host" gives it arrays in host memory whatever the device, to
    move itself. Other keywords are keys of its contract, such as `dtypes`, `head_dims` and `features`.
    """
    for name, value, allowed in (
        ("layout", layout, (None, "thd", "bshd", "bhsd")),
        ("arrays", arrays, ("torch", "numpy", "dlpack")),
        ("device", device, (None, "cpu", "cuda", "host")),
    ):
        if value not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(filter(None, allowed))}, not {value!r}")
    if arrays == "numpy" and device == "cuda":
        raise ValueError('NumPy arrays are in host memory; say device="host" and move them yourself')
    if layout is not None:
        contract["form"] = layout
    text = contract_text(contract)
    # A usual signature brings a form of its own.
    _core.check_contract(text if layout else contract_text({"form": "bshd", **contract}))
    return _marking(Declaration(json.loads(text), arrays, device))


def planner(*, without: Sequence[str] = ()) -> Callable[[T], T]:
    """Declares a batch planner: a function from a `Batch` to a `Split`. `without` is what it lacks."""
    contract = {"features": ["planner"], "without": list(without)}
    _core.check_contract(json.dumps(contract))
    return _marking(Declaration(contract, "numpy", "host", is_planner=True))
