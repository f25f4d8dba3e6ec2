"""The build of FlashAttention-3 that comes with vLLM."""

from typing import Any

from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func

import attnfuzz
from attnfuzz._worker.untested import adapts

_COMMON: dict[str, Any] = {
    "device": "cuda",
    "page_sizes": {"multiple_of": 1},
    "lengths": ["some_request"],
    "cases_per_configuration": 1,
}
_MLA_FEATURES = ["packed", "paged", "causal", "scale", "gqa", "lse"]
_FEATURES = [*_MLA_FEATURES, "window", "right_window", "softcap"]


def launch(call: attnfuzz.Call, q: Any, k: Any, **more: Any) -> None:
    paged = call.block_table is not None
    _, lse = flash_attn_varlen_func(
        q,
        k,
        call.v,
        out=call.out,
        max_seqlen_q=call.max_seqlen_q,
        max_seqlen_k=call.max_seqlen_k,
        cu_seqlens_q=call.cu_seqlens_q,
        cu_seqlens_k=None if paged else call.cu_seqlens_k,
        seqused_k=call.seqused_k if paged else None,
        block_table=call.block_table,
        softmax_scale=call.scale,
        causal=call.causal,
        window_size=[call.window_left, call.window_right],
        softcap=call.softcap,
        s_aux=None if call.sinks is None else call.sinks.bfloat16(),
        return_softmax_lse=True,
        fa_version=3,
        **more,
    )
    if call.lse is not None:
        # The kernels mark a row without keys by either infinity.
        call.lse[...] = lse.where(lse != float("inf"), -float("inf"))


# The kernel takes sinks for at most 64 heads.
@attnfuzz.subject(
    **_COMMON,
    dtypes=["fp16", "bf16"],
    head_dims={"multiple_of": 8, "max": 256},
    features=[*_FEATURES, "sinks"],
    max_heads=64,
    arithmetic=["approx_tanh"],
)
@adapts(lambda: [flash_attn_varlen_func])
def third(call: attnfuzz.Call) -> None:
    """FlashAttention-3 in fp16 and bf16. It chooses its own number of splits."""
    launch(call, call.q, call.k)


@attnfuzz.subject(
    **_COMMON,
    dtypes=["bf16"],
    head_dims={"multiple_of": 16, "max": 256},
    fp8_dtypes=["e4m3"],
    features=[*_FEATURES, "sinks", "descale_per_head"],
    always=["fp8_qkv"],
    cache_layouts=["PSHD", "PHSD", "2PSHD", "P2SHD", "P2HSD", "PSH2D", "PHS2D"],
    max_heads=64,
    arithmetic=["approx_tanh", "fp8_weights", "fp8_sums"],
)
@adapts(lambda: [flash_attn_varlen_func])
def fp8(call: attnfuzz.Call) -> None:
    """FlashAttention-3 with Q, K and V in e4m3, and the output in bf16."""
    launch(call, call.q, call.k, q_descale=call.q_descale, k_descale=call.k_descale, v_descale=call.v_descale)


@attnfuzz.subject(**_COMMON, dtypes=["fp16", "bf16"], head_dims=[192], features=_MLA_FEATURES, always=["mla"])
@adapts(lambda: [flash_attn_varlen_func])
def mla(call: attnfuzz.Call) -> None:
    """FlashAttention-3 with a head size of 192 for Q and K, and 128 for V."""
    launch(call, call.q, call.k)


@attnfuzz.subject(
    **_COMMON, dtypes=["fp16", "bf16"], head_dims=[64], features=_MLA_FEATURES, always=["mla_absorbed"]
)
@adapts(lambda: [flash_attn_varlen_func])
def absorbed(call: attnfuzz.Call) -> None:
    """FlashAttention-3 on a latent cache. The latent columns of Q are passed separately, as q_v."""
    latent = call.v.shape[-1]
    launch(call, call.q[..., latent:], call.k[..., latent:], q_v=call.q[..., :latent])
