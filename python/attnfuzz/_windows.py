"""Finds how a function counts a window whose parameter has no agreed meaning.

`sliding_window=w` shows a row w keys in some libraries and w + 1 in others, and some take a pair of sides.
A small call tells which: its scores are all equal, and its values mark the keys around the window's edge.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from enum import Enum
from typing import Any

import numpy as np

from attnfuzz._arrays import as_floats, from_host, make_call, to_host
from attnfuzz._call import Call


class Reading(Enum):
    PAIR = "(left, right)"
    BEFORE = "the keys before a row's own"
    IN_ALL = "the keys with a row's own"


_WINDOW = 2
# Rows and keys. A kernel may take only self-attention, or only decodes.
_LENGTHS = ((5, 37), (37, 37), (1, 37))


def _trial(fields: dict[str, Any], form: str, arrays: str, on_gpu: bool, rows: int, keys: int) -> Call:
    """One causal request with the types and head sizes of `fields`. For the last row, V's first column marks
    the key that lies `_WINDOW` before its own."""
    model = make_call(fields, "words")
    pages = -(-keys // model.page_size) if model.page_size else 0

    def array(values: Any, dtype: str = "int32") -> Any:
        return from_host(np.asarray(values), dtype, arrays, on_gpu)

    def tensor(name: str, tokens: int, marked: int | None = None) -> Any:
        paged = pages > 0 and name in "kv"
        values = np.zeros((pages * model.page_size if paged else tokens, 1, fields[name].shape[-1]))
        if marked is not None:
            values[marked, 0, 0] = 1
        if paged:
            values = values.reshape(pages, model.page_size, 1, -1)
        elif form != "thd":
            values = values[None] if form == "bshd" else values.reshape(1, 1, tokens, -1)
        return array(values, fields[name].dtype)

    unused: dict[str, Any] = {
        field.name: None for field in dataclasses.fields(Call) if "None" in str(field.type)
    }
    return dataclasses.replace(
        dataclasses.replace(model, **unused),
        q=tensor("q", rows),
        k=tensor("k", keys),
        v=tensor("v", keys, (rows if model.top_left else keys) - 1 - _WINDOW),
        out=tensor("out", rows),
        cu_seqlens_q=array([0, rows]),
        cu_seqlens_k=array([0, keys]),
        seqused_k=array([keys]),
        block_table=array([list(range(pages))]) if pages else None,
        max_seqlen_q=rows,
        max_seqlen_k=keys,
        causal=True,
        window_left=_WINDOW,
        window_right=-1,
        softcap=0.0,
        temperature_len=0,
        num_splits=0,
        chunk=0,
    )


def find_reading(
    run: Callable[[Call, Reading], Any],
    pair_first: bool,
    fields: dict[str, Any],
    form: str,
    arrays: str,
    on_gpu: bool,
) -> Reading:
    """`run` gives the function's output under a reading. A function that ignores or garbles the window gets
    a reading too, under which it then fails. If it takes none, this raises its first exception."""
    errors: list[Exception] = []
    for rows, keys in _LENGTHS[: 2 if fields["top_left"] else None]:
        for reading in (Reading.PAIR, Reading.BEFORE)[:: 1 if pair_first else -1]:
            try:
                out = run(_trial(fields, form, arrays, on_gpu, rows, keys), reading)
            except Exception as error:
                errors.append(error)
                continue
            if reading is Reading.PAIR:
                return reading
            last_row = as_floats(to_host(out)).ravel()[-fields["out"].shape[-1] :]
            return Reading.IN_ALL if last_row[0] == 0 else Reading.BEFORE
    raise errors[0]
