"""vLLM's Triton attention."""

import torch
from vllm.v1.attention.ops.triton_unified_attention import unified_attention

import attnfuzz


@attnfuzz.subject(
    dtypes=["fp16", "bf16"],
    head_dims=[32, 64, 80, 96, 128, 192, 256],
    page_sizes={"multiple_of": 16},
    features=["paged", "window", "scale", "softcap", "alibi", "sinks", "gqa", "splits"],
    always=["causal"],
    lengths=["q_within_kv", "some_request"],
    without=["packed", "rows_without_keys", "empty_batch"],
    max_splits=16,
)
def unified(call: attnfuzz.Call) -> None:
    """With a split count, a batch of decodes takes the kernel that cuts the keys into 16 segments."""
    rows, heads, columns = call.q.shape
    scratch = {}
    if call.num_splits:
        partial = torch.full(
            (rows + len(call.q_lens), heads, 16, 1 << (columns - 1).bit_length()),
            float("nan"),
            device=call.q.device,
        )
        scratch = {
            "seq_threshold_3D": len(partial),
            "num_par_softmax_segments": 16,
            "softmax_segm_output": partial,
            "softmax_segm_max": partial[..., 0].clone(),
            "softmax_segm_expsum": partial[..., 0].clone(),
        }
    unified_attention(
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
        **scratch,
    )
