"""One attention call, in the terms of `assert_attention`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from attnfuzz._ops.attention.scores import Scores

if TYPE_CHECKING:
    from attnfuzz._ops.attention.call import Call

EAGER_STEPS = ["narrow_scores", "scaled_q"]
"""Eager attention keeps its scores in the type of Q, and may scale Q before the product."""


class NotJudged(Exception):
    """The message says why."""


@dataclass
class Seen:
    kind: str
    tensors: dict[str, Any]
    """It has q, k, v and out."""
    options: dict[str, Any] = field(default_factory=dict)
    kernel: Callable[["Call"], Any] | str | None = None
    """A subject that runs the same code, if that is known."""
    inputs: dict[str, Any] = field(default_factory=dict)
    """Those of q, k, v and sinks whose gradients can be judged, as the function received them."""
    arrange: dict[str, Callable[[torch.Tensor], torch.Tensor]] = field(default_factory=dict)
    """Gives the gradient of an input, or of the function's output, the axes of its entry in `tensors`."""


def products_steps(q: torch.Tensor) -> list[str]:
    """PyTorch's matrix products may cut fp32 operands short, if the program has allowed that."""
    backend = torch.backends.cuda.matmul if q.is_cuda else torch.backends.mkldnn.matmul
    precision = getattr(backend, "fp32_precision", None)
    if precision in (None, "none"):
        precision = "tf32" if q.is_cuda and torch.backends.cuda.matmul.allow_tf32 else "ieee"
    return {"tf32": ["tf32"], "bf16": ["bf16_operands"]}.get(str(precision), [])


def _with_four_axes(outer: torch.Size, x: torch.Tensor) -> torch.Tensor:
    x = x.detach().reshape((1,) * (len(outer) + 3 - x.ndim) + x.shape)
    return x.expand(*outer, -1, -1, -1).reshape(-1, *x.shape[-3:])


def dense_call(kind: str, q: Any, k: Any, v: Any, out: Any, scores: Scores, **options: Any) -> Seen:
    """Describes a call whose tensors are [..., heads, tokens, size], with any batch axes broadcast."""
    device = q.device.type
    given = {"q": q, "k": k, "v": v}
    if torch.is_autocast_enabled(device):
        q, k, v = (
            x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device)) for x in (q, k, v)
        )
    four_axes = functools.partial(_with_four_axes, out.shape[:-3])
    if scores.bias is not None and max(scores.bias.ndim, out.ndim) > 4:
        scores = Scores(scores.gain, scores.outer, four_axes(scores.bias))
    q, k, v, out = map(four_axes, (q, k, v, out))
    options |= scores.keywords()
    if (mask := options.get("attn_mask")) is not None:
        # The rows of padding see no key. Their output is undefined, and no real token reads it.
        is_padding = ~(mask if mask.dtype == torch.bool else mask > -torch.inf).any(-1, keepdim=True)
        out = out.masked_fill(is_padding, 0)
    options["arithmetic"] = [*options.get("arithmetic", ()), *products_steps(q)] or None
    seen = Seen(kind, {"q": q, "k": k, "v": v, "out": out}, {**options, "layout": "bhsd"})
    # The gradient of a tensor that the batch shares is a sum over the batch, which the oracle does not model.
    seen.inputs = {name: one for name, one in given.items() if one.numel() == seen.tensors[name].numel()}
    seen.inputs["sinks"] = options.get("sinks")
    seen.arrange = dict.fromkeys(seen.tensors, four_axes)
    return seen
