"""SGLang's Triton kernels. Their cache is [slots, H, D], which is a paged cache with one key on each page."""

import importlib
import inspect
from typing import Any

import torch

import attnfuzz
from attnfuzz._worker.untested import adapts

# In SGLang a window of 0 means no window. Every request of a serving step has a new token among its keys.
_SERVING: dict[str, Any] = {
    "dtypes": ["fp16", "bf16"],
    "head_dims": [32, 64, 72, 80, 96, 128, 192, 256],
    "page_sizes": [1],
    "lengths": ["q_within_kv"],
    "without": ["packed", "empty_requests", "rows_without_keys"],
    "min_window": 1,
    # Without a causal mask, some releases end the window on the right too, and some do not.
    "only_with": [["window", "causal"]],
}
_FEATURES = ["paged", "scale", "softcap", "temperature", "sinks", "v_head_size"]
_MLA_FEATURES = ["paged", "scale", "softcap", "gqa"]
_PLAIN_FEATURES = [*_MLA_FEATURES, "temperature", "sinks"]


def kernels(name: str) -> Any:
    try:
        return importlib.import_module(f"sglang.kernels.ops.attention.{name}")
    except ModuleNotFoundError as error:
        if not str(error.name).startswith("sglang.kernels"):
            raise
        return importlib.import_module(f"sglang.srt.layers.attention.triton_ops.{name}")


def launch(function: Any, call: attnfuzz.Call, **arguments: Any) -> None:
    """Later releases also want the scales of an FP8 cache, and to know whether V lies in K."""
    names = inspect.signature(function).parameters
    offered = {"sm_scale": call.scale, "sm_scale_withk": call.scale, "k_scale": 1.0, "v_scale": 1.0}
    offered["has_mla"] = call.v.data_ptr() == call.k.data_ptr()
    function(
        k_buffer=call.k[:, 0],
        v_buffer=call.v[:, 0],
        logit_cap=call.softcap,
        sinks=call.sinks,
        xai_temperature_len=call.temperature_len or -1,
        **{name: value for name, value in offered.items() if name in names},
        **arguments,
    )


def run_decode(function: Any, call: attnfuzz.Call) -> None:
    batch, heads, columns = call.out.shape
    splits = call.num_splits or 2
    kv_indptr, kv_indices = call.token_table()
    partial = torch.full((batch, heads, splits, columns), float("nan"), device=call.q.device)
    launch(
        function,
        call,
        q=call.q,
        o=call.out,
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        attn_logits=partial,
        attn_lse=partial[..., 0].clone(),
        num_kv_splits=call.indices([splits] * batch),
        max_kv_splits=splits,
    )


# This kernel computes and sums the products of Q and K in their own type.
@attnfuzz.subject(
    **_SERVING,
    features=[*_FEATURES, "splits"],
    max_q_len=1,
    max_splits=16,
    arithmetic=["scaled_q", "narrow_scores"],
)
@adapts(lambda: [kernels("decode_attention").decode_attention_fwd_normal])
def decode(call: attnfuzz.Call) -> None:
    """The kernel that decode_attention_fwd chooses for one query head per KV head."""
    run_decode(kernels("decode_attention").decode_attention_fwd_normal, call)


@attnfuzz.subject(**_SERVING, features=[*_FEATURES, "splits", "gqa"], max_q_len=1, max_splits=16)
@adapts(lambda: [kernels("decode_attention").decode_attention_fwd_grouped])
def decode_grouped(call: attnfuzz.Call) -> None:
    """The kernel that decode_attention_fwd chooses for groups of query heads."""
    run_decode(kernels("decode_attention").decode_attention_fwd_grouped, call)


@attnfuzz.subject(
    **_SERVING, features=[*_MLA_FEATURES, "splits"], always=["mla_absorbed"], max_q_len=1, max_splits=16
)
@adapts(lambda: [kernels("decode_attention").decode_attention_fwd_grouped])
def decode_absorbed(call: attnfuzz.Call) -> None:
    """The grouped decode kernel on DeepSeek's latent cache."""
    run_decode(kernels("decode_attention").decode_attention_fwd_grouped, call)


# Earlier releases widen K to Q's type, and later ones round Q to K's.
_DECODE_ROUNDS_Q = "q.to(K_Buffer.dtype" in inspect.getsource(kernels("decode_attention"))


@attnfuzz.subject(
    **_SERVING,
    features=[*_PLAIN_FEATURES, "splits", "mla_absorbed"],
    always=["fp8_kv"],
    max_q_len=1,
    max_splits=16,
    arithmetic=["fp8_weights", "fp8_sums", *(["fp8_q"] if _DECODE_ROUNDS_Q else [])],
)
@adapts(lambda: [kernels("decode_attention").decode_attention_fwd_grouped])
def decode_fp8(call: attnfuzz.Call) -> None:
    """The grouped decode kernel on an FP8 cache. It rounds the weights to FP8."""
    run_decode(kernels("decode_attention").decode_attention_fwd_grouped, call)


