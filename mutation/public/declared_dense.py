"""Faults of dense kernels that have interfaces of their own."""

import math
from dataclasses import replace
from typing import Any

import torch
from damage import fail_launch, nan_output, rows_at
from problems import HALVES, run_bhsd, run_bshd
from reference import Problem, Result, attend
from torch import Tensor

import attnfuzz

# This resembles FlagAttention's Triton kernel.
FLAG: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=HALVES,
    head_dims=[16, 32, 64, 128],
    features=["causal", "scale", "gqa", "lse"],
)


@attnfuzz.subject(**FLAG)
def right_flag(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**FLAG)
def k_and_v_strides_swapped(call: attnfuzz.Call) -> None:
    """Inside each tile of 64 keys, K is read with V's token stride and V with K's."""

    def misread(own: Tensor, other: Tensor) -> Tensor:
        b, h, j = (torch.arange(n) for n in own.shape[:3])
        planes = b[:, None] * own.stride(0) + h * own.stride(1)
        return rows_at(own, planes[..., None] + j // 64 * 64 * own.stride(2) + j % 64 * other.stride(2))

    def kernel(p: Problem) -> Result:
        if p.q.numel() and p.keys and p.k.stride(2) != p.v.stride(2):
            p = replace(p, k=misread(p.k, p.v), v=misread(p.v, p.k))
        return attend(p)

    run_bhsd(call, kernel)


# This resembles Tenstorrent's attention.
TTNN: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=["bf16"],
    head_dims={"multiple_of": 32, "max": 256},
    features=["causal", "top_left", "scale", "gqa", "additive_mask", "broadcast_mask"],
    always=["top_left"],
    apart=[["causal", "additive_mask"]],
)


@attnfuzz.subject(**TTNN)
def right_ttnn(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**TTNN)
def scale_ignored(call: attnfuzz.Call) -> None:
    """The kernel uses the default scale, whatever the caller passes."""
    run_bhsd(call, lambda p: attend(replace(p, scale=p.size**-0.5)))


# This resembles MLX's fused attention.
MLX: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims=[64, 80, 96, 128, 256],
    features=["causal", "scale", "gqa", "sinks", "bool_mask", "additive_mask", "broadcast_mask"],
    apart=[["causal", "bool_mask"], ["causal", "additive_mask"]],
    without=["rows_without_keys"],
)


@attnfuzz.subject(**MLX)
def right_mlx(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**MLX)
def two_pass_grouped_decode_gives_nan(call: attnfuzz.Call) -> None:
    """A decode with grouped heads gives NaN once it is long enough for the two-pass kernel."""

    def kernel(p: Problem) -> Result:
        two_pass = p.rows == 1 and p.size != 80 and p.keys >= 1024
        return nan_output(attend(p)) if two_pass and p.group > 1 else attend(p)

    run_bhsd(call, kernel)


# This resembles llama.cpp's CUDA kernels, whose only mask is an additive one.
GGML: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=["fp16"],
    head_dims=[64, 80, 96, 112, 128, 256],
    features=["scale", "gqa", "additive_mask", "broadcast_mask"],
    without=["rows_without_keys"],
)


@attnfuzz.subject(**GGML)
def right_ggml(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**GGML)
def first_query_row_read_as_zero(call: attnfuzz.Call) -> None:
    """A mistyped bounds check makes the kernel for 3 to 8 rows load zeros for the first row of Q."""

    def kernel(p: Problem) -> Result:
        if 3 <= p.rows <= 8 and p.size in (64, 128):
            p = replace(p, q=p.q.index_fill(2, torch.tensor(0), 0))
        return attend(p)

    run_bhsd(call, kernel)


# This resembles the Triton kernel of segment-anything-fast, which adds a bias in self-attention.
SAM: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=HALVES,
    head_dims=[16, 32, 64, 128],
    features=["scale", "additive_mask"],
    lengths=["same_q", "same_kv", "q_equals_kv"],
    without=["rows_without_keys"],
)


