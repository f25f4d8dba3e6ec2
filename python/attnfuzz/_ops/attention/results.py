"""Reads the results of signatures that return more than the output and the log-sum-exp. Scripts copy these
functions, so they use nothing else of attnfuzz."""

from typing import Any


def sparse_prefill_results(parts: list[Any], call: Any) -> list[Any]:
    """FlashMLA returns the output, max_logits and the log-sum-exp, and the last two are [tokens, heads].
    SGLang's Triton kernel returns only the output."""
    if len(parts) != 3:
        if call.max_logits is not None:
            raise NotImplementedError("returned no max_logits")
        return parts[:1]
    out, max_logits, lse = parts
    if call.max_logits is not None:
        call.max_logits.copy_(max_logits.T)
    return [out, lse.T]
