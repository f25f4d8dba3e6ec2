"""Converts between the harness's tensors and the arrays of other libraries. It imports torch on demand."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnfuzz import _core

Array = Any


class Format(NamedTuple):
    name: str
    library_name: str
    bits: int
    largest: float
    fillers: dict[str, float]
    """The value in unused memory, for each kind of filler that a case can name."""


FORMATS = {row[1]: Format(*row) for row in _core.formats()}
# An array of a type that NumPy lacks is held as unsigned words, in a field that has the type's name.
_WORDS: dict[str, np.dtype[Any]] = {
    name: np.dtype([(name, f"u{one.bits // 8}")]) for name, one in FORMATS.items() if not hasattr(np, name)
}


class WrongResult(Exception):
    """What a subject returned cannot be its output."""


def type_name(array: Array) -> str:
    """Returns a name such as "bfloat16", for an array of any library."""
    return str(getattr(array, "dtype", "")).rpartition(".")[2]


def is_torch(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def is_contiguous(tensor: _core.Tensor) -> bool:
    sizes = [max(size, 1) for size in tensor.shape]
    return tensor.strides == [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


def tensors_in(fields: dict[str, Any]) -> dict[str, _core.Tensor]:
    return {name: one for name, one in fields.items() if isinstance(one, _core.Tensor)}


def _as_torch(tensor: _core.Tensor) -> Array:
    import torch

    dtype = getattr(torch, tensor.dtype)
    if 0 in tensor.shape:
        # An empty tensor points at unmapped memory, and torch would ask CUDA about that address.
        device = "cuda" if tensor.on_gpu else "cpu"
        return torch.empty_strided(tensor.shape, tensor.strides, dtype=dtype, device=device)
    if tensor.dtype in FORMATS and tensor.itemsize == 1:
        # Some releases of torch do not take FP8 through DLPack.
        return torch.from_dlpack(tensor.dlpack_words()).view(dtype)
    return torch.from_dlpack(tensor.dlpack())


def _numpy_type(dtype: str) -> Any:
    try:
        return getattr(__import__("ml_dtypes"), dtype) if dtype in _WORDS else dtype
    except ImportError:
        name = FORMATS[dtype].name
        raise NotImplementedError(f"NumPy has no {name} unless the package ml_dtypes is installed") from None


VIEW_AS: dict[str, Callable[[_core.Tensor], Array]] = {
    "torch": _as_torch,
    "numpy": lambda tensor: tensor.numpy().view(_numpy_type(tensor.dtype)),
    "dlpack": _core.Tensor.dlpack,
    # This is the form that `to_host` returns. It needs no other library than NumPy.
    "words": lambda tensor: tensor.numpy().view(_WORDS.get(tensor.dtype, tensor.dtype)),
}


def with_arrays(fields: dict[str, Any], arrays: str) -> dict[str, Any]:
    return fields | {name: VIEW_AS[arrays](tensor) for name, tensor in tensors_in(fields).items()}


def from_host(values: Any, dtype: str = "int32", *, arrays: str, on_gpu: bool) -> Array:
    if arrays != "torch":
        return np.array(values, dtype=_numpy_type(dtype))
    import torch

    return torch.tensor(values, dtype=getattr(torch, dtype), device="cuda" if on_gpu else "cpu")


def on_stream(fields: dict[str, Any], arrays: str) -> contextlib.AbstractContextManager[object]:
    """Turns off torch's gradients and selects the call's stream. Other libraries have no current stream."""
    stack = contextlib.ExitStack()
    if arrays == "torch":
        import torch

        stack.enter_context(torch.no_grad())
        if fields["stream"]:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(fields["stream"])))
    return stack


def refuse_subclasses(result: Any) -> None:
    """A subclass of an array can put off its work until it is read, or pretend to values that it lacks."""
    for part in result if isinstance(result, tuple | list) else [result]:
        is_plain = (
            type(part).__module__.partition(".")[0] in ("jax", "jaxlib", "cupy") or type(part) is np.ndarray
        )
        if hasattr(part, "shape") and not (
            is_plain or (is_torch(part) and type(part) is sys.modules["torch"].Tensor)
        ):
            raise WrongResult(f"returned a {type(part).__name__}, and not a plain array")


def deliver(result: Any, out: Array, lse: Array | None) -> None:
    """Copies what a subject returned, if anything, into the tensors that the harness reads."""
    first, second, *_ = (*result, None, None) if isinstance(result, tuple | list) else (result, None)
    if first is not None:
        copy_result(first, out, "an output", type_name(out))
    if second is not None and lse is not None:
        copy_result(second, lse, "a log-sum-exp", type_name(lse), "float64")


def copy_result(result: Array, target: Array, name: str, *types: str) -> None:
    if not hasattr(result, "shape"):
        raise WrongResult(f"returned a {type(result).__name__} for {name}")
    if tuple(result.shape) != tuple(target.shape):
        raise WrongResult(f"returned {name} of shape {list(result.shape)}, not {list(target.shape)}")
    if type_name(result) not in types:
        raise WrongResult(f"returned {name} of type {type_name(result)}, not {types[0]}")
    if not is_torch(target):
        target[...] = as_floats(to_host(result)) if is_torch(result) else np.asarray(result)
        return
    if not is_torch(result):
        result = sys.modules["torch"].from_numpy(np.array(result, dtype=np.float32))
    if result.data_ptr() != target.data_ptr() or result.stride() != target.stride():
        # A view of the target with other strides would be overwritten while it is read.
        overlaps = result.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()
        target.copy_(result.clone() if overlaps else result)


def to_host(array: Array) -> NDArray[Any]:
    """Converts any library's array to NumPy, with bf16 and FP8 as words."""
    if is_torch(array):
        torch, name = sys.modules["torch"], type_name(array)
        array = array.detach().cpu().resolve_neg()
        if name in _WORDS:
            array = array.view(getattr(torch, f"int{FORMATS[name].bits}")).numpy().view(_WORDS[name])
    elif hasattr(array, "__cuda_array_interface__") and hasattr(array, "get"):
        array = array.get()  # CuPy refuses an implicit copy to the host.
    host = np.asarray(array)
    return host.view(_WORDS[host.dtype.name]) if host.dtype.name in _WORDS else host


@functools.cache
def _values_of_words(dtype: str) -> NDArray[np.float32]:
    return np.array(_core.values_of_words(FORMATS[dtype].name), np.float32)


def as_floats(host: NDArray[Any]) -> NDArray[np.float32]:
    names = host.dtype.names
    return _values_of_words(names[0])[host[names[0]]] if names else host.astype(np.float32)
