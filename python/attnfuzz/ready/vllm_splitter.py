"""vLLM's split of a batch that is already in order."""

from itertools import accumulate
from types import SimpleNamespace

import torch
from vllm.v1.attention.backends.utils import split_decodes_and_prefills

import attnfuzz
from attnfuzz._worker.untested import adapts


# vLLM reorders a batch in its model runners and not in this function, and its micro-batches need a device.
@attnfuzz.planner(without=["reorder", "micro_batches"])
@adapts(lambda: [split_decodes_and_prefills])
def split(batch: attnfuzz.Batch) -> tuple[int, int, int, int]:
    """split_decodes_and_prefills, on the parts of CommonAttentionMetadata that it reads."""
    if not batch.scheduled:
        # vLLM never calls this function on an empty batch.
        return 0, 0, 0, 0
    metadata = SimpleNamespace(
        num_reqs=len(batch.scheduled),
        num_actual_tokens=sum(batch.scheduled) + batch.padding_tokens,
        max_query_len=max(batch.scheduled, default=0),
        query_start_loc_cpu=torch.tensor([0, *accumulate(batch.scheduled)], dtype=torch.int32),
        # A padding entry is not a request, so it is never prefilling.
        is_prefilling=(torch.tensor(batch.computed) < torch.tensor(batch.prompt))
        & (torch.tensor(batch.scheduled) > 0),
    )
    decodes, prefills, decode_tokens, prefill_tokens = split_decodes_and_prefills(
        metadata,
        decode_threshold=batch.threshold,
        require_uniform=batch.uniform,
        treat_short_extends_as_decodes=batch.short_extends_as_decodes,
    )
    return decodes, prefills, decode_tokens, prefill_tokens
