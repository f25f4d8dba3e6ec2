"""Lines of a script that build one call."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnfuzz import _core
from attnfuzz._arrays import FP8_NAMES, as_floats
from attnfuzz._caches import raw_cache
from attnfuzz._call import Call
from attnfuzz._script_values import rows

_TORCH = """def array(values, dtype="int32"):
    return torch.tensor(values, dtype=getattr(torch, dtype), device=DEVICE)


def tensor(shape, dtype, fill, strides=None, offset=0):
    if strides is None:
        return torch.full(shape, fill, dtype=getattr(torch, dtype), device=DEVICE)
    size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    memory = torch.empty(size, dtype=getattr(torch, dtype), device=DEVICE)
    return (memory.fill_(fill) if size < 2**28 else memory).as_strided(shape, strides, offset)"""

_NUMPY = """def array(values, dtype="int32"):
    return np.array(values, dtype="float32" if "float" in dtype else dtype).astype(dtype)


def tensor(shape, dtype, fill, strides=None, offset=0):
    if strides is None:
        return np.full(shape, fill, dtype)
    size = offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, strides))
    memory = np.full(size, fill, dtype) if size < 2**28 else np.zeros(size, dtype)
    step = memory.itemsize
    return np.ndarray(shape, dtype, memory, offset * step, [n * step for n in strides])"""

# Another view of the memory of x, from `offset` elements after its first.
_TORCH_VIEW = """def view(x, shape, strides, offset=0):
    return x.as_strided(shape, strides, x.storage_offset() + offset)"""

_NUMPY_VIEW = """def view(x, shape, strides, offset=0):
    memory = x if x.base is None else x.base
    start = x.ctypes.data - memory.ctypes.data + offset * x.itemsize
    return np.ndarray(shape, x.dtype, memory, start, [n * x.itemsize for n in strides])"""

_LARGEST = {
    "float16": 65504.0,
    "bfloat16": float.fromhex("1.fep127"),
    "float32": float.fromhex("1.fffffep127"),
    "float8_e4m3fn": 448.0,
    "float8_e5m2": 57344.0,
}
_LONG_LIST = 24


def helpers(arrays: str, with_view: bool) -> str:
    parts = (_TORCH, _TORCH_VIEW) if arrays == "torch" else (_NUMPY, _NUMPY_VIEW)
    return "\n\n\n".join(parts[: 1 + with_view])


def literal(values: Any) -> str:
    """Long runs and progressions of ints are not spelled out."""
    if not isinstance(values, list):
        return repr(values)
    if len(values) > _LONG_LIST and all(one == values[0] for one in values):
        return f"[{literal(values[0])}] * {len(values)}"
    if len(values) > _LONG_LIST and all(type(one) is int for one in values):
        step = values[1] - values[0]
        if all(after - before == step for before, after in itertools.pairwise(values)):
            return f"[*range({values[0]}, {values[-1] + step}, {step})]"
    return f"[{', '.join(map(literal, values))}]"


def row_index(form: str, request: object, row: Any, head: object, start: Any) -> str:
    """Where a row lies in a tensor with Q's axes. `start` is its request's first row in the form "thd"."""
    if form == "thd":
        known = isinstance(start, int) and isinstance(row, int)
        return f"{start + row}, {head}" if known else f"{start} + {row}, {head}"
    return f"{request}, {row}, {head}" if form == "bshd" else f"{request}, {head}, {row}"


def key_index(form: str, page_size: int | None) -> str:
    if page_size is not None:
        return f"call.pages[b][p // {page_size}], p % {page_size}, h"
    return row_index(form, "b", "p", "h", "sum(call.kv_lens[:b])")


def grouped_like_k(call: Call, name: str) -> str:
    """What makes a row of columns fit its slot, where K's lie in groups."""
    return f".reshape(-1, {call.k.shape[4]})" if name == "k" and call.k.ndim == 5 else ""


def _filler(spec: dict[str, Any], dtype: str) -> str:
    # e4m3 ends below 1000, and has no infinity.
    loud, infinity = ("448", "nan") if dtype == "float8_e4m3fn" else ("1000", "inf")
    unused = spec.get("placement", {}).get("unused", "loud")
    return {"loud": loud, "nan": "nan", "infinity": infinity}.get(unused, repr(_LARGEST[dtype]))


def _empty(tensor: _core.Tensor, fill: str) -> str:
    shape, strides = tensor.shape, tensor.strides
    usual = [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]
    offset = tensor.address % 16 // tensor.itemsize
    layout = "" if strides == usual and not offset else f", {strides}" + (f", {offset}" if offset else "")
    return f'tensor({shape}, "{tensor.dtype}", {fill}{layout})'


def _contents(tensor: _core.Tensor) -> str:
    """Of a tensor whose strides do not matter, or without its axes of stride 0."""
    host = tensor.numpy()[tuple(slice(None) if stride else slice(1) for stride in tensor.strides)]
    values = as_floats(host) if "float" in tensor.dtype else host
    if values.size <= 256 or tensor.dtype == "int32":
        short = (
            [float(str(one)) for one in values.ravel()]
            if values.dtype == np.float32
            else values.ravel().tolist()
        )
        nested = np.array(short, dtype=object).reshape(values.shape).tolist()
        return f'array({literal(nested)}, "{tensor.dtype}")' + (
            "" if values.size else f".reshape({list(host.shape)})"
        )
    packed = base64.b85encode(zlib.compress(values.astype("<f4").tobytes(), 9)).decode()
    floats = f'memoryview(zlib.decompress(base64.b85decode("{packed}"))).cast("f").tolist()'
    return f'array({floats}, "{tensor.dtype}").reshape({list(host.shape)})'


