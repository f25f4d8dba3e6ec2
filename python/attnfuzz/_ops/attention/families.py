"""The usual signatures: the value that each parameter gets, and the conventions that go with them.

A value is the text of an expression in `call`, so that a standalone script can make the very same call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from attnfuzz._ops.attention.call import OPTIONS, Option
from attnfuzz._ops.attention.results import sparse_prefill_results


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
    results: Callable[[list[Any], Any], list[Any]] | None = None
    """Turns what the function returns for a call into the output and the log-sum-exp, if it differs."""


# These spellings are accepted besides an option's own name and its aliases.
_MORE_NAMES = {
    "softcap": "softcapping logit_softcap logits_softcap attn_softcap attn_logits_soft_cap",
    "sinks": "sink sink_ptr sink_logits attn_sink attention_sinks",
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


Q = Argument("q query queries query_states xq", "call.q")
_OUT = Argument("out output o out_", "call.out")
KV = (
    Argument("k key keys key_states xk k_cache key_cache", "call.k"),
    Argument("v value values value_states xv v_cache value_cache", "call.v"),
)
_CAUSAL = Argument("causal is_causal", "call.causal", "causal")
_SCALE = Argument(
    "softmax_scale scale sm_scale scaling attn_scale qk_scale",
    "call.scale",
    "scale",
    "not call.default_scale",
)
_DROPOUT = Argument("dropout_p dropout", "0.0", when="False", neutral=(0,))
PAGED = "call.block_table is not None"
TABLE = Argument("block_table page_table block_tables page_tables", "call.block_table", "paged", PAGED)
CU_SEQLENS_K = Argument("cu_seqlens_k cu_seqlens_kv cu_seq_k", "call.cu_seqlens_k")
_SEQUSED_K = Argument("seqused_k seq_lens kv_lens context_lens", "call.seqused_k")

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
    "sliding_window sliding_window_size window local_window attention_window bandwidth",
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
_COMMON = (Q, _OUT, _SCALE, _DROPOUT)

DESCALES = "descale descale_per_head descale_per_request"

_FLASH_OPTIONS = (
    *_COMMON,
    _CAUSAL,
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
    Argument("deterministic", "call.deterministic", when="call.deterministic", neutral=(False, True)),
    # A call has these only if the contract asks, since a signature tells neither the type of the output nor
    # the arithmetic of an FP8 kernel.
    Argument("q_descale", "call.q_descale", when="call.q_descale is not None"),
    Argument("k_descale", "call.k_descale", DESCALES, "call.k_descale is not None"),
    Argument("v_descale", "call.v_descale", when="call.v_descale is not None"),
    Argument("stream", "call.stream", when="call.stream != 0", neutral=(None, 0)),
)
_FLASH_ONLY = ("alibi", "alibi_per_request", "lse", "splits")
# Only FlashAttention takes ALiBi slopes for each request. Engines' kernels read one for each head, unchecked.
_OWN_SLOPES = "alibi_per_request"

VARLEN = Family(
    "flash_attn_varlen_func",
    (
        *_FLASH_OPTIONS,
        *KV,
        TABLE,
        Argument("cu_seqlens_q cu_seq_q", "call.cu_seqlens_q"),
        CU_SEQLENS_K,
        _SEQUSED_K,
        Argument("seqused_q", "call.seqused_q", "seqused_q", "call.seqused_q is not None"),
        Argument("max_seqlen_q max_q", "call.max_seqlen_q"),
        Argument("max_seqlen_k max_seqlen_kv max_k", "call.max_seqlen_k"),
    ),
    {"arithmetic": ["approx_tanh"], "without": ["top_left"], "lengths": ["some_request"]},
)
# A function that has both parameters gets only one in each call, as vLLM's FlashAttention requires.
EITHER_LENGTH = (CU_SEQLENS_K._replace(when="call.block_table is None"), _SEQUSED_K._replace(when=PAGED))

# This has a block table and no cu_seqlens_k, as vLLM's and AITER's unified_attention do. An engine puts the
# new tokens into the cache before such a call, so a request never has more rows than keys.
PAGED_PREFILL = Family(
    "a paged prefill",
    VARLEN.arguments,
    {
        **VARLEN.contract,
        "lengths": ["some_request", "q_within_kv"],
        "without": ["top_left", "packed", _OWN_SLOPES],
    },
)

DENSE = Family(
    "flash_attn_func",
    (*_FLASH_OPTIONS, *KV),
    {"arithmetic": ["approx_tanh"], "form": "bshd", "without": ["top_left", "paged", "empty_requests"]},
)

_ROTATES = "call.rotary_cos is not None"
_CACHE_ROWS = ("cache_batch_idx", "cache_leftpad")
# This counts the left pad, but not the new keys.
_CACHE_SEQLENS = (
    "call.seqused_k - (0 if call.k_new is None else call.q.shape[1]) "
    "+ (0 if call.cache_leftpad is None else call.cache_leftpad)"
)
KVCACHE = Family(
    "flash_attn_with_kvcache",
    (
        *_FLASH_OPTIONS,
        TABLE,
        Argument("k_cache", "call.k"),
        Argument("v_cache", "call.v"),
        Argument("k", "call.k_new", "append", "call.k_new is not None"),
        Argument("v", "call.v_new", when="call.v_new is not None"),
        Argument("cache_seqlens", _CACHE_SEQLENS),
        Argument("rotary_cos", "call.rotary_cos", "rotary partial_rotary", _ROTATES),
        Argument("rotary_sin", "call.rotary_sin", when=_ROTATES),
        Argument(
            "rotary_interleaved", "call.rotary_interleaved", "rotary_interleaved", _ROTATES, (False, True)
        ),
        *(Argument(name, f"call.{name}", name, f"call.{name} is not None") for name in _CACHE_ROWS),
    ),
    {**DENSE.contract, "lengths": ["same_q", "some_request"], "without": ["top_left", "empty_batch"]},
)

_ONLY_DENSE = ("k", "v", "cache_seqlens", "rotary_cos", "rotary_sin", "rotary_interleaved", *_CACHE_ROWS)
# With --layout thd, Q is packed, as SGLang passes it.
PACKED_KVCACHE = Family(
    KVCACHE.name,
    (
        *(one for one in KVCACHE.arguments if one.names not in _ONLY_DENSE),
        Argument("cache_seqlens", "call.seqused_k"),
        Argument("cu_seqlens_q", "call.cu_seqlens_q"),
        Argument("max_seqlen_q", "call.max_seqlen_q"),
    ),
    {**VARLEN.contract, "without": ["top_left", "packed", "append"]},
)

# Q has an axis for the KV heads and one for the query heads of each, as in gpt-oss.
_GROUPED_Q = Argument("grouped_q", "call.q.unflatten(2, (call.k.shape[2], -1))")

PLAIN = Family(
    "attention(q, k, v, ...)",
    (*_FLASH_OPTIONS, *KV, _GROUPED_Q),
    {
        "arithmetic": ["approx_tanh"],
        "form": "bhsd",
        "without": ["paged", "empty_requests", _OWN_SLOPES],
        "guess": ["form", "diagonal", "limits"],
    },
)

GPT_OSS = Family(
    "gpt-oss's attention",
    (
        _GROUPED_Q._replace(names=Q.names),
        *KV,
        _SCALE._replace(when="True"),
        # Its kernel takes None as a sink of 0, so a call without sinks gets ones that have no weight.
        Argument(
            "sinks",
            "torch.full(call.q.shape[2:3], -torch.inf, device=call.q.device) "
            "if call.sinks is None else call.sinks",
            "sinks",
        ),
        WINDOW_AS_NUMBER,
        Argument("start_q", "torch.tensor([call.k.shape[1] - call.q.shape[1]], device=call.q.device)"),
    ),
    {
        "form": "bshd",
        "always": ["causal"],
        "lengths": ["same_q", "same_kv", "q_within_kv"],
        "without": [*_FLASH_ONLY, "top_left", "right_window", "paged", "empty_requests"],
        "guess": ["limits"],
    },
)

_ONE = "torch.ones(1, device=call.q.device)"
PAGED_DECODE = Family(
    "a paged decode",
    (
        *(one for one in _FLASH_OPTIONS if one is not _LSE),
        Argument(KV[0].names, "call.cache[0] if call.cache else call.k"),
        Argument(KV[1].names, "call.cache[1] if call.cache else call.v"),
        TABLE,
        Argument(f"{_SEQUSED_K.names} context_lengths seq_len seqlens kv_seq_lens lengths", "call.seqused_k"),
        Argument("max_context_len max_seq_len max_seqlen_k max_kv_len", "call.max_seqlen_k"),
        Argument("block_size page_size", "call.page_size"),
        Argument("num_kv_heads", "call.k.shape[2]"),
        Argument("kv_cache_dtype", '"auto"', when="False", neutral=("auto",)),
        Argument("k_scale", _ONE, when="False"),
        Argument("v_scale", _ONE, when="False"),
    ),
    {
        "arithmetic": ["approx_tanh"],
        "max_q_len": 1,
        "always": ["causal"],
        "lengths": ["some_request"],
        "without": ["top_left", "right_window", "lse", "packed", "empty_requests", _OWN_SLOPES],
        "guess": ["form", "cache", "limits"],
    },
)

# vLLM, SGLang, LightLLM and AITER each have a context_attention_fwd with these names.
PACKED_PROMPTS = Family(
    "context_attention_fwd",
    (
        *_FLASH_OPTIONS,
        *KV,
        Argument("b_start_loc", "call.cu_seqlens_q[:-1]"),
        Argument("b_seq_len", "call.seqused_k"),
        Argument("max_input_len", "call.max_seqlen_q"),
    ),
    {
        **VARLEN.contract,
        "lengths": ["some_request", "q_equals_kv"],
        "without": ["top_left", "paged", _OWN_SLOPES],
    },
)

_TOP_LEFT_OPTIONS = (*_COMMON, *KV, Argument("is_causal causal", "call.causal", "causal"))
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

# vLLM's copies also take `out`, but only a contiguous one, so the returned output is used.
_ABSORBED = (
    Q,
    _SCALE._replace(when="True"),
    Argument("d_v head_dim_v", "call.out.shape[-1]"),
    Argument("attn_sink sinks", "call.sinks", "sinks", "call.sinks is not None"),
)
_OF_FLASH_MLA: dict[str, Any] = {"dtypes": ["bf16"], "head_dims": [576], "sinks_in_lse": False}
_HAS_LENGTHS = "call.topk_length is not None"

SPARSE_PREFILL = Family(
    "flash_mla_sparse_fwd",
    (
        *_ABSORBED,
        Argument("kv", "call.k"),
        Argument("indices", "call.key_lists[:, None]", "list_gaps list_repeats max_logits lse"),
        Argument("topk_length", "call.topk_length", "topk_length topk_length_per_row", _HAS_LENGTHS),
    ),
    {
        **_OF_FLASH_MLA,
        "always": ["key_lists", "mla_absorbed"],
        "list_widths": {"multiple_of": 128},
        "without": [
            "causal",
            "top_left",
            "paged",
            "splits",
            "alibi",
            _OWN_SLOPES,
            "v_head_size",
            "empty_batch",
            "empty_requests",
        ],
    },
    sparse_prefill_results,
)

_IS_SPARSE = "call.key_lists is not None"
# `NoGlue` puts the function's module in place of the braces.
_MLA_METADATA = (
    "__import__({!r}, fromlist='_').get_mla_metadata(call.seqused_k, call.q.shape[1] * call.q.shape[2], 1)"
)
MLA_DECODE = Family(
    "flash_mla_with_kvcache",
    (
        *_ABSORBED,
        _CAUSAL,
        TABLE._replace(when="True"),
        Argument("k_cache", "call.k"),
        Argument("cache_seqlens", "call.seqused_k"),
        Argument("tile_scheduler_metadata", _MLA_METADATA + "[0]", "lse"),
        Argument("num_splits", _MLA_METADATA + "[1]"),
        Argument("is_fp8_kvcache", "call.scaled_format is not None", "scaled_kv"),
        Argument("indices", "call.key_lists", "key_lists list_gaps list_repeats", _IS_SPARSE),
        Argument(
            "topk_length",
            f"call.topk_length[:, 0].contiguous() if {_HAS_LENGTHS} else None",
            "topk_length",
            _HAS_LENGTHS,
        ),
    ),
    {
        **_OF_FLASH_MLA,
        "form": "bshd",
        "always": ["mla_absorbed"],
        "page_sizes": [64],
        "scaled_formats": ["flashmla_656"],
        "list_widths": {"multiple_of": 64},
        "lengths": ["same_q", "some_request"],
        "only_with": [["key_lists", "scaled_kv"], ["scaled_kv", "key_lists"], ["sinks", "key_lists"]],
        # FlashMLA refuses a strided cache in FP8.
        "apart": [["causal", "key_lists"], ["strides", "scaled_kv"]],
        "without": ["top_left", "packed", "splits", "alibi", _OWN_SLOPES, "v_head_size", "empty_batch"],
    },
)

FAMILIES = (
    VARLEN,
    DENSE,
    KVCACHE,
    PLAIN,
    GPT_OSS,
    PAGED_DECODE,
    PACKED_PROMPTS,
    SDPA,
    JAX,
    SPARSE_PREFILL,
    MLA_DECODE,
)
ROLES = frozenset(name for family in FAMILIES for one in family.arguments for name in one.names.split())
"""Every parameter name that has a meaning."""
