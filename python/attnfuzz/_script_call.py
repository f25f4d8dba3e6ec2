"""Lines of a script that build one call."""

from __future__ import annotations

import base64
import dataclasses
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnfuzz import _core
from attnfuzz._arrays import as_floats
from attnfuzz._call import Call
from attnfuzz._script_values import formulas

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
    return np.lib.stride_tricks.as_strided(memory[offset:], shape, [n * memory.itemsize for n in strides])"""

_FILLERS = {"loud": "1000", "nan": "nan", "infinity": "inf"}
_LARGEST = {
    "float16": 65504.0,
    "bfloat16": float.fromhex("1.fep127"),
    "float32": float.fromhex("1.fffffep127"),
}
_LONG_LIST = 24


def helpers(arrays: str) -> str:
    return _TORCH if arrays == "torch" else _NUMPY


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


def _empty(tensor: _core.Tensor, fill: str) -> str:
    shape, strides = tensor.shape, tensor.strides
    usual = [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]
    offset = tensor.address % 16 // tensor.numpy().itemsize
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


def _fill(spec: dict[str, Any], call: Call) -> list[str]:
    compute, placement = spec["compute"], spec.get("placement", {})
    heads, form = compute["heads"], placement.get("form", "thd")
    sizes = {"q": heads["qk_size"], "k": heads["qk_size"], "v": heads.get("v_size", heads["qk_size"])}
    values = formulas(spec.get("values", {}), sizes["q"], sizes["v"])
    dtype = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}[compute["dtype"]]
    requests = compute["requests"]

    def row(name: str) -> str:
        return f'array([{values[name]} for c in range({sizes[name]})], "{dtype}")'

    kv_heads = 1 if compute.get("broadcast_kv") else heads["kv"]
    query = row_index(form, "b", "i", "h", "start")
    lines = [
        "start = 0",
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
        lines.append(f"        s = {literal(prefixes[0])}[b] if p < {literal(prefixes[1])}[b] else sequence")
    else:
        lines.append("        s = sequence")
    slot = key_index(form, call.k.shape[1] if call.block_table is not None else None)
    for name in "kv":
        if call.k_new is None:
            lines.append(f"        call.{name}[{slot}] = {row(name)}")
        else:
            new = f"(call.{name}_new[{row_index(form, 'b', 'p - kv_len + q_len', 'h', 'start')}]"
            lines.append(f"        {new} if p >= kv_len - q_len else call.{name}[{slot}])[:] = {row(name)}")
    return [*lines, "    start += q_len"]


def call_lines(spec: dict[str, Any], fields: dict[str, Any], call: Call, used: Sequence[str]) -> list[str]:
    """`spec` is the call as a case file has it, and `used` the members of Call that the script reads."""
    needed = {*used, "q", "k", "v", "out", "q_lens", "kv_lens"}
    needed |= {name for name in ("lse", "k_new", "v_new") if fields[name] is not None}
    needed |= {"pages"} if call.block_table is not None else set()
    filler = _FILLERS.get(spec.get("placement", {}).get("unused", "loud"), repr(_LARGEST[fields["q"].dtype]))
    lines, later = ["call = Call("], []
    for name in (field.name for field in dataclasses.fields(Call) if field.name in needed):
        tensor = fields.get(name)
        if name == "indices":
            text = "array"
        elif name == "workspace":
            text = "None"
        elif not isinstance(tensor, _core.Tensor):
            text = literal(getattr(call, name))
        elif name in ("q", "k", "v", "k_new", "v_new", "out", "lse"):
            text = _empty(tensor, "nan" if name in ("out", "lse") else filler)
        elif name in ("mask", "block_table") and _empty(tensor, "0").count("[") > 1:
            text = _empty(tensor, "0")
            stored = ", ".join(":" if stride else ":1" for stride in tensor.strides)
            later.append(f"call.{name}[{stored}] = {_contents(tensor)}")
        else:
            text = _contents(tensor)
        lines.append(f"    {name}={text},")
    return [*lines, ")", *later, *_fill(spec, call)]
