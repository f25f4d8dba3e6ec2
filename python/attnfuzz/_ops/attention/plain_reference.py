"""Writes the few lines of plain PyTorch with which a short script computes one request's right output."""

import math
from typing import Any

import torch
from numpy.typing import NDArray

from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.attention.reference import Reference, reference
from attnfuzz._repro.library_call import NotWritable


def _part(name: str, form: str, b: int, start: int, length: int) -> str:
    """Selects one request of a tensor, with the axes [heads, tokens, size]."""
    if form == "thd":
        return f"{name}[{start}:{start + length}].transpose(0, 1)"
    return f"{name}[{b}, :, :{length}]" if form == "bhsd" else f"{name}[{b}, :{length}].transpose(0, 1)"


def limit_for(expected: torch.Tensor, exact: NDArray[Any], bound: NDArray[Any]) -> float:
    """Returns the widest of the bounds, once the oracle's values have confirmed `expected`."""
    widest = float(bound.max(initial=0))
    if not (0 < widest < math.inf and (abs(expected.detach().cpu().numpy() - exact) <= 1e-3 * widest).all()):
        raise NotWritable
    return float(f"{widest * 1.06:.2g}")


class PlainReference:
    def __init__(self, call: Call, form: str, request: int) -> None:
        if call.temperature_len > 0 or call.chunk > 0:
            raise NotWritable
        self._call, self._form, self._b = call, form, request
        self._rows, self._keys = call.q_lens[request], call.kv_lens[request]

    def rows_of(self, name: str) -> str:
        return _part(name, self._form, self._b, int(self._call.cu_seqlens_q[self._b]), self._rows)

    def keys_of(self, name: str) -> str:
        call = self._call
        if not call.page_size:
            return _part(name, self._form, self._b, int(call.cu_seqlens_k[self._b]), self._keys)
        pages = f"{name}[block_table[{self._b}, :{len(call.pages[self._b])}]]"
        grouped = ".flatten(2)" * (getattr(call, name).ndim == 5)
        return f"{pages}.flatten(0, 1)[:{self._keys}]{grouped}.transpose(0, 1)"

    def _of_request(self, name: str, axes: int) -> str:
        array = getattr(self._call, name)
        return f"{name}[{min(self._b, len(array) - 1)}]" if array.ndim > axes else name

    def _score_lines(self) -> list[str]:
        call = self._call
        lines = [f"scores = Q @ K.mT * {call.scale!r}"]
        if call.softcap:
            lines.append(f"scores = {call.softcap!r} * (scores / {call.softcap!r}).tanh()")
        right = 0 if call.causal else call.window_right
        hidden = [f"(ahead > {right})"] * (right >= 0) + [f"(ahead < -{call.window_left})"] * (
            call.window_left >= 0
        )
        if hidden or call.alibi_slopes is not None:
            first = 0 if call.top_left else self._keys - self._rows
            rows = f"torch.arange({first}, {first + self._rows}, device=device)"
            lines.append(f"ahead = torch.arange({self._keys}, device=device) - {rows}[:, None]")
        if call.alibi_slopes is not None:
            lines.append(
                f"scores -= {self._of_request('alibi_slopes', 1)}.double()[:, None, None] * ahead.abs()"
            )
        if call.mask is not None:
            mask = f"{self._of_request('mask', 3)}[..., :{self._rows}, :{self._keys}]"
            if call.mask.dtype == torch.bool:
                hidden.append(f"~{mask}")
            else:
                lines.append(f"scores += {mask}")
        return lines + [f"scores = scores.masked_fill({' | '.join(hidden)}, -torch.inf)"] * bool(hidden)

    def repeat(self) -> str:
        """Returns the text that gives K or V a head for each query head."""
        call = self._call
        axis = 1 if self._form == "bhsd" else -2
        group: int = call.q.shape[axis] // call.k.shape[2 if call.page_size else axis]
        return f".repeat_interleave({group}, 0)" * (group > 1)

    def operand_lines(self) -> list[str]:
        return [
            f"Q = {self.rows_of('q')}.double()",
            *(f"{name.upper()} = {self.keys_of(name)}.double(){self.repeat()}" for name in "kv"),
        ]

    def lines(self) -> list[str]:
        """After them, `expected` has the axes of `rows_of`."""
        call = self._call
        weights = "scores.softmax(-1)"
        if call.sinks is not None:
            sinks = f"sinks.double()[:, None, None].expand(-1, {self._rows}, 1)"
            weights = f"torch.cat([scores, {sinks}], -1).softmax(-1)[..., :-1]"
        return [*self.operand_lines(), *self._score_lines(), f"expected = {weights}.nan_to_num() @ V"]

    def exact(
        self, operands: list[Any], names: dict[str, Any], arithmetic: list[str], **more: Any
    ) -> Reference:
        """Runs the oracle on the request's Q, K and V, which are [heads, tokens, size]."""
        call = self._call
        options: dict[str, Any] = {"is_causal" if call.top_left else "causal": call.causal}
        options |= {"window_left": call.window_left, "window_right": call.window_right, "sinks": call.sinks}
        if call.top_left:
            options = {**options, "alignment": "top_left"}
        if call.alibi_slopes is not None:
            options["alibi_slopes"] = eval(self._of_request("alibi_slopes", 1), names)
        if call.mask is not None:
            options["attn_mask"] = eval(
                f"{self._of_request('mask', 3)}[..., :{self._rows}, :{self._keys}]", names
            )
        q, k, v = (one.to(call.q.dtype)[None] for one in operands)
        options |= {"scale": call.scale, "softcap": call.softcap, "arithmetic": arithmetic, **more}
        return reference(q, k, v, layout="bhsd", **options)

    def tolerance(self, names: dict[str, Any], arithmetic: list[str]) -> float:
        exact = self.exact([names[name] for name in "QKV"], names, arithmetic)
        return limit_for(names["expected"], exact.out[0], exact.bound)
