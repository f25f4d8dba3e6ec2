"""Arrays of the libraries that subjects use. None is imported before it is needed."""

from __future__ import annotations

import contextlib
import math
import struct
import sys
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnfuzz import _core
from attnfuzz._caches import raw_cache
from attnfuzz._call import Array, Call

FP8_NAMES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
# NumPy has none of these. On the host they are words, and those of FP8 carry the name of their type.
_WORDS: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(np.uint16),
    **{name: np.dtype([(name, np.uint8)]) for name in FP8_NAMES},
}


class WrongResult(Exception):
    """What a subject returned cannot be its output."""


def short_type_name(dtype: object) -> str | None:
    """What a contract calls a type of torch, NumPy or JAX."""
    short = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", **FP8_NAMES}
    return short.get(str(getattr(dtype, "__name__", dtype)).rpartition(".")[2])


def type_name(array: Array) -> str:
    """Such as "bfloat16", for an array of any library."""
    return str(getattr(array, "dtype", "")).rpartition(".")[2]


def is_torch(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _as_torch(tensor: _core.Tensor) -> Array:
    import torch

    if 0 in tensor.shape:
        # Its address is that of unmapped memory, which torch would ask CUDA about.
        device = "cuda" if tensor.on_gpu else "cpu"
        return torch.empty_strided(
            tensor.shape, tensor.strides, dtype=getattr(torch, tensor.dtype), device=device
        )
    if tensor.dtype in FP8_NAMES:
        # Not every release takes these through DLPack.
        return torch.from_dlpack(tensor.dlpack_words()).view(getattr(torch, tensor.dtype))
    return torch.from_dlpack(tensor.dlpack())


def _rare_type(dtype: str) -> Any:
    try:
        import ml_dtypes
    except ImportError:
        name = FP8_NAMES.get(dtype, "bf16")
        raise NotImplementedError(f"NumPy has no {name} unless the package ml_dtypes is installed") from None
    return getattr(ml_dtypes, dtype)


def _as_numpy(tensor: _core.Tensor) -> Array:
    return tensor.numpy().view(_rare_type(tensor.dtype)) if tensor.dtype in _WORDS else tensor.numpy()


def as_words(tensor: _core.Tensor) -> NDArray[Any]:
    """What `to_host` makes of any other array."""
    host = tensor.numpy()
    return host.view(_WORDS.get(tensor.dtype, host.dtype))


def _share_storage(fields: dict[str, Any], given: dict[str, Any]) -> None:
    """Makes views of the tensors that start in another. Triton's interpreter needs one storage an address."""
    k, v = fields["k"], fields["v"]
    if 0 in k.shape or (not given["cache"] and v.address != k.address):
        return
    whole = given["cache"] or (given["k"],)
    for name, base in (("k", whole[0]), ("v", whole[-1])):
        tensor = fields[name]
        offset = (tensor.address - base.data_ptr()) // tensor.itemsize
        given[name] = base.as_strided(tensor.shape, tensor.strides, offset)


def from_host(values: Any, dtype: str, arrays: str, on_gpu: bool) -> Array:
    if arrays != "torch":
        return np.array(values, dtype=_rare_type(dtype) if dtype in _WORDS else dtype)
    import torch

    return torch.tensor(values, dtype=getattr(torch, dtype), device="cuda" if on_gpu else "cpu")


def make_call(fields: dict[str, Any], arrays: str) -> Call:
    wrap = {
        "torch": _as_torch,
        "numpy": _as_numpy,
        "dlpack": _core.Tensor.dlpack,
        "words": as_words,
    }
    q: _core.Tensor = fields["q"]
    on_gpu = q.on_gpu

    def indices(values: list[int], dtype: str = "int32") -> Array:
        return from_host(values, dtype, arrays, on_gpu)

    given = {
        name: wrap[arrays](value) if isinstance(value, _core.Tensor) else value
        for name, value in fields.items()
        if name != "q_starts"
    }
    given["cache"] = tuple(map(wrap[arrays], raw_cache(fields)))
    if arrays == "torch":
        _share_storage(fields, given)
    (usual_scale,) = struct.unpack("f", struct.pack("f", 1 / math.sqrt(q.shape[-1])))
    return Call(
        **given,
        default_scale=fields["scale"] == usual_scale,
        q_lens=[end - start for start, end in pairwise(fields["q_starts"])],
        indices=indices,
        page_size=0 if fields["block_table"] is None else fields["k"].shape[1],
    )


def on_stream(fields: dict[str, Any], arrays: str) -> contextlib.AbstractContextManager[object]:
    """Makes torch, which is the one library with a current stream, use the call's."""
    stack = contextlib.ExitStack()
    if arrays == "torch":
        import torch

        stack.enter_context(torch.no_grad())
        if fields["stream"]:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(fields["stream"])))
    return stack


def forget_launch_error() -> None:
    """CUDA keeps a failed launch's error until someone asks, and torch would in the next case."""
    import torch

    with contextlib.suppress(RuntimeError):
        torch.ones(1, device="cuda")


def release_large_cache() -> None:
    """A copy of a sparse buffer takes gigabytes, which torch would keep from the other workers."""
    import torch

    if torch.cuda.memory_reserved() > 2 << 30:
        torch.cuda.empty_cache()


def deliver(result: Any, out: Array, lse: Array | None) -> None:
    """Copies what a subject returned, if anything, to where the harness reads it."""
    first, second, *_ = (*result, None, None) if isinstance(result, tuple | list) else (result, None)
    if first is not None:
        _copy(first, out, "an output", type_name(out))
    if second is not None and lse is not None:
        _copy(second, lse, "a log-sum-exp", type_name(lse), "float64")


def _copy(result: Array, target: Array, name: str, *types: str) -> None:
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
    """Any library's array in NumPy, with bf16 and FP8 as words."""
    if is_torch(array):
        torch = sys.modules["torch"]
        array = array.detach().cpu().resolve_neg()
        kind = _WORDS.get(str(array.dtype).removeprefix("torch."))
        if kind is not None:
            array = array.view(torch.int16 if kind.itemsize == 2 else torch.uint8)
        words: NDArray[Any] = array.numpy()
        return words if kind is None else words.view(kind)
    # CuPy refuses an implicit copy to the host.
    host = np.asarray(
        array.get() if hasattr(array, "__cuda_array_interface__") and hasattr(array, "get") else array
    )
    return host.view(_WORDS[host.dtype.name]) if host.dtype.name in _WORDS else host


def fp8_name(host: NDArray[Any]) -> str | None:
    return next((short for name, short in FP8_NAMES.items() if host.dtype == _WORDS[name]), None)


def as_floats(host: NDArray[Any]) -> NDArray[np.float32]:
    if host.dtype == np.uint16:
        return (host.astype(np.uint32) << 16).view(np.float32)
    if name := fp8_name(host):
        # e5m2 is the upper half of fp16. So is e4m3, once moved a bit down and scaled, but for its NaN.
        bits = host.view(np.uint8).astype(np.uint16)
        if name == "e5m2":
            return np.asarray(bits << 8, np.uint16).view(np.float16).astype(np.float32)
        halves = np.where(bits & 0x7F == 0x7F, 0x7E00, (bits & 0x80) << 8 | (bits & 0x7F) << 7)
        return halves.astype(np.uint16).view(np.float16).astype(np.float32) * np.float32(256)
    return host.astype(np.float32)
