"""What a script needs for attention alone: Q, K and V from formulas, caches, steps and no-glue arguments."""

import contextlib
import dataclasses
import inspect
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from attnfuzz import _core
from attnfuzz._arrays import FORMATS, as_floats
from attnfuzz._ops.attention.call import Call, Capacities
from attnfuzz._ops.attention.no_glue import libraries_in
from attnfuzz._ops.attention.script_checks import check_quantised, check_rotated
from attnfuzz._ops.attention.script_scaled import ScaledCache
from attnfuzz._ops.attention.script_values import NOISE, rows
from attnfuzz._ops.attention.views import raw_cache
from attnfuzz._repro.calls import DELIVER, CallWriter
from attnfuzz._repro.checks import Check, written_check
from attnfuzz._repro.source import with_needs
from attnfuzz._repro.tensors import array_text, literal

_CACHE = ("k", "v", "k_scale", "v_scale")
# A script fills or checks these, or finds a key's slot with them, even if the subject does not read them.
_ALWAYS_BUILT = (*_CACHE, "q", "k_new", "v_new", "lse", "max_logits", "cache_batch_idx", "cache_leftpad")
# A function that has the parameter `out` is judged by that tensor, whatever it returns in its place.
_KEEP_OUT = """result = result if isinstance(result, (tuple, list)) else [result]
result = [call.out, *result[getattr(result[0], "shape", None) == call.out.shape :]]"""
_RESHAPE = """result = [*result] if isinstance(result, (tuple, list)) else [result]
if getattr(result[0], "ndim", call.out.ndim) != call.out.ndim:
    result[0] = result[0].reshape(call.out.shape)"""
_EITHER_INFINITY = "call.lse[call.lse == inf] = -inf  # Either infinity marks a row without keys."


