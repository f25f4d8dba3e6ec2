"""Attention in NumPy, whose workers start far sooner than PyTorch's."""

import numpy as np

import attnfuzz

SMALL = {"arrays": "numpy", "dtypes": ["fp16"], "head_dims": [16], "max_work": 1 << 24}
STORAGE = ["gqa", "chunk", "tree", "fp8_qkv", "descale_per_head", "mla", "mla_absorbed"]


def attend(q, k, v, scale, causal=False, shift=0):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.einsum("ihd,jhd->hij", q.astype(np.float64), k) * scale
    if causal:
        scores[:, ~np.tri(len(q), len(k), len(k) - len(q) + shift, bool)] = -np.inf
    top = scores.max(-1, keepdims=True, initial=-1e300)
    weights = np.exp(scores - top)
    return np.einsum("hij,jhd->ihd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v)


def packed(call, shift=0):
    rows, keys = call.cu_seqlens_q, call.cu_seqlens_k
    for b in range(len(call.q_lens)):
        own, cached = slice(rows[b], rows[b + 1]), slice(keys[b], keys[b + 1])
        call.out[own] = attend(call.q[own], call.k[cached], call.v[cached], call.scale, call.causal, shift)


def by_slots(call, indptr, slots):
    size = call.k.shape[1]
    for b in range(len(call.q_lens)):
        own = slice(call.cu_seqlens_q[b], call.cu_seqlens_q[b + 1])
        at = np.divmod(slots[indptr[b] : indptr[b + 1]], size)
        call.out[own] = attend(call.q[own], call.k[at], call.v[at], call.scale, call.causal)


@attnfuzz.subject(**SMALL, features=["causal", "gqa", "scale"])
def right(call):
    packed(call)


@attnfuzz.subject(**SMALL, features=["causal", "gqa", "scale"])
def leaks(call):
    packed(call, shift=1)


def weighed(q, k, v, scale, seen):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = np.where(seen, np.einsum("ihd,jhd->hij", q, k) * scale, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    return np.einsum("hij,jhd->ihd", weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300), v)


@attnfuzz.subject(
    **SMALL, features=STORAGE, without=["strides", "far_offsets"], max_heads=4, max_kv_len=40, max_q_len=8
)
def of_any_storage(call):
    def meant(x, descale, b):
        factors = np.ones(1) if descale is None else descale[b].repeat(x.shape[1] // descale.shape[1])
        return x.astype(np.float64) * factors[:, None]

    starts, flat = (None, None) if call.mask is None else call.flat_mask()
    for b, (rows, keys) in enumerate(zip(call.q_lens, call.kv_lens, strict=True)):
        own, cached = (slice(ends[b], ends[b + 1]) for ends in (call.cu_seqlens_q, call.cu_seqlens_k))
        seen = np.full((rows, keys), True)
        if flat is not None:
            seen &= flat[starts[b] : starts[b + 1]].reshape(rows, keys)
        if call.chunk:
            seen &= np.arange(keys - rows, keys)[:, None] // call.chunk == np.arange(keys) // call.chunk
        q = meant(call.q[own], call.q_descale, b)
        k = meant(call.k[cached], call.k_descale, b)
        call.out[own] = weighed(q, k, meant(call.v[cached], call.v_descale, b), call.scale, seen)
