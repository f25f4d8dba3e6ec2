"""The life of a Python worker process."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import runpy
import sys
import warnings
from pathlib import Path

from attnfuzz import _core
from attnfuzz._compilers import Watch
from attnfuzz._files_read import report_files_read
from attnfuzz._forks import ending_forked_children
from attnfuzz._interpreter import interpret_triton
from attnfuzz._load import Loaded, LoadError, load
from attnfuzz._refusals import describe
from attnfuzz._steps import Steps


def _torch_lacks_gpu() -> bool:
    """Without importing it, which a subject of another library would pay for in every worker."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    version = Path(spec.origin).with_name("version.py")
    return version.is_file() and runpy.run_path(str(version)).get("cuda") is None


def prepare(device: str) -> bool:
    """Sets up what libraries read when they are imported, and says whether torch can use a GPU."""
    # There is a worker on each core, and several on a GPU.
    for name, value in {
        "OMP_NUM_THREADS": "2",
        "OMP_WAIT_POLICY": "passive",
        "OPENBLAS_NUM_THREADS": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        # Where an exception arose tells whether it is a refusal.
        "JAX_TRACEBACK_FILTERING": "off",
    }.items():
        os.environ.setdefault(name, value)
    if device == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    if device in ("cpu", "none"):
        # Without this, vLLM takes the lack of a driver for a broken Triton, and switches it off.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with_gpu = device in ("cuda", "auto") and not _torch_lacks_gpu()
    if not with_gpu:
        interpret_triton()
    return with_gpu


def _on_gpu(loaded: Loaded, device: str, with_gpu: bool) -> bool:
    only = loaded.declaration.device
    if loaded.declaration.arrays == "torch" and importlib.util.find_spec("torch") is None:
        raise LoadError(f"it takes torch tensors, and {sys.executable} has no PyTorch")
    if only == "host" or (only is None and loaded.declaration.arrays == "numpy"):
        return False
    if only == "cpu" and device == "cuda":
        raise LoadError("it runs only on the CPU")
    if only != "cpu" and not with_gpu and "cuda" in (only, device):
        raise LoadError(
            "it needs a GPU" if only == "cuda" else "--device cuda: this PyTorch has no GPU to use"
        )
    if with_gpu and only != "cpu" and loaded.declaration.arrays == "torch":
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
            return [Steps(loaded, _on_gpu(loaded, device, with_gpu), watch) for loaded in load(target)]
    except LoadError as error:
        return f"{shown}: {error}"
    except ModuleNotFoundError as error:
        return (
            f"{shown}: {describe(error)}; the interpreter is {sys.executable}, and --python chooses another"
        )
    except BaseException as error:
        return f"{shown}: cannot be loaded: {describe(error)}"


def main(arguments: list[str]) -> None:
    """The first argument is the device asked for, or "none" if that was left open and there is no GPU."""
    del sys.argv[1:]
    # Overflow in lanes that a kernel masks off is no news, and would bury the last words of a crash.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    if arguments[1:2] == ["script"]:
        from attnfuzz._script import script_for

        prepare(arguments[0])
        _core.answer_once(ending_forked_children()(lambda request: script_for(json.loads(request))))
    else:
        report_files_read()
        _core.serve(functools.partial(_load_steps, arguments[0], Watch()))
    sys.stdout.flush()
    # Tearing down a library that has seen a fault can take long, or crash.
    os._exit(0)
