"""The merge of two partial results of attention."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attnfuzz import _core
from attnfuzz._arrays import Array
from attnfuzz._ops.subject import Subject
from attnfuzz._subject import Arrays, Declaration, Device, T, marked_contract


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


class MergeSubject(Subject):
    marker = "merge"
    argument_type = Merge


def merger(*, arrays: Arrays = "torch", device: Device | None = None, **contract: Any) -> Callable[[T], T]:
    """Declares a function of a `Merge`. It writes `out` and `lse`, or returns the output or both.

    `arrays` and `device` are as for `subject`. Other keywords are keys of its contract, such as `dtypes`,
    `features`, `lse_base` and `lse_layout`.
    """
    stated = marked_contract(MergeSubject.marker, contract)
    if "lse_base" in stated:
        stated["lse_base"] = str(stated["lse_base"])
    _core.check_contract(json.dumps(stated))
    return Declaration(stated, arrays, device).mark
