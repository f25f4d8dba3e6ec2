"""Notices when a subject compiles or autotunes. That time is not a hang, and tuning can spoil one result."""

import contextlib
import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from attnfuzz import _core
from attnfuzz._worker.imports import after_import

# These functions run only when a kernel is really compiled or tuned. A release may lack some of them.
_COMPILER_FUNCTIONS = {
    "triton.compiler.compiler": "ASTSource.make_ir",
    "triton.runtime.autotuner": "Autotuner._bench",
    "torch._dynamo.convert_frame": "_compile",
    "torch._inductor.runtime.triton_heuristics": "CachingAutotuner.bench",
    "torch.utils.cpp_extension": "_run_ninja_build",
    "jax._src.compiler": "backend_compile backend_compile_and_load",
    "flashinfer.jit.cpp_ext": "run_ninja",
    "flashinfer.autotuner": "AutoTuner._profile_single_kernel",
    "cutlass.base_dsl.compiler": "Compiler.compile",
    "tilelang.engine.lower": "lower lower_with_context",
    "tilelang.autotuner.tuner": "AutoTuner.run",
    "cupy.cuda.compiler": "_NVRTCProgram.compile compile_using_nvcc",
    "numba.core.compiler": "CompilerBase._compile_core",
}

# Time spent in these files does not count towards a hang.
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


def _lift_recompile_limit(config: Any) -> None:
    """Past its limit, torch.compile silently runs a function eagerly, which would check other code."""
    config.cache_size_limit = config.accumulated_cache_size_limit = 1 << 20


class Watch:
    """A thread samples the stack of a running step. It reports progress to the parent if the stack is in a
    compiler, or if Triton's interpreter has moved on. Hooks in the compilers record that they ran."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._since: float | None = None
        self._tuned = False
        self._process = os.getpid()
        self._main = threading.get_ident()
        for module, functions in _COMPILER_FUNCTIONS.items():
            after_import(module, functools.partial(self._hook, functions.split()))
        after_import("torch._dynamo.config", _lift_recompile_limit)

    def start(self) -> None:
        """Call this in the process that will run the steps, because a fork does not copy the thread."""
        self._process = os.getpid()
        threading.Thread(target=self._keep_watch, daemon=True).start()

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        self._since = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                self._since = None

    def has_tuned(self) -> bool:
        """Whether a compiler or an autotuner has run within a step since this was last asked."""
        tuned, self._tuned = self._tuned, False
        return tuned

    def _hook(self, functions: list[str], module: ModuleType) -> None:
        for function in functions:
            kind, _, name = function.rpartition(".")
            owner = getattr(module, kind, None) if kind else module
            if hasattr(owner, name):
                setattr(owner, name, self._noting(getattr(owner, name)))

    def _noting(self, function: Any) -> Any:
        @functools.wraps(function)
        def noted(*args: Any, **kwargs: Any) -> Any:
            if self._since is not None and os.getpid() == self._process:
                self._tuned = True
                self._report()
            return function(*args, **kwargs)

        return noted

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
