"""FlashMLA's signatures, and the cache's parameters of flash_attn_with_kvcache, with no glue."""

import json
from pathlib import Path

import pytest

SMALL = {"max_q_len": 4, "max_kv_len": 200, "max_batch": 3, "without": ["far_offsets"]}
MLA = SMALL | {"absorbed_heads": [2], "list_widths": [4, 64]}
CACHE = SMALL | {"dtypes": ["bf16"], "head_dims": [32], "max_heads": 4}


def check(command, name, contract):
    subject = f"{Path(__file__).with_name('serving_signatures.py')}:{name}"
    done = command(
        "check",
        subject,
        "--contract",
        json.dumps(contract),
        "--cases=80",
        "--jobs=1",
        "--device=cpu",
        "--json",
    )
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads(done.stdout)["subjects"][0]


@pytest.mark.parametrize(
    ("name", "contract", "features"),
    [
        ("flash_mla_sparse_fwd", MLA, "list_gaps list_repeats topk_length sinks lse max_logits"),
        ("output_alone", MLA, "list_gaps list_repeats"),
        ("flash_mla_with_kvcache", MLA, "causal key_lists scaled_kv lse"),
        ("flash_attn_with_kvcache", CACHE, "rotary_interleaved partial_rotary cache_batch_idx cache_leftpad"),
    ],
)
def test_a_right_kernel_passes_with_each_feature(command, name, contract, features):
    subject = check(command, name, contract)
    assert subject["findings"] == []
    assert [one for one in features.split() if not subject["features"].get(one)] == []


@pytest.mark.parametrize(
    ("name", "contract", "fault"),
    [("results_exchanged", MLA, "wrong-lse"), ("pairing_ignored", CACHE, "wrong-cache")],
)
def test_a_fault_is_found_and_its_script_fails(command, run_script, monkeypatch, name, contract, fault):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    scripts = {one["fault"]: one["script"] for one in check(command, name, contract)["findings"]}
    assert "AssertionError" in run_script(scripts[fault], with_attnfuzz=True).stderr
