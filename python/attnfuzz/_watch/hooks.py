"""Puts hooks on a running program, which report each attention call and the module that made it."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from attnfuzz._watch import hugging_face, libraries
from attnfuzz._watch.eager import EagerAttention
from attnfuzz._watch.gradients import Gradients, OnBackward, Tap
from attnfuzz._watch.seen import Seen

Reader = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Seen]
Report = Callable[[str, str, int, Callable[[], Seen | None], bool], tuple[Seen, OnBackward] | None]
"""It gets the kind of call, the layer, the step, a function that describes the call, and whether gradients
can follow. If it wants those, it returns the description and the function that takes them."""


class _Place(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []
        self.is_inside = False
        """Whether a call is already being watched, or judged, further up the stack."""


class _Operations(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, handle: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return function(*args, **kwargs or {})
        return self._handle(function, args, kwargs or {})


class Hooks:
    def __init__(self, report: Report, taps_gradients: bool) -> None:
        self._taps_gradients = taps_gradients
        self._report, self._place, self._eager = report, _Place(), EagerAttention()
        self._step = -1
        self._is_active = False
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._names: dict[torch.nn.Module, str] = {}

    def _enter(self, module: torch.nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        if not self._place.modules:
            self._step += 1
            if module not in self._names:
                self._names = {
                    one: name or type(one).__name__ for name, one in module.named_modules()
                } | self._names
        self._place.modules.append(module)

    def _leave(self, module: torch.nn.Module, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._place.modules[-1:] == [module]:
            self._place.modules.pop()

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        was_inside, self._place.is_inside = self._place.is_inside, True
        try:
            yield
        finally:
            self._place.is_inside = was_inside

    def _tell(
        self, kind: str, describe: Callable[[], Seen | None], may_get_gradients: bool = False
    ) -> tuple[Seen, OnBackward] | None:
        layer = next((self._names[one] for one in reversed(self._place.modules) if one in self._names), "")
        with self._inside(), torch.no_grad():
            return self._report(kind, layer, max(self._step, 0), describe, may_get_gradients)

    def _tell_gradients(self, on_backward: OnBackward, arranged: Callable[[], Gradients]) -> None:
        # A graph that was built inside the block may be differentiated after it.
        if self._is_active:
            with self._inside(), torch.no_grad():
                on_backward(arranged)

    def _watched(
        self, function: Any, kind: str, read: Reader, applies: Callable[..., bool] | None = None
    ) -> Any:
        if function in self._wrappers:
            return function

        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            # A model may keep this function after the watch has ended.
            if torch.compiler.is_compiling() or self._place.is_inside or not self._is_active:
                return function(*args, **kwargs)
            if applies is not None and not applies(function, args, kwargs):
                return function(*args, **kwargs)
            tap = Tap()
            with self._inside():
                if self._taps_gradients:
                    args, kwargs = tap.aliased(args, kwargs)
                result = function(*args, **kwargs)
            if told := self._tell(kind, lambda: read(function, args, kwargs, result), tap.is_needed(result)):
                with self._inside():
                    result = tap.listen(told[0], result, functools.partial(self._tell_gradients, told[1]))
            return result

        self._wrappers.add(watched)
        return watched

    def _operation(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is torch._C._nn.scaled_dot_product_attention:
            return self._watched(function, "SDPA", libraries.read_sdpa)(*args, **kwargs)
        result = function(*args, **kwargs)
        if not self._place.is_inside:
            self._tell("eager", lambda: self._eager.note(function, args, kwargs, result))
        return result

    def _interface(self, function: Any) -> Any:
        return self._watched(function, "Hugging Face", hugging_face.read_interface, hugging_face.is_readable)

    def _replacements(self) -> Iterator[tuple[object, str, Any]]:
        """Yields each owner, attribute and watched function. A module may know one by any name."""
        functional = torch.nn.functional
        yield (
            functional,
            "scaled_dot_product_attention",
            self._watched(functional.scaled_dot_product_attention, "SDPA", libraries.read_sdpa),
        )
        plain_flex = flex.flex_attention
        for name, module in list(sys.modules.items()):
            is_torchs = name.partition(".")[0] in ("torch", "attnfuzz") and module is not flex
            for attribute, value in [] if is_torchs else list(getattr(module, "__dict__", {}).items()):
                if type(value) is not type(plain_flex):
                    continue
                if plain_flex in (value, vars(value).get("__wrapped__")):
                    yield module, attribute, self._watched(value, "FlexAttention", libraries.read_flex)
                elif value.__name__ in libraries.FLASH_NAMES:
                    yield module, attribute, self._watched(value, "FlashAttention", libraries.read_flash)
                elif attribute == "eager_attention_forward":
                    yield module, attribute, self._interface(value)
        registry = getattr(sys.modules.get("transformers.modeling_utils"), "AttentionInterface", None)
        for method in ("__getitem__", "get_interface"):
            if find := getattr(registry, method, None):
                yield (
                    registry,
                    method,
                    lambda *args, find=find, **kwargs: self._interface(find(*args, **kwargs)),
                )

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for owner, name, replacement in list(self._replacements()):
                stack.enter_context(mock.patch.object(owner, name, replacement))
            stack.callback(modules.register_module_forward_pre_hook(self._enter).remove)
            stack.callback(modules.register_module_forward_hook(self._leave, always_call=True).remove)
            stack.enter_context(_Operations(self._operation))
            stack.enter_context(mock.patch.object(self, "_is_active", True))
            yield
