"""onnxruntime's operators for the gated delta rule and KDA, on the CPU."""

from typing import Any

import numpy as np
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import attnfuzz
from attnfuzz.ready.onnxruntime_attention import merged_heads, run_node

if not {"GatedDeltaNet", "LinearAttention"} <= {kernel.op_name for kernel in get_all_opkernel_def()}:
    raise ImportError("this onnxruntime lacks GatedDeltaNet or LinearAttention; version 1.32 has both")

_COMMON: dict[str, Any] = {
    "arrays": "numpy",
    "algorithm": "recurrent",
    "head_dims": {"max": 256},
    "cases_per_configuration": 1,
}


@attnfuzz.delta_rule(
    **_COMMON,
    dtypes=["fp16", "fp32"],
    features=["channel_gate", "softplus_gate", "bounded_gate", "l2norm", "beta_sigmoid", "wide_beta"],
    always=["v_first", "packed"],
    without=["strides", "stream"],
)
def gated_delta_net(call: attnfuzz.Delta) -> Any:
    """com.microsoft.GatedDeltaNet, on packed sequences."""
    tokens = [call.q[0], call.k[0], call.v[0]]
    gates = [call.g[0], call.beta[0].astype(np.float32)]
    out, state = run_node(
        "com.microsoft.GatedDeltaNet",
        [*tokens, call.cu_seqlens, *gates, call.initial_state, call.a_log, call.dt_bias],
        [call.q.dtype, np.dtype(np.float32)],
        scale=call.scale,
        qk_l2_norm=int(call.l2norm),
        beta_activation="sigmoid" if call.beta_sigmoid else "none",
        gate_activation={"log": "none", "softplus": "softplus", "bounded": "sigmoid"}[call.gate],
        gate_lower_bound=call.lower_bound or -5.0,
    )
    return out[None], state


@attnfuzz.delta_rule(
    **_COMMON,
    dtypes=["fp32"],
    features=["channel_gate", "negative_eigenvalues"],
    without=["strides", "stream", "packed", "gqa"],
)
def linear_attention(call: attnfuzz.Delta) -> Any:
    """com.microsoft.LinearAttention with its gated delta rule."""
    q, k, v, g = map(merged_heads, (call.q, call.k, call.v, call.g))
    out, state = run_node(
        "com.microsoft.LinearAttention",
        [q, k, v, call.initial_state, g, call.beta],
        2,
        q_num_heads=call.q.shape[2],
        kv_num_heads=call.v.shape[2],
        scale=call.scale,
        update_rule="gated_delta",
    )
    return out.reshape(call.out.shape), state
