"""Right kernels in plain PyTorch, one for each usual signature. Tests wrap them to make wrong ones."""

import math

import torch


def attend(
    q, k, v, scale=None, causal=False, window=(-1, -1), softcap=0.0, slopes=None, sinks=None, temperature=0,
    top_left=False, mask=None,
):  # fmt: skip
    """One request, [token, head, column]. Returns the output and a log-sum-exp of [head, row]."""
    rows, heads, size = q.shape
    k, v = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.float(), k) * (size**-0.5 if scale is None else scale)
    position = torch.arange(rows)[:, None] + (0 if top_left else len(k) - rows)
    distance = position - torch.arange(len(k))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if temperature > 0:
        scores = scores * (position.clamp(min=temperature).double().log2() / math.log2(temperature)).float()
    if slopes is not None:
        scores = scores - slopes[:, None, None] * distance.abs()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask.float()
    left, right = window[0], 0 if causal else window[1]
    scores = scores.masked_fill(
        (distance > left) & (left >= 0) | (-distance > right) & (right >= 0), -math.inf
    )
    extra = torch.full((heads,), -math.inf) if sinks is None else sinks.float()
    scores = torch.cat([scores, extra[:, None, None].expand(heads, rows, 1)], -1)
    weights = scores.softmax(-1).nan_to_num(0)[..., :-1]
    return torch.einsum("hij,jhd->ihd", weights, v).to(q.dtype), scores.logsumexp(-1)


def gather(cache, pages, keys):
    return cache[pages[: -(-keys // cache.shape[1])].long()].flatten(0, 1)[:keys]


def of_request(slopes, request):
    return slopes[request] if slopes is not None and slopes.ndim == 2 else slopes


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False,
    return_attn_probs=False, block_table=None, sinks=None, xai_temperature_len=-1,
):  # fmt: skip
    rows, keys = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    parts = []
    for b in range(len(rows) - 1):
        if block_table is None:
            kv = [x[keys[b] : keys[b + 1]] for x in (k, v)]
        else:
            kv = [gather(x, block_table[b], keys[b + 1] - keys[b]) for x in (k, v)]
        options = softmax_scale, causal, window_size, softcap, of_request(alibi_slopes, b), sinks
        parts.append(attend(q[rows[b] : rows[b + 1]], *kv, *options, xai_temperature_len))
    out = torch.cat([out for out, _ in parts])
    return (out, torch.cat([lse for _, lse in parts], 1), None) if return_attn_probs else out


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    return torch.stack(
        [attend(*one, softmax_scale, causal, window_size)[0] for one in zip(q, k, v, strict=True)]
    )


def flash_attn_with_kvcache(
    q,
    k_cache,
    v_cache,
    k=None,
    v=None,
    cache_seqlens=None,
    block_table=None,
    softmax_scale=None,
    causal=False,
):
    outs = []
    for b, length in enumerate(cache_seqlens.tolist()):
        if k is not None:
            new = torch.arange(length, length + k.shape[1])
            size = k_cache.shape[1]
            slots = (b, new) if block_table is None else (block_table[b, new // size].long(), new % size)
            k_cache[slots], v_cache[slots] = k[b], v[b]
            length += k.shape[1]
        kv = [
            x[b, :length] if block_table is None else gather(x, block_table[b], length)
            for x in (k_cache, v_cache)
        ]
        outs.append(attend(q[b], *kv, softmax_scale, causal)[0])
    return torch.stack(outs)


def scaled_dot_product_attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
):
    shape = (*query.shape[:3], key.shape[2])
    masks = [None] * len(query) if attn_mask is None else attn_mask.expand(shape)
    requests = zip(*(x.transpose(1, 2) for x in (query, key, value)), masks, strict=True)
    outs = [attend(q, k, v, scale, is_causal, top_left=True, mask=mask)[0] for q, k, v, mask in requests]
    return torch.stack(outs).transpose(1, 2)
