"""PyTorch's FlexAttention with a BlockMask that is made from lists of blocks."""

import torch
from torch.nn.attention.flex_attention import BlockMask, flex_attention

import attnfuzz


@attnfuzz.subject(
    layout="bhsd",
    dtypes=["fp16", "bf16"],
    head_dims=[64, 128],
    features=["gqa"],
    always=["block_lists", "topk_length_per_row"],
    list_blocks=[[128, 128]],
    without=["empty_requests", "far_offsets"],
    cases_per_configuration=32,
    device="cuda",
)
def flex(call: attnfuzz.Call) -> None:
    """Every head has the same lists. Entries past a count name real blocks, which must not be read."""
    assert call.key_lists is not None and call.topk_length is not None
    # PyTorch takes the width of the lists for the number of blocks, so it must not be smaller.
    spare = max(-(-call.k.shape[2] // call.block_keys) - call.key_lists.shape[-1], 0)
    blocks = BlockMask.from_kv_blocks(
        call.topk_length[:, None],
        torch.nn.functional.pad(call.key_lists, (0, spare))[:, None],
        BLOCK_SIZE=(call.block_rows, call.block_keys),
        seq_lengths=(call.q.shape[2], call.k.shape[2]),
        compute_q_blocks=False,
    )
    # The eager version ignores the lists, so a graph break must be an error.
    compiled = torch.compile(flex_attention, dynamic=True, fullgraph=True)
    call.out[...] = compiled(call.q, call.k, call.v, block_mask=blocks, enable_gqa=True)
