"""Lines of a script that fail while the fault is there. A crash, a hang or a refusal needs none."""

from __future__ import annotations

import math
import re
import textwrap
from typing import Any, NamedTuple

import numpy as np

from attnfuzz._arrays import as_floats
from attnfuzz._call import Call
from attnfuzz._reference import reference
from attnfuzz._script_call import grouped_like_k, key_index, row_index

_PLACE = re.compile(r"(?:request (\d+), )?row (\d+), head (\d+)(?:, column (\d+))?:")
_EXCESS = re.compile(
    r"(?:request (\d+), )?row (\d+), head (\d+): .* is (?P<error>[^ ,]+),.* at most (?P<limit>[\d.e+-]+)"
)
_BYTES = {
    "torch": """def memory(x):
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()).clone()""",
    "numpy": """def memory(x):
    while getattr(x, "base", None) is not None:
        x = x.base
    return x.view("uint8").copy()""",
}


class Check(NamedTuple):
    helper: str = ""
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()


def _of_request(array: Any, form: str, lengths: list[int], request: int) -> Any:
    """[token, head, column]"""
    start = sum(lengths[:request])
    whole = (
        array[start:]
        if form == "thd"
        else array[request]
        if form == "bshd"
        else array[request].swapaxes(0, 1)
    )
    return whole[: lengths[request]]


def _expected(call: Call, form: str, contract: dict[str, Any], request: int) -> Any:
    q = _of_request(call.q, form, call.q_lens, request)
    kv_len = call.kv_lens[request]
    caches = []
    for cache, new in ((call.k, call.k_new), (call.v, call.v_new)):
        paged = call.block_table is not None
        keys = (
            cache[call.pages[request]].reshape(-1, cache.shape[2], math.prod(cache.shape[3:]))[:kv_len]
            if paged
            else _of_request(cache, form, call.kv_lens, request)
        )
        caches.append(
            keys
            if new is None
            else np.concatenate([keys[: kv_len - len(q)], _of_request(new, form, call.q_lens, request)])
        )
    mask = call.mask
    if mask is not None:
        whole = (len(call.q_lens), q.shape[1], call.max_seqlen_q, call.max_seqlen_k)
        mask = np.broadcast_to(mask, whole)[request, :, : len(q), :kv_len]
    slopes = call.alibi_slopes
    conventions = ("arithmetic", "keys_per_partial", "lse_base", "empty_lse", "alibi_shift")
    return reference(
        q,
        *caches,
        layout="thd",
        dtype="bf16" if q.dtype == np.uint16 else None,
        causal=call.causal,
        top_left=call.top_left,
        scale=None if call.default_scale else call.scale,
        window_size=(max(call.window_left, -1), max(call.window_right, -1)),
        softcap=call.softcap,
        xai_temperature_len=call.temperature_len,
        alibi_slopes=slopes[request] if slopes is not None and slopes.ndim == 2 else slopes,
        sinks=call.sinks,
        attn_mask=as_floats(mask) if mask is not None and mask.dtype == np.uint16 else mask,
        attention_chunk=call.chunk,
        q_descale=None if call.q_descale is None else call.q_descale[request],
        k_descale=None if call.k_descale is None else call.k_descale[request],
        v_descale=None if call.v_descale is None else call.v_descale[request],
        out_dtype={"float16": "fp16", "float32": "fp32"}.get(call.out.dtype.name, "bf16"),
        **{key: contract[key] for key in conventions if key in contract},
    )


def _value_check(call: Call, form: str, contract: dict[str, Any], fault: str, detail: str) -> Check:
    name = "lse" if fault == "wrong-lse" else "out"
    place = _PLACE.search(detail)
    if place is None:
        return Check(
            after=(f'assert (call.{name} == call.{name}).all(), "some of {name} was never written"',)
        )
    request, row, head, column = (int(part or 0) for part in place.groups())
    right = _expected(call, form, contract, request)
    start = sum(call.q_lens[:request])
    if name == "lse":
        index = f"{head}, {start + row}" if form == "thd" else f"{request}, {head}, {row}"
        exact, bound = right.lse[head, row], right.lse_bound[head, row]
    else:
        index = f"{row_index(form, request, row, head, start)}, {column}"
        exact, bound = right.out[row, head, column], right.bound[row, head, column]
    return Check(
        after=(
            "# The exact value, and the most that rounding could move it.",
            f"got, exact, bound = float(call.{name}[{index}]), {float(exact)!r}, {float(bound) * 1.001:.4g}",
            f"assert got == exact or abs(got - exact) <= bound, "
            f'f"{name}[{index}] is {{got}}, not {{exact}} +/- {{bound}}"',
        )
    )


