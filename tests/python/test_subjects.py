"""Decorated functions, classes and planners, through `attnfuzz.check`."""

import json
import os
import time
from pathlib import Path

import host_kernels
import numpy as np
import pytest
from host_kernels import SMALL, by_slots, packed

import attnfuzz

PAGED = {**SMALL, "page_sizes": [1, 3, 16], "without": ["packed"]}
KEEPS_ITS_ERROR = f"""
import sys
sys.path.insert(0, {str(Path(host_kernels.__file__).parent)!r})
import attnfuzz
from host_kernels import SMALL, packed

kept = []

@attnfuzz.subject(**SMALL, features=["causal", "gqa"])
def attend(call):
    if kept:
        raise OSError(f"there was an error before this call: {{kept.pop()}}")
    if call.causal:
        kept.append("invalid argument")
        raise OSError("CUDA error: invalid argument")
    packed(call)
"""


def findings(subject, **arguments):
    with pytest.raises(attnfuzz.Failed) as caught:
        attnfuzz.check(subject, jobs=1, **{"cases": 60, **arguments})
    assert str(caught.value) == caught.value.report.text
    return caught.value.report.result["subjects"][0]["findings"]


def test_the_package_has_the_header_for_subjects_in_c():
    with open(os.path.join(attnfuzz.get_include(), "attnfuzz", "subject.h")) as header:
        assert "attnfuzz_subject(" in header.read()


def test_a_right_kernel_passes_and_leaves_no_files():
    report = attnfuzz.check(host_kernels.right, cases=80)
    assert "PASS" in report.text
    assert report.result["subjects"][0]["features"]["causal"] > 0
    assert os.listdir() == []


def test_a_closure_is_checked_and_its_failure_replays(command, run_script):
    shift = 1

    @attnfuzz.subject(**SMALL, features=["causal"])
    def closure(call):
        packed(call, shift)

    (finding,) = findings(closure)
    assert finding["needs"] == ["causal"]
    assert command(*finding["replay"].split()[1:]).returncode == 1
    assert "AssertionError: out[0, 0, 0] is" in run_script(finding["script"], with_attnfuzz=True).stderr


def test_a_class_gets_its_steps_a_workspace_and_a_csr_table():
    @attnfuzz.subject(**PAGED, features=["paged", "causal", "gqa"])
    class Planned:
        def setup(self, capacities):
            self.most = capacities.max_seqlen_k
            return 512

        def plan(self, call):
            assert call.workspace.shape == (512,) and max(call.kv_lens, default=0) <= self.most
            indptr, pages, last = call.csr()
            size = call.k.shape[1]
            rows = [
                (pages[a:b, None].astype(np.int64) * size + np.arange(size)).ravel()
                for a, b in zip(indptr, indptr[1:], strict=False)
            ]
            rows = [row[: len(row) - size + tail] for row, tail in zip(rows, last, strict=True)]
            self.table = np.cumsum([0, *map(len, rows)]), np.concatenate([np.zeros(0, int), *rows])

        def run(self, call):
            by_slots(call, *self.table)

    assert attnfuzz.check(Planned, cases=80).result["subjects"][0]["features"]["permuted_pages"] > 0


def appender(mistake):
    @attnfuzz.subject(**PAGED, features=["paged", "causal"], always=["append"])
    def append(call):
        at = np.divmod(call.token_table("new")[1], call.k.shape[1])
        call.k[at], call.v[at] = call.k_new, call.v_new
        by_slots(call, *call.token_table())
        if mistake == "loses a value" and len(call.v_new) > 2:
            call.v[at[0][2], at[1][2]] = 0
        if mistake == "spills" and call.pages and call.kv_lens[0] % call.k.shape[1]:
            call.k[call.pages[0][-1], -1] = 0

    return append


def test_appending_may_change_exactly_the_new_slots():
    assert attnfuzz.check(appender(None), cases=80).result["subjects"][0]["features"]["append"] > 60


@pytest.mark.parametrize(
    ("mistake", "fault"), [("loses a value", "wrong-cache"), ("spills", "changed-input")]
)
def test_a_wrong_append_is_a_fault_that_its_script_shows(mistake, fault, run_script):
    finding = findings(appender(mistake), cases=3)[0]
    assert finding["fault"] == fault
    assert "AssertionError" in run_script(finding["script"], with_attnfuzz=True).stderr


def test_bits_that_differ_between_layouts_show_in_the_script(run_script):
    @attnfuzz.subject(**SMALL, features=[], bitwise=["layout"])
    def unsteady(call):
        packed(call)
        if not call.k.flags.c_contiguous:
            call.out[...] = np.nextafter(
                call.out, np.float16(0), where=abs(call.out) < 1e-2, out=call.out.copy()
            )

    finding = findings(unsteady, cases=20, properties=["other-layout"])
    (finding,) = [one for one in finding if one["fault"] == "bits-differ"]
    assert "the bits of" in run_script(finding["script"], with_attnfuzz=True).stderr


def test_compiling_is_no_hang_but_a_loop_is():
    import subprocess

    compiled = []

    @attnfuzz.subject(**SMALL, features=["causal"])
    def compiles(call):
        if not compiled:
            compiled.append(subprocess.run(["sleep", "3"]))
        while call.causal and "LOOP" in os.environ:
            time.sleep(0.01)
        packed(call)

    attnfuzz.check(compiles, cases=1, jobs=1, hang_timeout=0.2)
    compiled.append(None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOP", "1")
        assert findings(compiles, cases=1, hang_timeout=0.1)[0]["fault"] == "hang"


def test_an_error_that_cuda_keeps_is_not_blamed_on_a_later_case(command):
    Path("kernel.py").write_text(KEEPS_ITS_ERROR)
    Path("attnfuzz.toml").write_text(
        "cases = 30\njobs = 1\ncorpus = false\n[[subject]]\nname = 'kernel.py:attend'\n"
        "[[known]]\nreason = 'no mask yet'\nwhen = { features = ['causal'] }\n"
    )
    done = command("gate", "--json")
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout)["subjects"][0]["cases"]["known_failures"] > 0


