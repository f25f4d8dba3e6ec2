"""The batch planner, which splits one step of a serving engine into decodes and prefills."""

import copy
import dataclasses
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from attnfuzz import _core
from attnfuzz._ops.subject import Subject
from attnfuzz._repro.calls import CallWriter
from attnfuzz._repro.checks import Check
from attnfuzz._subject import Declaration, T


@dataclass(frozen=True)
class Batch:
    """One step of a serving engine. The first three lists have an entry for each request."""

    scheduled: list[int]
    computed: list[int]
    prompt: list[int]
    padding_tokens: int
    threshold: int
    uniform: bool
    short_extends_as_decodes: bool
    reorder: bool
    cuts: list[int]
    """The boundaries between micro-batches, counted in packed tokens of the planned order."""


class Piece(NamedTuple):
    """The part of the request in one slot that falls into one micro-batch."""

    micro_batch: int
    slot: int
    q_len: int
    kv_len: int


@dataclass(frozen=True)
class Split:
    """Each part is a pair of counts: requests and tokens."""

    decodes: tuple[int, int]
    prefills: tuple[int, int]
    order: Sequence[int] | None = None
    """Which request is in each slot; None leaves them where they are."""
    three_way: Sequence[tuple[int, int]] = ()
    """Optional: decodes, extends and prefills."""
    pieces: Sequence[Piece] = ()


def _plain_answer(answer: object, requests: int) -> dict[str, Any]:
    """Turns a Split, or vLLM's four counts, into lists of int32 values that have the right lengths."""
    if isinstance(answer, Sequence) and len(answer) == 4:
        answer = Split((answer[0], answer[2]), (answer[1], answer[3]))
    if not isinstance(answer, Split):
        raise TypeError(f"the planner returned a {type(answer).__name__}, not an attnfuzz.Split")

    def ints(name: str, values: Sequence[int], count: int) -> list[int]:
        if len(values) != count:
            raise TypeError(f"{name} has {len(values)} entries, not {count}")
        return [max(min(int(value), 2**31 - 1), -(2**31)) for value in values]

    if len(answer.three_way) not in (0, 3):
        raise TypeError("three_way must have three parts")
    return {
        "order": ints("order", range(requests) if answer.order is None else answer.order, requests),
        "decodes": ints("decodes", answer.decodes, 2),
        "prefills": ints("prefills", answer.prefills, 2),
        "three_way": [ints("a part of three_way", part, 2) for part in answer.three_way],
        "pieces": [ints("a piece", piece, 4) for piece in answer.pieces],
    }


class _PlannerWriter(CallWriter):
    def check(self, fault: str) -> Check:
        """The rules are not repeated in a script, which only asserts that the answer has changed."""
        if fault != "wrong-split":
            return Check(["print(result)"])
        answer = self.subject.function(self.subject.argument(self.fields, ""))
        parts = vars(answer) if dataclasses.is_dataclass(answer) else {}
        parts = {name: part for name, part in parts.items() if part not in (None, ())}
        now = f"[{', '.join('result.' + name for name in parts)}]" if parts else "result"
        then = str(list(parts.values()) or answer)
        return Check(["print(result)", f'assert str({now}) != {then!r}, "this answer breaks the rule above"'])


class PlannerSubject(Subject):
    marker = "planner"
    writer_type = _PlannerWriter
    has_tensors = False

    def argument(self, fields: dict[str, Any], arrays: str) -> Batch:
        return Batch(**copy.deepcopy(fields))  # A planner may change the lists that it gets.

    def run(self, fields: dict[str, Any]) -> dict[str, Any]:
        return _plain_answer(self.function(self.argument(fields, "")), len(fields["scheduled"]))


def planner(*, without: Sequence[str] = ()) -> Callable[[T], T]:
    """Declares a function from a `Batch` to a `Split`. `without` lists the features that it lacks."""
    contract = {"features": [PlannerSubject.marker], "without": list(without)}
    _core.check_contract(json.dumps(contract))
    return Declaration(contract, "numpy", "host").mark
