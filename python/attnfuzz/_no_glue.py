"""A function with one of the usual signatures, as a subject."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnfuzz import _families
from attnfuzz._arrays import WrongResult, is_torch
from attnfuzz._call import Call
from attnfuzz._families import WINDOW, WINDOW_AS_NUMBER, Argument, Family
from attnfuzz._signature import REQUIRED, UNKNOWN, Parameters
from attnfuzz._subject import Declaration
from attnfuzz._windows import Reading, find_reading

_OPT_IN = ("bool_mask", "additive_mask", "broadcast_mask", "append", "chunk")
_READINGS = {
    Reading.PAIR: WINDOW.value,
    Reading.BEFORE: "call.window_left",
    Reading.IN_ALL: "min(call.window_left + 1, 2**31 - 1)",
}


@functools.cache
def _function_of(text: str) -> Callable[[Call], Any]:
    function: Callable[[Call], Any] = eval(f"lambda call: {text}")  # The texts are this package's own.
    return function


def _is_pair(default: object) -> bool:
    return isinstance(default, tuple | list) and len(default) >= 2


def _window_argument(name: str, default: Any) -> Argument:
    """A window's default tells what kind of value it takes."""
    if _is_pair(default):
        if default[0] is None:
            return _families.WINDOW_WITH_NONE
        # AITER's has a third member, the number of first keys that every row sees.
        more = tuple(default[2:])
        return WINDOW._replace(value=f"{WINDOW.value} + {more!r}") if more else WINDOW
    if name == "window_size" and not isinstance(default, int):
        return WINDOW
    if default not in WINDOW_AS_NUMBER.neutral:
        raise TypeError(f"attnfuzz does not know what to pass as {name} to switch the window off")
    return WINDOW_AS_NUMBER


