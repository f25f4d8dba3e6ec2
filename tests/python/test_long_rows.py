"""The statistical test, as a Python subject and PyTorch's own kernel meet it."""

import json
from pathlib import Path

import pytest
import torch

import attnfuzz

SUBJECT = """
import os
import numpy as np
import attnfuzz

@attnfuzz.subject(layout="bhsd", arrays="numpy", dtypes=["fp16"], head_dims=[8], features=[])
def kernel(call):
    q, k, v = (np.asarray(x, np.float32) for x in (call.q, call.k, call.v))
    weights = np.exp(q @ k.swapaxes(2, 3) * np.float32(call.scale))
    gain = 1 if os.path.exists("mended") else 0.98
    return (gain * (weights @ v) / weights.sum(-1, keepdims=True)).astype(call.out.dtype)
"""


def test_an_excess_error_has_a_cause_and_a_script_that_fails_until_it_is_mended(command, run_script):
    Path("long.py").write_text(SUBJECT)
    compute = {
        "dtype": "fp16",
        "heads": {"q": 1, "qk_size": 8},
        "requests": [{"q_len": 1, "kv_len": 20_000}],
    }
    call = {"compute": compute, "placement": {"form": "bhsd"}}
    Path("case.json").write_text(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": [call]}))
    run = command("replay", "case.json", "--subject", "long.py:kernel", "--json")
    (finding,) = json.loads(run.stdout)["subjects"][0]["findings"]
    assert finding["fault"] == "excess-error"
    assert "0.98 times" in run.stdout
    assert "has an RMS error of" in run_script(finding["script"], with_attnfuzz=True).stderr
    Path("mended").touch()
    assert run_script(finding["script"], with_attnfuzz=True).returncode == 0


def test_pytorchs_kernel_passes_at_32768_keys_and_fails_without_128_of_them():
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, n, 64).bfloat16() for n in (2, 32_768, 32_768))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    assert attnfuzz.assert_attention(sdpa(q, k, v), q, k, v, layout="bhsd").not_judged == 0
    with pytest.raises(attnfuzz.Failed, match="RMS error"):
        attnfuzz.assert_attention(sdpa(q, k[:, :, 128:], v[:, :, 128:]), q, k, v, layout="bhsd")


def test_pytorchs_cubic_exponential_is_within_the_bound():
    """The cubic's errors at these two scores are extreme and opposite, and V cancels between their keys."""
    q, k, v = (torch.zeros(1, 1, n, 64) for n in (1, 32, 32))
    q[..., 0] = 8
    k[..., 0] = torch.tensor([0, -0.599609375, -1.3818359375] + [-4] * 29)
    v[..., 1:] = 1
    v[0, 0, 1:3, 0] = torch.tensor([64, -139.875])
    q, k, v = q.half(), k.half(), v.half()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v)
    assert attnfuzz.assert_attention(out, q, k, v, layout="bhsd").judged > 0
