"""Packed tensors with unused rows, lengths in multiples, and the shapes of one model."""

import json
from pathlib import Path

import numpy as np
import pytest
from host_kernels import SMALL, attend, packed

import attnfuzz

FEW = {"device": "cpu", "jobs": 1, "cases": 60}
PLAIN = {**SMALL, "without": ["far_offsets"], "max_heads": 8, "max_batch": 8}


def used_rows(call):
    for b, rows in enumerate(call.q_lens):
        own = slice(call.cu_seqlens_q[b], call.cu_seqlens_q[b] + rows)
        cached = slice(call.cu_seqlens_k[b], call.cu_seqlens_k[b + 1])
        call.out[own] = attend(call.q[own], call.k[cached], call.v[cached], call.scale, call.causal)


@attnfuzz.subject(**PLAIN, features=["causal", "spare_tokens", "seqused_q"])
def right(call):
    used_rows(call)


@attnfuzz.subject(**PLAIN, features=["causal", "seqused_q"])
def ignores_seqused_q(call):
    packed(call)


@attnfuzz.subject(**PLAIN, features=["spare_tokens"])
def ends_the_last_request_with_the_tensor(call):
    used_rows(call)
    if call.q_lens:
        own, cached = slice(*call.cu_seqlens_q[-2:]), slice(call.cu_seqlens_k[-2], None)
        call.out[own] = attend(call.q[own], call.k[cached], call.v[cached], call.scale)


@attnfuzz.subject(**PLAIN, features=["causal"], q_len_multiple=4, kv_len_multiple=32)
def takes_whole_tiles(call):
    assert all(rows % 4 == 0 for rows in call.q_lens) and all(keys % 32 == 0 for keys in call.kv_lens)
    packed(call)


@attnfuzz.subject(arrays="numpy", dtypes=["fp16"], head_dims=[16, 24, 32], features=["causal", "gqa"])
def logs_its_heads(call):
    with Path("heads").open("a") as log:
        print(call.q.shape[1] // call.k.shape[1], call.q.shape[2], max(call.kv_lens, default=0), file=log)
    packed(call)


def test_a_right_kernel_passes_with_unused_rows():
    subject = attnfuzz.check(right, **FEW).result["subjects"][0]
    assert subject["features"]["spare_tokens"] > 0 and subject["features"]["seqused_q"] > 0


@pytest.mark.parametrize(
    ("subject", "feature"),
    [(ignores_seqused_q, "seqused_q"), (ends_the_last_request_with_the_tensor, "spare_tokens")],
)
def test_a_kernel_that_uses_unused_rows_fails(subject, feature):
    with pytest.raises(attnfuzz.Failed) as failure:
        attnfuzz.check(subject, **FEW)
    findings = failure.value.report.result["subjects"][0]["findings"]
    assert all(feature in finding["needs"] for finding in findings)


def test_lengths_stay_multiples_also_in_large_cases():
    report = attnfuzz.check(takes_whole_tiles, **{**FEW, "cases": 150})
    assert report.scope["tested"]["longest_kv"] > 2048


def test_a_run_like_a_model_has_its_heads():
    config = {"model_type": "llama", "hidden_size": 144, "num_attention_heads": 6, "num_key_value_heads": 2}
    Path("config.json").write_text(json.dumps({**config, "max_position_embeddings": 2048}))
    report = attnfuzz.check(logs_its_heads, like="config.json", properties=["matches-oracle"], **FEW)
    calls = np.loadtxt("heads", int)
    assert set(calls[:, 0]) == {3} and set(calls[:, 1]) == {24}
    assert 1024 < calls[:, 2].max() <= 2048
    assert report.scope["tested"]["model"] == "6/2 heads of 24"