def _shared_memory(spec: dict[str, Any], fields: dict[str, Any]) -> dict[str, str]:
    """The members that are views of another, in an order in which they can be made."""

    def view(name: str, of: str, base: _core.Tensor) -> str:
        tensor = fields[name]
        offset = (tensor.address - base.address) // tensor.itemsize
        return f"view({of}, {tensor.shape}, {tensor.strides}" + (f", {offset})" if offset else ")")

    if raw := raw_cache(fields):
        return {
            "cache": f"({', '.join(_empty(one, _filler(spec, one.dtype)) for one in raw)},)",
            "k": view("k", "call.cache[0]", raw[0]),
            "v": view("v", "call.cache[-1]", raw[-1]),
        }
    return {"v": view("v", "call.k", fields["k"])} if spec["compute"].get("v_in_k") else {}


def _fill(spec: dict[str, Any], fields: dict[str, Any], call: Call) -> list[str]:
    compute, placement = spec["compute"], spec.get("placement", {})
    heads, form = compute["heads"], placement.get("form", "thd")
    dtypes = {name: fields[name].dtype for name in "qkv"}
    largest = {name: _LARGEST[dtype] for name, dtype in dtypes.items() if dtype in FP8_NAMES}
    columns = rows(compute, spec.get("values", {}), largest)
    requests = compute["requests"]
    # For each request, the tokens that have the values of another position than their own.
    paths = [
        dict(enumerate(one.get("path", []), one["kv_len"] - len(one.get("path", [])))) for one in requests
    ]
    position = "paths[b].get(p, p)" if any(paths) else "p"

    def row(name: str) -> str:
        values = re.sub(r"\bp\b", position, columns[name])
        return f'array({values}, "{dtypes[name]}")'

    kv_heads = 1 if compute.get("broadcast_kv") else heads["kv"]
    query = row_index(form, "b", "i", "h", "start")
    lines = [
        "start = 0",
        *([f"paths = {paths}"] if any(paths) else []),
        f"requests = list(zip({literal([one.get('sequence', b) for b, one in enumerate(requests)])}, "
        "call.q_lens, call.kv_lens))",
        "for b, (sequence, q_len, kv_len) in enumerate(requests):",
        f"    for i, h in product(range(q_len), range({heads['q']})):",
        "        s, p = sequence, kv_len - q_len + i",
        f"        call.q[{query}] = {row('q')}",
        f"    for p, h in product(range(kv_len), range({kv_heads})):",
    ]
    if placement.get("paging", {}).get("expired") and call.window_left >= 0 and not call.top_left:
        size = call.k.shape[1]
        lines.append(f"        if p < (kv_len - max(q_len, 1) - {call.window_left}) // {size} * {size}:")
        lines.append("            continue  # Its page has expired.")
    if any("prefix" in one for one in requests):
        prefixes = [[one.get("prefix", {}).get(key, 0) for one in requests] for key in ("sequence", "len")]
        owners, lengths = map(literal, prefixes)
        lines.append(f"        s = {owners}[b] if {position} < {lengths}[b] else sequence")
    else:
        lines.append("        s = sequence")
    slot = key_index(form, call.k.shape[1] if call.block_table is not None else None)
    for name in "k" if compute.get("v_in_k") else "kv":
        grouped = grouped_like_k(call, name)
        if call.k_new is None:
            lines.append(f"        call.{name}[{slot}] = {row(name)}{grouped}")
        else:
            new = f"(call.{name}_new[{row_index(form, 'b', 'p - kv_len + q_len', 'h', 'start')}]{grouped}"
            target = f"{new} if p >= kv_len - q_len else call.{name}[{slot}])[:]"
            lines.append(f"        {target} = {row(name)}{grouped}")
    told_apart = ["requests = list(zip(requests, map(str, paths)))"] if any(paths) else []
    return [*lines, "    start += q_len", *told_apart]


def call_lines(spec: dict[str, Any], fields: dict[str, Any], call: Call, used: Sequence[str]) -> list[str]:
    """`spec` is the call as a case file has it, and `used` the members of Call that the script reads."""
    needed = {*used, "q", "k", "v", "out", "q_lens", "kv_lens"}
    needed |= {name for name in ("lse", "k_new", "v_new") if fields[name] is not None}
    needed |= {"pages"} if call.block_table is not None else set()
    shared = _shared_memory(spec, fields)
    needed |= shared.keys()
    lines, later = ["call = Call("], [f"vars(call).update({name}={text})" for name, text in shared.items()]
    for name in (field.name for field in dataclasses.fields(Call) if field.name in needed):
        tensor = fields.get(name)
        if name == "indices":
            text = "array"
        elif name == "workspace" or name in shared:
            text = "None"
        elif not isinstance(tensor, _core.Tensor):
            text = literal(getattr(call, name))
        elif name in ("q", "k", "v", "k_new", "v_new", "out", "lse"):
            text = _empty(tensor, "nan" if name in ("out", "lse") else _filler(spec, tensor.dtype))
        elif name.endswith(("mask", "block_table", "_descale")) and _empty(tensor, "0").count("[") > 1:
            text = _empty(tensor, "0")
            stored = ", ".join(":" if stride else ":1" for stride in tensor.strides)
            later.append(f"call.{name}[{stored}] = {_contents(tensor)}")
        else:
            text = _contents(tensor)
        lines.append(f"    {name}={text},")
    return [*lines, ")", *later, *_fill(spec, fields, call)]
