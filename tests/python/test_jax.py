"""The ready subjects for JAX, and a function of JAX arrays, on the CPU."""

import json
from pathlib import Path

import numpy as np
import pytest
from rehearsal import rehearse

import attnfuzz

pytestmark = pytest.mark.needs("jax")

RAGGED = [{"q_len": 3, "kv_len": 5}, {"q_len": 2, "kv_len": 7}]
EVEN = [{"q_len": 3, "kv_len": 7}] * 2
CALLS = [
    {"requests": RAGGED, "causal": True, "scale": 0.3},
    {"requests": EVEN, "causal": True, "window_left": 1},
    {"requests": EVEN, "causal": True, "window_left": 2},
    {"requests": RAGGED, "window_right": 1},
    {"requests": EVEN, "mask": {"type": "fp32", "bias": 4, "broadcast": ["head"]}},
    {"requests": EVEN, "mask": {"type": "bool"}},
]


def spec_of(compute):
    heads = {"q": 2, "kv": 1, "qk_size": 16}
    compute = {"dtype": "fp32", "heads": heads, "alignment": "top_left", **compute}
    return {"compute": compute, "placement": {"form": "bshd", "spare_keys": 2}}


def test_xla_is_right_with_every_feature_that_its_adapter_passes(command):
    case = {"format": "attnfuzz-case", "version": 2, "calls": [spec_of(compute) for compute in CALLS]}
    Path("case.json").write_text(json.dumps(case))
    done = command("replay", "case.json", "--subject", "jax-xla", "--device", "cpu", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    subject = json.loads(done.stdout)["subjects"][0]
    features = ["causal", "window", "right_window", "scale", "gqa", "bool_mask", "additive_mask"]
    assert [feature for feature in features if not subject["features"].get(feature)] == []
    assert subject["device"].startswith("JAX's") and "gradients" in json.dumps(subject["scope"]["not_tested"])


def test_a_check_runs_generated_cases():
    report = attnfuzz.check("jax-xla", cases=4, jobs=1, device="cpu", contract={"dtypes": ["fp32"]})
    assert report.result["subjects"][0]["elements"]["judged"] > 0


def test_cudnn_gets_a_mask_with_every_row_and_key(monkeypatch):
    """cuDNN needs a GPU, so this runs the adapter's arguments through XLA."""
    import jax

    from attnfuzz.ready import jax_attention

    real, shapes = jax.nn.dot_product_attention, []

    def on_the_cpu(query, key, value, bias, *, scale, is_causal, local_window_size, implementation):
        shapes.append((implementation, bias.shape))
        return real(query, key, value, bias)

    def both(call):
        jax_attention.cudnn(call)
        through_cudnn = call.out.copy()
        jax_attention.xla(call)
        np.testing.assert_allclose(through_cudnn, call.out, rtol=1e-5, equal_nan=False)

    monkeypatch.setattr(jax.nn, "dot_product_attention", on_the_cpu)
    mask = {"type": "fp32", "bias": 4, "broadcast": ["head", "token"]}
    rehearse(spec_of({"requests": EVEN, "mask": mask}), "numpy", both)
    assert shapes == [("cudnn", (2, 1, 3, 7)), ("xla", (2, 1, 1, 7))]


def test_a_function_of_jax_arrays_needs_no_glue(command, run_script):
    Path("mine.py").write_text(
        "import jax\n"
        "def attention(q, k, v, causal=False):\n"
        "    assert isinstance(q, jax.Array) and q.shape[1:3] == k.shape[1:3]\n"
        "    return jax.nn.dot_product_attention(q, k, v[:, :, ::-1], is_causal=causal)\n"
    )
    # JAX compiles for each shape, and these limits leave few shapes to try.
    limits = {"max_q_len": 2, "max_kv_len": 2, "max_batch": 1, "max_heads": 2}
    contract = json.dumps({"dtypes": ["fp32"], "head_dims": [16], **limits})
    flags = ("--layout", "bshd", "--contract", contract, "--device", "cpu")
    done = command("check", "mine.py:attention", *flags, "--cases", 4, "--fail-fast", "--json")
    (finding,) = json.loads(done.stdout)["subjects"][0]["findings"]
    assert finding["case"]["calls"][0]["compute"]["heads"]["kv"] == 2
    assert "AssertionError: out[" in run_script(finding["script"]).stderr
