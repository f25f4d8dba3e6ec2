"""Finds out how a function counts a window whose parameter has no agreed meaning.

With `sliding_window=w`, a row sees w keys in some libraries and w + 1 in others, and some take a pair.
A small call tells them apart: its scores are all equal, and V marks the key at the window's edge.
"""

import dataclasses
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from attnfuzz._arrays import as_floats, from_host, to_host
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.families import TABLE_OPTIONS, WINDOW
from attnfuzz._ops.attention.views import make_call


class Convention(Enum):
    """Each value is the expression that is passed as the window."""

    PAIR = WINDOW.value
    WITHOUT_OWN_KEY = "call.window_left"
    WITH_OWN_KEY = "min(call.window_left + 1, 2**31 - 1)"


_WINDOW = 2
# These are rows and keys. There are several pairs because a kernel may take only self-attention, or decodes.
_LENGTHS = ((5, 37), (37, 37), (1, 37), (256, 256))


def _named_cache(name: str | None, k: Any, v: Any) -> tuple[Any, ...]:
    """There is one KV head, and K is all zeros."""
    if name is None:
        return ()
    pages, slots, _, size = k.shape
    if name != "vllm_v0":
        return tuple(x.reshape(pages, 1, slots, -1) if name == "PHSD" else x for x in (k, v))
    by_column = v.swapaxes(1, 3).reshape(-1).reshape(pages, 1, -1, slots)
    return k.reshape(pages, 1, size * k.itemsize // 16, slots, -1), by_column


class WindowProbe(NamedTuple):
    fields: dict[str, Any]
    """The small call takes its types, head sizes and page size from these."""
    form: str
    arrays: str
    on_gpu: bool
    only_decodes: bool

    def _call(self, rows: int, keys: int) -> Call:
        """Makes one causal request. V's first column marks the key `_WINDOW` before the last row's own."""
        model = make_call(self.fields, self.arrays)
        pages = -(-keys // model.page_size) if model.page_size else 0

        def array(values: Any, dtype: str = "int32") -> Any:
            return from_host(np.asarray(values), dtype, arrays=self.arrays, on_gpu=self.on_gpu)

        def tensor(name: str, tokens: int, marked: int | None = None) -> Any:
            paged = pages > 0 and name in "kv"
            values = np.zeros((pages * model.page_size if paged else tokens, 1, self.fields[name].shape[-1]))
            if marked is not None:
                values[marked, 0, 0] = 1
            if paged:
                values = values.reshape(pages, model.page_size, 1, -1)
            elif self.form != "thd":
                values = values[None] if self.form == "bshd" else values.reshape(1, 1, tokens, -1)
            return array(values, self.fields[name].dtype)

        off: dict[str, Any] = {option.name: option.off for option in TABLE_OPTIONS}
        off |= {field.name: None for field in dataclasses.fields(Call) if "None" in str(field.type)}
        k, v = tensor("k", keys), tensor("v", keys, (rows if model.top_left else keys) - 1 - _WINDOW)
        return dataclasses.replace(
            dataclasses.replace(model, **off),
            q=tensor("q", rows),
            k=k,
            v=v,
            cache=_named_cache(model.cache_layout, k, v),
            out=tensor("out", rows),
            cu_seqlens_q=array([0, rows]),
            cu_seqlens_k=array([0, keys]),
            seqused_k=array([keys]),
            block_table=array([list(range(pages))]) if pages else None,
            max_seqlen_q=rows,
            max_seqlen_k=keys,
            causal=True,
            window_left=_WINDOW,
            num_splits=0,
        )

    def find_convention(self, run: Callable[[Call, Convention], Any], pair_first: bool) -> Convention:
        """`run` returns the function's output under a convention. A function with a broken window gets one
        too, and fails later. If the function refuses every call, this raises its first exception."""
        errors: list[Exception] = []
        for rows, keys in _LENGTHS:
            if (self.fields["top_left"] and rows <= _WINDOW) or (self.only_decodes and rows > 1):
                continue
            for convention in (Convention.PAIR, Convention.WITHOUT_OWN_KEY)[:: 1 if pair_first else -1]:
                try:
                    out = run(self._call(rows, keys), convention)
                except Exception as error:
                    errors.append(error)
                    continue
                if convention is Convention.PAIR:
                    return convention
                last_row = as_floats(to_host(out)).ravel()[-self.fields["out"].shape[-1] :]
                return Convention.WITH_OWN_KEY if last_row[0] == 0 else convention
        raise errors[0]