def test_few_configurations_are_compiled_also_while_shrinking(tmp_path):
    log = tmp_path / "configurations"

    @attnfuzz.subject(
        **{**SMALL, "head_dims": {"max": 128}},
        features=["causal", "gqa", "scale"],
        cases_per_configuration=16,
    )
    def logs(call):
        with log.open("a") as file:
            print(call.q.shape[1:], call.k.shape[1], call.causal, call.scale, file=file)
        packed(call, shift=max(call.kv_lens, default=0) > 70)

    findings(logs, cases=200, properties=["matches-oracle"])
    calls = log.read_text().splitlines()
    assert len(set(calls)) < 60 and len(calls) > 250


@pytest.mark.parametrize(
    ("body", "fault", "words"),
    [
        (lambda call: os.abort(), "crash", "SIGABRT"),
        (lambda call: {}["tile"], "error", "KeyError: 'tile' (test_subjects.py"),
        (lambda call: call.out[..., :1], "error", "returned an output of shape"),
        (lambda call: None, "wrong-output", "never written"),
    ],
)
def test_what_goes_wrong_is_named(body, fault, words):
    finding = findings(attnfuzz.subject(**SMALL, features=[])(body), cases=1)[0]
    assert finding["fault"] == fault
    assert words in finding["detail"]


def splitter(slack):
    @attnfuzz.planner(without=["reorder", "uniform", "prompt_phase", "micro_batches"])
    def split(batch):
        lengths = batch.scheduled
        decodes = next((i for i, rows in enumerate(lengths) if rows > batch.threshold + slack), len(lengths))
        return attnfuzz.Split(
            (decodes, sum(lengths[:decodes])), (len(lengths) - decodes, sum(lengths[decodes:]))
        )

    return split


def test_a_planner_is_held_to_the_rules(run_script):
    attnfuzz.check(splitter(0), cases=300)
    finding = findings(splitter(1), cases=300)[0]
    assert "decodes are within the threshold" in finding["detail"]
    assert "this answer breaks the rule" in run_script(finding["script"], with_attnfuzz=True).stderr


def test_a_bad_declaration_is_refused_where_it_is_written():
    with pytest.raises(ValueError, match="head_dims"):
        attnfuzz.subject(head_dim=[64])
    with pytest.raises(ValueError, match="layout must be one of"):
        attnfuzz.subject(layout="nhd")


def test_a_gate_takes_python_subjects_and_never_probes(command, tmp_path):
    (tmp_path / "attnfuzz.toml").write_text(
        f"version = 1\ncases = 30\n[[subject]]\nname = {json.dumps(host_kernels.__file__ + ':right')}\n"
    )
    assert command("gate").returncode == 0
    (tmp_path / "open.py").write_text(
        "import attnfuzz\n@attnfuzz.subject(arrays='numpy')\ndef f(call): pass\n"
    )
    (tmp_path / "attnfuzz.toml").write_text("version = 1\n[[subject]]\nname = 'open:f'\n")
    done = command("gate")
    assert done.returncode == 2 and "a gate does not probe" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("source", "word", "words"),
    [
        ("", "absent.py:f", "there is no such file"),
        ("def g(): pass", "mine.py:f", "has nothing named f; it has g"),
        ("def f(:", "mine.py:f", "SyntaxError"),
        ("import not_installed", "mine.py:f", "No module named 'not_installed'"),
        ("def f(a, b, c): pass", "mine.py:f", "does not know which of its parameters (a, b, c) is Q"),
        ("def f(q, k, v, cu_seqlens_q, tiles): pass", "mine:f", "does not know what to pass as tiles"),
        ("raise SystemExit(3)", "mine.py:f", "SystemExit"),
    ],
)
def test_a_subject_that_cannot_be_loaded_has_no_verdict(source, word, words, command, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    done = command("check", word, "--device", "cpu")
    assert done.returncode == 2
    assert words in done.stderr


def test_a_function_that_returns_nothing_has_no_verdict(command, tmp_path):
    (tmp_path / "mine.py").write_text("def f(q, k, v, causal, sm_scale): pass")
    done = command("check", "mine.py:f", "--device", "cpu")
    assert done.returncode == 2
    assert "returned nothing, and has no parameter named out" in done.stdout


def test_the_plugin_sets_seed_and_budget(pytester):
    pytester.syspathinsert(os.path.dirname(host_kernels.__file__))
    pytester.makepyfile(
        """
        import attnfuzz, host_kernels
        def test_it():
            assert "seed 77, 25 cases" in attnfuzz.check(host_kernels.right, seed=1, time="1h").text
        """
    )
    done = pytester.runpytest_inprocess("--attnfuzz-seed=77", "--attnfuzz-cases=25")
    done.assert_outcomes(passed=1)
    done.stdout.fnmatch_lines(["attnfuzz: seed 77, cases 25"])


def test_importing_needs_no_torch():
    import subprocess
    import sys

    code = "import sys, attnfuzz; assert not {'torch', 'jax', 'triton'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
