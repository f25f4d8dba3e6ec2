"""What a run has seen of a Python subject is kept, and a slow device still sees long sequences."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from attnfuzz._program import native_program

WRONG_THEN_WAITS = """
import pathlib, time, numpy as np, attnfuzz
@attnfuzz.subject(layout="bhsd", arrays="numpy", dtypes=["fp16"], head_dims=[16], features=[])
def kernel(call):
    if pathlib.Path("failed").exists():
        pathlib.Path("waiting").touch()
        time.sleep(60)
    pathlib.Path("failed").touch()
    return np.zeros_like(call.out)
"""

# It uses NumPy for speed. Defining a Triton kernel is what gives it the interpreter's budget.
FORGETS_LATE_KEYS = """
import numpy as np, triton, attnfuzz
@triton.jit
def unused():
    pass
@attnfuzz.subject(layout="bhsd", arrays="numpy", dtypes=["fp16"], head_dims=[128], features=[],
                  lengths=["same_q", "same_kv", "q_equals_kv"], without=["empty_requests", "far_offsets"])
def kernel(call):
    q, k, v = (np.asarray(x, np.float64) for x in (call.q, call.k[:, :, :320], call.v[:, :, :320]))
    scores = q @ k.swapaxes(2, 3) * call.scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).astype(np.float16)
"""


def command(*words):
    return [native_program(), *words, "--json", "--device=cpu", "--python", sys.executable]


def test_an_interrupt_during_the_confirmation_keeps_the_case():
    Path("once.py").write_text(WRONG_THEN_WAITS)
    words = command("check", "once.py:kernel", "--cases=1", "-j1", "--no-shrink")
    with subprocess.Popen(words, stdout=subprocess.PIPE) as run:
        while not Path("waiting").exists() and run.poll() is None:
            time.sleep(0.01)
        run.send_signal(signal.SIGINT)
        (finding,) = json.load(run.stdout)["subjects"][0]["findings"]
    assert run.returncode == 1
    assert finding["reruns"] == 0 and Path(finding["file"]).exists()


@pytest.mark.needs("triton")
def test_a_slow_device_gets_sequences_past_its_budget():
    Path("short.py").write_text(FORGETS_LATE_KEYS)
    words = command("check", "short.py:kernel", "-j1", "--no-shrink")
    subject = json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=False).stdout)["subjects"][0]
    assert subject["status"] == "fail" and subject["cases"]["thinned"] > 0
    replayed = command("replay", subject["findings"][0]["file"], "--subject=short.py:kernel")
    assert subprocess.run(replayed, stdout=subprocess.DEVNULL, check=False).returncode == 1
