"""What a script needs for attention alone: Q, K and V from formulas, caches, steps and no-glue arguments."""

import contextlib
import dataclasses
import inspect
import json
import re
from collections.abc import Sequence
from typing import Any

from attnfuzz import _core
from attnfuzz._ops.attention.call import Call, Capacities
from attnfuzz._ops.attention.no_glue import libraries_in
from attnfuzz._ops.attention.script_values import NOISE, rows
from attnfuzz._ops.attention.views import raw_cache
from attnfuzz._repro.calls import DELIVER, CallWriter
from attnfuzz._repro.checks import Check
from attnfuzz._repro.tensors import literal

_FROM_FORMULAS = ("q", "k", "v", "k_new", "v_new")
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

    def _key(self, name: str, start: str) -> tuple[str, str, str]:
        """Returns a key's slot in K or V, its row in the new keys, and what reshapes a row to fit a slot."""
        size = self.call.page_size
        slot = (
            f"call.pages[b][p // {size}], p % {size}, h" if size else self._row("p", "sum(call.kv_lens[:b])")
        )
        grouped = f".reshape(-1, {self.call.k.shape[4]})" if name == "k" and self.call.k.ndim == 5 else ""
        new = f"call.{name}_new[{self._row('p - kv_len + q_len', start)}]{grouped}"
        return f"call.{name}[{slot}]", new, grouped

    def _views(self) -> dict[str, str]:
        """Returns the members that share memory, in an order in which they can be made."""

        def view(name: str, of: str, base: _core.Tensor) -> str:
            tensor = self.fields[name]
            offset = (tensor.address - base.address) // tensor.itemsize
            return f"view({of}, {tensor.shape}, {tensor.strides}" + (f", {offset})" if offset else ")")

        if raw := raw_cache(self.fields):
            cache = f"({', '.join(map(self.allocation, 'kv', raw))},)"
            k, v = view("k", "call.cache[0]", raw[0]), view("v", "call.cache[-1]", raw[-1])
            return {"cache": cache, "k": k, "v": v}
        return {"v": view("v", "call.k", self.fields["k"])} if self._compute.get("v_in_k") else {}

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
        used |= {name for name in (*_FROM_FORMULAS, "lse") if self.fields[name] is not None}
        return [name for name in members if name in used or (name == "pages" and paged)], methods

    def member(self, name: str, later: list[str]) -> str:
        if name == "workspace" or name in self._views():
            return "None"
        if name in _FROM_FORMULAS and self.fields[name] is not None:
            return self.allocation(name, self.fields[name])
        return "array" if name == "indices" else super().member(name, later)

    def build_lines(self, members: Sequence[str]) -> list[str]:
        views = [f"vars(call).update({name}={text})" for name, text in self._views().items()]
        return [*super().build_lines(members), *views, *self._fill_lines()]

    def _fill_lines(self) -> list[str]:
        call, compute, requests = self.call, self._compute, self._compute["requests"]
        dtypes = {name: self.fields[name].dtype for name in "qkv"}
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
            f"    for i, h in product(range(q_len), range({heads['q']})):",
            "        s, p = sequence, kv_len - q_len + i",
            f"        call.q[{self._row('i', 'start')}] = {row['q']}",
            f"    for p, h in product(range(kv_len), range({heads['kv']})):",
        ]
        if self._placement.get("paging", {}).get("expired") and call.window_left >= 0 and not call.top_left:
            size = call.page_size
            lines.append(f"        if p < (kv_len - max(q_len, 1) - {call.window_left}) // {size} * {size}:")
            lines.append("            continue  # This key's page has expired.")
        prefixes = [one.get("prefix", {}) for one in requests]
        owners, lengths = (literal([one.get(key, 0) for one in prefixes]) for key in ("sequence", "len"))
        shared = f"{owners}[b] if {position} < {lengths}[b] else " if any(prefixes) else ""
        lines.append(f"        s = {shared}sequence")
        for name in "k" if compute.get("v_in_k") else "kv":
            slot, new, grouped = self._key(name, "start")
            target = slot if call.k_new is None else f"({new} if p >= kv_len - q_len else {slot})[:]"
            lines.append(f"        {target} = {row[name]}{grouped}")
        told_apart = ["requests = list(zip(requests, map(str, paths)))"] * any(paths)
        gap = self._placement.get("unused_rows")
        return [*lines, "    start += q_len" + (f" + {gap}" if gap else ""), *told_apart]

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
            fits = [_KEEP_OUT] * glue.writes_out + [_RESHAPE] * glue.reshapes_out
            return [*imports, f"result = subject{glue.suffix}(", *passed, ")", *fits, DELIVER, *signs]
        steps = []
        if hasattr(self.subject.thing, "setup"):
            steps.append(self.data_class(Capacities, list(dataclasses.asdict(self._capacities))))
            size = f"steps.setup({self._capacities}) or 0"
            steps.append(f'vars(call).update(workspace=tensor([{size}], "int8", -1))')
        return super().run_lines(*steps, *["steps.plan(call)"] * hasattr(self.subject.thing, "plan"))

    def _for_each_new_key(self, statement: str) -> list[str]:
        """In `statement`, {0} stands for the key's slot and {1} for its new value."""
        return [
            "for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens)):",
            f"    for p, h in product(range(kv_len - q_len, kv_len), range({self._compute['heads']['kv']})):",
            *("        " + statement.format(*self._key(name, self._first_row())) for name in "kv"),
        ]

    def blank_lines(self, name: str) -> list[str]:
        appends = name in ("k", "v") and self.call.k_new is not None
        return self._for_each_new_key("{0} = 0") if appends else super().blank_lines(name)

    def check(self, fault: str) -> Check:
        if fault == "wrong-cache":
            in_place = 'assert ({0} == {1}).all(), f"key {{p}} of request {{b}} is not in its slot"'
            return Check(self._for_each_new_key(in_place))
        if self.request["fault"] != "bits-differ":
            return super().check(fault)
        # Every call of the case compares each of its requests with the same one in an earlier call.
        name, packed = "lse" if self.request["detail"].startswith("lse") else "out", self._form == "thd"
        first = self._first_row()
        own = f"{first} : {first} + call.q_lens[b]" if packed else ": call.q_lens[b]"
        index = "b, " * (not packed) + ":, " * (name == "lse" or self._form == "bhsd") + own
        same = 'assert (rows == earlier.setdefault(request, rows)).all(), f"the bits of {request} differ"'
        return Check([f"for b, request in enumerate(requests):\n    rows = call.{name}[{index}]\n    {same}"])
