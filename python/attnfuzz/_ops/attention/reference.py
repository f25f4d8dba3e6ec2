"""The oracle for a test's own tensors: exact values with their bounds, and an assertion with no tolerance."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnfuzz import _core
from attnfuzz._arrays import Array
from attnfuzz._check import Failed, NoVerdict, Report
from attnfuzz._ops.attention.keywords import as_recording, in_keywords


@dataclass(frozen=True)
class Reference:
    """The exact result in fp64, in the output's shape. A correct kernel is within `bound` of `out`."""

    out: NDArray[np.float64]
    bound: NDArray[np.float64]
    lse: NDArray[np.float64]
    """[Hq, total_q], or [B, Hq, S] for dense tensors."""
    lse_bound: NDArray[np.float64]


class _Counts(NamedTuple):
    judged: int
    not_judged: int
    """The number of elements whose bound is too wide for a verdict."""
    worst_ratio: float
    """The largest ratio of an element's error to its bound."""


class Tally(_Counts):
    """The counts behind a pass. It unpacks as (judged, not_judged, worst_ratio)."""

    report: Report
    """Printing it shows what was tested and what was assumed."""

    @property
    def scope(self) -> dict[str, Any]:
        """What the verdict covers, under "tested", and what it does not, under "not_tested"."""
        return self.report.scope


class Unclear(NoVerdict, ValueError):
    """The arguments do not describe one call that the oracle can judge."""


@contextmanager
def _errors_in_keywords() -> Iterator[None]:
    try:
        yield
    except _core.Error as error:
        raise Unclear(in_keywords(str(error))) from None


def plain_options(q: Array | None, k: Array | None, options: dict[str, Any]) -> dict[str, Any]:
    if all(options.get(name) is None for name in ("score_mod", "mask_mod", "block_mask")):
        return options
    from attnfuzz._ops.attention.flex import without_flex

    try:
        return without_flex(q, k, options)
    except ValueError as error:
        raise Unclear(str(error)) from None


def _threads() -> int:
    return len(os.sched_getaffinity(0))


def reference(q: Array | None, k: Array | None, v: Array | None, **options: Any) -> Reference:
    """Returns the exact result of attention on these tensors, and how far rounding can move it.

    The tensors may be of torch, NumPy, JAX or CuPy, on any device. The keywords are the names that
    `attnfuzz judge` knows, among them those of FlashAttention and of scaled_dot_product_attention.
    """
    with _errors_in_keywords():
        layout, out, lse = _core.evaluate(
            *as_recording({"q": q, "k": k, "v": v, **plain_options(q, k, options)}),
            lambda shape: np.full(shape, np.nan),
            _threads(),
        )
    # The core's axes are [value or bound, batch, token, head, column], and those that Q lacks have one entry.
    axes = ["_bshd".index(letter) for letter in layout.replace("t", "s")]
    out = np.moveaxis(out, axes, range(-len(axes), 0))
    outer = out.shape[-len(axes) : -1] if q is None else q.shape[:-1]
    out = out.reshape(2, *outer, -1)
    lse = lse[..., 0].swapaxes(-1, -2)
    lse = lse if "b" in layout else lse[:, 0]
    return Reference(out[0], out[1], lse[0], lse[1])


def assert_attention(
    out: Array,
    q: Array | None,
    k: Array | None,
    v: Array | None,
    *,
    lse: Array | None = None,
    rows: int | None = None,
    **options: Any,
) -> Tally:
    """Raises Failed, an AssertionError, if `out` or `lse` is wrong, and NoVerdict if it cannot decide.

    It takes the place of `assert_close` and of the reference that went with it, and gives the verdict that
    `attnfuzz judge` gives for the same tensors. With `rows`, only that many rows are judged. The other
    arguments are those of `reference`.
    """
    __tracebackhide__ = True
    with _errors_in_keywords():
        arguments = as_recording(
            {"q": q, "k": k, "v": v, "out": out, "lse": lse, **plain_options(q, k, options)}
        )
        result_text, finding, scope = _core.judge(*arguments, rows, _threads())
    result = json.loads(result_text)
    subject = result["subjects"][0]
    counts = subject["elements"]
    notes = "".join(f"  note    {note}\n" for note in subject["remarks"])
    report = Report(in_keywords(finding + notes + scope), result)
    if subject["status"] == "fail":
        headline = "the output is wrong"
        if subject["findings"][0]["fault"] != "excess-error" and counts["wrong"]:
            total = counts["judged"] + counts["not_judged"]
            headline = f"{counts['wrong']:,} of {total:,} elements are outside their bounds"
        raise Failed(f"{headline}\n{report}", report)
    if subject["status"] != "pass":
        raise NoVerdict(f"{in_keywords(subject['trouble'])}\n{report}", report)
    tally = Tally(counts["judged"], counts["not_judged"], counts["worst_ratio"])
    tally.report = report
    return tally
