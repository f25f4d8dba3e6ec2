"""vLLM's Triton cache writer and attention, over INT8 or FP8 with a scale for each token and head."""

import torch
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
    triton_reshape_and_cache_flash_per_token_head_quant as write_to_cache,
)
from vllm.v1.attention.ops.triton_unified_attention import unified_attention
from vllm.v1.kv_cache_interface import KVQuantMode

import attnfuzz
from attnfuzz._worker.untested import adapts
from attnfuzz.ready.vllm_triton import FEATURES, SERVING, launch


@attnfuzz.subject(
    **SERVING,
    features=[*FEATURES, "append"],
    always=["causal", "scaled_kv"],
    scaled_formats=["int8", "int8_inline", "fp8", "fp8_inline"],
    cache_layouts=["PSHD", "PHSD", "P2SHD", "P2HSD", "PSH2D", "PHS2D"],
)
@adapts(lambda: [unified_attention])
def per_token_head(call: attnfuzz.Call) -> None:
    """The engine keeps each scale after its head's codes, and passes views of both."""
    size, is_int8 = call.q.shape[-1], str(call.scaled_format).startswith("int8")
    mode = KVQuantMode.INT8_PER_TOKEN_HEAD if is_int8 else KVQuantMode.FP8_PER_TOKEN_HEAD
    k, v = (
        rows[..., :size].view(torch.int8 if is_int8 else torch.float8_e4m3fn) for rows in (call.k, call.v)
    )
    k_scale, v_scale = (
        (rows[..., size:].view(torch.float32) if scales is None else scales)[..., 0]
        for rows, scales in ((call.k, call.k_scale), (call.v, call.v_scale))
    )
    if call.k_new is not None:
        write_to_cache(call.k_new, call.v_new, k, v, k_scale, v_scale, call.token_table("new")[1], mode)
    launch(call, k=k, v=v, kv_quant_mode=mode, k_scale_cache=k_scale, v_scale_cache=v_scale)
