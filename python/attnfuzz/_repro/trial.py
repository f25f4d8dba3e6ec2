"""Runs a script once, to see that it fails for the finding's reason."""

import importlib.metadata
import platform
import sys
from typing import Any

from attnfuzz._ops.subject import Subject, Traits
from attnfuzz._worker.origins import module_of, steps_of
from attnfuzz._worker.refusals import classify

_FILE = "<script>"
_LIBRARIES = "torch triton jax jaxlib numpy onnxruntime vllm sglang flashinfer fla"


def _is_own_assertion(error: BaseException) -> bool:
    frame = steps_of(error)[-1].tb_frame
    is_own = frame.f_code.co_filename == _FILE or module_of(frame).startswith("torch.testing")
    return isinstance(error, AssertionError) and is_own


def shows_fault(request: dict[str, Any]) -> bool:
    """A crash may also end this process."""
    fault, detail = request["fault"], request["detail"]
    try:
        exec(compile(request["script"], _FILE, "exec"), {"__name__": "__main__"})
    except BaseException as error:
        kind, _, words = classify(error, Traits())[1].partition(": ")
        if fault == "crash":
            return detail.partition("\n")[0].partition(" (")[0] in words
        if fault in ("error", "refusal") and f"{kind}: {words[:20].partition(' (')[0]}" in detail:
            return True
        return _is_own_assertion(error) and (fault not in ("error", "refusal") or "returned" in detail)
    return False


def versions(subject: Subject) -> list[str]:
    """Returns those of Python, of the subject's own package and of the libraries that it has loaded."""
    own = str(getattr(subject.thing, "__module__", "")).partition(".")[0]
    found = [f"Python {platform.python_version()}"]
    for name in dict.fromkeys((*_LIBRARIES.split(), *[own] * (own != "attnfuzz"))):
        module = sys.modules.get(name)
        version = getattr(module, "__version__", None)
        if (
            module is not None
            and version is None
            and "-packages/" in (getattr(module, "__file__", None) or "")
        ):
            version = next((one.version for one in importlib.metadata.distributions(name=name)), None)
        found += [f"{name} {version}"] * (version is not None)
    return found
