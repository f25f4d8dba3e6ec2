"""vLLM's Triton kernel that merges two partial results."""

from vllm.v1.attention.ops.triton_merge_attn_states import merge_attn_states

import attnfuzz
from attnfuzz._untested import adapts


# It takes a token's stride to be that of all its heads, and the second part's strides to be the first's.
@attnfuzz.merger(
    dtypes=["fp16", "bf16", "fp32"],
    head_dims={"multiple_of": 1, "max": 512},
    features=["lse", "plus_infinity", "fp32_partials"],
    without=["strides"],
)
@adapts(lambda: [merge_attn_states])
def in_triton(merge: attnfuzz.Merge) -> None:
    """What merge_attn_states takes where its CUDA kernel does not apply."""
    merge_attn_states(merge.out, merge.a, merge.a_lse, merge.b, merge.b_lse, output_lse=merge.lse)
