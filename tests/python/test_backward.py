"""`check --backward`, on kernels that are called directly and on functions under autograd."""

import json
from pathlib import Path

import pytest
from backward_kernels import FAULTS

import attnfuzz

HERE = Path(__file__).parent
DIRECT, AUTOGRAD = HERE / "backward_kernels.py", HERE / "autograd_kernels.py"
SMALL = json.dumps({"dtypes": ["bf16"], "head_dims": [32]})
# A shard has a part of the default check's cases. This one is tried first, because the fault shows late.
LIKELY_SHARDS = {"tile_padding_unmasked": "13/16"}


def finding_of(done):
    assert done.returncode == 1, done.stdout + done.stderr
    return json.loads(done.stdout)["subjects"][0]["findings"][0]


def test_a_correct_kernel_passes_with_every_feature_of_the_gradients():
    report = attnfuzz.check(f"{DIRECT}:right", cases=90, verbose=True)
    assert all(
        f"{name} " in report.text.partition("covered")[2] for name in ("dlse", "deterministic", "sinks")
    )


def test_a_default_check_catches_each_fault_that_shipped(command):
    for fault in FAULTS:
        words = ("check", f"{DIRECT}:{fault}", "--no-shrink", "--jobs=1", "--json")
        done = command(*words, f"--shard={LIKELY_SHARDS[fault]}") if fault in LIKELY_SHARDS else None
        if done is None or done.returncode == 0:
            done = command(*words)
        assert finding_of(done)["fault"] in ("wrong-gradient", "bits-differ"), fault


def test_a_cause_names_the_gradient_and_its_script_fails(command, run_script):
    done = command("check", f"{DIRECT}:cap_in_packed_dq", "--fail-fast", "--jobs=1")
    assert "in dQ, the derivative of the soft cap is left out" in done.stdout
    assert "fails from 2 requests; passes with 1" in done.stdout
    (script,) = Path("attnfuzz-out").glob("*-script.py")
    assert "AssertionError: dq[" in run_script(script, with_attnfuzz=True).stderr


@pytest.mark.parametrize("subject", [f"{AUTOGRAD}:eager", "torch-cpu"])
def test_correct_gradients_from_autograd_pass(subject):
    report = attnfuzz.check(subject, backward=True, cases=70, verbose=True, device="cpu")
    covered = report.text.partition("covered")[2].partition("judged")[0]
    assert "strided_dout" in covered and ("dmask" if subject == "torch-cpu" else "dlse") in covered


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "scale_twice_in_dk",
            ["in dK, the softmax scale is applied twice", "the fault is in the backward pass"],
        ),
        ("loses_late_keys", ["fails from 97 keys; passes with 96", "wrongly zero, in key 96"]),
        ("interleaved_groups", ["query head h is added to KV head h % Hkv"]),
        ("scales_k_in_backward", ["Less precise arithmetic", '"scaled_q")']),
        ("wrong_forward", ["the soft cap is left out", "the forward pass is wrong"]),
    ],
)
def test_the_report_says_which_pass_is_wrong(command, name, lines):
    done = command(
        "check", f"{AUTOGRAD}:{name}", "--backward", "--fail-fast", "--jobs=1", "--contract", SMALL
    )
    assert done.returncode == 1 and all(line in done.stdout for line in lines), done.stdout
    assert "--backward" in done.stdout.partition("replay ")[2]


def test_a_stale_cache_gives_a_case_of_two_passes_that_replays(command, run_script):
    subject = f"{AUTOGRAD}:stale_dout_strides"
    done = command("check", subject, "--backward", "--fail-fast", "--jobs=1", "--contract", SMALL, "--json")
    finding = finding_of(done)
    assert len(json.loads(Path(finding["file"]).read_text())["backward"]) == 2
    assert command("replay", finding["file"], "--subject", subject, "--contract", SMALL).returncode == 1
    assert "AssertionError: d" in run_script(finding["script"]).stderr


def test_a_function_without_a_gradient_gets_no_verdict(command):
    done = command("check", f"{AUTOGRAD}:detached", "--backward", "--contract", SMALL)
    assert done.returncode == 2 and "has no gradient" in done.stdout
    done = command("check", f"{HERE / 'host_kernels.py'}:right", "--backward")
    assert done.returncode == 2 and "only functions in PyTorch or JAX can be differentiated" in done.stdout


@pytest.mark.needs("jax")
def test_jax_is_differentiated_by_vjp():
    report = attnfuzz.check(
        "jax-xla", backward=True, cases=3, jobs=1, device="cpu", contract={"dtypes": ["fp32"]}
    )
    assert "dmask" in report.result["subjects"][0]["contract"]["backward"]["features"]
