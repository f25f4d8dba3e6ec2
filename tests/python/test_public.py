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
    if "merge" in json.loads(path.read_text()):
        # A merge has no script.
        assert "invalid argument" in finding["detail"]
    elif path.stem in ("offset-in-32-bits", "read-past-block-table"):
        # Without guard pages, a stray read may go unseen, or change the result, or crash.
        if HAS_GPU:
            assert "Invalid __global__" in sanitized(finding["script"])
    elif finding["fault"] in ("wrong-output", "wrong-lse"):
        assert re.search(r"AssertionError: (out|lse)\[", run_script(finding["script"]).stderr)
    else:
        word = finding["detail"].split()[0 if finding["fault"] == "crash" else 1]
        assert word in run_script(finding["script"]).stderr
