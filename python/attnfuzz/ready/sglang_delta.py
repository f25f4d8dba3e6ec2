"""SGLang's copies of flash-linear-attention's kernels. They update a pool of [V, K] states in place."""

from typing import Any

from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule
from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule_update
from sglang.kernels.ops.attention.fla.kda import chunk_kda

import attnfuzz
from attnfuzz._worker.untested import adapts
from attnfuzz.ready.fla_copies import CHUNKED, CHUNKED_KDA, FEATURES, RECURRENT, kda_options, usual_options

_FEATURES = [*FEATURES, "pooled_prefill", "null_slots"]
_ALWAYS = ["v_first", "state_pool"]


@attnfuzz.delta_rule(**CHUNKED, features=_FEATURES, always=_ALWAYS)
@adapts(lambda: [chunk_gated_delta_rule])
def chunk_delta(call: attnfuzz.Delta) -> Any:
    """chunk_gated_delta_rule."""
    return chunk_gated_delta_rule(
        **usual_options(call), initial_state=call.initial_state, initial_state_indices=call.state_indices
    )


@attnfuzz.delta_rule(
    **CHUNKED_KDA, features=[*_FEATURES, "softplus_gate", "bounded_gate"], always=[*_ALWAYS, "channel_gate"]
)
@adapts(lambda: [chunk_kda])
def chunk_channels(call: attnfuzz.Delta) -> Any:
    """chunk_kda."""
    return chunk_kda(
        **kda_options(call),
        initial_state=call.initial_state,
        initial_state_indices=call.state_indices,
        A_log=call.a_log,
        dt_bias=call.dt_bias,
        lower_bound=call.lower_bound,
    )


@attnfuzz.delta_rule(**RECURRENT, features=_FEATURES, always=_ALWAYS)
@adapts(lambda: [fused_recurrent_gated_delta_rule_update])
def recurrent_delta(call: attnfuzz.Delta) -> Any:
    """fused_recurrent_gated_delta_rule_update."""
    return fused_recurrent_gated_delta_rule_update(
        **usual_options(call),
        initial_state_source=call.initial_state,
        initial_state_indices=call.state_indices,
    )
