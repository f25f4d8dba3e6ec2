"""The usual signatures: what each parameter is given, and the conventions that go with them.

An argument is the text of an expression in `call`, so that a standalone script makes the very same call.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attnfuzz._signature import REQUIRED, Parameters


class Argument(NamedTuple):
    names: str
    """Its spellings, separated by spaces."""
    value: str
    features: str = ""
    """Those that a function lacks unless it has this parameter, or another that brings them."""
    when: str = "True"
    """Otherwise it is left out, unless the function needs it or its default is not among `neutral`."""
    neutral: tuple[object, ...] = (None,)


@dataclass(frozen=True)
class Family:
    name: str
    arguments: tuple[Argument, ...]
    contract: dict[str, Any] = field(default_factory=dict)


_Q = Argument("q query", "call.q")
_OUT = Argument("out output o", "call.out")
_KV = (Argument("k key k_cache key_cache", "call.k"), Argument("v value v_cache value_cache", "call.v"))
_SCALE = Argument(
    "softmax_scale scale sm_scale scaling attn_scale", "call.scale", "scale", "not call.default_scale"
)
_DROPOUT = Argument("dropout_p", "0.0", when="False", neutral=(0,))
_TABLE = Argument(
    "block_table page_table block_tables", "call.block_table", "paged", "call.block_table is not None"
)
_WINDOWED = "call.window_left >= 0 or call.window_right >= 0"

WINDOW = Argument(
    "window_size",
    "(call.window_left, call.window_right)",
    "window right_window",
    _WINDOWED,
    (None, (-1, -1), [-1, -1], (None, None)),
)
# FlashAttention-4 says None for an open side.
WINDOW_WITH_NONE = WINDOW._replace(
    value="tuple(None if side < 0 else side for side in (call.window_left, call.window_right))"
)
# One number for a causal window. `_windows` finds whether it counts a row's own key.
WINDOW_AS_NUMBER = Argument(
    "sliding_window sliding_window_size window local_window attention_window",
    "call.window_left",
    "window",
    "call.window_left >= 0",
    (None, -1, 0),
)
LSE = Argument(
    "return_softmax_lse return_lse return_attn_probs",
    "call.lse is not None",
    "lse",
    "call.lse is not None",
    (False,),
)
# `NoGlue` gives it the axis that holds the heads.
GQA = Argument("enable_gqa", "", neutral=(False,))

_SCORE_OPTIONS = (
    Argument(
        "softcap soft_cap softcapping logit_cap logits_cap logit_softcap logits_softcap logit_soft_cap "
        "logits_soft_cap attn_logit_softcapping attn_logits_soft_cap",
        "call.softcap",
        "softcap",
        "call.softcap > 0",
        (None, 0),
    ),
    Argument("sinks sink_ptr sink_logits attn_sink", "call.sinks", "sinks", "call.sinks is not None"),
    # FlashAttention-3 wants bf16 whatever Q's type is, and that holds every generated sink exactly.
    Argument(
        "s_aux learnable_sink",
        "None if call.sinks is None else call.sinks.bfloat16()",
        "sinks",
        "call.sinks is not None",
    ),
)

_FLASH_OPTIONS = (
    _Q,
    _OUT,
    _SCALE,
    _DROPOUT,
    WINDOW,
    LSE,
    GQA,
    *_SCORE_OPTIONS,
    Argument("causal is_causal", "call.causal", "causal"),
    Argument(
        "window_size_left window_left", "call.window_left", "window", "call.window_left >= 0", (None, -1)
    ),
    Argument(
        "window_size_right window_right",
        "call.window_right",
        "right_window",
        "call.window_right >= 0",
        (None, -1),
    ),
    WINDOW_AS_NUMBER,
    Argument("alibi_slopes", "call.alibi_slopes", "alibi alibi_per_request", "call.alibi_slopes is not None"),
    Argument(
        "xai_temperature_len",
        "call.temperature_len",
        "temperature",
        "call.temperature_len > 0",
        (None, 0, -1),
    ),
    Argument("num_splits", "call.num_splits", "splits", "call.num_splits > 0", (None, 0, 1)),
    # FlashAttention-3 brought this parameter together with a V of its own size.
    Argument("qv", "None", "v_head_size", "False"),
    Argument("deterministic", "False", when="False", neutral=(False, True)),
    Argument("attention_chunk attention_chunk_size", "call.chunk", "chunk", "call.chunk > 0", (None, 0, -1)),
    # A call has these only if the contract asks, since a signature tells neither the type of the output nor
    # the arithmetic of an FP8 kernel.
    Argument("q_descale", "call.q_descale", when="call.q_descale is not None"),
    Argument("k_descale", "call.k_descale", "descale descale_per_head", "call.k_descale is not None"),
    Argument("v_descale", "call.v_descale", when="call.v_descale is not None"),
    Argument("stream", "call.stream", when="call.stream != 0", neutral=(None, 0)),
)
_FLASH_ONLY = ("right_window", "temperature", "alibi", "alibi_per_request", "lse", "splits")
_FLASH_CONTRACT = {"arithmetic": ["approx_tanh"], "without": ["top_left"]}

VARLEN = Family(
    "flash_attn_varlen_func",
    (
        *_FLASH_OPTIONS,
        *_KV,
        _TABLE,
        Argument("cu_seqlens_q cu_seq_q", "call.cu_seqlens_q"),
        Argument("cu_seqlens_k cu_seqlens_kv cu_seq_k", "call.cu_seqlens_k"),
        Argument("seqused_k", "call.seqused_k"),
        Argument("max_seqlen_q max_q", "call.max_seqlen_q"),
        Argument("max_seqlen_k max_seqlen_kv max_k", "call.max_seqlen_k"),
    ),
    {**_FLASH_CONTRACT, "lengths": ["some_request"]},
)
# For a function that takes both. vLLM's copy wants exactly one of them.
EITHER_LENGTH = (
    Argument("cu_seqlens_k cu_seqlens_kv cu_seq_k", "call.cu_seqlens_k", when="call.block_table is None"),
    Argument("seqused_k", "call.seqused_k", when="call.block_table is not None"),
)

DENSE = Family(
    "flash_attn_func",
    (*_FLASH_OPTIONS, *_KV),
    {**_FLASH_CONTRACT, "form": "bshd", "without": ["top_left", "paged", "empty_requests"]},
)

KVCACHE = Family(
    "flash_attn_with_kvcache",
    (
        *_FLASH_OPTIONS,
        _TABLE,
        Argument("k_cache", "call.k"),
        Argument("v_cache", "call.v"),
        Argument("k", "call.k_new", "append", "call.k_new is not None"),
        Argument("v", "call.v_new", when="call.v_new is not None"),
        Argument(
            "cache_seqlens", "call.seqused_k if call.k_new is None else call.seqused_k - call.q.shape[1]"
        ),
    ),
    {
        **_FLASH_CONTRACT,
        "form": "bshd",
        "lengths": ["same_q", "some_request"],
        "without": ["top_left", "empty_batch"],
    },
)

_TOP_LEFT_OPTIONS = (_Q, _OUT, *_KV, _SCALE, _DROPOUT, Argument("is_causal causal", "call.causal", "causal"))

SDPA = Family(
    "scaled_dot_product_attention",
    (
        *_TOP_LEFT_OPTIONS,
        *_SCORE_OPTIONS,
        WINDOW_AS_NUMBER,
        Argument("attn_mask", "call.mask", "bool_mask additive_mask broadcast_mask", "call.mask is not None"),
        GQA._replace(features="gqa"),
    ),
    {
        "form": "bhsd",
        "always": ["top_left"],
        "apart": [["causal", "bool_mask"], ["causal", "additive_mask"]],
        "without": [*_FLASH_ONLY, "paged", "empty_requests"],
    },
)

JAX = Family(
    "jax.nn.dot_product_attention",
    _TOP_LEFT_OPTIONS,
    {
        "form": "bshd",
        "always": ["top_left"],
        "without": [*_FLASH_ONLY, "window", "softcap", "sinks", "paged", "empty_requests"],
    },
)


def family_of(name: str, parameters: Parameters) -> Family | None:
    def has(names: str) -> bool:
        return any(one in parameters for one in names.split())

    if not has("q query"):
        return None
    starts = parameters.get("cu_seqlens_q") or parameters.get("cu_seq_q")
    if starts is not None and starts.default is REQUIRED:
        return VARLEN
    if has("k_cache") and has("cache_seqlens"):
        return KVCACHE
    # Some functions for dense tensors take these too, and then leave them optional.
    packs = "varlen" in name or has("cu_seqlens_k cu_seq_k seqused_k max_seqlen_q max_q")
    if starts is not None and packs and "flash_attn_func" not in name:
        return VARLEN
    if has("local_window_size query_seq_lengths key_value_seq_lengths"):
        return JAX
    flash = has("softmax_scale window_size softcap alibi_slopes return_attn_probs deterministic")
    if has("attn_mask") or (has("enable_gqa") and "flash_attn" not in name):
        return SDPA
    if not flash and (has("is_causal") or "scaled_dot_product" in name):
        return SDPA
    # With (q, k, v, causal), or with names from both families, the heads could be on either axis.
    if "flash_attn" in name or (flash and not has("is_causal")):
        return DENSE
    return None if starts is None else VARLEN
