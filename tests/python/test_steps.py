"""What a worker makes of a subject's results, its child processes and its compilers."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from host_kernels import SMALL, packed

import attnfuzz
from attnfuzz._arrays import WrongResult, deliver
from attnfuzz._worker.untested import default_parameters, has_gradients

FIRST_CASE = {"cases": 1, "jobs": 1}


@pytest.mark.parametrize("library", [np, torch])
def test_a_result_must_have_the_type_and_the_shape_of_its_place(library):
    out, lse = library.zeros((3, 2), dtype=library.float16), library.zeros(3, dtype=library.float32)
    for result, words in (
        (library.ones((3, 2), dtype=library.float32), "an output of type float32, not float16"),
        (library.ones((3, 2), dtype=library.int16), "an output of type int16"),
        (library.ones((1, 2), dtype=library.float16), r"an output of shape \[1, 2\]"),
        ((out, library.ones(3, dtype=library.float16)), "a log-sum-exp of type float16, not float32"),
        ((out, library.ones((3, 1), dtype=library.float32)), "a log-sum-exp of shape"),
    ):
        with pytest.raises(WrongResult, match=words):
            deliver(result, out, lse)
    deliver((out + 1, library.ones(3, dtype=library.float64)), out, lse)
    assert (out == 1).all() and (lse == 1).all()


WIDE = """
import dataclasses
import numpy as np
{decorator}
def wide(call):
    call = dataclasses.replace(call, out=np.zeros_like(call.out))
    return call.out.astype(np.{kind})
"""


def test_an_output_of_another_type_is_a_fault_that_its_script_shows(run_script):
    decorator = f"import attnfuzz\n@attnfuzz.subject(**{SMALL!r}, features=[])"
    Path("mine.py").write_text(WIDE.format(decorator=decorator, kind="float64"))
    with pytest.raises(attnfuzz.Failed, match="returned an output of type float64, not float16"):
        attnfuzz.check("mine.py:wide", **FIRST_CASE)
    (script,) = Path("attnfuzz-out").glob("*-script.py")
    assert "got float64, not float16" in run_script(script, with_attnfuzz=True).stderr
    Path("mine.py").write_text(WIDE.format(decorator=decorator, kind="half"))
    assert run_script(script, with_attnfuzz=True).returncode == 0


def test_a_forked_child_ends_by_itself_and_does_not_answer():
    @attnfuzz.subject(**SMALL, features=[])
    def forks(call):
        for leave, status in ((lambda: sys.exit(3), 3), (lambda: 1 / 0, 1), (lambda: None, 0)):
            if (child := os.fork()) == 0:
                return leave()
            if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != status:
                raise KeyError(status)
        packed(call)

    attnfuzz.check(forks, cases=30, jobs=1)


def test_tables_can_be_had_with_dlpack_arrays():
    @attnfuzz.subject(**{**SMALL, "arrays": "dlpack"}, features=["paged"], without=["packed"], page_sizes=[3])
    def tables(call):
        raise KeyError(call.csr()[2].tolist(), len(call.token_table()[1]), call.kv_lens)

    with pytest.raises(attnfuzz.Failed, match=r"\(\[1\], 1, \[1\]\)"):
        attnfuzz.check(tables, **FIRST_CASE)


def test_a_trees_mask_can_be_had_from_an_array_that_only_has_dlpack():
    class Opaque:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    members = dict.fromkeys(field.name for field in dataclasses.fields(attnfuzz.Call))
    mask = Opaque(np.tri(2, 3, dtype=bool)[None, None])
    call = attnfuzz.Call(**members | {"mask": mask, "q_lens": [2], "kv_lens": [2], "indices": np.array})
    assert call.flat_mask()[1].tolist() == [True, False, True, True]


COMPILERS = """
import subprocess
from types import SimpleNamespace
from attnfuzz import _core
from attnfuzz._worker.compilers import Watch

_core.report_progress = lambda: None
watch = Watch()
watch.start()

def tunes(work):
    with watch.step():
        work()
    return watch.has_tuned()

assert not tunes(lambda: __import__("triton"))
assert not tunes(lambda: subprocess.run(["sleep", "0.3"]))
import torch, triton

def kernel(size): ...
kernel.fn, kernel.run = lambda size: None, lambda *args, **kwargs: None
configurations = [triton.Config({}, num_warps=warps) for warps in (4, 8)]
tuner = triton.runtime.Autotuner(
    kernel, ["size"], configurations, ["size"], None, None, do_bench=lambda call, quantiles: [1.0] * 3
)
assert [tunes(lambda: tuner.run(size)) for size in (1, 1, 2)] == [True, False, True]
tuner.run(3)
assert not tunes(lambda: tuner.run(3))

compiled = torch.compile(lambda x: x + 1, backend="eager")
assert [tunes(lambda: compiled(torch.ones(2))) for _ in range(2)] == [True, False]
"""


@pytest.mark.needs("triton")
def test_only_a_compiler_or_an_autotuner_that_runs_in_a_step_counts_as_tuning():
    Path("compilers.py").write_text(COMPILERS)
    done = subprocess.run([sys.executable, "compilers.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_first_result_is_not_excused_when_nothing_compiles():
    calls = []

    @attnfuzz.subject(**SMALL, features=[], cases_per_configuration=16)
    def first(call):
        packed(call)
        call.out[...] += not calls
        calls.append(subprocess.run("true"))

    with pytest.raises(attnfuzz.Failed):
        attnfuzz.check(first, **FIRST_CASE)


class WithBackward(torch.autograd.Function):
    @staticmethod
    def backward(context, gradient): ...


def through_a_helper(q):
    return WithBackward.apply(q)


def test_gradients_are_seen_in_a_subjects_code():
    assert has_gradients(lambda call: through_a_helper(call.q), "torch")
    assert has_gradients(lambda call: (call.q @ call.k.mT).softmax(-1) @ call.v, "torch")
    assert has_gradients(torch.nn.functional.scaled_dot_product_attention, "torch")
    assert not has_gradients(lambda call: call.q.softmax(-1).detach(), "torch")
    assert not has_gradients(packed, "numpy")


def test_a_declared_or_ready_subject_names_the_parameters_that_it_leaves_alone():
    from attnfuzz.ready.torch_attention import cpu, flex, varlen

    assert default_parameters(packed, packed) == ["shift"]
    assert default_parameters(cpu, cpu) == ["dropout_p"]
    assert default_parameters(flex, flex) == ["return_lse", "kernel_options", "return_aux"]
    assert default_parameters(varlen, varlen) == []
    assert all(has_gradients(subject, "torch") for subject in (cpu, flex, varlen))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_the_varlen_adapter_asks_for_gqa_where_pytorch_has_the_flag(kv_heads, monkeypatch):
    from attnfuzz.ready.torch_attention import varlen

    def later_release(query, *tensors, enable_gqa=False, **options):
        return query + enable_gqa, None

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", later_release)
    members = dict.fromkeys(field.name for field in dataclasses.fields(attnfuzz.Call))
    tensors = {"q": torch.zeros(1, 2, 8), "k": torch.zeros(1, kv_heads, 8), "out": torch.zeros(1, 2, 8)}
    varlen(attnfuzz.Call(**members | tensors))
    assert (tensors["out"] == (kv_heads == 1)).all()
