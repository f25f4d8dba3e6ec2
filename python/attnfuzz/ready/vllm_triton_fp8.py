"""vLLM's Triton attention over an FP8 cache, with one descale for each tensor."""

from typing import Any

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

import attnfuzz
from attnfuzz._worker.untested import adapts
from attnfuzz.ready.vllm_triton import FEATURES, SERVING, launch

_FP8: dict[str, Any] = {
    **SERVING,
    "features": [*FEATURES, "descale", "chunk"],
    # A chunk's size is passed as the window.
    "apart": [["window", "chunk"]],
    "cache_layouts": ["PSHD", "PHSD", "2PSHD", "P2SHD", "P2HSD", "PSH2D", "PHS2D"],
}


def launch_fp8(call: attnfuzz.Call) -> None:
    one = torch.ones(1, device=call.q.device)
    launch(
        call,
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR,
        q_descale=one if call.q_descale is None else call.q_descale,
        k_descale=one if call.k_descale is None else call.k_descale,
        v_descale=one if call.v_descale is None else call.v_descale,
        **({"window_size": (call.chunk - 1, 0), "chunk_lookback": 0} if call.chunk else {}),
    )


@attnfuzz.subject(**_FP8, always=["causal", "fp8_kv"], arithmetic=["descaled_kv"])
@adapts(lambda: [unified_attention])
def cache(call: attnfuzz.Call) -> None:
    """unified_attention on an FP8 cache. It descales K and V and rounds them to Q's type."""
    launch_fp8(call)


@attnfuzz.subject(
    **_FP8, always=["causal", "fp8_qkv"], fp8_dtypes=["e4m3"], arithmetic=["fp8_weights", "fp8_sums"]
)
@adapts(lambda: [unified_attention])
def with_q(call: attnfuzz.Call) -> None:
    """unified_attention with both products in FP8. vLLM quantises Q only to e4m3."""
    launch_fp8(call)
