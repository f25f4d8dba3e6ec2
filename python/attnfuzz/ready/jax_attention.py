"""JAX's dot_product_attention. Arrays are copied to JAX's default device, so their strides mean nothing."""

from typing import Any

import jax
import numpy as np

import attnfuzz


def attend(call: attnfuzz.Call, implementation: Any) -> None:
    reach = call.max_seqlen_q + call.k.shape[1]
    window = tuple(reach if side < 0 else side for side in (call.window_left, call.window_right))
    padded = min(call.q_lens) < call.q.shape[1] or min(call.kv_lens) < call.k.shape[1]
    arrays = {"query": call.q, "key": call.k, "value": call.v}
    if call.mask is not None:
        keys = [(0, 0)] * (call.mask.ndim - 1) + [(0, 0 if call.mask.shape[-1] < call.max_seqlen_k else reach - call.max_seqlen_q - call.max_seqlen_k)]
        mask = np.pad(call.mask, keys)
        arrays["mask" if mask.dtype == bool else "bias"] = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
    if padded:
        arrays.update(query_seq_lengths=call.indices(call.q_lens), key_value_seq_lengths=call.indices(call.kv_lens))
    options = ("scale", "is_causal", "local_window_size", "implementation")
    call.out[...] = jax.jit(jax.nn.dot_product_attention, static_argnames=options)(
        **arrays,
        scale=None if call.default_scale else call.scale,
        is_causal=call.causal,
        local_window_size=window if call.window_left >= 0 or call.window_right >= 0 else None,
        implementation=implementation,
    )


# Its documentation does not say what a row without keys gives. Every shape is compiled, so a configuration saves nothing.
@attnfuzz.subject(
    layout="bshd",
    arrays="numpy",
    device="host",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"max": 256},
    features=["causal", "right_window", "scale", "gqa", "bool_mask", "additive_mask", "broadcast_mask"],
    always=["top_left"],
    without=["empty_requests", "rows_without_keys", "strides", "stream"],
    lengths=[],
    mask_dtypes=["fp16", "bf16", "fp32"],
    nonpositive_scale=True,
    cases_per_configuration=2,
)
def xla(call: attnfuzz.Call) -> None:
    """Padded requests pass their lengths."""
    attend(call, "xla")


xla.device_name = f"JAX's {jax.devices()[0].device_kind}"  # type: ignore[attr-defined]