class NoGlue:
    def __init__(
        self, function: Callable[..., Any], parameters: Parameters, family: Family, declaration: Declaration
    ) -> None:
        self.function = function
        self._parameters = parameters
        self._family = family
        self._arrays = declaration.arrays
        self._form = declaration.contract.get("form", family.contract.get("form", "thd"))
        self._arguments = self._choose_arguments()
        unknown = [
            name
            for name, one in parameters.items()
            if one.default is REQUIRED and name not in self._arguments
        ]
        if unknown:
            raise TypeError(
                f"it looks like {family.name}, but attnfuzz does not know what to pass as "
                f"{', '.join(unknown)}"
            )
        if not (self._names_of("call.k") and self._names_of("call.v")):
            raise TypeError(
                f"it looks like {family.name}, but has no parameters that attnfuzz knows as K and V"
            )
        self.writes_out = bool(self._names_of("call.out"))
        # A default of None leaves open whether even `window_size` is a pair.
        self._open_window = next(
            (
                name
                for name, one in self._arguments.items()
                if one is WINDOW_AS_NUMBER or (one is WINDOW and parameters[name].default is None)
            ),
            None,
        )
        self._reading: Reading | None = None

    def _has(self, names: str) -> bool:
        return any(name in self._parameters for name in names.split())

    def _names_of(self, value: str) -> list[str]:
        return [name for name, one in self._arguments.items() if one.value == value]

    def _choose_arguments(self) -> dict[str, Argument]:
        """Of two optional parameters for one option, only the first in the family's table is used."""
        table = list(self._family.arguments)
        if self._family is _families.VARLEN and all(self._has(one.names) for one in _families.EITHER_LENGTH):
            table += _families.EITHER_LENGTH
        known = {name: one for one in table for name in one.names.split() if name in self._parameters}
        chosen: dict[str, Argument] = {}
        taken: set[str] = set()
        for name, listed in known.items():
            default = self._parameters[name].default
            argument = _window_argument(name, default) if listed in (WINDOW, WINDOW_AS_NUMBER) else listed
            if argument is WINDOW_AS_NUMBER and not self._has("causal is_causal"):
                continue
            if name == "enable_gqa":
                axis = 1 if self._form == "bhsd" else -2
                grouped = f"call.q.shape[{axis}] != call.k.shape[{axis}]"
                argument = argument._replace(value=grouped, when=grouped)
            features = set(argument.features.split())
            if not (features and features <= taken and default in (*argument.neutral, False)):
                chosen[name] = argument
                taken |= features
        return chosen

    def default_parameters(self) -> list[str]:
        """The parameters that only ever get their default, or a value that switches them off."""
        never = {"False"} if self._names_of("call.block_table") else {"False", "call.block_table is not None"}
        varied = {
            name
            for name, one in self._arguments.items()
            if one.when not in never and not name.endswith("_descale")
        }
        return [name for name in self._parameters if name not in varied]

    def contract(self) -> dict[str, Any]:
        """It leaves the features to be probed, but rules out those that no parameter could ask for."""
        possible = {feature for one in self._family.arguments for feature in one.features.split()}
        taken = {feature for one in self._arguments.values() for feature in one.features.split()}
        contract = dict(self._family.contract)
        without = {*contract["without"], *(possible - taken)}
        tables = self._names_of("call.block_table")
        packs = self._family is not _families.VARLEN or self._has(_families.EITHER_LENGTH[0].names)
        if tables and (not packs or self._parameters[tables[0]].default is REQUIRED):
            without.add("packed")
        contract["without"] = sorted(without)
        contract["probe"] = [feature for feature in _OPT_IN if feature in taken]
        if WINDOW_AS_NUMBER in self._arguments.values():
            # Libraries disagree on what one number means without a causal mask, and 0 often means no window.
            contract |= {"only_with": [["window", "causal"]], "min_window": 1}
        second_version = "return_softmax_lse" if self._family is _families.KVCACHE else "return_attn_probs"
        if self._has(second_version) and "alibi" in taken:
            contract["alibi_shift"] = "position_without_window"
        return contract

    def settle_window(self, fields: dict[str, Any], on_gpu: bool) -> None:
        """Before the first call that needs it, finds how the function counts its window."""
        if self._open_window is None or self._reading is not None:
            return
        if fields["window_left"] >= 0 or fields["window_right"] >= 0:
            pair_first = (
                self._open_window == "window_size" and self._parameters["window_size"].default is None
            )
            self._reading = find_reading(self._run_as, pair_first, fields, self._form, self._arrays, on_gpu)

    def expressions(self, call: Call, reading: Reading | None = None) -> list[tuple[str | None, str]]:
        """Each argument's name, or None if it goes by position, and the text of its value."""
        reading = reading or self._reading
        found: list[tuple[str | None, str]] = []
        for name, parameter in self._parameters.items():
            argument = self._arguments.get(name)
            default = parameter.default
            if argument is not None:
                off = tuple(default[:2]) if _is_pair(default) else default  # type: ignore[index]
                used = _function_of(argument.when)(call)
                if name == self._open_window:
                    value = _READINGS[reading] if reading else argument.value
                    argument = argument._replace(value=value) if used else None
                elif not (used or parameter.positional) and (default is UNKNOWN or off in argument.neutral):
                    argument = None
            if argument is not None or parameter.positional:
                found.append(
                    (None if parameter.positional else name, argument.value if argument else repr(default))
                )
        return found

    def _run_as(self, call: Call, reading: Reading | None) -> Any:
        values = [(name, _function_of(text)(call)) for name, text in self.expressions(call, reading)]
        result = self.function(
            *(value for name, value in values if name is None),
            **{name: value for name, value in values if name},
        )
        parts = list(result) if isinstance(result, tuple | list) else [result]

        def fits(part: object, target: Any) -> bool:
            return tuple(getattr(part, "shape", ())) == tuple(target.shape)

        if self.writes_out:
            # Its caller would read `out`, whatever it returns.
            returned_output = bool(parts) and fits(parts[0], call.out)
            parts = [call.out, *(parts[1:] if returned_output else parts)]
        if not parts or parts[0] is None:
            raise WrongResult("returned nothing, and has no parameter named out")
        if call.lse is None:
            return parts[0]
        lse = parts[1] if len(parts) > 1 else None
        if lse is None and self._has("return_lse return_softmax_lse"):
            raise WrongResult("returned no log-sum-exp, though it was asked for one")
        if lse is None or not fits(lse, call.lse):
            # Libraries differ in its axes, and `return_attn_probs` need not give one at all.
            raise NotImplementedError(f"returned no log-sum-exp of shape {list(call.lse.shape)}")
        # Kernels with these signatures differ in the sign of infinity that marks a row without keys.
        keep = lse != math.inf
        return parts[0], lse.where(keep, -math.inf) if is_torch(lse) else np.where(keep, lse, -math.inf)

    def run(self, call: Call) -> Any:
        windowed = call.window_left >= 0 or call.window_right >= 0
        by_number = self._reading in (Reading.BEFORE, Reading.IN_ALL)
        if windowed and by_number and (not call.causal or call.window_right >= 0):
            raise NotImplementedError(f"{self._open_window} is one number, so it needs a causal mask")
        return self._run_as(call, None)
