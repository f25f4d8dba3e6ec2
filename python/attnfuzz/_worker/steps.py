"""A subject as the extension sees it: a few attributes, and a call that runs one step and never raises."""

import contextlib
import inspect
import sys
from typing import Any

from attnfuzz._ops.subject import Subject
from attnfuzz._worker.compilers import Watch
from attnfuzz._worker.forks import ending_forked_children
from attnfuzz._worker.interpreter import is_interpreting
from attnfuzz._worker.refusals import Status, classify
from attnfuzz._worker.untested import has_gradients


class Steps:
    def __init__(self, subject: Subject, on_gpu: bool, watch: Watch) -> None:
        self.subject, self._watch = subject, watch
        self.torch_on_gpu = sys.modules.get("torch") if on_gpu and subject.arrays == "torch" else None
        self.name, self.marker, self.on_gpu = subject.name, subject.marker, on_gpu
        self.summary = (inspect.getdoc(subject.thing) or "").partition("\n")[0]
        self.own_scores = getattr(subject.thing, "_attnfuzz_own_scores", None)
        self.has_tuned = watch.has_tuned
        self.amendable = subject.is_adapted
        self.default_parameters = subject.default_parameters()
        # Only attention has a backward pass that attnfuzz could check.
        self.has_gradients = not subject.marker and has_gradients(subject.thing, subject.arrays)
        interpreted = subject.has_tensors and is_interpreting()
        self.contract = subject.contract({"max_work": 1 << 24} if interpreted else {})
        # A max_work that attnfuzz chose allows for a slow device, and is no limit of the subject's.
        states_limit = "max_work" in subject.declaration.contract
        self.has_default_budget = subject.is_ready if states_limit else interpreted
        self.device_name = "Triton's interpreter on the CPU" if interpreted else ""
        if subject.has_tensors and subject.declaration.device == "host":
            self.device_name = str(getattr(subject.instance, "device_name", "the subject's own device"))

    def __call__(self, step: str, fields: dict[str, Any]) -> tuple[Status, str, Any]:
        """Returns the status, its reason, and the step's result."""
        torch = self.torch_on_gpu
        try:
            with self._watch.step(), ending_forked_children():
                result = getattr(self.subject, step)(fields)
                # After a copy of a sparse buffer, torch would withhold gigabytes from the other workers.
                if torch and step == "teardown" and torch.cuda.memory_reserved() > 2 << 30:
                    torch.cuda.empty_cache()
                return Status.OK, "", result
        except BaseException as error:
            if torch:
                # CUDA keeps a failed launch's error until it is read. Read it, or the next case would.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device="cuda")
            return *classify(error, self.subject.traits()), None
