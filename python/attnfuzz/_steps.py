"""A loaded subject's steps, as the extension calls them. None raises."""

from __future__ import annotations

import contextlib
import inspect
import json
import resource
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from attnfuzz import _arrays, _core
from attnfuzz._call import Call, Capacities
from attnfuzz._compilers import JIT_MODULES, Watch
from attnfuzz._forks import ending_forked_children
from attnfuzz._interpreter import is_interpreting
from attnfuzz._load import Loaded
from attnfuzz._merge import run_merge
from attnfuzz._planner import Batch, plain_answer
from attnfuzz._refusals import Status, classify, given_in
from attnfuzz._untested import default_parameters, has_gradients

Answer = tuple[int, str, Any]

_INTERPRETED_WORK = 1 << 24


def contract_of(loaded: Loaded) -> str:
    """The subject's own, over what its signature and the libraries that it imported imply."""
    own = json.dumps(loaded.declaration.contract)
    if loaded.declaration.is_planner:
        return own
    if loaded.declaration.is_merger:
        limit = {"max_work": _INTERPRETED_WORK} if is_interpreting() else {}
        return json.dumps(limit | loaded.declaration.contract)
    implied = loaded.no_glue.contract() if loaded.no_glue else {}
    implied["cases_per_configuration"] = 16 if any(name in sys.modules for name in JIT_MODULES) else 4
    if "triton" in sys.modules and loaded.no_glue:
        # tl.dot takes TF32 for fp32 unless it is told otherwise.
        implied["arithmetic"] = [*implied.get("arithmetic", []), "tf32"]
    if is_interpreting():
        implied["max_work"] = _INTERPRETED_WORK
    return _core.amended_contract(json.dumps(implied), own)


@contextlib.contextmanager
def _without_copies_of_sparse_buffers(fields: dict[str, Any]) -> Iterator[None]:
    """A buffer that spans 2^32 elements takes almost no memory, but a copy of it would take the machine's."""
    spans = (
        sum((size - 1) * stride for size, stride in zip(one.shape, one.strides, strict=True))
        for one in fields.values()
        if isinstance(one, _core.Tensor) and not one.on_gpu
    )
    if max(spans, default=0) < 1 << 30:
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    room = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + (3 << 29)
    resource.setrlimit(resource.RLIMIT_DATA, (room if before[0] < 0 else min(room, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


class Steps:
    def __init__(self, loaded: Loaded, on_gpu: bool, watch: Watch) -> None:
        thing = loaded.thing
        self.name = loaded.name
        self.summary = (inspect.getdoc(thing) or "").partition("\n")[0]
        self.contract = contract_of(loaded)
        self.amendable = loaded.no_glue is not None or loaded.is_ready
        # Such a limit is attnfuzz's allowance for a slow device, and says nothing about the subject.
        states_limit = "max_work" in loaded.declaration.contract
        self.has_default_budget = loaded.is_ready if states_limit else is_interpreting()
        self.is_planner = loaded.declaration.is_planner
        self.is_merger = loaded.declaration.is_merger
        self.on_gpu = on_gpu
        self.has_tuned = watch.has_tuned
        self._watch = watch
        self._arrays = loaded.declaration.arrays
        self._object = thing() if inspect.isclass(thing) else thing
        self._run: Callable[[Any], Any] = (
            loaded.no_glue.run if loaded.no_glue else getattr(self._object, "run", self._object)
        )
        self._no_glue = loaded.no_glue
        self.default_parameters = (
            loaded.no_glue.default_parameters() if loaded.no_glue else default_parameters(thing, self._run)
        )
        self.has_gradients = not self.is_planner and has_gradients(thing, self._arrays)
        self._fields: dict[str, Any] = {}
        self._call: Call | None = None
        self.device_name = (
            "Triton's interpreter on the CPU" if is_interpreting() and not self.is_planner else ""
        )
        if loaded.declaration.device == "host" and not self.is_planner:
            self.device_name = str(getattr(self._object, "device_name", "the subject's own device"))

    def _answer(self, step: Callable[[], Any]) -> Answer:
        try:
            with self._watch.step(), ending_forked_children():
                return Status.OK, "", step()
        except BaseException as error:
            if self.on_gpu and self._arrays == "torch":
                _arrays.forget_launch_error()
            return *classify(error, given_in(self._fields)), None

    def _optional(self, name: str, *arguments: object) -> Any:
        step = getattr(self._object, name, None)
        return None if step is None else step(*arguments)

    def setup(self, *sizes: int) -> Answer:
        return self._answer(lambda: int(self._optional("setup", Capacities(*sizes)) or 0))

    def plan(self, fields: dict[str, Any]) -> Answer:
        def step() -> None:
            self._fields = fields
            self._call = _arrays.make_call(fields, self._arrays)
            with _arrays.on_stream(fields, self._arrays):
                self._optional("plan", self._call)

        return self._answer(step)

    def run(self) -> Answer:
        def step() -> None:
            call = self._call
            assert call is not None
            with (
                _arrays.on_stream(self._fields, self._arrays),
                _without_copies_of_sparse_buffers(self._fields),
            ):
                if self._no_glue is not None:
                    self._no_glue.settle_window(self._fields, self.on_gpu)
                result = self._run(call)
                if self._arrays != "dlpack":
                    _arrays.deliver(result, call.out, call.lse)

        return self._answer(step)

    def teardown(self) -> Answer:
        def step() -> None:
            self._optional("teardown")
            if self.on_gpu and self._arrays == "torch":
                _arrays.release_large_cache()

        self._call, self._fields = None, {}
        return self._answer(step)

    def split(self, *parts: Any) -> Answer:
        return self._answer(lambda: plain_answer(self._run(Batch(*parts)), Batch(*parts)))

    def merge(self, fields: dict[str, Any]) -> Answer:
        self._fields = fields
        return self._answer(lambda: run_merge(self._run, fields, self._arrays))
