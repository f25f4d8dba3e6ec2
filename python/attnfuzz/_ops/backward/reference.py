"""The gradients among the arguments of `assert_attention`, and the exact ones that `reference` returns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnfuzz import _core
from attnfuzz._ops.attention.keywords import as_recording

_PRIMALS = {"dq": "q", "dk": "k", "dv": "v"}


def check_gradients(arguments: dict[str, Any], are_results_expected: bool) -> None:
    """The core passes over a lone dO, or a number named dk, as files may have them. Keywords must not."""
    primals = {name: _core.primal_named(name) for name, value in arguments.items() if value is not None}
    for name, primal in primals.items():
        least_axes = 2 if primal in ("q", "k", "v", "out") else 1
        if primal and len(getattr(arguments[name], "shape", ())) < least_axes:
            raise _core.Error(f"{name} must be an array with the shape of {primal}")
    results = [name for name, primal in primals.items() if primal not in (None, "out", "lse")]
    if results and not are_results_expected:
        raise TypeError(f"reference computes the gradients, so it does not take {results[0]}")
    if are_results_expected and any(primals.values()) and not results:
        raise _core.Error(
            "there is a dout, but dq, dk and dv are all None; .grad is None until backward() has run"
        )


def exact_gradients(arguments: dict[str, Any], with_dmask: bool) -> dict[str, NDArray[np.float64]]:
    """Returns "dq", "dq_bound" and so on, each in the shape of the tensor that it belongs to."""
    found = {}
    answers = _core.evaluate_gradients(
        *as_recording(arguments), with_dmask, lambda shape: np.full(shape, np.nan)
    )
    for name, (layout, shape, both) in answers.items():
        # The core's axes are [value or bound, batch, token, head, column], and it splits joined heads.
        axes = ["_bshd".index(letter) for letter in layout.replace("t", "s")]
        given = getattr(arguments.get(_PRIMALS.get(name, "")), "shape", shape)
        both = np.moveaxis(both, axes, range(-len(axes), 0)).reshape(2, *given)
        found[name], found[f"{name}_bound"] = both
    return found
