"""Packed, dense and paged tensors, cut into the requests that the oracle takes."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnfuzz._arrays import as_floats, fp8_name, to_host
from attnfuzz._call import Array
from attnfuzz._check import Failed

Host = NDArray[Any]
Floats = list[float]

_FLASH_KEYWORDS = {"softmax_scale", "window_size", "softcap", "alibi_slopes", "cache_seqlens", "block_table"}
_SDPA_KEYWORDS = {"is_causal", "attn_mask", "enable_gqa"}


@dataclass(frozen=True)
class Requests:
    layout: str
    out_shape: tuple[int, ...]
    q_starts: list[int]
    """For the layout "thd"."""
    inputs: list[tuple[Host, Host, Host, Host | None, Floats, Floats, Floats, Floats]]
    """Q, K, V, the mask, ALiBi's slopes, and the three descales."""
    fp8_dtype: str | None

    def shaped(self, rows: Host) -> Host:
        """[all rows, H, D] in the shape of the output. Rows that no request has are NaN."""
        if self.layout == "thd":
            return np.concatenate([rows, np.full((self.out_shape[0] - len(rows), *rows.shape[1:]), np.nan)])
        dense = rows.reshape(len(self.inputs), len(rows) // len(self.inputs), *rows.shape[1:])
        return dense.swapaxes(1, 2) if self.layout == "bhsd" else dense

    def shaped_lse(self, rows: Host) -> Host:
        lse = self.shaped(rows)[..., 0]
        return lse if self.layout == "bhsd" else lse.swapaxes(-1, -2)

    def split_outputs(self, out: Host, lse: Host | None) -> list[tuple[Host, Host | None]]:
        *outer, _ = self.out_shape
        lse_shape = tuple(outer if self.layout == "bhsd" else (*outer[:-2], outer[-1], outer[-2]))
        for name, array, shape in (("out", out, self.out_shape), ("lse", lse, lse_shape)):
            if array is not None and array.shape != shape:
                raise Failed(
                    f"{name} has shape {list(array.shape)}, but as {self.layout} it must be {list(shape)}"
                )
        outs = _cut(out, self.layout, self.q_starts)
        if lse is None:
            return [(one, None) for one in outs]
        lses = _cut(lse.swapaxes(-1, -2)[..., None], "thd" if self.layout == "thd" else "bshd", self.q_starts)
        return list(zip(outs, lses, strict=True))


def floats(name: str, array: Array) -> Host:
    host = to_host(array)
    if host.dtype not in (np.float16, np.float32, np.uint16):
        raise TypeError(f"{name} is of {host.dtype}; give it as the kernel had it, in fp16, bf16 or fp32")
    return host


def _tensors(q: Array, k: Array, v: Array) -> tuple[list[Host], list[str | None]]:
    """With FP8 as plain bytes, and the name of each one's FP8 type."""
    hosts = [to_host(array) for array in (q, k, v)]
    names = [fp8_name(host) for host in hosts]
    if names[1] != names[2] or names[0] not in (None, names[1]):
        raise TypeError("k and v must be of the same FP8 type, and so must q if it is of any")
    if hosts[1].dtype == np.uint8:
        raise TypeError("k is of uint8; view it as the FP8 type that it holds")
    return [
        host.view(np.uint8) if fp8 else floats(name, host)
        for name, host, fp8 in zip("qkv", hosts, names, strict=True)
    ], names


def _descales(name: str, given: Array | None, in_fp8: bool, batch: int, heads: int) -> list[Floats]:
    if given is None:
        return [[]] * batch
    values = as_floats(to_host(given))
    if values.shape not in ((), (1,), (heads,), (batch, heads)):
        raise ValueError(f"{name} has shape {list(values.shape)}, not [], [KV heads] or [requests, KV heads]")
    if not in_fp8:
        if (values != 1).any():
            raise ValueError(f"{name} is not 1, but {name[0]} is not of an FP8 type")
        return [[]] * batch
    if not ((values >= 2.0**-20) & (values <= 2.0**20)).all():
        raise ValueError(f"{name} must be from 2^-20 to 2^20")
    rows: list[Floats] = np.broadcast_to(values, (batch, heads)).tolist()
    return rows


def _cut(array: Host, layout: str, starts: list[int]) -> list[Host]:
    if layout == "thd":
        return [array[start:end] for start, end in pairwise(starts)]
    return list(array.swapaxes(1, 2) if layout == "bhsd" else array)


def _layout(q: Host, k: Host, options: dict[str, Any]) -> str:
    layout = options.get("layout")
    if layout is None and q.ndim == 4:
        flash, sdpa = bool(options.keys() & _FLASH_KEYWORDS), bool(options.keys() & _SDPA_KEYWORDS)
        fitting = [
            name
            for name, axis, named in (("bshd", 2, flash or not sdpa), ("bhsd", 1, sdpa or not flash))
            if named and k.ndim == 4 and k.shape[axis] > 0 and q.shape[axis] % k.shape[axis] == 0
        ]
        if len(fitting) != 1:
            raise ValueError(
                f'say layout="bshd" or layout="bhsd": q {list(q.shape)} and k {list(k.shape)} '
                "do not settle which axis has the heads"
            )
        return fitting[0]
    layout = layout or "thd"
    if layout not in ("thd", "bshd", "bhsd"):
        raise ValueError(f"layout must be thd, bshd or bhsd, not {layout!r}")
    if q.ndim != len(layout):
        raise ValueError(f"q has shape {list(q.shape)}, but the layout {layout} has {len(layout)} axes")
    return str(layout)


def _starts(name: str, options: dict[str, Any], tokens: int | None) -> list[int]:
    if options.get(name) is None:
        return [0, tokens or 0]
    starts: list[int] = to_host(options[name]).reshape(-1).tolist()
    if starts[:1] != [0] or starts != sorted(starts) or (tokens is not None and starts[-1] > tokens):
        raise ValueError(f"{name} must rise from 0" + ("" if tokens is None else f" to at most {tokens}"))
    return starts


def _used_keys(options: dict[str, Any], batch: int) -> list[int] | None:
    name = "seqused_k" if options.get("seqused_k") is not None else "cache_seqlens"
    if options.get(name) is None:
        return None
    used = to_host(options[name])
    if used.shape not in ((), (batch,)) or (used < 0).any():
        raise ValueError(f"{name} must have a length for each of the {batch} requests")
    lengths: list[int] = np.broadcast_to(used, (batch,)).tolist()
    return lengths


def _gather(cache: Host, table: Host, lengths: list[int]) -> list[Host]:
    if cache.ndim != 4 or table.ndim != 2 or len(table) != len(lengths):
        raise ValueError("with a block_table of [requests, width], k and v must be [pages, page_size, H, D]")
    found = []
    for request, (row, keys) in enumerate(zip(table, lengths, strict=True)):
        pages = row[: -(-keys // cache.shape[1])]
        if len(pages) * cache.shape[1] < keys or ((pages < 0) | (pages >= len(cache))).any():
            raise ValueError(f"row {request} of block_table does not list pages of the cache for {keys} keys")
        found.append(cache[pages].reshape(-1, *cache.shape[2:])[:keys])
    return found


def _keys(cache: Host, layout: str, batch: int, options: dict[str, Any]) -> list[Host]:
    used = _used_keys(options, batch)
    if options.get("block_table") is not None:
        if used is None and options.get("cu_seqlens_k") is None:
            raise ValueError("a block_table needs seqused_k, cache_seqlens or cu_seqlens_k")
        lengths = used or [end - start for start, end in pairwise(_starts("cu_seqlens_k", options, None))]
        return _gather(cache, to_host(options["block_table"]), lengths)
    if cache.ndim != len(layout):
        raise ValueError(f"k and v must have {len(layout)} axes like q, unless there is a block_table")
    parts = _cut(cache, layout, _starts("cu_seqlens_k", options, len(cache)))
    parts = parts * batch if len(parts) == 1 and layout != "thd" else parts
    if used is None or len(parts) != batch:
        return parts
    if any(keys > len(part) for part, keys in zip(parts, used, strict=True)):
        raise ValueError("a request uses more keys than k has")
    return [part[:keys] for part, keys in zip(parts, used, strict=True)]


def _as_bias(name: str, mask: Array) -> Host:
    host = to_host(mask)
    return np.where(host, np.float16(0), np.float16("-inf")) if host.dtype == bool else floats(name, host)


def _flat_biases(mask: Array, qs: list[Host], ks: list[Host]) -> list[Host | None]:
    flat = to_host(mask)
    starts = [0, *accumulate(len(q) * len(k) for q, k in zip(qs, ks, strict=True))]
    if flat.dtype != bool or flat.shape != (starts[-1],):
        raise ValueError(
            f"custom_mask must be {starts[-1]} bools: each request's [q_len, kv_len], end to end"
        )
    return [
        np.broadcast_to(part.reshape(len(q), 1, len(k)), (*q.shape[:2], len(k)))
        for part, q, k in zip(_cut(_as_bias("custom_mask", flat), "thd", starts), qs, ks, strict=True)
    ]


def _biases(options: dict[str, Any], layout: str, qs: list[Host], ks: list[Host]) -> list[Host | None]:
    mask, flat = options.get("attn_mask"), options.get("custom_mask")
    if mask is None:
        return [None] * len(qs) if flat is None else _flat_biases(flat, qs, ks)
    if flat is not None:
        raise TypeError("give attn_mask or custom_mask, not both")
    host = _as_bias("attn_mask", mask)
    if layout == "thd" and len(qs) > 1 and host.ndim != 4:
        raise ValueError("for several packed requests, attn_mask needs all of its four axes")
    rows, heads = max(map(len, qs)), qs[0].shape[1]
    if layout == "thd" and host.ndim == 4:
        rows = max(rows, host.shape[2])
    width = max(host.shape[-1] if host.ndim else 1, *(len(one) for one in ks))
    try:
        whole = np.broadcast_to(host, (len(qs), heads, rows, width))
    except ValueError:
        raise ValueError(
            f"attn_mask {list(host.shape)} does not broadcast to {[len(qs), heads, rows, width]}"
        ) from None
    return [one.swapaxes(0, 1)[: len(q), :, : len(k)] for one, q, k in zip(whole, qs, ks, strict=True)]


def requests_of(q: Array, k: Array, v: Array, options: dict[str, Any]) -> Requests:
    (q, k, v), fp8 = _tensors(q, k, v)
    layout = _layout(q, k, options)
    if layout != "thd" and options.get("cu_seqlens_q") is not None:
        raise ValueError("cu_seqlens_q is for a q of [total_q, H, D]")
    starts = _starts("cu_seqlens_q", options, len(q))
    qs = _cut(q, layout, starts)
    ks, vs = (_keys(cache, layout, len(qs), options) for cache in (k, v))
    if not qs or len(ks) != len(qs) or len(vs) != len(qs):
        raise ValueError(
            f"q has {len(qs)} requests, k {len(ks)} and v {len(vs)}; they must agree, and not be 0"
        )
    slopes: list[list[float]] = [[]] * len(qs)
    if options.get("alibi_slopes") is not None:
        given = as_floats(to_host(options["alibi_slopes"]))
        if given.shape not in ((qs[0].shape[1],), (len(qs), qs[0].shape[1])):
            raise ValueError(f"alibi_slopes has shape {list(given.shape)}, not [heads] or [requests, heads]")
        slopes = np.broadcast_to(given, (len(qs), given.shape[-1])).tolist()
    descales = (
        _descales(name, options.get(name), dtype is not None, len(qs), ks[0].shape[1])
        for name, dtype in zip(("q_descale", "k_descale", "v_descale"), fp8, strict=True)
    )
    inputs: list[Any] = list(
        zip(qs, ks, vs, _biases(options, layout, qs, ks), slopes, *descales, strict=True)
    )
    return Requests(layout, (*q.shape[:-1], v.shape[-1]), starts, inputs, fp8[1])
