"""What a batch planner is given, and answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple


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
    """Where micro-batches meet, in packed tokens of the planned order."""


class Piece(NamedTuple):
    """What one micro-batch has of the request in one slot."""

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


def plain_answer(answer: object, batch: Batch) -> dict[str, Any]:
    """A planner's answer as lists of ints of the right lengths. It may be a Split, or vLLM's four counts."""
    if isinstance(answer, Sequence) and len(answer) == 4:
        answer = Split((answer[0], answer[2]), (answer[1], answer[3]))
    if not isinstance(answer, Split):
        raise TypeError(f"the planner returned a {type(answer).__name__}, not an attnfuzz.Split")

    def ints(name: str, values: Sequence[int], count: int) -> list[int]:
        if len(values) != count:
            raise TypeError(f"{name} has {len(values)} entries, not {count}")
        return [max(min(int(value), 2**31 - 1), -(2**31)) for value in values]

    requests = len(batch.scheduled)
    if len(answer.three_way) not in (0, 3):
        raise TypeError("three_way must have three parts")
    return {
        "order": ints("order", range(requests) if answer.order is None else answer.order, requests),
        "decodes": ints("decodes", answer.decodes, 2),
        "prefills": ints("prefills", answer.prefills, 2),
        "three_way": [ints("a part of three_way", part, 2) for part in answer.three_way],
        "pieces": [ints("a piece", piece, 4) for piece in answer.pieces],
    }
