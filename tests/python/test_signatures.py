"""How the names of a function's parameters are read. The kernels are in NumPy, so workers start at once."""

import json
from pathlib import Path

import numpy as np
import pytest

import attnfuzz
from attnfuzz._calling import Calling
from attnfuzz._ops.attention import families, recognise
from attnfuzz._ops.attention.no_glue import NoGlue
from attnfuzz._ops.attention.roles import Roles
from attnfuzz._ops.attention.skeleton import skeleton
from attnfuzz._signature import parameters_of
from attnfuzz._subject import Declaration

no_glue = attnfuzz.subject(
    arrays="numpy", dtypes=["fp16"], head_dims=[16], without=["far_offsets"], max_work=1 << 24
)
QUICK = {"cases": 40, "jobs": 1}


def dense(
    q, k, v, causal=False, left=-1, right=-1, cap=0.0, slopes=None, shift=None, chunk=0, top_left=False
):
    """Takes [B, S, H, D], and returns the output and the log-sum-exp. `shift` maps rows and positions to the
    number of slopes that the log-sum-exp is raised by."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = np.einsum("bihd,bjhd->bhij", q.astype(np.float64), k) / np.sqrt(q.shape[-1])
    scores = cap * np.tanh(scores / cap) if cap else scores
    row, key = np.arange(q.shape[1])[:, None], np.arange(k.shape[1])
    position = row + (0 if top_left else len(key) - len(row))
    if slopes is not None:
        scores += slopes[..., None, None] * ((shift(row, position) if shift else 0) - abs(position - key))
    right = 0 if causal else right
    hidden = (position - key > left) & (left >= 0) | (key - position > right) & (right >= 0)
    scores = np.where(hidden | (chunk and position // chunk != key // chunk) != 0, -np.inf, scores)
    top = scores.max(-1, keepdims=True, initial=-1e300)
    total = np.exp(scores - top).sum(-1, keepdims=True)
    with np.errstate(divide="ignore"):
        lse = (top + np.log(total))[..., 0]
    out = np.einsum("bhij,bjhd->bihd", np.exp(scores - top) / np.maximum(total, 1e-300), v)
    return out.astype(q.dtype), lse


def with_options(ignored=None, own_key=1):
    @no_glue
    def flash_attn_func(
        q, k, v, dropout_p=0.0, causal=False, sliding_window=None, logits_soft_cap=0.0, attention_chunk=0,
        enable_gqa=False, bias=None, cu_seqlens_q=None, cu_seqlens_kv=None, k_descale=None, return_lse=False,
    ):  # fmt: skip
        assert q.ndim == 4 and enable_gqa == (q.shape[2] != k.shape[2])
        left = -1 if sliding_window is None else sliding_window - own_key
        options = {"left": left, "cap": logits_soft_cap, "chunk": attention_chunk}
        options.pop(ignored, None)
        out, lse = dense(q, k, v, causal, **options)
        return (out, lse) if return_lse and ignored != "lse" else out + (ignored == "gqa" and enable_gqa)

    return flash_attn_func


@pytest.mark.parametrize("own_key", [0, 1])
def test_options_are_passed_under_other_names_and_the_rest_are_named(own_key):
    report = attnfuzz.check(with_options(own_key=own_key), **QUICK)
    counts = report.result["subjects"][0]["features"]
    assert all(counts[feature] for feature in ("window", "softcap", "chunk", "gqa", "lse"))
    named = ["dropout_p", "bias", "cu_seqlens_q", "cu_seqlens_kv", "k_descale"]
    assert report.scope["not_tested"]["default_parameters"] == named


@pytest.mark.parametrize(
    ("ignored", "feature"),
    [("left", "window"), ("cap", "softcap"), ("chunk", "chunk"), ("gqa", "gqa"), ("lse", "lse")],
)
def test_an_option_that_is_ignored_or_garbled_is_a_fault(ignored, feature):
    with pytest.raises(attnfuzz.Failed) as caught:
        attnfuzz.check(with_options(ignored), cases=1, jobs=1)
    assert feature in caught.value.report.result["subjects"][0]["findings"][0]["needs"]


def test_a_cache_function_with_an_optional_cu_seqlens_q_is_given_dense_tensors():
    @no_glue
    def flash_attn_with_kvcache(
        q, k_cache, v_cache, cache_seqlens=None, cu_seqlens_q=None, max_seqlen_q=None, causal=False,
        attention_chunk=0,
    ):  # fmt: skip
        requests = zip(q[:, None], k_cache[:, None], v_cache[:, None], cache_seqlens, strict=True)
        outs = [dense(q, k[:, :n], v[:, :n], causal, chunk=attention_chunk)[0] for q, k, v, n in requests]
        return np.concatenate(outs)

    report = attnfuzz.check(flash_attn_with_kvcache, **QUICK)
    assert report.result["subjects"][0]["features"]["chunk"] > 0
    assert report.scope["not_tested"]["default_parameters"] == ["cu_seqlens_q", "max_seqlen_q"]


def test_a_script_counts_the_window_as_the_worker_did():
    @no_glue
    def flash_attn_func(q, k, v, causal=False, window_size=None):
        left = -1 if window_size is None else window_size - 1
        return dense(q, k, v, causal, left if k.shape[1] < 40 else -1)[0]

    with pytest.raises(attnfuzz.Failed) as caught:
        attnfuzz.check(flash_attn_func, cases=60, jobs=1)
    (finding,) = caught.value.report.result["subjects"][0]["findings"]
    assert "kv_len 40" in caught.value.report.text
    assert "window_size=min(call.window_left + 1" in Path(finding["script"]).read_text()


@pytest.mark.parametrize(
    ("name", "shift"),
    [
        ("none", lambda causal, left, right: None),
        ("row", lambda causal, left, right: causal and (lambda row, position: row)),
        ("length_difference", lambda causal, left, right: causal and (lambda row, position: position - row)),
        ("position", lambda causal, left, right: causal and (lambda row, position: position)),
        (
            "position_without_window",
            lambda causal, left, right: left < 0
            and (causal or right == 0)
            and (lambda row, position: position),
        ),
    ],
)
def test_probing_tells_the_alibi_shifts_apart(name, shift):
    @no_glue
    def flash_attn_func(
        q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None, return_attn_probs=False
    ):
        left, right = window_size
        if name == "position_without_window" and left >= k.shape[1]:
            left = -1
        out, lse = dense(q, k, v, causal, left, right, slopes=alibi_slopes, shift=shift(causal, left, right))
        return (out, lse, None) if return_attn_probs else out

    contract = attnfuzz.check(flash_attn_func, **QUICK).result["subjects"][0]["contract"]
    assert contract["alibi_shift"] == name


def test_a_wrong_guess_of_the_layout_is_not_blamed_on_the_kernel():
    def attention(query, key, value, is_causal=False, enable_gqa=False):
        return dense(query, key, value, is_causal, top_left=True)[0]

    with pytest.raises(attnfuzz.NoVerdict, match="say so with --layout bshd"):
        attnfuzz.check(no_glue(attention), **QUICK)
    declared = attnfuzz.subject(
        layout="bshd", arrays="numpy", dtypes=["fp16"], head_dims=[16], max_work=1 << 24
    )
    attnfuzz.check(declared(attention), contract={"without": ["far_offsets"]}, **QUICK)


def test_jaxs_signature_has_tokens_before_heads():
    @no_glue
    def attention(query, key, value, bias=None, mask=None, *, is_causal=False, local_window_size=None):
        return dense(query, key, value, is_causal, top_left=True)[0]

    scope = attnfuzz.check(attention, **QUICK).scope
    assert scope["not_tested"]["default_parameters"] == ["bias", "mask", "local_window_size"]


def test_an_optional_cu_seqlens_q_does_not_make_a_function_packed():
    def family(name, function):
        return recognise.family_of(name, parameters_of(function))

    def with_cache(q, k_cache, v_cache, cache_seqlens=None, cu_seqlens_q=None, max_seqlen_q=None): ...

    def either(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, softmax_scale=None): ...

    assert family("flash_attn_with_kvcache", with_cache) is families.KVCACHE
    assert family("flash_attn_func", either) is families.DENSE
    assert family("flash_attn_varlen_func", either) is family("mine", either) is families.VARLEN


def test_a_parameter_that_no_call_uses_is_named():
    def function(
        q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k=None, causal=False, window_size=(-1, -1, 0),
        sliding_window=None, sink_ptr=None, qv=None,
    ): ...  # fmt: skip

    glue = NoGlue(function, "", Roles(function, Calling(), takes_jax=False), families.VARLEN, Declaration())
    assert glue.default_parameters() == ["seqused_k", "sliding_window", "qv"]
    members = dict.fromkeys(attnfuzz.Call.__dataclass_fields__)
    call = attnfuzz.Call(**members | {"window_left": 3, "window_right": -1})
    assert eval(dict(glue.expressions(call))["window_size"], {"call": call}) == (3, -1, 0)
    assert "sinks" not in json.dumps(glue.contract())


def engine_rows(q, k_cache, v_cache, pages, keys, slopes):
    """Attends one request's rows to its pages. As in an engine, there is one slope for each head."""
    k, v = (
        x[pages[: -(-keys // x.shape[1])]].reshape(1, -1, *x.shape[2:])[:, :keys] for x in (k_cache, v_cache)
    )
    slopes = None if slopes is None else slopes.ravel()[: q.shape[1]]
    return dense(q[None], k, v, True, slopes=slopes)[0][0]


@no_glue
def engine_decode(q, k_cache, v_cache, block_tables, seq_lens, alibi_slopes=None, k=None, v=None):
    assert q.ndim == 3 and k is None and v is None
    requests = zip(q[:, None], block_tables, seq_lens, strict=True)
    return np.concatenate([engine_rows(q, k_cache, v_cache, *rest, alibi_slopes) for q, *rest in requests])


@no_glue
def engine_prefill(q, k, v, out, cu_seqlens_q, seqused_k, block_table, causal, alibi_slopes=None):
    assert causal
    for start, end, keys, pages in zip(cu_seqlens_q, cu_seqlens_q[1:], seqused_k, block_table, strict=False):
        if end > start:
            rows = engine_rows(q[start:end], k, v, pages, keys, alibi_slopes)
            out[start:end] = rows if keys >= end - start else np.nan


@pytest.mark.parametrize("kernel", [engine_decode, engine_prefill])
def test_an_engines_kernel_gets_only_the_calls_that_an_engine_makes(kernel):
    report = attnfuzz.check(kernel, contract={"page_sizes": [16]}, **QUICK)
    assert report.result["subjects"][0]["features"]["alibi"] > 0


def test_flashattention_keeps_its_promises_without_cu_seqlens_k():
    assert recognise.family_of("flash_attn_varlen_func", parameters_of(engine_prefill)) is families.VARLEN


def test_new_keys_beside_a_cache_are_not_taken_for_the_cache():
    def attention(q, key, value, key_cache, value_cache, block_table, seq_lens): ...

    with pytest.raises(attnfuzz.NoVerdict, match="does not know what to pass as key, value") as caught:
        attnfuzz.check(no_glue(attention), **QUICK)
    assert "key=...," in str(caught.value) and "key_cache=call.k," in str(caught.value)

    def optional_cache(q, k, v, k_cache=None, v_cache=None): ...

    assert recognise.unused_tensors(parameters_of(optional_cache)) == {"k_cache", "v_cache"}


def test_a_tiles_size_does_not_make_a_skeleton_paged():
    assert 'layout="bhsd", features=[])' in skeleton("f", parameters_of(lambda q, k, v, ids, block_q=64: 0))
    assert '"paged"' in skeleton("f", parameters_of(lambda q, k, v, ids, block_table: 0))
