"""Python kernels of the delta rule, through `attnfuzz.check`."""

import json
import re
from pathlib import Path

import delta_kernels
import pytest

import attnfuzz

KERNELS = delta_kernels.__file__
NO_GLUE = {
    "chunk_gated_delta_rule": ["softplus_gate", "negative_eigenvalues", "v_first"],
    "fused_recurrent_gated_delta_rule": ["channel_gate", "softplus_gate", "beta_sigmoid"],
    "chunk_kda": ["channel_gate", "softplus_gate", "bounded_gate"],
    "fused_recurrent_kda": ["channel_gate", "bounded_gate", "l2norm"],
    "pooled_gated_delta_rule": ["state_pool", "drafts", "null_slots", "v_first"],
}


@pytest.fixture
def first_finding(command):
    """Returns the path of its script, and the report in one line."""

    def run(*words):
        done = command("check", *words, "--cases", 100, "--jobs", 1, "--fail-fast", "--out", "out")
        assert done.returncode == 1, done.stdout + done.stderr
        return re.search(r"script +(\S+)", done.stdout)[1], " ".join(done.stdout.split())

    return run


@pytest.mark.parametrize("name", NO_GLUE)
def test_a_librarys_signature_needs_no_glue(name):
    scope = attnfuzz.check(f"{KERNELS}:{name}", cases=60, jobs=1).scope
    left_out = scope["not_tested"]
    lists = (
        left_out["refused"]["features"],
        left_out["not_in_contract"]["features"],
        left_out["unreached_features"],
    )
    assert not set(NO_GLUE[name]) & {feature for features in lists for feature in features}
    assert scope["not_tested"]["never_checked"][0].startswith("gradients")


def test_a_gate_takes_the_contract_that_probing_printed(command):
    subject = f"{KERNELS}:pooled_gated_delta_rule"
    Path("contract.json").write_text(command("contract", subject).stdout)
    assert '"algorithm": "recurrent"' in Path("contract.json").read_text()
    Path("attnfuzz.toml").write_text(
        f'cases = 20\n[[subject]]\nname = "{subject}"\ncontract = "contract.json"\n'
    )
    done = command("gate", "--jobs", 1)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_function_of_a_delta_may_write_in_place():
    scope = attnfuzz.check(delta_kernels.in_place, cases=40, jobs=1).scope
    assert scope["tested"]["assumed"][0] == "the kernel is recurrent, as its contract says"


@pytest.mark.needs("onnxruntime")
@pytest.mark.parametrize("name", ["onnxruntime-delta", "onnxruntime-linear"])
def test_onnxruntime_passes(name):
    attnfuzz.check(name, cases=30, jobs=1, contract={"head_dims": [8, 32]})


@pytest.mark.parametrize(
    ("name", "mistake", "reported", "asserted"),
    [
        ("chunk_gated_delta_rule", "late decay", "read before the state is decayed", r"out\[.*\] is"),
        ("chunk_kda", "large epsilon", "divides by about sqrt(sum + 0.001)", r"out\[.*\] is"),
        ("chunk_kda", "forgets after 16 tokens", "fails from 17 tokens; passes with 16", r"out\[0, 16,"),
        ("fused_recurrent_kda", "stale state", "state lacks its last token", r"final_state\[.*\] is"),
        ("pooled_gated_delta_rule", "first column", "the accepted count is ignored", r"out\[0, 0,"),
        ("in_place", "no state", "never written", r"final_state\[.*\] is nan"),
        ("in_place", "changes the initial state", "initial_state changed", "the memory of initial_state"),
        ("on_slots", "doubled state", "the state of sequence 0", r"final_state.swapaxes\(2, 3\)\[1,"),
        ("on_slots", "writes the null slot", "final_state", "the memory of final_state"),
        ("on_slots", "32-bit offsets", "fails from slot 16,777,216", r"out\[0, 0, 0, 0\] is 0.0"),
        ("on_slots", "stale slots", "an earlier call leaves some state behind", r"out\[0, 0,"),
        ("on_slots", "wide output", "of type float32", "out is float32, not float16"),
    ],
)
def test_a_script_fails_until_the_kernel_is_mended(
    name, mistake, reported, asserted, first_finding, run_script, monkeypatch
):
    monkeypatch.setenv("DELTA_MISTAKE", mistake)
    script, text = first_finding(f"{KERNELS}:{name}")
    assert reported in text
    assert reported in Path("out/report.html").read_text()
    assert re.search(f"AssertionError: {asserted}", run_script(script, with_attnfuzz=True).stderr)
    monkeypatch.delenv("DELTA_MISTAKE")
    mended = run_script(script, with_attnfuzz=True)
    assert mended.returncode == 0, mended.stderr


