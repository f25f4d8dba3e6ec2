"""Extends the short script of a forward call with dO, autograd, and an assertion on a gradient."""

import re
from collections.abc import Iterator
from typing import Any

from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.plain_reference import PlainReference, limit_for
from attnfuzz._ops.attention.short_script import ShortWriter, is_simple, literal_of, scripts_by, stored_shape
from attnfuzz._ops.backward.script import passes_of
from attnfuzz._repro.calls import Script
from attnfuzz._repro.library_call import LibraryCall, NotWritable


class _PlainGradient(PlainReference):
    """Differentiates the plain reference with respect to fp64 copies of one request's Q, K and V."""

    def operand_lines(self) -> list[str]:
        parts = ", ".join([self.rows_of("q"), self.keys_of("k"), self.keys_of("v")])
        operands = f"inputs[0], *(x{self.repeat()} for x in inputs[1:])" if self.repeat() else "inputs"
        return [
            f"inputs = [x.detach().double().requires_grad_() for x in ({parts})]",
            f"Q, K, V = {operands}",
        ]

    def gradient_lines(self, name: str) -> list[str]:
        leaf = f"inputs[{'qkv'.index(name[1])}]"
        return [
            *self.lines(),
            f"(expected_{name},) = torch.autograd.grad(expected, {leaf}, {self.rows_of('dout')}.double())",
        ]

    def gradient_tolerance(self, name: str, names: dict[str, Any], arithmetic: list[str]) -> float:
        dout = eval(self.rows_of("dout"), names)[None]
        exact = self.exact(names["inputs"], names, arithmetic, dout=dout)
        return limit_for(names[f"expected_{name}"], getattr(exact, name)[0], getattr(exact, f"{name}_bound"))


class _TrainingWriter(ShortWriter):
    """Writes the forward pass with inputs that want gradients, since a library may then take another path."""

    def preparation(self) -> list[str]:
        leaves = [
            "q",
            "k",
            "v",
            *["sinks"] * bool(self.fields["sinks"]),
            *["mask"] * bool(self.fields["dmask"]),
        ]
        return [f"{', '.join(leaves)} = (x.requires_grad_() for x in ({', '.join(leaves)}))"]


class _GradientWriter(_TrainingWriter):
    def runs_forward(self) -> bool:
        return True

    def kinds_of_values(self) -> Iterator[dict[str, str]]:
        dout = self.fields["dout"]
        plain = f"torch.randn({stored_shape(dout)})"
        gain = passes_of(self.request)[0].get("dout", {}).get("gain", 1)
        for index, values in enumerate(super().kinds_of_values()):
            is_literal = values["q"].startswith("torch.tensor")
            scaled = f"({gain!r} * {plain})" if index > 0 and gain != 1 else plain
            yield values | {"dout": literal_of(dout) if is_literal else scaled}

    def ending(self, made: LibraryCall, call: Call, arguments: str, names: dict[str, Any]) -> list[str]:
        output = self.output_text(made, call, arguments)
        lines = [f"dq, dk, dv = torch.autograd.grad({output}, (q, k, v), dout)"]
        if self.request["fault"] != "wrong-gradient":
            return lines + ["torch.cuda.synchronize()"] * self.request["on_gpu"]
        wrong = re.match(r"(d[QKV]), (?:request (\d+))?", self.request["detail"])
        if wrong is None:
            raise NotWritable
        name = wrong[1].lower()
        plain = _PlainGradient(call, self.form, int(wrong[2] or 0))
        exec("\n".join(plain.gradient_lines(name)), names)
        limit = plain.gradient_tolerance(name, names, self.arithmetic())
        got = plain.rows_of(name) if name == "dq" else plain.keys_of(name)
        return [*lines, "", *plain.gradient_lines(name), *self.assertion(got, f"expected_{name}", limit)]


def short_scripts(subject: Any, request: dict[str, Any]) -> list[Script]:
    """The subject is a forward function, whose gradients come from autograd."""
    passes = passes_of(request)
    case = passes[0]
    in_forward = request["fault"] in ("wrong-output", "excess-error") or request["detail"].startswith("run:")
    if not is_simple(subject, request, [one["call"] for one in passes], "wrong-gradient") or (
        case.get("with_dlse") and not in_forward
    ):
        return []

    def writer_for(fields: dict[str, Any]) -> ShortWriter | None:
        if (fields["dout"] is None) != in_forward:
            return None
        if in_forward:
            return _TrainingWriter(subject, request, fields, case["call"])
        # The harness offers a backward kernel the log-sum-exp, which autograd does not ask for.
        return _GradientWriter(subject, request, fields | {"lse": None}, case["call"])

    return scripts_by(writer_for, request)
