"""The entry point of a Python worker process."""

import functools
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
from attnfuzz._worker.forks import ending_forked_children
from attnfuzz._worker.interpreter import interpret_triton
from attnfuzz._worker.load import load
from attnfuzz._worker.refusals import describe
from attnfuzz._worker.steps import Steps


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
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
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
    if with_gpu and only != "cpu" and subject.arrays == "torch":
        import torch

        if not torch.cuda.is_available():
            raise LoadError("this PyTorch cannot use the GPU or its driver; --device cpu runs without it")
    return with_gpu and only != "cpu"


def _load_steps(device: str, watch: Watch, word: bytes) -> list[Steps] | str:
    target = os.fsdecode(word)
    shown = word.decode(errors="backslashreplace")
    try:
        with_gpu = prepare(device)
        with ending_forked_children():
            return [Steps(one, _on_gpu(one, device, with_gpu), watch) for one in load(target)]
    except LoadError as error:
        return f"{shown}: {error}"
    except ModuleNotFoundError as error:
        return (
            f"{shown}: {describe(error)}; the interpreter is {sys.executable}, and --python chooses another"
        )
    except BaseException as error:
        return f"{shown}: cannot be loaded: {describe(error)}"


def main(arguments: list[str]) -> None:
    """The first argument is the value of --device, or "none" if that is auto and there is no GPU."""
    del sys.argv[1:]
    # The interpreter warns of harmless overflow in masked lanes, which would bury the message of a crash.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    if arguments[1:2] == ["script"]:
        from attnfuzz._repro.script import script_for

        prepare(arguments[0])
        _core.answer_once(ending_forked_children()(lambda request: script_for(json.loads(request))))
    else:
        report_files_read()
        _core.serve(functools.partial(_load_steps, arguments[0], Watch()))
    sys.stdout.flush()
    # Tearing down a library that has seen a fault can take long, or crash.
    os._exit(0)
