"""Tells from a function's name and parameters which of the usual signatures it has."""

from attnfuzz._ops.attention import families
from attnfuzz._ops.attention.families import Family
from attnfuzz._signature import REQUIRED, Parameters


def unused_tensors(parameters: Parameters) -> set[str]:
    """Returns the parameters for K or V that lose their role, because the function has two for that tensor.

    Beside a cache, `k` holds new keys, and only flash_attn_with_kvcache says what becomes of those."""
    unused: set[str] = set()
    if "k_cache" in parameters and "cache_seqlens" in parameters:
        return unused
    for tensor in families.KV:
        names = [name for name in parameters if name in tensor.names.split()]
        names.sort(key=lambda name: (parameters[name].default is REQUIRED, name.endswith("_cache")))
        unused.update(names[:-1])
    return unused


def _guessing(family: Family) -> Family:
    """One parameter name suggests the family, but promises neither its layout nor all its abilities."""
    return family._replace(contract=family.contract | {"guess": ["form", "limits"]})


def family_of(name: str, parameters: Parameters, layout: str | None = None) -> Family | None:
    def has(names: str) -> bool:
        return any(one in parameters for one in names.split())

    if not has(f"{families.Q.names} grouped_q"):
        return None
    if has("tile_scheduler_metadata"):
        return families.MLA_DECODE
    if has("kv") and has("indices"):
        return families.SPARSE_PREFILL
    if has("start_q") and has("sinks"):
        return families.GPT_OSS
    if has("b_start_loc") and has("b_seq_len"):
        return families.PACKED_PROMPTS
    starts = parameters.get("cu_seqlens_q") or parameters.get("cu_seq_q")
    if starts is not None and starts.default is REQUIRED:
        only_paged = has(families.TABLE.names) and not has(families.CU_SEQLENS_K.names)
        return families.PAGED_PREFILL if only_paged and "flash_attn" not in name else families.VARLEN
    if has("k_cache") and has("cache_seqlens"):
        return families.PACKED_KVCACHE if layout == "thd" and starts is not None else families.KVCACHE
    if starts is None and has(families.TABLE.names):
        return families.PAGED_DECODE
    # Some functions for dense tensors have an optional cu_seqlens_q too, so other signs must agree.
    packs = "varlen" in name or has("cu_seqlens_k cu_seq_k seqused_k max_seqlen_q max_q")
    if starts is not None and packs and "flash_attn_func" not in name:
        return families.VARLEN
    if has("local_window_size query_seq_lengths key_value_seq_lengths"):
        return families.JAX
    flash = has("window_size softcap alibi_slopes return_attn_probs deterministic")
    if has("attn_mask") or (has("enable_gqa") and "flash_attn" not in name):
        return families.SDPA
    if not (flash or has("softmax_scale")) and (has("is_causal") or "scaled_dot_product" in name):
        return families.SDPA if "scaled_dot_product" in name else _guessing(families.SDPA)
    if "flash_attn" in name or (flash and not has("is_causal")):
        return families.DENSE
    if has("softmax_scale") and has("causal"):
        return _guessing(families.DENSE)
    return families.PLAIN if starts is None else families.VARLEN
