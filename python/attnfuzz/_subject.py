"""The declaration that a decorator attaches to a function or a class to make it a subject."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, get_args

from attnfuzz._arrays import FORMATS

T = TypeVar("T")
Arrays = Literal["torch", "numpy", "dlpack"]
Device = Literal["cpu", "cuda", "host"]


@dataclass(frozen=True)
class Declaration:
    contract: dict[str, Any] = field(default_factory=dict)
    arrays: str = "torch"
    device: str | None = None

    def __post_init__(self) -> None:
        check_choice("arrays", self.arrays, get_args(Arrays))
        check_choice("device", self.device, (None, *get_args(Device)))
        if self.arrays == "numpy" and self.device == "cuda":
            raise ValueError('NumPy arrays are in host memory; say device="host" and move them yourself')

    def mark(self, thing: T) -> T:
        thing.__attnfuzz__ = self  # type: ignore[attr-defined]
        return thing


def check_choice(name: str, value: object, allowed: tuple[str | None, ...]) -> None:
    if value not in allowed:
        raise ValueError(f"{name} must be one of {', '.join(filter(None, allowed))}, not {value!r}")


def declaration_of(thing: object) -> Declaration | None:
    found = getattr(thing, "__attnfuzz__", None)
    return found if isinstance(found, Declaration) else None


def contract_text(contract: dict[str, Any]) -> str:
    """Writes JSON. A list may also be a set or a range, and a type may be that of torch, NumPy or JAX."""

    def plain(value: Any) -> Any:
        if isinstance(value, set | frozenset | range):
            return sorted(value, key=lambda one: one if isinstance(one, int) else str(one))
        if (dtype := str(getattr(value, "__name__", value)).rpartition(".")[2]) not in FORMATS:
            raise TypeError(f"a contract cannot hold {value!r}")
        return FORMATS[dtype].name

    return json.dumps(contract, default=plain)


def marked_contract(marker: str, contract: dict[str, Any]) -> dict[str, Any]:
    """Returns the contract as JSON would hold it, with the feature that names its operation."""
    stated: dict[str, Any] = json.loads(contract_text(contract))
    features = stated.get("features", [])
    if not isinstance(features, list):
        raise ValueError("features must be a list of names")
    return stated | {"features": [marker, *features]}
