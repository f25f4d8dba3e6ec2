"""Makes a subject of a function like flex_attention, together with the user's own mods."""

import bisect
import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode

from attnfuzz import _core
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.flex import scores_under
from attnfuzz._ops.attention.scores import operation_name
from attnfuzz._ops.attention.subject import subject
from attnfuzz._subject import contract_text

# The mods are evaluated into a dense mask for each call, which limits its size.
_MOST = {"max_batch": 64, "max_heads": 256, "max_q_len": 4096, "max_kv_len": 4096}
_MOST_WORK = 1 << 31


class _CheckedIndices(TorchFunctionMode):  # type: ignore[misc]
    """On a GPU, an index past the end would abort the process's whole context."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation_name(function) == "getitem":
            indices = args[1] if isinstance(args[1], tuple) else [args[1]]
            for index, size in zip(indices, args[0].shape, strict=False):
                if not isinstance(index, int | torch.Tensor):
                    break
                if not bool(((torch.as_tensor(index) >= -size) & (torch.as_tensor(index) < size)).all()):
                    raise IndexError("a mod reads past the end of a tensor")
        return function(*args, **kwargs or {})


def _limits(evaluate: Callable[[list[int]], object], most: dict[str, int]) -> dict[str, int]:
    """Finds how far each index can go before a mod reads past the end of one of its tensors."""

    def is_too_far(axis: int, size: int) -> bool:
        try:
            with _CheckedIndices():
                evaluate([size if own == axis else 1 for own in range(4)])
        except IndexError:
            return True
        return False

    evaluate([1, 1, 1, 1])
    return {
        key: bisect.bisect_left(range(1, limit + 1), True, key=lambda size, axis=axis: is_too_far(axis, size))  # type: ignore[misc]
        for axis, (key, limit) in enumerate(most.items())
    }


def _as_mask_mod(block_mask: Any) -> Callable[..., Any]:
    """A BlockMask serves only the lengths that it was made for, so shorter calls look their entries up."""
    device = block_mask.kv_indices.device
    sizes = [*block_mask.kv_num_blocks.shape[:2], *block_mask.seq_lengths]
    bias = scores_under(sizes, device, None, None, block_mask).bias
    assert bias is not None
    seen = (bias > -math.inf).expand(*bias.shape[:2], *sizes[2:])
    by_batch, by_head = (int(size > 1) for size in seen.shape[:2])
    return lambda b, h, row, key: seen[b * by_batch, h * by_head, row, key]


def flex_subject(
    function: Callable[..., Any],
    score_mod: Any,
    mask_mod: Any,
    block_mask: Any,
    on_gpu: bool,
    contract: dict[str, Any],
) -> Any:
    """Raises ValueError if the mods cannot be given a bound."""
    if mask_mod is not None and block_mask is not None:
        raise ValueError("give mask_mod or block_mask, not both")
    block_size = 128 if block_mask is None else tuple(block_mask.BLOCK_SIZE)
    mask_mod = mask_mod if block_mask is None else _as_mask_mod(block_mask)
    device = torch.device("cuda" if on_gpu else "cpu")

    def own_scores(batch: int, rows: int, heads: int, keys: int) -> tuple[float, float, Any]:
        scores = scores_under([batch, heads, rows, keys], device, score_mod, mask_mod)
        bias = torch.zeros(()) if scores.bias is None else scores.bias.float().cpu()
        bias = bias.reshape((1,) * (4 - bias.ndim) + bias.shape).transpose(1, 2)
        return scores.gain * (scores.outer or 1), scores.outer or 0, bias.contiguous().numpy()

    stated = {
        "features": ["scale", "gqa"],
        "without": ["empty_requests", "far_offsets"],
        "max_work": _MOST_WORK,
    }
    stated |= {
        "arithmetic": ["approx_tanh", "tf32"],
        **_limits(lambda sizes: scores_under(sizes, device, score_mod, mask_mod), _MOST),
    }
    amended = json.loads(_core.amended_contract(json.dumps(stated), contract_text(contract)))
    if set(amended["features"]) - {"scale", "gqa", "v_head_size", "broadcast_kv"}:
        raise ValueError(
            "with score_mod, mask_mod or block_mask, the contract can claim no mask or score option"
        )

    @subject(layout="bhsd", device="cuda" if on_gpu else "cpu", **amended)
    def with_mods(call: Call) -> Any:
        batch, heads, rows, _ = call.q.shape
        blocks = mask_mod and create_block_mask(
            mask_mod, batch, heads, rows, call.k.shape[2], device, block_size
        )
        options = {"score_mod": score_mod, "block_mask": blocks, "enable_gqa": heads != call.k.shape[1]}
        return function(call.q, call.k, call.v, scale=None if call.default_scale else call.scale, **options)

    with_mods._attnfuzz_own_scores = own_scores  # type: ignore[attr-defined]
    return with_mods
