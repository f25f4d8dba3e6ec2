"""Writes the part of a script that builds each call, runs the subject on it and checks the result."""

import dataclasses
import inspect
import json
import re
import textwrap
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from attnfuzz import _core
from attnfuzz._arrays import FORMATS, is_contiguous
from attnfuzz._repro import checks
from attnfuzz._repro.source import source_of
from attnfuzz._repro.tensors import contents, filled, helpers, literal, misalignment
from attnfuzz._subject import declaration_of

DELIVER = """result = result if isinstance(result, (tuple, list)) else [result]
for got, target in zip(result, [call.out, *(getattr(call, x, None) for x in ("lse", "max_logits"))]):
    if got is not None and target is not None:
        assert tuple(getattr(got, "shape", ())) == tuple(target.shape), "a result is of another shape"
        kind, right = (str(x.dtype).rpartition(".")[2] for x in (got, target))
        assert kind == right or (target is not call.out and kind == "float64"), f"got {kind}, not {right}"
        target[...] = got"""
_OUTPUTS = {"wrong-output": "out", "wrong-lse": "lse"}


class Script(NamedTuple):
    """A script without its heading."""

    imports: list[str]
    body: str
    uses_subject: bool = False
    """Whether it needs the subject itself, under the last part of its name."""


class CallWriter:
    """This is enough for any operation over named tensors. A subclass adds what is particular to one."""

    filler = "loud"
    members_by_buffer: ClassVar[dict[str, str]] = {}
    """The members whose buffers have another name in a finding."""

    def __init__(self, subject: Any, request: dict[str, Any], subject_source: str) -> None:
        self.subject, self.request, self.subject_source = subject, request, subject_source
        self.contract = json.loads(request["contract"])
        self.definitions: list[str] = []
        self.blocks: list[str] = []
        named = re.search(r"buffer of (\w+)", request["detail"])
        buffer = named[1] if named and request["fault"] in ("changed-input", "stray-write") else ""
        self._changed = self.members_by_buffer.get(buffer, buffer)
        self._last_class = ""

    def write(self) -> list[str]:
        """Returns the definitions, and then a block for each call up to the one that fails."""
        _core.rehearse(self.request["case"], self.request["contract"], self.visit)
        return [*self.definitions, *helpers(self.subject.arrays, "".join(self.blocks)), *self.blocks]

    def visit(self, step: str, fields: dict[str, Any]) -> None:
        if len(self.blocks) > self.request["call"]:
            return
        self.fields, self.call = fields, self.subject.argument(fields, "words")
        check = self.check(self.request["fault"] if len(self.blocks) == self.request["call"] else "")
        wait = ["torch.cuda.synchronize()"] * (self.request["on_gpu"] and self.subject.arrays == "torch")
        use = "\n".join([*check.before, *self.run_lines(), *wait, *check.after])
        members, methods = self.needs(use + self.subject_source)
        definition = self.data_class(type(self.call), members, methods)
        head = [] if definition == self._last_class else [definition, ""]
        self._last_class = definition
        self.blocks.append("\n".join([*head, *self.build_lines(members), "", use]))

    def needs(self, code: str) -> tuple[list[str], list[str]]:
        """Returns the names of the argument's members, and of its methods, that the script must define."""
        return [field.name for field in dataclasses.fields(self.call)], []

    def data_class(self, kind: type, members: Sequence[str], methods: Sequence[str] = ()) -> str:
        """Defines a class like one of attnfuzz's, or imports it if the subject's file needs attnfuzz."""
        name = kind.__name__
        if not self.subject.is_adapted and declaration_of(self.subject.thing):
            return f"from attnfuzz import {name}"
        made = f'make_dataclass("{name}", [(name, object, None) for name in "{" ".join(members)}".split()])'
        body = textwrap.indent("\n\n".join(source_of(getattr(kind, one)) for one in methods), "    ")
        return f"class {name}({made}):\n{body}" if methods else f"{name} = {made}"

    def build_lines(self, members: Sequence[str]) -> list[str]:
        later: list[str] = []
        lines = [f"    {name}={self.member(name, later)}," for name in members]
        return [f"call = {type(self.call).__name__}(", *lines, ")", *later]

    def is_output(self, name: str) -> bool:
        return name in _OUTPUTS.values()

    def filler_of(self, name: str, tensor: _core.Tensor) -> object:
        return FORMATS[tensor.dtype].fillers[self.filler] if tensor.dtype in FORMATS else 0

    def allocation(self, name: str, tensor: _core.Tensor) -> str:
        """An output starts as NaN, and an input as the filler of its unused memory."""
        fill = self.filler_of(name, tensor)
        if self.is_output(name):
            fill = 0 if self.contract.get("zeroed_output") else "nan"
        return filled(tensor, fill, margin=256 if name == self._changed else 0)

    def member(self, name: str, later: list[str]) -> str:
        """Returns a member's expression. If statements must follow it, they are added to `later`."""
        tensor = self.fields.get(name)
        if not isinstance(tensor, _core.Tensor):
            return literal(getattr(self.call, name))
        if not self.is_output(name):
            is_plain = is_contiguous(tensor) and (len(tensor.shape) == 1 or not misalignment(tensor))
            if is_plain and name != self._changed:
                return contents(tensor)
            stored = ", ".join(":" if stride else ":1" for stride in tensor.strides)
            later.append(f"call.{name}[{stored}] = {contents(tensor)}")
        return self.allocation(name, tensor)

    def run_lines(self, *before_run: str) -> list[str]:
        thing = self.subject.thing
        # A ready subject writes its outputs in place.
        deliver = [DELIVER] * (self.subject.has_tensors and not self.subject.is_ready)
        if not hasattr(thing, "run"):
            return ["result = subject(call)", *deliver]
        start = "steps = subject()" if inspect.isclass(thing) else "steps = subject"
        return [start, *before_run, "result = steps.run(call)", *deliver]

    def check(self, fault: str) -> checks.Check:
        """`fault` is empty for the calls before the one that fails."""
        if not fault:
            return checks.Check()
        if "expected" in self.request:
            return checks.value_check(self.request["expected"], self.fields)
        if fault in _OUTPUTS:
            return checks.written_check(_OUTPUTS[fault])
        if self._changed:
            return checks.memory_check(self._changed, self.blank_lines(self._changed))
        return checks.returned_check(self.request["detail"])

    def blank_lines(self, name: str) -> list[str]:
        """Zeroes the elements of a tensor that the subject is allowed to write."""
        return [f"call.{name}[...] = 0"] if self.is_output(name) else []
