"""`assert_attention` and `reference`, on tensors in hand."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch_kernels as kernels
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as sdpa

import attnfuzz
from attnfuzz._program import native_program


def normal(*shapes, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_pytorch_passes_with_its_own_keywords(dtype):
    q, k, v, bias = normal((2, 4, 9, 32), (2, 2, 33, 32), (2, 2, 33, 32), (9, 33), dtype=dtype)
    for options in ({"is_causal": True}, {"attn_mask": bias}, {"attn_mask": bias > 0, "scale": 0.3}):
        tally = attnfuzz.assert_attention(
            sdpa(q, k, v, enable_gqa=True, **options), q, k, v, enable_gqa=True, **options
        )
        assert tally.judged > 0.99 * q.numel() and 0 < tally.worst_ratio <= 1


def test_a_wrong_alignment_is_named():
    q, k, v = normal((1, 2, 9, 32), (1, 2, 33, 32), (1, 2, 33, 32))
    with pytest.raises(AssertionError, match=r"(?s)outside their bounds.*cause +.*top-left"):
        attnfuzz.assert_attention(sdpa(q, k, v, is_causal=True), q, k, v, causal=True, layout="bhsd")


def test_a_paged_batch_with_every_option_passes_and_one_wrong_element_does_not():
    q, k, v = normal((12, 4, 32), (6, 8, 2, 32), (6, 8, 2, 32))
    options = {
        "cu_seqlens_q": ints([0, 1, 1, 12]),
        "cu_seqlens_k": ints([0, 9, 12, 32]),
        "max_seqlen_q": 11,
        "max_seqlen_k": 20,
        "block_table": ints([[5, 1, -1], [0, -1, -1], [4, 2, 3]]),
        "causal": True,
        "window_size": (7, -1),
        "softcap": 2.0,
        "alibi_slopes": torch.rand(3, 4),
        "sinks": torch.rand(4),
        "xai_temperature_len": 4,
    }
    out, lse, _ = kernels.flash_attn_varlen_func(q, k, v, return_attn_probs=True, **options)
    attnfuzz.assert_attention(out, q, k, v, lse=lse, **options)
    right = attnfuzz.reference(q, k, v, **options)
    assert (abs(out.double().numpy() - right.out) <= right.bound).all()
    assert (abs(lse.numpy() - right.lse) <= right.lse_bound).all()
    out[5, 2, 7] += 0.1
    with pytest.raises(AssertionError, match="request 2, row 4, head 2, column 7"):
        attnfuzz.assert_attention(out, q, k, v, **options)


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_the_reference_has_the_shape_of_the_output_and_the_value_of_fp64(layout):
    tensors = normal((2, 3, 5, 16), (2, 3, 7, 16), (2, 3, 7, 24), dtype=torch.float16)
    exact = sdpa(*(x.double() for x in tensors))
    swap = (lambda x: x.transpose(1, 2)) if layout == "bshd" else (lambda x: x)
    right = attnfuzz.reference(*(swap(x).numpy() for x in tensors), layout=layout)
    np.testing.assert_allclose(right.out, swap(exact), rtol=1e-6, atol=1e-9)
    assert right.lse.shape == (2, 3, 5) and right.bound.shape == right.out.shape


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"layout": None}, ValueError, 'give layout="bshd" or layout="bhsd"'),
        ({"atol": 1e-2}, TypeError, "no tolerance"),
        ({"casual": True}, TypeError, "unknown keyword casual"),
        ({"causal": True, "is_causal": True}, TypeError, "not both"),
        ({"causal": True, "is_causal": False}, ValueError, 'causal is "True" but is_causal is "False"$'),
        ({"scale": 0.125, "softmax_scale": 9.0}, ValueError, "but softmax_scale is"),
        ({"dropout_p": 0.1}, ValueError, "dropout_p, which the oracle does not model.*leave out dropout_p"),
        ({"xai_temperature_len": 1}, ValueError, "^xai_temperature_len must be 2 or more"),
        ({"softcap": -30.0}, ValueError, "softcap must be positive"),
        ({"softcap": float("nan")}, ValueError, "softcap must be a number"),
        ({"window_size": 4}, ValueError, "give window_left=4 if"),
        ({"window_size": (-1, -1, 0)}, ValueError, "must be a pair"),
        ({"window_size": (8, -2)}, ValueError, "an offset in FlashAttention-4"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.bool)}, ValueError, "does not broadcast"),
        ({"attn_mask": torch.ones(4, 5, dtype=torch.bool)}, ValueError, "does not broadcast"),
        ({"attn_mask": object()}, ValueError, "cannot be read as a tensor"),
        ({"block_table": ints([[7]]), "cache_seqlens": 2}, ValueError, "block_table has 7"),
    ],
)
def test_unclear_arguments_are_named(options, error, words):
    (q,) = normal((1, 4, 4, 16))
    with pytest.raises(error, match=words):
        attnfuzz.assert_attention(q, q, q, q, **{"layout": "bhsd", **options})


@pytest.mark.parametrize(
    ("kv_type", "options", "words"),
    [
        (torch.uint8, {}, 'give kv_dtype="e4m3" or kv_dtype="e5m2"'),
        (torch.float8_e4m3fnuz, {}, "k is stored as e4m3fnuz"),
        (torch.float16, {"k_descale": 2}, "k is not FP8"),
        (torch.float8_e5m2, {"v_descale": 0}, "a descale must be from"),
        (torch.float8_e5m2, {"v_descale": torch.rand(3)}, "one for each KV head"),
        (torch.float8_e5m2, {"out_dtype": "e5m2"}, "out_dtype must be"),
        (torch.float16, {"custom_mask": torch.ones(5, dtype=torch.bool)}, "takes 16 elements"),
    ],
)
def test_unclear_storage_is_named(kv_type, options, words):
    q = torch.ones(4, 2, 16).half()
    with pytest.raises(ValueError, match=words):
        attnfuzz.reference(q, q.to(kv_type), q.to(kv_type), **options)


def test_nothing_judged_is_no_pass():
    (q,) = normal((4, 1, 16))
    with pytest.raises(attnfuzz.NoVerdict, match="could not be judged"):
        attnfuzz.assert_attention(q, q, q, q * float("inf"))
    with pytest.raises(attnfuzz.NoVerdict, match="no row to judge"):
        attnfuzz.assert_attention(q, q, q, q, cu_seqlens_q=[0, 0], cu_seqlens_k=[0, 0])


def test_a_pass_states_its_scope_and_takes_keywords_that_change_nothing():
    q, k, v = normal((2, 4, 16, 32), (1, 4, 20, 32), (1, 4, 20, 32))
    harmless = {"num_splits": 1, "deterministic": True, "page_table": None, "anything": None, "layer": 3}
    tally = attnfuzz.assert_attention(sdpa(q, k, v), q, k, v, **harmless)
    judged, not_judged, _ = tally
    assert judged + not_judged == q.numel()
    assert tally.scope["tested"]["longest_kv"] == 20
    assert "[B, H, S, D] (layout=)" in tally.report.text


def test_a_librarys_keywords_settle_a_layout_with_more_heads_than_tokens():
    q, k, v = normal(*[(1, 16, 2, 32)] * 3)
    attnfuzz.assert_attention(sdpa(q, k, v, is_causal=True), q, k, v, is_causal=True)
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.assert_attention(sdpa(q, k, v, is_causal=True) * 1.1, q, k, v, is_causal=True)


def test_is_causal_on_packed_tensors_is_blamed_by_neither_reader(command):
    q, k, v = (x.half() for x in normal((3, 2, 32), (9, 2, 32), (9, 2, 32)))
    lengths = {"cu_seqlens_q": torch.tensor([0, 3]), "cu_seqlens_k": torch.tensor([0, 9])}
    for top_left in (True, False):
        out = torch.tensor(attnfuzz.reference(q, k, v, causal=True, top_left=top_left, **lengths).out).half()
        torch.save({"q": q, "k": k, "v": v, "out": out, "is_causal": True, **lengths}, "call.pt")
        assert command("judge", "call.pt").returncode == (2 if top_left else 0)
        if top_left:
            attnfuzz.assert_attention(out, q, k, v, is_causal=True, **lengths)
        else:
            with pytest.raises(attnfuzz.NoVerdict, match="as in SGLang"):
                attnfuzz.assert_attention(out, q, k, v, is_causal=True, **lengths)


def test_a_doubtful_layout_is_asked_for_and_never_guessed():
    q, k, v = normal(*[(1, 16, 2, 32)] * 3)
    with pytest.raises(attnfuzz.NoVerdict, match='layout="bshd" or layout="bhsd"'):
        attnfuzz.assert_attention(sdpa(q, k, v), q, k, v)
    for options in ({}, {"is_causal": True}):
        with pytest.raises(ValueError, match='layout="bshd" or layout="bhsd"'):
            attnfuzz.reference(q, k, v, **options)
    q, k, v = normal(*[(4, 16, 32)] * 3)
    out = sdpa(q, k, v, is_causal=True)
    with pytest.raises(ValueError, match='layout="htd"'):
        attnfuzz.assert_attention(out, q, k, v, is_causal=True)
    attnfuzz.assert_attention(out, q, k, v, is_causal=True, layout="htd")
    right = attnfuzz.reference(q, k, v, is_causal=True, layout="htd")
    assert (abs(out.double().numpy() - right.out) <= right.bound).all()


def test_pytorchs_keywords_settle_square_shapes_and_cross_attention():
    for rows, keys in ((4, 4), (32, 16)):
        q, k, v = normal((1, 4, rows, 16), (1, 4, keys, 16), (1, 4, keys, 16))
        attnfuzz.assert_attention(sdpa(q, k, v, is_causal=True), q, k, v, is_causal=True)
        assert attnfuzz.reference(q, k, v, is_causal=True).lse.shape == (1, 4, rows)


def test_pytorchs_causal_masks_are_understood():
    q, k, v = normal((1, 2, 8, 32), (1, 2, 16, 32), (1, 2, 16, 32))
    masks = causal_lower_right(8, 16), causal_upper_left(8, 16)
    for mask, other in (masks, masks[::-1]):
        attnfuzz.assert_attention(sdpa(q, k, v, attn_mask=mask), q, k, v, attn_mask=mask)
        with pytest.raises(attnfuzz.Failed):
            attnfuzz.assert_attention(sdpa(q, k, v, attn_mask=other), q, k, v, attn_mask=mask)


def test_a_packed_batch_takes_a_mask_for_each_request():
    q, k, v, bias = normal((5, 2, 16), (9, 2, 16), (9, 2, 16), (2, 1, 3, 5))
    rows, keys = [0, 2, 5], [0, 5, 9]
    parts = []
    for b in range(2):
        own = (
            x[starts[b] : starts[b + 1]].transpose(0, 1) for x, starts in ((q, rows), (k, keys), (v, keys))
        )
        parts.append(sdpa(*own, attn_mask=bias[b, :, : 2 + b, : 5 - b]).transpose(0, 1))
    lengths = {"cu_seqlens_q": rows, "cu_seqlens_k": keys}
    attnfuzz.assert_attention(torch.cat(parts), q, k, v, attn_mask=bias, **lengths)
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.assert_attention(torch.cat(parts), q, k, v, attn_mask=bias.flip(0), **lengths)


def test_python_and_the_command_agree(tmp_path):
    q, k, v = normal((1, 2, 4, 32), (1, 2, 32, 32), (1, 2, 32, 32))
    plain = {"q": q, "k": k, "v": v, "out": sdpa(q, k, v)}
    wide = {name: plain[name].float() for name in "qkv"}
    windowed = sdpa(q, k, v, attn_mask=torch.ones(4, 32, dtype=torch.bool).triu(20))
    lse = (q.double() @ k.double().mT / 32**0.5).logsumexp(-1)
    with torch.autocast("cpu", torch.bfloat16):
        cast = {**wide, "q": wide["q"] * 1.001, "out": sdpa(wide["q"] * 1.001, wide["k"], wide["v"])}
    calls = {
        "window": ("pass", {**plain, "out": windowed, "window_size": (8, -1), "is_causal": False}),
        "narrow-lse": ("pass", {**plain, "lse": lse.bfloat16()}),
        "widened": ("pass", {name: x.float() for name, x in plain.items()}),
        "wrong-lse": ("fail", {**plain, "lse": lse.float() + 1}),
        "wrong-type": ("fail", {**plain, "out_dtype": torch.float32}),
        "autocast": ("no-verdict", cast),
        "fits-bf16": ("no-verdict", {**wide, "out": sdpa(*wide.values()) * 1.001}),
    }
    for name, (_, call) in calls.items():
        torch.save(call, tmp_path / f"{name}.pt")
    ran = subprocess.run([native_program(), "judge", tmp_path, "--json"], capture_output=True, check=False)
    by_command = {Path(one["subject"]).stem: one["status"] for one in json.loads(ran.stdout)["subjects"]}
    for name, (expected, call) in calls.items():
        try:
            attnfuzz.assert_attention(**call)
            status = "pass"
        except attnfuzz.Failed:
            status = "fail"
        except attnfuzz.NoVerdict:
            status = "no-verdict"
        assert status == by_command[name] == expected, name
