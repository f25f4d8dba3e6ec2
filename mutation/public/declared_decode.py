"""Faults of decoding kernels that read a paged cache."""

import math
from dataclasses import replace
from typing import Any

import torch
from damage import nan_output
from problems import HALVES, compute_packed, run_packed, store
from reference import Problem, Result, attend

import attnfuzz

# This resembles FlashInfer's batch decode.
FLASHINFER: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims=[64, 128, 256],
    page_sizes={"multiple_of": 1, "max": 128},
    features=["paged", "scale", "softcap", "gqa", "lse"],
    max_q_len=1,
)


@attnfuzz.subject(**FLASHINFER)
def right_flashinfer_decode(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**FLASHINFER)
def decode_without_keys_divides_by_zero(call: attnfuzz.Call) -> None:
    """A request with an empty cache gets NaN instead of zeros."""
    run_packed(call, lambda p: attend(p) if p.keys else nan_output(attend(p)))


# This resembles SGLang's Triton decode.
SGLANG: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims=[64, 80, 96, 128, 256],
    page_sizes=[1],
    features=["paged", "scale", "softcap", "gqa", "splits", "mla_absorbed"],
    without=["empty_requests", "rows_without_keys"],
    max_q_len=1,
)


@attnfuzz.subject(**SGLANG)
def right_sglang_decode(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**SGLANG)
def empty_split_is_merged(call: attnfuzz.Call) -> None:
    """A request that is too short to give every split a key merges the NaN of an empty split."""
    splits = call.num_splits or 8

    def kernel(p: Problem) -> Result:
        last_split_start = (splits - 1) * math.ceil(p.keys / splits)
        return nan_output(attend(p)) if last_split_start >= p.keys else attend(p)

    run_packed(call, kernel)


# This resembles LMDeploy's Triton decode, which chooses its own number of splits.
LMDEPLOY: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims=[64, 80, 96, 128, 256],
    page_sizes=[16, 32, 64, 128],
    features=["paged", "causal", "window", "scale", "softcap", "alibi", "sinks", "gqa", "mla_absorbed"],
    always=["causal"],
    without=["empty_requests", "rows_without_keys"],
    max_q_len=1,
)


@attnfuzz.subject(**LMDEPLOY)
def right_lmdeploy(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**LMDEPLOY)
def square_reduction_misaddressed(call: attnfuzz.Call) -> None:
    """The merge of 128 splits with a value size of 128 reads the wrong columns in every head."""
    out, lse = compute_packed(call)
    most_splits = call.max_seqlen_k > 8192 and len(call.kv_lens) * call.k.shape[2] <= 16
    if most_splits and out.shape[-1] == 128:
        out[..., 64:] = out[..., :64]
    store(call, (out, lse))


# This resembles TensorRT-LLM's XQA on an Ada GPU.
XQA: dict[str, Any] = dict(
    dtypes=HALVES,
    head_dims=[64, 128, 256],
    page_sizes=[16, 32, 64, 128],
    features=["paged", "causal", "window", "scale", "sinks", "gqa", "fp8_kv", "descale"],
    fp8_dtypes=["e4m3"],
    always=["causal"],
    without=["empty_requests", "rows_without_keys"],
    max_q_len=1,
)


@attnfuzz.subject(**XQA)
def right_xqa(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**XQA)
def second_value_tile_keeps_old_pages(call: attnfuzz.Call) -> None:
    """With a head size of 256 and small pages, every second tile of V is read from stale pages."""
    # A call with less work than the 92 SMs of an L20 can use goes to another kernel, which is correct.
    blocks = len(call.kv_lens) * call.k.shape[2] * max(1, call.max_seqlen_k // 1024)

    def kernel(p: Problem) -> Result:
        if p.size == 256 and call.page_size < 64 and blocks * 4 >= 92:
            p = replace(p, v=p.v[:, :, torch.arange(p.keys) & ~32])
        return attend(p)

    run_packed(call, kernel)


# This resembles vLLM's first paged kernel, whose cache is not initialised.
VLLM: dict[str, Any] = dict(
    dtypes=["fp16", "bf16", "fp32"],
    head_dims=[64, 80, 96, 112, 128, 256],
    page_sizes=[8, 16, 32],
    features=["paged", "scale", "alibi", "gqa"],
    cache_layouts=["vllm_v0"],
    always=["cache_layout"],
    without=["empty_requests", "rows_without_keys"],
    any_unused_memory=True,
    max_q_len=1,
)


@attnfuzz.subject(**VLLM)
def right_vllm_paged(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**VLLM)
def spare_slots_multiplied_by_zero(call: attnfuzz.Call) -> None:
    """The unused slots of a request's last page of V are multiplied by zero instead of being skipped."""
    out, lse = compute_packed(call)
    row = 0
    for pages, q_len, kv_len in zip(call.pages, call.q_lens, call.kv_lens, strict=True):
        if used := kv_len % call.page_size:
            spare = (call.v[pages[-1], used:].float() * 0).sum(0)
            out[row : row + q_len] += spare.repeat_interleave(out.shape[1] // len(spare), 0)
        row += q_len
    store(call, (out, lse))


# This resembles AITER's absorbed MLA decode.
AITER_MLA: dict[str, Any] = dict(
    dtypes=["bf16"],
    head_dims=[128],
    page_sizes=[1, 16, 32, 64],
    features=["paged", "causal", "scale", "gqa", "splits", "mla_absorbed", "fp8_qkv", "descale"],
    fp8_dtypes=["e4m3"],
    always=["causal", "mla_absorbed"],
    without=["empty_requests", "rows_without_keys"],
    max_q_len=4,
)


@attnfuzz.subject(**AITER_MLA)
def right_aiter_mla(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_packed(call)


@attnfuzz.subject(**AITER_MLA)
def bf16_mla_ignores_page_size(call: attnfuzz.Call) -> None:
    """With a bf16 cache, the kernel reads one key from each page, whatever the page size."""

    def kernel(p: Problem) -> Result:
        if call.k.dtype == torch.bfloat16 and call.page_size > 1:
            p = replace(p, mask=torch.arange(p.keys) % call.page_size == 0)
        return attend(p)

    run_packed(call, kernel)
