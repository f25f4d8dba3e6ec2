"""Converts the arguments of `assert_attention` and `reference` into a recording for the C++ core.

Nothing here knows what a shape or an option means. The core works that out, as it does for `attnfuzz judge`.
"""

import re
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnfuzz import _core
from attnfuzz._arrays import is_torch, to_host, type_name

NamedArray = tuple[str, str, NDArray[Any]]

# In a message, these words can follow a flag without being its value.
_NO_VALUE = r"(?:and|declares|for|has|holds|is|lists|must|or|says|to|was|with)\b"
_FLAG = re.compile(rf"(?<![\w-])--([a-z][a-z0-9-]*)(?: (?!{_NO_VALUE})([\w+=-]+(?:,\w+)*))?")


def _keyword_for(flag: re.Match[str]) -> str:
    name, value = flag[1].replace("-", "_"), flag[2]
    if value is None:
        return "causal=False" if name == "no_causal" else f"{name}="
    if name == "tensor":
        return value
    if name == "arithmetic":
        return f"{name}={value.split(',')}".replace("'", '"')
    if value in ("none", "true", "false") or re.fullmatch(r"-?\d+", value):
        return f"{name}={value.title()}"
    return f'{name}="{value}"'


def in_keywords(message: str) -> str:
    """Rewrites a message of the core, so that it names keywords and not the flags of `attnfuzz judge`."""
    # A flag can override a value in a file, but no keyword overrides another, so that advice is dropped.
    message = re.sub(r"; --[a-z-]+ settles it", "", message)
    message = re.sub(r"(?:give )?--ignore(?: for)?", "leave out", message)
    return _FLAG.sub(_keyword_for, message)


def _plain_tensor(name: str, tensor: Any) -> Any:
    """Expands or refuses a subclass of torch.Tensor, which can represent a mask without storing it."""
    torch = sys.modules["torch"]
    if type(tensor).__name__ == "CausalBias":
        rows, keys = tensor.seq_len_q, tensor.seq_len_kv
        return np.tri(rows, keys, keys - rows if tensor.variant.name == "LOWER_RIGHT" else 0, dtype=bool)
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) and ("mask" in name or "bias" in name):
        raise TypeError(f"{name} is a {type(tensor).__name__}, whose values are unknown; give a plain tensor")
    return tensor


def _named_array(name: str, array: Any) -> NamedArray:
    if is_torch(array):
        array = _plain_tensor(name, array)
    if is_torch(array):
        kind = type_name(array)
        # NumPy has no type for any kind of FP8 or FP4.
        is_narrow = kind.startswith(("float8", "float4"))
        host = to_host(array.view(sys.modules["torch"].uint8) if is_narrow else array)
    else:
        host = to_host(array)
        dtype = array.dtype if isinstance(getattr(array, "dtype", None), np.dtype) else host.dtype
        kind = dtype.names[0] if dtype.names else dtype.name
    if host.dtype.kind not in "biufV" or host.itemsize > 8:
        raise TypeError(f"{name} is of {host.dtype}, which attnfuzz does not read")
    if not host.dtype.isnative or any(step < 0 or step % host.itemsize for step in host.strides):
        host = host.astype(host.dtype.newbyteorder("="), order="C")
    if kind in ("float8_e8m0fnu", "float4_e2m1fn_x2"):
        kind = "uint8"  # The format of a scaled cache says what these bytes mean.
    return name, kind, host.view(f"u{host.itemsize}")


def _is_array(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, int | float) or _is_array(item) for item in value)
    return (
        not isinstance(value, type | str | np.bool_) and hasattr(value, "shape") and hasattr(value, "dtype")
    )


def _text(value: object) -> str:
    if isinstance(value, list | tuple | set | frozenset):
        return f"[{', '.join(map(_text, value))}]"
    return str(to_host(value).tolist() if _is_array(value) else value)


def as_recording(arguments: dict[str, Any]) -> tuple[list[NamedArray], list[tuple[str, str]]]:
    """Returns the arrays, and the other arguments as text."""
    if isinstance(pair := arguments.get("kv_cache_sf"), list | tuple) and len(pair) == 2:
        arguments = arguments | {"kv_cache_sf": None, "k_cache_sf": pair[0], "v_cache_sf": pair[1]}
    passed = [name for name, value in arguments.items() if value is not None]
    if unknown := [name for name in passed if not _core.is_known_name(name)]:
        hint = "; there is no tolerance to give" if {"atol", "rtol"} & set(unknown) else ""
        raise TypeError(f"unknown keyword {', '.join(sorted(unknown))}{hint}")
    arrays = [_named_array(name, value) for name, value in arguments.items() if _is_array(value)]
    texts = [(name, _text(value)) for name, value in arguments.items() if not _is_array(value)]
    if arguments.get("is_causal") and arguments.get("causal"):
        raise TypeError("give causal (bottom-right) or is_causal (top-left), not both")
    return arrays, texts
