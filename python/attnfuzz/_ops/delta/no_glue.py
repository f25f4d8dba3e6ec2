"""Calls a function with the signature of flash-linear-attention, or of vLLM's or SGLang's copies of it."""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from attnfuzz._calling import LIBRARY_OF, Calling
from attnfuzz._ops.delta.call import Delta
from attnfuzz._signature import REQUIRED, Parameter, Parameters, parameters_of, takes_any_keyword


class Role(NamedTuple):
    names: str
    value: str
    """An expression of `call`."""
    when: str = "True"
    """If this is false, the parameter is left at its default, provided that the default is None or False."""
    features: str = ""


_ACTIVATED = 'call.gate != "log"'
_POOLED = "call.state_indices is not None"
_ROLES = [
    Role("q query", "call.q"),
    Role("k key", "call.k"),
    Role("v value", "call.v"),
    Role("g gate decay", "call.g"),
    Role("gk", "call.g", "call.g.ndim == 4", "channel_gate"),
    Role("beta", "call.beta"),
    Role("scale", "call.scale", "abs(call.scale**2 * call.k.shape[-1] - 1) > 1e-6", "scale"),
    Role(
        "initial_state initial_state_source h0",
        "call.initial_state",
        "call.initial_state is not None",
        "initial_state",
    ),
    Role("output_final_state", "call.final_state is not None", "call.final_state is not None"),
    Role("inplace_final_state", _POOLED, _POOLED),
    Role("cu_seqlens", "call.cu_seqlens", "call.cu_seqlens is not None", "packed empty_requests"),
    Role("use_qk_l2norm_in_kernel", "call.l2norm", "call.l2norm", "l2norm"),
    Role("use_gate_in_kernel", _ACTIVATED, _ACTIVATED),
    Role("A_log a_log", "call.a_log", _ACTIVATED, "softplus_gate"),
    Role("dt_bias", "call.dt_bias", _ACTIVATED),
    Role("lower_bound", "call.lower_bound", 'call.gate == "bounded"', "bounded_gate"),
    Role("use_beta_sigmoid_in_kernel beta_is_raw", "call.beta_sigmoid", "call.beta_sigmoid", "beta_sigmoid"),
    Role(
        "allow_neg_eigval",
        "call.beta_sigmoid and call.negative_eigenvalues",
        "call.beta_sigmoid and call.negative_eigenvalues",
        "negative_eigenvalues",
    ),
    Role("state_v_first transpose_state_layout", "call.v_first", "call.v_first", "v_first"),
    Role("ssm_state_indices", "call.state_indices", _POOLED),
    Role("initial_state_indices", "call.state_indices", _POOLED, "pooled_prefill"),
    Role("num_accepted_tokens", "call.num_accepted", "call.num_accepted is not None", "drafts"),
    Role(
        "has_initial_state",
        "call.has_initial_state",
        "call.has_initial_state is not None",
        "has_initial_state",
    ),
]
_BY_NAME = {name: role for role in _ROLES for name in role.names.split()}
# --set may turn these on or off for every call.
_SWITCHES = ("l2norm", "beta_sigmoid", "v_first")
_NEED_A_PARAMETER = {"scale", "initial_state", "packed", "empty_requests"}
_NEED_NONE = {
    "gqa",
    "v_head_size",
    "several_requests",
    "strides",
    "final_state",
    "narrow_gate",
    "wide_beta",
    "narrow_state",
}


def _hidden_keywords(function: Any) -> Parameters:
    """flash-linear-attention's chunked functions take A_log and the like from **kwargs."""
    source = ""
    with contextlib.suppress(OSError, TypeError):  # It has no source.
        source = inspect.getsource(inspect.unwrap(function))
    names = re.findall(r"""kwargs(?:\.get\(|\[)["'](\w+)""", source)
    return {name: Parameter(None) for name in names if name in _BY_NAME}


def is_delta_function(function: Any, calling: Calling) -> bool:
    if not callable(function) or inspect.isclass(function) or hasattr(function, "run"):
        return False
    names = {calling.roles.get(name, name) for name in parameters_of(function)}
    return "beta" in names and bool(names & {"g", "gk", "gate", "decay", "initial_state"})


@functools.cache
def _function_of(text: str) -> Callable[[Delta], Any]:
    """The text is this module's own, or the repr() of a literal, or a name such as torch.float16."""
    library = text.partition(".")[0]
    scope = {library: __import__(LIBRARY_OF[library], fromlist=["_"])} if library in LIBRARY_OF else {}
    function: Callable[[Delta], Any] = eval(f"lambda call: {text}", scope)
    return function


