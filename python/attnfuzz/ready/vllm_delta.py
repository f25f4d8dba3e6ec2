"""vLLM's copies of flash-linear-attention's kernels. They store a state as [V, K]."""

from typing import Any

from vllm.third_party.flash_linear_attention.ops.chunk import chunk_gated_delta_rule
from vllm.third_party.flash_linear_attention.ops.fused_recurrent import fused_recurrent_gated_delta_rule
from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import (
    fused_sigmoid_gating_delta_rule_update,
)
from vllm.third_party.flash_linear_attention.ops.kda import chunk_kda

import attnfuzz
from attnfuzz._worker.untested import adapts

_COMMON: dict[str, Any] = {"dtypes": ["fp16", "bf16"], "head_dims": [32, 64, 96, 128, 192, 256]}
_FEATURES = ["l2norm", "negative_eigenvalues", "narrow_gate", "wide_beta", "narrow_state"]
_CHUNKED: dict[str, Any] = {**_COMMON, "algorithm": "chunked", "chunk_sizes": [64], "features": _FEATURES}
_POOLED: dict[str, Any] = {**_COMMON, "algorithm": "recurrent", "null_slot": 0}


def shared_options(call: attnfuzz.Delta) -> Any:
    return {
        "q": call.q,
        "k": call.k,
        "scale": call.scale,
        "initial_state": call.initial_state,
        "cu_seqlens": call.cu_seqlens,
        "use_qk_l2norm_in_kernel": call.l2norm,
    }


@attnfuzz.delta_rule(**_CHUNKED, always=["v_first"])
@adapts(lambda: [chunk_gated_delta_rule])
def chunk_delta(call: attnfuzz.Delta) -> Any:
    """chunk_gated_delta_rule."""
    return chunk_gated_delta_rule(
        **shared_options(call),
        v=call.v,
        g=call.g,
        beta=call.beta,
        output_final_state=call.final_state is not None,
    )


# It assumes contiguous Q and K with as many heads as V, and writes its output over V.
@attnfuzz.delta_rule(
    **_CHUNKED, always=["v_first", "channel_gate", "initial_state"], without=["gqa", "strides"]
)
@adapts(lambda: [chunk_kda])
def chunk_channels(call: attnfuzz.Delta) -> Any:
    """chunk_kda."""
    return chunk_kda(
        **shared_options(call),
        v=call.v.clone(),
        g=call.g,
        beta=call.beta,
        output_final_state=call.final_state is not None,
    )


@attnfuzz.delta_rule(
    **_POOLED, features=[*_FEATURES, "drafts", "null_slots"], always=["v_first", "state_pool"]
)
@adapts(lambda: [fused_recurrent_gated_delta_rule])
def recurrent_delta(call: attnfuzz.Delta) -> Any:
    """fused_recurrent_gated_delta_rule, on a pool of states with drafts."""
    return fused_recurrent_gated_delta_rule(
        **shared_options(call),
        v=call.v,
        g=call.g,
        beta=call.beta,
        ssm_state_indices=call.state_indices,
        num_accepted_tokens=call.num_accepted,
    )


@attnfuzz.delta_rule(
    **_POOLED,
    features=[*_FEATURES, "drafts", "null_slots", "channel_gate"],
    always=["v_first", "state_pool", "softplus_gate", "beta_sigmoid"],
)
@adapts(lambda: [fused_sigmoid_gating_delta_rule_update])
def gating(call: attnfuzz.Delta) -> Any:
    """fused_sigmoid_gating_delta_rule_update, which also activates the gate and beta."""
    return fused_sigmoid_gating_delta_rule_update(
        **shared_options(call),
        v=call.v,
        a=call.g,
        b=call.beta,
        A_log=call.a_log,
        dt_bias=call.dt_bias,
        ssm_state_indices=call.state_indices,
        num_accepted_tokens=call.num_accepted,
        is_kda=call.g.ndim == 4,
        beta_scale=2.0 if call.negative_eigenvalues else 1.0,
    )