class AttentionWriter(CallWriter):
    """In a script, b is a request, i a query row, p a position, h a head and s a sequence."""

    call: Call
    members_by_buffer: ClassVar = {"indices": "key_lists"}

    def specs(self) -> list[dict[str, Any]]:
        """Returns each call as the case file has it."""
        return list(json.loads(self.request["case"])["calls"])

    def visit(self, step: str, fields: dict[str, Any]) -> None:
        if step == "setup":
            self._capacities = Capacities(*fields["sizes"])
            self._specs = iter(self.specs())
            self.definitions += [NOISE, "earlier = {}"] if self.request["fault"] == "bits-differ" else [NOISE]
        elif step == "plan":
            self._spec = next(self._specs)
            self._compute, self._placement = self._spec["compute"], self._spec.get("placement", {})
            self._form, self.filler = (
                self._placement.get("form", "thd"),
                self._placement.get("unused", "loud"),
            )
            super().visit(step, fields)

    def _row(self, row: str, start: str) -> str:
        """Indexes a tensor with Q's axes. `start` is the request's first row in the form "thd"."""
        return {"thd": f"{start} + {row}, h", "bshd": f"b, {row}, h", "bhsd": f"b, h, {row}"}[self._form]

    def _first_row(self) -> str:
        gap = self._placement.get("unused_rows")
        return "sum(call.q_lens[:b])" + (f" + b * {gap}" if gap else "")

    def _padded_position(self) -> str:
        return "p" if self.call.cache_leftpad is None else "int(call.cache_leftpad[b]) + p"

    def _slot(self) -> str:
        call, size = self.call, self.call.page_size
        if size:
            return f"call.pages[b][p // {size}], p % {size}, h"
        slot = self._row(self._padded_position(), "sum(call.kv_lens[:b])")
        return slot if call.cache_batch_idx is None else slot.replace("b", "int(call.cache_batch_idx[b])", 1)

    def _key(self, name: str, start: str) -> tuple[str, str, str]:
        """Returns a key's slot in K or V, its row in the new keys, and what reshapes a row to fit a slot."""
        grouped = f".reshape(-1, {self.call.k.shape[4]})" if name == "k" and self.call.k.ndim == 5 else ""
        new = f"call.{name}_new[{self._row('p - kv_len + q_len', start)}]{grouped}"
        return f"call.{name}[{self._slot()}]", new, grouped

    def _halves(self) -> str:
        return "k" if self._compute.get("v_in_k") else "kv"

    def _carried(self) -> tuple[str, ...]:
        """Returns the tensors that no formula gives, because they were rounded again for a stage."""
        if "scaled" in self._compute:
            return ("k_new", "v_new")
        return ("q", "k_new") if "rotary" in self._compute else ()

    def _views(self) -> dict[str, str]:
        """Returns the members that share memory, in an order in which they can be made."""

        def view(name: str, of: str, base: _core.Tensor) -> str:
            tensor = self.fields[name]
            offset = (tensor.address - base.address) // tensor.itemsize
            return f"view({of}, {tensor.shape}, {tensor.strides}" + (f", {offset})" if offset else ")")

        has_one_scale = self._compute.get("v_in_k") and self.call.k_scale is not None
        scales = {"v_scale": "call.k_scale"} if has_one_scale else {}
        if raw := raw_cache(self.fields):
            cache = f"({', '.join(map(self.allocation, 'kv', raw))},)"
            k, v = view("k", "call.cache[0]", raw[0]), view("v", "call.cache[-1]", raw[-1])
            return {"cache": cache, "k": k, "v": v, **scales}
        return {"v": view("v", "call.k", self.fields["k"]), **scales} if self._compute.get("v_in_k") else {}

    def needs(self, code: str) -> tuple[list[str], list[str]]:
        """Where attnfuzz supplies the glue, the script leaves out what that code does not read."""
        members, _ = super().needs(code)
        paged = self.call.pages
        useful = {"csr": paged, "token_table": paged, "flat_mask": "tree" in self._compute}
        if not self.subject.is_adapted:
            return members, [name for name in useful if useful[name]]
        methods = [name for name in useful if f"call.{name}(" in code]
        code += "".join(inspect.getsource(getattr(Call, name)) for name in methods)
        used = {*re.findall(r"\b(?:call|self)\.(\w+)", code), "out", "q_lens", "kv_lens", *self._views()}
        used |= {name for name in _ALWAYS_BUILT if self.fields[name] is not None}
        return [name for name in members if name in used or (name == "pages" and paged)], methods

    def is_output(self, name: str) -> bool:
        return name == "max_logits" or super().is_output(name)

    def filler_of(self, name: str, tensor: _core.Tensor) -> object:
        if name not in _CACHE or "scaled" not in self._compute:
            return super().filler_of(name, tensor)
        # A scaled cache is filled with one byte, whatever the type of its scales.
        byte = 0x42 if self.filler == "loud" else 0xFF
        word = np.full(tensor.itemsize, byte, np.uint8).view(getattr(self.call, name).dtype)
        return float(as_floats(word)[0]) if tensor.dtype in FORMATS else byte

    def member(self, name: str, later: list[str]) -> str:
        if name == "workspace" or name in self._views():
            return "None"
        if name in {*_CACHE, "q", "k_new", "v_new"} - {*self._carried()} and self.fields[name] is not None:
            return self.allocation(name, self.fields[name])
        return "array" if name == "indices" else super().member(name, later)

    def build_lines(self, members: Sequence[str]) -> list[str]:
        views = [f"vars(call).update({name}={text})" for name, text in self._views().items()]
        return [*super().build_lines(members), *views, *self._fill_lines(), *self._scaled_lines()]

    def _expired_keys(self) -> str | None:
        """Returns an expression for the number of a request's first keys whose pages have expired."""
        call, size = self.call, self.call.page_size
        if self._placement.get("paging", {}).get("expired") and call.window_left >= 0 and not call.top_left:
            return f"(kv_len - max(q_len, 1) - {call.window_left}) // {size} * {size}"
        return None

    def _scaled_lines(self) -> list[str]:
        """Copies the slots that are in use from the harness's cache, whose other memory may be unmapped."""
        if "scaled" not in self._compute:
            return []
        call, slot = self.call, compile(self._slot(), "slot", "eval")
        lines, slots = [], []
        for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens, strict=True)):
            first = max(eval(self._expired_keys() or "0", {"q_len": q_len, "kv_len": kv_len}), 0)
            slots += [eval(slot, {"call": call, "b": b, "p": p, "h": None}) for p in range(first, kv_len)]
        for name in (one for one in _CACHE if one[0] in self._halves() and self.fields[one] and slots):
            cache, own = ScaledCache(call, self._compute, name[0]), set(slots)
            if call.page_size:
                own = {(page, at, h) for page, one, h in own for at in cache.slots_of(one, "scale" in name)}
            axes = [[*axis] if axis[0] is not None else None for axis in zip(*sorted(own), strict=True)]
            values = getattr(call, name)[tuple(axis or slice(None) for axis in axes)]
            index = ", ".join(literal(axis) if axis else ":" for axis in axes)
            lines.append(f"call.{name}[{index}] = {array_text(values, self.fields[name].dtype)}")
        return lines

    def _fill_lines(self) -> list[str]:
        compute, requests = self._compute, self._compute["requests"]
        is_scaled = "scaled" in compute
        dtypes = {name: self.fields["q" if is_scaled else name].dtype for name in "qkv"}
        columns = rows(compute, self._spec.get("values", {}), dtypes)
        # A request's path lists the positions whose values its last tokens have, in place of their own.
        paths = [dict(enumerate(r.get("path", []), r["kv_len"] - len(r.get("path", [])))) for r in requests]
        position = "paths[b].get(p, p)" if any(paths) else "p"
        row = {
            name: re.sub(r"\bp\b", position, f'array({columns[name]}, "{dtypes[name]}")') for name in "qkv"
        }
        sequences = literal([one.get("sequence", b) for b, one in enumerate(requests)])
        heads = compute["heads"] | ({"kv": 1} if compute.get("broadcast_kv") else {})
        lines = [
            "start = 0",
            *[f"paths = {paths}"] * any(paths),
            f"requests = list(zip({sequences}, call.q_lens, call.kv_lens))",
            "for b, (sequence, q_len, kv_len) in enumerate(requests):",
        ]
        if "q" not in self._carried():
            lines += [
                f"    for i, h in product(range(q_len), range({heads['q']})):",
                "        s, p = sequence, kv_len - q_len + i",
                f"        call.q[{self._row('i', 'start')}] = {row['q']}",
            ]
        if not is_scaled:
            lines += self._key_lines(row, position, heads["kv"])
        told_apart = ["requests = list(zip(requests, map(str, paths)))"] * any(paths)
        gap = self._placement.get("unused_rows")
        return [*lines, "    start += q_len" + (f" + {gap}" if gap else ""), *told_apart]

    def _key_lines(self, row: dict[str, str], position: str, heads: int) -> list[str]:
        lines = [f"    for p, h in product(range(kv_len), range({heads})):"]
        if expired := self._expired_keys():
            lines += [f"        if p < {expired}:", "            continue  # This key's page has expired."]
        prefixes = [one.get("prefix", {}) for one in self._compute["requests"]]
        owners, lengths = (literal([one.get(key, 0) for one in prefixes]) for key in ("sequence", "len"))
        shared = f"{owners}[b] if {position} < {lengths}[b] else " if any(prefixes) else ""
        lines.append(f"        s = {shared}sequence")
        for name in self._halves():
            target, new, grouped = self._key(name, "start")
            if f"{name}_new" in self._carried():
                target = f"if p < kv_len - q_len:\n            {target}"
            elif self.call.k_new is not None:
                target = f"({new} if p >= kv_len - q_len else {target})[:]"
            lines.append(f"        {target} = {row[name]}{grouped}")
        return lines

    def run_lines(self, *before_run: str) -> list[str]:
        if glue := self.subject.no_glue:
            # If this fails, then so does the call itself, which the script will show.
            with contextlib.suppress(Exception):
                glue.settle_window(self.fields, self.request["on_gpu"])
            passed = [
                f"    {name + '=' if name else ''}{text}," for name, text in glue.expressions(self.call)
            ]
            signs = [_EITHER_INFINITY] * (self.call.lse is not None)
            libraries = libraries_in(", ".join(text for _, text in glue.expressions(self.call)))
            imports = [f"import {module} as {name}" for name, module in libraries.items() if name != module]
            fits = [_KEEP_OUT] * glue.writes_out
            if results := glue.family.results:
                self._define(results)
                # This function stands among the definitions, where `needs` does not see what it reads.
                self.subject_source += inspect.getsource(results)
                fits.append(f"result = {results.__name__}(result, call)")
            fits += [_RESHAPE] * glue.reshapes_out
            return [*imports, f"result = subject{glue.suffix}(", *passed, ")", *fits, DELIVER, *signs]
        steps = []
        if hasattr(self.subject.thing, "setup"):
            steps.append(self.data_class(Capacities, list(dataclasses.asdict(self._capacities))))
            size = f"steps.setup({self._capacities}) or 0"
            steps.append(f'vars(call).update(workspace=tensor([{size}], "int8", -1))')
        return super().run_lines(*steps, *["steps.plan(call)"] * hasattr(self.subject.thing, "plan"))

    def _for_each_new_key(self, lines_for: Callable[[str], list[str]]) -> list[str]:
        """`lines_for` gets the name of K or V."""
        return [
            "for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens)):",
            f"    for p, h in product(range(kv_len - q_len, kv_len), range({self._compute['heads']['kv']})):",
            *("        " + line for name in self._halves() for line in lines_for(name)),
        ]

    def blank_lines(self, name: str) -> list[str]:
        def blank(half: str) -> list[str]:
            if "scaled" not in self._compute:
                return [f"call.{half}[{self._slot()}] = 0"]
            return [f"{one} = 0" for one in ScaledCache(self.call, self._compute, half).places(self._slot())]

        appends = name in _CACHE and self.call.k_new is not None
        return self._for_each_new_key(blank) if appends else super().blank_lines(name)

    def _define(self, function: Any) -> None:
        imports, sources = with_needs(function)
        self.definitions += [one for one in ("\n".join(imports), *sources) if one not in self.definitions]

    def _written_row_lines(self, name: str) -> list[str]:
        slot, new, _ = self._key(name, self._first_row())
        if "scaled" in self._compute:
            self._define(check_quantised)
            return ScaledCache(self.call, self._compute, name).check_lines(self._slot(), new)
        if name == "v" or "rotary" not in self._compute:
            return [f'assert ({slot} == {new}).all(), f"key {{p}} of request {{b}} is not in its slot"']
        self._define(check_rotated)
        position = self._padded_position()
        return [
            f"tables = call.rotary_cos[{position}], call.rotary_sin[{position}]",
            f"rows = [one.reshape(-1).tolist() for one in ({slot}, {new}, *tables)]",
            f'check_rotated(*rows, {self.call.rotary_interleaved}, "{self.fields["k"].dtype}")',
        ]

    def check(self, fault: str) -> Check:
        if fault == "wrong-cache":
            return Check(self._for_each_new_key(self._written_row_lines))
        if fault == "wrong-lse" and "expected" not in self.request:
            names = filter(self.fields.get, ("lse", "max_logits"))
            return Check([line for name in names for line in written_check(name).after])
        if self.request["fault"] != "bits-differ":
            return super().check(fault)
        # Every call of the case compares each of its requests with the same one in an earlier call.
        name, packed = "lse" if self.request["detail"].startswith("lse") else "out", self._form == "thd"
        first = self._first_row()
        own = f"{first} : {first} + call.q_lens[b]" if packed else ": call.q_lens[b]"
        index = "b, " * (not packed) + ":, " * (name == "lse" or self._form == "bhsd") + own
        same = 'assert (rows == earlier.setdefault(request, rows)).all(), f"the bits of {request} differ"'
        return Check([f"for b, request in enumerate(requests):\n    rows = call.{name}[{index}]\n    {same}"])
