"""Ready subjects on the real libraries. Those whose library or device is missing are skipped."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnfuzz

FAULTS = Path(__file__).parents[2] / "corpus" / "public"
ONLY_ON_A_GPU = ("flash", "cudnn", "efficient", "varlen")
STRAY_READS = ("offset-in-32-bits", "read-past-block-table", "wide-heads-on-expanded-kv", "backward-far-rows")
HAS_GPU = torch.cuda.is_available()


def test_pytorchs_cpu_attention_is_right_with_a_positive_scale():
    contract = {"nonpositive_scale": False, "max_work": 1 << 27}
    subject = attnfuzz.check("torch-cpu", cases=200, jobs=1, device="cpu", contract=contract).result[
        "subjects"
    ][0]
    assert min(subject["features"].values()) > 0


def sanitized(script):
    command = ["compute-sanitizer", "--padding", "4096", "--print-limit", "1", sys.executable, script]
    environment = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return subprocess.run(command, env=environment, capture_output=True, text=True).stdout


ASSERTIONS = {
    "wrong-output": r"out\[[\d, ]+\] is ",
    "wrong-lse": r"lse\[[\d, ]+\] is ",
    "wrong-gradient": r"d\w+\[[\d, ]+\] is ",
    "excess-error": r"out\[[\d, ]+\] has an RMS error",
    "wrong-state": r"final_state.*\[[\d, ]+\] is ",
    "wrong-cache": r"key \d+ of request \d+ is not in its slot",
}


def failure_in(fault, detail):
    """Returns what a script must print too: CUDA's error, or the exception's type and its first line."""
    first_line = detail.partition("\n")[0]
    if fault == "crash":
        return re.split(r" \(|;", first_line)[0]
    # The step comes first. A place or a hint may follow, and a long message has its middle cut out.
    return re.split(r" \(\S+, line \d+\)|; this may be| \.\.\. ", first_line.partition(": ")[2])[0]


def stable_part(text):
    """Addresses differ from one process to the next, and so do the runs of spaces in protobuf's errors."""
    return re.sub(" +", " ", re.sub(r"0x[0-9a-f]+", "0x", text))


def listed(path):
    subject = path.parent.name
    needs_gpu = any(word in subject for word in ONLY_ON_A_GPU) or path.stem.endswith("-on-gpu")
    library = "sgl_jax" if subject.startswith("sglang-jax") else subject.partition("-")[0]
    marks = [
        pytest.mark.needs(library),
        pytest.mark.skipif(needs_gpu and not HAS_GPU, reason="there is no GPU"),
    ]
    return pytest.param(path, marks=marks, id=f"{subject}/{path.stem}")


@pytest.mark.parametrize("path", [listed(path) for path in sorted(FAULTS.glob("*/*.json"))])
def test_a_listed_fault_shows_and_its_script_agrees(path, command, run_script):
    """With the versions that docs/reference/public-kernels.md names. A later one may have mended it."""
    done = command("replay", path, "--subject", path.parent.name, "--strict", "--json")
    assert done.returncode == 1, done.stdout + done.stderr
    (finding,) = json.loads(done.stdout)["subjects"][0]["findings"]
    fault, detail = finding["fault"], finding["detail"]
    if path.stem in STRAY_READS:
        # Without guard pages, a stray read may go unseen, or change the result, or crash.
        if HAS_GPU:
            assert "Invalid __global__" in sanitized(finding["script"])
        return
    script = run_script(
        finding["script"], with_attnfuzz="interpret_triton" in Path(finding["script"]).read_text()
    )
    assert script.returncode != 0
    if "merge" in json.loads(path.read_text()):
        assert "invalid argument" in detail
    if fault in ASSERTIONS:
        ending = f"^AssertionError: ({ASSERTIONS[fault]}|Tensor-likes are not close)"
        assert re.search(ending, script.stderr, re.MULTILINE), script.stderr
    else:
        assert stable_part(failure_in(fault, detail)) in stable_part(script.stderr), script.stderr


@pytest.mark.needs("onnxruntime")
@pytest.mark.parametrize(
    ("name", "contract"),
    [
        ("mha", {"without": ["causal"]}),
        ("gqa", None),
        ("gqa-rotary", None),
        ("attention", {"dtypes": ["fp32"]}),
    ],
)
def test_onnxruntime_is_otherwise_right(name, contract):
    report = attnfuzz.check(f"onnxruntime-{name}", cases=60, jobs=1, contract=contract)
    assert report.result["subjects"][0]["features"]["scale"] > 0
