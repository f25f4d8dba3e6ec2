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
from attnfuzz._ops.backward.reference import check_gradients, exact_gradients


@dataclass(frozen=True)
class Reference:
    """The exact result in fp64, in the output's shape. A correct kernel is within `bound` of `out`."""

    out: NDArray[np.float64]
    bound: NDArray[np.float64]
    lse: NDArray[np.float64]
    """[Hq, total_q], or [B, Hq, S] for dense tensors."""
    lse_bound: NDArray[np.float64]
    dq: NDArray[np.float64] | None = None
    """The gradients are there if `dout` was given. Each has the shape of the tensor that it belongs to."""
    dq_bound: NDArray[np.float64] | None = None
    dk: NDArray[np.float64] | None = None
    dk_bound: NDArray[np.float64] | None = None
    dv: NDArray[np.float64] | None = None
    dv_bound: NDArray[np.float64] | None = None
    dsinks: NDArray[np.float64] | None = None
    dsinks_bound: NDArray[np.float64] | None = None
    dmask: NDArray[np.float64] | None = None
    dmask_bound: NDArray[np.float64] | None = None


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


def reference(
    q: Array | None,
    k: Array | None,
    v: Array | None,
    *,
    dout: Array | None = None,
    dlse: Array | None = None,
    with_dmask: bool = False,
    **options: Any,
) -> Reference:
    """Returns the exact result of attention on these tensors, and how far rounding can move it.

    The tensors may be of torch, NumPy, JAX or CuPy, on any device. The keywords are the names that
    `attnfuzz judge` knows, among them those of FlashAttention and of scaled_dot_product_attention.

    With `dout`, the gradient of the output, it also returns the gradients of Q, K, V and the sinks. `dlse` is
    the gradient of the log-sum-exp, and `with_dmask` asks for that of the bias or the additive mask.
    """
    if dout is None and (dlse is not None or with_dmask):
        raise Unclear("dlse and with_dmask need dout, the gradient of the output")
    with _errors_in_keywords():
        call = {"q": q, "k": k, "v": v, **plain_options(q, k, options)}
        check_gradients(call | {"dout": dout, "dlse": dlse}, are_results_expected=False)
        layout, out, lse = _core.evaluate(
            *as_recording(call), lambda shape: np.full(shape, np.nan), _threads()
        )
        gradients = {} if dout is None else exact_gradients(call | {"dout": dout, "dlse": dlse}, with_dmask)
    # The core's axes are [value or bound, batch, token, head, column], and those that Q lacks have one entry.
    axes = ["_bshd".index(letter) for letter in layout.replace("t", "s")]
    out = np.moveaxis(out, axes, range(-len(axes), 0))
    outer = out.shape[-len(axes) : -1] if q is None else q.shape[:-1]
    out = out.reshape(2, *outer, -1)
    lse = lse[..., 0].swapaxes(-1, -2)
    lse = lse if "b" in layout else lse[:, 0]
    return Reference(out[0], out[1], lse[0], lse[1], **gradients)


def assert_attention(
    out: Array | None,
    q: Array | None,
    k: Array | None,
    v: Array | None,
    *,
    lse: Array | None = None,
    dout: Array | None = None,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    rows: int | None = None,
    **options: Any,
) -> Tally:
    """Raises Failed, an AssertionError, if a result is wrong, and NoVerdict if it cannot decide.

    It takes the place of `assert_close` and of the reference that went with it, and gives the verdict that
    `attnfuzz judge` gives for the same tensors. With `rows`, only that many rows are judged. The other
    arguments are those of `reference`.

    With `dout`, it also judges those of `dq`, `dk`, `dv`, `dsinks` and `dmask` that are given. `out` may then
    be None.
    """
    __tracebackhide__ = True
    with _errors_in_keywords():
        results = {"out": out, "lse": lse, "dout": dout, "dq": dq, "dk": dk, "dv": dv}
        call = {"q": q, "k": k, "v": v, **results, **plain_options(q, k, options)}
        check_gradients(call, are_results_expected=True)
        arguments = as_recording(call)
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
