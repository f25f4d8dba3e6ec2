"""Tells a subject that is compiling or tuning from one that hangs."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from attnfuzz import _core

JIT_MODULES = (
    "triton",
    "jax",
    "torch._dynamo",
    "flashinfer",
    "cutlass",
    "tilelang",
    "cupy",
    "numba",
    "helion",
)

_COMPILER_FILES = (
    "/triton/compiler/",
    "/triton/runtime/build.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/torch/_inductor/runtime/benchmarking.py",
    "/torch/utils/cpp_extension.py",
    "/torch/utils/file_baton.py",
    "/jax/_src/compiler.py",
    "/jax/_src/interpreters/",
    "/flashinfer/jit/",
    "/cutlass/base_dsl/compiler.py",
    "/tilelang/engine/",
    "/cupy/cuda/compiler.py",
    "/numba/core/compiler.py",
    "/subprocess.py",
    "<frozen importlib._bootstrap>",
)
_LONGEST_COMPILE = 1800.0
_TICK = 0.2


class Watch:
    """While a step runs, a thread looks at its stack, and tells the parent whenever that is in a compiler,
    or an interpreter has moved on to another program or launch."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since: float | None = None
        self._tuned = False
        self._hooked = False
        self._main = threading.get_ident()
        threading.Thread(target=self._keep_watch, daemon=True).start()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._hook_autotuner()
        self._since = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._since = None

    def has_tuned(self) -> bool:
        tuned, self._tuned = self._tuned, False
        return tuned

    def _hook_autotuner(self) -> None:
        tuner = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
        if self._hooked or tuner is None or not hasattr(tuner, "_bench"):
            return
        self._hooked = True
        bench = tuner._bench

        def noted(*args: Any, **kwargs: Any) -> Any:
            self._tuned = True
            self._report()
            return bench(*args, **kwargs)

        tuner._bench = noted

    def _report(self) -> None:
        with self._lock:
            if self._since is not None and time.monotonic() - self._since < _LONGEST_COMPILE:
                _core.report_progress()

    def _keep_watch(self) -> None:
        last_program = None
        while True:
            time.sleep(_TICK)
            if self._since is None:
                continue
            builder = getattr(sys.modules.get("triton.runtime.interpreter"), "interpreter_builder", None)
            program = getattr(builder, "grid_idx", None)
            stack = traceback.walk_stack(sys._current_frames().get(self._main))
            files = {frame.f_code.co_filename for frame, _ in stack}
            if program is not last_program or any(part in file for file in files for part in _COMPILER_FILES):
                self._report()
            last_program = program
