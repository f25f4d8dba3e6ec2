"""vLLM's Triton attention."""

from typing import Any

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

import attnfuzz
from attnfuzz._worker.untested import adapts

SERVING: dict[str, Any] = {
    "dtypes": ["fp16", "bf16"],
    "head_dims": [32, 64, 80, 96, 128, 192, 256],
    "page_sizes": {"multiple_of": 16},
    "lengths": ["q_within_kv", "some_request"],
    "without": ["packed", "rows_without_keys", "empty_batch"],
    "max_splits": 16,
}
FEATURES = ["paged", "window", "scale", "softcap", "sinks", "gqa", "splits"]


def launch(call: attnfuzz.Call, **changes: Any) -> None:
    """With a split count, a batch of decodes takes the kernel that cuts the keys into 16 segments."""
    rows, heads, columns = call.q.shape
    arguments = dict(
        q=call.q,
        k=call.k,
        v=call.v,
        out=call.out,
        cu_seqlens_q=call.cu_seqlens_q,
        max_seqlen_q=call.max_seqlen_q,
        seqused_k=call.seqused_k,
        max_seqlen_k=call.max_seqlen_k,
        softmax_scale=call.scale,
        causal=True,
        window_size=(call.window_left, 0) if call.window_left >= 0 else (-1, -1),
        block_table=call.block_table,
        softcap=call.softcap,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        alibi_slopes=call.alibi_slopes,
        sinks=call.sinks,
    )
    if call.num_splits:
        partial = torch.full(
            (rows + len(call.q_lens), heads, 16, 1 << (columns - 1).bit_length()),
            float("nan"),
            device=call.q.device,
        )
        arguments.update(
            seq_threshold_3D=len(partial),
            num_par_softmax_segments=16,
            softmax_segm_output=partial,
            softmax_segm_max=partial[..., 0].clone(),
            softmax_segm_expsum=partial[..., 0].clone(),
        )
    unified_attention(**arguments | changes)


@attnfuzz.subject(**SERVING, features=[*FEATURES, "alibi"], always=["causal"])
@adapts(lambda: [unified_attention])
def unified(call: attnfuzz.Call) -> None:
    """unified_attention, with and without splitting the keys into segments."""
    launch(call)


# The kernel joins two masks with `and`, of which Triton's interpreter keeps only the second.
@attnfuzz.subject(**SERVING, features=[*FEATURES, "tree"], always=["causal"], device="cuda")
@adapts(lambda: [unified_attention])
def tree(call: attnfuzz.Call) -> None:
    """unified_attention with draft trees. Its qq_bias holds one tree, so each request is launched alone."""
    if call.mask is None or call.block_table is None:
        return launch(call)
    start = 0
    for b, (rows, keys) in enumerate(zip(call.q_lens, call.kv_lens, strict=True)):
        if rows == 0:
            continue
        # The kernel reads a whole block of bias rows without a mask, so the bias needs spare rows.
        bias = torch.zeros(rows + 32, rows, device=call.q.device)
        bias[:rows].masked_fill_(~call.mask[b, 0, :rows, keys - rows : keys], float("-inf"))
        launch(
            call,
            q=call.q[start : start + rows],
            out=call.out[start : start + rows],
            cu_seqlens_q=call.indices([0, rows]),
            seqused_k=call.indices([keys]),
            block_table=call.block_table[b:],
            qq_bias=bias,
        )
        start += rows