class NoGlue:
    """Raises TypeError if the function cannot be called without more help."""

    def __init__(self, name: str, function: Callable[..., Any], calling: Calling) -> None:
        self.name, self.function, self._fixed = name, function, calling.fixed
        self._parameters = _hidden_keywords(function) | parameters_of(function)
        self._check_flags(calling)
        self._roles: dict[str, Role] = {}
        for one in sorted(self._parameters, key=lambda one: one not in calling.roles):
            role = _BY_NAME.get(calling.roles.get(one, one))
            if role is not None and role not in self._roles.values():
                self._roles[one] = role
        required = [one for one, parameter in self._parameters.items() if parameter.default is REQUIRED]
        if unknown := [one for one in required if one not in self._roles and one not in self._fixed]:
            raise TypeError(f"attnfuzz does not know what to pass as {', '.join(unknown)}")
        if lacking := [one for one in ("q", "k", "v", "beta") if not self._has(one)] + ["g"] * (
            not self._has("g gk")
        ):
            raise TypeError(f"attnfuzz does not know which of its parameters is {', '.join(lacking)}")
        for one in self._fixed.keys() & self._roles.keys():
            if self._roles[one].features not in _SWITCHES or self._fixed[one] not in ("True", "False"):
                raise TypeError(f"attnfuzz varies {one} itself, so --set cannot give it this value")

    def _check_flags(self, calling: Calling) -> None:
        if calling.layout:
            raise TypeError(
                "--layout does not apply to the delta rule, whose tensors are always [B, T, H, D]"
            )
        named = [*calling.roles, *([] if takes_any_keyword(self.function) else calling.fixed)]
        if strays := [one for one in named if one not in self._parameters]:
            raise TypeError(
                f"{', '.join(strays)} is not one of its parameters ({', '.join(self._parameters)})"
            )
        if strays := [one for one in calling.roles.values() if one not in _BY_NAME]:
            raise TypeError(
                f"--bind: the delta rule has no role named {strays[0]}; it has {', '.join(_BY_NAME)}"
            )

    def _has(self, names: str) -> bool:
        return any(_BY_NAME[name] in self._roles.values() for name in names.split())

    def default_parameters(self) -> list[str]:
        return [name for name in self._parameters if name not in self._roles and name not in self._fixed]

    def _gate_rules(self) -> tuple[set[str], set[str]]:
        """Returns what every call has, and what probing must guess, about the shape of g."""
        name = f"{self.name} {getattr(self.function, '__name__', '')}".lower()
        if not self._has("g") or (re.search("kda|kimi", name) and not self._has("gk")):
            return {"channel_gate"}, set()
        is_known = self._has("gk") or "gated_delta" in name or "gdn" in name
        return set(), set() if is_known else {"channel_gate"}

    def contract(self) -> dict[str, Any]:
        """Leaves to probing whatever some parameter could ask for."""
        probe = _NEED_NONE | {feature for role in self._roles.values() for feature in role.features.split()}
        without = _NEED_A_PARAMETER - probe
        if_right: set[str] = set()
        always, guess = self._gate_rules()
        if not self._has("state_v_first") and self._has("initial_state output_final_state"):
            guess.add("v_first")
        for name in self._fixed.keys() & self._roles.keys():
            (always if self._fixed[name] == "True" else without).add(self._roles[name].features)
        if self._fixed.get("safe_gate") == "True":
            without |= {"strong_decay", "softplus_gate"}
        contract: dict[str, Any] = {"features": ["delta"]}
        if self._has("ssm_state_indices initial_state_indices"):
            contract["features"].append("state_pool")
            # vLLM keeps slot 0 for padding, so no sequence gets that one.
            contract["null_slot"] = 0 if self._has("ssm_state_indices") else -1
            if_right.add("null_slots")
            probe = (probe | {"padded_slots"}) - {"initial_state", "final_state"}
            always |= set() if self._has("output_final_state") else {"state_pool"}
        if self._has("g") and self._has("gk"):
            # Only g is activated.
            contract["apart"] = [
                ["channel_gate", gate] for gate in ("softplus_gate", "bounded_gate") if gate in probe
            ]
        if "chunk_size" in self._fixed and self._fixed["chunk_size"].isdigit():
            contract["chunk_sizes"] = [int(self._fixed["chunk_size"])]
        lists = {"always": always, "without": without, "probe": probe, "if_right": if_right, "guess": guess}
        return contract | {key: sorted(names) for key, names in lists.items()}

    def expressions(self, call: Delta) -> dict[str, str]:
        """Returns the text of each argument's value."""
        passed = {}
        for name, role in self._roles.items():
            # With both parameters, g is the gate of a head and gk that of each channel.
            is_other_gate = role is _BY_NAME["g"] and self._has("gk") and call.g.ndim == 4
            is_used = _function_of(role.when)(call) and not is_other_gate
            default = self._parameters[name].default
            if is_used or not (default is None or default is False):
                passed[name] = role.value if is_used or role.value != "call.g" else "None"
        return passed | self._fixed

    def arguments(self, call: Delta) -> list[str]:
        """Returns the text of each argument, as `run` passes it."""
        texts = self.expressions(call)
        by_position = [
            texts.pop(name, repr(one.default)) for name, one in self._parameters.items() if one.positional
        ]
        return [*by_position, *(f"{name}={text}" for name, text in texts.items())]

    def run(self, call: Delta) -> Any:
        values = {name: _function_of(text)(call) for name, text in self.expressions(call).items()}
        by_position = [
            values.pop(name, one.default) for name, one in self._parameters.items() if one.positional
        ]
        return self.function(*by_position, **values)
