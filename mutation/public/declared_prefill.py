"""Faults of kernels that take packed requests with any number of rows."""

from collections.abc import Callable
from typing import Any

import torch
from damage import fail_launch, nan_output
from problems import HALVES, compute_packed, run_packed
from reference import Problem, Result, attend

import attnfuzz


def _skip_leading_rows(call: attnfuzz.Call, skipped: Callable[[int, int], int]) -> None:
    """Answers the call, but leaves the first `skipped(q_len, kv_len)` rows of each request unwritten."""
    out, lse = compute_packed(call)
    written = torch.ones(len(out), dtype=torch.bool)
    row = 0
    for q_len, kv_len in zip(call.q_lens, call.kv_lens, strict=True):
        written[row : row + skipped(q_len, kv_len)] = False
        row += q_len
    call.out[written] = out[written].to(call.out.dtype)
    if call.lse is not None:
        call.lse[:, written] = lse[:, written]


# This resembles FlashInfer's ragged MLA prefill from TensorRT-LLM.
TRTLLM_MLA: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims=[128],
    features=["packed", "causal", "scale", "lse", "mla"],
    always=["mla"],
)


@attnfuzz.subject(**TRTLLM_MLA)
def right_trtllm_mla(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**TRTLLM_MLA)
def request_without_keys_is_skipped(call: attnfuzz.Call) -> None:
    """Without a causal mask, the rows of a request that has no keys are never written."""
    _skip_leading_rows(call, lambda q_len, kv_len: 0 if kv_len or call.causal else q_len)


# This resembles FlashInfer's persistent batch attention.
PERSISTENT: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims=[64, 128, 256],
    page_sizes={"multiple_of": 1, "max": 128},
    features=["paged", "causal", "scale", "softcap", "gqa", "lse"],
)


@attnfuzz.subject(**PERSISTENT)
def right_persistent(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**PERSISTENT)
def tile_before_first_key_is_skipped(call: attnfuzz.Call) -> None:
    """A causal tile whose range of keys comes out negative is never written."""
    group = call.q.shape[1] // call.k.shape[2]

    def skipped(q_len: int, kv_len: int) -> int:
        # A tile holds 128 pairs of a row and a query head. A range of exactly zero keys is handled.
        tiles = max(0, q_len - kv_len - 1) * group // 128
        return tiles * 128 // group if call.causal else 0

    _skip_leading_rows(call, skipped)


# This resembles the port of FlashAttention to Ascend NPUs, which takes any head size.
ASCEND: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims={"multiple_of": 1, "max": 256},
    page_sizes=[128, 256],
    features=["packed", "paged", "causal", "right_window", "scale", "gqa", "lse"],
)


@attnfuzz.subject(**ASCEND)
def right_ascend(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**ASCEND)
def long_paged_window_gives_nan(call: attnfuzz.Call) -> None:
    """A two-sided window over a long paged fp16 cache gives a NaN output beside a finite log-sum-exp."""

    def kernel(p: Problem) -> Result:
        two_sided = not p.causal and p.left >= 0 and p.right > 0
        long_paged = call.block_table is not None and p.keys >= 16384
        if two_sided and long_paged and p.q.dtype == torch.float16 and p.size % 16:
            return nan_output(attend(p))
        return attend(p)

    run_packed(call, kernel)


# This resembles FlashAttention-4 on Blackwell.
BLACKWELL: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims={"multiple_of": 8, "max": 128},
    page_sizes=[128],
    features=[
        "packed",
        "paged",
        "causal",
        "right_window",
        "scale",
        "softcap",
        "sinks",
        "gqa",
        "lse",
        "splits",
        "mla",
    ],
)


@attnfuzz.subject(**BLACKWELL)
def right_blackwell(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**BLACKWELL)
def head_192_decode_exceeds_shared_memory(call: attnfuzz.Call) -> None:
    """With a head size of 192, the kernel for a single tile of rows asks for too much shared memory."""
    _, heads, size = call.q.shape
    if size == 192 and 0 < call.max_seqlen_q * heads // call.k.shape[-2] <= 128:
        fail_launch("invalid argument")
    run_packed(call)
