"""The usual signatures: the value that each parameter gets, and the conventions that go with them.

A value is the text of an expression in `call`, so that a standalone script can make the very same call.
"""

from typing import Any, NamedTuple

from attnfuzz._ops.attention.call import OPTIONS, Option
from attnfuzz._signature import REQUIRED, Parameters


class Argument(NamedTuple):
    names: str
    """The parameter's spellings, separated by spaces."""
    value: str
    features: str = ""
    """A function lacks these unless it has this parameter, or another that provides them."""
    when: str = "True"
    """If this is false, the argument is left out, provided that the parameter's default is in `neutral`."""
    neutral: tuple[object, ...] = (None,)


class Family(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    contract: dict[str, Any]


# These spellings are accepted besides an option's own name and its aliases.
_MORE_NAMES = {
    "softcap": "softcapping logit_softcap logits_softcap",
    "sinks": "sink_ptr sink_logits attn_sink",
}


def _argument_for(option: Option) -> Argument:
    # A parameter that is named only `chunk` is usually the size of a tile.
    names = f"{option.aliases} {_MORE_NAMES.get(option.name, '')}"
    names = names if option.name == "chunk" else f"{option.name} {names}"
    value = f"call.{option.name}"
    if option.off is None:
        return Argument(names, value, option.feature, f"{value} is not None")
    return Argument(names, value, option.feature, f"{value} != {option.off}", (None, option.off, -1))


# A family passes the causal mask and the scale in its own way, and fixes the alignment.
TABLE_OPTIONS = [one for one in OPTIONS if one.name not in ("causal", "top_left", "scale")]


_Q = Argument("q query", "call.q")
_OUT = Argument("out output o", "call.out")
_KV = (Argument("k key k_cache key_cache", "call.k"), Argument("v value v_cache value_cache", "call.v"))
_SCALE = Argument(
    "softmax_scale scale sm_scale scaling attn_scale", "call.scale", "scale", "not call.default_scale"
)
_DROPOUT = Argument("dropout_p", "0.0", when="False", neutral=(0,))
PAGED = "call.block_table is not None"
_TABLE = Argument("block_table page_table block_tables", "call.block_table", "paged", PAGED)
_CU_SEQLENS_K = Argument("cu_seqlens_k cu_seqlens_kv cu_seq_k", "call.cu_seqlens_k")
_SEQUSED_K = Argument("seqused_k", "call.seqused_k")

_WINDOWED = "call.window_left >= 0 or call.window_right >= 0"
_NO_WINDOW = (None, (-1, -1), [-1, -1], (None, None))
WINDOW = Argument(
    "window_size", "(call.window_left, call.window_right)", "window right_window", _WINDOWED, _NO_WINDOW
)
# FlashAttention-4 takes None for a side that has no limit.
WINDOW_WITH_NONE = WINDOW._replace(
    value="tuple(None if side < 0 else side for side in (call.window_left, call.window_right))"
)
# This is a causal window as one number. windows.py finds out whether it counts a row's own key.
WINDOW_AS_NUMBER = Argument(
    "sliding_window sliding_window_size window local_window attention_window",
    "call.window_left",
    "window",
    "call.window_left >= 0",
    (None, -1, 0),
)
_WANTS_LSE = "call.lse is not None"
_LSE = Argument("return_softmax_lse return_lse return_attn_probs", _WANTS_LSE, "lse", _WANTS_LSE, (False,))
# `NoGlue` fills in this value, which depends on the axis that holds the heads.
_GQA = Argument("enable_gqa", "", neutral=(False,))
# FlashAttention-3 wants sinks in bf16 whatever Q's type is. bf16 holds every generated sink exactly.
_BF16_SINKS = "None if call.sinks is None else call.sinks.bfloat16()"
_S_AUX = Argument("s_aux learnable_sink", _BF16_SINKS, "sinks", "call.sinks is not None")
_COMMON = (_Q, _OUT, _SCALE, _DROPOUT)

_FLASH_OPTIONS = (
    *_COMMON,
    Argument("causal is_causal", "call.causal", "causal"),
    WINDOW,
    _LSE,
    _GQA,
    *map(_argument_for, TABLE_OPTIONS),
    _S_AUX,
    WINDOW_AS_NUMBER,
    Argument("alibi_slopes", "call.alibi_slopes", "alibi alibi_per_request", "call.alibi_slopes is not None"),
    Argument("num_splits", "call.num_splits", "splits", "call.num_splits > 0", (None, 0, 1)),
    # The release of FlashAttention-3 that added this parameter also allows V a head size of its own.
    Argument("qv", "None", "v_head_size", "False"),
    Argument("deterministic", "False", when="False", neutral=(False, True)),
    # A call has these only if the contract asks, since a signature tells neither the type of the output nor
    # the arithmetic of an FP8 kernel.
    Argument("q_descale", "call.q_descale", when="call.q_descale is not None"),
    Argument("k_descale", "call.k_descale", "descale descale_per_head", "call.k_descale is not None"),
    Argument("v_descale", "call.v_descale", when="call.v_descale is not None"),
    Argument("stream", "call.stream", when="call.stream != 0", neutral=(None, 0)),
)
_FLASH_ONLY = ("alibi", "alibi_per_request", "lse", "splits")

VARLEN = Family(
    "flash_attn_varlen_func",
    (
        *_FLASH_OPTIONS,
        *_KV,
        _TABLE,
        Argument("cu_seqlens_q cu_seq_q", "call.cu_seqlens_q"),
        _CU_SEQLENS_K,
        _SEQUSED_K,
        Argument("seqused_q", "call.seqused_q", "seqused_q", "call.seqused_q is not None"),
        Argument("max_seqlen_q max_q", "call.max_seqlen_q"),
        Argument("max_seqlen_k max_seqlen_kv max_k", "call.max_seqlen_k"),
    ),
    {"arithmetic": ["approx_tanh"], "without": ["top_left"], "lengths": ["some_request"]},
)
# A function that has both parameters gets only one in each call, as vLLM's FlashAttention requires.
EITHER_LENGTH = (_CU_SEQLENS_K._replace(when="call.block_table is None"), _SEQUSED_K._replace(when=PAGED))

DENSE = Family(
    "flash_attn_func",
    (*_FLASH_OPTIONS, *_KV),
    {"arithmetic": ["approx_tanh"], "form": "bshd", "without": ["top_left", "paged", "empty_requests"]},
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
    {**DENSE.contract, "lengths": ["same_q", "some_request"], "without": ["top_left", "empty_batch"]},
)

_TOP_LEFT_OPTIONS = (*_COMMON, *_KV, Argument("is_causal causal", "call.causal", "causal"))
_NOT_IN_SDPA = ("window_left", "window_right", "chunk", "temperature_len")
SDPA = Family(
    "scaled_dot_product_attention",
    (
        *_TOP_LEFT_OPTIONS,
        *(_argument_for(option) for option in TABLE_OPTIONS if option.name not in _NOT_IN_SDPA),
        _S_AUX,
        WINDOW_AS_NUMBER,
        Argument("attn_mask", "call.mask", "bool_mask additive_mask broadcast_mask", "call.mask is not None"),
        _GQA._replace(features="gqa"),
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
    {"form": "bshd", "always": ["top_left"], "without": [*_FLASH_ONLY, "paged", "empty_requests"]},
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
    # Some functions for dense tensors have an optional cu_seqlens_q too, so other signs must agree.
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
