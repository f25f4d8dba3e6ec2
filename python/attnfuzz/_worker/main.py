"""The entry point of a Python worker process."""

import contextlib
import importlib.util
import json
import os
import runpy
import sys
import warnings
from pathlib import Path

from attnfuzz import _core
from attnfuzz._ops.subject import LoadError, Subject
from attnfuzz._worker.compilers import Watch
from attnfuzz._worker.files_read import report_files_read
from attnfuzz._worker.fork_server import ForkServer, fork
from attnfuzz._worker.forks import ending_forked_children
from attnfuzz._worker.interpreter import interpret_triton
from attnfuzz._worker.load import load, split_target
from attnfuzz._worker.preloads import LoadAgain
from attnfuzz._worker.refusals import describe
from attnfuzz._worker.steps import Steps

_NO_GPU_FOR_TORCH = "this PyTorch cannot use the GPU or its driver; --device cpu runs without it"


def _torch_lacks_gpu() -> bool:
    """Reads torch's version file, because importing torch would slow down workers that do not use it."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py")
    return version.is_file() and runpy.run_path(str(version)).get("cuda") is None


def prepare(device: str) -> bool:
    """Sets the variables that libraries read on import, and returns whether torch can use a GPU."""
    # Every core has a worker and several share a GPU, so no library may take all the threads or memory.
    for name, value in {
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # With this, torch.cuda.is_available() does not start CUDA, after which a process cannot fork.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        # Telling a refusal from a fault needs the whole traceback.
        "JAX_TRACEBACK_FILTERING": "off",
    }.items():
        os.environ.setdefault(name, value)
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    if device in ("cpu", "none"):
        # Without this, vLLM finds no driver, concludes that Triton is broken, and disables it.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with_gpu = device in ("cuda", "auto") and not _torch_lacks_gpu()
    if not with_gpu:
        interpret_triton()
    return with_gpu


def _on_gpu(subject: Subject, device: str, with_gpu: bool) -> bool:
    only = subject.declaration.device
    if subject.arrays == "torch" and importlib.util.find_spec("torch") is None:
        raise LoadError(f"it takes torch tensors, and {sys.executable} has no PyTorch")
    if only == "host" or (only is None and subject.arrays == "numpy"):
        return False
    if only == "cpu" and device == "cuda":
        raise LoadError("it runs only on the CPU")
    if only != "cpu" and not with_gpu and "cuda" in (only, device):
        raise LoadError(
            "it needs a GPU" if only == "cuda" else "--device cuda: this PyTorch has no GPU to use"
        )
    if subject.arrays == "torch" and subject.has_tensors:
        import torch

        if with_gpu and only != "cpu" and not torch.cuda.is_available():
            raise LoadError(_NO_GPU_FOR_TORCH)
    return with_gpu and only != "cpu"


class Worker:
    """The extension calls these methods for its parent's requests. A string result reports an error."""

    def __init__(self, device: str, *calling_words: str) -> None:
        self._calling_words = [word for word in calling_words if word != "--untrusted"]
        self._is_untrusted = "--untrusted" in calling_words
        self._device, self._with_gpu = device, prepare(device)
        self._watch = Watch()
        self._forks = ForkServer(self._with_gpu)
        self._loaded: dict[tuple[str, str], list[Steps]] = {}
        self._last: list[Steps] = []

    def _steps_for(self, target: str) -> list[Steps]:
        """A worker may be asked to list a target and then to open it, but imports it only once."""
        source, _ = key = split_target(target)
        if key not in self._loaded:
            with ending_forked_children():
                self._loaded[key] = [
                    Steps(one, _on_gpu(one, self._device, self._with_gpu), self._watch)
                    for one in load(target, self._calling_words)
                ]
            self._loaded |= {(source, steps.name): [steps] for steps in self._loaded[key]}
        return self._loaded[key]

    def load(self, word: bytes, may_abandon: bool) -> list[Steps] | str:
        """Returns no subjects if it has abandoned the load."""
        shown = word.decode(errors="backslashreplace")
        try:
            with self._forks.preloads.abandoning() if may_abandon else contextlib.nullcontext():
                self._last = self._steps_for(os.fsdecode(word))
        except LoadAgain:
            return []
        except LoadError as error:
            return f"{shown}: {error}"
        except ModuleNotFoundError as error:
            hint = f"the interpreter is {sys.executable}, and --python chooses another"
            return f"{shown}: {describe(error)}; {hint}"
        except BaseException as error:
            return f"{shown}: cannot be loaded: {describe(error)}"
        return self._last

    def open(self, contract: str) -> str | None:
        for steps in self._last:
            steps.subject.adopt(json.loads(contract))
            steps.subject.is_untrusted = self._is_untrusted
        self._watch.start()
        try:
            if torch := self._last[-1].torch_on_gpu:
                torch.cuda.init()
        except RuntimeError as error:
            return f"{_NO_GPU_FOR_TORCH}: {error}"
        return None

    def write_script(self, request: str) -> str:
        """Writes a finding's scripts, or runs one of them if the request has its text."""
        from attnfuzz._repro.script import scripts_for
        from attnfuzz._repro.trial import shows_fault, versions

        wanted = json.loads(request)
        (steps,) = self._steps_for(wanted["target"])
        steps.subject.adopt(json.loads(wanted["contract"]))
        with ending_forked_children():
            if "script" in wanted:
                return json.dumps(shows_fault(wanted))
            return json.dumps(
                {"scripts": scripts_for(steps.subject, wanted), "versions": versions(steps.subject)}
            )

    def can_fork(self, new_socket: int) -> bool:
        return self._forks.can_fork(new_socket)

    def idle(self) -> None:
        self._forks.preloads.catch_up()

    fork = staticmethod(fork)


def main(arguments: list[str]) -> None:
    """The first argument is the value of --device, or "none" if that is auto and there is no GPU. The others
    are --layout, --bind, --set and --untrusted."""
    del sys.argv[1:]
    # The interpreter warns of harmless overflow in masked lanes, which would bury the message of a crash.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    report_files_read()
    _core.serve(Worker(*arguments))
    sys.stdout.flush()
    # Tearing down a library that has seen a fault can take long, or crash.
    os._exit(0)
