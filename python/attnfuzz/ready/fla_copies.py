"""What flash-linear-attention's kernels, and their copies in vLLM and SGLang, have in common."""

from typing import Any

import attnfuzz

_COMMON: dict[str, Any] = {"dtypes": ["fp16", "bf16"], "head_dims": [32, 64, 96, 128, 192, 256]}
RECURRENT: dict[str, Any] = {**_COMMON, "algorithm": "recurrent"}
CHUNKED: dict[str, Any] = {**_COMMON, "algorithm": "chunked", "chunk_sizes": [64]}
# chunk_kda assumes contiguous Q and K with as many heads as V.
CHUNKED_KDA: dict[str, Any] = {**CHUNKED, "without": ["gqa", "strides"]}
FEATURES = ["l2norm", "negative_eigenvalues", "narrow_gate", "wide_beta", "narrow_state"]


def options_without_gates(call: attnfuzz.Delta) -> Any:
    return {
        "q": call.q,
        "k": call.k,
        "v": call.v,
        "scale": call.scale,
        "cu_seqlens": call.cu_seqlens,
        "use_qk_l2norm_in_kernel": call.l2norm,
    }


def usual_options(call: attnfuzz.Delta) -> Any:
    return {**options_without_gates(call), "g": call.g, "beta": call.beta}


def kda_options(call: attnfuzz.Delta) -> Any:
    """chunk_kda writes its output over V, so it gets a copy."""
    return {**usual_options(call), "v": call.v.clone()}
