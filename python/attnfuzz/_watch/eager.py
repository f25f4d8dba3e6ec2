"""Recognises attention that a model writes out: a product, steps on the scores, a softmax and a product."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from attnfuzz._ops.attention.scores import NotModelled, Scores, operation_name
from attnfuzz._watch.seen import EAGER_STEPS, NotJudged, Seen, dense_call

_KEEPS_WEIGHTS = {"to", "float", "half", "bfloat16", "type", "type_as", "contiguous", "clone", "dropout"}


@dataclass(frozen=True, eq=False)
class _Origin:
    """How a tensor came from Q and K, which are [..., tokens, size]."""

    q: torch.Tensor
    k: torch.Tensor
    scores: Scores
    is_weights: bool = False
    trouble: str = ""


def _as_matrix_product(name: str, args: Sequence[Any], result: Any) -> tuple[Any, Any, Any] | None:
    """Returns a, b and a @ b, if the operation is a batched product of two matrices in any order of axes."""
    if name in ("matmul", "bmm") and len(args) == 2:
        return (args[0], args[1], result) if min(args[0].ndim, args[1].ndim) >= 2 else None
    operands = args[1] if name == "einsum" and len(args) == 2 else args[1:]
    if name != "einsum" or len(operands) != 2 or not isinstance(args[0], str):
        return None
    inputs, _, made = args[0].replace(" ", "").partition("->")
    a, _, b = inputs.partition(",")
    rows, columns, summed = (
        [x for x in one if x not in other and x != "."] for one, other in ((a, b), (b, a), (a, made))
    )
    if not len(rows) == len(columns) == len(summed) == 1 or rows == summed:
        return None
    batch = "..." * ("..." in made) + "".join(x for x in made if x in a and x in b and x != ".")
    orders = ((a, rows + summed), (b, summed + columns), (made, rows + columns))
    first, second, product = (
        torch.einsum(f"{own}->{batch}{''.join(last)}", x)
        for (own, last), x in zip(orders, (*operands, result), strict=True)
    )
    return first, second, product


class EagerAttention:
    def __init__(self) -> None:
        self._origins: Any = WeakIdKeyDictionary()

    def _origin_of(self, value: object) -> _Origin | None:
        found: _Origin | None = self._origins.get(value) if isinstance(value, torch.Tensor) else None
        return found

    def _step(
        self, origin: _Origin, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any
    ) -> _Origin:
        if name == "softmax" and not origin.is_weights:
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            is_over_keys = axis in (-1, result.ndim - 1)
            return replace(
                origin,
                is_weights=True,
                trouble=origin.trouble or "its softmax is not over the keys" * (not is_over_keys),
            )
        if origin.is_weights:
            drops = name == "dropout" and kwargs.get("p") and kwargs.get("training")
            trouble = (
                "it has dropout; call model.eval() first"
                if drops
                else f"it applies {name} to the weights" * (name not in _KEEPS_WEIGHTS)
            )
            return replace(origin, trouble=origin.trouble or trouble)
        try:
            if "alpha" in kwargs:
                raise NotModelled(f"passes alpha to {name}")
            forms = [
                origin.scores if self._origin_of(one) is origin else one for one in (*args, *kwargs.values())
            ]
            return replace(origin, scores=origin.scores.after(name, forms))
        except NotModelled as reason:
            return replace(origin, trouble=origin.trouble or f"it {reason}")

    def note(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Seen | None:
        """Takes each of PyTorch's operations in turn, and returns a call when one ends. Raises NotJudged."""
        if not isinstance(result, torch.Tensor) or not result.is_floating_point():
            return None
        name = operation_name(function)
        flat = [one for arg in args for one in (arg if isinstance(arg, tuple | list) else [arg])]
        origin = next(filter(None, map(self._origin_of, flat)), None)
        if product := _as_matrix_product(name, args, result):
            a, b, made = product
            if origin is not None and origin.is_weights:
                if origin.trouble or a.shape[-2:] != (origin.q.shape[-2], origin.k.shape[-2]):
                    raise NotJudged(origin.trouble or "its weights are not its first operand")
                return dense_call("eager", origin.q, origin.k, b, made, origin.scores, arithmetic=EAGER_STEPS)
            is_in_order = made.shape == result.shape and made.stride() == result.stride()
            trouble = "" if is_in_order else "its scores do not end with the rows and the keys"
            self._origins[result] = _Origin(a, b.mT, Scores(), trouble=trouble)
        elif (
            origin is not None
            and name != "linear"
            and result.shape[-2:] == (origin.q.shape[-2], origin.k.shape[-2])
        ):
            self._origins[result] = self._step(origin, name, args, kwargs, result)
        return None
