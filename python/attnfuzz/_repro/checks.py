"""The assertions of a script, which fail while the fault is there. A crash, hang or refusal needs none."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple


class Check(NamedTuple):
    """The lines that come after the call of the subject, and those that come before it."""

    after: Sequence[str] = ()
    before: Sequence[str] = ()


def value_check(expected: dict[str, Any], fields: dict[str, Any]) -> Check:
    """Checks one element against its bound. If the index lacks the last axis, it checks a row's RMS error."""
    place = f"{expected['tensor']}{expected['index']}"
    exact, bound = [float(one) for one in expected["exact"]], float(expected["bound"])
    if len(expected["index"]) == len(fields[expected["tensor"]].shape):
        lines = [
            "# The exact value, and the most that rounding could move it.",
            f"got, exact, bound = float(call.{place}), {exact[0]!r}, {bound * 1.001:.4g}",
            "assert got == exact or abs(got - exact) <= bound, "
            f'f"{place} is {{got}}, not {{exact}} +/- {{bound}}"',
        ]
        return Check(lines)
    row = ", ".join(f"{value:.9g}" for value in exact)
    lines = [
        "# The row's exact values. Correct rounding stays well below the limit on their RMS error.",
        f"exact = [\n{textwrap.indent(textwrap.fill(row, 96), '    ')}\n]",
        f"errors = [float(got) - value for got, value in zip(call.{place}, exact)]",
        "error = (sum(one * one for one in errors) / len(errors)) ** 0.5",
        f'assert error <= {bound:.6g}, f"{place} has an RMS error of {{error}}, over {bound:.6g}"',
    ]
    return Check(lines)


def written_check(name: str) -> Check:
    return Check([f'assert (call.{name} == call.{name}).all(), "some of {name} was never written"'])


def returned_check(detail: str) -> Check:
    """Checks for a result that was missing or misshapen, if `detail` is the message of a WrongResult."""
    returned = re.search(r"returned (nothing|an output|a \w+ for an output|no log-sum|a log-sum)", detail)
    if returned is None:
        return Check()
    index, name = (1, "lse") if "log-sum" in returned[1] else (0, "out")
    shape = f'getattr([*result, None, None][{index}], "shape", None)'
    return Check([f'assert {shape} == call.{name}.shape, "{name} is missing or of another shape"'])


def memory_check(name: str, blank: Sequence[str]) -> Check:
    """Compares a tensor's whole buffer. Both times, `blank` first overwrites the elements that may change."""
    same = f'assert (memory(call.{name}) == before).all(), "the memory of {name} changed where it must not"'
    return Check([*blank, same], before=[*blank, f"before = memory(call.{name})"])
