"""Reads the calls of PyTorch's and FlashAttention's own attention functions."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from attnfuzz._ops.attention.reference import plain_options
from attnfuzz._ops.attention.scores import Scores
from attnfuzz._watch.seen import NotJudged, Seen, dense_call

FLASH_NAMES = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")
_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa")


def first_of(result: Any) -> Any:
    return result[0] if isinstance(result, tuple | list) else result


def with_mask(scores: Scores, mask: torch.Tensor | None) -> Scores:
    if mask is None:
        return scores
    return scores.hiding(~mask) if mask.dtype == torch.bool else scores.plus(mask)


def refuse_dropout(rate: float | None) -> None:
    if rate:
        raise NotJudged("it has dropout; call model.eval() first")


def read_sdpa(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Seen:
    given = dict(zip(_SDPA_PARAMETERS, args, strict=False)) | kwargs
    refuse_dropout(given.get("dropout_p"))
    q, k, mask, scale = given["query"], given["key"], given.get("attn_mask"), given.get("scale")
    if q.is_nested:
        raise NotJudged("its tensors are nested")
    options = {"is_causal": given.get("is_causal")}
    if type(mask).__name__ == "CausalBias":
        options, mask = {"causal" if mask.variant.name == "LOWER_RIGHT" else "is_causal": True}, None  # type: ignore[union-attr]
    scores = with_mask(Scores(q.shape[-1] ** -0.5 if scale is None else scale), mask)
    seen = dense_call("SDPA", q, k, given["value"], result, scores, **options)
    seen.kernel = "torch.nn.functional:scaled_dot_product_attention"
    return seen


def _arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    named = {name: value for name, value in bound.arguments.items() if name not in ("args", "kwargs")}
    return named | kwargs


def flex_scores(q: Any, k: Any, **flex: Any) -> Scores:
    found = plain_options(q, k, flex)
    scale, cap = found.get("scale") or q.shape[-1] ** -0.5, found.get("softcap")
    return with_mask(Scores(scale / (cap or 1), cap), found.get("attn_mask"))


def read_flex(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Seen:
    given = _arguments(inspect.unwrap(function), args, kwargs)
    q, k, v = (given[name] for name in ("query", "key", "value"))
    scores = flex_scores(q, k, **{name: given[name] for name in ("score_mod", "block_mask", "scale")})
    # Without compiling, it keeps its scores in the type of Q. Compiled, its soft cap may use tanh.approx.
    is_compiled = function is not inspect.unwrap(function)
    steps = ["approx_tanh"] if is_compiled else ["narrow_scores"]
    return dense_call("FlexAttention", q, k, v, first_of(result), scores, arithmetic=steps)


def read_flash(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Seen:
    given = _arguments(function, args, kwargs)
    refuse_dropout(given.pop("dropout_p", 0))
    if given.get("k_cache") is not None:
        if given.get("k") is not None:
            # The new keys are in the cache by now.
            given["cache_seqlens"] = given["cache_seqlens"] + given["k"].shape[1]
        given["k"], given["v"] = given.pop("k_cache"), given.pop("v_cache")
    tensors = {name: given.pop(name) for name in "qkv"} | {"out": first_of(result)}
    options = {
        name: value for name, value in given.items() if name != "out" and not name.startswith("return_")
    }
    layout = "thd" if tensors["q"].ndim == 3 else "bshd"
    seen = Seen("FlashAttention", tensors, {**options, "layout": layout, "arithmetic": ["approx_tanh"]})
    seen.inputs = {name: tensors[name] for name in "qkv"} | {"sinks": options.get("learnable_sink")}
    seen.kernel = f"{function.__module__}:{function.__name__}"
    return seen
