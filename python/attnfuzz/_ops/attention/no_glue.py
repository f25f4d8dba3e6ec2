"""Calls a function that has one of the usual signatures, so that the user writes no glue."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnfuzz._arrays import WrongResult, is_torch
from attnfuzz._ops.attention import families
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.families import WINDOW, WINDOW_AS_NUMBER, Argument, Family
from attnfuzz._ops.attention.windows import Convention, WindowProbe
from attnfuzz._signature import REQUIRED, UNKNOWN, Parameters
from attnfuzz._subject import Declaration

_OPT_IN = ["bool_mask", "additive_mask", "broadcast_mask", "append", "seqused_q"]
_OPT_IN += [option.feature for option in families.TABLE_OPTIONS if option.is_opt_in]


@functools.cache
def _function_of(text: str) -> Callable[[Call], Any]:
    function: Callable[[Call], Any] = eval(f"lambda call: {text}")  # Only this package writes the texts.
    return function


def _is_pair(default: object) -> bool:
    return isinstance(default, tuple | list) and len(default) >= 2


def _window_argument(name: str, default: Any) -> Argument:
    """A window's default tells what kind of value it takes."""
    if _is_pair(default):
        if default[0] is None:
            return families.WINDOW_WITH_NONE
        # AITER's window has a third member: the number of leading keys that every row sees.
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
        self.function, self._parameters, self._family = function, parameters, family
        self._arrays = declaration.arrays
        self._form = declaration.contract.get("form", family.contract.get("form", "thd"))
        self._arguments = self._choose_arguments()
        required = [name for name, one in parameters.items() if one.default is REQUIRED]
        start = f"it looks like {family.name}, but"
        if unknown := ", ".join(name for name in required if name not in self._arguments):
            raise TypeError(f"{start} attnfuzz does not know what to pass as {unknown}")
        if not (self._names_of("call.k") and self._names_of("call.v")):
            raise TypeError(f"{start} has no parameters that attnfuzz knows as K and V")
        self.writes_out = bool(self._names_of("call.out"))
        # This parameter's convention must be found. A `window_size` that defaults to None may be one number.
        self._open_window: str | None = None
        for name, one in reversed(self._arguments.items()):
            if one is WINDOW_AS_NUMBER or (one is WINDOW and parameters[name].default is None):
                self._open_window = name
        self._convention: Convention | None = None

    def _has(self, names: str) -> bool:
        return any(name in self._parameters for name in names.split())

    def _names_of(self, value: str) -> list[str]:
        return [name for name, one in self._arguments.items() if one.value == value]

    def _choose_arguments(self) -> dict[str, Argument]:
        """Of two optional parameters for one option, only the first in the family's table is used."""
        table = list(self._family.arguments)
        if self._family is families.VARLEN and all(self._has(one.names) for one in families.EITHER_LENGTH):
            table += families.EITHER_LENGTH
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
        """Returns the parameters that only ever get their default, or a value that switches them off."""
        never = {"False"} if self._names_of("call.block_table") else {"False", families.PAGED}
        varied = {name for name, one in self._arguments.items() if one.when not in never}
        return [name for name in self._parameters if name not in varied or name.endswith("_descale")]

    def contract(self) -> dict[str, Any]:
        """Leaves the features to probing, but rules out those that no parameter could ask for."""
        possible = {feature for one in self._family.arguments for feature in one.features.split()}
        possible |= {option.feature for option in families.TABLE_OPTIONS if not option.is_opt_in}
        taken = {feature for one in self._arguments.values() for feature in one.features.split()}
        contract = dict(self._family.contract)
        without = {*contract["without"], *(possible - taken)}
        tables = self._names_of("call.block_table")
        packs = self._family is not families.VARLEN or self._has(families.EITHER_LENGTH[0].names)
        if tables and (not packs or self._parameters[tables[0]].default is REQUIRED):
            without.add("packed")
        # A function with one of these signatures may assume that it never gets such calls, without checking.
        unpromised = without & {"v_head_size"} | ({"spare_tokens"} if self._form == "thd" else set())
        contract["without"], contract["if_right"] = sorted(without - unpromised), sorted(unpromised)
        contract["probe"] = [feature for feature in _OPT_IN if feature in taken]
        if WINDOW_AS_NUMBER in self._arguments.values():
            # Libraries disagree on what one number means without a causal mask, and 0 often means no window.
            contract |= {"only_with": [["window", "causal"]], "min_window": 1}
        second_version = "return_softmax_lse" if self._family is families.KVCACHE else "return_attn_probs"
        if self._has(second_version) and "alibi" in taken:
            contract["alibi_shift"] = "position_without_window"
        return contract

    def settle_window(self, fields: dict[str, Any], on_gpu: bool) -> None:
        """Before the first call that needs it, finds how the function counts its window."""
        name = self._open_window
        if name and self._convention is None and max(fields["window_left"], fields["window_right"]) >= 0:
            pair_first = name == "window_size" and self._parameters[name].default is None
            probe = WindowProbe(fields, self._form, self._arrays, on_gpu)
            self._convention = probe.find_convention(self._run_as, pair_first)

    def expressions(self, call: Call, convention: Convention | None = None) -> list[tuple[str | None, str]]:
        """Returns each argument's name, or None if it goes by position, and the text of its value."""
        convention = convention or self._convention
        found: list[tuple[str | None, str]] = []
        for name, parameter in self._parameters.items():
            argument = self._arguments.get(name)
            default = parameter.default
            if argument is not None:
                off = tuple(default[:2]) if _is_pair(default) else default  # type: ignore[index]
                used = _function_of(argument.when)(call)
                if name == self._open_window:
                    value = convention.value if convention else argument.value
                    argument = argument._replace(value=value) if used else None
                elif not (used or parameter.positional) and (default is UNKNOWN or off in argument.neutral):
                    argument = None
            if argument is not None or parameter.positional:
                text = argument.value if argument else repr(default)
                found.append((None if parameter.positional else name, text))
        return found

    def _run_as(self, call: Call, convention: Convention | None) -> Any:
        values = [(name, _function_of(text)(call)) for name, text in self.expressions(call, convention)]
        by_position = (value for name, value in values if name is None)
        result = self.function(*by_position, **{name: value for name, value in values if name})
        parts = list(result) if isinstance(result, tuple | list) else [result]

        def fits(part: object, target: Any) -> bool:
            return tuple(getattr(part, "shape", ())) == tuple(target.shape)

        if self.writes_out:
            # A real caller would read `out`, whatever the function returns.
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
            # Libraries order its axes differently, and `return_attn_probs` need not return one at all.
            raise NotImplementedError(f"returned no log-sum-exp of shape {list(call.lse.shape)}")
        # Kernels with these signatures differ in the sign of infinity that marks a row without keys.
        keep = lse != math.inf
        return parts[0], lse.where(keep, -math.inf) if is_torch(lse) else np.where(keep, lse, -math.inf)

    def run(self, call: Call, fields: dict[str, Any]) -> Any:
        self.settle_window(fields, fields["q"].on_gpu)
        windowed = call.window_left >= 0 or call.window_right >= 0
        by_number = self._convention in (Convention.WITHOUT_OWN_KEY, Convention.WITH_OWN_KEY)
        if windowed and by_number and (not call.causal or call.window_right >= 0):
            raise NotImplementedError(f"{self._open_window} is one number, so it needs a causal mask")
        return self._run_as(call, None)
