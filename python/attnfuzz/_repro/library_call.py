"""Finds the call that a subject makes to its library, and writes that call in terms of a script's tensors."""

import ast
import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from attnfuzz._repro.source import path_line
from attnfuzz._repro.tensors import literal
from attnfuzz._worker.load import import_root
from attnfuzz._worker.origins import ARRAY_LIBRARIES, module_of

_MOST_LITERALS = 300
_BACK_ENDS = {
    "CUDNN_ATTENTION": torch.backends.cuda.cudnn_sdp_enabled,
    "FLASH_ATTENTION": torch.backends.cuda.flash_sdp_enabled,
    "EFFICIENT_ATTENTION": torch.backends.cuda.mem_efficient_sdp_enabled,
    "MATH": torch.backends.cuda.math_sdp_enabled,
}


class NotWritable(Exception):
    """A short script cannot repeat the call."""


class Stop(BaseException):
    """Ends the subject just before a call that would crash or raise."""


@dataclass
class LibraryCall:
    name: str
    arguments: list[tuple[str | None, Any]]
    imports: list[str] = field(default_factory=list)
    context: str = ""
    """The head of a `with` statement around the call."""
    result: Any = None


def _sdpa_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> LibraryCall:
    given = [(name, value) for name, value in kwargs.items() if value is not None and value is not False]
    call = LibraryCall(
        "torch.nn.functional.scaled_dot_product_attention", [*((None, one) for one in args), *given]
    )
    enabled = [f"SDPBackend.{name}" for name, is_enabled in _BACK_ENDS.items() if is_enabled()]
    if len(enabled) < len(_BACK_ENDS):
        call.imports.append("from torch.nn.attention import SDPBackend, sdpa_kernel")
        call.context = f"with sdpa_kernel([{', '.join(enabled)}], set_priority=True):"
    return call


def _python_call(frame: FrameType) -> LibraryCall | None:
    """Returns None unless the frame is that of an importable function which is given Q, K and V."""
    module, name = module_of(frame), frame.f_code.co_name
    function = frame.f_globals.get(name)
    is_foreign = module.partition(".")[0] not in (*ARRAY_LIBRARIES, "attnfuzz") or "attn" in name
    if (
        not is_foreign
        or not callable(function)
        or getattr(inspect.unwrap(function), "__code__", None) is not frame.f_code
    ):
        return None
    arguments: list[tuple[str | None, Any]] = []
    for one in inspect.signature(function).parameters.values():
        value = frame.f_locals[one.name]
        if one.kind is one.VAR_KEYWORD:
            arguments += value.items()
        elif one.kind is one.VAR_POSITIONAL:
            arguments = [(None, each) for each in (*(earlier for _, earlier in arguments), *value)]
        elif value is not one.default:
            arguments.append((None if one.kind is one.POSITIONAL_ONLY else one.name, value))
    if sum(isinstance(value, torch.Tensor) for _, value in arguments) < 3:
        return None
    folder = import_root(Path(frame.f_code.co_filename))[0]
    return LibraryCall(name, arguments, [f"{path_line(module, folder)}from {module} import {name}"])


@contextlib.contextmanager
def _spying(calls: list[LibraryCall], stops: bool) -> Iterator[None]:
    functional: Any = torch.nn.functional
    sdpa = functional.scaled_dot_product_attention
    inside: list[object] = []

    def enter(call: LibraryCall, token: object) -> None:
        calls.append(call)
        if stops:
            raise Stop
        inside.append(token)

    def spied_sdpa(*args: Any, **kwargs: Any) -> Any:
        if inside:
            return sdpa(*args, **kwargs)
        enter(_sdpa_call(args, kwargs), None)
        calls[-1].result = sdpa(*args, **kwargs)
        inside.clear()
        return calls[-1].result

    def profile(frame: FrameType, event: str, value: Any) -> None:
        if event == "call" and not inside and (call := _python_call(frame)):
            enter(call, frame)
        elif event == "return" and inside and inside[0] is frame:
            calls[-1].result = value
            inside.clear()

    functional.scaled_dot_product_attention = spied_sdpa
    sys.setprofile(profile)
    try:
        yield
    except Stop:
        pass
    finally:
        sys.setprofile(None)
        functional.scaled_dot_product_attention = sdpa


def call_made_by(run: Callable[[], object], stops: bool) -> LibraryCall:
    """With `stops`, the library's function does not run."""
    calls: list[LibraryCall] = []
    with _spying(calls, stops):
        run()
    if len(calls) != 1:
        raise NotWritable
    return calls[0]


def has_same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | (a != a) & (b != b)).all())


def rearrangements(name: str, x: torch.Tensor, shape: torch.Size) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields the simple expressions in `x` that have this shape, each with its value."""
    for order in itertools.permutations(range(x.ndim)):
        moved = [axis for axis in range(x.ndim) if order[axis] != axis]
        text = name + (f".permute{order}" if len(moved) > 2 else f".transpose{(*moved,)}" if moved else "")
        if x.permute(order).shape == shape:
            yield text, x.permute(order)
    if x.numel() == shape.numel() and x.shape != shape:
        yield f"{name}.reshape({list(shape)})", x.reshape(shape)


def _strides(x: torch.Tensor) -> list[int]:
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def tensor_text(x: torch.Tensor) -> str:
    if x.numel() > _MOST_LITERALS and x.dtype != torch.int32:
        raise NotWritable
    reshape = f".reshape({list(x.shape)})" * (x.numel() == 0)
    return f"torch.tensor({literal(x.tolist())}, dtype={x.dtype}, device=device){reshape}"


def _tensor_argument(x: torch.Tensor, known: dict[str, torch.Tensor]) -> str:
    if type(x).__name__ == "CausalBias":
        bias: Any = x
        return f"causal_{bias.variant.name.lower()}({bias.seq_len_q}, {bias.seq_len_kv})"
    for name, base in known.items():
        if base is x:
            return name
    for name, base in known.items():
        is_view = base.numel() > 0 and base.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
        for text, value in rearrangements(name, base, x.shape) if base.is_floating_point() else ():
            if is_view and value.data_ptr() == x.data_ptr() and _strides(value) == _strides(x):
                return text
            if not is_view and name != "out" and x.is_contiguous() and has_same_values(value, x):
                return f"{text}.contiguous()"
        if is_view and base.is_floating_point():
            return f"{name}.as_strided({list(x.shape)}, {list(x.stride())}, {x.storage_offset()})"
    return tensor_text(x)


def argument_text(value: Any, known: dict[str, torch.Tensor]) -> str:
    if isinstance(value, torch.Tensor):
        return _tensor_argument(value, known)
    if isinstance(value, torch.dtype):
        return str(value)
    if isinstance(value, tuple | list) and any(isinstance(one, torch.Tensor) for one in value):
        return f"[{', '.join(argument_text(one, known) for one in value)}]"
    try:
        ast.literal_eval(repr(value).replace("inf", "0"))
    except (ValueError, SyntaxError):
        raise NotWritable from None
    return repr(value)
