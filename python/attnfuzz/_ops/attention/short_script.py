"""Writes a script of about 30 lines: seeded or literal tensors, the library's own call, a plain reference
and one assertion. The case's own values come from a generator, so several simpler kinds are offered."""

import contextlib
import dataclasses
import functools
import json
import math
import re
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import torch

from attnfuzz import _core
from attnfuzz._arrays import VIEW_AS, as_floats, deliver, from_host, is_contiguous
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.plain_reference import PlainReference
from attnfuzz._ops.attention.views import make_call, raw_cache
from attnfuzz._repro.calls import Script
from attnfuzz._repro.library_call import (
    LibraryCall,
    NotWritable,
    argument_text,
    call_made_by,
    has_same_values,
    rearrangements,
)
from attnfuzz._repro.source import alias_of
from attnfuzz._repro.tensors import literal, misalignment

_WRONG_VALUES = ("wrong-output", "excess-error")
_MOST_ELEMENTS = 1 << 27
_MOST_LITERALS = 1024
# Neither the tensors of a short script nor its reference have these parts of a case.
_UNUSUAL_COMPUTE = {"fp8", "v_in_k", "append", "tree", "lists", "scaled", "rotary"}
_UNUSUAL_PLACEMENT = {"fused_kv", "left_pad", "spare_requests"}
_SMALL = (
    "block_table",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seqused_k",
    "seqused_q",
    "alibi_slopes",
    "sinks",
    "mask",
)


def stored_shape(tensor: _core.Tensor) -> list[int]:
    return [
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.strides, strict=True)
    ]


def _definition(name: str, values: str, tensor: _core.Tensor) -> list[str]:
    """Gives the values the tensor's type, strides and alignment."""
    shape, offset = stored_shape(tensor), misalignment(tensor)
    lines = [f"{name} = {values}.to(device, torch.{tensor.dtype})"]
    is_packed = all(
        size < 2 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, tensor.strides, strict=True))
    )
    if offset or not (is_contiguous(tensor) or (is_packed and shape != tensor.shape)):
        size = (
            offset + 1 + sum(max(n - 1, 0) * stride for n, stride in zip(shape, tensor.strides, strict=True))
        )
        lines.append(
            f"{name} = {name}.new_empty({size}).as_strided({shape}, {tensor.strides}, {offset}).copy_({name})"
        )
    return lines + [f"{name} = {name}.expand({tensor.shape})"] * (shape != tensor.shape)


def literal_of(tensor: _core.Tensor) -> str:
    host = VIEW_AS["words"](tensor)[tuple(slice(size) for size in stored_shape(tensor))]
    values = as_floats(host).astype(str).astype(float) if "float" in tensor.dtype else host
    reshape = "" if host.size else f".reshape({list(host.shape)})"
    return f"torch.tensor({literal(values.tolist())}){reshape}"


