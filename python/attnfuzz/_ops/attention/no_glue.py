"""Calls a function that has one of the usual signatures, so that the user writes no glue."""

import ast
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from attnfuzz._arrays import WrongResult, is_torch
from attnfuzz._calling import LIBRARY_OF
from attnfuzz._ops.attention import families
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.families import WINDOW, WINDOW_AS_NUMBER, Argument, Family
from attnfuzz._ops.attention.roles import Roles
from attnfuzz._ops.attention.windows import Convention, WindowProbe
from attnfuzz._signature import REQUIRED, UNKNOWN
from attnfuzz._subject import Declaration

_OPT_IN = ["bool_mask", "additive_mask", "broadcast_mask", "append", "seqused_q"]
_OPT_IN += ["rotary", "rotary_interleaved", "partial_rotary", "cache_batch_idx", "cache_leftpad"]
_OPT_IN += ["key_lists", "list_gaps", "list_repeats", "topk_length", "topk_length_per_row", "max_logits"]
_OPT_IN += [option.feature for option in families.TABLE_OPTIONS if option.is_opt_in]


def libraries_in(text: str) -> dict[str, str]:
    """Returns the module for each short name that an expression uses."""
    names = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    return {name: module for name, module in LIBRARY_OF.items() if name in names}


@functools.cache
def _function_of(text: str) -> Callable[[Call], Any]:
    """The text is this package's own, or the repr() of a literal."""
    modules = {name: importlib.import_module(module) for name, module in libraries_in(text).items()}
    function: Callable[[Call], Any] = eval(
        f"lambda call: {text}", modules | {"inf": math.inf, "nan": math.nan}
    )
    return function


def _is_literal(value: object) -> bool:
    try:
        return bool(ast.literal_eval(repr(value)) == value)
    except (ValueError, SyntaxError):
        return False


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
    # gpt-oss's `bandwidth` has no default, and takes None.
    if default not in WINDOW_AS_NUMBER.neutral and name != "bandwidth":
        raise TypeError(f"attnfuzz does not know what to pass as {name} to switch the window off")
    return WINDOW_AS_NUMBER


def has_regrouped_axes(result: Any, out: Any) -> bool:
    shape = tuple(getattr(result, "shape", ()))
    return (
        len(shape) not in (0, out.ndim)
        and shape[0] == out.shape[0]
        and math.prod(shape) == math.prod(out.shape)
    )


