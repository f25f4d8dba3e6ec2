"""The PyTorch subjects whose checks verdicts.py times."""

import ctypes

import torch


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> torch.Tensor:
    """A correct kernel in plain PyTorch."""
    group = q.shape[2] // k.shape[2]
    keys, values = (x.float().repeat_interleave(group, 2) for x in (k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * scale
    positions = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
    behind = positions[:, None] - torch.arange(k.shape[1], device=q.device)
    left, right = window_size[0], 0 if causal else window_size[1]
    hidden = (behind > left) & (left >= 0) | (-behind > right) & (right >= 0)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype)


def crashing(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
) -> torch.Tensor:
    """Reads from address 0 if a call has more than 64 keys."""
    if k.shape[1] > 64:
        ctypes.string_at(0)
    return flash_attn_func(q, k, v, softmax_scale, causal, window_size)


def unknown_signature(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return flash_attn_func(a, b, c)
