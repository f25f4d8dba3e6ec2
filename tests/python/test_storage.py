"""FP8, MLA, chunks, trees and named caches, as a Python subject gets them and as the oracle takes them."""

import dataclasses
import sys

import ml_dtypes
import numpy as np
import pytest
import rehearsal
import torch
from host_kernels import STORAGE, of_any_storage, weighed

import attnfuzz
from attnfuzz._arrays import as_floats, to_host
from attnfuzz._calling import Calling
from attnfuzz._ops.attention.families import VARLEN
from attnfuzz._ops.attention.no_glue import NoGlue
from attnfuzz._ops.attention.roles import Roles
from attnfuzz._subject import Declaration, declaration_of

# From a raw cache to K and V as [pages, slots, heads, columns], by the names alone.
UNPACK = {
    "PSHD": lambda k, v: (k, v),
    "PHSD": lambda k, v: (k.swapaxes(1, 2), v.swapaxes(1, 2)),
    "2PSHD": lambda both: both,
    "P2SHD": lambda both: both.swapaxes(0, 1),
    "P2HSD": lambda both: both.transpose(1, 0, 3, 2, 4),
    "PSH2D": lambda both: np.split(both, 2, -1),
    "PHS2D": lambda both: np.split(both.swapaxes(1, 2), 2, -1),
    "vllm_v0": lambda k, v: (k.transpose(0, 3, 1, 2, 4), v.transpose(0, 3, 1, 2)),
}


def rehearse(compute, placement, arrays, visit):
    return rehearsal.rehearse(
        {"compute": {"dtype": "fp16", **compute}, "placement": placement}, arrays, visit
    )


def test_a_right_kernel_passes_with_every_feature():
    counts = attnfuzz.check(of_any_storage, cases=20, jobs=1).result["subjects"][0]["features"]
    assert [feature for feature in STORAGE if not counts.get(feature)] == []


def test_a_contract_takes_the_libraries_own_fp8_types():
    declared = attnfuzz.subject(fp8_dtypes=[ml_dtypes.float8_e5m2, torch.float8_e4m3fn])(lambda call: None)
    assert declaration_of(declared).contract["fp8_dtypes"] == ["e5m2", "e4m3"]


@pytest.mark.parametrize("member", ["q_descale", "k_descale", "v_descale", "chunk", "mask"])
def test_a_script_fails_only_while_the_subject_ignores_a_member(member, monkeypatch):
    compute = {
        "dtype": "fp16",
        "heads": {"q": 1, "kv": 1, "qk_size": 16, "v_size": 8},
        "v_in_k": True,
        "fp8": {"dtype": "e5m2", "with_q": True, "q_descale": 0.5, "k_descale": 0.6, "v_descale": 0.7},
        "chunk": 4,
        "tree": {"parents": [-1, 0, 0]},
        "requests": [{"q_len": 3, "kv_len": 7}],
    }
    script = rehearsal.script_that_checks((2, 0, 1), "host_kernels:of_any_storage", {"compute": compute})
    monkeypatch.setattr(sys, "path", sys.path[:])
    exec(script, {})

    def ignoring(call):
        of_any_storage(dataclasses.replace(call, **{member: None}))

    monkeypatch.setattr("host_kernels.of_any_storage", ignoring)
    with pytest.raises(AssertionError, match=r"out\[2, 0, 1\] is"):
        exec(script, {})


@pytest.mark.parametrize("name", UNPACK)
def test_a_named_cache_is_dense_and_holds_k_and_v(name):
    def visit(call):
        assert all(part.flags.c_contiguous for part in call.cache)
        k, v = UNPACK[call.cache_layout](*call.cache)
        np.testing.assert_array_equal(k, call.k)
        np.testing.assert_array_equal(v[..., :8], call.v)
        return call.cache_layout

    compute = {
        "heads": {"q": 3, "kv": 3, "qk_size": 16, "v_size": 8},
        "requests": [{"q_len": 1, "kv_len": 9}],
    }
    assert rehearse(compute, {"paging": {"page_size": 5}, "cache": name}, "numpy", visit) == name


