"""Follows PyTorch's operations on attention scores, while they keep a form that the oracle models."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

_SAME_VALUES = {"to", "float", "double", "half", "bfloat16", "type", "type_as", "contiguous", "clone"}


class NotModelled(ValueError):
    """The message completes the sentence "It cannot be given a bound, because it ..."."""


def operation_name(function: object) -> str:
    """Gives an operator, its method, its function and its in-place form one name, such as "add"."""
    name = str(getattr(function, "__name__", function)).strip("_")
    spellings = {"radd": "add", "iadd": "add", "rmul": "mul", "imul": "mul", "multiply": "mul", "isub": "sub"}
    return spellings.get(name, "div" if name in ("truediv", "itruediv", "true_divide", "divide") else name)


def _number(value: Any) -> float:
    if isinstance(value, torch.Tensor):
        if value.numel() == 0 or (value != value.flatten()[0]).any():
            raise NotModelled("multiplies the score by a factor that varies with the head or the position")
        value = value.flatten()[0]
    return float(value)


def hidden_in(bias: torch.Tensor) -> torch.Tensor:
    """Models hide a key with minus infinity, with their type's lowest number, or with a number like -1e9."""
    return bias <= max(torch.finfo(bias.dtype).min / 2, -1e8)


@dataclass(frozen=True, eq=False)
class Scores:
    """`outer * tanh(gain * s) + bias` of the raw scores s, or `gain * s + bias` if `outer` is None."""

    gain: float = 1.0
    outer: float | None = None
    bias: torch.Tensor | None = None

    def _times(self, factor: float) -> "Scores":
        if not 0 < factor < math.inf:
            raise NotModelled(f"multiplies the score by {factor}")
        bias = None if self.bias is None else self.bias.float() * factor
        if self.outer is None:
            return Scores(self.gain * factor, None, bias)
        return Scores(self.gain, self.outer * factor, bias)

    def plus(self, term: Any) -> "Scores":
        term = torch.as_tensor(term)
        term = (
            term.float().masked_fill(hidden_in(term), -math.inf) if term.is_floating_point() else term.float()
        )
        return replace(self, bias=term if self.bias is None else self.bias + term)

    def hiding(self, where: torch.Tensor, value: Any = -math.inf) -> "Scores":
        if not hidden_in(torch.as_tensor(value) * 1.0).all():
            raise NotModelled("replaces some scores by a number other than minus infinity")
        return self.plus(torch.zeros(where.shape, device=where.device).masked_fill(where, -math.inf))

    def after(self, name: str, arguments: Sequence[Any]) -> "Scores":
        """Applies an operation, in whose arguments the scores appear as `Scores`."""
        places = [i for i, one in enumerate(arguments) if isinstance(one, Scores)]
        others = [one for one in arguments if not isinstance(one, Scores)]
        if name == "where" and len(places) == 2:
            yes: Scores = arguments[1]
            no: Scores = arguments[2]
            if (yes.gain, yes.outer) != (no.gain, no.outer):
                raise NotModelled("scales or caps only some of the scores")
            return replace(
                yes, bias=torch.where(others[0], *(0.0 if x.bias is None else x.bias for x in (yes, no)))
            )
        if len(places) > 1:
            raise NotModelled(f"combines the score with itself in {name}")
        is_first = places == [0]
        if name in _SAME_VALUES and is_first:
            return self
        if name == "add" or (name == "sub" and is_first):
            return self.plus(others[0] if name == "add" else -others[0])
        if name == "mul" or (name == "div" and is_first):
            return self._times(_number(others[0]) ** (1 if name == "mul" else -1))
        if name == "tanh" and self.outer is None and self.bias is None:
            return replace(self, outer=1.0)
        if name == "tanh":
            raise NotModelled("applies tanh after a bias, a mask or another tanh")
        if name == "masked_fill" and is_first:
            return self.hiding(*others)
        if name == "where" and not is_first:
            return self.hiding(~others[0] if places == [1] else others[0], others[1])
        raise NotModelled(f"applies {name} to the score")

    def keywords(self, scale: float = 1) -> dict[str, Any]:
        """Returns the same as keywords of `assert_attention`, for raw scores that were scaled by `scale`."""
        found: dict[str, Any] = {"scale": scale * self.gain * (self.outer or 1), "softcap": self.outer}
        if self.bias is not None:
            is_seen = self.bias > -math.inf
            mask = self.bias if self.bias.masked_fill(~is_seen, 0).any() else is_seen
            found["attn_mask"] = mask.reshape((1,) * (4 - mask.ndim) + mask.shape)
        return found
