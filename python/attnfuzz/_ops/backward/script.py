"""What a script needs for a backward case, besides what it needs for its forward call."""

import json
import textwrap
from collections.abc import Sequence
from typing import Any

from attnfuzz._ops.attention.script import AttentionWriter
from attnfuzz._ops.backward.passes import GRADIENTS, autograd_pass, uses_autograd
from attnfuzz._repro.calls import DELIVER
from attnfuzz._repro.checks import Check, written_check
from attnfuzz._repro.source import with_needs

_FORWARD_FAULTS = ("wrong-output", "wrong-lse", "excess-error")
_DELIVER_GRADIENTS = """for got, target in zip(result or [], [{}]):
    if got is not None:
        target[...] = got"""


def passes_of(request: dict[str, Any]) -> list[dict[str, Any]]:
    passes = json.loads(request["case"])["backward"]
    return passes if isinstance(passes, list) else [passes]


class BackwardWriter(AttentionWriter):
    """For each pass, the harness shows a subject that has a forward pass two calls. The script has only the
    backward one, unless it is the forward one that failed."""

    def specs(self) -> list[dict[str, Any]]:
        return [one["call"] for one in passes_of(self.request)[len(self.blocks) :]]

    def visit(self, step: str, fields: dict[str, Any]) -> None:
        is_last = len(self.blocks) == self.request["call"]
        in_forward = self.request["fault"] in _FORWARD_FAULTS or self.request["detail"].startswith("run:")
        is_wanted = step == "plan" and (fields["dout"] is None) == (in_forward and is_last)
        if len(self.blocks) <= self.request["call"] and (step == "setup" or is_wanted):
            super().visit(step, fields)
            self.definitions[:] = dict.fromkeys(self.definitions)

    def _gradients(self) -> list[str]:
        return [name for name in GRADIENTS if self.fields[name] is not None]

    def _listed(self) -> str:
        return ", ".join(f"call.{name}" for name in self._gradients())

    def needs(self, code: str) -> tuple[list[str], list[str]]:
        read_by_autograd = "call.dout call.dlse call.dmask call.sinks call.lse"
        return super().needs(f"{code} {read_by_autograd}")

    def is_output(self, name: str) -> bool:
        is_given = self.fields["dout"] is not None and not uses_autograd(self.contract)
        return name in GRADIENTS or (super().is_output(name) and not is_given)

    def run_lines(self, *before_run: str) -> list[str]:
        is_backward = self.fields["dout"] is not None
        lines = super().run_lines(*before_run)
        wrapper = autograd_pass(self.subject.arrays, is_backward) if uses_autograd(self.contract) else None
        # What follows the call itself delivers the forward pass's results.
        end = lines.index(DELIVER) if DELIVER in lines else len(lines)
        calling, delivering = lines[:end], lines[end:]
        if wrapper is not None:
            imports, sources = with_needs(wrapper)
            self.definitions += ["\n".join(imports), *sources]
            body = textwrap.indent("\n".join([*calling, "return result"]), "    ")
            calling = [f"def forward(call):\n{body}\n\n", f"result = {wrapper.__name__}(forward, call)"]
        if is_backward:
            delivering = [_DELIVER_GRADIENTS.format(self._listed())]
        lines = [*calling, *delivering]
        return self._repeated(lines) if self.request["fault"] == "bits-differ" else lines

    def _repeated(self, lines: Sequence[str]) -> list[str]:
        compare = [
            f"got = repr([one.tolist() for one in ({self._listed()})])",
            'assert got == earlier.setdefault("gradients", got), "the gradients differ between two runs"',
        ]
        return ["for _ in range(100):", textwrap.indent("\n".join([*lines, *compare]), "    ")]

    def check(self, fault: str) -> Check:
        if fault == "bits-differ":
            return Check()
        if fault == "wrong-gradient" and "expected" not in self.request:
            return Check([line for name in self._gradients() for line in written_check(name).after])
        return super().check(fault)
