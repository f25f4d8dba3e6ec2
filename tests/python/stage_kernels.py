"""Kernels in plain PyTorch for lists of keys, scaled caches and fused rotary, and versions with faults."""

import math
import os

import torch
from scaled_caches import FORMATS, ScaledCache

import attnfuzz

COMMON = {
    "dtypes": ["fp16", "bf16"],
    "any_unused_memory": True,
    "without": ["far_offsets"],
    "max_q_len": 40,
    "max_kv_len": 200,
    "max_batch": 4,
    "max_heads": 4,
    "max_work": 1 << 24,
    "device": "cpu",
}
LISTS = COMMON | {"head_dims": [16], "page_sizes": [4, 16], "any_invalid_index": True}
LIST_FEATURES = [
    "gqa",
    "paged",
    "packed",
    "list_gaps",
    "unsorted_lists",
    "topk_length",
    "topk_length_per_row",
]
DENSE = COMMON | {"layout": "bshd", "lengths": [], "page_sizes": [4, 16]}
DENSE_FEATURES = ["causal", "gqa", "paged", "packed", "append", "cache_batch_idx", "cache_leftpad"]


def attend(q, k, v, seen, scale, sinks=None):
    """Each row has keys of its own: `k` and `v` are [row, key, head, column], and `seen` is [row, key].
    Returns the output, and the log-sum-exp and the largest score of the keys as [head, row]."""
    group = q.shape[1] // k.shape[2]
    k, v = (x.float().where(seen[..., None, None], 0).repeat_interleave(group, 2) for x in (k, v))
    scores = (torch.einsum("ihd,ijhd->hij", q.float(), k) * scale).masked_fill(~seen, -math.inf)
    padded = torch.nn.functional.pad(scores, (0, 1), value=-math.inf)
    lse, largest = padded.logsumexp(-1), padded.amax(-1)
    if sinks is not None:
        padded[..., -1] = sinks[:, None]
    out = torch.einsum("hij,ijhd->ihd", padded.softmax(-1).nan_to_num(0)[..., :-1], v)
    return out.to(q.dtype), lse, largest


def counted(call, fault):
    """Returns whether each entry lies within its list's length."""
    lists = call.key_lists
    if call.topk_length is None or fault == "lengths_ignored":
        return torch.ones_like(lists, dtype=torch.bool)
    return torch.arange(lists.shape[-1]) < call.topk_length[..., None] - int(fault == "last_entry_lost")