@attnfuzz.subject(**SAM)
def right_sam(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**SAM)
def bias_misses_change_of_base(call: attnfuzz.Call) -> None:
    """The bias is added to scores in base 2 without being converted to that base."""
    run_bhsd(call if call.mask is None else replace(call, mask=call.mask.float() * math.log(2)))


# This resembles cuDNN's FP8 attention.
CUDNN_FP8: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=HALVES,
    head_dims={"multiple_of": 16, "max": 256},
    features=["causal", "top_left", "window", "scale", "gqa", "lse", "fp8_qkv", "descale"],
    always=["fp8_qkv"],
)


@attnfuzz.subject(**CUDNN_FP8)
def right_cudnn_fp8(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**CUDNN_FP8)
def fp8_head_256_scatters_errors(call: attnfuzz.Call) -> None:
    """With a head size of 256, about 0.3% of the output is far off."""

    def kernel(p: Problem) -> Result:
        out, lse = attend(p)
        if p.size == 256:
            out.view(-1)[330::331] += 1.875
        return out, lse

    run_bhsd(call, kernel)


@attnfuzz.subject(**CUDNN_FP8)
def split_prefill_stores_fp16_bits(call: attnfuzz.Call) -> None:
    """When a long unmasked prefill is split, its bf16 output receives the bits of fp16 numbers."""
    run_bhsd(call)
    batch, heads, rows, _ = call.q.shape
    unmasked = not call.causal and call.window_left < 0
    # The keys are split if the tiles of 128 rows are fewer than the 148 SMs of a B200.
    split = rows > 1 and call.max_seqlen_k >= 4096 and batch * heads * math.ceil(rows / 128) < 148
    if unmasked and split and call.out.dtype == torch.bfloat16:
        call.out.copy_(call.out.half().view(torch.bfloat16))


# This resembles xFormers' memory-efficient attention.
XFORMERS: dict[str, Any] = dict(
    layout="bshd",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"multiple_of": 8, "max": 256},
    features=["causal", "top_left", "scale", "v_head_size", "additive_mask", "broadcast_mask"],
    always=["top_left"],
)


@attnfuzz.subject(**XFORMERS)
def right_xformers(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bshd(call)


@attnfuzz.subject(**XFORMERS)
def empty_tensors_fail_to_launch(call: attnfuzz.Call) -> None:
    """The launch fails if Q, K and V are all empty."""
    if not call.q.numel() and not call.k.numel():
        fail_launch("invalid argument")
    run_bshd(call)


@attnfuzz.subject(**XFORMERS)
def biased_batch_exceeds_grid(call: attnfuzz.Call) -> None:
    """A call with a bias fails to launch if it has more requests than a grid's third axis can hold."""
    if call.mask is not None and call.q.shape[0] > 65535:
        fail_launch("invalid configuration argument")
    run_bshd(call)


# This resembles FlexAttention, with a block mask for the causal mask and the window.
FLEX: dict[str, Any] = dict(
    layout="bhsd",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims=[16, 32, 64, 128, 256],
    features=["causal", "top_left", "right_window", "scale", "softcap", "alibi", "gqa", "lse"],
)


@attnfuzz.subject(**FLEX)
def right_flex(call: attnfuzz.Call) -> None:
    """This subject is correct."""
    run_bhsd(call)


@attnfuzz.subject(**FLEX)
def grouped_short_query_finds_no_kernel(call: attnfuzz.Call) -> None:
    """No decoding kernel fits if the rows of one KV head exceed a block of the block mask."""
    _, heads, rows, _ = call.q.shape
    has_block_mask = call.causal or call.window_left >= 0 or call.window_right >= 0
    if has_block_mask and rows < 128 < rows * heads // call.k.shape[1]:
        raise RuntimeError("The autotuner was left without a kernel to choose.")
    run_bhsd(call)
