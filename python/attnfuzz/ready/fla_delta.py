"""flash-linear-attention's gated delta rule and KDA. They also run without glue, but then need probing."""

from typing import Any

from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from fla.ops.kda import chunk_kda, fused_recurrent_kda

import attnfuzz
from attnfuzz._worker.untested import adapts
from attnfuzz.ready.fla_copies import usual_options

_FEATURES = [
    "l2norm",
    "softplus_gate",
    "beta_sigmoid",
    "negative_eigenvalues",
    "narrow_gate",
    "wide_beta",
    "v_first",
]
_COMMON: dict[str, Any] = {"dtypes": ["fp16", "bf16", "fp32"], "head_dims": [32, 48, 64, 96, 128, 192, 256]}


def options_of(call: attnfuzz.Delta) -> Any:
    return {
        **usual_options(call),
        "initial_state": call.initial_state,
        "output_final_state": call.final_state is not None,
        "state_v_first": call.v_first,
        "use_gate_in_kernel": call.gate != "log",
        "A_log": call.a_log,
        "dt_bias": call.dt_bias,
        "use_beta_sigmoid_in_kernel": call.beta_sigmoid,
        "allow_neg_eigval": call.beta_sigmoid and call.negative_eigenvalues,
    }


@attnfuzz.delta_rule(**_COMMON, algorithm="chunked", chunk_sizes=[64], features=[*_FEATURES, "narrow_state"])
@adapts(lambda: [chunk_gated_delta_rule])
def chunk_delta(call: attnfuzz.Delta) -> Any:
    """chunk_gated_delta_rule."""
    return chunk_gated_delta_rule(**options_of(call))


@attnfuzz.delta_rule(**_COMMON, algorithm="recurrent", features=[*_FEATURES, "narrow_state"])
@adapts(lambda: [fused_recurrent_gated_delta_rule])
def recurrent_delta(call: attnfuzz.Delta) -> Any:
    """fused_recurrent_gated_delta_rule, with a gate for each head."""
    return fused_recurrent_gated_delta_rule(**options_of(call))


@attnfuzz.delta_rule(
    **_COMMON,
    algorithm="chunked",
    chunk_sizes=[64],
    features=[*_FEATURES, "bounded_gate"],
    always=["channel_gate"],
)
@adapts(lambda: [chunk_kda])
def chunk_channels(call: attnfuzz.Delta) -> Any:
    """chunk_kda. A bounded gate takes its path for safe gates."""
    return chunk_kda(**options_of(call), lower_bound=call.lower_bound, safe_gate=call.gate == "bounded")


@attnfuzz.delta_rule(
    **_COMMON,
    algorithm="recurrent",
    features=[*_FEATURES, "bounded_gate", "narrow_state"],
    always=["channel_gate"],
)
@adapts(lambda: [fused_recurrent_kda])
def recurrent_channels(call: attnfuzz.Delta) -> Any:
    """fused_recurrent_kda."""
    return fused_recurrent_kda(**options_of(call), lower_bound=call.lower_bound)
