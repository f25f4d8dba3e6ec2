"""Reads the calls that a Hugging Face model makes to its attention function, whichever one it was given."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.scores import Scores
from attnfuzz._watch.libraries import first_of, flex_scores, refuse_dropout, with_mask
from attnfuzz._watch.seen import EAGER_STEPS, Seen, dense_call

_USUAL_ATTRIBUTES = {"training", "num_key_value_groups", "head_dim", "sinks"}
# With any of these, the arguments of the attention function do not describe the whole call.
_BEYOND = ("cache", "cu_seq_lens_q", "head_mask", "indices", "block_indices")


@functools.cache
def _reads_more_of_module(function: Callable[..., Any]) -> bool:
    """Some models' own eager functions take a mask, a scale or a learned term from the module."""
    if not str(getattr(function, "__module__", "")).startswith("transformers.models."):
        return False
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    read = {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "module"
    }
    return not read <= _USUAL_ATTRIBUTES


def _implementation(module: Any) -> str:
    return str(getattr(getattr(module, "config", None), "_attn_implementation", None) or "eager")


def _arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(("module", "query", "key", "value", "attention_mask"), args, strict=False)) | kwargs


def is_readable(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """If not, the operations inside the function are watched instead."""
    given = _arguments(args, kwargs)
    if len(args) > 5 or any(getattr(given.get(name), "ndim", 0) != 4 for name in ("query", "key", "value")):
        return False
    positions = given.get("position_ids")
    may_be_packed = "flash" in _implementation(given.get("module")) and given.get("attention_mask") is None
    is_packed = may_be_packed and positions is not None and bool((positions.diff() != 1).any())
    return not (
        is_packed or _reads_more_of_module(function) or any(given.get(name) is not None for name in _BEYOND)
    )


def _implied_mask(given: dict[str, Any], implementation: str) -> torch.Tensor | None:
    """Returns the keys that each row sees if there is no mask, or only FlashAttention's mask of padding."""
    q, padding = given["query"], given.get("attention_mask")
    rows, keys = q.shape[2], given["key"].shape[2]
    is_causal = (
        getattr(given["module"], "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
    )
    if implementation in ("eager", "flex_attention"):
        return None
    used = keys if padding is None else min(keys, padding.shape[-1])
    # Under SDPA a prompt starts at the first key, even if a static cache has room for more.
    first = 0 if implementation == "sdpa" and rows > 1 else used - rows
    ahead = torch.arange(keys, device=q.device) - torch.arange(first, first + rows, device=q.device)[:, None]
    seen = ahead <= (0 if is_causal else keys)
    if (window := given.get("sliding_window")) is not None and implementation != "sdpa":
        left, right = window if isinstance(window, tuple | list) else (window - 1, window - 1)
        seen = seen & (ahead >= -left) & (ahead <= right)
    if padding is None:
        return seen
    is_real = torch.nn.functional.pad(padding[:, :used].bool(), (0, keys - used))
    seen = seen & is_real[:, None, None]
    return seen & is_real[:, None, first:used, None] if is_causal or rows == keys else seen


def _heads_first(q_shape: torch.Size, out: torch.Tensor) -> torch.Tensor:
    batch, heads, rows, _ = q_shape
    return out.reshape(batch, rows, heads, -1).transpose(1, 2)


def read_interface(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Seen:
    given = _arguments(args, kwargs)
    refuse_dropout(given.get("dropout"))
    module, q, k, mask = (given.get(name) for name in ("module", "query", "key", "attention_mask"))
    assert q is not None and k is not None
    implementation, cap = _implementation(module), given.get("softcap")
    scale = q.shape[-1] ** -0.5 if given.get("scaling") is None else given["scaling"]
    scores = with_mask(Scores(scale / (cap or 1), cap or None), given.get("position_bias"))
    if type(mask).__name__ == "BlockMask":
        mask = flex_scores(q, k, block_mask=mask).bias
    elif mask is None or mask.ndim == 2:
        mask = _implied_mask(given, implementation)
    scores = with_mask(scores, None if mask is None else mask[..., : k.shape[2]])
    is_eager = implementation == "eager" or "eager" in getattr(function, "__name__", "")
    sinks = given.get("s_aux", given.get("sinks"))
    heads_first = functools.partial(_heads_first, q.shape)
    out = heads_first(first_of(result))
    steps = EAGER_STEPS if is_eager else ["approx_tanh"]
    seen = dense_call(implementation, q, k, given["value"], out, scores, sinks=sinks, arithmetic=steps)
    seen.arrange["out"] = heads_first
    if implementation != "flex_attention" and sinks is None:
        plain = {
            name: one
            for name, one in vars(module).items()
            if isinstance(one, int | float | str) or name == "config"
        }
        seen.kernel = functools.partial(_run_interface, function, SimpleNamespace(**plain), implementation)
    return seen


def _run_interface(function: Any, module: SimpleNamespace, implementation: str, call: Call) -> torch.Tensor:
    """Runs a generated call as the model would. `module` has the layer's settings, without its weights."""
    rows, keys = call.q.shape[2], call.k.shape[2]
    module.num_key_value_groups, module.is_causal = call.q.shape[1] // call.k.shape[1], call.causal
    mask = None
    if call.causal and "flash" not in implementation:
        mask = torch.ones(rows, keys, dtype=torch.bool, device=call.q.device).tril(keys - rows)
        if implementation != "sdpa":
            mask = torch.zeros_like(mask, dtype=call.q.dtype).masked_fill(
                ~mask, torch.finfo(call.q.dtype).min
            )
        mask = mask.expand(call.q.shape[0], 1, -1, -1)
    out: torch.Tensor = first_of(
        function(module, call.q, call.k, call.v, mask, scaling=call.scale, dropout=0.0)
    )
    return out.transpose(1, 2)
