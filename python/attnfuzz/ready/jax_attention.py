"""JAX's dot_product_attention. Arrays are copied to JAX's default device, so strides are not tested."""

from typing import Any

import jax

import attnfuzz
from attnfuzz._worker.untested import adapts


def attend(call: attnfuzz.Call, implementation: Any) -> None:
    # A mask has no columns for the spare keys after the longest request, so those are cut off.
    keys = call.k.shape[1] if call.mask is None else call.max_seqlen_k
    reach = call.max_seqlen_q + keys
    right = 0 if call.causal else call.window_right
    window = tuple(reach if side < 0 else side for side in (call.window_left, right))
    # A window that ends at its row is already causal, so odd sizes test that by leaving out is_causal.
    by_window_alone = call.window_left > 0 and call.window_left % 2 == 1
    padded = min(call.q_lens) < call.q.shape[1] or min(call.kv_lens) < keys
    arrays = {"query": call.q, "key": call.k[:, :keys], "value": call.v[:, :keys]}
    if call.mask is not None:
        mask = call.mask[(None,) * (4 - call.mask.ndim)]
        if implementation == "cudnn":
            # cuDNN broadcasts a mask only over requests and heads.
            mask = jax.numpy.broadcast_to(mask, (*mask.shape[:2], call.q.shape[1], keys))
        arrays.update({"mask": mask} if mask.dtype == bool else {"bias": mask})
    if padded:
        arrays.update(
            query_seq_lengths=call.indices(call.q_lens), key_value_seq_lengths=call.indices(call.kv_lens)
        )
    options = ("scale", "is_causal", "local_window_size", "implementation")
    call.out[...] = jax.jit(jax.nn.dot_product_attention, static_argnames=options)(
        **arrays,
        scale=None if call.default_scale else call.scale,
        is_causal=call.causal and not by_window_alone,
        local_window_size=window if call.window_left >= 0 or call.window_right >= 0 else None,
        implementation=implementation,
    )


# JAX does not document the output of a row without keys. It compiles again for every shape, so repeating
# a configuration would save no time.
_ANY_IMPLEMENTATION: dict[str, Any] = {
    "layout": "bshd",
    "arrays": "numpy",
    "device": "host",
    "always": ["top_left"],
    "without": ["empty_requests", "rows_without_keys", "strides", "stream"],
    "lengths": [],
    "nonpositive_scale": True,
    "cases_per_configuration": 2,
}
_FEATURES = ["causal", "scale", "gqa", "bool_mask", "additive_mask", "broadcast_mask"]


# On a GPU, JAX multiplies fp32 as TF32 by default.
@attnfuzz.subject(
    **_ANY_IMPLEMENTATION,
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"max": 256},
    features=[*_FEATURES, "right_window"],
    mask_dtypes=["fp16", "bf16", "fp32"],
    arithmetic=["tf32"] if jax.default_backend() == "gpu" else [],
)
@adapts(lambda: [jax.nn.dot_product_attention])
def xla(call: attnfuzz.Call) -> None:
    """The XLA implementation. Requests that are padded pass their lengths."""
    attend(call, "xla")


@attnfuzz.subject(
    **_ANY_IMPLEMENTATION,
    dtypes=["fp16", "bf16"],
    head_dims={"multiple_of": 8, "max": 128},
    features=[*_FEATURES, "window"],
    only_with=[["window", "causal"]],
)
@adapts(lambda: [jax.nn.dot_product_attention])
def cudnn(call: attnfuzz.Call) -> None:
    """The cuDNN implementation, which takes no window that reaches past a row's own key."""
    attend(call, "cudnn")


xla.device_name = cudnn.device_name = f"JAX's {jax.devices()[0].device_kind}"  # type: ignore[attr-defined]
