"""The public kernels that the bundled attention kernels are timed against."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from calls import SOFTCAP, TEMPERATURE_LEN, Call, Run, starts
from torch.nn.attention import SDPBackend, sdpa_kernel


def flash_attention_3(call: Call) -> Run:
    """Runs vLLM's build on the same pages. Its schedule is made beforehand, as in vLLM."""
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    batch = call.batch
    common = {
        "cu_seqlens_q": starts(batch.q_lens).cuda(),
        "max_seqlen_q": max(batch.q_lens),
        "max_seqlen_k": max(batch.kv_lens),
        "causal": True,
    }
    schedule = get_scheduler_metadata(
        batch_size=len(batch.q_lens),
        num_heads_q=batch.q_heads,
        num_heads_kv=batch.kv_heads,
        headdim=batch.head_size,
        cache_seqlens=call.seqused_k,
        page_size=batch.page_size,
        **common,
    )
    return partial(
        flash_attn_varlen_func,
        call.q,
        call.k_pages,
        call.v_pages,
        seqused_k=call.seqused_k,
        block_table=call.table,
        scheduler_metadata=schedule,
        fa_version=3,
        **common,
    )


def flash_mla(call: Call) -> Run:
    """Runs vLLM's build on the same pages. It makes its schedule in the first call, which is not timed."""
    from vllm.third_party.flashmla.flash_mla_interface import flash_mla_with_kvcache, get_mla_metadata

    schedule, _ = get_mla_metadata()
    q = call.q.unflatten(0, (len(call.batch.q_lens), -1))
    cache = (call.k_pages, call.table, call.seqused_k)
    return lambda: flash_mla_with_kvcache(q, *cache, call.batch.v_size, schedule, causal=True)[0].flatten(
        0, 1
    )


def _dense(call: Call) -> list[torch.Tensor]:
    requests = len(call.batch.q_lens)
    return [one.unflatten(0, (requests, -1)).transpose(1, 2) for one in (call.q, call.k, call.v)]


def sdpa(backend: SDPBackend, call: Call) -> Run:
    """PyTorch's causal mask is aligned top-left, so this suits only whole prompts and single decodes."""
    q, k, v = _dense(call)

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            out = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=q.shape[2] == k.shape[2], enable_gqa=True
            )
        return out.transpose(1, 2).flatten(0, 1)

    return run


def flex(call: Call) -> Run:
    """Runs with all three options. Temperatures come from a table, which is quicker than logarithms."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v = _dense(call)
    length = q.shape[2]
    positions = torch.arange(length, device="cuda").clamp(min=TEMPERATURE_LEN)
    gains = SOFTCAP * positions.log2() / torch.tensor(TEMPERATURE_LEN).log2()
    slopes = call.slopes

    def scored(score: Any, request: Any, head: Any, row: Any, key: Any) -> Any:
        return torch.tanh(score * (1 / SOFTCAP)) * gains[row] - slopes[head] * (row - key)

    mask = create_block_mask(lambda request, head, row, key: key <= row, None, None, length, length)
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return lambda: compiled(q, k, v, scored, mask, enable_gqa=True).transpose(1, 2).flatten(0, 1)


PEERS: dict[str, Callable[[Call], Run]] = {
    "FA-3": flash_attention_3,
    "FlashMLA": flash_mla,
    "cuDNN": partial(sdpa, SDPBackend.CUDNN_ATTENTION),
    "FA-2": partial(sdpa, SDPBackend.FLASH_ATTENTION),
    "FlexAttention": flex,
}