UNDECLARED = """
import torch

def delta(query, key, value, decay, rate, /, h0=None, output_final_state=False):
    q, k, v = (x.double().repeat_interleave(value.shape[2] // x.shape[2], 2) for x in (query, key, value))
    state = torch.zeros(*k[:, 0].shape, v.shape[3]).double() if h0 is None else h0.double()
    out = torch.empty_like(value)
    for t in range(q.shape[1]):
        state = state * decay[:, t, :, None, None].double().exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", rate[:, t].double(), k[:, t], error)
        out[:, t] = torch.einsum("bhk,bhkv->bhv", q[:, t], state) * {scale}
    return out, state.float()
"""


@pytest.mark.needs("torch")
def test_the_script_of_an_undeclared_function_needs_no_attnfuzz(first_finding, run_script):
    Path("mine.py").write_text(UNDECLARED.format(scale="1"))
    contract = {"dtypes": ["bf16"], "head_dims": [8], "max_work": 100_000}
    script, text = first_finding("mine.py:delta", "--bind", "rate=beta", "--contract", json.dumps(contract))
    assert "no scale is applied" in text
    assert "AssertionError: out[" in run_script(script).stderr
    Path("mine.py").write_text(UNDECLARED.format(scale="k.shape[3] ** -0.5"))
    mended = run_script(script)
    assert mended.returncode == 0, mended.stderr


@pytest.mark.needs("torch")
@pytest.mark.parametrize(
    ("scale", "sizes"),
    [
        ("v.shape[3] ** -0.5", [8, 16]),
        ("k.shape[3] ** -0.5 * (k.shape[3] != 13 or k.shape[1] < 4)", [8, 12, 13, 14, 32]),
    ],
)
def test_an_undeclared_function_is_tested_on_each_pair_of_sizes(scale, sizes, first_finding):
    Path("mine.py").write_text(UNDECLARED.format(scale=scale))
    contract = {"dtypes": ["bf16"], "head_dims": sizes, "max_work": 100_000}
    _, text = first_finding("mine.py:delta", "--bind", "rate=beta", "--contract", json.dumps(contract))
    assert "FAIL mine.py:delta" in text


@pytest.mark.needs("onnxruntime")
def test_the_script_of_a_ready_subject_needs_no_attnfuzz(first_finding, run_script):
    # The contract misstates how the subject stores a state, so the subject fails.
    contract = {"head_dims": [8], "always": ["v_first"], "without": ["v_head_size"]}
    script, _ = first_finding("onnxruntime-linear", "--contract", json.dumps(contract))
    assert re.search(r"AssertionError: (out|final_state)", run_script(script).stderr)


@pytest.mark.parametrize("subject", ["delta-recurrent", f"{KERNELS}:chunk_kda"])
def test_backward_says_that_gradients_are_not_checked(subject, command):
    done = command("check", subject, "--backward", "--device", "cpu")
    assert done.returncode == 2
    assert "attnfuzz does not check the gradients of that operation" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--layout", "bhsd"], "--layout does not apply to the delta rule"),
        (["--set", "scale=2"], "attnfuzz varies scale itself"),
        (["--bind", "g=forget"], "no role named forget"),
    ],
)
def test_a_flag_that_cannot_apply_is_refused(flags, words, command):
    done = command("check", f"{KERNELS}:chunk_kda", *flags)
    assert done.returncode == 2
    assert words in done.stderr


def test_a_bad_declaration_is_refused():
    with pytest.raises(ValueError, match="cannot list causal"):
        attnfuzz.delta_rule(features=["causal"])