def _row_check(call: Call, form: str, contract: dict[str, Any], detail: str) -> Check:
    """For a row that failed the statistical test."""
    found = _EXCESS.search(detail)
    assert found is not None
    request, row, head = (int(part or 0) for part in found.groups()[:3])
    # The report rounds both figures, and the script must still fail if they round to the same number.
    limit = min(float(found["limit"]), 0.99 * float(found["error"]))
    exact = ", ".join(f"{value:.9g}" for value in _expected(call, form, contract, request).out[row, head])
    index = row_index(form, request, row, head, sum(call.q_lens[:request]))
    return Check(
        after=(
            "# The row's exact values. Right rounding stays well below the limit on their RMS error.",
            "exact = [",
            *textwrap.wrap(exact, 100, initial_indent="    ", subsequent_indent="    "),
            "]",
            f"errors = [float(got) - value for got, value in zip(call.out[{index}], exact)]",
            "error = (sum(one * one for one in errors) / len(errors)) ** 0.5",
            f'assert error <= {limit:.4g}, f"out[{index}] has an RMS error of {{error}}, over {limit:.4g}"',
        )
    )


def _appended(call: Call, form: str, step: str) -> tuple[str, ...]:
    """A loop over the slots to append to, with `step` for K and for V."""
    slot = key_index(form, call.k.shape[1] if call.block_table is not None else None)
    new = row_index(form, "b", "p - kv_len + q_len", "h", "sum(call.q_lens[:b])")
    heads = call.k_new.shape[1 if form == "bhsd" else -2]  # type: ignore[union-attr]
    return (
        "for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens)):",
        f"    for p, h in product(range(kv_len - q_len, kv_len), range({heads})):",
        *(
            "        "
            + step.format(
                slot=f"call.{name}[{slot}]", new=f"call.{name}_new[{new}]{grouped_like_k(call, name)}"
            )
            for name in "kv"
        ),
    )


def _same_bits(form: str, name: str) -> Check:
    """For every call of the case: it compares each request with the same one in an earlier call."""
    rows = "sum(call.q_lens[:b]) : sum(call.q_lens[: b + 1])" if form == "thd" else ": call.q_lens[b]"
    heads_first = name == "lse" or form == "bhsd"
    index = ("" if form == "thd" else "b, ") + (":, " if heads_first else "") + rows
    return Check(
        "earlier = {}",
        after=(
            "for b, request in enumerate(requests):",
            f"    rows = call.{name}[{index}]",
            '    assert (rows == earlier.setdefault(request, rows)).all(), f"the bits of {request} differ"',
        ),
    )


def check_for(call: Call, form: str, contract: dict[str, Any], arrays: str, fault: str, detail: str) -> Check:
    if fault in ("wrong-output", "wrong-lse"):
        return _value_check(call, form, contract, fault, detail)
    if fault == "excess-error":
        return _row_check(call, form, contract, detail)
    if fault == "wrong-cache":
        return Check(
            after=_appended(
                call, form, 'assert ({slot} == {new}).all(), f"key {{p}} of request {{b}} is not in its slot"'
            )
        )
    if fault == "bits-differ":
        return _same_bits(form, "lse" if detail.startswith("lse") else "out")
    if returned := re.search(
        r"returned (nothing|an output|a \w+ for an output|no log-sum|a log-sum)", detail
    ):
        index, name = (1, "lse") if "log-sum" in returned.group(1) else (0, "out")
        shape = f'getattr([*result, None, None][{index}], "shape", None)'
        return Check(after=(f'assert {shape} == call.{name}.shape, "{name} is missing or of another shape"',))
    if fault not in ("changed-input", "stray-write"):
        return Check()
    named = re.search(r"buffer of (\w+)", detail)
    name = named.group(1) if named else "k"
    # What may change is overwritten on both sides of the call, so that only the rest can differ.
    blank: tuple[str, ...] = ()
    if fault == "stray-write":
        blank = (f"call.{name}[...] = 0",)
    elif name in "kv" and call.k_new is not None:
        blank = _appended(call, form, "{slot} = 0")
    return Check(
        _BYTES["torch" if arrays == "torch" else "numpy"],
        (*blank, f"before = memory(call.{name})"),
        (
            *blank,
            f'assert (memory(call.{name}) == before).all(), "the memory of {name} changed where it must not"',
        ),
    )
