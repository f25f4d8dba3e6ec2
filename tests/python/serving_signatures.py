"""Kernels in plain PyTorch with the signatures of FlashMLA and of flash_attn_with_kvcache. They take nothing
from attnfuzz, so they show whether its calls follow the libraries' documentation."""

import math

import torch
from stage_kernels import attend


def flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None):
    lists = indices[:, 0].long()
    seen = (lists >= 0) & (lists < len(kv))
    if topk_length is not None:
        seen &= torch.arange(lists.shape[1]) < topk_length[:, None]
    k = kv[lists.where(seen, 0)] if len(kv) else kv.new_zeros(*lists.shape, *kv.shape[1:])
    out, lse, largest = attend(q, k, k[..., :d_v], seen, sm_scale, attn_sink)
    return out, largest.T, lse.T.where(-math.inf < lse.T, math.inf)


def output_alone(q, kv, indices, sm_scale, d_v=512):
    assert indices.min() >= -1
    return flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v)[0]


def results_exchanged(q, kv, indices, sm_scale, d_v=512):
    out, largest, lse = flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v)
    return out, lse, largest


def get_mla_metadata(*_):
    return None, None


def unpacked(rows):
    """A token has 512 e4m3 codes, four fp32 scales and 64 columns of bf16."""
    codes, scales, rest = (part.clone() for part in rows.view(torch.uint8).split([512, 16, 128], -1))
    scales = scales.view(torch.float32).repeat_interleave(128, -1)
    return torch.cat([codes.view(torch.float8_e4m3fn).float() * scales, rest.view(torch.bfloat16)], -1)


def flash_mla_with_kvcache(
    q,
    k_cache,
    block_table,
    cache_seqlens,
    head_dim_v,
    tile_scheduler_metadata,
    num_splits=None,
    softmax_scale=None,
    causal=False,
    is_fp8_kvcache=False,
    indices=None,
):
    results = []
    for b, rows in enumerate(q):
        if indices is None:
            keys = torch.arange(cache_seqlens[b])
            k = k_cache[block_table[b, keys // 64], keys % 64][None]
            seen = (keys <= torch.arange(len(keys) - len(rows), len(keys))[:, None]) | (not causal)
        else:
            seen, slots = indices[b] >= 0, indices[b].clamp(min=0)
            k = k_cache[slots // 64, slots % 64]
        k = unpacked(k) if is_fp8_kvcache else k
        results.append(attend(rows, k, k[..., :head_dim_v], seen, softmax_scale)[:2])
    return tuple(map(torch.stack, zip(*results, strict=True)))


def turned(x, cos, sin, interleaved):
    """Treats each pair of columns as a complex number."""
    head, rest = x.float().split([2 * cos.shape[-1], x.shape[-1] - 2 * cos.shape[-1]], -1)
    axis, shape = (-1, (-1, 2)) if interleaved else (-2, (2, -1))
    pairs = torch.complex(*head.unflatten(-1, shape).unbind(axis)) * torch.complex(cos.float(), sin.float())
    return torch.cat([torch.stack([pairs.real, pairs.imag], axis).flatten(-2), rest], -1).to(x.dtype)


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    cache_batch_idx=None,
    cache_leftpad=None,
    causal=False,
    rotary_interleaved=True,
):
    out = torch.empty_like(q)
    for b, rows in enumerate(q):
        row = b if cache_batch_idx is None else cache_batch_idx[b]
        start, end = 0 if cache_leftpad is None else int(cache_leftpad[b]), int(cache_seqlens[b])
        turned_rows = rows
        if k is not None:
            new, keys = torch.arange(end, end + k.shape[1]), k[b]
            if rotary_cos is not None:
                keys = turned(keys, rotary_cos[new, None], rotary_sin[new, None], rotary_interleaved)
                at = new if causal else new[:1]
                turned_rows = turned(rows, rotary_cos[at, None], rotary_sin[at, None], rotary_interleaved)
            k_cache[row, new], v_cache[row, new], end = keys, v[b], end + len(new)
        seen = (torch.arange(start, end) <= torch.arange(end - len(rows), end)[:, None]) | (not causal)
        cached = (cache[row, None, start:end] for cache in (k_cache, v_cache))
        out[b] = attend(turned_rows, *cached, seen, q.shape[-1] ** -0.5)[0]
    return out


def pairing_ignored(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    rotary_cos=None,
    rotary_sin=None,
    cache_seqlens=None,
    rotary_interleaved=True,
):
    return flash_attn_with_kvcache(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens)