def run_extend(call: attnfuzz.Call, mask_indptr: Any = None, custom_mask: Any = None, **more: Any) -> None:
    kv_indptr, kv_indices = call.token_table("prefix")
    _, new = call.token_table("new")
    launch(
        kernels("extend_attention").extend_attention_fwd,
        call,
        q_extend=call.q,
        k_extend=call.k[new, 0].to(call.q.dtype),
        v_extend=call.v[new, 0].to(call.q.dtype),
        o_extend=call.out,
        qo_indptr=call.cu_seqlens_q.long(),
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        custom_mask=custom_mask,
        mask_indptr=mask_indptr,
        is_causal=call.causal,
        max_len_extend=call.max_seqlen_q,
        sliding_window_size=call.window_left,
        **more,
    )


@attnfuzz.subject(**_SERVING, features=[*_FEATURES, "gqa", "causal", "window"])
@adapts(lambda: [kernels("extend_attention").extend_attention_fwd])
def extend(call: attnfuzz.Call) -> None:
    """The extend kernel, which reads the prefix from the cache and gets the new keys separately."""
    run_extend(call)


@attnfuzz.subject(**_SERVING, features=[*_PLAIN_FEATURES, "causal", "window", "tree"])
@adapts(lambda: [kernels("extend_attention").extend_attention_fwd])
def extend_tree(call: attnfuzz.Call) -> None:
    """The extend kernel with a draft tree as its custom mask, which covers every key even under a window."""
    if call.mask is None:
        return run_extend(call)
    run_extend(call, *call.flat_mask(), window_kv_offsets=call.indices([0] * len(call.q_lens)))


@attnfuzz.subject(**_SERVING, features=[*_MLA_FEATURES, "causal"], always=["mla"])
@adapts(lambda: [kernels("extend_attention").extend_attention_fwd])
def extend_mla(call: attnfuzz.Call) -> None:
    """The extend kernel with a head size of 192 for Q and K, and 128 for V."""
    run_extend(call)


@attnfuzz.subject(**_SERVING, features=[*_MLA_FEATURES, "causal"], always=["mla_absorbed"])
@adapts(lambda: [kernels("extend_attention").extend_attention_fwd])
def extend_absorbed(call: attnfuzz.Call) -> None:
    """The extend kernel on DeepSeek's latent cache."""
    run_extend(call)


@attnfuzz.subject(
    **_SERVING,
    features=[*_PLAIN_FEATURES, "causal", "window"],
    always=["fp8_kv"],
    arithmetic=["fp8_q", "fp8_weights", "fp8_sums"],
)
@adapts(lambda: [kernels("extend_attention").extend_attention_fwd])
def extend_fp8(call: attnfuzz.Call) -> None:
    """The extend kernel on an FP8 cache. It rounds Q and the weights to FP8."""
    run_extend(call)


@attnfuzz.subject(**_SERVING, features=[*_FEATURES, "gqa", "causal", "window"])
@adapts(lambda: [kernels("extend_attention").extend_attention_fwd_unified])
def extend_unified(call: attnfuzz.Call) -> None:
    """The unified extend kernel, which reads all keys from the cache in one loop."""
    kv_indptr, kv_indices = call.token_table()
    launch(
        kernels("extend_attention").extend_attention_fwd_unified,
        call,
        q=call.q,
        o=call.out,
        qo_indptr=call.cu_seqlens_q.long(),
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        prefix_lens=call.indices([keys - rows for rows, keys in zip(call.q_lens, call.kv_lens, strict=True)]),
        max_len_extend=call.max_seqlen_q,
        is_causal=call.causal,
        sliding_window_size=call.window_left,
    )


@attnfuzz.subject(
    dtypes=_SERVING["dtypes"],
    head_dims=_SERVING["head_dims"],
    features=["causal", "gqa"],
    lengths=["q_equals_kv"],
    without=["empty_requests"],
)
@adapts(lambda: [kernels("prefill_attention").context_attention_fwd])
def prefill(call: attnfuzz.Call) -> None:
    """The prefill kernel, which does self-attention on packed keys."""
    kernels("prefill_attention").context_attention_fwd(
        call.q,
        call.k,
        call.v,
        call.out,
        call.cu_seqlens_q[:-1],
        call.seqused_k,
        call.max_seqlen_q,
        is_causal=call.causal,
    )


# Import the kernels here, so that a missing library gives no verdict rather than a fault in every case.
kernels("decode_attention"), kernels("extend_attention"), kernels("prefill_attention")  # noqa: B018