class NoGlue:
    """Parameters go by the names of their roles here, and get their own names back in `expressions`."""

    def __init__(
        self,
        function: Callable[..., Any],
        suffix: str,
        roles: Roles,
        family: Family,
        declaration: Declaration,
    ) -> None:
        self.function, self._roles, self.family = function, roles, family
        self.suffix = suffix
        """In a script, the subject's name and this text make `function`."""
        self._parameters = parameters = roles.open
        self._arrays, self.takes_jax = declaration.arrays, roles.takes_jax
        self.form = declaration.contract.get("form", family.contract.get("form", "thd"))
        self._is_always_causal = roles.is_always_causal or "causal" in family.contract.get("always", ())
        may_guess = family in (families.PLAIN, families.PACKED_PROMPTS) and not roles.has_fixed_mask
        self._guesses_mask = may_guess and not self._has("causal is_causal")
        self._arguments = self._choose_arguments()
        required = [name for name, one in parameters.items() if one.default is REQUIRED]
        start = f"it looks like {family.name}, but"
        if unknown := ", ".join(roles.own_name(name) for name in required if name not in self._arguments):
            raise TypeError(f"{start} attnfuzz does not know what to pass as {unknown}")
        if unused := ", ".join(name for name in roles.bound if name not in self._arguments):
            raise TypeError(f"{start} such a function has no parameter with the role {unused}")
        caches = "k" if "mla_absorbed" in family.contract.get("always", ()) else "kv"
        if not all(
            any(f"call.{one}" in used.value.split() for used in self._arguments.values()) for one in caches
        ):
            raise TypeError(f"{start} has no parameters that attnfuzz knows as K and V")
        self.writes_out = bool(self._names_of("call.out"))
        self.reshapes_out = "guess" in family.contract
        """Whether an output may have its last axes merged, or grouped like Q's."""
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
        table = list(self.family.arguments)
        if self.family is families.VARLEN and all(self._has(one.names) for one in families.EITHER_LENGTH):
            table += families.EITHER_LENGTH
        known = {name: one for one in table for name in one.names.split() if name in self._parameters}
        chosen: dict[str, Argument] = {}
        taken: set[str] = set()
        for name, listed in known.items():
            default = self._parameters[name].default
            argument = _window_argument(name, default) if listed in (WINDOW, WINDOW_AS_NUMBER) else listed
            may_be_causal = self._has("causal is_causal") or self._is_always_causal or self._guesses_mask
            if argument is WINDOW_AS_NUMBER and not may_be_causal:
                continue
            if name == "enable_gqa":
                axis = 1 if self.form == "bhsd" else -2
                grouped = f"call.q.shape[{axis}] != call.k.shape[{axis}]"
                argument = argument._replace(value=grouped, when=grouped)
            if "get_mla_metadata" in argument.value:
                argument = argument._replace(value=argument.value.format(self.function.__module__))
            features = set(argument.features.split())
            if not (features and features <= taken and default in (*argument.neutral, False)):
                chosen[name] = argument
                taken |= features
        return chosen

    def default_parameters(self) -> list[str]:
        """Returns the parameters that only ever get their default, or a value that switches them off."""
        never = {"False"} if self._names_of("call.block_table") else {"False", families.PAGED}
        varied = {name for name, one in self._arguments.items() if one.when not in never}
        unvaried = [
            name
            for name in self._parameters
            if name not in varied or name.endswith(("_descale", "deterministic"))
        ]
        return [*map(self._roles.own_name, unvaried)]

    def contract(self) -> dict[str, Any]:
        """Leaves the features to probing, but rules out those that no parameter could ask for."""
        possible = {feature for one in self.family.arguments for feature in one.features.split()}
        possible |= {option.feature for option in families.TABLE_OPTIONS if not option.is_opt_in}
        taken = {feature for one in self._arguments.values() for feature in one.features.split()}
        contract = dict(self.family.contract)
        without = {*contract["without"], *(possible - taken)}
        if self._is_always_causal:
            contract["always"] = [*contract.get("always", ()), "causal"]
            without -= {"causal"}
        elif self._guesses_mask:
            contract["guess"] = [*contract.get("guess", ()), "causal"]
            without -= {"causal"}
        if "grouped_q" in self._arguments:
            contract |= {"form": "bshd", "guess": [one for one in contract["guess"] if one != "form"]}
        if getattr(self.function, "__name__", "").startswith("flash_mla_"):
            # Only FlashMLA's own prefill documents that it skips every index out of range.
            contract |= {
                "absorbed_heads": [64, 128],
                "any_invalid_index": self.family is families.SPARSE_PREFILL,
            }
        if self.takes_jax:
            # JAX copies each array into a contiguous one.
            without |= {"strides", "far_offsets", "stream", "append"}
        tables = self._names_of("call.block_table")
        packs = self.family is not families.VARLEN or self._has(families.EITHER_LENGTH[0].names)
        if tables and (not packs or self._parameters[tables[0]].default is REQUIRED):
            without.add("packed")
        # A function with one of these signatures may assume that it never gets such calls, without checking.
        unpromised = without & {"v_head_size"} | ({"spare_tokens"} if self.form == "thd" else set())
        unpromised |= without & taken & {"alibi_per_request"}
        contract["without"], contract["if_right"] = sorted(without - unpromised), sorted(unpromised)
        contract["probe"] = [feature for feature in _OPT_IN if feature in taken - without]
        if WINDOW_AS_NUMBER in self._arguments.values():
            # Libraries disagree on what one number means without a causal mask, and 0 often means no window.
            contract |= {"only_with": [["window", "causal"]], "min_window": 1}
        second_version = "return_softmax_lse" if self.family is families.KVCACHE else "return_attn_probs"
        if self._has(second_version) and "alibi" in taken:
            contract["alibi_shift"] = "position_without_window"
        return contract

    def settle_window(self, fields: dict[str, Any], on_gpu: bool) -> None:
        """Before the first call that needs it, finds how the function counts its window."""
        name = self._open_window
        if name and self._convention is None and max(fields["window_left"], fields["window_right"]) >= 0:
            pair_first = name == "window_size" and self._parameters[name].default is None
            probe = WindowProbe(fields, self.form, self._arrays, on_gpu, self.family is families.PAGED_DECODE)
            self._convention = probe.find_convention(self._run_as, pair_first)

    def expressions(self, call: Call, convention: Convention | None = None) -> list[tuple[str | None, str]]:
        """Returns each argument's name, or None if it goes by position, and the text of its value."""
        convention = convention or self._convention
        passed: dict[str, str] = dict(self._roles.fixed)
        for name, argument in self._arguments.items():
            default = self._parameters[name].default
            off = tuple(default[:2]) if _is_pair(default) else default  # type: ignore[index]
            used = _function_of(argument.when)(call)
            value = argument.value
            if name == self._open_window:
                value = (convention.value if convention else value) if used else "None"
                if not used and default is not REQUIRED:
                    continue
            elif not used and (default is UNKNOWN or off in argument.neutral):
                continue
            is_array = self.takes_jax and isinstance(_function_of(value)(call), np.ndarray)
            passed[self._roles.own_name(name)] = f"jnp.asarray({value})" if is_array else value
        by_position = [name for name, one in self._roles.own.items() if one.positional]
        while by_position and by_position[-1] not in passed:
            by_position.pop()
        found: list[tuple[str | None, str]] = []
        for name in by_position:
            default = self._roles.own[name].default
            if name not in passed and not _is_literal(default):
                raise NotImplementedError(f"{name} must be passed by position, so give its value with --set")
            found.append((None, passed.pop(name, repr(default))))
        return found + [
            (name, passed[name]) for name in dict.fromkeys((*self._roles.own, *passed)) if name in passed
        ]

    def values(self, call: Call, convention: Convention | None = None) -> list[tuple[str | None, Any]]:
        return [(name, _function_of(text)(call)) for name, text in self.expressions(call, convention)]

    def call_with(self, values: list[tuple[str | None, Any]]) -> Any:
        by_position = (value for name, value in values if name is None)
        return self.function(*by_position, **{name: value for name, value in values if name})

    def _run_as(self, call: Call, convention: Convention | None) -> Any:
        return self.outputs(self.call_with(self.values(call, convention)), call)

    def outputs(self, result: Any, call: Call) -> Any:
        """Returns the output in what the function returned or wrote, with the log-sum-exp if it is wanted."""
        parts = list(result) if isinstance(result, tuple | list) else [result]

        def fits(part: object, target: Any) -> bool:
            return tuple(getattr(part, "shape", ())) == tuple(target.shape)

        if self.writes_out:
            # A real caller would read `out`, whatever the function returns.
            returned_output = bool(parts) and fits(parts[0], call.out)
            parts = [call.out, *(parts[1:] if returned_output else parts)]
        if not parts or parts[0] is None:
            raise WrongResult("returned nothing, and has no parameter named out")
        if self.family.results:
            parts = self.family.results(parts, call)
        if self.reshapes_out and has_regrouped_axes(parts[0], call.out):
            parts[0] = parts[0].reshape(call.out.shape)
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
