"""How workers of Python subjects are started, and what a run shows while it goes on."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

# The kernel crashes from 41 keys on.
SUBJECT = """
import ctypes, os
import numpy as np
import attnfuzz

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


def write_library(name, code=""):
    """Stands in for a large library, and appends a line to the file "imports" whenever it is imported."""
    path = Path(name.replace(".", "/"), "__init__.py")
    path.parent.mkdir(parents=True)
    path.write_text(f"import os\nwith open('imports', 'a') as log: print(os.getpid(), file=log)\n{code}")


def imports():
    return len(Path("imports").read_text().split())


def check(command, *flags):
    done = command("check", "subject.py:kernel", "--json", *flags)
    assert done.returncode == 1, done.stdout + done.stderr
    return json.loads(done.stdout)["subjects"][0]


def test_a_crash_is_found_shrunk_and_confirmed_with_one_import_on_any_number_of_workers(command):
    write_library("jax")
    write_subject("import jax")
    results = [check(command, "--cases", 150, "--jobs", jobs) for jobs in (1, 3)]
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


def test_failures_that_are_investigated_at_once_give_the_findings_of_one_worker(command):
    write_subject(
        on_call="assert call.q.shape[1] != 3, 'three heads'; call.out[:] = np.nan\n"
        "    if call.scale > 1 and call.k.shape[2] <= 40: return None"
    )
    results = [check(command, "--cases", 120, "--jobs", jobs)["findings"] for jobs in (1, 4)]
    for findings in results:
        assert {"crash", "refusal", "wrong-output"} <= {finding["fault"] for finding in findings}
        for finding in findings:
            del finding["shrink"]["seconds"]
    assert results[0] == results[1]


# For each, what an import makes, and a check in every call that this worker alone has it.
PRIVATE_STATE = {
    "thread": (
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(1); pool.submit(int).result()",
        "pool.submit(int).result()",
    ),
    "file": (
        "source = open(__file__, 'rb', buffering=0); read = []",
        "assert source.tell() == len(read); read.extend(source.read(1))",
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
PRIVATE_TO_SUBJECTS = {
    "process id": ("pid = os.getpid()", "assert pid == os.getpid()"),
    "scratch folder": (
        "import tempfile; folder = tempfile.mkdtemp(dir='.')",
        "os.makedirs(f'{folder}/{os.getpid()}', exist_ok=True); assert len(os.listdir(folder)) == 1",
    ),
    "seed": (
        "import random; random.seed(0); state = random.getstate()",
        "assert random.getstate() == state",
    ),
}


def assert_passes_on_short_rows(command):
    contract = {"form": "bhsd", "dtypes": ["fp32"], "head_dims": [16], "features": [], "max_kv_len": 40}
    contract |= {"without": ["empty_requests", "empty_batch"], "max_batch": 4}
    Path("short.json").write_text(json.dumps(contract))
    done = command("check", "subject.py:kernel", "--contract", "short.json", "--cases", 8, "--jobs", 2)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("state", PRIVATE_STATE | PRIVATE_TO_SUBJECTS)
def test_workers_share_nothing_that_the_subjects_own_import_makes(command, state):
    on_import, on_call = (PRIVATE_STATE | PRIVATE_TO_SUBJECTS)[state]
    write_library("jax")
    write_subject(f"{on_import}\nimport jax", on_call)
    assert_passes_on_short_rows(command)
    assert imports() == 1


@pytest.mark.parametrize("state", PRIVATE_STATE)
def test_a_library_that_a_fork_would_break_is_imported_afresh(command, state):
    write_library("jax", "{}\ndef use(): {}".format(*PRIVATE_STATE[state]))
    write_subject("import jax", "jax.use()")
    assert_passes_on_short_rows(command)
    assert imports() > 2


def test_a_library_is_imported_as_the_subject_would_import_it(command):
    write_library("elsewhere.triton", "mode = os.environ['MODE']; os.environ['OWN'] = 'kept'")
    write_library("jax")
    on_import = """
import importlib.util, sys
assert "MODE" not in os.environ and importlib.util.find_spec("jax")
os.environ["MODE"] = "chosen"
sys.path.insert(0, "elsewhere")
try:
    import triton
except:
    triton = None
"""
    write_subject(on_import, "assert (triton.mode, os.environ['OWN']) == ('chosen', 'kept')")
    assert_passes_on_short_rows(command)
    assert imports() == 1


def test_each_worker_has_random_numbers_of_its_own(command):
    draw = "print(os.getpid(), torch.rand(1).item(), np.random.rand(), file=open('draws', 'a'))"
    write_subject(f"import torch\n{draw}")
    assert_passes_on_short_rows(command)
    columns = list(zip(*map(str.split, Path("draws").read_text().splitlines()), strict=True))
    assert len(columns[0]) > 1 and all(len(set(column)) == len(column) for column in columns)


def test_later_workers_start_with_a_slow_library_that_a_call_imported(command):
    write_library("triton", "import time; time.sleep(0.3)")
    write_subject(on_call="import triton")
    check(command, "--cases", 30, "--fail-fast", "--jobs", 1)
    # The first worker and the server import it, and the dozens that shrink the crash do not.
    assert imports() <= 3


def test_a_finding_is_printed_while_the_run_goes_on():
    write_subject()
    words = [sys.executable, "-m", "attnfuzz", "check", "subject.py:kernel", "--time", "10m"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:
        notice = [run.stderr.readline()]
        while notice[-1] and not notice[-1].startswith("  replay"):
            notice.append(run.stderr.readline())
        is_running = run.poll() is None
        run.terminate()
    assert is_running
    assert re.match(
        r"Shrinking case \d+ of subject.py:kernel, which failed with crash: SIGSEGV", notice.pop(0)
    )
    assert notice[0] == "Found a failure of subject.py:kernel. The run goes on.\n"
    assert [line[:10].strip() for line in notice[1:] if line[:10].strip()] == [
        "case",
        "crash",
        "when",
        "replay",
    ]


def test_the_parts_of_a_profile_add_up(command):
    write_subject()
    done = command("check", "subject.py:kernel", "--cases", 20, "--profile")
    total, text = re.search(r"^Profile: (\S+) s in all, (.*)", done.stderr, re.MULTILINE).groups()
    parts = {name: float(seconds) for name, seconds in map(str.split, text.split(", "))}
    assert sum(parts.values()) == pytest.approx(float(total), abs=0.04)
    assert parts["compilation"] == 0 < min(parts["import"], parts["shrinking"])
