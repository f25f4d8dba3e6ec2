"""The expressions with which a script builds tensors, and the helper functions that they call."""

import base64
import itertools
import math
import re
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnfuzz import _core
from attnfuzz._arrays import FORMATS, VIEW_AS, as_floats, is_contiguous

# In a script, `offset` spare elements lie on each side of a tensor, so that a stray write has room to show.
_TORCH = {
    "array": """def array(values, dtype="int32"):
    return torch.tensor(values, dtype=getattr(torch, dtype), device=DEVICE)""",
    "tensor": """def tensor(shape, dtype, fill, strides=None, offset=0):
    if strides is None:
        return torch.full(shape, fill, dtype=getattr(torch, dtype), device=DEVICE)
    size = 2 * offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    memory = torch.empty(size, dtype=getattr(torch, dtype), device=DEVICE)
    if memory.is_cuda or size < 2**28:
        memory.fill_(fill)
    return memory.as_strided(shape, strides, offset)""",
    "view": """def view(x, shape, strides, offset=0):
    return x.as_strided(shape, strides, x.storage_offset() + offset)""",
    "memory": """def memory(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).clone()""",
}
_NUMPY = {
    "array": """def array(values, dtype="int32"):
    return np.array(values, dtype="float32" if "float" in dtype else dtype).astype(dtype)""",
    "tensor": """def tensor(shape, dtype, fill, strides=None, offset=0):
    if strides is None:
        return np.full(shape, fill, dtype)
    size = 2 * offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    memory = np.full(size, fill, dtype) if size < 2**28 else np.zeros(size, dtype)
    step = memory.itemsize
    return np.ndarray(shape, dtype, memory, offset * step, [n * step for n in strides])""",
    "view": """def view(x, shape, strides, offset=0):
    memory = x if x.base is None else x.base
    start = x.ctypes.data - memory.ctypes.data + offset * x.itemsize
    return np.ndarray(shape, x.dtype, memory, start, [n * x.itemsize for n in strides])""",
    "memory": """def memory(x):
    while getattr(x, "base", None) is not None:
        x = x.base
    return x.view("uint8").copy()""",
}
_LONG_LIST = 24
_MOST_LITERALS = 256
_LONGEST_INDEX_TEXT = 4096


def helpers(arrays: str, calls: str) -> list[str]:
    """Returns the definitions of the helpers that the text uses."""
    known = _TORCH if arrays == "torch" else _NUMPY
    return [text for name, text in known.items() if re.search(rf"\b{name}\(", calls)]


def literal(values: Any) -> str:
    """Like repr(), but it abbreviates a long list of equal items or of evenly spaced integers."""
    if not isinstance(values, list):
        return repr(values)
    if len(values) > _LONG_LIST and all(one == values[0] for one in values):
        return f"[{literal(values[0])}] * {len(values)}"
    if len(values) > _LONG_LIST and all(type(one) is int for one in values):
        step = values[1] - values[0]
        if all(after - before == step for before, after in itertools.pairwise(values)):
            return f"[*range({values[0]}, {values[-1] + step}, {step})]"
    return f"[{', '.join(map(literal, values))}]"


def misalignment(tensor: _core.Tensor) -> int:
    return tensor.address % 16 // tensor.itemsize


def filled(tensor: _core.Tensor, fill: object, margin: int = 0) -> str:
    """Builds a tensor of the same strides and alignment, with `margin` more bytes on each side."""
    offset = misalignment(tensor) + margin // tensor.itemsize
    # Given strides, the script leaves a huge tensor on the host unfilled, so that its pages take no memory.
    has_strides = offset > 0 or not is_contiguous(tensor) or math.prod(tensor.shape) >= 2**28
    layout = f", {tensor.strides}" * has_strides + f", {offset}" * (offset > 0)
    return f'tensor({tensor.shape}, "{tensor.dtype}", {fill}{layout})'


def contents(tensor: _core.Tensor) -> str:
    """Builds a contiguous array of the same values, in which an axis of stride 0 has one entry."""
    host = VIEW_AS["words"](tensor)[tuple(slice(None) if stride else slice(1) for stride in tensor.strides)]
    return array_text(host, tensor.dtype)


def array_text(host: NDArray[Any], dtype: str) -> str:
    """Spells out a few values, and compresses many."""
    values = as_floats(host) if dtype in FORMATS else host
    reshape = f".reshape({list(host.shape)})"
    if values.size <= _MOST_LITERALS or dtype == "int32":
        # Going through text gives the fewest digits that identify each float32.
        text = literal((values.astype(str).astype(float) if dtype in FORMATS else values).tolist())
        if values.size <= _MOST_LITERALS or len(text) <= _LONGEST_INDEX_TEXT:
            return f'array({text}, "{dtype}")' + reshape * (values.size == 0)
    kind = {"uint8": "B", "int32": "i"}.get(dtype, "f")
    packed = base64.b85encode(zlib.compress(np.asarray(values, kind).tobytes())).decode()
    items = f'memoryview(zlib.decompress(base64.b85decode("{packed}"))).cast("{kind}").tolist()'
    return f'array({items}, "{dtype}"){reshape}'
