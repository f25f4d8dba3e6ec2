import importlib.util
import os
import subprocess
import sys

import pytest

pytest_plugins = ["pytester"]

# The tests run on all cores at once, so PyTorch's idle threads must sleep instead of spinning.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command():
    def run(*words, timeout=None):
        return subprocess.run(
            [sys.executable, "-m", "attnfuzz", *map(str, words)],
            capture_output=True,
            text=True,
            timeout=timeout,
        )

    return run


@pytest.fixture
def run_script():
    """Runs a finding's script, in an interpreter that cannot import attnfuzz unless that is allowed."""

    def run(path, with_attnfuzz=False):
        ban = "" if with_attnfuzz else "sys.modules['attnfuzz'] = None; "
        code = f"import runpy, sys; {ban}runpy.run_path(sys.argv[1])"
        return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)

    return run


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(module): skipped unless that library is installed")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if importlib.util.find_spec(mark.args[0]) is None:
            pytest.skip(f"{mark.args[0]} is not installed")
