"""Faults of two forks of FlashAttention-2, behind its own signatures."""

from collections.abc import Callable

import torch
from damage import fail_launch, nan_output
from reference import Kernel, Problem, Ragged, Result, attend, attend_ragged
from torch import Tensor


def _check(q: Tensor, k: Tensor, v: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    if q.dtype not in dtypes or k.dtype != q.dtype:
        raise NotImplementedError("This type is not supported.")
    if q.shape[-1] % 8 or q.shape[-1] > 256 or v.shape[-1] != q.shape[-1]:
        raise NotImplementedError("Q, K and V must share a head size that is a multiple of 8, up to 256.")


def varlen(kernel: Callable[[Ragged], Result]) -> Callable[..., Tensor]:
    """Gives a kernel the signature of `flash_attn_varlen_func` in vLLM's fork."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        alibi_slopes: Tensor | None = None,
        block_table: Tensor | None = None,
    ) -> Tensor:
        _check(q, k, v, (torch.float16, torch.bfloat16))
        if block_table is not None and k.shape[1] % 16:
            raise NotImplementedError("The page size must be a multiple of 16.")
        scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
        left, right = window_size
        packed = Problem(q, k, v, scale, causal=causal, left=left, right=right, slopes=alibi_slopes)
        q_lens, kv_lens = cu_seqlens_q.diff().tolist(), cu_seqlens_k.diff().tolist()
        return kernel(Ragged(packed, q_lens, kv_lens, block_table))[0].to(q.dtype)

    attention.__name__ = attention.__qualname__ = kernel.__name__
    attention.__doc__ = kernel.__doc__
    return attention


def volta(kernel: Kernel) -> Callable[..., Tensor]:
    """Gives a kernel the signature of `flash_attn_func` in the fork for the V100, which has only fp16."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float = 0.0,
        softmax_scale: float | None = None,
        causal: bool = False,
        window_size: tuple[int, int] = (-1, -1),
        softcap: float = 0.0,
        alibi_slopes: Tensor | None = None,
    ) -> Tensor:
        _check(q, k, v, (torch.float16,))
        scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        left, right = window_size
        p = Problem(q, k, v, scale, causal, left=left, right=right, softcap=softcap, slopes=alibi_slopes)
        return kernel(p)[0].transpose(1, 2).to(q.dtype)

    attention.__name__ = attention.__qualname__ = kernel.__name__
    attention.__doc__ = kernel.__doc__
    return attention


@varlen
def right_varlen(r: Ragged) -> Result:
    """This subject is correct."""
    return attend_ragged(r)


@varlen
def page_offset_overflows_int(r: Ragged) -> Result:
    """A decode computes the offset of a page in a signed 32-bit integer."""
    if r.table is not None and max(r.q_lens, default=0) == 1:
        k, v = r.packed.k, r.packed.v
        lengths = torch.tensor(r.kv_lens) * torch.tensor(r.q_lens)
        pages = r.table[torch.arange(r.table.shape[1]) * k.shape[1] < lengths[:, None]].long()
        if (pages * max(k.stride(0), v.stride(0)) >= 1 << 31).any():
            fail_launch("an illegal memory access was encountered")
    return attend_ragged(r)


@volta
def right_volta(p: Problem) -> Result:
    """This subject is correct."""
    return attend(p)


@volta
def unaligned_tail_gives_nan(p: Problem) -> Result:
    """Unmasked self-attention with a head size of 128 gives NaN if its length is not a multiple of 16."""
    unmasked = not p.causal and p.left < 0 and p.right < 0
    if unmasked and p.size == 128 and p.rows == p.keys and p.keys % 16:
        return nan_output(attend(p))
    return attend(p)