class ShortWriter:
    def __init__(
        self, subject: Any, request: dict[str, Any], fields: dict[str, Any], spec: dict[str, Any]
    ) -> None:
        self._subject, self.request, self.fields = subject, request, fields
        self._values, self.form = spec.get("values", {}), spec.get("placement", {}).get("form", "thd")
        self._has_wrong_value = request["fault"] in _WRONG_VALUES
        self._call = make_call(fields, "words")

    def runs_forward(self) -> bool:
        """Whether the script uses the output. If so, the subject is run to learn where that ends up."""
        return self._has_wrong_value

    def preparation(self) -> list[str]:
        """Returns the lines between the tensors and the call."""
        return []

    def arithmetic(self) -> list[str]:
        return list(json.loads(self.request["contract"]).get("arithmetic", []))

    def kinds_of_values(self) -> Iterator[dict[str, str]]:
        """Yields expressions for Q, K and V, with the plainest first."""
        shapes = {name: stored_shape(self.fields[name]) for name in "qkv"}
        plain = {name: f"torch.randn({shape})" for name, shape in shapes.items()}
        yield plain
        values = self._values
        gains = {"q": values.get("score_gain", 1) * (8 if values.get("scores") == "peaked" else 1)}
        gains |= {"k": values.get("k_gain", 1), "v": values.get("v_gain", 1)}
        scaled = plain | ({"v": f"(1 + torch.rand({shapes['v']}))"} if values.get("v") == "one_sign" else {})
        scaled |= {name: f"({gain!r} * {scaled[name]})" for name, gain in gains.items() if gain != 1}
        scaled |= {"q": f"torch.zeros({shapes['q']})"} if values.get("scores") == "flat" else {}
        if scaled != plain:
            yield scaled
        if self._has_wrong_value:
            # Each key then has its own column, so the output shows the weights.
            *outer, size = shapes["v"]
            stripes = f"torch.eye({size})[torch.arange({math.prod(outer)}).view({outer}) % {size}]"
            yield scaled | {"v": stripes}
            yield scaled | {"q": f"torch.zeros({shapes['q']})", "v": stripes}
        if sum(map(math.prod, shapes.values())) <= _MOST_LITERALS:
            yield {name: literal_of(self.fields[name]) for name in "qkv"}

    def _definitions(self, values: dict[str, str]) -> dict[str, list[str]]:
        fields = self.fields
        found = {name: _definition(name, text, fields[name]) for name, text in values.items()}
        found["out"] = _definition("out", f"torch.full({fields['out'].shape}, torch.nan)", fields["out"])
        for name in filter(fields.get, _SMALL):
            lines = _definition(name, literal_of(fields[name]), fields[name])
            found[name] = lines if name == "mask" else lines[:1]
        return found

    def _call_with(self, names: dict[str, Any], tensors: dict[str, Any]) -> Call:
        bases = (names["k"], names["v"])
        raw = zip(bases, raw_cache(self.fields), strict=False)
        cache = tuple(base.as_strided(one.shape, one.strides, base.storage_offset()) for base, one in raw)
        lse = self.fields["lse"] and torch.empty(self.fields["lse"].shape, device=names["device"])
        indices = functools.partial(from_host, arrays="torch", on_gpu=self.request["on_gpu"])
        return dataclasses.replace(self._call, **tensors, lse=lse, cache=cache, indices=indices, stream=0)

    def _trace(self, call: Call) -> LibraryCall:
        subject, glue = self._subject, self._subject.no_glue
        if glue is None:
            return call_made_by(
                lambda: deliver(subject.function(call), call.out, call.lse), not self.runs_forward()
            )
        with contextlib.suppress(Exception):
            glue.settle_window(self.fields, self.request["on_gpu"])
        made = LibraryCall(alias_of(subject.name) + glue.suffix, glue.values(call))
        if self.runs_forward():
            made.result = glue.call_with(made.arguments)
            deliver(glue.outputs(made.result, call), call.out, call.lse)
        return made

    def output_text(self, made: LibraryCall, call: Call, arguments: str) -> str:
        if re.search(r"(?<![\w.])out\b(?!=)", arguments):
            return "out"
        is_list = isinstance(made.result, tuple | list)
        result = made.result[0] if is_list else made.result
        if hasattr(result, "permute"):
            for text, value in rearrangements("result[0]" if is_list else "result", result, call.out.shape):
                if has_same_values(value, call.out):
                    return text
        raise NotWritable

    @staticmethod
    def assertion(got: str, expected: str, limit: float) -> list[str]:
        return [
            "# No correct rounding of these inputs gives a larger error.",
            f"torch.testing.assert_close({got}.double(), {expected}, rtol=0, atol={limit!r})",
        ]

    def ending(self, made: LibraryCall, call: Call, arguments: str, names: dict[str, Any]) -> list[str]:
        """Returns the lines after the call."""
        if not self._has_wrong_value:
            return ["torch.cuda.synchronize()"] * bool(self.request["on_gpu"])
        output = self.output_text(made, call, arguments)
        named = re.match(r"request (\d+)", self.request["detail"])
        plain = PlainReference(call, self.form, int(named[1]) if named else 0)
        exec("\n".join(plain.lines()), names)
        limit = plain.tolerance(names, self.arithmetic())
        return ["", *plain.lines(), *self.assertion(plain.rows_of(output), "expected", limit)]

    def write(self, values: dict[str, str]) -> Script:
        definitions = self._definitions(values)
        names: dict[str, Any] = {"torch": torch, "inf": math.inf, "nan": math.nan}
        names["device"] = "cuda" if self.request["on_gpu"] else "cpu"
        seed = ["torch.manual_seed(0)"] * ("rand" in "".join(values.values()))
        exec("\n".join([*seed, *(line for lines in definitions.values() for line in lines)]), names)
        tensors = {name: names[name] for name in definitions}
        call = self._call_with(names, tensors)
        with torch.no_grad():
            made = self._trace(call)
        arguments = ", ".join(
            f"{name}=" * bool(name) + argument_text(one, tensors) for name, one in made.arguments
        )
        statement = f"result = {made.name}({arguments})"
        lines = [made.context, textwrap.indent(statement, "    ")] if made.context else [statement]
        lines = [*self.preparation(), *lines, *self.ending(made, call, arguments, names)]
        used = [name for name in definitions if re.search(rf"(?<![\w.]){name}\b(?!=)", "\n".join(lines))]
        body = "\n".join([*seed, *(line for name in used for line in definitions[name]), *lines])
        if len(body) > 16 * _MOST_LITERALS or ("rand" in body and not set("qkv") <= set(used)):
            raise NotWritable
        biases = [
            f"from torch.nn.attention.bias import {one}" for one in set(re.findall(r"causal_\w+er_\w+", body))
        ]
        return Script([*made.imports, *biases], body, uses_subject=self._subject.no_glue is not None)


def is_simple(subject: Any, request: dict[str, Any], calls: list[dict[str, Any]], *more_faults: str) -> bool:
    compute, placement = calls[0]["compute"], calls[0].get("placement", {})
    is_stored_simply = not (_UNUSUAL_COMPUTE & compute.keys() or _UNUSUAL_PLACEMENT & placement.keys())
    is_one_step = not hasattr(subject.thing, "run") and len(calls) == 1
    is_plain_fault = (
        request["fault"] in (*_WRONG_VALUES, "crash", "error", "refusal", *more_faults)
        and "returned" not in request["detail"]
    )
    return is_stored_simply and is_one_step and is_plain_fault and "2" not in placement.get("cache", "")


def scripts_by(
    writer_for: Callable[[dict[str, Any]], ShortWriter | None], request: dict[str, Any]
) -> list[Script]:
    """`writer_for` gets the fields of each call, and returns None for a call that did not fail."""
    scripts: list[Script] = []

    def visit(step: str, fields: dict[str, Any]) -> None:
        if step != "plan" or any(math.prod(stored_shape(fields[name])) > _MOST_ELEMENTS for name in "qkv"):
            return
        if (writer := writer_for(fields)) is None:
            return
        for values in writer.kinds_of_values():
            # The subject may raise anything on other values, and the long script still remains.
            with contextlib.suppress(Exception):
                scripts.append(writer.write(values))

    _core.rehearse(request["case"], request["contract"], visit)
    return scripts


def short_scripts(subject: Any, request: dict[str, Any]) -> list[Script]:
    calls = json.loads(request["case"])["calls"]
    if not is_simple(subject, request, calls):
        return []
    return scripts_by(lambda fields: ShortWriter(subject, request, fields, calls[0]), request)
