"""SGLang's copies of flash-linear-attention's kernels. They update a pool of [V, K] states in place."""

from typing import Any

from sglang.kernels.ops.attention.fla.chunk import chunk_gated_delta_rule
from sglang.kernels.ops.attention.fla.fused_recurrent import fused_recurrent_gated_delta_rule_update
from sglang.kernels.ops.attention.fla.kda import chunk_kda

import attnfuzz
from attnfuzz._worker.untested import adapts

_COMMON: dict[str, Any] = {"dtypes": ["fp16", "bf16"], "head_dims": [32, 64, 96, 128, 192, 256]}
_FEATURES = [
    "l2norm",
    "negative_eigenvalues",
    "narrow_gate",
    "wide_beta",
    "narrow_state",
    "pooled_prefill",
    "null_slots",
]
_ALWAYS = ["v_first", "state_pool"]


def shared_options(call: attnfuzz.Delta) -> Any:
    return {
        "q": call.q,
        "k": call.k,
        "g": call.g,
        "beta": call.beta,
        "scale": call.scale,
        "initial_state_indices": call.state_indices,
        "cu_seqlens": call.cu_seqlens,
        "use_qk_l2norm_in_kernel": call.l2norm,
    }


@attnfuzz.delta_rule(**_COMMON, algorithm="chunked", chunk_sizes=[64], features=_FEATURES, always=_ALWAYS)
@adapts(lambda: [chunk_gated_delta_rule])
def chunk_delta(call: attnfuzz.Delta) -> Any:
    """chunk_gated_delta_rule."""
    return chunk_gated_delta_rule(**shared_options(call), v=call.v, initial_state=call.initial_state)


# It assumes contiguous Q and K with as many heads as V, and writes its output over V.
@attnfuzz.delta_rule(
    **_COMMON,
    algorithm="chunked",
    chunk_sizes=[64],
    features=[*_FEATURES, "softplus_gate", "bounded_gate"],
    always=[*_ALWAYS, "channel_gate"],
    without=["gqa", "strides"],
)
@adapts(lambda: [chunk_kda])
def chunk_channels(call: attnfuzz.Delta) -> Any:
    """chunk_kda."""
    return chunk_kda(
        **shared_options(call),
        v=call.v.clone(),
        initial_state=call.initial_state,
        A_log=call.a_log,
        dt_bias=call.dt_bias,
        lower_bound=call.lower_bound,
    )


@attnfuzz.delta_rule(**_COMMON, algorithm="recurrent", features=_FEATURES, always=_ALWAYS)
@adapts(lambda: [fused_recurrent_gated_delta_rule_update])
def recurrent_delta(call: attnfuzz.Delta) -> Any:
    """fused_recurrent_gated_delta_rule_update."""
    return fused_recurrent_gated_delta_rule_update(
        **shared_options(call), v=call.v, initial_state_source=call.initial_state
    )
