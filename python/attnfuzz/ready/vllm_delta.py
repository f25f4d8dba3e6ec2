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
from attnfuzz.ready.fla_copies import (
    CHUNKED,
    CHUNKED_KDA,
    FEATURES,
    RECURRENT,
    kda_options,
    options_without_gates,
    usual_options,
)

_POOLED: dict[str, Any] = {**RECURRENT, "null_slot": 0}


def state_options(call: attnfuzz.Delta) -> Any:
    return {"initial_state": call.initial_state, "output_final_state": call.final_state is not None}


def pool_options(call: attnfuzz.Delta) -> Any:
    return {
        "initial_state": call.initial_state,
        "ssm_state_indices": call.state_indices,
        "num_accepted_tokens": call.num_accepted,
    }


@attnfuzz.delta_rule(**CHUNKED, features=FEATURES, always=["v_first"])
@adapts(lambda: [chunk_gated_delta_rule])
def chunk_delta(call: attnfuzz.Delta) -> Any:
    """chunk_gated_delta_rule."""
    return chunk_gated_delta_rule(**usual_options(call), **state_options(call))


@attnfuzz.delta_rule(**CHUNKED_KDA, features=FEATURES, always=["v_first", "channel_gate", "initial_state"])
@adapts(lambda: [chunk_kda])
def chunk_channels(call: attnfuzz.Delta) -> Any:
    """chunk_kda."""
    return chunk_kda(**kda_options(call), **state_options(call))


@attnfuzz.delta_rule(
    **_POOLED, features=[*FEATURES, "drafts", "null_slots"], always=["v_first", "state_pool"]
)
@adapts(lambda: [fused_recurrent_gated_delta_rule])
def recurrent_delta(call: attnfuzz.Delta) -> Any:
    """fused_recurrent_gated_delta_rule, on a pool of states with drafts."""
    return fused_recurrent_gated_delta_rule(**usual_options(call), **pool_options(call))


@attnfuzz.delta_rule(
    **_POOLED,
    features=[*FEATURES, "drafts", "null_slots", "channel_gate"],
    always=["v_first", "state_pool", "softplus_gate", "beta_sigmoid"],
)
@adapts(lambda: [fused_sigmoid_gating_delta_rule_update])
def gating(call: attnfuzz.Delta) -> Any:
    """fused_sigmoid_gating_delta_rule_update, which also activates the gate and beta."""
    return fused_sigmoid_gating_delta_rule_update(
        **options_without_gates(call),
        **pool_options(call),
        a=call.g,
        b=call.beta,
        A_log=call.a_log,
        dt_bias=call.dt_bias,
        is_kda=call.g.ndim == 4,
        beta_scale=2.0 if call.negative_eigenvalues else 1.0,
    )
