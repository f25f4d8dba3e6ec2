"""Lets a process that has loaded a subject make new workers by forking, if the copies would be sound."""

import contextlib
import ctypes
import fcntl
import gc
import importlib.abc
import mmap
import os
import sys
from pathlib import Path

_GPU_VARIABLE = "CUDA_VISIBLE_DEVICES"
_CUDA_ERROR_NOT_INITIALIZED = 3
# PyTorch imports these during some first calls, which takes seconds. The server imports them as soon as a
# worker does, so that later workers need not.
_LATE_MODULES = ("torch._dynamo", "torch._inductor.compile_fx")


def _has_started_cuda() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _unforkable_state() -> set[str]:
    """Names the threads, which a copy would lack, and the files and memory that all copies would share."""
    state = {f"thread {one}" for one in os.listdir("/proc/self/task")}
    for file in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            target = os.readlink(f"/proc/self/fd/{file}")
            is_log = fcntl.fcntl(int(file), fcntl.F_GETFL) & os.O_APPEND
            if not is_log and not target.startswith(("/dev/nvidia", "/dev/null", "/dev/urandom")):
                state.add(target)
    maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return state | {line for line in maps if " rw-s " in line}


class _LateImports(importlib.abc.MetaPathFinder):
    """Notes, in memory that all copies share, that some process has begun to import a late module."""

    def __init__(self) -> None:
        self._begun = mmap.mmap(-1, len(_LATE_MODULES))

    def find_spec(self, fullname: str, *_: object, **__: object) -> None:
        if fullname in _LATE_MODULES:
            self._begun[_LATE_MODULES.index(fullname)] = 1

    def catch_up(self) -> None:
        for index, name in enumerate(_LATE_MODULES):
            if self._begun[index] and name not in sys.modules:
                # A worker that needs the module will meet the same error, and report it.
                with contextlib.suppress(Exception):
                    importlib.import_module(name)


class ForkServer:
    def __init__(self, with_gpu: bool) -> None:
        self._with_gpu = with_gpu
        if with_gpu:
            # torch.cuda.is_available() starts NVML. Its thread and pipes are known not to hinder a fork.
            with contextlib.suppress(OSError):
                ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()
        self.late_imports = _LateImports()
        sys.meta_path.insert(0, self.late_imports)
        self._own_state: set[str] = set()
        self._gpus = os.environ.get(_GPU_VARIABLE)

    def note_own_state(self) -> None:
        """Call this before a subject is loaded. The worker's own threads and files do not hinder a fork."""
        self._own_state = self._own_state or _unforkable_state()

    def can_fork(self, new_socket: int) -> bool:
        if self._with_gpu and (cache := sys.modules.get("triton.runtime.cache")):
            # Triton hashes its own installation before its first launch, and keeps the result.
            getattr(cache, "triton_key", lambda: None)()
        # A collection in a copy would touch every old object, and so copy the memory that holds it.
        gc.freeze()
        sys.stdout.flush()
        new = _unforkable_state() - self._own_state - {os.readlink(f"/proc/self/fd/{new_socket}")}
        return not (new or _has_children() or _has_started_cuda())

    def fork(self, gpu: str) -> int:
        # In a fresh worker, a subject that sets this variable on import has the last word too.
        if gpu and os.environ.get(_GPU_VARIABLE) == self._gpus:
            os.environ[_GPU_VARIABLE] = gpu
        try:
            return os.fork()
        except OSError:
            return -1
