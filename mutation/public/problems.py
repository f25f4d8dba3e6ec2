"""Runs a kernel on the `Call` of a declared subject."""

from dataclasses import replace

from reference import Kernel, Problem, Ragged, Result, attend, attend_ragged, descaled

import attnfuzz

HALVES = ["fp16", "bf16"]


def _problem(call: attnfuzz.Call) -> Problem:
    return Problem(
        call.q,
        call.k,
        call.v,
        call.scale,
        causal=call.causal,
        top_left=call.top_left,
        left=call.window_left,
        right=call.window_right,
        softcap=call.softcap,
        mask=call.mask,
        slopes=call.alibi_slopes,
        sinks=call.sinks,
    )


def store(call: attnfuzz.Call, result: Result) -> None:
    """Writes the output, and the log-sum-exp if the call wants it."""
    call.out.copy_(result[0])
    if call.lse is not None:
        call.lse.copy_(result[1])


def run_bhsd(call: attnfuzz.Call, kernel: Kernel = attend) -> None:
    """Answers a call whose tensors are [requests, heads, tokens, size]."""
    keys = call.max_seqlen_k
    problem = replace(
        _problem(call),
        q=descaled(call.q, call.q_descale),
        k=descaled(call.k[:, :, :keys], call.k_descale),
        v=descaled(call.v[:, :, :keys], call.v_descale),
        mask=None if call.mask is None else call.mask[..., :keys],
    )
    store(call, kernel(problem))


def run_bshd(call: attnfuzz.Call, kernel: Kernel = attend) -> None:
    """Answers a call whose tensors are [requests, tokens, heads, size]."""
    q, k, v, out = (tensor.transpose(1, 2) for tensor in (call.q, call.k, call.v, call.out))
    run_bhsd(replace(call, q=q, k=k, v=v, out=out), kernel)


def compute_packed(call: attnfuzz.Call, kernel: Kernel = attend) -> Result:
    """Returns the result of a call with packed rows, and does not store it."""
    descales = (call.q_descale, call.k_descale, call.v_descale)
    return attend_ragged(
        Ragged(_problem(call), call.q_lens, call.kv_lens, call.block_table, descales), kernel
    )


def run_packed(call: attnfuzz.Call, kernel: Kernel = attend) -> None:
    """Answers a call with packed rows, whose keys are packed or paged."""
    store(call, compute_packed(call, kernel))