def at_slots(cache, slots, page_size):
    if cache.numel() == 0:
        return cache.new_zeros(*slots.shape, *cache.shape[-2:])
    return cache[slots // page_size, slots % page_size] if page_size else cache[slots]


def with_key_lists(call, fault):
    lists, slots = call.key_lists.long(), call.k.shape[0] * (call.page_size or 1)
    is_valid = (lists >= 0) & (lists < slots)
    if fault == "raises_on_gaps" and not is_valid.all():
        raise KeyError("a gap")
    if fault == "crashes_on_gaps" and not is_valid.all():
        os.abort()
    if fault == "mends_lists_in_place":
        call.key_lists.clamp_(min=0)
    if fault == "ends_at_first_gap":
        is_valid = is_valid.cummin(-1).values
    seen = counted(call, fault) & (is_valid | (fault == "gaps_clamped"))
    if fault == "repeats_count_once":
        seen &= ~(lists[:, :, None] == lists[:, None, :]).tril(-1).any(-1)
    k, v = (at_slots(x, lists.where(is_valid, 0), call.page_size) for x in (call.k, call.v))
    out, lse, largest = attend(call.q, k, v, seen, call.scale, call.sinks)
    if fault == "sink_in_lse" and call.sinks is not None:
        lse = lse.logaddexp(call.sinks[:, None])
    if fault == "base_two":
        lse, largest = lse / math.log(2), largest / math.log(2)
    if call.max_logits is not None and fault != "no_max_logits":
        call.max_logits[...] = largest / call.scale if fault == "unscaled_max_logits" else largest
    return out, lse


def with_block_lists(call, fault):
    within, first_row, first_key = counted(call, fault), 0, 0
    for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens, strict=True)):
        rows, keys = torch.arange(q_len), torch.arange(kv_len)
        own = rows // call.block_rows * (fault != "first_list_for_all")
        is_named = call.key_lists[b, own, :, None] == keys // call.block_keys
        seen = (is_named & within[b, own, :, None]).any(1)
        if call.causal and fault != "blocks_not_masked":
            seen &= keys <= rows[:, None] + kv_len - q_len
        size = call.page_size
        slots = call.block_table[b, keys // size] * size + keys % size if size else first_key + keys
        k, v = (at_slots(x, slots, size)[None] for x in (call.k, call.v))
        call.out[first_row + rows] = attend(call.q[first_row + rows], k, v, seen, call.scale)[0]
        first_row, first_key = first_row + q_len, first_key + kv_len


def rotated(call, x, positions, interleaved):
    cos, sin = (table[positions, None].float() for table in (call.rotary_cos, call.rotary_sin))
    pairs = torch.arange(cos.shape[-1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    a, b, result = x[..., first].float(), x[..., second].float(), x.clone()
    result[..., first], result[..., second] = (a * cos - b * sin).to(x.dtype), (a * sin + b * cos).to(x.dtype)
    return result


def with_cache(call, fault):
    """Follows flash_attn_with_kvcache."""
    k, v = (ScaledCache(call, name, fault) if call.scaled_format else getattr(call, name) for name in "kv")
    for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens, strict=True)):
        if q_len == 0:
            continue
        pad = 0 if call.cache_leftpad is None or fault == "pad_ignored" else int(call.cache_leftpad[b])
        row = b if call.cache_batch_idx is None or fault == "row_ignored" else int(call.cache_batch_idx[b])
        positions = pad + torch.arange(kv_len)
        where = torch.full_like(positions, row), positions
        if size := call.page_size:
            where = call.block_table[b, positions // size].long(), positions % size
        q, new = call.q[b, :q_len], positions[-q_len:]
        if call.k_new is not None:
            k_new = call.k_new[b, :q_len]
            if call.rotary_cos is not None:
                advances = fault == "q_always_advances" or (call.causal and fault != "q_never_advances")
                of_q = (new if advances else new[:1]) - pad * (fault == "q_without_pad")
                q = rotated(call, q, of_q, call.rotary_interleaved != (fault == "q_in_other_pairs"))
                of_k = new - pad * (fault == "k_without_pad")
                k_new = rotated(call, k_new, of_k, call.rotary_interleaved != (fault == "k_in_other_pairs"))
            slots = tuple(axis[-q_len:] for axis in where)
            k[slots], v[slots] = k_new, call.v_new[b, :q_len]
            if fault == "old_scale_cleared":
                k.scales[k.scale_index(where[0][:1], where[1][:1])] = 0
        seen = (positions <= torch.arange(pad + kv_len - q_len, pad + kv_len)[:, None]) | (not call.causal)
        call.out[b, :q_len] = attend(q, k[where][None], v[where][None], seen, call.scale)[0]


KERNELS = {
    "sparse": (
        with_key_lists,
        LISTS
        | {"features": [*LIST_FEATURES, "scale", "sinks", "lse", "list_repeats", "max_logits"]}
        | {"always": ["key_lists"], "list_widths": [1, 2, 3, 8, 32], "sinks_in_lse": False},
    ),
    "blocks": (
        with_block_lists,
        LISTS
        | {"features": [*LIST_FEATURES, "causal"], "always": ["block_lists"]}
        | {"list_widths": [1, 2, 3, 8], "list_blocks": [[1, 8], [3, 5]]},
    ),
    "scaled": (
        with_cache,
        DENSE
        | {"features": DENSE_FEATURES, "always": ["scaled_kv"]}
        | {"head_dims": [32, 64, 128], "scaled_formats": [*FORMATS]},
    ),
    "rotary": (
        with_cache,
        DENSE | {"features": [*DENSE_FEATURES, "rotary_interleaved", "partial_rotary"], "head_dims": [32]},
    ),
}


def declare(namespace, names):
    """Declares subjects in a module. A right one is named KERNEL, and one with a fault KERNEL__FAULT."""

    def subject_for(name):
        kind, _, fault = name.partition("__")
        function, contract = KERNELS[kind]

        def kernel(call):
            return function(call, fault)

        kernel.__module__ = namespace["__name__"]
        return attnfuzz.subject(**contract)(kernel)

    namespace.update({name: subject_for(name) for name in names})
