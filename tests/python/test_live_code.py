"""`check` and `--resume` test the code that the user has now, or say that they cannot."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import attnfuzz
from attnfuzz._program import native_program
from attnfuzz._shipping import CannotShip, Shipment, unpack

HELPER = """
import numpy as np
GAINS = np.ones(2)
class Settings:
    gain = 1
def attention(call):
    q, k, v = (np.asarray(x, np.float64) for x in (call.q, call.k, call.v))
    p = np.exp(q @ k.swapaxes(2, 3) * call.scale)
    return p @ v / p.sum(-1, keepdims=True) * Settings.gain * GAINS[0]
"""
KERNEL = """
import json, pathlib, attnfuzz
CONFIG = {"gain": json.loads(pathlib.Path("gain.json").read_text())}
@attnfuzz.subject(layout="bhsd", arrays="numpy", dtypes=["fp16"], head_dims=[16], features=[])
def kernel(call):
    import live_helper
    return (live_helper.attention(call) * CONFIG["gain"]).astype(call.out.dtype)
"""


@pytest.fixture
def modules(tmp_path, monkeypatch):
    (tmp_path / "live_helper.py").write_text(HELPER)
    (tmp_path / "live_kernel.py").write_text(KERNEL)
    (tmp_path / "gain.json").write_text("1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("live_kernel"), importlib.import_module("live_helper")
    del sys.modules["live_kernel"], sys.modules["live_helper"]


def changed(subject):
    return [str(slot) for slot in Shipment(subject).changed]


def test_what_a_test_changes_reaches_the_worker(modules, monkeypatch):
    kernel, helper = modules
    report = attnfuzz.check(kernel.kernel, cases=1, jobs=1, seed="random")
    assert report.result["subjects"][0]["subject"] == "live_kernel.py:kernel"
    assert report.scope["tested"]["head_sizes"] == [[16, 16]]

    # The changes cancel out only if the worker gets every one of them.
    kernel.CONFIG["gain"] = 2
    helper.GAINS[0] = 4
    monkeypatch.setattr(helper.Settings, "gain", 8)
    plain = helper.attention
    monkeypatch.setattr(helper, "attention", lambda call: plain(call) / 64)
    assert changed(kernel.kernel) == [
        "live_helper.GAINS",
        "live_helper.Settings.gain",
        "live_helper.attention",
        "live_kernel.CONFIG",
    ]
    attnfuzz.check(kernel.kernel, cases=1, jobs=1)

    kernel.CONFIG["gain"] = 3
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.check(kernel.kernel, cases=1, jobs=1)


def asserts(call):
    assert call is not HELPER


def test_assertions_that_pytest_has_rewritten_are_no_change():
    assert changed(asserts) == []


def test_a_patched_library_is_noticed(modules, monkeypatch):
    kernel, helper = modules
    monkeypatch.setattr(helper.np, "exp", lambda x: 2**x)
    assert changed(kernel.kernel) == ["numpy.exp"]


def test_an_edit_after_the_import_is_no_verdict(modules):
    kernel, _ = modules
    Path("live_helper.py").write_text(HELPER.replace("p @ v", "2 * p @ v"))
    with pytest.raises(attnfuzz.NoVerdict, match=r"live_helper\.attention\. If their file was edited"):
        attnfuzz.check(kernel.kernel, cases=1, jobs=1)
    Path("live_helper.py").write_text("not Python at all")
    with pytest.raises(CannotShip, match="SyntaxError"):
        Shipment(kernel.kernel)


@pytest.mark.parametrize(("module", "name"), [("_call", "Call"), ("_merge", "Merge"), ("_planner", "Split")])
def test_a_stored_subject_finds_a_public_name_whatever_module_it_names(module, name, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("stored.pkl").write_bytes(pickle.dumps(([], {})) + f"cattnfuzz.{module}\n{name}\n.".encode())
    assert unpack(Path("stored.pkl")) is getattr(attnfuzz, name)


def test_resume_sees_every_file_that_the_subject_loads(modules):
    def resume():
        words = ["check", "live_kernel.py:kernel", "--cases=1", "-j1", "--resume", "--python", sys.executable]
        return subprocess.run([native_program(), *words], capture_output=True, text=True, check=False)

    library = Path(native_program()).resolve().parent.parent
    Path("mine.so").write_bytes((library / "lib/attnfuzz/libattnfuzz_bundled_cpu.so").read_bytes())
    Path("live_helper.py").write_text(HELPER + "import ctypes; ctypes.CDLL('./mine.so')\n")
    assert resume().returncode == 0
    for name in ("live_helper.py", "gain.json", "mine.so"):
        before = Path(name).read_bytes()
        Path(name).write_bytes(before + b"\n")
        done = resume()
        assert done.returncode == 2 and f"differ in {name}, which a subject loads" in done.stderr
        Path(name).write_bytes(before)
    assert "Nothing is left to run" in resume().stdout
