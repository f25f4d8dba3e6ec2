"""`watch` on real models from the Hugging Face hub, and on attention that a model writes out itself."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers.models.llama import modeling_llama

import attnfuzz

NAME = "distilbert/distilgpt2"
PROMPTS = ["The quick brown fox jumps over the lazy dog and", "Hello"]


def pretrained(implementation, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        NAME, attn_implementation=implementation, dtype=dtype
    )


def generate(model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    return model.generate(**batch, max_new_tokens=3, min_new_tokens=3, do_sample=False, pad_token_id=0)


def tiny(kind, implementation, **more):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "vocab_size": 50,
        "head_dim": 16,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **more)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


@pytest.mark.filterwarnings("ignore:18 attention calls")
@pytest.mark.parametrize(
    ("implementation", "precision"),
    [("sdpa", "fp32"), ("sdpa", "autocast"), ("eager", "fp32"), ("eager", "bf16"), ("eager", "autocast")],
)
def test_a_healthy_model_passes_with_left_padding(implementation, precision):
    model = pretrained(implementation, torch.bfloat16 if precision == "bf16" else torch.float32)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        plain = generate(model)
        with attnfuzz.watch() as calls:
            assert torch.equal(generate(model), plain)
    assert [(one.layer, one.step) for one in calls] == [
        (f"transformer.h.{layer}.attn", step) for step in range(3) for layer in range(6)
    ]
    assert sum(one.status == "right" for one in calls) >= (18 if implementation == "sdpa" else 12), calls


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_fault_in_one_layer_is_named_and_can_be_saved(implementation, monkeypatch, command):
    def planted(right):
        def attention(module, q, k, v, mask, **options):
            if module.layer_idx == 4 and q.shape[2] == 1:
                k, v, mask = k[:, :, :-1], v[:, :, :-1], mask[..., :-1]
            return right(module, q, k, v, mask, **options)

        return attention

    gpt2, registry = (
        transformers.models.gpt2.modeling_gpt2,
        transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS,
    )
    monkeypatch.setattr(gpt2, "eager_attention_forward", planted(gpt2.eager_attention_forward))
    monkeypatch.setitem(registry._local_mapping, "sdpa", planted(registry["sdpa"]))
    model = pretrained(implementation)
    with (
        pytest.raises(
            attnfuzz.Failed, match="first wrong one is the call in layer transformer.h.4.attn at step 1"
        ),
        attnfuzz.watch() as calls,
    ):
        generate(model)
    assert {one.layer for one in calls if one.status == "wrong"} == {"transformer.h.4.attn"}
    calls.first_wrong.save("wrong.pt")
    calls[0].save("right.pt")
    assert [command("judge", name).returncode for name in ("wrong.pt", "right.pt")] == [1, 0]
    with pytest.raises(FileExistsError):
        calls[0].save("wrong.pt")
    with pytest.raises(ValueError, match="keep=True"):
        calls[1].save("other.pt")


@pytest.mark.parametrize(
    ("kind", "implementation", "more", "cache"),
    [
        ("llama", "sdpa", {}, "static"),
        ("mistral", "sdpa", {"sliding_window": 4}, None),
        ("gemma2", "eager", {"sliding_window": 4, "attn_logit_softcapping": 2.0}, None),
        ("gpt_oss", "eager", {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1}, None),
    ],
)
def test_groups_windows_caps_and_sinks(kind, implementation, more, cache):
    model = tiny(kind, implementation, **more)
    with attnfuzz.watch() as calls:
        model.generate(
            torch.arange(3, 12)[None], max_new_tokens=2, min_new_tokens=2, cache_implementation=cache
        )
    assert [one.status for one in calls] == ["right"] * 4, calls


def test_the_shapes_become_a_check_that_finds_what_the_prompt_did_not(monkeypatch):
    right = modeling_llama.eager_attention_forward

    def short_sighted(module, q, k, v, mask, **options):
        return right(
            module, q, k[:, :, :40], v[:, :, :40], None if mask is None else mask[..., :40], **options
        )

    monkeypatch.setattr(modeling_llama, "eager_attention_forward", short_sighted)
    with attnfuzz.watch() as calls:
        tiny("llama", "eager")(torch.arange(9)[None])
    with pytest.raises(attnfuzz.Failed, match="fails from 41 keys"):
        calls.check(cases=12, jobs=1)


def by_hand(q, k, v):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(16))
    scores = scores.masked_fill(torch.ones(9, 9).tril() == 0, -math.inf)
    return F.dropout(F.softmax(scores, dim=-1), 0.5, training=False) @ v


def with_einsum(q, k, v):
    scores = 5 * torch.tanh(torch.einsum("bqhd,bkhd->bhqk", q, k) / 20) + torch.arange(3.0)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def flexible(q, k, v):
    mask = create_block_mask(lambda b, h, i, j: i // 4 == j // 4, None, None, 9, 9, device="cpu")
    return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / (h + 1), mask)


def in_a_module(q, k, v):
    return torch.nn.MultiheadAttention(16, 2).eval()(q[0], k[0], v[0], need_weights=False)


def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    return F.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal
    ).transpose(1, 2)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    ("attend", "kind"),
    [
        (by_hand, "eager"),
        (with_einsum, "eager"),
        (flexible, "FlexAttention"),
        (in_a_module, "SDPA"),
        (lambda *tensors: flash_attn_func(*tensors, causal=True), "FlashAttention"),
    ],
)
def test_other_ways_to_attend(attend, kind):
    tensors = torch.randn(3, 2, 3, 9, 16)
    with attnfuzz.watch() as calls:
        attend(*tensors)
    assert [(one.kind, one.status) for one in calls] == [(kind, "right")]


def test_an_option_that_a_library_ignores_is_a_fault():
    with attnfuzz.watch(raises=False) as calls:
        flash_attn_func(*torch.randn(3, 2, 9, 3, 16), causal=True, window_size=(2, 0))
    assert calls.first_wrong.kind == "FlashAttention"


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (lambda q, k, v: q + k, "no attention call was seen"),
        (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=0.5), "dropout"),
        (lambda q, k, v: (q @ k.mT).relu().softmax(-1) @ v, "applies relu to the score"),
    ],
)
def test_it_does_not_pass_without_evidence(attend, reason):
    before = F.scaled_dot_product_attention
    with pytest.raises(attnfuzz.NoVerdict, match=reason), attnfuzz.watch():
        attend(*torch.randn(3, 2, 3, 9, 16))
    assert F.scaled_dot_product_attention is before


def test_it_warns_of_a_call_that_was_not_judged():
    q, k, v = torch.randn(3, 2, 3, 9, 16)
    with pytest.warns(match="not over the keys"), attnfuzz.watch():
        for axis in (-1, -1, -2):
            (q @ k.mT).softmax(axis) @ v
