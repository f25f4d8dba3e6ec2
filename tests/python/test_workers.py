"""How workers of Python subjects are started, and what a run shows while it goes on."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

# Each import appends a line to the file "imports". The kernel crashes from 41 keys on.
SUBJECT = """
import ctypes, os
import numpy as np
import attnfuzz

with open("imports", "a") as log:
    print(os.getpid(), file=log)
{on_import}

@attnfuzz.subject(layout="bhsd", arrays="numpy", dtypes=["fp32"], head_dims=[16], features=["scale"],
                  max_work=1 << 20, without=["empty_requests", "empty_batch"])
def kernel(call):
    {on_call}
    if call.k.shape[2] > 40:
        ctypes.string_at(0)
    scores = call.q.astype(float) @ call.k.swapaxes(2, 3) * call.scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ call.v / weights.sum(-1, keepdims=True)).astype(np.float32)
"""


def write_subject(on_import="", on_call="pass"):
    Path("subject.py").write_text(SUBJECT.format(on_import=on_import, on_call=on_call))


def imports():
    return len(Path("imports").read_text().split())


def check(command, *flags):
    done = command("check", "subject.py:kernel", "--json", *flags)
    assert done.returncode == 1, done.stdout + done.stderr
    return json.loads(done.stdout)["subjects"][0]


def test_a_crash_is_found_shrunk_and_confirmed_with_one_import_on_any_number_of_workers(command):
    write_subject()
    results = [check(command, "--cases", 100, "--jobs", jobs) for jobs in (1, 3)]
    assert imports() == 2
    for result in results:
        (finding,) = result["findings"]
        assert finding["fault"] == "crash" and finding["script"]
        assert '"kv_len": 41' in Path(finding["file"]).read_text()
        # Shrinking each of this many crashes would have ended the run early.
        assert finding["failing_cases"] > 20
        assert not any("stopped" in note for note in result["remarks"])
    assert len({(str(one["cases"]), one["findings"][0]["file"]) for one in results}) == 1


def test_a_known_crash_does_not_hide_another_with_the_same_signal(command):
    write_subject(on_call="assert call.default_scale or call.k.shape[2] > 20 or ctypes.string_at(0)")
    findings = check(command, "--cases", 100)["findings"]
    assert sorted(finding["needs"] for finding in findings) == [[], ["scale"]]


UNSAFE_TO_FORK = {
    "thread": (
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int).result()",
        "pool.submit(int).result()",
    ),
    "file": (
        "source = open(__file__, 'rb', buffering=0); position = 0",
        "global position; assert source.tell() == position; position += len(source.read(1))",
    ),
    "shared memory": (
        "import mmap; owner = mmap.mmap(-1, 8)",
        "mine = os.getpid().to_bytes(8, 'little'); assert owner[:] in (bytes(8), mine); owner[:] = mine",
    ),
    "child": (
        "import subprocess as s; child = s.Popen(['sleep', '100'])",
        "assert os.waitpid(child.pid, os.WNOHANG) == (0, 0)",
    ),
}


@pytest.mark.parametrize("state", UNSAFE_TO_FORK)
def test_a_subject_that_a_fork_would_break_is_started_afresh(command, state):
    write_subject(*UNSAFE_TO_FORK[state])
    contract = {"form": "bhsd", "dtypes": ["fp32"], "head_dims": [16], "features": [], "max_kv_len": 40}
    contract |= {"without": ["empty_requests", "empty_batch"], "max_batch": 4}
    Path("short.json").write_text(json.dumps(contract))
    done = command("check", "subject.py:kernel", "--contract", "short.json", "--cases", 8, "--jobs", 2)
    assert done.returncode == 0, done.stdout
    assert imports() > 1


def test_each_worker_starts_from_the_state_after_the_import(command):
    write_subject("calls = []", "calls.append(1); print(len(calls), os.getpid(), file=open('calls', 'a'))")
    check(command, "--cases", 30, "--fail-fast")
    first_counts = {}
    for line in Path("calls").read_text().splitlines():
        count, worker = line.split()
        first_counts.setdefault(worker, count)
    assert len(first_counts) > 3 and set(first_counts.values()) == {"1"}


def test_later_workers_start_with_a_slow_module_that_an_earlier_one_imported(command):
    Path("torch").mkdir()
    Path("torch/__init__.py").touch()
    Path("torch/_dynamo.py").write_text(
        "import os, time; print(os.getpid(), file=open('late', 'a')); time.sleep(0.3)"
    )
    write_subject(on_call="import torch._dynamo")
    check(command, "--cases", 30, "--fail-fast", "--jobs", 1)
    # The first worker and the server import it, and the dozens that shrink the crash do not.
    assert len(Path("late").read_text().split()) <= 3


def test_a_finding_is_printed_while_the_run_goes_on():
    write_subject()
    words = [sys.executable, "-m", "attnfuzz", "check", "subject.py:kernel", "--time", "10m"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        notice = [run.stderr.readline() for _ in range(5)]
        is_running = run.poll() is None
        run.terminate()
    assert is_running
    assert re.match(
        r"Shrinking case \d+ of subject.py:kernel, which failed with crash: SIGSEGV", notice.pop(0)
    )
    assert notice[0] == "Found a failure of subject.py:kernel. The run goes on.\n"
    assert [line.split()[0] for line in notice[1:]] == ["case", "crash", "replay"]


def test_the_parts_of_a_profile_add_up(command):
    write_subject()
    done = command("check", "subject.py:kernel", "--cases", 20, "--profile")
    total, text = re.search(r"^Profile: (\S+) s in all, (.*)", done.stderr, re.MULTILINE).groups()
    parts = {name: float(seconds) for name, seconds in map(str.split, text.split(", "))}
    assert sum(parts.values()) == pytest.approx(float(total), abs=0.04)
    assert parts["compilation"] == 0 < min(parts["import"], parts["shrinking"])
