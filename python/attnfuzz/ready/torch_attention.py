"""PyTorch's attention. The contracts follow its documentation, which limits neither strides nor the scale.

On a GPU they still ask for aligned tensors, because the crashes on unaligned ones would hide other faults.
"""

import inspect
from pkgutil import resolve_name
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnfuzz
from attnfuzz._worker.untested import adapts

_ANY_VALUES: dict[str, Any] = {
    "any_unused_memory": True,
    "nonpositive_scale": True,
    "cases_per_configuration": 1,
}
_MASKS = ["bool_mask", "additive_mask", "broadcast_mask"]
_MASK_OR_CAUSAL = [["causal", "bool_mask"], ["causal", "additive_mask"]]


def attend(call: attnfuzz.Call) -> None:
    mask, is_causal = call.mask, call.causal
    if call.causal and not call.top_left:
        from torch.nn.attention.bias import causal_lower_right

        mask, is_causal = causal_lower_right(call.q.shape[2], call.k.shape[2]), False
    call.out[...] = torch.nn.functional.scaled_dot_product_attention(
        call.q,
        call.k,
        call.v,
        attn_mask=mask,
        is_causal=is_causal,
        scale=None if call.default_scale else call.scale,
        enable_gqa=call.q.shape[1] != call.k.shape[1],
    )


def attend_with(backend: SDPBackend, call: attnfuzz.Call) -> None:
    """Calls that the back end declines go to the math back end, as by default. A usual call must not."""
    usual = call.q.new_empty((1, 1, 64, 64), dtype=torch.float16)
    cuda = torch.backends.cuda
    usable = getattr(cuda, f"can_use_{backend.name.lower()}")
    with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
        if not usable(cuda.SDPAParams(usual, usual, usual, None, 0.0, False, False)):
            raise NotImplementedError(f"this PyTorch has no {backend.name} for this GPU")
        attend(call)


@attnfuzz.subject(
    **_ANY_VALUES,
    layout="bhsd",
    device="cpu",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"max": 256},
    features=["causal", "scale", "gqa", "v_head_size", "broadcast_kv", *_MASKS],
    always=["top_left"],
    apart=_MASK_OR_CAUSAL,
    mask_dtypes=["fp32"],
    alignment=1,
    strided_columns=True,
)
@adapts(lambda: [torch.nn.functional.scaled_dot_product_attention])
def cpu(call: attnfuzz.Call) -> None:
    """The fused CPU kernel, or the math back end wherever PyTorch chooses that."""
    attend(call)


@attnfuzz.subject(
    **_ANY_VALUES,
    layout="bhsd",
    device="cuda",
    dtypes=["fp16", "bf16"],
    head_dims={"max": 256},
    features=["causal", "top_left", "scale", "gqa", "broadcast_kv"],
)
@adapts(
    lambda: [
        torch.nn.functional.scaled_dot_product_attention,
        resolve_name("torch.nn.attention.bias:causal_lower_right"),
    ]
)
def flash(call: attnfuzz.Call) -> None:
    """The FlashAttention back end. A bottom-right causal mask is passed as causal_lower_right."""
    attend_with(SDPBackend.FLASH_ATTENTION, call)


@attnfuzz.subject(
    **_ANY_VALUES,
    layout="bhsd",
    device="cuda",
    dtypes=["fp16", "bf16"],
    head_dims={"multiple_of": 8, "max": 256},
    features=["causal", "scale", "gqa", "v_head_size", "broadcast_kv", *_MASKS],
    always=["top_left"],
    apart=_MASK_OR_CAUSAL,
    mask_dtypes=["fp32"],
)
@adapts(lambda: [torch.nn.functional.scaled_dot_product_attention])
def cudnn(call: attnfuzz.Call) -> None:
    """The cuDNN back end, which builds a plan for every new shape."""
    attend_with(SDPBackend.CUDNN_ATTENTION, call)


@attnfuzz.subject(
    **_ANY_VALUES,
    layout="bhsd",
    device="cuda",
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"multiple_of": 8, "max": 256},
    features=["causal", "scale", "v_head_size", "broadcast_kv", *_MASKS],
    always=["top_left"],
    apart=_MASK_OR_CAUSAL,
)
@adapts(lambda: [torch.nn.functional.scaled_dot_product_attention])
def efficient(call: attnfuzz.Call) -> None:
    """The memory-efficient back end. It has no GQA, but takes K and V that are expanded over the heads."""
    attend_with(SDPBackend.EFFICIENT_ATTENTION, call)


# Release 2.16 refuses a scale that is not positive.
@attnfuzz.subject(
    **_ANY_VALUES | {"nonpositive_scale": torch.__version__ < "2.12"},
    device="cuda",
    dtypes=["fp16", "bf16"],
    head_dims={"multiple_of": 8, "max": 256},
    features=["causal", "window", "right_window", "scale", "gqa", "lse"],
    lengths=["some_request"],
    empty_lse="+inf",
)
@adapts(lambda: [resolve_name("torch.nn.attention.varlen:varlen_attn")])
def varlen(call: attnfuzz.Call) -> None:
    """varlen_attn on packed requests. A causal mask is passed as a window that ends at each row."""
    from torch.nn.attention.varlen import AuxRequest, varlen_attn

    # Later releases take fewer KV heads only with this flag, which earlier ones lack.
    asks = "enable_gqa" in inspect.signature(varlen_attn).parameters
    call.out[...], lse = varlen_attn(
        call.q,
        call.k,
        call.v,
        call.cu_seqlens_q,
        call.cu_seqlens_k,
        call.max_seqlen_q,
        call.max_seqlen_k,
        return_aux=AuxRequest(lse=True),
        scale=None if call.default_scale else call.scale,
        window_size=(call.window_left, 0 if call.causal else call.window_right),
        **({"enable_gqa": call.q.shape[1] != call.k.shape[1]} if asks else {}),
    )
    if call.lse is not None:
        # Later releases may choose cuDNN, and PyTorch does not say which infinity marks a row without keys.
        call.lse[...] = lse.where(lse != -float("inf"), float("inf"))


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
@adapts(lambda: [resolve_name("torch.nn.attention.flex_attention:flex_attention")])
def flex(call: attnfuzz.Call) -> None:
    """FlexAttention, with the masks in a block mask and the score options in a score_mod."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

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
