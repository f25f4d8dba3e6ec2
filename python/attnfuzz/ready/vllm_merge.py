"""vLLM's Triton kernel that merges two partial results."""

from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

import attnfuzz
from attnfuzz._worker.untested import adapts


# The kernel assumes that a token's heads are contiguous, and that both parts have the same strides.
@attnfuzz.merger(
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"multiple_of": 1, "max": 512},
    features=["lse", "plus_infinity", "fp32_partials"],
    without=["strides"],
)
@adapts(lambda: [merge_attn_states])
def in_triton(merge: attnfuzz.Merge) -> None:
    """The kernel that merge_attn_states chooses where its CUDA kernel does not apply."""
    merge_attn_states(merge.out, merge.a, merge.a_lse, merge.b, merge.b_lse, output_lse=merge.lse)
