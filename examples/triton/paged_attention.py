"""A paged attention kernel in Triton, behind FlashAttention's signature. To check it, with or without a GPU:

attnfuzz check paged_attention.py:flash_attn_varlen_func
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

TILE = 64


@triton.jit  # type: ignore[misc]
def attend(  # type: ignore[no-untyped-def]
    q, k, v, out, cu_seqlens_q, seqused_k, table, scale, group, heads, tiles, table_stride,
    q_row, q_head, k_page, k_slot, k_head, v_page, v_slot, v_head, out_row, out_head,
    CAUSAL: tl.constexpr, PAGE: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    # Only a grid's first axis can pass 65,535. Offsets can pass 2^31.
    program = tl.program_id(0).to(tl.int64)
    request, head, tile = program // (tiles * heads), program // tiles % heads, program % tiles
    start = tl.load(cu_seqlens_q + request)
    q_len = tl.load(cu_seqlens_q + request + 1) - start
    kv_len = tl.load(seqused_k + request)
    if tile * TILE >= q_len:
        return
    rows, columns = tile * TILE + tl.arange(0, TILE), tl.arange(0, D)[None, :]
    real = (rows < q_len)[:, None]
    queries = tl.load(q + (start + rows)[:, None] * q_row + head * q_head + columns, real, 0.0)

    top = tl.full([TILE], float("-inf"), tl.float32)
    total = tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, D], tl.float32)
    for first in range(0, kv_len, TILE):
        keys = first + tl.arange(0, TILE)
        present = keys < kv_len
        page = tl.load(table + request * table_stride + keys // PAGE, present, 0).to(tl.int64)[:, None]
        slot = (keys % PAGE).to(tl.int64)[:, None]
        k_tile = tl.load(
            k + page * k_page + slot * k_slot + head // group * k_head + columns, present[:, None], 0.0
        )
        v_tile = tl.load(
            v + page * v_page + slot * v_slot + head // group * v_head + columns, present[:, None], 0.0
        )

        seen = present[None, :]
        if CAUSAL:
            seen = seen & (keys[None, :] <= (kv_len - q_len + rows)[:, None])
        scores = tl.where(seen, tl.dot(queries, tl.trans(k_tile)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, fade = tl.exp(scores - base[:, None]), tl.exp(top - base)
        total = total * fade + tl.sum(weights, 1)
        result = result * fade[:, None] + tl.dot(weights.to(v_tile.dtype), v_tile)
        top = new_top

    result = result / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + (start + rows)[:, None] * out_row + head * out_head + columns, result, real)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
    max_seqlen_q: int,
    block_table: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> torch.Tensor:
    _, heads, size = q.shape
    assert q.dtype in (torch.float16, torch.bfloat16) and size in (32, 64, 128)
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == block_table.stride(-1) == 1
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    tiles = triton.cdiv(max_seqlen_q, TILE)
    scale = size**-0.5 if softmax_scale is None else softmax_scale
    attend[(len(seqused_k) * heads * tiles,)](
        q, k, v, out, cu_seqlens_q, seqused_k, block_table, scale, heads // k.shape[2], heads, tiles,
        block_table.stride(0), *q.stride()[:2], *k.stride()[:3], *v.stride()[:3], *out.stride()[:2],
        CAUSAL=causal, PAGE=k.shape[1], D=size, TILE=TILE,
    )  # fmt: skip
    return out
