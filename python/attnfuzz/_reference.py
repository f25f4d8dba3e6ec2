"""The oracle, for tensors in hand: exact values with their bounds, and an assertion with no tolerance."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from attnfuzz import _core
from attnfuzz._arrays import as_floats, short_type_name, to_host
from attnfuzz._call import Array
from attnfuzz._check import Failed, NoVerdict
from attnfuzz._requests import Requests, floats, requests_of


class Options(TypedDict, total=False):
    """The keywords of FlashAttention and of scaled_dot_product_attention, each with its own meaning."""

    layout: Literal["thd", "bshd", "bhsd"] | None
    causal: bool
    """Aligned bottom-right, as in FlashAttention."""
    is_causal: bool
    """Aligned top-left, as in PyTorch."""
    top_left: bool
    scale: float | None
    softmax_scale: float | None
    window_size: Sequence[int | None] | None
    softcap: float | None
    xai_temperature_len: int | None
    alibi_slopes: Array | None
    sinks: Array | None
    attn_mask: Array | None
    enable_gqa: bool
    dropout_p: float
    cu_seqlens_q: Array | None
    cu_seqlens_k: Array | None
    seqused_k: Array | None
    cache_seqlens: Array | int | None
    block_table: Array | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    arithmetic: Sequence[str]
    keys_per_partial: int
    lse_base: Literal["e", "2"]
    empty_lse: Literal["-inf", "+inf"]
    alibi_shift: Literal["none", "position", "length_difference", "row"]
    q_descale: Array | float | None
    """One number, or one for each KV head, or [requests, KV heads]."""
    k_descale: Array | float | None
    v_descale: Array | float | None
    out_dtype: Any
    """The type that the output is rounded to. It is Q's, or bf16 if that is FP8."""
    attention_chunk: int | None
    custom_mask: Array | None
    """Each request's bool [q_len, kv_len], end to end."""


@dataclass(frozen=True)
class Reference:
    """In fp64. A right kernel is within `bound` of `out` in every element; both have the output's shape."""

    out: NDArray[np.float64]
    bound: NDArray[np.float64]
    lse: NDArray[np.float64]
    """[Hq, total_q], or [B, Hq, S] for dense tensors."""
    lse_bound: NDArray[np.float64]


class Tally(NamedTuple):
    judged: int
    not_judged: int
    """Elements whose bound is too wide to tell anything."""
    worst_ratio: float
    """The largest error over bound."""


_CONTRACT_KEYS = ("arithmetic", "keys_per_partial", "lse_base", "empty_lse", "alibi_shift")


def _out_dtype(given: object, requests: Requests) -> str:
    if given is None:
        return {"float16": "fp16", "float32": "fp32"}.get(requests.inputs[0][0].dtype.name, "bf16")
    name = given if isinstance(given, str) else short_type_name(given)
    if name not in ("fp16", "bf16", "fp32"):
        raise ValueError(f"out_dtype must be fp16, bf16 or fp32, not {given!r}")
    return name


def _problem(q: Array, k: Array, v: Array, options: Options) -> tuple[_core.Problem, Requests]:
    given: dict[str, Any] = dict(options)
    if unknown := given.keys() - Options.__annotations__.keys():
        hint = "; there is no tolerance to give" if unknown & {"atol", "rtol"} else ""
        raise TypeError(f"unknown keyword {', '.join(sorted(unknown))}{hint}")
    if given.get("dropout_p"):
        raise ValueError("attention with dropout has no one right answer")
    if "causal" in given and "is_causal" in given:
        raise TypeError("give causal (bottom-right) or is_causal (top-left), not both")
    requests = requests_of(q, k, v, given)
    left, right = (
        -1 if side is None or side < 0 else min(side, 2**31 - 1)
        for side in given.get("window_size") or (-1, -1)
    )
    scale = given.get("softmax_scale") if given.get("scale") is None else given["scale"]
    semantics = {
        "causal": bool(given.get("causal") or given.get("is_causal")),
        "top_left": bool(given.get("top_left", "is_causal" in given)),
        "window_left": int(left),
        "window_right": int(right),
        "scale": None if scale is None else float(scale),
        "softcap": float(given.get("softcap") or 0),
        "temperature_len": max(int(given.get("xai_temperature_len") or 0), 0),
        "sinks": []
        if given.get("sinks") is None
        else as_floats(to_host(given["sinks"])).reshape(-1).tolist(),
        "chunk": min(max(int(given.get("attention_chunk") or 0), 0), 2**31 - 1),
        "fp8_dtype": requests.fp8_dtype or "e4m3",
        "out_dtype": _out_dtype(given.get("out_dtype"), requests),
    }
    contract = json.dumps({key: given[key] for key in _CONTRACT_KEYS if key in given})
    return _core.Problem(requests.inputs, semantics, contract), requests


def _threads() -> int:
    return len(os.sched_getaffinity(0))


def reference(q: Array, k: Array, v: Array, **options: Unpack[Options]) -> Reference:
    """The exact result of attention on these tensors, and how far rounding can move it.

    They are fp16, bf16, fp32 or FP8, of torch, NumPy, JAX or CuPy, on any device. They are packed,
    [total, H, D], with `cu_seqlens_q` and `cu_seqlens_k`; or dense, with `layout` "bshd" or "bhsd". K and V
    may be pages, with `block_table`.
    """
    problem, requests = _problem(q, k, v, options)
    rows = sum(len(one[0]) for one in requests.inputs)
    heads, columns = requests.out_shape[-2:] if requests.layout != "bhsd" else requests.out_shape[1::2]
    out, bound, lse, lse_bound = (np.empty((rows, heads, size)) for size in (columns, columns, 1, 1))
    problem.evaluate(out, bound, lse, lse_bound, _threads())
    return Reference(
        requests.shaped(out), requests.shaped(bound), requests.shaped_lse(lse), requests.shaped_lse(lse_bound)
    )


def _refuse_if_right_otherwise(
    out: Array, q: Array, k: Array, v: Array, options: Options, layout: Any
) -> None:
    """Keywords only hint at the layout, so a kernel is not blamed for having the other."""
    try:
        problem, requests = _problem(q, k, v, {**options, "layout": layout})
        outputs = requests.split_outputs(floats("out", out), None)
    except ValueError:
        return
    judged, _, wrong, *_ = problem.judge(outputs, _threads())
    if judged and not wrong:
        raise ValueError(
            f'say layout="{layout}": the keywords suggest the other, but the output fits this one'
        )


def assert_attention(
    out: Array, q: Array, k: Array, v: Array, *, lse: Array | None = None, **options: Unpack[Options]
) -> Tally:
    """Raises an AssertionError unless every element of `out`, and of `lse` if given, is within its bound.

    It takes the place of `assert_close` and of the reference that went with it. The arguments are those of
    `reference`.
    """
    __tracebackhide__ = True
    problem, requests = _problem(q, k, v, options)
    outputs = requests.split_outputs(floats("out", out), None if lse is None else floats("lse", lse))
    judged, not_judged, wrong, worst_ratio, report = problem.judge(outputs, _threads())
    if wrong and options.get("layout") is None and requests.layout != "thd":
        _refuse_if_right_otherwise(out, q, k, v, options, "bhsd" if requests.layout == "bshd" else "bshd")
        report += f"\nThe layout was taken to be {requests.layout}."
    if wrong:
        raise Failed(f"{wrong:,} of {judged + not_judged:,} elements are outside their bounds\n{report}")
    if not_judged and not judged:
        raise NoVerdict(
            "nothing was judged, since every bound is too wide; the inputs may be huge or not finite"
        )
    return Tally(judged, not_judged, worst_ratio)
