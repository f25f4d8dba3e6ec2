"""Gives each of a function's parameters its role, from its own name or from --bind and --set."""

import ast
import difflib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from attnfuzz._calling import Calling
from attnfuzz._ops.attention import families, recognise
from attnfuzz._repro.source import names_in
from attnfuzz._signature import Parameters, parameters_of, takes_any_keyword

_MASK = ("causal", "is_causal")
_JAX = ("jax", "jaxlib", "flax")
# These only tune a kernel, or have no effect on a call that is not FP8.
_HARMLESS = ("splits", "lse", families.DESCALES)


def takes_jax_arrays(function: Any) -> bool:
    while hasattr(function, "func"):
        function = function.func
    homes = [getattr(function, "__module__", ""), type(function).__module__]
    if hasattr(function, "__code__"):
        used = (function.__globals__.get(name) for name in names_in(function.__code__))
        homes += [one.__name__ for one in used if isinstance(one, ModuleType)]
    packages = {str(home).partition(".")[0] for home in homes}
    is_sure = bool(packages.intersection(_JAX)) and "torch" not in packages
    return is_sure or ("jax" in sys.modules and "torch" not in sys.modules)


def _nearest(name: str, known: list[str]) -> str:
    return "".join(f"; did you mean {one}?" for one in difflib.get_close_matches(name, known, 1))


def _value_of(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except ValueError:
        return text


class Roles:
    """Raises TypeError if the flags do not fit the function."""

    def __init__(self, function: Callable[..., Any], calling: Calling, takes_jax: bool) -> None:
        self.own = parameters_of(function)
        self.fixed, self.takes_jax = calling.fixed, takes_jax
        self.bound = list(calling.roles.values())
        for flag, names in (
            ("bind", calling.roles),
            ("set", {} if takes_any_keyword(function) else self.fixed),
        ):
            for name in names.keys() - self.own.keys():
                raise TypeError(
                    f"--{flag} names {name}, which is not one of its parameters ({', '.join(self.own)})"
                )
        for role in set(self.bound) - families.ROLES:
            raise TypeError(f"--bind: there is no role named {role}{_nearest(role, sorted(families.ROLES))}")
        if len(set(self.bound)) < len(self.bound):
            raise TypeError("--bind gives two parameters the same role")
        self._names: dict[str, str] = {}
        for name in self.own:
            usual = name.lower() if name.lower() in families.ROLES - self.own.keys() else name
            # A parameter loses the meaning of its name if --bind gives that role to another.
            role = calling.roles.get(name, f"{name} " if usual in self.bound else usual)
            if name not in self.fixed:
                self._names[role] = name
        unused = recognise.unused_tensors({role: self.own[name] for role, name in self._names.items()})
        for role in sorted(unused):
            self._names[f"{role} "] = self._names.pop(role)
        self.open: Parameters = {role: self.own[name] for role, name in self._names.items()}
        """The parameters without a fixed value, by role."""
        masks = [_value_of(text) for name, text in self.fixed.items() if name.lower() in _MASK]
        self.has_fixed_mask, self.is_always_causal = bool(masks), any(masks)

    def own_name(self, role: str) -> str:
        return self._names[role]

    def all_by_role(self) -> Parameters:
        """A parameter with a fixed value still tells the family."""
        return {name: self.own[name] for name in self.fixed if name in self.own} | self.open

    def check_fixed_values(self, family: families.Family) -> None:
        """The oracle would not know of an option that --set turns on."""
        for name, text in self.fixed.items():
            value = _value_of(text)
            for one in family.arguments:
                is_modelled = name.lower() in _MASK or one.features in _HARMLESS or not one.features
                is_off = value in one.neutral or value in (None, False)
                if name.lower() in one.names.split() and not (is_modelled or is_off):
                    raise TypeError(f"attnfuzz varies {name} itself, so --set can only turn it off")