@pytest.mark.parametrize("placement", [{}, {"paging": {"page_size": 5}, "cache": "P2HSD"}])
def test_an_absorbed_v_is_a_view_of_k(placement):
    def visit(call):
        return {x.untyped_storage().nbytes() for x in (call.k, call.v, *call.cache)}, call.v == call.k[
            ..., :8
        ]

    heads = {"q": 1, "kv": 1, "qk_size": 16, "v_size": 8}
    compute = {"heads": heads, "v_in_k": True, "requests": [{"q_len": 1, "kv_len": 9}]}
    sizes, same = rehearse(compute, placement, "torch", visit)
    assert len(sizes) == 1 and same.all()


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", "float8_e4m3fn"), ("e5m2", "float8_e5m2")])
def test_fp8_means_the_same_in_every_library(name, dtype):
    every = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, dtype))
    np.testing.assert_array_equal(as_floats(to_host(every)), every.astype(np.float32))
    compute = {
        "heads": {"q": 1, "kv": 1, "qk_size": 16},
        "fp8": {"dtype": name},
        "requests": [{"q_len": 1, "kv_len": 9}],
    }
    in_numpy = rehearse(compute, {}, "numpy", lambda call: call.k.copy())
    in_torch = rehearse(compute, {}, "torch", lambda call: call.k.clone())
    shared = rehearse(compute, {}, "dlpack", lambda call: torch.from_dlpack(call.k).clone())
    assert (in_numpy.dtype.name, in_torch.dtype, shared.dtype) == (dtype, *[getattr(torch, dtype)] * 2)
    assert in_numpy.astype(np.float32).tolist() == in_torch.float().tolist() == shared.float().tolist()


def test_a_usual_signature_gets_descales_and_a_chunk_only_in_a_call_that_has_them():
    def function(q, k, v, cu_seqlens_q, k_descale=None, v_descale=None, attention_chunk=0): ...

    glue = NoGlue(function, "", Roles(function, Calling(), False), VARLEN, Declaration())
    assert glue.contract()["probe"] == ["chunk"]

    def passed(**more):
        compute = {"heads": {"q": 1, "kv": 1, "qk_size": 16}, "requests": [{"q_len": 1, "kv_len": 2}], **more}
        return [name for name, _ in rehearse(compute, {}, "torch", glue.expressions)[4:]]

    assert passed() == []
    assert passed(chunk=4, fp8={"dtype": "e4m3", "k_descale": 0.5}) == ["k_descale", "attention_chunk"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_reference_takes_fp8_descales_chunks_and_a_flat_mask(dtype):
    torch.manual_seed(0)
    q, k = torch.randn(5, 4, 24).to(dtype), torch.randn(16, 2, 24).to(dtype)
    v, rows, keys = k[..., :16], [0, 2, 5], [0, 9, 16]
    masks = [torch.rand(2, 9) > 0.3, torch.rand(3, 7) > 0.3]
    k_descale = torch.rand(2, 2) + 0.5
    options = {
        "cu_seqlens_q": np.array(rows),
        "cu_seqlens_k": np.array(keys),
        "q_descale": 0.5,
        "k_descale": k_descale,
        "v_descale": torch.tensor([2.0, 3.0]),
        "attention_chunk": 5,
        "custom_mask": torch.cat([mask.flatten() for mask in masks]),
    }
    parts = []
    for b, mask in enumerate(masks):
        own, cached = slice(*rows[b : b + 2]), slice(*keys[b : b + 2])
        position = np.arange(mask.shape[1])
        seen = mask.numpy() & (position[-len(mask) :, None] // 5 == position // 5)
        meant = (
            q[own].double() / 2,
            k[cached].double() * k_descale[b, :, None],
            v[cached].double() * options["v_descale"][:, None],
        )
        parts.append(weighed(*(x.numpy() for x in meant), 24**-0.5, seen))
    exact = np.concatenate(parts)
    right = attnfuzz.reference(q, k, v, **options)
    np.testing.assert_allclose(right.out, exact, rtol=1e-6, atol=1e-7)
    assert attnfuzz.reference(q, k, v, out_dtype=torch.float16, **options).bound.sum() < right.bound.sum() / 4
    out = torch.tensor(exact).bfloat16()
    assert attnfuzz.assert_attention(out, q, k, v, **options).judged > 0.99 * out.numel()
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.assert_attention(out, q, k, v, **{**options, "k_descale": k_descale.flip(0)})
