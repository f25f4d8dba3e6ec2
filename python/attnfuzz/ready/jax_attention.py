"""JAX's dot_product_attention. Arrays are copied to JAX's default device, so their strides mean nothing."""

from typing import Any

import jax

import attnfuzz


def attend(call: attnfuzz.Call, implementation: Any) -> None:
    # A mask has no columns for spare keys.
    keys = call.k.shape[1] if call.mask is None else call.max_seqlen_k
    reach = call.max_seqlen_q + keys
    window = tuple(reach if side < 0 else side for side in (call.window_left, call.window_right))
    padded = min(call.q_lens) < call.q.shape[1] or min(call.kv_lens) < keys
    arrays = {"query": call.q, "key": call.k[:, :keys], "value": call.v[:, :keys]}
    if call.mask is not None:
        arrays["mask" if call.mask.dtype == bool else "bias"] = call.mask[(None,) * (4 - call.mask.ndim)]
    if padded:
        arrays.update(
            query_seq_lengths=call.indices(call.q_lens), key_value_seq_lengths=call.indices(call.kv_lens)
        )
    options = ("scale", "is_causal", "local_window_size", "implementation")
    call.out[...] = jax.jit(jax.nn.dot_product_attention, static_argnames=options)(
        **arrays,
        scale=None if call.default_scale else call.scale,
        is_causal=call.causal,
        local_window_size=window if call.window_left >= 0 or call.window_right >= 0 else None,
        implementation=implementation,
    )


# Its documentation does not say what a row without keys gives. Every shape is compiled anew, so runs of
# one configuration save nothing.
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
