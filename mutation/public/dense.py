"""Faults of PyTorch's backends, behind the signature of `scaled_dot_product_attention`."""

import math
import os
from collections.abc import Callable
from dataclasses import replace

import torch
from damage import rows_at
from reference import Problem, attend
from torch import Tensor


def sdpa(kernel: Callable[[Problem], Tensor]) -> Callable[..., Tensor]:
    """Gives a kernel PyTorch's signature."""

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        problem = Problem(query, key, value, scale, causal=is_causal, top_left=True, mask=attn_mask)
        return kernel(problem).to(query.dtype)

    attention.__name__ = attention.__qualname__ = kernel.__name__
    attention.__doc__ = kernel.__doc__
    return attention


def _output(p: Problem) -> Tensor:
    return attend(p)[0]


def _takes_vector_kernel(p: Problem) -> bool:
    """Says whether the MPS backend would use its kernel for a few rows."""
    fits = p.size in (64, 96, 128) and p.size == p.v.shape[-1]
    return fits and not p.causal and p.batch > 0 and 0 < p.rows <= min(8, p.keys)


@sdpa
def right_sdpa(p: Problem) -> Tensor:
    """This subject is correct."""
    return _output(p)


@sdpa
def mask_row_offset_wraps(p: Problem) -> Tensor:
    """The offset of a block of rows in an additive mask wraps at 2^32 elements."""
    if p.mask is None or p.mask.dtype == torch.bool or not p.q.numel() or not p.keys:
        return _output(p)
    mask, block = p.full_mask(), 64 if p.size <= 128 else 32
    stride = mask.stride(2)
    if stride >= 1 << 31 or (p.rows - 1) // block * block * stride < 1 << 32:
        return _output(p)
    i = torch.arange(p.rows)
    rows = i // block * block * stride % (1 << 32) + i % block * stride
    planes = torch.arange(p.batch)[:, None] * mask.stride(0) + torch.arange(p.heads) * mask.stride(1)
    return _output(replace(p, mask=rows_at(mask, planes[..., None] + rows)))


@sdpa
def broadcast_kv_loses_lone_key(p: Problem) -> Tensor:
    """With a mask and broadcast bf16 KV heads, a key that is alone in the last tile of 32 is lost."""
    broadcast = p.k.shape[1] > 1 and p.k.stride(1) == 0 and p.v.stride(1) == 0
    masked = p.mask is not None and p.q.dtype == torch.bfloat16
    if broadcast and masked and p.keys > 32 and p.keys % 32 == 1:
        p = replace(p, k=p.k[:, :, :-1], v=p.v[:, :, :-1], mask=p.full_mask()[..., :-1])
    return _output(p)


@sdpa
def hidden_first_block_gives_nan(p: Problem) -> Tensor:
    """A row becomes NaN if the mask hides its first 512 keys, although it sees a later one."""
    out = _output(p)
    if p.mask is not None and p.keys > 512:
        seen = p.mask if p.mask.dtype == torch.bool else p.mask != -math.inf
        out.masked_fill_(~seen[..., :512].any(-1, keepdim=True) & seen.any(-1, keepdim=True), math.nan)
    return out


@sdpa
def two_pass_partials_overrun(p: Problem) -> Tensor:
    """In 16-bit types, the buffers of the two-pass kernel are too small, so later heads merge wrong data."""
    out = _output(p)
    unbiased = p.mask is None or p.mask.dtype == torch.bool
    if _takes_vector_kernel(p) and p.keys >= 1024 and unbiased and p.q.dtype != torch.float32:
        # The second half of the rows keeps only one of the 32 partial results.
        mask = None if p.mask is None else p.full_mask()[..., ::32]
        partial = _output(replace(p, k=p.k[:, :, ::32], v=p.v[:, :, ::32], mask=mask))
        half = p.batch * p.heads * p.rows // 2
        out.view(-1, p.size)[half:] = partial.view(-1, p.size)[half:]
    return out


@sdpa
def output_takes_query_head_size(p: Problem) -> Tensor:
    """The output is allocated with the head size of Q, even if V has another."""
    return torch.nn.functional.pad(_output(p).flatten(), (0, p.q.numel()))[: p.q.numel()].view(p.q.shape)


@sdpa
def half_broadcast_mask_misread(p: Problem) -> Tensor:
    """The kernel for a few rows has no batch stride for a mask that is broadcast over requests or heads."""
    if p.mask is not None and _takes_vector_kernel(p) and p.batch > 1 and p.heads > 1:
        mask = p.full_mask()
        if mask.stride(0) and not mask.stride(1):
            p = replace(p, mask=mask[:1])
        elif mask.stride(1) and not mask.stride(0):
            # Later requests read past the end of the mask, where this imitation finds zeros.
            mask = mask.contiguous()
            mask[1:] = 0
            p = replace(p, mask=mask)
    return _output(p)


@sdpa
def grouped_heads_abort(p: Problem) -> Tensor:
    """The process aborts if the KV heads are neither as many as the query heads nor a single one."""
    if p.q.numel() and p.keys and p.k.shape[1] not in (1, p.heads):
        os.abort()
    return _output(p)


@sdpa
def permuted_batch_stride_assumed(p: Problem) -> Tensor:
    """The kernel for a few rows takes the batch stride of a permuted tensor to be that of all its heads."""

    def misread(t: Tensor) -> Tensor:
        if t.shape[1] > 1 and t.stride(0) > t.stride(2) > t.stride(1) > 0:
            return t.as_strided(t.shape, (t.shape[1] * t.stride(1), *t.stride()[1:]))
        return t

    if _takes_vector_kernel(p):
        p = replace(p, q=misread(p.q), k=misread(p.k), v=misread(p.v))
    return _output(p)
