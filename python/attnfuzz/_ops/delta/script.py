"""Writes the calls of a script that shows a fault of the delta rule."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnfuzz import _core
from attnfuzz._arrays import VIEW_AS
from attnfuzz._repro import checks
from attnfuzz._repro.calls import CallWriter
from attnfuzz._repro.tensors import array_text

_UNPACK = "out, state, *_ = (*result, None, None) if isinstance(result, (tuple, list)) else (result, None)"
_DELIVER = """def deliver(got, target, name, *other_types):
    assert tuple(getattr(got, "shape", ())) == tuple(target.shape), f"{name} is missing or of another shape"
    kind, right = (str(x.dtype).rpartition(".")[2] for x in (got, target))
    assert kind in (right, *other_types), f"{name} is {kind}, not {right}"
    target[...] = got"""
# The harness gives these slots states of their own, whether or not a sequence names them.
_LIVE_SLOTS = 4


class DeltaWriter(CallWriter):
    def visit(self, step: str, fields: dict[str, Any]) -> None:
        calls = json.loads(self.request["case"])["delta"]
        self._described = calls[min(len(self.blocks), len(calls) - 1)]
        self.filler = self._described.get("values", {}).get("filler", "loud")
        super().visit(step, fields)

    def _is_pooled(self) -> bool:
        return self.call.state_indices is not None

    def is_output(self, name: str) -> bool:
        return name == "out" or (name == "final_state" and not self._is_pooled())

    def needs(self, code: str) -> tuple[list[str], list[str]]:
        members = super().needs(code)[0]
        if self.subject.no_glue:
            members = [name for name in members if f"call.{name}" in code or name == "final_state"]
        return members, []

    def build_lines(self, members: Sequence[str]) -> list[str]:
        if not self._is_pooled():
            return super().build_lines(members)
        pool = self.fields["final_state"]
        states = VIEW_AS["words"](pool)
        named = np.ravel(self.call.state_indices).tolist()
        slots = sorted({slot for slot in (*range(min(_LIVE_SLOTS, len(states))), *named) if slot >= 0})
        fill = [f"pool[{slot}] = {array_text(states[slot], pool.dtype)}" for slot in slots]
        return [f"pool = {self.allocation('final_state', pool)}", *fill, *super().build_lines(members)]

    def member(self, name: str, later: list[str]) -> str:
        is_pool = self._is_pooled() and name in ("initial_state", "final_state")
        return "pool" if is_pool else super().member(name, later)

    def write(self) -> list[str]:
        self.definitions.append(_DELIVER)
        return super().write()

    def run_lines(self, *before_run: str) -> list[str]:
        glue = self.subject.no_glue
        start = "subject()" if isinstance(self.subject.thing, type) else "subject"
        function = f"{start}.run" if hasattr(self.subject.thing, "run") else start
        lines = [f"result = {function}(call)"]
        if glue:
            lines = [f"result = {function}(", *(f"    {one}," for one in glue.arguments(self.call)), ")"]
        deliveries = {"out": 'deliver(out, call.out, "out")'}
        if self.call.final_state is not None and not self._is_pooled():
            deliveries["state"] = 'deliver(state, call.final_state, "final_state", "float32")'
        # A function of a Delta may write its results in place, and return nothing.
        guarded = (
            text if glue else f"if {name} is not None:\n    {text}" for name, text in deliveries.items()
        )
        return [*lines, _UNPACK, *guarded]

    def check(self, fault: str) -> checks.Check:
        expected = self.request.get("expected", {})
        if fault and expected.get("tensor") == "final_state" and self.call.v_first:
            # The index is for a state as [K, V].
            view = "final_state.swapaxes(2, 3)"
            tensor: _core.Tensor = self.fields["final_state"]
            return checks.value_check(expected | {"tensor": view}, {view: tensor})
        if fault == "wrong-state" and not expected:
            return checks.written_check("final_state")
        # `deliver` already checks a result's shape and type.
        return checks.Check() if fault == "error" else super().check(fault)

    def blank_lines(self, name: str) -> list[str]:
        if name != "final_state" or not self._is_pooled():
            return super().blank_lines(name)
        has_drafts = self._described["pool"].get("drafts", 0) > 0
        rows = (one["slots"][: one["len"] if has_drafts else 1] for one in self._described["sequences"])
        written = sorted(slot for row in rows for slot in row if slot >= 0)
        return [f"call.final_state[{written}] = 0"] * bool(written)
