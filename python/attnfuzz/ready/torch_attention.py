"""PyTorch's attention. The contracts follow its documentation, which limits neither strides nor the scale."""

from typing import Any

import torch

import attnfuzz

_ANY_TENSOR: dict[str, Any] = {
    "layout": "bhsd",
    "dtypes": ["fp16", "bf16", "fp32"],
    "always": ["top_left"],
    "alignment": 1,
    "strided_columns": True,
    "any_unused_memory": True,
    "nonpositive_scale": True,
}
_MASKS = ["bool_mask", "additive_mask", "broadcast_mask"]


@attnfuzz.subject(
    **_ANY_TENSOR,
    device="cpu",
    head_dims={"max": 256},
    features=["causal", "scale", "gqa", "v_head_size", "broadcast_kv", *_MASKS],
    apart=[["causal", "bool_mask"], ["causal", "additive_mask"]],
    mask_dtypes=["fp32"],
    cases_per_configuration=1,
)
def cpu(call: attnfuzz.Call) -> None:
    """The fused kernel, or the plain one wherever PyTorch chooses that."""
    call.out[...] = torch.nn.functional.scaled_dot_product_attention(
        call.q,
        call.k,
        call.v,
        attn_mask=call.mask,
        is_causal=call.causal,
        scale=None if call.default_scale else call.scale,
        enable_gqa=call.q.shape[1] != call.k.shape[1],
    )


@attnfuzz.subject(
    layout="bhsd",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims=[16, 32, 64, 72, 128, 256],
    features=[
        "causal",
        "top_left",
        "window",
        "right_window",
        "scale",
        "softcap",
        "alibi",
        "gqa",
        "v_head_size",
    ],
    without=["empty_requests"],
    cases_per_configuration=32,
)
def flex(call: attnfuzz.Call) -> None:
    """Masks go into a block mask, and score options into a score_mod."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1 << 20
    rows, keys = call.q.shape[2], call.k.shape[2]
    first = 0 if call.top_left else keys - rows
    reach = rows + keys
    left = reach if call.window_left < 0 else min(call.window_left, reach)
    right = 0 if call.causal else reach if call.window_right < 0 else min(call.window_right, reach)
    shift, left, right = (call.indices(value, "int64") for value in (first, left, right))
    cap, slopes = call.softcap, call.alibi_slopes

    def sees(batch: Any, head: Any, row: Any, key: Any) -> Any:
        return (key >= row + shift - left) & (key <= row + shift + right)

    def scored(score: Any, batch: Any, head: Any, row: Any, key: Any) -> Any:
        score = cap * torch.tanh(score / cap) if cap else score
        return score if slopes is None else score - slopes[head] * (row + shift - key).abs()

    masked = call.causal or call.window_left >= 0 or call.window_right >= 0
    call.out[...] = torch.compile(flex_attention, fullgraph=True)(
        call.q,
        call.k,
        call.v,
        score_mod=scored if cap or slopes is not None else None,
        block_mask=create_block_mask(sees, None, None, rows, keys, device=call.q.device) if masked else None,
        scale=None if call.default_scale else call.scale,
        enable_gqa=call.q.shape[1] != call.k.shape[1],
    )
