"""Calls as models make them, with their usual names, masks and extra keys."""

import json

import pytest
import torch

import attnfuzz

sdpa = torch.nn.functional.scaled_dot_product_attention


def normal(batch, heads, rows, keys, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(batch, heads, n, 32).to(dtype) for n in (rows, keys, keys)]


@pytest.fixture
def judge(command):
    def run(*flags, **contents):
        torch.save(contents, "call.pt")
        result = json.loads(command("judge", "call.pt", "--json", "-j", 1, *flags).stdout)
        troubles = [part["trouble"] for part in (result, *result["subjects"])]
        return f"{result['status']}: {troubles}"

    return run


def test_a_kernel_that_swaps_heads_and_tokens_does_not_pass_on_a_short_prompt(judge):
    q, k, v = normal(2, 32, 16, 16)
    swapped = sdpa(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(1, 2)
    with pytest.raises(attnfuzz.NoVerdict, match="layout="):
        attnfuzz.assert_attention(swapped, q, k, v, is_causal=True)
    call = {"q": q, "k": k, "v": v, "is_causal": True, "enable_gqa": False}
    assert "--layout" in judge(out=swapped, **call)
    assert judge(out=sdpa(q, k, v, is_causal=True), **call).startswith("pass")


def test_a_wrong_second_output_is_not_hidden_by_a_right_one(judge):
    q, k, v = normal(1, 2, 16, 16)
    call = {"q": q, "k": k, "v": v, "out": sdpa(q, k, v)}
    assert judge(**call, out_triton=call["out"].clone(), out_ref=q * 0).startswith("pass")
    for name in ("out_triton", "actual"):
        assert f"--output out,{name}" in judge(**call, **{name: q * 0})


def test_a_models_options_are_not_taken_for_labels(judge):
    q, k, v = normal(1, 2, 1, 24)
    call = {"q": q, "k": k, "v": v, "out": sdpa(q, k, v)}
    options = {
        "query_pre_attn_scalar": 256,
        "attention_multiplier": 0.0625,
        "attention_type": "local",
        "p_drop": 0.1,
        "doc_ids": torch.arange(24) // 4,
        "cache_position": torch.tensor([0]),
    }
    for name, value in options.items():
        assert f"--ignore {name}" in judge(**call, **{name: value})
    harmless = {"padding_side": "left", "cache_position": torch.tensor([23]), "mask_token_id": 4}
    assert judge(**call, **harmless, use_sliding_window=False, sliding_window=4).startswith("pass")


def test_an_output_of_the_other_16_bit_type_must_be_stated():
    q, k, v = normal(1, 2, 8, 8, torch.float16)
    out = sdpa(q.float(), k.float(), v.float()).bfloat16()
    with pytest.raises(attnfuzz.NoVerdict, match="out_dtype"):
        attnfuzz.assert_attention(out, q, k, v, layout="bhsd")
    attnfuzz.assert_attention(out, q, k, v, layout="bhsd", out_dtype="bf16")


def test_a_right_output_under_a_second_reading_is_not_blamed():
    def asks(flag, out, tensors, **options):
        with pytest.raises(attnfuzz.NoVerdict, match=flag):
            attnfuzz.assert_attention(out, *tensors, layout="bhsd", **options)

    tensors = normal(2, 2, 12, 12)
    keep = torch.arange(12) >= torch.tensor([[0], [5]])
    unpadded = sdpa(*tensors, attn_mask=keep[:, None, None]) * keep[:, None, :, None]
    asks("masked_rows", unpadded, tensors, attention_mask=keep.long())
    padding = {"layout": "bhsd", "attention_mask": keep.long(), "masked_rows": "padding"}
    attnfuzz.assert_attention(unpadded, *tensors, **padding)
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.assert_attention(sdpa(*tensors), *tensors, **padding)

    near = (torch.arange(12)[:, None] - torch.arange(12)).abs() < 4
    asks("window_right", sdpa(*tensors, attn_mask=near), tensors, sliding_window=4)
    asks("mask_true", sdpa(*tensors, is_causal=True), tensors, bias=torch.ones(12, 12).tril())
    asks("four axes", sdpa(*tensors, attn_mask=near), tensors, attention_mask=near.expand(2, 12, 12))
    decode = normal(2, 4, 1, 40)
    asks("alignment", sdpa(*decode), decode, is_causal=True)
