"""Catches the gradients that flow through one attention call, when `backward()` runs."""

from collections.abc import Callable
from typing import Any

import torch

from attnfuzz._watch.libraries import first_of
from attnfuzz._watch.seen import NotJudged, Seen

Gradients = dict[str, torch.Tensor]
"""Keywords of `assert_attention`: dout, and those of dq, dk, dv and dsinks that were computed."""
OnBackward = Callable[[Callable[[], Gradients]], None]
"""It gets a function that returns the gradients, or raises NotJudged."""


class _Identity(torch.autograd.Function):  # type: ignore[misc]
    """Gives a call its own aliases of its inputs, so that their gradients hold nothing from other uses."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tap: "Tap", *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(one.detach() for one in inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.tap = inputs[0]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.tap.finish(gradients)
        return None, *gradients


def _wants_gradient(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.requires_grad and not value.is_nested


class Tap:
    """The autograd graph owns it, so it must not own any tensor of that graph."""

    def __init__(self) -> None:
        self._ids: list[int] = []
        self._places: dict[str, int] = {}
        self._arrange: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {}
        self._on_backward: OnBackward | None = None
        self._dout: torch.Tensor | None = None
        self._has_other_upstream = False

    def aliased(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the arguments to call the function with."""
        values = [*args, *kwargs.values()]
        places = [i for i, one in enumerate(values) if torch.is_grad_enabled() and _wants_gradient(one)]
        if not places:
            return args, kwargs
        aliases = _Identity.apply(self, *(values[i] for i in places))
        self._ids = [id(one) for one in aliases]
        for place, alias in zip(places, aliases, strict=True):
            values[place] = alias
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def is_needed(self, result: Any) -> bool:
        return bool(self._ids) and _wants_gradient(first_of(result))

    def listen(self, seen: Seen, result: Any, on_backward: OnBackward) -> Any:
        """Returns the result to hand on. The arguments from `aliased` must still be alive."""
        self._places = {
            name: self._ids.index(id(one)) for name, one in seen.inputs.items() if id(one) in self._ids
        }
        self._arrange, self._on_backward = seen.arrange, on_backward
        first_of(result).register_hook(self._note_dout)
        if type(result) in (tuple, list):
            # The output comes from eager attention's weights, so only an alias shows any other use of them.
            others = (one.view_as(one) if _wants_gradient(one) else one for one in result[1:])
            result = type(result)([result[0], *others])
        for other in result[1:] if isinstance(result, tuple | list) else ():
            for one in filter(_wants_gradient, other if isinstance(other, tuple | list) else [other]):
                one.register_hook(self._note_other)
        return result

    def _note_dout(self, gradient: torch.Tensor | None) -> None:
        self._dout = gradient

    def _note_other(self, gradient: torch.Tensor | None) -> None:
        self._has_other_upstream = self._has_other_upstream or gradient is not None

    def finish(self, gradients: tuple[torch.Tensor | None, ...]) -> None:
        dout, has_other_upstream = self._dout, self._has_other_upstream
        self._dout, self._has_other_upstream = None, False

        def arranged() -> Gradients:
            if has_other_upstream:
                raise NotJudged("the loss also depends on its attention weights or its log-sum-exp")
            if dout is None:
                raise NotJudged("its output was changed in place, which hides the output's gradient")
            found = {
                name: one for name, place in self._places.items() if (one := gradients[place]) is not None
            }
            if not found:
                raise NotJudged("none of its Q, K and V has a gradient of its own")
            return {
                f"d{name}": self._arrange.get(name, torch.detach)(one)
                for name, one in (found | {"out": dout}).items()
            }

        if self._on_backward is not None:
            self._on_backward(arranged)
