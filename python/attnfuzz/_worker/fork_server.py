"""Makes new workers by forking, as long as the libraries that this process has imported allow it."""

import contextlib
import ctypes
import fcntl
import os
import sys
from pathlib import Path

from attnfuzz._worker.preloads import Preloads

_CUDA_ERROR_NOT_INITIALIZED = 3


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


class ForkServer:
    def __init__(self, with_gpu: bool) -> None:
        self._with_gpu = with_gpu
        if with_gpu:
            # torch.cuda.is_available() starts NVML. Its thread and pipes are known not to hinder a fork.
            with contextlib.suppress(OSError):
                ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2()
        self.preloads = Preloads()
        self._own_state: set[str] = set()

    def can_fork(self, new_socket: int) -> bool:
        # The threads and files that are there before any library are the worker's own.
        self._own_state = self._own_state or _unforkable_state()
        self.preloads.catch_up()
        if self._with_gpu and (cache := sys.modules.get("triton.runtime.cache")):
            # Triton hashes its own installation before its first launch, and keeps the result.
            getattr(cache, "triton_key", lambda: None)()
        sys.stdout.flush()
        new = _unforkable_state() - self._own_state - {os.readlink(f"/proc/self/fd/{new_socket}")}
        return not (new or _has_children() or _has_started_cuda())


def fork(gpu: str) -> int:
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    try:
        worker = os.fork()
    except OSError:
        return -1
    if worker != 0:
        return worker
    # A fresh process would have seeds of its own. Python's own generator gets a new one by itself.
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    return 0
