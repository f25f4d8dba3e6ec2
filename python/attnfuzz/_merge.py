"""Subjects that merge two partial results of attention."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from attnfuzz import _arrays, _core
from attnfuzz._call import Array
from attnfuzz._subject import Declaration, _marking, contract_text, subject

T = TypeVar("T")


@dataclass(frozen=True, repr=False, eq=False)
class Merge:
    """One merge. Its arrays are views of guarded memory, and must not be used after the call."""

    a: Array
    """[tokens, heads, size], like b and out."""
    a_lse: Array
    """fp32 [heads, tokens], or [tokens, heads] with lse_layout="th". So are b_lse and lse."""
    b: Array
    b_lse: Array
    out: Array
    lse: Array | None
    """None unless the merged log-sum-exp is wanted."""
    stream: int
    """A cudaStream_t. With torch tensors it is also the current stream."""


def merger(
    *,
    arrays: Literal["torch", "numpy", "dlpack"] = "torch",
    device: Literal["cpu", "cuda", "host"] | None = None,
    **contract: Any,
) -> Callable[[T], T]:
    """Declares a function of a `Merge`. It writes `out` and `lse`, or returns the output or both.

    `arrays` and `device` are as for `subject`. Other keywords are keys of its contract, such as `dtypes`,
    `features`, `lse_base` and `lse_layout`.
    """
    subject(arrays=arrays, device=device)  # It refuses what these two cannot be.
    stated = json.loads(contract_text(contract))
    features = stated.get("features", [])
    if not isinstance(features, list):
        raise ValueError("features must be a list of names")
    stated["features"] = ["merge", *features]
    if "lse_base" in stated:
        stated["lse_base"] = str(stated["lse_base"])
    _core.check_contract(json.dumps(stated))
    return _marking(Declaration(stated, arrays, device, is_merger=True))


def run_merge(function: Callable[[Merge], Any], fields: dict[str, Any], arrays: str) -> None:
    wrap = {"torch": _arrays._as_torch, "numpy": _arrays._as_numpy, "dlpack": _core.Tensor.dlpack}[arrays]
    given: dict[str, Any] = {
        name: wrap(value) if isinstance(value, _core.Tensor) else value for name, value in fields.items()
    }
    merge = Merge(**given)
    with _arrays.on_stream(fields, arrays):
        result = function(merge)
        if arrays != "dlpack":
            _arrays.deliver(result, merge.out, merge.lse)
